"""Lets a rank talk to omnidist's supervisor, if it has one, through files in the job's folder."""

import json
import traceback
from pathlib import Path

from omnidist.control.exception_chain import exit_status_of, first_failure, is_secondary_error
from omnidist.errors import PeerLostError

EVENT_LOG_FILE = "events"
STOP_FILE = "stop"  # holds the number of the signal that asked the job to stop


def signal_log(folder: Path, rank: int) -> Path:
    """Return the file in which a rank logs the signals that it handles."""
    return folder / f"signals-{rank}"


def sockets_folder(folder: Path) -> Path:
    """Return the folder for multiprocessing's sockets, which is removed with the job's folder.

    A killed rank would leave multiprocessing's default folder behind. The name is kept as short as
    the default one, since the path of a socket is limited in length.
    """
    return folder.with_name(f"pymp-{folder.name[-8:]}")


def summarise_error(error: BaseException) -> tuple[int, str, bool]:
    """Return the first failure's exit status and traceback, and whether a peer may be to blame."""
    first = first_failure(error)
    text = "" if type(first) is SystemExit else "".join(traceback.format_exception(first))
    return exit_status_of(first), text, is_secondary_error(first)


class SupervisorLink:
    """Reports this rank's events to the supervisor, which reads them in launcher/event_log.py.

    Without a `folder` there is no supervisor, and nothing is reported.
    """

    def __init__(self, folder: Path | None = None, rank: int = 0):
        self.folder, self._rank = folder, rank

    def report(self, event: str, *details: object) -> bool:
        """Append an event to the event log, and return whether that worked."""
        if not self.folder:
            return False
        line = (json.dumps([self._rank, event, *details]) + "\n").encode()
        try:
            with open(self.folder / EVENT_LOG_FILE, "ab", buffering=0) as file:
                return file.write(line) == len(line)
        except OSError:
            return False

    def report_exception(self, error: BaseException | None) -> None:
        """Report a propagating exception. The script may yet catch it, or never print it."""
        if self.folder and error and exit_status_of(error):
            self.report("propagating", *summarise_error(error))

    def report_failed_call(self, error: BaseException) -> None:
        """Report a failed call at once, so the supervisor knows that this rank is cleaning up."""
        if is_secondary_error(error) and (
            isinstance(error, PeerLostError) or first_failure(error) is not error
        ):
            self.report_exception(error)
            self.report("cleaning up")

    def stop_signal(self) -> int:
        """Return the signal that has asked the supervisor to stop the job, or 0."""
        try:
            return int((self.folder / STOP_FILE).read_text()) if self.folder else 0
        except (OSError, ValueError):
            return 0
