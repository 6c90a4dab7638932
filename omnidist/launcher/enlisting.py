"""All that importing omnidist does to a process."""

import atexit
import contextlib
import faulthandler
import io
import os
import sys
import threading
import traceback
from functools import partial
from pathlib import Path
from types import TracebackType

import torch.distributed as dist

from omnidist.errors import PeerLostError
from omnidist.launcher.journal import JournalWriter
from omnidist.world import lifecycle
from omnidist.world.lineage import Role
from omnidist.world.process import process

_LOST_CONNECTION = ("Connection closed by peer", "Connection reset by peer", "gloo/transport")


def enlist() -> None:
    """At import, since a rank may start subprocesses, or fail, before it reaches `fork`."""
    role, placement = (
        process.identify()
    )  # From now on, a rank's subprocesses know that they aren't.
    atexit.register(
        lifecycle.at_exit
    )  # The user's own handlers run earlier, and have their groups.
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
    if not folder:
        return
    journal = JournalWriter(folder, placement.rank)
    _divert_tracebacks(journal)
    process.tell_parent = partial(_record_event, journal)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Whole lines: those of different ranks do not mix, and none is lost when a rank is killed.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    journal.record("ready")


def _record_event(journal: JournalWriter, event: str) -> None:
    """A `finally` that leaves the group may last longer than the parent waits for its error."""
    error = sys.exc_info()[1]
    if event == "leaving" and error and _status(error) and not _is_knock_on(error):
        journal.record("unwinding", _status(error), "".join(traceback.format_exception(error)))
    else:
        journal.record(event)


def _status(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _is_knock_on(error: BaseException) -> bool:
    """The script's own torch.distributed calls lose peers too, and gloo says so only in words."""
    if isinstance(error, PeerLostError | dist.DistError):
        return True
    return type(error) is RuntimeError and any(text in str(error) for text in _LOST_CONNECTION)


def _divert_tracebacks(journal: JournalWriter) -> None:
    """Hand an uncaught exception to the parent, which shows only the first, and shows it last."""
    previous, record = sys.excepthook, journal.record

    def hook(kind: type[BaseException], error: BaseException, tb: TracebackType | None) -> None:
        # Consoles and GUI libraries call the hook too, while the program goes on.
        outermost = list(traceback.walk_stack(sys._getframe()))[-1][0].f_code.co_name
        main = threading.current_thread() is threading.main_thread()
        if not main or outermost in ("<module>", "_run_module_as_main") or not record("leaving"):
            previous(kind, error, tb)
            return
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            previous(kind, error, tb)
        text = shown.getvalue() or "".join(traceback.format_exception(error))
        if not record("lost a peer" if _is_knock_on(error) else "raised", _status(error), text):
            sys.stderr.write(text)

    sys.excepthook = hook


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
