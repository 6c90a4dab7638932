"""Checks the arguments that both libraries' vectors take."""

from collections.abc import Callable, Iterable
from typing import Any

from omnidist.system.arguments import check_int


def check_factories(env_fns: Any) -> list[Callable[[], Any]]:
    if not isinstance(env_fns, Iterable) or isinstance(env_fns, str):
        raise TypeError(f"env_fns must be a list of functions, not {env_fns!r}")
    if not (factories := list(env_fns)):
        raise ValueError("env_fns is empty")
    for index, each in enumerate(factories):
        if not callable(each):
            raise TypeError(f"env_fns[{index}] must be a function that makes an env, not {each!r}")
    return factories


def count_workers(workers: object, cores: int, max_restarts: int, timeout: float | None) -> int:
    if workers is None:  # On one core a worker gains no speed, but it does contain a crash.
        return cores if cores > 1 or max_restarts or timeout else 0
    count = check_int("workers", workers, 0, hint=" or None")
    if timeout and not count:
        raise ValueError("timeout needs a worker, since a step in the caller cannot be ended")
    return count
