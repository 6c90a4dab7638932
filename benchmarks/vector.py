"""Times the parallel vector environments against the alternatives, with random actions.

    python benchmarks/vector.py
    python benchmarks/vector.py --only steps --envs CartPole-v1:64 Hopper-v5:32

"steps" compares steps a second. The contenders take turns, and the others' processes are suspended
meanwhile. Those that are not installed are left out. "costs" measures what decides how far a vector
scales, and what a crash costs. "crowded" runs two jobs on the same cores. time_to_result.py times
whole training runs. Use an otherwise idle machine.
"""

import argparse
import contextlib
import logging
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from harness import report
from harness.report import Row
from harness.vector_contenders import Run, contenders, standard
from omnidist.vector import ParallelVectorEnv

ENVS = ["CartPole-v1:8", "CartPole-v1:64", "Hopper-v5:8", "HalfCheetah-v5:8", "Humanoid-v5:8"]
ENVS += ["Pong-v5:8"]
TURN_SECONDS = 0.1
SLEEP_SECONDS = 0.005


def send(processes: set[psutil.Process], number: int) -> None:
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.send_signal(number)


def time_steps(name: str, count: int, options: argparse.Namespace) -> list[Row]:
    runs: dict[str, tuple[Run, set[psutil.Process]]] = {}
    with contextlib.ExitStack() as stack:
        for by, open_vector in contenders(count).items():
            if by in ("ParallelVectorEnv", "SyncVectorEnv") or re.search(options.by, by):
                before = set(psutil.Process().children())
                run = stack.enter_context(open_vector(name, count))
                run(TURN_SECONDS)
                runs[by] = run, set(psutil.Process().children()) - before
                send(runs[by][1], signal.SIGSTOP)
                stack.callback(send, runs[by][1], signal.SIGCONT)
        rates: dict[str, list[float]] = {by: [] for by in runs}
        for _ in range(options.rounds):
            for by, (run, processes) in runs.items():
                send(processes, signal.SIGCONT)
                run(TURN_SECONDS / 5)  # untimed, to fill the caches
                start = time.perf_counter()
                rates[by].append(run(TURN_SECONDS) / (time.perf_counter() - start))
                send(processes, signal.SIGSTOP)
    return [
        {
            "environments": f"{name} x {count}",
            "by": by,
            "steps/s": median(own),
            # Ratios are taken round by round, since the machine's speed drifts.
            "over SyncVectorEnv": float(np.median(np.divide(own, rates["SyncVectorEnv"]))),
            "ParallelVectorEnv over it": float(
                np.median(np.divide(rates["ParallelVectorEnv"], own))
            ),
        }
        for by, own in rates.items()
    ]


def compare_steps(options: argparse.Namespace) -> list[Row]:
    rows = []
    for name, _, count in (each.rpartition(":") for each in options.envs):
        report.progress(f"{name} x {count}")
        rows += time_steps(name, int(count), options)
    return rows


class Idle(gym.Env[Any, Any]):
    """An environment whose step does nothing, or only sleeps."""

    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)

    def __init__(self, seconds: float = 0):
        self._seconds, self._observation = seconds, np.zeros(4, np.float32)

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:  # type: ignore[override]
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._seconds:
            time.sleep(self._seconds)
        return self._observation, 0.0, False, False, {}


def seconds_of(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def callers_microseconds(make_vector: Callable[..., Any], rounds: int) -> float:
    """Time the two halves of a step, for each environment, with the workers' time left out."""
    with contextlib.closing(make_vector([Idle] * 1024, workers=report.cores())) as vector:
        vector.reset()
        actions, times = np.zeros(1024, int), []
        for _ in range(5 * rounds):
            starting = seconds_of(vector.step_async, actions)
            time.sleep(0.02)
            times.append(starting + seconds_of(vector.step_wait))
    return median(times) / 1024 * 1e6


def bare_sleepers_percent(rounds: int) -> float:
    """Time 32 forked processes that a semaphore wakes to sleep. No vector can do much better."""
    context = multiprocessing.get_context("fork")
    starts, done = [context.Semaphore(0) for _ in range(32)], context.Semaphore(0)

    def work(start: Any) -> None:
        while start.acquire():
            time.sleep(SLEEP_SECONDS)
            done.release()

    def step() -> None:
        for start in starts:
            start.release()
        for _ in starts:
            done.acquire()

    with contextlib.ExitStack() as stack:
        for start in starts:
            (process := context.Process(target=work, args=[start])).start()
            stack.callback(process.join)
            stack.callback(process.kill)
        return 100 * SLEEP_SECONDS / median(seconds_of(step) for _ in range(20 * rounds))


def measure_costs(rounds: int) -> Iterator[tuple[str, float]]:
    label = "the caller's µs for each of 1,024 environments and each step"
    yield label, callers_microseconds(ParallelVectorEnv, rounds)
    with contextlib.suppress(ImportError):
        from omnidist.compat.sb3 import ParallelVecEnv

        yield (
            "the same for SB3, which needs a dict for each",
            callers_microseconds(ParallelVecEnv, rounds),
        )
    with contextlib.closing(
        ParallelVectorEnv([partial(Idle, SLEEP_SECONDS)] * 32, workers=32)
    ) as envs:
        envs.reset()
        step = median(seconds_of(envs.step, np.zeros(32, int)) for _ in range(20 * rounds))
    yield (
        "% of the ideal speed, for 32 workers whose steps sleep for 5 ms",
        100 * SLEEP_SECONDS / step,
    )

    yield "the same for bare processes that only wait and sleep", bare_sleepers_percent(rounds)

    start = time.perf_counter()
    envs = ParallelVectorEnv([lambda: gym.make("CartPole-v1")] * 8, max_restarts=rounds)
    with contextlib.closing(envs):
        envs.reset()
        yield "seconds to start, CartPole", time.perf_counter() - start
        times = []
        for _ in range(rounds):
            os.kill(envs.worker_pids[0], signal.SIGKILL)
            times.append(seconds_of(envs.step, np.zeros(8, int)))
        yield "seconds from a worker's SIGKILL to the next step, median", median(times)
        yield "the same, at most", max(times)
        yield (
            "a worker's resident MiB",
            psutil.Process(envs.worker_pids[0]).memory_info().rss / 2**20,
        )
        time.sleep(0.1)
        before, seconds = cpu_seconds_of_children(), rounds / 5
        time.sleep(seconds)
        yield (
            "% of a core that the idle vector uses",
            100 * (cpu_seconds_of_children() - before) / seconds,
        )


def cpu_seconds_of_children() -> float:
    """Sum the scheduler's own figures, which unlike psutil's are finer than 10 ms."""
    children = psutil.Process().children()
    files = [
        path for each in children for path in Path(f"/proc/{each.pid}/task").glob("*/schedstat")
    ]
    return sum(int(path.read_text().split()[0]) for path in files) / 1e9


def list_costs(options: argparse.Namespace) -> list[Row]:
    return [{"measure": name, "value": value} for name, value in measure_costs(options.rounds)]


def serve_job(pipe: Any, name: str, count: int) -> None:
    """Be one job, in its own session, and step the vector that each message names."""
    os.setsid()
    with contextlib.ExitStack() as stack:
        kinds = gym.vector.SyncVectorEnv, ParallelVectorEnv
        runs = [stack.enter_context(standard(kind, name, count)) for kind in kinds]
        while (kind := pipe.recv()) is not None:
            start = time.perf_counter()
            pipe.send(runs[kind](5 * TURN_SECONDS) / (time.perf_counter() - start))


def compare_crowded(options: argparse.Namespace) -> list[Row]:
    rows = []
    for name, _, count in (each.rpartition(":") for each in options.envs):
        pipes = [multiprocessing.Pipe() for _ in range(2)]
        context = multiprocessing.get_context("spawn")
        jobs = [context.Process(target=serve_job, args=[p[1], name, int(count)]) for p in pipes]
        for job in jobs:
            job.start()

        def total_rate(kind: int, pipes: Any = pipes) -> float:
            for pipe, _ in pipes:
                pipe.send(kind)
            return float(sum(pipe.recv() for pipe, _ in pipes))

        total_rate(0)  # untimed, since one job may start before the other
        ratios = [total_rate(1) / total_rate(0) for _ in range(max(1, options.rounds // 3))]
        for (pipe, _), job in zip(pipes, jobs, strict=True):
            pipe.send(None)
            job.join()
        rows.append(
            {
                "environments": f"{name} x {count}",
                "two parallel jobs over two synchronous": median(ratios),
            }
        )
    return rows


def main() -> None:
    parts = {"costs": list_costs, "crowded": compare_crowded, "steps": compare_steps}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=list(parts), default=list(parts))
    add("--envs", nargs="+", default=ENVS, metavar="ID:COUNT")
    add("--by", default="", help="a pattern for the contenders besides the first two")
    add("--rounds", type=int, default=15)
    add("--out", type=Path, default=report.FOLDER / "vector", help="without a suffix")
    options = parser.parse_args()
    logging.getLogger("omnidist").setLevel(logging.ERROR)  # Each restart would be a warning.
    results = {name: part(options) for name, part in parts.items() if name in options.only}
    report.write(options.out, "\n\n".join(map(report.table, results.values())), results)


if __name__ == "__main__":
    main()
