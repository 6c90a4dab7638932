"""Steps a worker's environments by Stable-Baselines3's rules.

It lies outside `sb3/`, since importing that package imports SB3 and torch, which take seconds.
"""

import builtins
import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium

from omnidist.rl.sub_envs import layers
from omnidist.vector import infos, standalone
from omnidist.vector.batch import Batch

_MONITOR_FILE = "monitor.csv"  # how the name of each file of a `Monitor` ends

# A worker imports this module before it unpickles the factories, which refer to these.
standalone.NAMES |= {
    f"stable_baselines3.common.{name}" for name in ("monitor", "vec_env.patch_gym")
}


class SB3Batch(Batch):
    """Replies with the steps' infos as `infos`, and the resets' as `values`, by environment."""

    allows_squeezing = True  # as `DummyVecEnv` does

    def __init__(self, env_fns: Mapping[int, Callable[[], Any]]):
        super().__init__(env_fns)
        self._index_by_env_id: dict[int, int] = {}

    def _make(self, index: int, is_restart: bool) -> Any:
        with _sparing_monitor_files() if is_restart else contextlib.nullcontext():
            env = self._env_fns[index]()
        if not isinstance(env, gymnasium.Env):
            from stable_baselines3.common.vec_env.patch_gym import _patch_env

            env = _patch_env(env)
        if not is_restart and self._index_by_env_id.setdefault(id(env.unwrapped), index) != index:
            raise ValueError("two of env_fns returned the same environment; each must make its own")
        return env

    def _step(self, index: int, action: Any) -> None:
        transition = self._stepped[index].step(action)
        observation, reward, terminated, truncated, info = transition
        added = {"TimeLimit.truncated": truncated and not terminated}
        if terminated or truncated:
            final, info, self._values[index] = self._autoreset(index, transition)
            added["terminal_observation"] = final
        else:
            self._store(index, observation, reward, False, False)
            if not info and truncated is False:  # The caller fills this in, which is quicker.
                return
        infos.add(self._infos, index, {**info, **added})

    def _add_reset_info(self, index: int, info: dict[str, Any]) -> None:
        self._values[index] = info


@contextlib.contextmanager
def _sparing_monitor_files() -> Iterator[None]:
    """Give a `Monitor` that is made in the block a new file, or it would empty the old one's.

    This wraps `open`, since wrapping SB3's class would mean importing it.
    """
    usual = builtins.open

    def open_another(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str) and file.endswith(_MONITOR_FILE) and "w" in mode:
            stem = file.removesuffix(_MONITOR_FILE)
            file = f"{stem}restart-{os.urandom(4).hex()}.{_MONITOR_FILE}"
        return usual(file, mode, *args, **kwargs)

    builtins.open = open_another
    try:
        yield
    finally:
        builtins.open = usual


# These are the functions that `ParallelVecEnv` calls on the environments.


def call_method(env: gymnasium.Env[Any, Any], name: str, args: Any, kwargs: Any) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def is_wrapped(env: gymnasium.Env[Any, Any], kind: type) -> bool:
    return any(isinstance(each, kind) for each in [*layers(env)][:-1])
