"""Times whole training commands from their start to a target return, at equal total settings.

    python benchmarks/time_to_result.py
    python benchmarks/time_to_result.py --tasks cartpole sb3-cheetah --parallel 2 4 8
    python benchmarks/time_to_result.py --tasks sb3-hopper sb3-pong --by thread

It compares training with omnidist to what a user would run without it, on the same cores. For each
seed the contenders run in turns of one second, and each is timed only during its own turns. It
writes a table, JSON and a plot. The MuJoCo tasks need `gymnasium[mujoco]`, and Pong `ale-py` and
OpenCV. Use an otherwise idle machine.
"""

import argparse
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from harness import report
from harness.alternating_runs import Run, run_in_turns
from harness.report import Row

HERE = Path(__file__).resolve().parent
PPO, ACTORS = (HERE.parent / "examples" / name for name in ("ppo.py", "ppo_actors.py"))
SB3 = HERE / "harness" / "sb3_ppo.py"

# "small" has the sizes of CleanRL's ppo.py, and "medium" the default sizes of examples/ppo.py.
SETTINGS = {
    "small": "--num-envs 4 --batch 512 --minibatches 4 --epochs 4 --lr 2.5e-4 "
    "--entropy-bonus 0.01 --no-normalize",
    "medium": "--num-envs 32 --batch 4096 --minibatches 8 --epochs 10 --lr 3e-4 "
    "--entropy-bonus 0 --normalize",
    "large": "--num-envs 64 --batch 8192 --minibatches 4 --epochs 10 --lr 1e-3 "
    "--entropy-bonus 0 --normalize",
    "Atari": "--num-envs 8 --batch 1024 --minibatches 4 --epochs 4 --lr 2.5e-4 "
    "--entropy-bonus 0.01 --no-normalize",
}
SHARED = "--gae-lambda 0.95 --max-kl inf"  # No update ends early, so all do the same work.


class Task(NamedTuple):
    script: Path
    env: str
    target: float  # the mean return of the last 100 episodes; if inf, the task is all its steps
    size: str
    steps: int = 1_000_000  # the limit, if the target is not reached

    @property
    def title(self) -> str:
        trainer = "SB3" if self.script == SB3 else "ppo.py"
        goal = f"to {self.target:g}" if self.target < math.inf else f"for {self.steps:,} steps"
        return f"{trainer}, {self.env.rpartition(':')[2]} {goal}, {self.size}"

    @property
    def num_envs(self) -> int:
        return int(SETTINGS[self.size].split()[1])


TASKS = {
    "cartpole": Task(PPO, "CartPole-v1", 475, "small", 500_000),
    "hopper": Task(PPO, "Hopper-v5", 600, "medium"),
    "humanoid": Task(PPO, "Humanoid-v5", 300, "medium"),
    "sb3-cartpole": Task(SB3, "CartPole-v1", 200, "small", 500_000),
    "sb3-cheetah": Task(SB3, "HalfCheetah-v5", 0, "medium"),
    "sb3-cheetah-large": Task(SB3, "HalfCheetah-v5", 0, "large"),
    "sb3-hopper": Task(SB3, "Hopper-v5", 300, "medium"),
    "sb3-humanoid": Task(SB3, "Humanoid-v5", 300, "medium"),
    "sb3-pong": Task(SB3, "ale_py:PongNoFrameskip-v4", math.inf, "Atari", 8192),
}


class Contender(NamedTuple):
    name: str
    script: Path
    flags: str = ""
    threads: int | None = None  # OMP_NUM_THREADS
    is_alternative: bool = False  # It uses no part of omnidist to go faster.


def contenders(task: Task, sizes: list[int]) -> Iterator[Contender]:
    is_sb3 = task.script == SB3
    for size in sizes:
        if task.num_envs % size == 0:
            yield Contender(f"{size} ranks in lock step", task.script, f"--parallel {size}")
        if not is_sb3 and size <= task.num_envs:
            name = f"a learner and {size - 1} actor{'s' * (size > 2)}"
            yield Contender(name, ACTORS, f"--parallel {size}")
    ours, here, in_workers = (
        ("ParallelVecEnv", "DummyVecEnv", "SubprocVecEnv")
        if is_sb3
        else ("ParallelVectorEnv", "one process", "AsyncVectorEnv")
    )
    workers = f"--workers {report.cores()}"
    yield Contender(f"{ours}, default threads", task.script, workers)
    yield Contender(f"{ours}, 1 thread", task.script, workers, 1)
    for threads in sorted({1, report.cores()}):
        name = f"{here}, {threads} thread{'s' * (threads > 1)}"
        yield Contender(name, task.script, "", threads, is_alternative=True)
    yield Contender(in_workers, task.script, "--async-envs", 1, is_alternative=True)


def prepare(task: Task, contender: Contender, seed: int) -> Run:
    flags = f"--env {task.env} --steps {task.steps} --target-return={task.target} --seed {seed}"
    flags += f" {SETTINGS[task.size]} {SHARED} {contender.flags} --csv /dev/stdout"
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    if contender.threads:
        env["OMP_NUM_THREADS"] = str(contender.threads)
    return Run([sys.executable, str(contender.script), *flags.split()], env)


def measure(task: Task, sizes: list[int], seeds: list[int], pattern: str) -> list[Row]:
    field = [each for each in contenders(task, sizes) if re.search(pattern, each.name)]
    if not any(each.is_alternative for each in field):
        sys.exit(f"--by {pattern} leaves {task.title} no alternative to compare with")
    rounds = []
    for seed in seeds:
        report.progress(f"{task.title}, seed {seed}")
        rounds.append([prepare(task, each, seed) for each in field])
        run_in_turns(rounds[-1])
    return [
        {
            "task": task.title,
            "target": task.target,
            "by": contender.name,
            "is_alternative": contender.is_alternative,
            "curves": [run.curve for run in runs],
        }
        for contender, *runs in zip(field, *rounds, strict=True)
    ]


def summarise(results: list[Row]) -> list[Row]:
    """Summarise one task. Speeds are compared seed by seed, since the machine's speed drifts."""
    rates, seconds = {}, {}
    for each in results:
        ends = [(curve[0], curve[-1]) for curve in each["curves"]]
        rates[each["by"]] = np.array([(b[1] - a[1]) / (b[0] - a[0]) for a, b in ends])
        has_no_target = each["target"] == math.inf
        seconds[each["by"]] = [
            b[0] if has_no_target or b[2] >= each["target"] else math.inf for _, b in ends
        ]
    alternatives = [each["by"] for each in results if each["is_alternative"]]
    best_rates = max((rates[name] for name in alternatives), key=np.median)
    best_seconds = min(median(seconds[name]) for name in alternatives)
    return [
        {
            "task": each["task"],
            "by": (name := each["by"]),
            "seconds": (own := median(seconds[name])),
            "each seed": ", ".join(f"{one:.0f}" for one in seconds[name]),
            "sooner": best_seconds / own if math.isfinite(own + best_seconds) else None,
            "first update, s": median(curve[0][0] for curve in each["curves"]),
            "steps/s": float(np.median(rates[name])),
            "quicker": float(np.median(rates[name] / best_rates)),
            "thousand steps": ", ".join(f"{curve[-1][1] / 1000:.0f}" for curve in each["curves"]),
        }
        for each in results
    ]


def plot(tasks: list[list[Row]]) -> Figure:
    columns = min(len(tasks), 4)
    bands = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(3.8 * columns, 5.6 * bands), layout="constrained")
    places = figure.add_gridspec(2 * bands, columns)
    for number, results in enumerate(tasks):
        band, column = divmod(number, columns)
        by_time, by_steps = (figure.add_subplot(places[2 * band + row, column]) for row in (0, 1))
        for index, each in enumerate(results):
            style: Row = {
                "color": f"C{index}",
                "lw": 1,
                "ls": ":" if each["is_alternative"] else "-",
            }
            for seed, curve in enumerate(each["curves"]):
                seconds, steps, returns = np.array(curve).T
                by_time.plot(seconds, returns, label=None if seed else each["by"], **style)
                by_steps.plot(steps / 1000, returns, **style)
        by_time.set_title(results[0]["task"], size="medium")
        by_time.set(xlabel="seconds from the command's start", xlim=0)
        by_steps.set(xlabel="thousands of steps", xlim=0)
        by_time.legend(loc="lower right", fontsize="x-small")
        for axes in by_time, by_steps:
            if results[0]["target"] < math.inf:
                axes.axhline(results[0]["target"], color="0.4", lw=0.8)
            axes.grid(alpha=0.3)
    figure.supylabel("return of the last 100 episodes, a line for each seed", size="medium")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    add("--parallel", type=int, nargs="+", default=[max(2, report.cores())], help="ranks")
    add("--by", default="", help="a pattern for the names of the contenders to run")
    add("--seeds", type=int, nargs="+", default=[1, 2, 3])
    add("--steps", type=int, help="a limit on steps, in place of each task's own limit")
    add("--out", type=Path, default=report.FOLDER / "time_to_result", help="without a suffix")
    options = parser.parse_args()
    if min(options.parallel) < 2:
        parser.error("--parallel must be at least 2; one process is always among the contenders")
    if options.steps is not None and options.steps < 3 * 8192:
        parser.error("--steps must allow three updates: at least 24576")
    tasks = []
    for task in map(TASKS.__getitem__, options.tasks):
        limited = task._replace(steps=options.steps or task.steps)
        tasks.append(measure(limited, sorted(set(options.parallel)), options.seeds, options.by))
        rows = [row for results in tasks for row in summarise(results)]
        text = report.table(rows, {"sooner": ".2f", "quicker": ".2f"})
        report.write(options.out, text, {"rows": rows, "runs": tasks}, plot(tasks))


if __name__ == "__main__":
    main()
