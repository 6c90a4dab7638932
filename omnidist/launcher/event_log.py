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

from omnidist.control.supervisor_link import JOURNAL_FILE

_UNDER_WAY = "it was cut short"  # if the rank says no more of that save
_LAST_WORDS = "leaving", "failed", "aborted", "ended", "exiting"


class Raised(NamedTuple):
    """A rank's first failure."""

    status: int
    text: str
    is_knock_on: bool
    sequel: str = ""  # the error that its clean-up then raised


@dataclass
class Record:
    """What one rank has said."""

    is_ready: bool = False  # It has imported omnidist, so that its exceptions come here.
    pid: int = 0  # of the process that speaks for it, which a shell script may have started
    inner_launcher: int = 0  # the pid of the mpirun that it has started, while that runs
    inner_verdict: tuple[int, str] = 0, ""  # the status and last lines of the latest
    defers: bool = False  # It has called should_stop.
    only_noted: set[int] = field(default_factory=set)  # signals that no handler but that one saw
    unwinding: Raised | None = None  # the latest that was seen in flight
    failed: Raised | None = None  # the one that ended its script
    inner_stderr: str = ""  # the file to which it printed them
    aborted: Raised | None = None  # with the whole report as its text
    is_cleaning_up: bool = False  # after a call that failed, or in a save that cannot wait
    is_winding_down: bool = False  # Its script has ended, and no thread holds it back.
    is_exiting: bool = False  # The script's exit handlers have run too.
    unsaved: dict[str, str] = field(default_factory=dict)  # by path: why not
    forks: Counter[str] = field(default_factory=Counter)  # its calls, by site
    log: Path | None = None  # if it has chosen one itself

    @property
    def is_busy(self) -> bool:
        """With something that the end of the job must wait for."""
        return self.is_cleaning_up or _UNDER_WAY in self.unsaved.values()

    @property
    def is_on_its_way(self) -> bool:
        return bool(self.failed or self.unwinding or self.is_winding_down)


class Journal:
    def __init__(self, folder: Path):
        self.records: defaultdict[int, Record] = defaultdict(Record)
        self.leaving: list[int] = []  # ranks that seem to be on their way out, in order
        self._path, self._offset = folder / JOURNAL_FILE, 0

    def read(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(whole) + len(newline)
            for line in whole.splitlines():
                with contextlib.suppress(ValueError):  # cut short by a full disk
                    self._note(*json.loads(line))

    def _note(self, rank: int, event: str, *details: Any) -> None:
        record = self.records[rank]
        match event:
            case "ready":
                record.is_ready = True
            case "pid":
                record.pid = details[0]
            case "relaunching":
                record.is_ready, record.inner_launcher = True, details[0]
            case "relaunched":
                record.inner_launcher, record.inner_verdict = 0, (details[0], details[1])
                record.inner_stderr = details[2]
            case "forks":
                record.forks[details[0]] += 1
            case "log":
                record.log = Path(details[0])
            case "defers":
                record.defers = True
            case "only notes":
                record.only_noted.add(details[0])
            case "saving":
                record.unsaved[details[0]] = _UNDER_WAY
            case "unsaved":
                record.unsaved[details[0]] = details[1]
            case "saved":
                record.unsaved.pop(details[0], None)
            case "unwinding":
                record.unwinding = Raised(*details)
            case "cleaning up":
                record.is_cleaning_up = True
            case "failed":
                record.failed = record.failed or Raised(*details)
            case "aborted":
                record.aborted = record.aborted or Raised(*details)
            case "ended":
                record.is_winding_down = details[0]
            case "exiting":
                record.is_winding_down = record.is_exiting = True
            case "joining":  # After shutdown() and init() it is no longer on its way out.
                self.leaving = [other for other in self.leaving if other != rank]
                record.unwinding, record.is_cleaning_up = None, False
        if event in _LAST_WORDS and rank not in self.leaving:
            self.leaving.append(rank)
