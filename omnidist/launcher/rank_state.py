"""Defines `RankState`, which holds what a rank has reported to the supervisor.

Exit statuses do not show who failed first: the rank that raised is often still exiting when the
ranks that it brought down are gone. The order of the ranks' reports shows it, with no clock.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omnidist.control.supervisor_link import SAVE_IN_PROGRESS, RankError


@dataclass
class RankState:
    """Holds what one rank has reported. Each field is a keyword of `SupervisorLink.report`.

    A reported dict is merged into its field: None removes a key, and an empty dict removes all.
    """

    is_ready: bool = False  # It has imported omnidist, so its exceptions will be reported.
    pid: int = 0  # of its Python process, which may be the child of a shell script
    process: tuple[Any, ...] = ()  # from `expose_process`; lets the parent show the rank's stack
    inner_launcher: int = 0  # the pid of an mpirun that the rank has started, while that runs
    inner_result: tuple[int, str] = 0, ""  # the exit status and report of the latest such mpirun
    inner_stderr: str = ""  # identifies the file to which that mpirun printed its report
    uses_should_stop: bool = False
    stopped_by: int = 0  # the signal on which `resumable` has saved, and has raised SystemExit
    unhandled_signals: dict[int, bool] = field(default_factory=dict)  # The script has no handler.
    propagating: RankError | None = None  # the latest exception seen; the script may yet catch it
    failed: RankError | None = None  # the first exception that ended its script, or a thread
    aborted: RankError | None = None  # its call of MPI's Abort, with the whole report as the text
    is_cleaning_up: bool = False  # after a failed call, or while it saves an emergency checkpoint
    is_leaving: bool = False  # It has left the job or ended its script, and has not joined again.
    script_has_ended: bool = False  # Its script is over, and no thread keeps the process alive.
    is_exiting: bool = False  # The script's exit handlers have run too.
    unsaved: dict[str, str] = field(default_factory=dict)  # by checkpoint path: why it is not saved
    fork_calls: dict[str, int] = field(default_factory=dict)  # its `fork` calls, by call site
    feeds: dict[int, int] = field(default_factory=dict)  # the receivers of its puts, by queue id
    calls: int = 0  # changes whenever a rank that feeds a queue has made calls
    log: Path | None = None  # its log file: the parent's choice, unless it has picked another
    result: Any = None  # of its task, in a rank of `launch` or a `RankPool`

    def update(self, changes: dict[str, Any]) -> None:
        for name, value in changes.items():
            old = getattr(self, name)
            if value and isinstance(old, dict):
                value = {key: each for key, each in (old | value).items() if each is not None}
            setattr(self, name, old if old and name in ("failed", "aborted") else value)

    @property
    def is_busy(self) -> bool:
        """Whether the rank is cleaning up or saving, which the teardown must wait for."""
        return self.is_cleaning_up or SAVE_IN_PROGRESS in self.unsaved.values()

    @property
    def is_about_to_exit(self) -> bool:
        return bool(self.failed or self.propagating or self.script_has_ended)
