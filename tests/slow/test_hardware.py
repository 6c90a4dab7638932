"""`make hardware`: its deadlines, its report and its choice of steps. No time is asserted."""

import importlib.util
import os
from pathlib import Path

import psutil
import pytest

from support.jobs import REPOSITORY, wait_until
from support.ranks import linux

spec = importlib.util.spec_from_file_location("hardware", REPOSITORY / "benchmarks/hardware.py")
hardware = importlib.util.module_from_spec(spec)
spec.loader.exec_module(hardware)
Step = hardware.Step

pytestmark = linux


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.md"


def test_the_report_grows_step_by_step_and_a_failure_does_not_end_it(report):
    runner, cpu = hardware.Runner(report, 100, {}), max(os.sched_getaffinity(0))
    affinity = ["-c", "import os; print(os.sched_getaffinity(0))"]
    assert runner.run(Step("confined", affinity, 30, cpus=[cpu])) == f"{{{cpu}}}\n"
    runner.run(Step("on a GPU", ["-c", "exit(1)"], 30, missing=["a GPU"]))
    assert not runner.has_failed
    runner.run(Step("broken", ["-c", "exit('the cause')"], 30))
    seen = runner.run(Step("reader", ["-c", f"print(open({str(report)!r}).read())"], 30))
    assert runner.has_failed and "| reader | passed |" in report.read_text()
    for line in (
        "| confined | passed |",
        "| on a GPU | skipped: needs a GPU |",
        "| broken | FAILED: status 1 |",
        "| reader | running |",
        "## broken\n\n```\nthe cause\n```",
    ):
        assert line in seen


def test_a_step_that_hangs_is_killed_with_its_children_at_the_deadline(report, monkeypatch):
    monkeypatch.setattr(hardware, "GRACE_SECONDS", 0.1)
    deaf = "import os, signal as s; s.signal(2, s.SIG_IGN); "
    deaf += "os.fork() or print(os.getpid()); s.pause()"
    runner = hardware.Runner(report, 2, {})
    runner.run(Step("hangs", ["-u", "-S", "-c", deaf], 1000))
    runner.run(Step("late", ["-c", ""], 1000))
    text = report.read_text()
    assert runner.has_failed and "| hangs | FAILED: stopped after 2 s |" in text
    assert "| late | FAILED: no time was left for it |" in text
    child = int(text.split("```")[1])

    def has_ended():
        try:
            return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, 10)


def test_each_benchmark_gets_the_cores_that_the_machine_has():
    cpus = [0, 2, 4, 6, 1, 3]
    steps = hardware.benchmarks(hardware.CORES, cpus, {"matplotlib"}, Path("a folder"))
    named = {step.name: step for step in steps}
    assert [name for name in named if "4 cores" in name and not named[name].missing] == [
        "collectives calls on 4 cores, without MPICH",
        "replicas on 4 cores",
        "messages actors on 4 cores",
    ]
    step = named["messages actors on 4 cores"]
    assert step.cpus == [0, 2, 4, 6] and step.arguments[3:5] == ["--actors", "3"]
    assert step.arguments[-1] == "a folder/out" and step.hides_gpus
    assert named["scaling on 8 cores"].missing == ["gymnasium", "tqdm", "MPICH", "8 cores"]
    assert all(Path(step.arguments[0]).exists() for step in named.values())


def test_the_cuda_tests_are_found_and_need_a_gpu():
    _, first, second = hardware.gpu_tests({"pytest", "pytest_timeout", "hypothesis"})
    assert first.missing == second.missing == ["a GPU"]
    files = {"tests/ranks/transport/test_nccl.py", "tests/ranks/ops/test_gpu_trainers.py"}
    assert files < set(first.arguments)
