"""The file in which ranks record how they leave, so that the parent knows who failed first.

Exit statuses cannot tell: the rank that raised is often still exiting when its victims are gone.
Appends are atomic and ordered, so no clock is needed.
"""

import contextlib
import faulthandler
import io
import json
import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

import torch.distributed as dist

from omnidist import world
from omnidist.errors import PeerLostError
from omnidist.world.lineage import Role

_LOST_CONNECTION = ("Connection closed by peer", "Connection reset by peer", "gloo/transport")


@dataclass(frozen=True)
class Failure:
    rank: int
    status: int  # as a shell reports it: 128 + the signal for a signal
    report: str


class Journal:
    """The parent's view."""

    def __init__(self, folder: Path):
        self.ready: set[int] = set()  # ranks whose uncaught exceptions now come here
        self.deferring: set[int] = set()  # ranks that have called should_stop
        self.leaving: list[int] = []  # in order
        self.exiting: set[int] = set()  # those of them whose interpreter is shutting down
        self.raised: dict[int, Failure] = {}
        self.victims: dict[int, Failure] = {}  # ranks that raised because a peer was lost
        self.unwinding: dict[int, Failure] = {}  # ranks that left with an exception in flight
        self._folder = folder
        self._offset = 0

    def read(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._folder / "journal", "rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(whole) + len(newline)
            for line in whole.splitlines():
                with contextlib.suppress(ValueError):  # cut short by a full disk
                    self._note(*json.loads(line))

    def describe_exit(self, rank: int, code: int) -> Failure:
        """`code` is as in subprocess: negative for a signal."""
        if code > 0:
            return Failure(rank, code, f"omnidist: rank {rank} exited with status {code}.")
        stack = ""  # at which native code crashed
        with contextlib.suppress(OSError):
            stack = (self._folder / f"crash-{rank}").read_text(errors="replace")
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        hint = " If nobody sent that, the system ran out of memory." if name == "SIGKILL" else ""
        return Failure(
            rank, 128 - code, f"{stack}omnidist: rank {rank} was killed by {name}.{hint}"
        )

    def _note(self, rank: int, event: str, status: int = 0, text: str = "") -> None:
        if event == "ready":
            self.ready.add(rank)
        elif event == "defers":
            self.deferring.add(rank)
        elif event == "joining":  # After shutdown() and init() it is no longer on its way out.
            self.leaving = [other for other in self.leaving if other != rank]
            self.unwinding.pop(rank, None)
        elif rank not in self.leaving:
            self.leaving.append(rank)
        if event == "exiting":
            self.exiting.add(rank)
        kinds = {"raised": self.raised, "lost a peer": self.victims, "unwinding": self.unwinding}
        if event in kinds:
            report = f"omnidist: rank {rank} failed:\n{text.rstrip()}"
            kinds[event].setdefault(rank, Failure(rank, status, report))


def record(*entry: object) -> bool:
    """In a rank that omnidist started, add to the journal. Return whether that worked."""
    if not _rank or _rank[0] != os.getpid():
        return False
    _, rank, folder = _rank
    line = (json.dumps([rank, *entry]) + "\n").encode()
    try:
        with open(folder / "journal", "ab", buffering=0) as file:
            return file.write(line) == len(line)
    except OSError:
        return False


def _record_move(event: str) -> None:
    """A `finally` that leaves the group may last longer than the parent waits for its error."""
    error = sys.exc_info()[1]
    if event == "leaving" and error and _status(error) and not _is_knock_on(error):
        record("unwinding", _status(error), "".join(traceback.format_exception(error)))
    else:
        record(event)


def _status(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _is_knock_on(error: BaseException) -> bool:
    """The script's own torch.distributed calls lose peers too, and gloo says so only in words."""
    if isinstance(error, PeerLostError | dist.DistError):
        return True
    return type(error) is RuntimeError and any(text in str(error) for text in _LOST_CONNECTION)


def _divert_tracebacks() -> None:
    """Hand an uncaught exception to the parent, which shows only the first, and shows it last."""
    previous = sys.excepthook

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


def _enlist() -> tuple[int, int, Path] | None:
    role, placement = world.identify()
    if role is not Role.RANK:
        return None
    folder = Path(placement.folder) if placement.folder else None
    _show_crashes(folder, placement.rank)
    if not folder:
        return None
    _divert_tracebacks()
    world.state.tell_parent = _record_move
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Whole lines: those of different ranks do not mix, and none is lost when a rank is killed.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    return os.getpid(), placement.rank, folder


# At import, since a rank may fail before it reaches `fork`.
_rank = _enlist()
record("ready")
