"""`fork`'s checks of its arguments, and the command that it builds for the ranks."""

import sys

import pytest
import torch

import omnidist
from omnidist.launcher import command


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ({"parallel": 0}, ValueError, "parallel"),
        ({"parallel": -1}, ValueError, "parallel"),
        ({"parallel": 10**6}, ValueError, "parallel"),
        ({"parallel": "2"}, TypeError, "parallel"),
        ({"parallel": 2.0}, TypeError, "parallel"),
        ({"parallel": True}, TypeError, "parallel"),
        ({"device": f"cuda:{torch.cuda.device_count()}"}, ValueError, "device"),
        ({"device": "tpu"}, ValueError, "device"),
        ({"device": 0}, TypeError, "device"),
        ({"bind_to_core": 7}, TypeError, "bind_to_core"),
        ({"manual_args": "train.py"}, TypeError, "manual_args"),
        ({"manual_args": ["train.py", 3]}, TypeError, "manual_args"),
        ({"manual_args": []}, ValueError, "manual_args"),
        ({"max_restarts": -1}, ValueError, "max_restarts"),
        ({}, omnidist.LaunchError, r"under pytest.*omnidist\.launch"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, named):
    with pytest.raises(error, match=named):
        omnidist.fork(**{"parallel": 2} | arguments)


@pytest.mark.parametrize(
    ("arguments", "flags", "program"),
    [
        ("a.py -O", "", "a.py -O"),
        ("-OO -Wignore -X dev a.py -m", "-OO -W ignore -X dev", "a.py -m"),
        ("-Bumpkg.mod -c", "-Bu", "-m pkg.mod -c"),
        ("-uW error -c pass x", "-u -W error", "-c pass x"),
        ("--check-hash-based-pycs never -- -a.py", "--check-hash-based-pycs never", "-- -a.py"),
        ("-u - x", "-u", "- x"),
    ],
)
def test_interpreter_flags_are_told_from_the_program(arguments, flags, program):
    assert command.split_arguments(arguments.split()) == (flags.split(), program.split())


def test_a_rank_never_waits_at_a_prompt(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "-i", "-Bi", "-W", "ignore", "a.py"])
    assert command.interpreter_command() == [sys.executable, "-B", "-W", "ignore"]


def test_a_module_that_extends_its_path_still_starts_where_it_did(tmp_path, monkeypatch):
    source = tmp_path / "src"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "orig_argv", ["python", "-m", "pkg.train"])
    monkeypatch.setattr(sys, "path", [str(source), str(tmp_path), *sys.path])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(source / "pkg/train.py"), False)
    assert command._start_directory() == str(tmp_path)


@pytest.mark.parametrize("argument", ["/dev/fd/63", "--cfg=/proc/self/fd/11"])
def test_a_pipe_among_the_arguments_is_refused(argument):
    with pytest.raises(omnidist.LaunchError, match=f"{argument} is a pipe.*cannot be read again"):
        omnidist.fork(2, manual_args=["train.py", "--in", "/dev/fd/0", argument])
