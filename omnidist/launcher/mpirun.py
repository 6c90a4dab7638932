"""Implements `python -m omnidist mpirun`, which runs a command as ranks with the mpi4py shim.

A script that runs as the only rank may relaunch itself by calling `mpirun`, as Spinning Up's
`mpi_fork` does. The inner mpirun then reports to the outer one, so that a failure is shown once.
"""

import contextlib
import os
import re
import shutil
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from omnidist.cluster import detect
from omnidist.cluster.roles import LEADER_VARIABLE
from omnidist.control.supervisor_link import SupervisorLink
from omnidist.errors import LaunchError, print_to_stderr
from omnidist.launcher import command
from omnidist.launcher.rank_processes import Job
from omnidist.launcher.supervisor import Outcome, run_job
from omnidist.system import cpus
from omnidist.system.arguments import MAX_RANKS

# This folder holds `mpi4py`, `mpirun` and `mpiexec`. It is first on the ranks' PYTHONPATH and PATH.
SHIM = Path(__file__).parent.parent / "compat" / "mpi" / "shim"

_HELP = """\
usage: python -m omnidist mpirun [-n N] [flags] command...

Run a command as N ranks of this host. In them, `import mpi4py` gives omnidist's
shim, and `mpirun` and `mpiexec` are this launcher. Rank 0 gets the standard input.

Each flag takes one dash or two, and its value after a space or an equals sign.
  -n N, -np N            the number of ranks (default: 1)
  -x NAME[=value]        set a variable in the ranks, which inherit all others too
  --bind-to WHAT         core or hwthread pins each rank to its share of those, on
                         Linux; none, or a larger unit such as socket, pins nothing
  -H, --host HOST[:N]    accepted if it is this host
  --oversubscribe, --allow-run-as-root
                         accepted; both are always allowed"""

_IGNORED = "oversubscribe", "allow-run-as-root"
_WITH_VALUE = "n", "np", "x", "bind-to", "H", "host", "hosts"
_UNITS = "none", "core", "hwthread", "socket", "package", "numa", "board", "l2cache", "l3cache"
# Records the OMP_NUM_THREADS that we set, so an inner mpirun divides our value but not a user's.
_THREADS_VARIABLE = "_OMNIDIST_THREADS"
# Given to the real mpi4py as the name of its MPI library, so that its error shows this text.
_NO_LIBRARY = "(under omnidist's mpirun a script must add to PYTHONPATH, and not replace it)"


@dataclass
class Options:
    command: list[str] = field(default_factory=list)
    size: int = 1
    env: dict[str, str] = field(default_factory=dict)
    bind_to: str = "none"
    wants_help: bool = False


def main(arguments: Sequence[str]) -> int:
    outer = _link_to_outer_mpirun()
    outer.report(is_ready=True, inner_launcher=os.getpid())
    status, report = _run(arguments)
    if report:
        print_to_stderr(report)
    outer.report(inner_launcher=0, inner_result=(status, report), inner_stderr=_stderr_identity())
    return status


def parse(arguments: Sequence[str]) -> Options:
    """Parse the flags. argparse would accept abbreviations, and read the command's flags too."""
    options, rest = Options(), list(arguments)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        flag, equals, value = word.partition("=")
        name = flag.removeprefix("-").removeprefix("-")
        if name in ("h", "help"):
            return Options(wants_help=True)
        if name in _WITH_VALUE:
            if not (equals or rest):
                raise ValueError(f"{flag} needs a value")
            _apply_flag(options, name, flag, value if equals else rest.pop(0))
        elif name not in _IGNORED or equals:
            raise ValueError(f"{word} is not supported")
    if not rest:
        raise ValueError("there is no command to run")
    if ":" in rest:
        raise ValueError("':', which starts several programs, is not supported")
    _check_sees_shim(rest)
    options.command = rest
    return options


def _apply_flag(options: Options, name: str, flag: str, value: str) -> None:
    if name in ("n", "np"):
        if not (value.isdecimal() and 1 <= int(value) <= MAX_RANKS):
            raise ValueError(f"{flag} must be a number from 1 to {MAX_RANKS}, not {value!r}")
        options.size = int(value)
    elif name == "x":
        variable, equals, text = value.partition("=")
        if not variable:
            raise ValueError(f"{flag} needs NAME or NAME=value, not {value!r}")
        if equals:
            options.env[variable] = text
    elif name == "bind-to":
        options.bind_to = value.lower().partition(":")[0]  # as in core:overload-allowed
        if options.bind_to not in _UNITS:
            raise ValueError(f"{flag} must be one of {', '.join(_UNITS)}, not {value!r}")
    else:
        own = socket.gethostname().lower()
        for entry in value.split(","):
            machine = re.sub(r":\d+$", "", entry.lower())
            if machine not in ("localhost", "127.0.0.1", own, own.partition(".")[0]):
                raise ValueError(f"{flag} {entry} is not supported: all ranks run on this host")


def _check_sees_shim(words: list[str]) -> None:
    """Refuse Python flags that hide the shim: the real mpi4py would make each rank its own job."""
    if _is_python(words):
        with contextlib.suppress(IndexError):  # Python will say which value is missing.
            for flag in command.split_arguments(words[1:])[0]:
                if re.fullmatch(r"-\w*[IE]\w*", flag):
                    raise ValueError(
                        f"python {flag} is not supported: it ignores PYTHONPATH, by which the "
                        "ranks find the mpi4py shim"
                    )


def _is_python(words: Sequence[str]) -> bool:
    return os.path.basename(words[0]).startswith("python")


def _link_to_outer_mpirun() -> SupervisorLink:
    """Return a link to the mpirun whose only rank started us, if any, so that it can signal us."""
    placement = detect.detect(os.environ)
    if placement.folder and placement.size == 1 and command.PYTHON_VARIABLE in os.environ:
        return SupervisorLink(placement.folder)
    return SupervisorLink()


def _run(arguments: Sequence[str]) -> tuple[int, str]:
    try:
        options = parse(arguments)
    except ValueError as error:
        return 2, f"omnidist mpirun: {error}. See python -m omnidist mpirun --help."
    if options.wants_help:
        print(_HELP)
        return 0, ""
    env, program = _environment(options), options.command[0]
    if not (path := shutil.which(program, path=env["PATH"])):
        why = "it is not on PATH" if os.sep not in program else "there is no such file"
        if os.path.exists(program):
            why = "start a script with its interpreter, or as an executable file with its folder"
        return 127, f"omnidist mpirun: cannot run {program!r}: {why}."
    binds = options.bind_to in ("core", "hwthread")
    pinned = cpus.shares(options.size, options.bind_to == "hwthread") if binds else []
    is_our_python = os.path.samefile(path, sys.executable)
    words = command.with_top_frame(options.command) if is_our_python else options.command
    job = Job(words, options.size, env=env, is_mpi=True, pinned=pinned)
    try:
        return _status_and_report(run_job(job))
    except (ValueError, LaunchError) as error:
        return 1, f"omnidist: {error}"


def _status_and_report(outcome: Outcome) -> tuple[int, str]:
    """Return the job's result, or the inner job's if the only rank failed because that job did."""
    ranks, (status, report) = outcome.ranks, outcome.status_and_report()
    state = ranks.states[0]
    inner_status, _ = state.inner_result
    if not inner_status or state.aborted or (state.failed and state.failed.text):
        return status, report
    if status == 1 and _is_python(ranks.job.command) and state.pid != ranks.processes[0].pid:
        # Without our hooks, the rank has printed a CalledProcessError. Repeat the cause below that.
        return state.inner_result
    if status != inner_status:
        return status, report
    return (status, "") if state.inner_stderr == _stderr_identity() else state.inner_result


def _stderr_identity() -> str:
    """Identify the file behind stderr. It differs if a script captures its mpirun's report."""
    file = os.fstat(2)
    return f"{file.st_dev} {file.st_ino}"


def _environment(options: Options) -> dict[str, str]:
    given = os.environ | options.env
    env = options.env | dict.fromkeys(("PMI_SIZE", "MPI_LOCALNRANKS"), str(options.size))
    env[command.PYTHON_VARIABLE] = sys.executable
    for name, default in ("PATH", os.defpath), ("PYTHONPATH", ""):
        others = given.get(name, default)
        env[name] = os.pathsep.join(filter(None, [str(SHIM), others]))
    if options.size > 1:  # With the real mpi4py, each rank would believe that it is the only one.
        env["MPI4PY_LIBMPI"] = _NO_LIBRARY
    # A Python script run as one rank may be a sweep, whose subprocesses must not act as that rank.
    is_lone_script = options.size == 1 and _is_python(options.command) and os.name == "posix"
    env[LEADER_VARIABLE] = "1" * is_lone_script
    # A rank flushes its lines only once it imports mpi4py. A kill before that would lose them.
    env["PYTHONUNBUFFERED"] = given.get("PYTHONUNBUFFERED", "1")
    threads = given.get("OMP_NUM_THREADS")
    if not threads or threads == given.get(_THREADS_VARIABLE):
        share = max(1, int(threads) // options.size) if threads else cpus.thread_share(options.size)
        env["OMP_NUM_THREADS"] = env[_THREADS_VARIABLE] = str(share)
    return env
