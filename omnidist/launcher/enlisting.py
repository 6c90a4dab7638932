"""All that importing omnidist does to a process."""

import atexit
import concurrent.futures.process  # These two wait for their pools at the script's end,
import concurrent.futures.thread  # noqa: F401 (and must register that before we do)
import contextlib
import faulthandler
import io
import multiprocessing
import os
import sys
import threading
from pathlib import Path

from omnidist.launcher import command, logs, witness
from omnidist.world import lifecycle
from omnidist.world.lineage import Role
from omnidist.world.parent import Parent, signal_log, sockets_folder
from omnidist.world.process import process

_LONGEST_SOCKETS_FOLDER = 85  # bytes: with the socket's own name, a path has at most 103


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
    witness.watch_for_failures()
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
    witness.tell_of_end()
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
