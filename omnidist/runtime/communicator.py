"""What a group needs for its calls: its own transport, lock and buffers."""

import signal
from collections.abc import Hashable
from time import monotonic
from typing import Any, NoReturn

from omnidist.control.exception_chain import hide_our_context
from omnidist.control.failure_detector import Watch
from omnidist.control.membership import Membership
from omnidist.control.status import SEE_ITS_ERROR, Cause
from omnidist.control.waiter import Wait
from omnidist.errors import OmnidistError, call_site, short_path
from omnidist.system.settings import Settings
from omnidist.transport.collective.base import Lone, Transport
from omnidist.transport.collective.gloo import POLL
from omnidist.transport.collective.nccl import Nccl
from omnidist.transport.p2p.mailbox import Index, box_number


class Communicator(Membership):
    """It is also its transport's `Waiter`."""

    def __init__(
        self,
        id: str,
        label: str,
        ranks: tuple[int, ...],
        job_rank: int,
        settings: Settings,
        watch: Watch | None = None,
    ):
        """With several ranks, whoever makes it must give the watch, and connect a transport."""
        super().__init__(id, label, ranks, job_rank, settings)
        self.transport: Transport = Lone()
        self.nccl: Nccl | None = None
        # A call takes this, and puts it back: a lock that never waits, at a third of the cost.
        self.baton = [True]
        self.staging: dict[Hashable, Any] = {}  # its buffers, once they have been needed
        self.rejected_calls = 0  # since the last mismatch
        self.watch = watch if self.size > 1 else None
        self._wait: Wait | None = None
        self._first_poll = -1, 0.0  # in which exchange, and when
        self.box: Index | None = None  # for its messages
        self.mail: Any = None  # its `Mail`, once that has been needed
        if self.watch:
            self.box = self.watch.post.open(Index(box_number(id), self.watch.post.unread))
            self.watch.open(self)

    def raise_if_unusable(self) -> None:
        self.raise_if_exiting()
        self.raise_if_failed()  # Another thread may have closed the group.

    def poll(self) -> None:
        self.raise_if_unusable()
        if self.watch and self.watch.post.has_posted:
            self.watch.post.sort()  # The rank that we wait for may first need its receipt.
            # For that we are called early, but the rest can wait as long as it otherwise does.
            if self._first_poll[0] != self.exchanges:
                self._first_poll = self.exchanges, monotonic()
            if monotonic() - self._first_poll[1] < POLL.total_seconds():
                return
        self.wait().poll()

    def lose_connection(self, detail: str) -> NoReturn:
        self.wait().explain_lost_connection(detail)

    def wait(self) -> Wait:
        """That of the present exchange."""
        assert self.watch
        if not self._wait or self._wait.exchange != self.exchanges:
            self._wait = Wait(self, self.watch)
        return self._wait

    def fail(self, kind: type[OmnidistError], cause: str) -> None:
        super().fail(kind, cause)
        self.free()

    def abandon(self, error: BaseException) -> None:
        """An exchange was left halfway, so this rank can take part in no other."""
        hide_our_context(error)
        if self.watch:
            reason = (
                f"rank {self.job_rank} was interrupted by {type(error).__name__} in {self.call}"
            )
            self.fail(OmnidistError, f"{reason} at {short_path(call_site())}")
            number = int(signal.SIGINT) if isinstance(error, KeyboardInterrupt) else 0
            self.watch.leave([self], Cause(reason, SEE_ITS_ERROR, signal=number))
            self.watch.on_failure(error)

    def close(self, cause: Cause, how: str, clean: bool = True) -> None:
        """Leave the group. The members hear the `cause`, and later calls here say `how`."""
        self.is_broken |= not clean
        self.failure = self.failure or (OmnidistError, f"{self.label or 'the group'} {how}")
        if self.watch:
            self.watch.leave([self], cause)
        self.free()

    def free(self) -> None:
        """Once it has failed or is closed. If a call is running, that does it as it ends."""
        box, self.box, self.mail = self.box, None, None
        if box and self.watch:
            self.watch.post.close_box(box)
        try:
            self.baton.pop()
        except IndexError:
            return
        try:
            transport, self.transport = self.transport, Lone()
            self.staging, self._wait = {}, None
            transport.close()
            if self.nccl:
                self.nccl.close(clean=not self.is_broken)
        finally:
            self.baton.append(True)

    def is_free(self) -> bool:
        return isinstance(self.transport, Lone) and bool(self.baton)
