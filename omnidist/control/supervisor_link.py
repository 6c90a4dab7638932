"""A rank's link to the process that started it, if that is omnidist: files in the job's folder."""

import json
import traceback
from pathlib import Path

from omnidist.control.exception_chain import exit_status_of, first_failure, is_secondary_error
from omnidist.errors import PeerLostError

EVENT_LOG_FILE = "journal"
STOP_FILE = "stop"  # holds the number of the signal that asked for that


def signal_log(folder: Path, rank: int) -> Path:
    return folder / f"signals-{rank}"


def sockets_folder(folder: Path) -> Path:
    """For multiprocessing, whose own a killed rank would leave behind. A socket's path has little
    room, so this one is no longer."""
    return folder.with_name(f"pymp-{folder.name[-8:]}")


def summarise_error(error: BaseException) -> tuple[int, str, bool]:
    """The status and the text of its first failure, and whether another rank may be to blame."""
    first = first_failure(error)
    text = "" if type(first) is SystemExit else "".join(traceback.format_exception(first))
    return exit_status_of(first), text, is_secondary_error(first)


class SupervisorLink:
    """Without a folder there is none, and nothing is told. See `launcher/event_log.py`."""

    def __init__(self, folder: Path | None = None, rank: int = 0):
        self.folder, self._rank = folder, rank

    def report(self, event: str, *details: object) -> bool:
        """Return whether that worked."""
        if not self.folder:
            return False
        line = (json.dumps([self._rank, event, *details]) + "\n").encode()
        try:
            with open(self.folder / EVENT_LOG_FILE, "ab", buffering=0) as file:
                return file.write(line) == len(line)
        except OSError:
            return False

    def report_exception(self, error: BaseException | None) -> None:
        """Of an exception in flight. The script may yet catch it, or end without showing it."""
        if self.folder and error and exit_status_of(error):
            self.report("propagating", *summarise_error(error))

    def report_failed_call(self, error: BaseException) -> None:
        """Where that happens, since the parent must know in time that this rank is cleaning up."""
        if is_secondary_error(error) and (
            isinstance(error, PeerLostError) or first_failure(error) is not error
        ):
            self.report_exception(error)
            self.report("cleaning up")

    def stop_signal(self) -> int:
        """The signal by which the parent was asked, or 0."""
        try:
            return int((self.folder / STOP_FILE).read_text()) if self.folder else 0
        except (OSError, ValueError):
            return 0
