"""Times a collective in a group against one in the world, and `split` against MPI and torch.

    python benchmarks/groups.py

It also checks that creating and closing thousands of groups leaks nothing. Use an otherwise idle
machine.
"""

import argparse
import os
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist

import omnidist as od
from harness import mpi_job, report
from harness.collective_cases import NETWORKS, mlp
from harness.report import Row
from harness.timing import time_interleaved
from omnidist.runtime import process
from omnidist.testing import RankPool

PARTS = {
    "calls": "avg_grads in a group of all ranks, and in the world",
    "split": "two teams: a split, a first call, and closing the group",
    "rounds": "rounds of split, a call and close, largest use of any rank",
}


def time_calls(seconds: float) -> list[Row]:
    group, rows = od.split(0), []
    for widths in NETWORKS:
        model = mlp(widths)
        model(torch.ones(1, widths[0])).sum().backward()
        step = partial(od.avg_grads, model)
        timed = time_interleaved({"world": step, "group": step}, seconds, within={"group": group})
        rows += [{"network": "-".join(map(str, widths))} | row for row in timed]
    return rows


def omnidist_round() -> float:
    with od.split(od.get_rank() % 2) as team:
        total = od.dist_sum(1.0).item()
    team.close()
    return total


def torch_round() -> float:
    halves = [list(range(first, od.world_size(), 2)) for first in (0, 1)]
    team = [dist.new_group(ranks, backend="gloo") for ranks in halves][od.get_rank() % 2]
    dist.all_reduce(total := torch.ones(1), group=team)
    dist.destroy_process_group(team)
    return total.item()


def mpi_round() -> float:
    from mpi4py import MPI

    team = MPI.COMM_WORLD.Split(od.get_rank() % 2)
    team.Allreduce(MPI.IN_PLACE, total := np.ones(1))
    team.Free()
    return total.item()


def time_split(seconds: float) -> list[Row]:
    steps = {"omnidist": omnidist_round, "MPI": mpi_round, "torch's new_group": torch_round}
    for name, step in steps.items():
        assert step() == len(range(od.get_rank() % 2, od.world_size(), 2)), name
    return time_interleaved(dict(steps), seconds)


def holdings(rounds: int) -> Row:
    assert process.process.open_torch_store
    own, store = psutil.Process(), process.process.open_torch_store()
    assert isinstance(store, dist.FileStore)  # Its file never shrinks.
    memory = own.memory_info()
    facts = {
        "descriptors": own.num_fds(),
        "threads": own.num_threads(),
        "private memory, KiB": (memory.rss - memory.shared) >> 10,
        "shared memory, KiB": memory.shared >> 10,
        "store, bytes": os.path.getsize(store.path),  # type: ignore[attr-defined]
    }
    most = od.dist_max(list(facts.values())).tolist()
    return {"rounds": rounds, **dict(zip(facts, most, strict=True))}


def count_rounds(total: int) -> list[Row]:
    rows = []
    for done in range(1, total + 1):
        omnidist_round()
        if done in (total // 20, total // 2, total):
            od.barrier()
            rows.append(holdings(done))
    return rows


def time_part(job: Row, seconds: float) -> list[Row]:
    rows = (time_calls if job["part"] == "calls" else time_split)(seconds)
    return [{"ranks": job["size"], "MPI": job["mpi"]} | row for row in rows]


def measure(part: str, options: argparse.Namespace) -> list[Row]:
    if part != "rounds":
        jobs = [(options.parallel[-1], mpi) for mpi in options.mpi]
        if part == "calls":  # MPI only starts the ranks.
            jobs = [(size, options.mpi[0]) for size in options.parallel]
        return [row for job in jobs for row in mpi_job.run(*job, part=part)]
    rows = []
    for transport in ("shm", "gloo"):
        with RankPool(
            options.parallel[-1], env={"OMNIDIST_TRANSPORT": transport}, timeout=600
        ) as pool:
            rows += [
                {"transport": transport} | row for row in pool.run(count_rounds, options.rounds)[0]
            ]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    add("--parallel", type=int, nargs="+", default=[2, 4], help="all but `calls` take the last")
    add("--seconds", type=float, default=10, help="for each case")
    add("--rounds", type=int, default=2000)
    add("--out", type=Path, default=report.FOLDER / "groups", help="without a suffix")
    mpi_job.add_arguments(parser)
    options = parser.parse_args()
    if job := options.job:
        return mpi_job.run_rank(job, lambda: time_part(job, options.seconds))
    results = {part: measure(part, options) for part in options.only}
    tables = [f"## {PARTS[part]}\n\n{report.table(rows)}" for part, rows in results.items()]
    report.write(options.out, "\n\n".join(tables), results)


if __name__ == "__main__":
    main()
