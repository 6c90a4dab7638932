"""Times the PPO example on several numbers of ranks, over omnidist and over its alternatives.

    python benchmarks/scaling.py
    python benchmarks/scaling.py --parallel 2 --envs cheap --seconds 30

The contenders alternate in the same processes. The ceiling is the speed of the same number of
processes that never communicate. Each MPI library runs in a job of its own, and the job in which
MPI did best is reported. It writes a table, JSON and a plot. Use an otherwise idle machine.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import omnidist
from harness import mpi_job, report
from harness.report import Row
from harness.timing import FEWEST_ROUNDS
from harness.trainers import BACKENDS, CEILING, ENVIRONMENTS, NUM_ENVS, Trainer

WORK = ["per-rank", "total"]
TURN_SECONDS = 0.25
FORMATS = {"efficiency": ".0%", "in collectives": ".0%"}


def turn(trainer: Trainer, updates: int) -> tuple[float, float, float]:
    """Train. Return steps per second, the share of time in collectives, and seconds per update."""
    omnidist.barrier()
    start, trainer.in_collectives = time.perf_counter(), 0.0
    steps = sum(trainer.update() for _ in range(updates))
    own = [steps, time.perf_counter() - start, trainer.in_collectives]
    taken, seconds, in_collectives = omnidist.dist_cat([own]).numpy().T
    # Independent processes wait for nobody, so each counts at its own pace.
    rate = (taken / seconds).sum() if trainer.backend == CEILING else taken.sum() / seconds.max()
    return rate, in_collectives.sum() / seconds.sum(), seconds.max() / updates


def compare(env: str, work: str, seconds: float) -> list[Row]:
    num_envs = NUM_ENVS if work == "per-rank" else omnidist.local_share(NUM_ENVS)
    trainers = [Trainer(backend, env, num_envs) for backend in BACKENDS]
    updates = [max(1, round(TURN_SECONDS / turn(trainer, 1)[2])) for trainer in trainers]
    rounds: list[list[tuple[float, float, float]]] = []
    end = time.monotonic() + seconds
    while len(rounds) < FEWEST_ROUNDS or omnidist.dist_all(time.monotonic() < end):
        rounds.append([turn(*pair) for pair in zip(trainers, updates, strict=True)])
    for trainer in trainers:
        trainer.check()
    rates, shares, _ = np.array(rounds).T  # Each is indexed by trainer, then by round.
    ceiling = rates[BACKENDS.index(CEILING)]
    return [
        {
            "environment": env,
            "work fixed": work,
            "ranks": omnidist.world_size(),
            "over": backend,
            "steps/s": np.median(rate),
            "efficiency": np.median(rate / ceiling),  # within a round, since the machine drifts
            "in collectives": np.median(share),
            "rounds": len(rounds),
        }
        for backend, rate, share in zip(BACKENDS, rates, shares, strict=True)
    ]


def time_cases(options: argparse.Namespace) -> list[Row]:
    rows = []
    for env, work in itertools.product(options.envs, options.work):
        if omnidist.is_master():
            report.progress(f"  the {env} environment, with the {work} work fixed")
        rows += [row | {"MPI": options.job["mpi"]} for row in compare(env, work, options.seconds)]
    return rows


def mpi_efficiency(rows: list[Row]) -> float:
    return sum(row["efficiency"] for row in rows if row["over"] == "MPI")  # type: ignore[no-any-return]


def plot(rows: list[Row], sizes: list[int]) -> Figure:
    panels = list(dict.fromkeys((row["environment"], row["work fixed"]) for row in rows))
    figure = Figure(figsize=(max(9, 3.2 * len(panels)), 6.2), layout="constrained")
    grid = figure.subplots(2, len(panels), sharex=True, squeeze=False)
    for (speed, efficiency), (env, work) in zip(grid.T, panels, strict=True):
        for index, backend in enumerate(BACKENDS):
            key = {"environment": env, "work fixed": work, "over": backend}
            own = [row for row in rows if key.items() <= row.items()]
            style, colour = ("--", "0.4") if backend == CEILING else ("o-", f"C{index}")
            places = range(len(own))
            speed.plot(places, [row["steps/s"] for row in own], style, color=colour, label=backend)
            efficiency.plot(places, [100 * row["efficiency"] for row in own], style, color=colour)
        speed.set(title=f"{env} environment,\n{work} work fixed", ylim=0)
        efficiency.set_ylim(0, 110)
        efficiency.set_xticks(range(len(sizes)), [report.mark(size) for size in sizes])
        for axes in speed, efficiency:
            axes.grid(alpha=0.3)
    grid[0, 0].set_ylabel("steps a second")
    grid[1, 0].set_ylabel("% of the ceiling")
    figure.supxlabel(f"ranks (* more than the {report.cores()} cores)", size="medium")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parallel", type=int, nargs="+", default=[1, 2, 4, 8], help="numbers of ranks")
    add("--envs", nargs="+", choices=list(ENVIRONMENTS), default=list(ENVIRONMENTS))
    add("--work", nargs="+", choices=WORK, default=WORK, help="what is fixed as ranks are added")
    add("--seconds", type=float, default=10, help="for each case, or 3 rounds if they take longer")
    add("--out", type=Path, default=report.FOLDER / "scaling", help="without a suffix")
    mpi_job.add_arguments(parser)
    options = parser.parse_args()
    if options.job:
        return mpi_job.run_rank(options.job, lambda: time_cases(options))
    sizes = sorted(set(options.parallel))
    if sizes[0] < 1:
        parser.error("--parallel must be at least 1")
    rows = []
    for size in sizes:
        report.progress(f"{size} rank{'s' * (size > 1)}")
        jobs = [mpi_job.run(size, mpi) for mpi in options.mpi[: 1 if size == 1 else None]]
        rows += max(jobs, key=mpi_efficiency)
    rows.sort(key=lambda row: (row["environment"], WORK.index(row["work fixed"])))
    report.write(options.out, report.table(rows, FORMATS), rows, plot(rows, sizes))


if __name__ == "__main__":
    main()
