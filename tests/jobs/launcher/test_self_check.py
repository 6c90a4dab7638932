"""The self-check, `python -m omnidist`: its report, its arguments, and its failures."""

import contextlib
import importlib.metadata
import io
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

import omnidist
from omnidist.__main__ import main
from omnidist.runtime.group import current_communicator


@pytest.fixture(autouse=True)
def forget_forks(monkeypatch):
    monkeypatch.setattr("omnidist.launcher.fork._happened", Counter())


def check_report(text, size, launcher, transport):
    rows = re.findall(r"(?m)^(\d+) +\S+ +\d+ +\d+ of \d+ +[1-9]\d* +[1-9]\d* +\d+ +cpu$", text)
    assert rows == [str(rank) for rank in range(size)], text
    assert f"launcher:  {launcher}\n" in text
    assert f"transport: {transport}, because " in text
    assert text.count("right on every rank") == 1
    assert text.count("mpi4py:    the real one; under `python -m omnidist mpirun`") == 1
    latencies = [float(each.replace(",", "")) for each in re.findall(r"([\d,.]+) us for", text)]
    assert len(latencies) == 3 and min(latencies) > 0
    links = {"shm": "shared memory", "gloo": "ZeroMQ", "shm+gloo": "shared memory and ZeroMQ"}
    assert re.findall(r"messages:  by (.*)", text) == ([links[transport]] if size > 1 else [])


def test_the_check_starts_two_ranks_by_default(jobs):
    result = jobs.start([sys.executable, "-m", "omnidist"], {"OMNIDIST_TRANSPORT": "gloo"}).finish()
    result.succeeded()
    check_report(result.stdout, 2, "omnidist", "gloo")
    assert "because OMNIDIST_TRANSPORT is gloo" in result.stdout


def test_the_check_joins_mpirun(jobs):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    if not mpiexec.exists():
        pytest.skip("needs MPICH")
    result = jobs.start([mpiexec, "-n", 2, sys.executable, "-m", "omnidist"]).finish()
    result.succeeded()
    check_report(result.stdout, 2, "mpirun", "shm")


def test_the_check_takes_the_size_of_the_job_that_it_is_in(trio):
    def work():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert main([]) == 0
        return output.getvalue(), current_communicator().transport.name

    (first, transport), *others = trio.run(work)
    check_report(first, 3, "omnidist", transport)
    assert others == [("", transport)] * 2


def test_one_rank(capsys):
    assert main(["-n", "1"]) == 0
    check_report(capsys.readouterr().out, 1, "none", "lone")


def test_a_wrong_result_fails_the_check(pools):
    def work():
        right = omnidist.avg_grads

        def wrong_on_rank_1(parameter):
            right(parameter)
            parameter.grad[-1] += omnidist.get_rank()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(omnidist, "avg_grads", wrong_on_rank_1)
            patch.setattr(sys, "stdout", io.StringIO())
            patch.setattr(sys, "stderr", io.StringIO())
            return main([]), "right" in sys.stdout.getvalue(), sys.stderr.getvalue()

    message = "omnidist: WRONG RESULTS: avg_grads on rank 1\n"
    assert pools(2, "shm").run(work) == [(1, False, message), (1, False, "")]


def test_a_wrong_message_fails_the_check(monkeypatch, capsys):
    right = omnidist.send
    monkeypatch.setattr(
        omnidist, "send", lambda value, dst: right({"values": -value["values"]}, dst)
    )
    assert main(["-n", "1"]) == 1
    assert capsys.readouterr().err == "omnidist: WRONG RESULTS: send on rank 0\n"


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "-n N"),
        (["--version"], 0, f"omnidist {importlib.metadata.version('omnidist-rl')}\n"),
        (["-n", "0"], 2, "from 1 up"),
        (["-n", "two"], 2, "'two'"),
        (["-n", "5000"], 1, "1024"),
        (["--device", "tpu"], 1, "'tpu'"),
    ],
)
def test_arguments(capsys, arguments, status, text):
    with pytest.raises(SystemExit) as exit:
        sys.exit(main(arguments))
    assert exit.value.code == status
    assert text in capsys.readouterr()[bool(status)]
