"""The file in which ranks record how they fare, so that the parent knows who failed first.

Exit statuses cannot tell: the rank that raised is often still exiting when its victims are gone.
Appends are atomic and ordered, so no clock is needed. `control/supervisor_link.py` writes it.
"""

import contextlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from omnidist.control.supervisor_link import EVENT_LOG_FILE

_SAVE_IN_PROGRESS = "it was cut short"  # if the rank says no more of that save
_EXIT_EVENTS = "leaving", "failed", "aborted", "ended", "exiting"


class RankError(NamedTuple):
    """A rank's first failure."""

    status: int
    text: str
    is_secondary: bool
    cleanup_error: str = ""  # the error that its clean-up then raised


@dataclass
class RankState:
    """What one rank has said."""

    is_ready: bool = False  # It has imported omnidist, so that its exceptions come here.
    pid: int = 0  # of the process that speaks for it, which a shell script may have started
    inner_launcher: int = 0  # the pid of the mpirun that it has started, while that runs
    inner_result: tuple[int, str] = 0, ""  # the status and last lines of the latest
    uses_should_stop: bool = False  # It has called should_stop.
    unhandled_signals: set[int] = field(
        default_factory=set
    )  # signals that no handler but that one saw
    propagating: RankError | None = None  # the latest that was seen in flight
    failed: RankError | None = None  # the one that ended its script
    inner_stderr: str = ""  # the file to which it printed them
    aborted: RankError | None = None  # with the whole report as its text
    is_cleaning_up: bool = False  # after a call that failed, or in a save that cannot wait
    script_has_ended: bool = False  # Its script has ended, and no thread holds it back.
    is_exiting: bool = False  # The script's exit handlers have run too.
    unsaved: dict[str, str] = field(default_factory=dict)  # by path: why not
    fork_calls: Counter[str] = field(default_factory=Counter)  # its calls, by site
    log: Path | None = None  # if it has chosen one itself

    @property
    def is_busy(self) -> bool:
        """With something that the end of the job must wait for."""
        return self.is_cleaning_up or _SAVE_IN_PROGRESS in self.unsaved.values()

    @property
    def is_about_to_exit(self) -> bool:
        return bool(self.failed or self.propagating or self.script_has_ended)


class EventLog:
    def __init__(self, folder: Path):
        self.states: defaultdict[int, RankState] = defaultdict(RankState)
        self.leaving: list[int] = []  # ranks that seem to be on their way out, in order
        self._path, self._offset = folder / EVENT_LOG_FILE, 0

    def read(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(whole) + len(newline)
            for line in whole.splitlines():
                with contextlib.suppress(ValueError):  # cut short by a full disk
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
            case "joining":  # After shutdown() and init() it is no longer on its way out.
                self.leaving = [other for other in self.leaving if other != rank]
                state.propagating, state.is_cleaning_up = None, False
        if event in _EXIT_EVENTS and rank not in self.leaving:
            self.leaving.append(rank)
