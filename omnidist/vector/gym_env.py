"""Implements `ParallelVectorEnv`, the Gymnasium interface of the engine."""

import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from omnidist.errors import OmnidistError
from omnidist.vector import infos
from omnidist.vector.arrays import Array, Layout
from omnidist.vector.base import HasEngine
from omnidist.vector.batch import Reply
from omnidist.vector.engine import Description, Engine
from omnidist.vector.gym_batch import GymBatch

_SHARED_ATTRIBUTES = """
    num_envs metadata render_mode observation_space action_space single_observation_space
    single_action_space
"""


class ParallelVectorEnv(HasEngine, VectorEnv):  # type: ignore[type-arg]
    """Steps Gymnasium environments in worker processes, with the results of `SyncVectorEnv`.

    It is local: it needs no `fork`, and no other rank takes part. The first four arguments are
    those of `SyncVectorEnv`. The functions in `env_fns` are copied to the workers with cloudpickle.

    Args:
        workers: how many processes share the environments. By default there is one for each of
            this process's cores, and at most one for each environment. 0 steps them in the caller.
        max_restarts: how many failures to recover from in all. An environment that raises is built
            again, and a worker that dies or hangs is replaced. Each lost episode ends as truncated,
            with `info["restarted"]` true. The failure after the last is raised.
        timeout: the seconds after which one environment's step, reset or call counts as a death of
            its worker. Building an environment has no deadline.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Env[Any, Any]]],
        copy: bool = True,
        observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        *,
        workers: int | None = None,
        max_restarts: int = 0,
        timeout: float | None = None,
    ):
        self.env_fns, self.copy, self.observation_mode = env_fns, copy, observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self._resets_itself = self.autoreset_mode is not AutoresetMode.DISABLED
        resets_at_once = self.autoreset_mode is AutoresetMode.SAME_STEP
        make_batch = functools.partial(GymBatch, resets_at_once=resets_at_once)
        self._engine = Engine(env_fns, make_batch, self._lay_out, workers, max_restarts, timeout)

    def _lay_out(self, envs: list[Description]) -> Layout:
        """Let `SyncVectorEnv` check the environments' spaces, and work out the vector's."""
        stand_ins: Any = [lambda env=env: env for env in envs]
        model = SyncVectorEnv(stand_ins, False, self.observation_mode, self.autoreset_mode)
        vars(self).update({name: getattr(model, name) for name in _SHARED_ATTRIBUTES.split()})
        return Layout(
            len(envs), self.single_observation_space, self.single_action_space, np.float64
        )

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        count = self.num_envs
        seeds: Any = [None] * count if seed is None else seed
        if isinstance(seed, numbers.Integral):
            seeds = range(int(seed), int(seed) + count)
        if len(seeds) != count:
            raise ValueError(f"there are {len(seeds)} seeds for {count} environments")
        indices: Iterable[int] = range(count)
        if options is not None and "reset_mask" in options:
            # `SyncVectorEnv` removes the mask too, and Gymnasium's wrappers see that.
            indices = _check_mask(options.pop("reset_mask"), count).nonzero()[0].tolist()
        engine = self._engine
        replies = engine.reset({i: {"seed": seeds[i], "options": options} for i in indices})
        return engine.arrays.read_all(engine.buffer, self.copy), self._merge_infos(replies)

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        self._start_step(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Start a step, and return at once. Call `step_wait` for its results."""
        if self._engine.has_step:
            raise OmnidistError("step_async was called twice, with no step_wait in between")
        self._start_step(actions)

    def _start_step(self, actions: Any) -> None:
        engine = self._engine
        if not self._resets_itself:
            last = engine.arrays.buffers[engine.buffer]
            if (ended := last.terminated | last.truncated).any():
                raise AssertionError(  # as from `SyncVectorEnv`
                    f"autoreset is disabled, so reset environment {ended.argmax()} before this step"
                )
        engine.start_step(actions, self._split)

    def _split(self, actions: Any) -> list[Any]:
        return list(iterate(self.action_space, actions))

    def step_wait(self) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        """Wait for the step that `step_async` started, and return what `step` returns."""
        engine = self._engine
        replies = engine.finish_step()
        _, rewards, terminated, truncated = engine.arrays.buffers[engine.buffer]
        observations = engine.arrays.read_all(engine.buffer, self.copy)
        info = self._merge_infos(replies) if replies else {}
        return observations, rewards.copy(), terminated.copy(), truncated.copy(), info

    def _merge_infos(self, replies: list[Reply]) -> dict[str, Any]:
        return infos.to_arrays([group for reply in replies for group in reply.infos], self)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call each environment's method or read its attribute, and return the results."""
        return tuple(self._engine.call(range(self.num_envs), _call_or_get, name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return a copy of each environment's attribute. As in Gymnasium, a method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set each environment's attribute, through its wrappers. A list or tuple has a value for
        each environment. An environment that is built again gets its latest value."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"there are {len(values)} values for {self.num_envs} environments")
        self._engine.set(name, {i: (_set, name, value) for i, value in enumerate(values)})

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_engine"):  # Older Gymnasiums also close a vector that failed to start.
            self._engine.close()


def _call_or_get(env: Env[Any, Any], name: str, args: Any, kwargs: Any) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*args, **kwargs) if callable(found) else found


def _set(env: Env[Any, Any], name: str, value: object) -> None:
    env.set_wrapper_attr(name, value)


def _check_mask(mask: object, count: int) -> Array:
    if not isinstance(mask, np.ndarray) or mask.dtype != bool:
        raise TypeError(f"options['reset_mask'] must be a NumPy array of bools, not {mask!r}")
    if mask.shape != (count,) or not mask.any():
        raise ValueError(f"options['reset_mask'] must have {count} values, some True, not {mask}")
    return mask
