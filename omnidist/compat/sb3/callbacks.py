"""The callbacks that evaluate, save or draw run on rank 0 only."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from stable_baselines3.common.callbacks import (
    BaseCallback,
    CheckpointCallback,
    EvalCallback,
    ProgressBarCallback,
)

from omnidist.compat.sb3.patches import patch, wrapped
from omnidist.world import is_master
from omnidist.world.group import alone

_ONCE = EvalCallback, CheckpointCallback, ProgressBarCallback
_EVENTS = (
    "init_callback",
    "on_training_start",
    "on_rollout_start",
    "on_step",
    "on_rollout_end",
    "on_training_end",
)


@contextlib.contextmanager
def confined(callbacks: object, paused: Callable[[], Any]) -> Iterator[None]:
    """Inside, other ranks skip those, and their children. Rank 0 runs them as a lone process."""
    group = alone()

    def run_alone(event: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with group, paused():
            return event(*args, **kwargs)

    wrapper = run_alone if is_master() else lambda *args, **kwargs: True
    with contextlib.ExitStack() as stack:
        for callback in _find(callbacks, set()):
            events = {name: wrapped(callback, name, wrapper) for name in _EVENTS}
            stack.callback(patch(callback, events))
        yield


def _find(item: object, seen: set[int]) -> Iterator[BaseCallback]:
    """In SB3's containers, and in users' own."""
    if not isinstance(item, BaseCallback | list | tuple | dict) or id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, _ONCE):
        yield item
        return
    if isinstance(item, BaseCallback):
        item = {k: v for k, v in vars(item).items() if k not in ("parent", "locals", "globals")}
    for child in item.values() if isinstance(item, dict) else item:
        yield from _find(child, seen)
