"""What a queue and published parameters share: one rank at the hub, a tray, and closing."""

from typing import NoReturn, TypeVar

from omnidist.calls.call import Call
from omnidist.control.exception_chain import status_of
from omnidist.runtime.group import get_group
from omnidist.runtime.p2p_context import mail_of
from omnidist.runtime.process import process
from omnidist.transport.p2p.mailbox import Tray, box_number

Self = TypeVar("Self", bound="Outlet")

CLOSED = -1  # a note from the hub to all, or from another rank to the hub


class Outlet:
    """All ranks here are the job's."""

    def _open(self, call: Call, hub: int) -> None:
        """Before the call's last exchange, after which the others may write."""
        group = call.group
        self._kept = get_group()  # so that the group does not count as dropped
        self._mail = mail_of(group)
        self._hub, self._is_hub = group.ranks[hub], hub == group.rank
        self._tray = self._mail.post.open(Tray(box_number(group.id, group.exchanges)))
        self._is_closed, self._last_words = False, b""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._last_words = b"raised" if error and status_of(error) else b""
        self.close()

    def __reduce__(self) -> NoReturn:
        name = type(self).__name__
        raise TypeError(f"a {name} cannot be pickled or copied: every rank makes its own.")

    def _send_note(self, rank: int, tag: int, text: bytes) -> None:
        self._mail.post.routes[rank].send(rank, self._tray.number, tag, False, text, [])

    def _closers(self) -> set[int]:
        return {rank for rank, tag in list(self._tray.notes) if tag == CLOSED}

    def _raisers(self) -> set[int]:
        """Those of them that an exception took out of their `with` block."""
        return {
            rank
            for (rank, tag), note in list(self._tray.notes.items())
            if tag == CLOSED and note[4][0]
        }

    def _close(self) -> None:
        mail = self._mail
        if self._is_closed or mail.local is not process.local:  # A forked child is not the rank.
            return
        if not mail.group.failure:  # If it has, the others know.
            for rank in mail.group.others if self._is_hub else [self._hub]:
                self._send_note(rank, CLOSED, self._last_words)
        self._is_closed = True
        mail.post.close_box(self._tray)
