"""Times the least that omnidist's design must do in the calls where MPI is quicker, on two ranks.

The floor of a message is two copies through shared memory, in C, with nothing else. That of a
collective is omnidist's own exchange of one prepared buffer, with no tensor to read or check.
A floor shows about how much tuning could still gain. It is no strict bound: for long messages,
omnidist's `Send` and `Recv` can be quicker than the bare loop.
"""

import argparse
import ctypes
import itertools
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch

import omnidist
from harness import alternatives, collective_cases, mpi_job, mpi_programs, report
from harness.collective_cases import Case
from harness.report import Row
from harness.timing import Step, time_interleaved
from omnidist.compat.mpi import MPI as SHIM
from omnidist.runtime.group import current_communicator
from omnidist.transport.collective.base import EVERYONE, Accumulator, Op
from omnidist.transport.spans import span_of

SIZES = {"16KiB": 16 << 10, "64KiB": 64 << 10, "1MiB": 1 << 20, "16MiB": 16 << 20}
PIECES = 4 << 10, 16 << 10, 64 << 10  # The floor is the time with the best of these.


def messages(library: ctypes.CDLL, size: str) -> Iterator[Case]:
    real, rank, length = alternatives.mpi(), omnidist.get_rank(), SIZES[size]
    ours = mpi_programs.on_buffers(SHIM, SHIM.COMM_WORLD, length)
    theirs = mpi_programs.on_buffers(real, real.COMM_WORLD, length)
    own, result = np.full(length, rank + 1, np.uint8), np.zeros(length, np.uint8)
    for call, function in ("Send, Recv", library.round_trip), ("Isend, Irecv", library.exchange):
        steps, windows = {"omnidist": ours[call], "MPI": theirs[call]}, []
        pieces = [each for each in PIECES if each <= length]
        for piece, bypasses in itertools.product(pieces, [False, True]):
            window = SHIM.Win.Allocate_shared(library.shared_bytes(), comm=SHIM.COMM_WORLD)
            windows.append(window)
            pipes = np.frombuffer(window.Shared_query(0)[0], np.uint8)
            words = pipes.ctypes.data, rank, own.ctypes.data, result.ctypes.data, length, piece
            step = partial(function, *map(ctypes.c_size_t, words), bypasses)
            steps[f"floor, pieces of {piece}, {bypasses=}"] = step
            result[:] = 0
            step()
            assert (result == 2 - rank).all()
        yield {"call": f"{call}, {size}"}, steps
        for window in windows:
            window.Free()


def collectives() -> Iterator[Case]:
    gradients = collective_cases.gradients(with_mpi=True, with_gloo=False)
    for widths, (about, steps) in zip(collective_cases.NETWORKS, gradients, strict=True):
        elements = sum(each.numel() for each in collective_cases.mlp(widths).parameters())
        best = {name: step for name, step in steps.items() if name.startswith(("omni", "zero"))}
        yield about, best | {"floor": _bare_mean(elements)}
    about, steps = next(collective_cases.scalars(with_mpi=True, with_gloo=False))
    yield about, steps | {"floor": _bare_mean(2)}
    for about, steps in collective_cases.sweep(with_gloo=False, lengths=[256, 4096]):
        length = about["bytes"]
        yield {"call": f"avg_tensor, {length} B"}, steps | {"floor": _bare_mean(length // 4)}
    about, steps = list(collective_cases.gathers())[-1]
    yield about, {by: steps[by] for by in ("omnidist", "MPI")} | {"floor": _bare_all_gather(1000)}
    steps = {"omnidist": SHIM.COMM_WORLD.Barrier, "MPI": alternatives.mpi().COMM_WORLD.Barrier}
    # A barrier is an empty broadcast. Calling `base.barrier` would add a Python call to the floor.
    floor = partial(current_communicator().transport.broadcast, 1, [], 0)
    yield {"call": "Barrier"}, steps | {"floor": floor}


def _bare_mean(elements: int) -> Step:
    values = torch.full([elements], float(omnidist.get_rank())).numpy()
    spans = [(*span_of(values), values)]
    reduce = current_communicator().transport.reduce
    step = partial(reduce, 1, spans, Accumulator.FLOAT32, Op.MEAN, 1.0, EVERYONE)  # type: ignore[arg-type]
    step()
    assert (values == 0.5).all()
    return step


def _bare_all_gather(elements: int) -> Step:
    own, rows = np.full(elements, omnidist.get_rank(), "f"), np.full((2, elements), -1, "f")
    step = partial(current_communicator().transport.alltoallv, 1, [[own]], [[row] for row in rows])
    step()
    assert (rows.T == [0, 1]).all()
    return step


def time_cases(job: Row, options: argparse.Namespace) -> Iterator[Row]:
    library = ctypes.PyDLL(job["library"])
    for part in options.only:
        for about, steps in collectives() if part == "collectives" else messages(library, part):
            rows = time_interleaved(steps, options.seconds)
            times = {row["by"]: row["median, µs"] for row in rows}
            mpi, floor = (min(times[by] for by in times if word in by) for word in ("MPI", "floor"))
            yield about | {
                "MPI": job["mpi"],
                "omnidist, µs": times["omnidist"],
                "floor, µs": floor,
                "MPI, µs": mpi,
                "ratio": mpi / times["omnidist"],
                "floor's ratio": mpi / floor,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, parts = parser.add_argument, [*SIZES, "collectives"]
    add("--only", nargs="+", choices=parts, default=parts)
    add("--seconds", type=float, default=1, help="for each case, or 3 rounds if they take longer")
    add("--out", type=Path, default=report.FOLDER / "floors", help="without a suffix")
    mpi_job.add_arguments(parser)
    options = parser.parse_args()
    if job := options.job:
        return mpi_job.run_rank(job, lambda: time_cases(job, options))
    with tempfile.TemporaryDirectory() as folder:
        library, source = f"{folder}/floor.so", Path(__file__).parent / "harness" / "two_copies.c"
        subprocess.run(["cc", "-O3", "-shared", "-fPIC", "-o", library, source], check=True)
        rows = [row for mpi in options.mpi for row in mpi_job.run(2, mpi, library=library)]
    best: dict[str, Row] = {}
    for row in rows:
        best[row["call"]] = min(row, best.get(row["call"], row), key=itemgetter("ratio"))
    text = f"## Against the best MPI\n\n{report.table(list(best.values()))}"
    report.write(options.out, text, {"calls": rows})


if __name__ == "__main__":
    main()
