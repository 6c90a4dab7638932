"""The file in which ranks record how they leave, so that the parent knows who failed first.

Exit statuses cannot tell: the rank that raised is often still exiting when its victims are gone.
Appends are atomic and ordered, so no clock is needed.
"""

import contextlib
import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path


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


class JournalWriter:
    """A rank's means to add to the journal."""

    def __init__(self, folder: Path, rank: int):
        self._path, self._rank, self._pid = folder / "journal", rank, os.getpid()

    def record(self, *entry: object) -> bool:
        """Return whether that worked. A forked child does not speak for the rank."""
        if self._pid != os.getpid():
            return False
        line = (json.dumps([self._rank, *entry]) + "\n").encode()
        try:
            with open(self._path, "ab", buffering=0) as file:
                return file.write(line) == len(line)
        except OSError:
            return False
