"""Times the same mpi4py programs on omnidist's shim and on real MPI, call by call."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness import alternatives, mpi_job, mpi_programs, report
from harness.report import Row
from harness.timing import Step, time_interleaved
from omnidist.compat.mpi import MPI as SHIM

SIZES = {"4B": 4, "1KiB": 1 << 10, "16KiB": 16 << 10, "64KiB": 64 << 10}
SIZES |= {"1MiB": 1 << 20, "16MiB": 16 << 20}
SCALAR = "scalar"


def programs(mpi: Any, comm: Any, size: str) -> dict[str, Step]:
    if size == SCALAR:
        return mpi_programs.on_objects(comm, 1.0) | mpi_programs.without_data(comm)
    array = np.full(SIZES[size] // 4, comm.rank + 1, np.float32)
    return mpi_programs.on_buffers(mpi, comm, SIZES[size]) | mpi_programs.on_objects(comm, array)


def time_calls(job: Row, sizes: list[str], seconds: float) -> Iterator[Row]:
    from mpi4py.util import pkl5

    real = alternatives.mpi()
    for size in sizes:
        ours = programs(SHIM, SHIM.COMM_WORLD, size)
        theirs = programs(real, real.COMM_WORLD, size)
        rewritten = programs(real, pkl5.Intracomm(real.COMM_WORLD), size)
        for call in ours:
            steps = {"omnidist": ours[call], "MPI": theirs[call]}
            np.testing.assert_equal(ours[call](), theirs[call]())
            if call.islower() and SIZES.get(size, 0) >= 64 << 10:
                steps["pkl5"] = rewritten[call]
            for row in time_interleaved(steps, seconds):
                yield {"call": call, "size": size, "MPI": job["mpi"], **row}


def against_the_best(rows: list[Row], contender: str, key: str = "ratio") -> list[Row]:
    """Return a row for each call and a column for each size: the lowest `key` of any MPI's job."""
    cells: dict[str, dict[str, list[float]]] = {}
    for row in rows:
        if row["by"] == contender:
            cells.setdefault(row["call"], {}).setdefault(row["size"], []).append(row[key])
    sizes = dict.fromkeys(row["size"] for row in rows if row["by"] == contender)
    return [
        {"call": call, **{size: min(each.get(size, []), default=None) for size in sizes}}
        for call, each in cells.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parallel", type=int, default=2)
    add("--sizes", nargs="+", choices=[SCALAR, *SIZES], default=[SCALAR, *SIZES])
    add("--seconds", type=float, default=0.5, help="for each case, or 3 rounds if they take longer")
    add("--out", type=Path, default=report.FOLDER / "mpi_shim", help="without a suffix")
    mpi_job.add_arguments(parser)
    options = parser.parse_args()
    if job := options.job:
        return mpi_job.run_rank(job, lambda: time_calls(job, options.sizes, options.seconds))
    calls = [row for mpi in options.mpi for row in mpi_job.run(options.parallel, mpi)]
    tables = {
        "How many times longer the best MPI takes": against_the_best(calls, "MPI"),
        "The same, if the program is changed to use pkl5": against_the_best(calls, "pkl5"),
        "The shim's median, µs": against_the_best(calls, "omnidist", "median, µs"),
    }
    text = [f"## {title}\n\n{report.table(rows)}" for title, rows in tables.items() if rows]
    report.write(options.out, "\n\n".join(text), {"calls": calls})


if __name__ == "__main__":
    main()
