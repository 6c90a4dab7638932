"""Finds the wrappers and the individual environments inside an SB3 `VecEnv`."""

from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecNormalize,
)

from omnidist.rl.sub_envs import WORKER_METHOD, call_here, call_in_worker, call_on_each, layers

call_on_each.register(DummyVecEnv, call_here)


@call_on_each.register(SubprocVecEnv)
def _call_in_workers(vector: SubprocVecEnv, function: Callable[..., Any], *args: Any) -> list[Any]:
    vector.set_attr(WORKER_METHOD, call_in_worker)
    return vector.env_method(WORKER_METHOD, function, *args)


def vec_wrappers(env: VecEnv | None) -> Iterator[VecEnvWrapper]:
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv


def innermost(env: VecEnv) -> VecEnv:
    """Return `env.unwrapped`. If that is not an SB3 `VecEnv`, return the wrapper around it."""
    while isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv):
        env = env.venv
    return env


def normalizers(env: VecEnv | None) -> list[VecNormalize]:
    return [wrapper for wrapper in vec_wrappers(env) if isinstance(wrapper, VecNormalize)]


def has_gymnasium_normalizers(env: VecEnv | None) -> bool:
    return env is not None and any(call_on_each(innermost(env), _is_normalized))


def _is_normalized(env: Any) -> bool:
    return any(isinstance(each, NormalizeObservation | NormalizeReward) for each in layers(env))
