"""Builds the vector environments that vector.py compares, each as its expert would set it up."""

import contextlib
import importlib.util
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from harness import report
from omnidist.system import cpus
from omnidist.vector import ParallelVectorEnv

Run = Callable[[float], int]  # steps for about this many seconds, and counts the environment steps
Opened = contextlib.AbstractContextManager[Run]


def make_env(name: str) -> gym.Env[Any, Any]:
    return gym.make(f"ale_py:ALE/{name}" if name.startswith("Pong") else name)


def random_actions(name: str, count: int, seed: int = 0) -> Iterator[Any]:
    with make_env(name) as env:
        space = gym.vector.utils.batch_space(env.action_space, count)
    space.seed(seed)
    return itertools.cycle([space.sample() for _ in range(499)])


def repeat(step: Callable[[Any], object], actions: Iterator[Any], seconds: float) -> int:
    steps, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        step(batch := next(actions))
        steps += len(batch)
    return steps


@contextlib.contextmanager
def standard(make_vector: Callable[..., Any], name: str, count: int) -> Iterator[Run]:
    """Open a vector that has Gymnasium's or SB3's interface."""
    with contextlib.closing(make_vector([partial(make_env, name)] * count)) as vector:
        vector.reset()
        yield partial(repeat, vector.step, random_actions(name, count))


@contextlib.contextmanager
def bare_processes(in_lock_step: bool, name: str, count: int) -> Iterator[Run]:
    """Run a `SyncVectorEnv` on each core, with no caller and no data to move.

    Running freely, they show what the cores can give. In lock step they spin until all have
    finished each step, which shows what is lost because steps and cores differ in speed.
    """
    context = multiprocessing.get_context("fork")
    shares = cpus.shares(min(report.cores(), count), hardware_threads=True)
    steps = memoryview(context.RawArray("q", 16 * len(shares))).cast("B").cast("q")[::16]
    each = count // len(shares)

    def work(number: int) -> None:
        os.sched_setaffinity(0, shares[number])
        vector = gym.vector.SyncVectorEnv([partial(make_env, name)] * each)
        vector.reset()
        for actions in random_actions(name, each, seed=number):
            vector.step(actions)
            steps[number] += each
            while in_lock_step and min(steps) < steps[number]:
                pass

    def run(seconds: float) -> int:
        before = sum(steps)
        time.sleep(seconds)
        return int(sum(steps) - before)

    processes = [context.Process(target=work, args=[number]) for number in range(len(shares))]
    with contextlib.ExitStack() as stack:
        for process in processes:
            process.start()
            stack.callback(process.kill)
        while not all(steps) and all(each.is_alive() for each in processes):
            time.sleep(0.05)
        yield run


@contextlib.contextmanager
def envpool(parts: int, name: str, count: int) -> Iterator[Run]:
    """Open EnvPool's own C++ port. With two `parts` it returns the first half to be ready."""
    import envpool

    batch, threads = count // parts, report.cores()
    pool = envpool.make_gymnasium(
        name, num_envs=count, batch_size=batch, num_threads=threads, thread_affinity_offset=0
    )
    pool.async_reset()

    def step(actions: Any) -> None:
        pool.send(actions, pool.recv()[-1]["env_id"])

    dtype = pool.action_space.dtype if pool.action_space.shape else np.int32
    actions = [each.astype(dtype) for each in itertools.islice(random_actions(name, batch), 499)]
    yield partial(repeat, step, itertools.cycle(actions))


@contextlib.contextmanager
def pufferlib(workers: int, parts: int, name: str, count: int) -> Iterator[Run]:
    """Open PufferLib's pool. With two `parts` it steps one half while the caller has the other."""
    import pufferlib.emulation
    import pufferlib.vector

    def make(buf: object = None, seed: int = 0) -> Any:
        return pufferlib.emulation.GymnasiumPufferEnv(make_env(name), buf=buf)

    backend, batch = pufferlib.vector.Multiprocessing, count // parts
    options = {"num_workers": workers, "batch_size": batch, "overwork": True}
    with contextlib.closing(
        pufferlib.vector.make(make, backend=backend, num_envs=count, **options)
    ) as pool:
        pool.async_reset()
        dtype = pool.action_space.dtype

        def step(actions: Any) -> None:
            pool.recv()
            pool.send(actions)

        actions = [x.astype(dtype) for x in itertools.islice(random_actions(name, batch), 499)]
        yield partial(repeat, step, itertools.cycle(actions))


def contenders(count: int) -> dict[str, Callable[[str, int], Opened]]:
    """Return the installed contenders. Those that fork come before EnvPool, which has threads."""
    found: dict[str, Callable[[str, int], Opened]] = {
        "ParallelVectorEnv": partial(standard, ParallelVectorEnv),
        "SyncVectorEnv": partial(standard, gym.vector.SyncVectorEnv),
        "bare processes": partial(bare_processes, False),
        "bare processes in lock step": partial(bare_processes, True),
        "AsyncVectorEnv": partial(standard, partial(gym.vector.AsyncVectorEnv, context="fork")),
    }
    with contextlib.suppress(ImportError):
        from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

        from omnidist.compat.sb3 import ParallelVecEnv

        found["ParallelVecEnv"] = partial(standard, ParallelVecEnv)
        found["DummyVecEnv"] = partial(standard, DummyVecEnv)
        found["SubprocVecEnv"] = partial(standard, partial(SubprocVecEnv, start_method="fork"))
    if importlib.util.find_spec("pufferlib"):
        # Its caller spins as its workers do, so it is also tried with a core left for the caller.
        fewer = max(n for n in range(1, max(2, report.cores())) if count % n == 0)
        most = max(n for n in range(2, max(2, report.cores()) + 1, 2) if count % n == 0)
        for workers, parts in (fewer, 1), (most, 1), (most, 2):
            how = f"{workers} worker{'s' * (workers > 1)}{', in halves' * (parts > 1)}"
            found[f"PufferLib, {how}"] = partial(pufferlib, workers, parts)
    if importlib.util.find_spec("envpool"):
        found |= {"EnvPool": partial(envpool, 1), "EnvPool, in halves": partial(envpool, 2)}
    return found
