"""Lets a rank talk to omnidist's supervisor, if it has one. The other end is `launcher/channel.py`.

Each message takes a connection of its own. So messages are atomic and ordered, even when they come
from threads, signal handlers or several ranks, and a rank's children inherit no descriptor.
"""

import contextlib
import pickle
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omnidist.control.exception_chain import exit_status_of, first_failure, is_secondary_error
from omnidist.errors import PeerLostError, format_traceback
from omnidist.system.processes import LOOPBACK
from omnidist.system.threads import repeat_in_background

# In the job's private folder: the secret that opens each message, and the supervisor's address.
CHANNEL_FILE = "channel"
SAVE_IN_PROGRESS = "it was cut short"  # why a checkpoint is not saved, if its save never ends
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # The script may have restored that signal.


class RankError(NamedTuple):
    """Describes an exception or an abort that a rank has reported."""

    status: int
    text: str
    is_secondary: bool  # Another rank may be to blame, as for a PeerLostError.
    cleanup_error: str = ""  # the traceback of an error that the rank's clean-up then raised


def signal_log(folder: Path, rank: int) -> Path:
    """Return the file in which a rank logs the signals that it handles."""
    return folder / f"signals-{rank}"


def sockets_folder(folder: Path) -> Path:
    """Return the folder for multiprocessing's sockets, which is removed with the job's folder.

    A killed rank would leave multiprocessing's default folder behind. The name is kept as short as
    the default one, since the path of a socket is limited in length.
    """
    return folder.with_name(f"pymp-{folder.name[-8:]}")


def summarise_error(
    error: BaseException, to_text: Callable[[BaseException], str] = format_traceback
) -> RankError:
    """Describe the first failure in the error's chain. `to_text` formats its traceback."""
    first = first_failure(error)
    text = "" if type(first) is SystemExit else to_text(first)
    return RankError(exit_status_of(first), text, is_secondary_error(first))


class SupervisorLink:
    """Updates this rank's `RankState` in the supervisor, and asks the supervisor questions."""

    def __init__(self, folder: str | Path | None = None, rank: int = 0):
        """Find the supervisor in the job's `folder`. Without one, the link sends nothing."""
        channel = ""
        with contextlib.suppress(OSError):  # The variable that named the folder may be left over.
            channel = Path(folder, CHANNEL_FILE).read_text() if folder else ""
        self.is_connected, self._rank = bool(channel), rank
        self._secret, _, self._address = channel.partition(" ")
        self._is_reporting_calls = False

    def report(self, **changes: object) -> bool:
        """Change these fields of the rank's state, and return whether the supervisor got that."""
        with contextlib.suppress(OSError), self._send(None, changes):
            return True
        return False

    def keep_reporting_calls(self, count: Callable[[], int], seconds: float) -> None:
        """Report the rank's number of calls at this interval, unless that is already being done."""
        if not self._is_reporting_calls:
            self._is_reporting_calls = True
            repeat_in_background(lambda: self.report(calls=count()) or True, seconds)

    def ask(self, question: object, seconds: float | None = None, **changes: object) -> Any:
        """Report the `changes`, and wait for the answer. Return None if none comes in time."""
        with contextlib.suppress(OSError, EOFError), self._send(question, changes) as connection:
            connection.settimeout(seconds)
            with connection.makefile("rb") as answer:
                return pickle.load(answer)
        return None

    def exited_ranks(self, ranks: Sequence[int]) -> set[int]:
        return set(ranks).intersection(self.ask("statuses", 1) or ())

    def report_exception(self, error: BaseException | None) -> None:
        """Report a propagating exception. The script may yet catch it, or never print it."""
        if self.is_connected and error and exit_status_of(error):
            self.report(propagating=summarise_error(error))

    def report_failed_call(self, error: BaseException) -> None:
        """Report a failed call at once, so the supervisor knows that this rank is cleaning up."""
        if is_secondary_error(error) and (
            isinstance(error, PeerLostError) or first_failure(error) is not error
        ):
            self.report_exception(error)
            self.report(is_cleaning_up=True)

    def connect(self) -> socket.socket:
        """Return a new connection to the supervisor, or raise OSError."""
        if not self.is_connected:
            raise OSError("this process has no supervisor")
        is_port = self._address.isdecimal()
        with contextlib.ExitStack() as stack:
            family = socket.AF_INET if is_port else socket.AF_UNIX
            connection = stack.enter_context(socket.socket(family))
            connection.settimeout(None)  # The script may have set a default.
            connection.connect((LOOPBACK, int(self._address)) if is_port else f"\0{self._address}")
            connection.sendall(self._secret.encode(), NO_SIGPIPE)
            stack.pop_all()
        return connection

    @contextlib.contextmanager
    def _send(self, question: object, changes: dict[str, object]) -> Iterator[socket.socket]:
        with self.connect() as connection:
            connection.sendall(pickle.dumps((self._rank, question, changes)), NO_SIGPIPE)
            connection.shutdown(socket.SHUT_WR)
            yield connection
