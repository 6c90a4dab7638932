"""Times several implementations (contenders) of a step, interleaved so that noise hits all alike.

Every rank must make the same calls.
"""

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

import omnidist
from harness.report import Row

Step = Callable[[], object]

BURST_SECONDS = 0.05
FEWEST_ROUNDS = 3


def burst(step: Step, calls: int, group: omnidist.Group | None = None) -> list[float]:
    """Call `step` repeatedly, and return the seconds that each call took on the slowest rank."""
    with group or contextlib.nullcontext():
        step()  # This untimed call aligns the ranks and fills the caches.
        timestamps = [time.perf_counter()]
        for _ in range(calls):
            step()
            timestamps.append(time.perf_counter())
    return omnidist.dist_max(np.diff(timestamps)).tolist()


def time_interleaved(
    steps: dict[str, Step], seconds: float, within: Mapping[str, omnidist.Group] | None = None
) -> list[Row]:
    """Time the contenders for about `seconds` in all, and return a row for each.

    Ratios are relative to the first contender. `within` gives the group for contenders that run in
    one.
    """
    groups = within or {}
    calls = {
        name: max(
            1,
            int(min(BURST_SECONDS, seconds) / statistics.median(burst(step, 3, groups.get(name)))),
        )
        for name, step in steps.items()
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    rounds, end = 0, time.monotonic() + seconds
    while rounds < FEWEST_ROUNDS or omnidist.dist_all(time.monotonic() < end):
        rounds += 1
        for name, step in steps.items():
            times[name] += burst(step, calls[name], groups.get(name))
    first = statistics.median(next(iter(times.values())))
    return [
        {
            "by": name,
            "median, µs": statistics.median(each) * 1e6,
            "99th percentile, µs": np.percentile(each, 99) * 1e6 if len(each) >= 100 else None,
            "ratio": statistics.median(each) / first,
            "calls": len(each),
        }
        for name, each in times.items()
    ]
