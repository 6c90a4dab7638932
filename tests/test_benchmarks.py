"""The benchmarks run, and write what they promise. No time is asserted."""

import json
import sys

import pytest

from jobs import REPOSITORY
from test_launchers import needs_mpich

QUICKLY = "--seconds 0 --mpi mpich"


def results_of(jobs, name, flags):
    script = REPOSITORY / "benchmarks" / f"{name}.py"
    done = jobs.start([sys.executable, script, *flags.split(), "--out", "out"]).finish(170)
    assert done.status == 0, done.stderr
    assert (jobs.folder / "out.md").read_text(encoding="utf-8") in done.stdout
    whole = json.loads((jobs.folder / "out.json").read_text())
    assert whole["machine"]["cores"] >= 1 and "torch" in whole["versions"]
    return whole["results"]


@needs_mpich
def test_collectives(jobs):
    rows = results_of(jobs, "collectives", f"--only calls --parallel 2 {QUICKLY}")["calls"]
    assert len(rows) == 3 * 7 + 4 + 3
    headlines = (jobs.folder / "out.md").read_text("utf-8").split("\n\n")[1].splitlines()[2:]
    for call, line in zip(dict.fromkeys(row["call"] for row in rows), headlines, strict=True):
        ratios = {r["by"]: r["ratio"] for r in rows if r["call"] == call and "MPI" in r["by"]}
        assert call in line and f"| {min(ratios, key=ratios.get)}, on mpich |" in line
    for row in rows:
        ours = next(each for each in rows if each["call"] == row["call"])
        assert ours["by"] == "omnidist"
        assert row["ratio"] == pytest.approx(row["median, µs"] / ours["median, µs"])
    assert (jobs.folder / "out.png").read_bytes().startswith(b"\x89PNG")


@needs_mpich
def test_scaling(jobs):
    rows = results_of(jobs, "scaling", f"--parallel 2 --envs cheap --work total {QUICKLY}")
    assert [row["over"] for row in rows] == [
        "omnidist",
        "MPI",
        "DistributedDataParallel",
        "gloo per parameter",
        "no communication",
    ]
    assert all(row["steps/s"] > 0 and 0 < row["in collectives"] < 1 for row in rows)
    assert rows[-1]["efficiency"] == 1
    assert (jobs.folder / "out.png").read_bytes().startswith(b"\x89PNG")


def test_lone(jobs):
    rows = results_of(jobs, "lone", "--seconds 0")
    assert "avg_grads(module)" in [row["call"] for row in rows]


@needs_mpich
def test_groups(jobs):
    rows = results_of(jobs, "groups", f"--only split --parallel 2 {QUICKLY}")["split"]
    assert [row["by"] for row in rows] == ["omnidist", "MPI", "torch's new_group"]


def test_messages(jobs):
    results = results_of(jobs, "messages", "--only trip actors --sizes 11KB --quick --no-mpi")
    names = [row["by"] for row in results["links"]]
    assert names[:2] == ["omnidist send, recv", "omnidist Queue"] and len(names) >= 7
    assert [row["actors"] for row in results["actors"]] == [2]
