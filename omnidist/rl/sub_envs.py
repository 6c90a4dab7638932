"""Calls a function on each sub-environment of a vector, in the process that holds it."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

WORKER_METHOD = "_omnidist_call"
# How a parallel vector's workers pickle these types for their caller, in place of `__reduce__`.
WORKER_REDUCERS: dict[type, Callable[[Any], Any]] = {}


@functools.singledispatch
def call_on_each(vector: object, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Return `function(env, *args)` for each environment of an unwrapped vector environment, or []
    for an object of an unregistered type. Results from worker processes are copies."""
    return []


@functools.singledispatch
def set_on_each(vector: object, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Do as `call_on_each`. A vector that rebuilds an environment repeats the latest such call."""
    return call_on_each(vector, function, *args)


@call_on_each.register(SyncVectorEnv)
def call_here(vector: Any, function: Callable[..., Any], *args: Any) -> list[Any]:
    return [function(env, *args) for env in vector.envs]


@call_on_each.register(AsyncVectorEnv)
def _call_in_workers(vector: Any, function: Callable[..., Any], *args: Any) -> list[Any]:
    vector.set_attr(WORKER_METHOD, call_in_worker)
    return list(vector.call(WORKER_METHOD, function, *args))


def call_in_worker(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(env, *args)`, when a worker calls this as a method of its environment.

    A function that is set on an object is not given `self`, and neither Gymnasium nor SB3 has
    another way to run code in a worker. So `env` is taken from the caller's local variables.
    """
    variables = sys._getframe(1).f_locals.values()
    return function(next(each for each in variables if isinstance(each, gymnasium.Env)), *args)


def layers(env: Any) -> Iterator[Any]:
    """Yield a single environment's wrappers, outermost first, and then the environment itself."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env
