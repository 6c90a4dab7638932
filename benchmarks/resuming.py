"""Measures how much `resumable` slows the PPO example on CartPole when nothing fails.

    python benchmarks/resuming.py

Two trainers in one job take turns, one update at a time. One is a bare loop, and the other saves
with `resumable`, whose clock runs only in its own turns. Use an otherwise idle machine.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import omnidist
from harness import report
from harness.trainers import Trainer


class Stopwatch:
    """Counts the time that is spent inside its `with` blocks."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds = self.now()

    def now(self) -> float:
        return self.seconds + time.perf_counter() - self._start


def measure(updates: int, path: Path) -> report.Row:
    bare, saving = (Trainer("omnidist", "cheap", omnidist.local_share(4)) for _ in range(2))
    bare.update()  # The first update of a process is slow.
    bare_time, saving_time = Stopwatch(), Stopwatch()
    clock = SimpleNamespace(monotonic=saving_time.now)
    with mock.patch("omnidist.checkpoint.resumable.time", clock):
        with saving_time:
            rounds = omnidist.resumable(path, range(updates), saving.state())
        for _ in range(updates):
            with bare_time:
                bare.update()
            with saving_time:
                next(rounds)
                saving.update()
        with saving_time:
            next(rounds, None)  # This makes the last save.
    return {
        "updates": updates,
        "bare, s": bare_time.seconds,
        "resumable, s": saving_time.seconds,
        "slower by": saving_time.seconds / bare_time.seconds - 1,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parallel", type=int, default=2, help="number of ranks")
    parser.add_argument("--updates", type=int, default=400, help="of each trainer, in each run")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=report.FOLDER / "resuming")
    options = parser.parse_args()
    if omnidist.fork(options.parallel):
        sys.exit()
    with tempfile.TemporaryDirectory() as own:
        folder = Path(omnidist.broadcast_object(own))
        rows = [measure(options.updates, folder / f"{run}.pt") for run in range(options.runs)]
    if omnidist.is_master():
        report.write(options.out, report.table(rows, {"slower by": ".1%"}), rows)


if __name__ == "__main__":
    main()
