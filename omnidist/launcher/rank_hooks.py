"""Installs the exit, fork and exception hooks. This is all that importing omnidist sets up.

In a rank that omnidist started, the hooks report the rank's first failure to the parent instead of
printing it. The parent then prints only the job's root cause, as its last lines.
"""

import atexit
import concurrent.futures.process  # These two register hooks that wait for their pools,
import concurrent.futures.thread  # noqa: F401 (and must do so before we register ours)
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
from omnidist.control.exception_chain import (
    exit_status_of,
    first_failure,
    is_secondary_error,
    uncaught_error,
)
from omnidist.control.supervisor_link import (
    SupervisorLink,
    signal_log,
    sockets_folder,
    summarise_error,
)
from omnidist.errors import OmnidistError
from omnidist.launcher import command, logs
from omnidist.launcher.command import PYTHON_VARIABLE
from omnidist.runtime import lifecycle
from omnidist.runtime.process import process

_LONGEST_SOCKETS_FOLDER = 85  # bytes; this leaves room for a socket's name in a path of at most 103
_ABORT_SECONDS = 5  # how long `abort` waits to be killed, which takes a few hundredths of a second

# The latest error that ended a thread, and how many exchanges each group had made at that time.
_thread_error: list[tuple[tuple[int, str, bool], dict[str, int]]] = []


def install_hooks() -> None:
    """Install the hooks at import: a rank may fail or start subprocesses before it calls `fork`."""
    role, placement = process.identify()  # This also marks our subprocesses as not being ranks.
    atexit.register(logs.at_exit)
    atexit.register(lifecycle.at_exit)  # The user's handlers run earlier, so they can use groups.
    with contextlib.suppress(RuntimeError):  # The interpreter is already shutting down.
        threading._register_atexit(_at_script_end)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=process.signals.block_before_fork,
            after_in_parent=process.signals.unblock_after_fork,
            after_in_child=process.after_fork_in_child,
        )
    if role is not Role.RANK:
        return
    folder = Path(placement.folder) if placement.folder else None
    _enable_crash_stacks(folder, placement.rank)
    process.signals.start_logging(folder and signal_log(folder, placement.rank))
    if not folder:
        return
    process.supervisor_link = SupervisorLink(folder, placement.rank)
    _install_failure_hooks()
    logs.keep_parents_pipes(folder)
    if len(os.fsencode(sockets := sockets_folder(folder))) <= _LONGEST_SOCKETS_FOLDER:
        multiprocessing.current_process()._config.setdefault("tempdir", str(sockets))  # type: ignore[attr-defined]
    if isinstance(sys.stdout, io.TextIOWrapper) and not command.is_unbuffered():
        # Flush whole lines, so that ranks' lines do not mix, and a killed rank loses none.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    process.supervisor_link.report("ready")


def leave_after_exit_handlers() -> None:
    """Leave the job only after all exit handlers, even those registered before our import."""
    process.leaves_after_exit_handlers = True
    atexit.unregister(logs.at_exit)
    atexit.unregister(lifecycle.at_exit)
    atexit.register(id, _LeaveWhenReleased())


class _LeaveWhenReleased:
    """Leaves the job when freed. Python frees exit handlers' arguments once all handlers end."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __del__(self) -> None:
        # A multiprocessing child frees its inherited handlers when it starts, which is not an exit.
        if self._pid == os.getpid() or not multiprocessing.parent_process():
            try:
                lifecycle.at_exit()
            finally:
                logs.at_exit()


def _at_script_end() -> None:
    _report_script_end()
    lifecycle.at_script_end()


def _enable_crash_stacks(folder: Path | None, rank: int) -> None:
    """Dump the Python stack if native code crashes: to a file for our parent, else to stderr."""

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


def _install_failure_hooks() -> None:
    """Install hooks that report exceptions to the parent. `_report_script_end` is the fallback."""
    previous_hook, previous_thread_hook = sys.excepthook, threading.excepthook

    def hook(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        if error is not uncaught_error():  # Consoles and wrappers call the hook, and then go on.
            process.supervisor_link.report_exception(error)
        elif _report_failure(error) and previous_hook is sys.__excepthook__:
            return
        previous_hook(kind, error, tb)

    def thread_hook(details: threading.ExceptHookArgs) -> None:
        error, thread = details.exc_value, details.thread
        if error and not isinstance(error, SystemExit) and thread and not thread.daemon:
            if is_secondary_error(error):  # A training thread has lost its peers.
                _report_failure(error)
            _thread_error[:] = [(summarise_error(error), _progress())]
        previous_thread_hook(details)

    process.supervisor_link.report("pid", os.getpid())
    sys.excepthook, threading.excepthook = hook, thread_hook
    atexit.register(_report_thread_error)
    _wrap_exit(sys, "exit")
    _wrap_exit(os, "_exit")


def _report_script_end() -> None:
    if process.supervisor_link.folder:
        if error := uncaught_error():
            _report_failure(error)
        others = set(threading.enumerate()) - {threading.main_thread()}
        process.supervisor_link.report("ended", all(thread.daemon for thread in others))


def abort(status: int, text: str) -> NoReturn:
    """End the job with this status, and run no clean-up on any rank. Any thread may call it."""
    try:
        report, is_secondary = f"omnidist: {text}", False
        if error := sys.exc_info()[1] or uncaught_error():
            report = "".join(traceback.format_exception(error)) + report
            is_secondary = is_secondary_error(first_failure(error))
        logs.flush()
        if process.supervisor_link.report("aborted", status, report, is_secondary):
            time.sleep(_ABORT_SECONDS)  # If this rank exited, the others would start to clean up.
        else:
            print(report, file=sys.stderr, flush=True)
            logs.at_exit()
    finally:
        os._exit(status)


def _wrap_exit(module: ModuleType, name: str) -> None:
    """Make an exit function report the exception that is being handled. Hydra, like many scripts,
    catches an exception and then exits, so `sys.excepthook` never sees the exception."""
    original = getattr(module, name)

    @functools.wraps(original, assigned=("__name__", "__qualname__", "__doc__"))
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            _report_thread_error()
            process.supervisor_link.report_exception(error := sys.exc_info()[1])
            if module is os and not error:
                process.supervisor_link.report("exiting")  # os._exit runs no exit handler.
        return original(*args, **kwargs)

    wrapper.__module__ = module.__name__  # so that it still pickles
    setattr(module, name, wrapper)


def _report_thread_error() -> None:
    """Report a thread's error as a possible reason for this exit. If the rank has made collectives
    since that error, the thread was not essential, so the error is dropped."""
    while _thread_error:
        summary, before = _thread_error.pop()
        if all(count <= before.get(group, 0) for group, count in _progress().items()):
            process.supervisor_link.report("propagating", *summary)


def _progress() -> dict[str, int]:
    peers = process.world and process.world.peers
    return peers.detector.progress() if peers else {}


def _report_failure(error: BaseException) -> bool:
    """Report the exception that ends this rank to the parent, and return whether that worked."""
    first = first_failure(error)
    if isinstance(first, subprocess.CalledProcessError) and _is_relaunch(first):
        return process.supervisor_link.report("failed", first.returncode, "", False)
    # If `error` was raised while the script handled an earlier one, report both.
    adds_detail = error is not first and not (
        isinstance(error, OmnidistError) and is_secondary_error(first)
    )
    cleanup_error = "".join(traceback.format_exception(error, chain=False)) if adds_detail else ""
    text = "" if type(first) is SystemExit else _format_exception(first)
    return process.supervisor_link.report(
        "failed", exit_status_of(first), text, is_secondary_error(first), cleanup_error
    )


def _is_relaunch(error: subprocess.CalledProcessError) -> bool:
    """Return whether our mpirun, run by the job's only rank, failed and has printed why itself."""
    words = error.cmd.split() if isinstance(error.cmd, str) else error.cmd
    is_mpirun = isinstance(words, list | tuple) and [*words[:1]] in (["mpirun"], ["mpiexec"])
    is_ours = PYTHON_VARIABLE in os.environ and process.identify()[1].size == 1
    return is_mpirun and is_ours and error.returncode > 0 and not (error.stderr or error.output)


def _format_exception(error: BaseException) -> str:
    """Format the error as Python prints it. Before 3.12, `traceback` would show less than that."""
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        sys.__excepthook__(type(error), error, error.__traceback__)
    return shown.getvalue()
