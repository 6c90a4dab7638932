"""The benchmarks run, and write what they promise. No time is asserted."""

import json
import sys

import pytest

from support.jobs import REPOSITORY, importing_from
from support.launchers import needs_mpich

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
    assert len(rows) == 3 * 8 + 4 + 3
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
def test_small_collectives(jobs):
    rows = results_of(jobs, "collectives", f"--only small --parallel 2 {QUICKLY}")["small"]
    assert len(rows) == 2 + 3 * 3


def test_collectives_without_mpi(jobs):
    rows = results_of(jobs, "collectives", "--only calls --parallel 2 --seconds 0 --no-mpi")[
        "calls"
    ]
    assert {row["by"] for row in rows} == {
        "omnidist",
        "gloo",
        "fused gloo",
        "zero-copy gloo",
        "gloo per parameter",
    }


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


def test_time_to_result(jobs):
    """Uses an easy target, and leaves out the contenders that would only add time."""
    script = """
        import time_to_result as benchmark
        for name in "cartpole", "sb3-cartpole":
            benchmark.TASKS[name] = benchmark.TASKS[name]._replace(target=1)
        everyone = benchmark.contenders
        benchmark.contenders = lambda task, sizes: [
            each for each in everyone(task, sizes)
            if each.script == benchmark.ACTORS or "Async" in each.name
            or (task.script == benchmark.SB3 and ("lock" in each.name or "Subproc" in each.name))
        ]
        benchmark.main()
    """
    flags = "--tasks cartpole sb3-cartpole --parallel 2 --seeds 1 --out out"
    env = importing_from(REPOSITORY / "benchmarks") | {"SB3_LOGDIR": "sb3"}
    done = jobs.start_script(script, *flags.split(), env=env).finish(170)
    assert done.status == 0, done.stderr
    results = json.loads((jobs.folder / "out.json").read_text())["results"]
    names = ["a learner and 1 actor", "AsyncVectorEnv", "2 ranks in lock step", "SubprocVecEnv"]
    assert [row["by"] for row in results["rows"]] == names
    runs = [each for task in results["runs"] for each in task]
    for row, run in zip(results["rows"], runs, strict=True):
        [curve] = run["curves"]
        seconds, steps, returns = zip(*curve, strict=True)
        assert steps == tuple(range(512, steps[-1] + 1, 512)) and 1500 < steps[-1] < 5000
        assert row["seconds"] == seconds[-1] and 10 < returns[-1] < 60
    for ours, theirs in results["rows"][:2], results["rows"][2:]:
        assert ours["sooner"] == pytest.approx(theirs["seconds"] / ours["seconds"])
        assert ours["quicker"] == pytest.approx(ours["steps/s"] / theirs["steps/s"])
    assert (jobs.folder / "out.png").read_bytes().startswith(b"\x89PNG")


def test_vector(jobs):
    flags = "--envs CartPole-v1:4 --by lock|Async --rounds 1"
    results = results_of(jobs, "vector", flags)
    ours, sync, *others = results["steps"]
    assert [row["by"] for row in others] == ["bare processes in lock step", "AsyncVectorEnv"]
    assert ours["over SyncVectorEnv"] == pytest.approx(ours["steps/s"] / sync["steps/s"])
    assert all(row["steps/s"] > 0 for row in results["steps"]) and len(results["crowded"]) == 1
    assert len(results["costs"]) == 9


def test_failures(jobs):
    """Asks for a fault after each update, so that the count does not depend on the speed."""
    flags = "--by Vector --faults raise --seeds 1 --period 0 --target 25"
    results = results_of(jobs, "failures", flags)
    undisturbed, faulty = results["runs"]
    assert undisturbed["recoveries"] == [] and len(faulty["recoveries"]) >= 2
    assert [row["faults"] for row in results["rows"]] == [0, len(faulty["recoveries"])]
    ratio = faulty["seconds"] / undisturbed["seconds"]
    assert results["rows"][1]["over undisturbed"] == pytest.approx(ratio)


def test_resuming(jobs):
    [row] = results_of(jobs, "resuming", "--parallel 1 --updates 3 --runs 1")
    assert row["slower by"] == pytest.approx(row["resumable, s"] / row["bare, s"] - 1)


def test_lone(jobs):
    rows = results_of(jobs, "lone", "--seconds 0")
    assert "avg_grads(module)" in [row["call"] for row in rows]


@needs_mpich
def test_groups(jobs):
    rows = results_of(jobs, "groups", f"--only split --parallel 2 {QUICKLY}")["split"]
    assert [row["by"] for row in rows] == ["omnidist", "MPI", "torch's new_group"]


def test_messages(jobs):
    results = results_of(
        jobs, "messages", "--only trip unread actors --sizes 11KB --quick --no-mpi"
    )
    names = [row["by"] for row in results["links"]]
    assert names[:2] == ["omnidist send, recv", "omnidist Queue"] and len(names) >= 7
    assert [row["actors"] for row in results["actors"]] == [2] and len(results["unread"]) == 4


@needs_mpich
def test_mpi_shim(jobs):
    calls = results_of(jobs, "mpi_shim", f"--sizes 64KiB {QUICKLY}")["calls"]
    assert {row["by"] for row in calls if row["call"] == "bcast"} == {"omnidist", "MPI", "pkl5"}
    assert {row["by"] for row in calls if row["call"] == "Allreduce"} == {"omnidist", "MPI"}


@needs_mpich
def test_floors(jobs):
    calls = results_of(jobs, "floors", f"--only 16KiB collectives {QUICKLY}")["calls"]
    assert len(calls) == 10 and all(row["floor's ratio"] > 0 for row in calls)


def test_startup_shows_that_the_requests_of_joining_are_linear_in_the_ranks(jobs):
    rows = results_of(jobs, "startup", "--only requests --parallel 4 24")["requests"]
    # At 24 ranks, one round in which each rank read every other's record would add 23.
    assert [5 < row["requests a rank"] < 40 for row in rows] == [True, True], rows
