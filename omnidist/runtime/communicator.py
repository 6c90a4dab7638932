"""Defines `Communicator`, the internal side of a group: its transport, mailbox and buffers."""

import signal
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NoReturn

from omnidist.control.exception_chain import hide_internal_context
from omnidist.control.failure_detector import FailureDetector
from omnidist.control.group_state import GroupState
from omnidist.control.group_waiters import CollectiveWaiter
from omnidist.control.status import SEE_ITS_ERROR_ADVICE, Cause
from omnidist.errors import OmnidistError, call_site, short_path
from omnidist.system.settings import Settings
from omnidist.transport.collective.base import POLL_SECONDS, LoneTransport, Transport
from omnidist.transport.p2p.router import Mailbox

if TYPE_CHECKING:
    from omnidist.transport.collective.nccl import Nccl


class Communicator(GroupState):
    """Everything that a call needs from a group. It is also its transport's `WaitHandler`."""

    def __init__(
        self,
        id: str,
        label: str,
        ranks: tuple[int, ...],
        world_rank: int,
        settings: Settings,
        detector: FailureDetector | None = None,
    ):
        """For several ranks, the caller must pass a `detector`, and then set `transport`."""
        super().__init__(id, label, ranks, world_rank, settings)
        self.transport: Transport = LoneTransport()
        self.nccl: Nccl | None = None
        self.staging_buffers: dict[Hashable, Any] = {}  # allocated on first use
        self.detector = detector if self.size > 1 else None
        self._waiter: CollectiveWaiter | None = None
        self.mailbox: Mailbox | None = None  # for the group's messages
        self.p2p: Any = None  # the group's `P2PContext`, created on first use
        if self.detector:
            self.mailbox = Mailbox(self.detector.router, id)
            self.detector.add_group(self)

    def poll(self) -> None:
        """Raise if the exchange in progress must stop waiting. The transport calls this."""
        # With posted receives the transport polls early, so that they make progress.
        is_early = self.detector and self.detector.router.has_posted_receives
        self.waiter(0 if is_early else POLL_SECONDS).poll()

    def raise_connection_lost(self, detail: str) -> NoReturn:
        self.waiter(0).raise_connection_lost(detail)

    def waiter(self, waited: float) -> CollectiveWaiter:
        """Return the waiter for the exchange in progress. A new one counts from `waited`."""
        assert self.detector
        if not self._waiter or self._waiter.exchange != self.exchanges:
            self._waiter = CollectiveWaiter(self, self.detector, waited)
        return self._waiter

    def fail(self, kind: type[OmnidistError], cause: str) -> None:
        super().fail(kind, cause)
        self.free_resources()

    def abandon_exchange(self, error: BaseException) -> None:
        """Fail and leave the group: after `error` interrupted an exchange, no other can follow."""
        hide_internal_context(error)
        if self.detector:
            kind = type(error).__name__
            reason = f"rank {self.world_rank} was interrupted by {kind} in {self.call}"
            self.fail(OmnidistError, f"{reason} at {short_path(call_site())}")
            number = int(signal.SIGINT) if isinstance(error, KeyboardInterrupt) else 0
            self.detector.leave([self], Cause(reason, SEE_ITS_ERROR_ADVICE, signal=number))
            self.detector.on_failure(error)

    def close(self, cause: Cause, how: str, clean: bool = True) -> None:
        """Leave the group, and tell its members the `cause`.

        `how` is a phrase such as "was closed at exit", for the error that later calls raise.
        """
        self.is_broken |= not clean
        self.failure = self.failure or (OmnidistError, f"{self.label or 'the group'} {how}")
        if self.detector:
            self.detector.leave([self], cause)
        self.free_resources()

    def free_resources(self) -> None:
        """Free a failed or closed group. A running call keeps the transport until it ends."""
        mailbox, self.mailbox, self.p2p = self.mailbox, None, None
        if mailbox and self.detector:
            self.detector.router.close_mailbox(mailbox)
        if self.is_busy:
            return
        try:
            self.is_busy = True
            transport, self.transport = self.transport, LoneTransport()
            self.staging_buffers, self._waiter = {}, None
            transport.close()
            if self.nccl:
                self.nccl.close(clean=not self.is_broken)
        finally:
            self.is_busy = False

    def is_freed(self) -> bool:
        return isinstance(self.transport, LoneTransport) and not self.is_busy
