"""Gives both libraries' vectors what they have in common, beyond the engine."""

from collections.abc import Callable
from typing import Any, NoReturn

from omnidist.rl.sub_envs import call_on_each, set_on_each
from omnidist.vector.engine import Engine


class HasEngine:
    """Adds `restarts` and `worker_pids` to a vector, and explains why it has no `envs`."""

    _engine: Engine

    @property
    def restarts(self) -> int:
        """The number of failures from which the vector has recovered."""
        return self._engine.restarts.count

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the workers, in the order of their environments."""
        return self._engine.pids

    @property
    def envs(self) -> NoReturn:
        raise AttributeError(
            f"{type(self).__name__} has no attribute 'envs', since its environments may be in "
            "other processes. Use get_attr, set_attr, and call or env_method."
        )


@call_on_each.register(HasEngine)
def _call_on_each(vector: HasEngine, function: Callable[..., Any], *args: Any) -> list[Any]:
    return vector._engine.call(vector._engine.indices, function, *args)


@set_on_each.register(HasEngine)
def _set_on_each(vector: HasEngine, function: Callable[..., Any], *args: Any) -> list[Any]:
    return vector._engine.set(function, dict.fromkeys(vector._engine.indices, (function, *args)))
