"""Reads the event log: the file in which ranks report to the parent how they are doing.

Exit statuses do not show who failed first: the rank that raised is often still exiting when the
ranks that it brought down are gone. Appends to the file are atomic and ordered, so no clock is
needed. The ranks write the file through `control/supervisor_link.py`.
"""

import contextlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from omnidist.control.supervisor_link import EVENT_LOG_FILE

_SAVE_IN_PROGRESS = "it was cut short"  # the reason shown if the save never reports its end
_EXIT_EVENTS = "leaving", "failed", "aborted", "ended", "exiting"


class RankError(NamedTuple):
    """Describes an exception or an abort that a rank has reported."""

    status: int
    text: str
    is_secondary: bool  # Another rank may be to blame, as for a PeerLostError.
    cleanup_error: str = ""  # the traceback of an error that the rank's clean-up then raised


@dataclass
class RankState:
    """Holds what one rank has reported so far."""

    is_ready: bool = False  # It has imported omnidist, so its exceptions will be reported.
    pid: int = 0  # of its Python process, which may be the child of a shell script
    inner_launcher: int = 0  # the pid of an mpirun that the rank has started, while that runs
    inner_result: tuple[int, str] = 0, ""  # the exit status and report of the latest such mpirun
    inner_stderr: str = ""  # identifies the file to which that mpirun printed its report
    uses_should_stop: bool = False
    unhandled_signals: set[int] = field(default_factory=set)  # The script has no handler for them.
    propagating: RankError | None = None  # the latest exception seen; the script may yet catch it
    failed: RankError | None = None  # the exception that ended its script
    aborted: RankError | None = None  # its call of MPI's Abort, with the whole report as the text
    is_cleaning_up: bool = False  # after a failed call, or while it saves an emergency checkpoint
    script_has_ended: bool = False  # Its script is over, and no thread keeps the process alive.
    is_exiting: bool = False  # The script's exit handlers have run too.
    unsaved: dict[str, str] = field(default_factory=dict)  # by checkpoint path: why it is not saved
    fork_calls: Counter[str] = field(default_factory=Counter)  # its `fork` calls, by call site
    log: Path | None = None  # its log file, if the rank has chosen one itself

    @property
    def is_busy(self) -> bool:
        """Whether the rank is cleaning up or saving, which the teardown must wait for."""
        return self.is_cleaning_up or _SAVE_IN_PROGRESS in self.unsaved.values()

    @property
    def is_about_to_exit(self) -> bool:
        return bool(self.failed or self.propagating or self.script_has_ended)


class EventLog:
    """Keeps a `RankState` for each rank. Each `read` applies the events that are new."""

    def __init__(self, folder: Path):
        self.states: defaultdict[int, RankState] = defaultdict(RankState)
        self.leaving: list[int] = []  # ranks that seem about to exit, in the order of their events
        self._path, self._offset = folder / EVENT_LOG_FILE, 0

    def read(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(whole) + len(newline)
            for line in whole.splitlines():
                with contextlib.suppress(ValueError):  # A full disk has cut the line short.
                    self._apply(*json.loads(line))

    def _apply(self, rank: int, event: str, *details: Any) -> None:
        state = self.states[rank]
        match event:
            case "ready":
                state.is_ready = True
            case "pid":
                state.pid = details[0]
            case "relaunching":
                state.is_ready, state.inner_launcher = True, details[0]
            case "relaunched":
                state.inner_launcher, state.inner_result = 0, (details[0], details[1])
                state.inner_stderr = details[2]
            case "forks":
                state.fork_calls[details[0]] += 1
            case "log":
                state.log = Path(details[0])
            case "uses should_stop":
                state.uses_should_stop = True
            case "unhandled signal":
                state.unhandled_signals.add(details[0])
            case "saving":
                state.unsaved[details[0]] = _SAVE_IN_PROGRESS
            case "unsaved":
                state.unsaved[details[0]] = details[1]
            case "saved":
                state.unsaved.pop(details[0], None)
            case "propagating":
                state.propagating = RankError(*details)
            case "cleaning up":
                state.is_cleaning_up = True
            case "failed":
                state.failed = state.failed or RankError(*details)
            case "aborted":
                state.aborted = state.aborted or RankError(*details)
            case "ended":
                state.script_has_ended = details[0]
            case "exiting":
                state.script_has_ended = state.is_exiting = True
            case "joining":  # After shutdown() and init() the rank is no longer about to exit.
                self.leaving = [other for other in self.leaving if other != rank]
                state.propagating, state.is_cleaning_up = None, False
        if event in _EXIT_EVENTS and rank not in self.leaving:
            self.leaving.append(rank)
