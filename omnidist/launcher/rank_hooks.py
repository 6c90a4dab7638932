"""All that importing omnidist does to a process.

In a rank: handing its first failure to the parent, which shows only the job's first, last.
"""

import atexit
import concurrent.futures.process  # These two wait for their pools at the script's end,
import concurrent.futures.thread  # noqa: F401 (and must register that before we do)
import contextlib
import faulthandler
import functools
import io
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from omnidist.cluster.roles import Role
from omnidist.control.exception_chain import first_failure, is_knock_on, status_of, uncaught_error
from omnidist.control.supervisor_link import Parent, signal_log, sockets_folder, summarise
from omnidist.errors import OmnidistError
from omnidist.launcher import command, logs
from omnidist.launcher.command import PYTHON_VARIABLE
from omnidist.runtime import lifecycle
from omnidist.runtime.process import process

_LONGEST_SOCKETS_FOLDER = 85  # bytes: with the socket's own name, a path has at most 103


_ABORT_SECONDS = 5  # for the parent to kill this rank, which takes it a few hundredths

# The latest error that ended a thread, with how far this rank had come by then.
_threads_error: list[tuple[tuple[int, str, bool], dict[str, int]]] = []


def enlist() -> None:
    """At import, since a rank may start subprocesses, or fail, before it reaches `fork`."""
    role, placement = process.identify()  # From now on, its subprocesses know they aren't ranks.
    atexit.register(logs.at_exit)
    atexit.register(lifecycle.at_exit)  # The user's handlers run earlier, and have their groups.
    with contextlib.suppress(RuntimeError):  # It has ended already.
        threading._register_atexit(_at_script_end)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=process.signals.hold,
            after_in_parent=process.signals.release,
            after_in_child=process.after_fork_in_child,
        )
    if role is not Role.RANK:
        return
    folder = Path(placement.folder) if placement.folder else None
    _show_crashes(folder, placement.rank)
    process.signals.listen(folder and signal_log(folder, placement.rank))
    if not folder:
        return
    process.parent = Parent(folder, placement.rank)
    watch_for_failures()
    logs.keep_parents_pipes(folder)
    if len(os.fsencode(sockets := sockets_folder(folder))) <= _LONGEST_SOCKETS_FOLDER:
        multiprocessing.current_process()._config.setdefault("tempdir", str(sockets))  # type: ignore[attr-defined]
    if isinstance(sys.stdout, io.TextIOWrapper) and not command.is_unbuffered():
        # Whole lines: those of different ranks do not mix, and none is lost when a rank is killed.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    process.parent.tell("ready")


def leave_last() -> None:
    """Have even the exit handlers that were registered before the import run in the job."""
    process.leaves_last = True
    atexit.unregister(logs.at_exit)
    atexit.unregister(lifecycle.at_exit)
    atexit.register(id, _Exit())


class _Exit:
    """Python lets go of the exit handlers' arguments once it has run them all."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __del__(self) -> None:
        # A child of multiprocessing's drops the handlers that it has inherited as it starts.
        if self._pid == os.getpid() or not multiprocessing.parent_process():
            try:
                lifecycle.at_exit()
            finally:
                logs.at_exit()


def _at_script_end() -> None:
    """Before Python waits for threads, and runs the exit handlers."""
    tell_of_end()
    lifecycle.at_script_end()


def _show_crashes(folder: Path | None, rank: int) -> None:
    """Print the Python stack if native code crashes: to the parent, if it is omnidist."""

    def to_stderr() -> None:
        with contextlib.suppress(OSError):
            faulthandler.enable(2)

    if faulthandler.is_enabled():
        return
    to_stderr()
    if folder:
        with contextlib.suppress(OSError):
            faulthandler.enable(os.open(folder / f"crash-{rank}", os.O_WRONLY | os.O_CREAT, 0o600))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=to_stderr)


def watch_for_failures() -> None:
    """The script may replace any of these hooks. Then `tell_of_end` still finds its exception."""
    show, show_threads = sys.excepthook, threading.excepthook

    def hook(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        if error is not uncaught_error():  # Consoles and wrappers call it while they go on.
            process.parent.tell_unwinding(error)
        elif _tell_of(error) and show is sys.__excepthook__:
            return
        show(kind, error, tb)

    def threads_hook(details: threading.ExceptHookArgs) -> None:
        error, thread = details.exc_value, details.thread
        if error and not isinstance(error, SystemExit) and thread and not thread.daemon:
            if is_knock_on(error):  # A thread that trains was left waiting.
                _tell_of(error)
            _threads_error[:] = [(summarise(error), _progress())]
        show_threads(details)

    process.parent.tell("pid", os.getpid())
    sys.excepthook, threading.excepthook = hook, threads_hook
    atexit.register(_tell_of_thread)
    _watch_exit(sys, "exit")
    _watch_exit(os, "_exit")


def tell_of_end() -> None:
    if process.parent.folder:
        if error := uncaught_error():
            _tell_of(error)
        others = set(threading.enumerate()) - {threading.main_thread()}
        process.parent.tell("ended", all(thread.daemon for thread in others))


def abort(status: int, text: str) -> NoReturn:
    """End the job with this status, and run no clean-up on any rank. Any thread may call it."""
    try:
        report, knock_on = f"omnidist: {text}", False
        if error := sys.exc_info()[1] or uncaught_error():
            report = "".join(traceback.format_exception(error)) + report
            knock_on = is_knock_on(first_failure(error))
        logs.flush()
        if process.parent.tell("aborted", status, report, knock_on):
            time.sleep(_ABORT_SECONDS)  # If it died first, the others would start to clean up.
        else:
            print(report, file=sys.stderr, flush=True)
            logs.at_exit()
    finally:
        os._exit(status)


def _watch_exit(module: ModuleType, name: str) -> None:
    """Hydra, like many scripts, catches an exception and exits. No hook of Python's sees that."""
    leave = getattr(module, name)

    @functools.wraps(leave, assigned=("__name__", "__qualname__", "__doc__"))
    def watched(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            _tell_of_thread()
            process.parent.tell_unwinding(error := sys.exc_info()[1])
            if module is os and not error:
                process.parent.tell("exiting")  # No exit handler will say so.
        return leave(*args, **kwargs)

    watched.__module__ = module.__name__  # so that it still pickles
    setattr(module, name, watched)


def _tell_of_thread() -> None:
    """A thread that trained may be why the rank ends. If calls were made since, it was a helper."""
    while _threads_error:
        summary, before = _threads_error.pop()
        if all(count <= before.get(group, 0) for group, count in _progress().items()):
            process.parent.tell("unwinding", *summary)


def _progress() -> dict[str, int]:
    peers = process.world and process.world.peers
    return peers.watch.progress() if peers else {}


def _tell_of(error: BaseException) -> bool:
    first = first_failure(error)
    if isinstance(first, subprocess.CalledProcessError) and _is_relaunch(first):
        return process.parent.tell("failed", first.returncode, "", False)
    # If the script handles an error of its own all along, what ended it must not be lost either.
    is_news = error is not first and not (isinstance(error, OmnidistError) and is_knock_on(first))
    sequel = "".join(traceback.format_exception(error, chain=False)) if is_news else ""
    text = "" if type(first) is SystemExit else _format(first)
    return process.parent.tell("failed", status_of(first), text, is_knock_on(first), sequel)


def _is_relaunch(error: subprocess.CalledProcessError) -> bool:
    """Whether a job's only rank has run our mpirun, as `mpi_fork` does, and that has said why."""
    words = error.cmd.split() if isinstance(error.cmd, str) else error.cmd
    is_mpirun = isinstance(words, list | tuple) and [*words[:1]] in (["mpirun"], ["mpiexec"])
    is_ours = PYTHON_VARIABLE in os.environ and process.identify()[1].size == 1
    return is_mpirun and is_ours and error.returncode > 0 and not (error.stderr or error.output)


def _format(error: BaseException) -> str:
    """As Python would show it, which before 3.12 is more than `traceback` does."""
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        sys.__excepthook__(type(error), error, error.__traceback__)
    return shown.getvalue()
