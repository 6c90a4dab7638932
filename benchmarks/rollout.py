"""Compares the steps per second of Rollout and of waiting for every rank, with uneven step times.

    python benchmarks/rollout.py

The environment sleeps, so that 8 ranks fit on 2 cores. The two contenders alternate, get the same
heavy-tailed step times, and end each rollout with a weighted avg_grads. Use an otherwise idle
machine.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray

import omnidist
from omnidist import Rollout, print_once

StepTimes = Callable[[np.random.Generator, int], NDArray[np.float64]]


def slow_scenes(rng: np.random.Generator, steps: int) -> NDArray[np.float64]:
    return 0.001 * rng.lognormal(0, 1) * rng.lognormal(0, 0.25, steps)


def slow_steps(rng: np.random.Generator, steps: int) -> NDArray[np.float64]:
    return 0.0005 * (1 + rng.pareto(1.5, steps))


# A step cannot be interrupted, so the second case shows how much Rollout still gains when a slow
# step says nothing about the next.
DISTRIBUTIONS: dict[str, StepTimes] = {
    "Slow scenes: each rollout draws a log-normal step time (median 1 ms, sigma 1), and each "
    "step a log-normal factor (sigma 0.25)": slow_scenes,
    "Slow steps: each step draws its own Pareto time (at least 0.5 ms, shape 1.5)": slow_steps,
}


def collect(loop: Iterable[int], step_times: list[float]) -> tuple[int, float]:
    """Return the steps of all ranks, and the seconds until all have averaged their gradients."""
    parameter = torch.zeros(5000)
    parameter.grad = torch.ones(5000)
    omnidist.barrier()
    start, done = time.perf_counter(), 0
    for step in loop:
        time.sleep(step_times[step])
        done += 1
    omnidist.avg_grads(parameter, weight=done)
    seconds = time.perf_counter() - start
    return int(omnidist.dist_sum(done)), float(omnidist.dist_max(seconds))


def compare(draw: StepTimes, steps: int, rounds: int, seed: int) -> None:
    rng = np.random.default_rng([seed, omnidist.get_rank()])
    loops: dict[str, Iterable[int]] = {"wait for all": range(steps), "Rollout": Rollout(steps)}
    totals = {name: np.zeros(2) for name in loops}
    for turn in range(rounds):
        step_times = draw(rng, steps).tolist()
        for name in sorted(loops, reverse=turn % 2 == 1):
            totals[name] += collect(loops[name], step_times)
    most, slowest = totals["wait for all"]
    for name, (done, seconds) in totals.items():
        print_once(
            f"  {name:12}  {done / seconds:6,.0f} steps/s  {done / seconds * slowest / most:5.2f}x"
            f"  {done / most:4.0%} of the steps",
            flush=True,
        )


def polling_seconds() -> float:
    """Return Rollout's overhead per step on rank 0, while the others sleep in their first step."""
    best = math.inf
    for _ in range(5):
        rollout, start = Rollout(100_000, min_fraction=0), math.nan
        for step in rollout:
            if step == 0:
                if not omnidist.is_master():
                    time.sleep(0.2)
                    break
                start = time.perf_counter()
        if rollout.steps_done:
            best = min(best, (time.perf_counter() - start) / rollout.steps_done)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parallel", type=int, default=8)
    parser.add_argument("--steps", type=int, default=64, help="in a rank's rollout")
    parser.add_argument("--rounds", type=int, default=32, help="rollouts for each contender")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if omnidist.fork(args.parallel):
        sys.exit()
    print_once(f"{omnidist.world_size()} ranks, {args.rounds} rollouts of {args.steps} steps")
    for description, draw in DISTRIBUTIONS.items():
        print_once(description)
        compare(draw, args.steps, args.rounds, args.seed)
    print_once(f"The loop and its polling: {polling_seconds() * 1e9:.0f} ns a step")


if __name__ == "__main__":
    main()
