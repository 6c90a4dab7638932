"""Times send, recv, Queue and PublishedParams against alternatives, in the same processes.

    python benchmarks/messages.py                             # everything
    python benchmarks/messages.py --only stream --sizes 11KB --no-mpi
    python benchmarks/messages.py --quick

A ratio is an alternative's time divided by omnidist's in the same job. The alternatives from
`multiprocessing` share a job, and each MPI library gets its own. The first table gives the lowest
ratio over all jobs. The alternatives are in harness/message_links.py. Use an otherwise idle
machine.
"""

import argparse
import mmap
from collections.abc import Callable
from functools import partial
from pathlib import Path

import omnidist
from harness import forked_job, message_cases, message_links, mpi_job, report
from harness.collective_cases import NETWORKS
from harness.message_cases import SHAPES, make_flat, make_rollout, time_links
from harness.message_links import Link, Tensors
from harness.report import Row

PARTS = {
    "stream": "a stream of rollouts, per rollout",
    "trip": "the round trip of a rollout",
    "flat": "the round trip of one flat tensor",
    "hosts": "both between two hosts, on this one machine",
    "unread": "a round trip of 1 MiB, while a third rank leaves messages unread",
    "params": "publish and refresh, in different processes",
    "idle": "with nothing to do",
    "actors": "many actors and one learner, with the shared memory in use",
}
# For each measure: how the names of the alternatives to beat begin, and the target ratio by size.
TARGETS: dict[str, tuple[str, list[float]]] = {
    "stream": ("faster-fifo", [3, 2]),
    "trip": ("mpi4py, pickled arrays", [3, 2]),
    "flat": ("mpi4py, buffers", [1, 1.5]),
    "stream between hosts": ("pyzmq, pickled arrays", [1, 1]),
    "trip between hosts": ("pyzmq, pickled arrays", [1, 1]),
}
SIZES = {size.replace(" ", ""): size for size in SHAPES}

LinksFor = Callable[[Tensors], dict[str, Link]]  # returns the links for rollouts like the given one


def compare_links(
    job: str, measures: list[str], links_for: LinksFor, options: argparse.Namespace
) -> list[Row]:
    """Time omnidist's links and those from `links_for`, on this rank."""
    rows, ours = [], message_links.ours()
    for size in options.sizes:
        theirs = links_for(make_rollout(size))
        for measure in measures:
            if omnidist.is_master():
                report.progress(f"{job}: {measure}, {size}")
            if measure == "flat":
                contenders = message_links.ours(with_queue=False) | message_links.flat_over_mpi(
                    make_flat(size)
                )
            else:
                contenders = ours | theirs
            make = partial(make_flat if measure == "flat" else make_rollout, size)
            timed = time_links(contenders, make, measure.startswith("stream"), options.seconds)
            rows += [{"measure": measure, "size": size, "job": job} | row for row in timed]
    return rows


def measure_links(options: argparse.Namespace) -> list[Row]:
    rows: list[Row] = []
    if measures := [part for part in ("stream", "trip") if part in options.only]:
        links_for = message_links.inherited([make_rollout(size) for size in options.sizes])
        rows += forked_job.run(2, partial(compare_links, "forked", measures, links_for, options))
    if measures_for_mpi := measures + ["flat"] * ("flat" in options.only):
        for mpi in options.mpi:
            rows += mpi_job.run(2, mpi, measures=measures_for_mpi)
    if "hosts" in options.only:
        between = ["stream between hosts", "trip between hosts"]
        work = partial(compare_links, "TCP", between, message_links.over_zmq, options)
        rows += forked_job.run(2, work, hosts=2)
    return rows


def against_the_best(rows: list[Row]) -> list[Row]:
    """Compare each of omnidist's links with the alternative in TARGETS, and with the fastest."""
    ours = {
        (row["measure"], row["size"], row["by"], row["job"]): row["µs"]
        for row in rows
        if row["by"].startswith("omnidist")
    }
    cases = dict.fromkeys(key[:3] for key in ours)
    headlines = []
    for measure, size, by in sorted(cases, key=lambda case: list(TARGETS).index(case[0])):
        named, ratios = TARGETS[measure]
        others = sorted(
            (row["µs"] / (own := ours[measure, size, by, row["job"]]), own, _describe(row))
            for row in rows
            if (row["measure"], row["size"]) == (measure, size) and "omnidist" not in row["by"]
        )
        rivals = [each for each in others if each[2].startswith(named)]
        ratio, own, rival = rivals[0] if rivals else (None, others[0][1], "not run")
        headlines.append(
            {
                "measure": f"{measure}, {size}",
                "by": by.removeprefix("omnidist "),
                "omnidist, µs": own,
                "compared with": rival,
                "its µs": ratio and ratio * own,
                "ratio": ratio,
                "target": f"{ratios[list(SHAPES).index(size)]}x",
                "the best alternative": others[0][2],
                "ratio to that": others[0][0],
            }
        )
    return headlines


def _describe(row: Row) -> str:
    return f"{row['by']}, on {row['job']}" if row["job"] in report.LIBRARIES else str(row["by"])


def side_by_side(rows: list[Row]) -> list[str]:
    """Return all contenders' times: a table for each measure, with a column for each size."""
    tables = []
    for measure in TARGETS:
        lines: dict[tuple[str, str], Row] = {}
        for row in rows:
            if row["measure"] == measure:
                about = {"job": row["job"], "by": row["by"]}
                lines.setdefault((row["job"], row["by"]), about)[f"{row['size']}, µs"] = row["µs"]
        if lines:
            tables += [f"### {measure}", report.table(list(lines.values()))]
    return tables


def measure_params(options: argparse.Namespace) -> list[Row]:
    shared = mmap.mmap(-1, 16 << 20)

    def work() -> list[Row]:
        rows = []
        for widths in NETWORKS:
            timed = message_cases.time_params(widths, shared, options.seconds)
            for call in ("publish", "refresh"):
                took = {row["by"]: row["µs"] for row in timed if row["call"] == call}
                row: Row = {"network": "-".join(map(str, widths)), "call": call}
                row |= {f"{name}, µs": each for name, each in took.items()}
                row["ratio to memcpy"] = took["memcpy"] / took["omnidist"]
                rows.append(row | {"target: 1.5 memcpys + 10, µs": 1.5 * took["memcpy"] + 10})
        return rows

    return forked_job.run(2, work)


def measure_unread(options: argparse.Namespace) -> list[Row]:
    return forked_job.run(3, partial(message_cases.time_trips_beside_unread, options.seconds))


def measure_idle(options: argparse.Namespace) -> list[Row]:
    work = partial(message_cases.time_idling, max(options.seconds, 0.2))
    return [
        {"hosts": hosts} | row | {"target": "under 1"}
        for hosts in (1, 2)
        for row in forked_job.run(2, work, hosts)
    ]


def measure_actors(options: argparse.Namespace) -> list[Row]:
    seconds = max(options.seconds, 0.2)
    return [
        row
        for actors in options.actors
        for size in options.sizes  # A new job for each, so that no memory carries over.
        for row in forked_job.run(
            actors + 1, partial(message_cases.feed_the_learner, size, seconds)
        )
    ]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:8}{text}" for name, text in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=list(PARTS), default=list(PARTS), metavar="PART")
    add("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES), help="of a rollout")
    add("--actors", type=int, nargs="+", default=[2, 8, 31])
    add("--seconds", type=float, default=2.5, help="for each case, or 3 rounds if they take longer")
    add("--quick", action="store_true", help="3 rounds, the first MPI, the first number of actors")
    add("--out", type=Path, default=report.FOLDER / "messages", help="without a suffix")
    mpi_job.add_arguments(parser)
    add("--no-mpi", dest="mpi", action="store_const", const=[])
    installed = [name for name, home in report.LIBRARIES.items() if (home / "bin/mpiexec").exists()]
    parser.set_defaults(mpi=installed)
    options = parser.parse_args()
    options.sizes = [SIZES[size] for size in options.sizes]
    if options.quick:
        options.seconds, options.mpi, options.actors = 0, options.mpi[:1], options.actors[:1]
    return options


def main() -> None:
    options = parse_options()
    # Once a process has freed a large block, as any training run has, glibc keeps smaller blocks
    # for reuse. Without that, the contenders that copy most would mainly be timed on their page
    # faults.
    bytearray(30 << 20)
    if job := options.job:
        return mpi_job.run_rank(
            job, lambda: compare_links(job["mpi"], job["measures"], message_links.over_mpi, options)
        )
    results, tables = {}, []
    if rows := measure_links(options):
        results["links"] = rows
        tables += ["## rollouts and tensors", report.table(against_the_best(rows))]
        if not message_links.HAS_FASTER_FIFO:
            tables.append("faster-fifo is left out. `make bench` installs it.")
        tables += side_by_side(rows)
    others = {"unread": measure_unread, "params": measure_params, "idle": measure_idle}
    for part, measure in (others | {"actors": measure_actors}).items():
        if part in options.only:
            report.progress(PARTS[part])
            results[part] = measure(options)
            tables += [f"## {PARTS[part]}", report.table(results[part])]
    report.write(options.out, "\n\n".join(tables), results)


if __name__ == "__main__":
    main()
