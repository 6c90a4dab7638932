"""Measures what failures cost PPO on CartPole: the time to recover, steps, and time to a return.

    python benchmarks/failures.py --rllib .venv/rllib/bin/python
    python benchmarks/failures.py --by resumable --faults kill --seeds 1

After every few seconds of training, the simulator segfaults, raises or hangs, or a trainer's
process is killed. A run ends when the simulator's last 100 episodes reach the target. For each
seed, the contenders run one after another, since suspending them in turns would set off their
timeouts. RLlib needs `unshare` and `ip`. Use an otherwise idle machine.
"""

import argparse
import contextlib
import os
import re
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import psutil

from harness import report
from harness.flaky_env import FOLDER_VARIABLE, HANG_SECONDS
from harness.report import Row

HERE = Path(__file__).resolve().parent
FAULTS = ["segfault", "raise", "hang", "kill"]
LONGEST_SECONDS = 600

# These are the sizes of CleanRL's ppo.py, which the other libraries' scripts have too.
PPO_FLAGS = (
    "--env harness.flaky_env:FlakyCartPole-v1 --num-envs 4 --batch 512 --minibatches 4 --epochs 4 "
    "--lr 2.5e-4 --entropy-bonus 0.01 --no-normalize --gae-lambda 0.95 --max-kl inf "
    "--steps 10000000 --target-return inf --csv /dev/stdout"
)
SHELL_LOOP = ["sh", "-c", 'until "$@"; do :; done', "sh"]
# The new network has only loopback. The new process namespace ends Ray's daemons with its driver.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"; exit', "sh"]


class Contender(NamedTuple):
    name: str
    command: list[str]
    faults: list[str]


def contenders(seed: int, rllib: str | None) -> Iterator[Contender]:
    flags = [*PPO_FLAGS.split(), f"--seed={seed}"]
    vector = [sys.executable, str(HERE.parent / "examples" / "ppo.py"), *flags, "--workers=2"]
    vector += ["--max-restarts=1000", f"--timeout={HANG_SECONDS}"]
    yield Contender("ParallelVectorEnv with restarts", vector, FAULTS[:3])
    ranks = [sys.executable, "-m", "harness.resuming_ppo", *flags, "--parallel=2"]
    yield Contender("2 ranks with resumable", [*ranks, "--checkpoint=checkpoint"], FAULTS)
    arguments = ["checkpoint", str(seed)]
    sb3 = [sys.executable, "-m", "harness.resuming_sb3", *arguments]
    yield Contender("SB3 in a shell loop", [*SHELL_LOOP, *sb3], FAULTS)
    if rllib:
        command = [*ISOLATED, os.path.abspath(rllib), "-m", "harness.resuming_rllib", *arguments]
        yield Contender("RLlib", [*SHELL_LOOP, *command], FAULTS)


class Run:
    """One training command, which gets a fault after each `period` seconds of training."""

    def __init__(self, fault: str, period: float, folder: Path):
        self._fault, self._period, self._folder = fault, period, folder
        self._lines: set[str] = set()
        self._updates: list[tuple[float, int]] = []  # the time and the steps of each
        self._recoveries: list[float] = []
        self._next_fault = float("inf")

    def measure(self, command: list[str], target: float) -> Row:
        start, errors = time.monotonic(), self._folder / "errors"
        with errors.open("wb") as file, self._started(command, file.fileno()) as process:
            assert process.stdout
            while True:
                if process.poll() is not None or time.monotonic() - start > LONGEST_SECONDS:
                    sys.exit(f"{command} has not reached the target:\n{errors.read_text()[-4000:]}")
                if self._fault and time.monotonic() > self._next_fault:
                    self._request_fault()
                is_readable = select.select([process.stdout], [], [], 0.05)[0]
                is_update = is_readable and self._read(process.stdout.readline().decode())
                if is_update and self._has_reached(target):
                    counts = [path.read_bytes() for path in self._folder.glob("steps-*")]
                    break
        (first, first_steps), (last, steps) = self._updates[0], self._updates[-1]
        return {
            "seconds": last - start,
            "start-up": first - start,
            "steps": steps,
            "steps/s": (steps - first_steps) / (last - first),
            "recoveries": self._recoveries,
            "steps lost": sum(int.from_bytes(each, sys.byteorder) for each in counts) - steps,
        }

    @contextlib.contextmanager
    def _started(self, command: list[str], stderr: int) -> Iterator[subprocess.Popen[bytes]]:
        folder = str(self._folder)
        env = os.environ | {
            FOLDER_VARIABLE: folder,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.getenv("PYTHONPATH")])),
            "OMP_NUM_THREADS": "1",
            "OMNIDIST_TIMEOUT": str(HANG_SECONDS),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_timeout_ms_task_wait_for_death_info": "50",  # The default costs each crash 1 s.
            **dict.fromkeys(["HOME", "TMPDIR", "SB3_LOGDIR"], folder),
        }
        with subprocess.Popen(
            command, bufsize=0, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=stderr
        ) as process:
            try:
                yield process
            finally:
                process.kill()
                # A killed trainer may have left its workers behind.
                while left := list(processes_with(FOLDER_VARIABLE, folder)):
                    for each in left:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            each.kill()

    def _request_fault(self) -> None:
        self._next_fault = float("inf")
        (self._folder / "next").write_text(self._fault)
        (self._folder / "next").rename(self._folder / "request")

    def _has_reached(self, target: float) -> bool:
        returns = (self._folder / "returns").read_text().split()[-100:]
        return len(returns) == 100 and fmean(map(int, returns)) >= target

    def _read(self, line: str) -> bool:
        """Take in a line of the command's output, and return whether it shows a new update."""
        now, cells = time.monotonic(), line.split(",")
        if cells[0].isdecimal() and line not in self._lines:  # A resumed run repeats its log.
            self._lines.add(line)
            self._updates.append((now, int(cells[0])))
            faults = [float(path.name.split("-")[1]) for path in self._folder.glob("fault-*")]
            has_recovered = len(faults) > len(self._recoveries)
            if has_recovered:
                self._recoveries.append(now - max(faults))
            if has_recovered or len(self._updates) == 1:
                self._next_fault = now + self._period
            return True
        return False


def processes_with(variable: str, value: str) -> Iterator[psutil.Process]:
    for each in psutil.process_iter(["environ"]):
        if (each.info["environ"] or {}).get(variable) == value:
            yield each


def summarise(results: list[Row]) -> Iterator[Row]:
    """Yield a row for each contender and fault, compared with its runs that had no fault."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for each in results:
        groups.setdefault((each["by"], each["fault"]), []).append(each)
    for (name, fault), runs in groups.items():
        own, undisturbed = (
            {key: median(run[key] for run in each) for key in ("seconds", "steps/s", "start-up")}
            for each in (runs, groups[name, ""])
        )
        recoveries = [seconds for run in runs for seconds in run["recoveries"]]
        lost = sum(run["steps lost"] for run in runs)
        yield {
            "by": name,
            "fault": fault or "none",
            "faults": len(recoveries),
            "to the next update, s": median(recoveries) if recoveries else None,
            "longest, s": max(recoveries, default=None),
            "steps lost a fault": round(lost / len(recoveries)) if recoveries else None,
            "seconds": own["seconds"],
            "each seed": ", ".join(f"{run['seconds']:.0f}" for run in runs),
            "over undisturbed": own["seconds"] / undisturbed["seconds"],
            "steps/s": own["steps/s"],
            "time a step, over undisturbed": undisturbed["steps/s"] / own["steps/s"],
            "start-up, s": own["start-up"],
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rllib", help="a Python that has RLlib; without it, RLlib is left out")
    add("--by", default="", help="a pattern for the names of the contenders to run")
    add("--faults", nargs="*", choices=FAULTS, default=FAULTS)
    add("--seeds", type=int, nargs="+", default=[1, 2, 3])
    add("--period", type=float, default=5, help="seconds of training before each fault")
    add("--target", type=float, default=300, help="the mean return of the last 100 episodes")
    add("--out", type=Path, default=report.FOLDER / "failures", help="without a suffix")
    options = parser.parse_args()
    results = []
    for seed in options.seeds:
        for name, command, faults in contenders(seed, options.rllib):
            wanted = ["", *(each for each in faults if each in options.faults)]
            for fault in wanted if re.search(options.by, name) else ():
                with tempfile.TemporaryDirectory() as folder:
                    run = Run(fault, options.period, Path(folder)).measure(command, options.target)
                report.progress(f"seed {seed}, {name}, {fault or 'no fault'}: {run}")
                results.append({"by": name, "fault": fault, "seed": seed, **run})
    rows = list(summarise(results))
    formats = {"over undisturbed": ".2f", "time a step, over undisturbed": ".2f"}
    report.write(options.out, report.table(rows, formats), {"rows": rows, "runs": results})


if __name__ == "__main__":
    main()
