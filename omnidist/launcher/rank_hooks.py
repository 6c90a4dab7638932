"""Installs the exit, fork and exception hooks. This is all that importing omnidist sets up.

In a rank that omnidist started, the hooks report the rank's first failure to the parent instead of
printing it. The parent then prints only the job's root cause, as its last lines.
"""

import atexit
import concurrent.futures.thread  # noqa: F401 (torch needs it, and at exit it cannot be imported)
import contextlib
import faulthandler
import functools
import io
import os
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from omnidist.cluster.roles import Role, is_multiprocessing_child
from omnidist.control.exception_chain import (
    describe_failure,
    exit_status_of,
    first_failure,
    is_secondary_error,
    uncaught_error,
)
from omnidist.control.supervisor_link import (
    RankError,
    SupervisorLink,
    signal_log,
    sockets_folder,
    summarise_error,
)
from omnidist.errors import OmnidistError, format_traceback
from omnidist.launcher import command, logs
from omnidist.launcher.command import PYTHON_VARIABLE
from omnidist.runtime.failures import ThreadError
from omnidist.runtime.process import process

_LONGEST_SOCKETS_FOLDER = 85  # bytes; this leaves room for a socket's name in a path of at most 103
_ABORT_SECONDS = 5  # how long `abort` waits to be killed, which takes a few hundredths of a second


def install_hooks() -> None:
    """Install the hooks at import: a rank may fail or start subprocesses before it calls `fork`."""
    role, placement = process.identify()  # This also marks our subprocesses as not being ranks.
    folder = Path(placement.folder) if placement.folder else None
    if role is Role.RANK:
        _install_rank_hooks(folder, placement.rank)
        if placement.torchrun_folder:
            process.link_past_torchrun = SupervisorLink(placement.torchrun_folder, placement.rank)
    # This registers weakref's exit handler. torch needs that, and may be imported too late for it.
    weakref.finalize(process, bool)
    atexit.register(_at_exit)  # The user's handlers run earlier, so they can use groups.
    _register_script_end()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=process.signals.block_before_fork,
            after_in_parent=process.signals.unblock_after_fork,
            after_in_child=process.after_fork_in_child,
        )


def after_program() -> None:
    """Record how the program has ended. `rank_main.py` calls this, in its `finally` block."""
    if isinstance(error := sys.exc_info()[1], SystemExit):
        process.failures.of_script = describe_failure(error)
        # Hydra, like many scripts, catches an exception and then exits.
        process.supervisor_link.report_exception(error.__context__)
    # Register again, since the latest hook runs first, and `concurrent.futures` waits in its own.
    _register_script_end()
    if process.joined_as and not (process.supervisor_link.is_connected or describe_failure(error)):
        # torchrun sees only a rank's status, so a thread's failure must show in that.
        threading._shutdown()  # type: ignore[attr-defined]  # waits for them, as Python would next
        if process.failures.fatal_thread_error():
            raise SystemExit(1)


def leave_after_exit_handlers() -> None:
    """Leave the job only after all exit handlers, even those registered before our import."""
    process.leaves_after_exit_handlers = True
    atexit.unregister(_at_exit)
    atexit.register(id, _LeaveWhenReleased())


class _LeaveWhenReleased:
    """Leaves the job when freed. Python frees exit handlers' arguments once all handlers end."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    def __del__(self) -> None:
        # A multiprocessing child frees its inherited handlers when it starts, which is not an exit.
        if self._pid == os.getpid() or not is_multiprocessing_child():
            _at_exit()


def _install_rank_hooks(folder: Path | None, rank: int) -> None:
    import multiprocessing  # not at the top, so that only a rank takes the time

    if not process.knows_exit_status:
        # This registers a hook that waits for its pools, and must do so before we register ours.
        import concurrent.futures.process  # noqa: F401
    _enable_crash_stacks(folder, rank)
    process.signals.start_logging(folder and signal_log(folder, rank))
    threading.excepthook = functools.partial(_on_thread_error, threading.excepthook)
    started_by_us = folder or process.knows_exit_status
    if started_by_us and isinstance(sys.stdout, io.TextIOWrapper) and not command.is_unbuffered():
        # Flush whole lines, so that ranks' lines do not mix, and a killed rank loses none.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    if not folder:
        return
    process.supervisor_link = SupervisorLink(folder, rank)
    _install_failure_hooks()
    logs.keep_parents_pipes()
    if len(os.fsencode(sockets := sockets_folder(folder))) <= _LONGEST_SOCKETS_FOLDER:
        multiprocessing.current_process()._config.setdefault("tempdir", str(sockets))  # type: ignore[attr-defined]
    process.supervisor_link.report(is_ready=True, pid=os.getpid())


def _register_script_end() -> None:
    with contextlib.suppress(RuntimeError):  # The interpreter is already shutting down.
        threading._register_atexit(_at_script_end)  # type: ignore[attr-defined]


def _at_script_end() -> None:
    """Say that the script has ended, before Python waits for its threads."""
    if process.script_has_ended:
        return
    process.script_has_ended = True
    has_threads = sum(not thread.daemon for thread in threading.enumerate()) > 1
    failures = process.failures
    if error := uncaught_error():
        failures.of_script = describe_failure(error)
        _report_failure(error)  # The script may have replaced our `sys.excepthook`.
    elif failures.pending and not (process.knows_exit_status or failures.of_script):
        # The script has not shown that it recovered, and may be exiting with a failing status.
        failures.of_script = failures.pending[0].description
    process.supervisor_link.report(is_leaving=True, script_has_ended=not has_threads)
    if process.joined_as:
        from omnidist.runtime import leaving

        leaving.at_script_end(has_threads)


def _at_exit() -> None:
    _report_exit()
    try:
        if process.calls or process.joined_as:
            from omnidist.runtime import leaving

            leaving.at_exit()
    finally:
        logs.at_exit()


def _report_exit() -> None:
    if fatal := process.failures.fatal_thread_error():
        # If the script has failed too, its status counts.
        field = "propagating" if process.failures.of_script else "failed"
        process.supervisor_link.report(**{field: fatal.report})
    process.supervisor_link.report(is_leaving=True, script_has_ended=True, is_exiting=True)


def _enable_crash_stacks(folder: Path | None, rank: int) -> None:
    """Dump the Python stack if native code crashes: to a file for our parent, else to stderr.

    Only the crashing thread's stack is read. Reading that of a running thread can crash in turn,
    which would hide both the first signal and its stack.
    """

    def to_stderr() -> None:
        with contextlib.suppress(OSError):
            faulthandler.enable(2, all_threads=False)

    if faulthandler.is_enabled():
        return
    to_stderr()
    if folder:
        with contextlib.suppress(OSError):
            file = os.open(folder / f"crash-{rank}", os.O_WRONLY | os.O_CREAT, 0o600)
            faulthandler.enable(file, all_threads=False)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=to_stderr)


def _install_failure_hooks() -> None:
    previous_hook, immediate_exit, usual_exit = sys.excepthook, os._exit, sys.exit

    def hook(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        if error is not uncaught_error():  # Consoles and wrappers call the hook, and then go on.
            process.supervisor_link.report_exception(error)
        elif _report_failure(error) and previous_hook is sys.__excepthook__:
            return
        previous_hook(kind, error, tb)

    def _exit(status: int) -> NoReturn:
        """Report the exception that is being handled, which no hook or frame will see."""
        if threading.current_thread() is threading.main_thread():
            process.supervisor_link.report_exception(error := sys.exc_info()[1])
            if not error:
                _report_exit()
        immediate_exit(status)

    def exit(status: Any = None, /) -> NoReturn:
        try:
            usual_exit(status)
        except SystemExit as error:
            if exit_status_of(error) and threading.current_thread() is threading.main_thread():
                process.failures.add_pending()  # The script may yet catch it.
            process.supervisor_link.report_exception(error.__context__)
            raise

    sys.excepthook, os._exit = hook, _named_as("os", _exit)
    if not process.knows_exit_status:  # The top frame is not ours, as inside a shell script.
        sys.exit = _named_as("sys", exit)


def _named_as(module: str, function: Any) -> Any:
    """Make the function pickle as the one of that name in `module`, which it replaces."""
    function.__module__, function.__qualname__ = module, function.__name__
    return function


def _on_thread_error(
    previous_hook: Callable[..., object], details: threading.ExceptHookArgs
) -> None:
    """Record an error that may have ended the rank's work. See `fatal_thread_error`."""
    error, thread = details.exc_value, details.thread
    if error and thread and not isinstance(error, SystemExit):
        is_secondary = is_secondary_error(error)
        has_communicated = thread.ident in [each.ident for each in list(process.thread_states)]
        if not thread.daemon or (has_communicated and not is_secondary):
            name, report = type(error).__name__, summarise_error(error)
            process.failures.of_thread = ThreadError(name, report, process.calls)
            if is_secondary:  # A training thread has lost its peers.
                _report_failure(error)
    previous_hook(details)


def abort(status: int, text: str) -> NoReturn:
    """End the job with this status, and run no clean-up on any rank. Any thread may call it."""
    try:
        report, is_secondary = f"omnidist: {text}", False
        if error := sys.exc_info()[1] or uncaught_error():
            report = format_traceback(error) + report
            is_secondary = is_secondary_error(first_failure(error))
        logs.flush()
        aborted = RankError(status, report, is_secondary)
        if process.supervisor_link.report(aborted=aborted, is_leaving=True):
            time.sleep(_ABORT_SECONDS)  # If this rank exited, the others would start to clean up.
        else:
            print(report, file=sys.stderr, flush=True)
            logs.at_exit()
    finally:
        os._exit(status)


def _report_failure(error: BaseException) -> bool:
    """Report the exception that ends this rank to the parent, and return whether that worked."""
    first, link = first_failure(error), process.supervisor_link
    if not link.is_connected:
        return False
    if isinstance(first, subprocess.CalledProcessError) and _is_relaunch(first):
        return link.report(failed=RankError(first.returncode, "", False), is_leaving=True)
    # If `error` was raised while the script handled an earlier one, report both.
    adds_detail = error is not first and not (
        isinstance(error, OmnidistError) and is_secondary_error(first)
    )
    cleanup_error = "".join(traceback.format_exception(error, chain=False)) if adds_detail else ""
    failed = summarise_error(error, _format_as_python_does)._replace(cleanup_error=cleanup_error)
    return link.report(failed=failed, is_leaving=True)


def _is_relaunch(error: subprocess.CalledProcessError) -> bool:
    """Return whether our mpirun, run by the job's only rank, failed and has printed why itself."""
    words = error.cmd.split() if isinstance(error.cmd, str) else error.cmd
    is_mpirun = isinstance(words, list | tuple) and [*words[:1]] in (["mpirun"], ["mpiexec"])
    is_ours = PYTHON_VARIABLE in os.environ and process.identify()[1].size == 1
    return is_mpirun and is_ours and error.returncode > 0 and not (error.stderr or error.output)


def _format_as_python_does(error: BaseException) -> str:
    """Format the error as Python prints it. Before 3.12, `traceback` would show less than that."""
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        sys.__excepthook__(type(error), error, error.__traceback__)
    return shown.getvalue()
