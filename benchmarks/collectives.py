"""Times omnidist's collectives against gloo and MPI, interleaved in the same processes.

    python benchmarks/collectives.py                          # everything
    python benchmarks/collectives.py --only calls --parallel 2

It writes a table, JSON and a plot. A ratio is a contender's time divided by omnidist's in the same
job. Each MPI library runs in a job of its own. The first table of each part gives the lowest ratio
over all MPI libraries and all ways of calling them. Use an otherwise idle machine.
"""

import argparse
import itertools
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import omnidist
from harness import collective_cases, forked_job, mpi_job, report
from harness.report import Row
from harness.timing import time_interleaved

PARTS = {
    "calls": "avg_grads and scalars, at each number of ranks",
    "small": "avg_grads in bfloat16, dist_cat, gather and all_gather",
    "objects": "broadcast_object and all_gather_object",
    "sweep": "avg_tensor from 4 B to 256 MiB",
    "growth": "avg_grads on more tensors, and on larger ones",
    "gloo": "omnidist on its gloo transport",
    "hosts": "two hosts of two ranks, on this one machine",
}
FORMATS = dict.fromkeys(["bytes", "tensors", "parameters", "calls"], ",")
COLOURS = {"omnidist": "C0", "MPI": "C1", "gloo": "C2", "memcpy": "0.5"}
WITHOUT_MPI = ("gloo", "hosts")  # In these parts MPI would still use shared memory.


def cases_of(part: str, with_mpi: bool, with_gloo: bool) -> Iterable[collective_cases.Case]:
    if part == "sweep":
        return collective_cases.sweep(with_gloo)
    if part == "small":
        return itertools.chain(collective_cases.narrow_gradients(), collective_cases.gathers())
    if part in ("growth", "objects"):
        return collective_cases.growth() if part == "growth" else collective_cases.objects()
    with_libraries = with_mpi, with_gloo
    return itertools.chain(
        collective_cases.gradients(*with_libraries), collective_cases.scalars(*with_libraries)
    )


def time_cases(job: Row, seconds: float) -> list[Row]:
    """Time a part's cases, in a rank."""
    rows, with_mpi = [], bool(job["mpi"]) and job["part"] not in WITHOUT_MPI
    for about, steps in cases_of(job["part"], with_mpi, job["with_gloo"]):
        if omnidist.is_master():
            report.progress("  " + ", ".join(f"{key}: {value}" for key, value in about.items()))
        where = {"ranks": job["size"]}
        if with_mpi:
            where["MPI"] = job["mpi"]
        rows += [where | about | row for row in time_interleaved(steps, seconds)]
    return rows


def measure(part: str, options: argparse.Namespace) -> list[Row]:
    sizes = {"calls": options.parallel, "hosts": [4]}.get(part, options.parallel[:1])
    rows = []
    for size in sizes:
        report.progress(f"{PARTS[part]}: {size} ranks")
        if not options.mpi:
            job = {"part": part, "size": size, "mpi": None, "with_gloo": True}
            rows += forked_job.run(size, partial(time_cases, job, options.seconds))
        transport = {"OMNIDIST_TRANSPORT": "gloo" if part == "gloo" else "shm"}
        for mpi in options.mpi[: 1 if part in WITHOUT_MPI else None]:
            rows += mpi_job.run(size, mpi, transport, part=part, with_gloo=mpi == options.mpi[0])
    return rows


def against_the_best(rows: list[Row]) -> list[Row]:
    """Return a row for each case, with the MPI contender that has the lowest ratio."""
    best: dict[tuple[object, ...], Row] = {}
    for row in rows:
        about = {
            key: row[key]
            for key in ("ranks", "call", "bytes", "tensors", "parameters")
            if key in row
        }
        case = tuple(about.values())
        if "MPI" in row["by"] and (case not in best or row["ratio"] < best[case]["ratio"]):
            best[case] = about | {
                "omnidist, µs": row["median, µs"] / row["ratio"],
                "best MPI, µs": row["median, µs"],
                "ratio": row["ratio"],
                "by": f"{row['by']}, on {row['MPI']}",
            }
    return list(best.values())


def draw(axes: Axes, rows: list[Row], x: str) -> None:
    best = against_the_best(rows)
    lines = {
        name: [(row[x], row[f"{name}, µs"]) for row in best] for name in ("omnidist", "best MPI")
    }
    for row in rows:
        if row["by"] != "omnidist" and "MPI" not in row["by"]:
            lines.setdefault(row["by"], []).append((row[x], row["median, µs"]))
    if not best:
        lines["omnidist"] = [(row[x], row["median, µs"]) for row in rows if row["by"] == "omnidist"]
        del lines["best MPI"]
    for name, points in lines.items():
        colour = next(colour for word, colour in COLOURS.items() if word in name)
        style = "o--" if "per parameter" in name else "o-"
        axes.loglog(*zip(*points, strict=True), style, color=colour, label=name, markersize=4)
    axes.set(xlabel=x, ylabel="median, µs")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def plot(results: dict[str, list[Row]]) -> Figure | None:
    calls = results.get("calls", [])
    panels = [
        (name, [row for row in calls if row["call"] == name], "ranks")
        for name in dict.fromkeys(row["call"] for row in calls)
    ]
    if sweep := results.get("sweep"):
        panels.append((f"avg_tensor, {report.mark(sweep[0]['ranks'])} ranks", sweep, "bytes"))
    if not panels:
        return None
    columns = min(3, len(panels))
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(4.2 * columns, 3.6 * lines), layout="constrained")
    for index, (title, rows, x) in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, index, title=title)
        draw(axes, rows, x)
        if x == "ranks":
            sizes = sorted({row["ranks"] for row in rows})
            axes.set_xticks([], minor=True)
            axes.set_xticks(sizes, [report.mark(size) for size in sizes])
            axes.set_xlabel(f"ranks (* more than the {report.cores()} cores)")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:8}{text}" for name, text in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=list(PARTS), default=list(PARTS), metavar="PART")
    add("--parallel", type=int, nargs="+", default=[2, 4, 8, 32], help="most parts take the first")
    add("--seconds", type=float, default=3, help="for each case, or 3 rounds if they take longer")
    add("--out", type=Path, default=report.FOLDER / "collectives", help="without a suffix")
    mpi_job.add_arguments(parser)
    add("--no-mpi", dest="mpi", action="store_const", const=[], help="for the part `calls`")
    options = parser.parse_args()
    if job := options.job:
        hosts = 2 if job["part"] == "hosts" else 1
        return mpi_job.run_rank(job, lambda: time_cases(job, options.seconds), hosts)
    if not options.mpi and options.only != ["calls"]:
        parser.error("--no-mpi needs --only calls")
    if min(options.parallel) < 2:
        parser.error("--parallel must be at least 2; benchmarks/lone.py times a lone process")
    results = {part: measure(part, options) for part in options.only}
    tables = []
    for part, rows in results.items():
        both = [against_the_best(rows), rows] if "MPI" in rows[0] else [rows]
        tables += [f"## {PARTS[part]}", *(report.table(each, FORMATS) for each in both)]
    report.write(options.out, "\n\n".join(tables), results, plot(results))


if __name__ == "__main__":
    main()
