"""Runs the waits of a group's point-to-point calls, and notices the peers that are lost."""

import math
import threading
from collections.abc import Callable, Collection
from time import monotonic
from typing import NoReturn, TypeVar

from omnidist.control.failure_detector import FailureDetector
from omnidist.control.group_waiters import MessageWaiter, raise_p2p_peer_lost
from omnidist.control.status import Cause
from omnidist.control.waiter import CHECK_SECONDS
from omnidist.errors import OmnidistError, PeerLostError
from omnidist.runtime.communicator import Communicator
from omnidist.runtime.process import process
from omnidist.transport.collective.base import POLL_SECONDS
from omnidist.transport.p2p.matcher import Request
from omnidist.transport.p2p.router import Mailbox

T = TypeVar("T")
# A peer is lost once it has left or died, and no more of its messages can arrive.
LostPeers = dict[int, Cause]  # by world rank

QUICK_WAIT_SECONDS = 0.001  # in the C extension, before the longer set-up of `P2PContext.wait`
_CREATION_LOCK = threading.RLock()


class P2PContext:
    """What a group needs to send and receive: the router, its mailbox, and its lost peers."""

    def __init__(self, group: Communicator, detector: FailureDetector):
        self.group = group
        self.thread_local = process.thread_local  # to detect use in a child from `os.fork`
        self.group_rank_of = {rank: member for member, rank in enumerate(group.ranks)}
        self.detector, self.router = detector, detector.router
        self.mailbox = group.mailbox or Mailbox(self.router, group.id)
        # Results of `lost_peers`. Each holds until its time is up or a peer announces a change.
        self._lost_cache: dict[int | None, tuple[int, float, LostPeers]] = {}

    def lost_peers(self, world_rank: int | None) -> LostPeers:
        """Return the lost peers, checking only `world_rank`, or every member if that is None."""
        changes, now = self.router.change_count(), monotonic()
        cached = self._lost_cache.get(world_rank)
        if not cached or cached[0] != changes or cached[1] < now:
            found = self.detector.lost_peers(self.group, self._peers(world_rank))
            # Keep the peers found earlier, since the store may stop answering.
            cached = changes, now + CHECK_SECONDS, found | (cached[2] if cached else {})
            self._lost_cache[world_rank] = cached
        return cached[2]

    def wait(
        self,
        call: str,
        try_once: Callable[[], T | None],
        world_rank: int | None,
        on_peer_loss: Callable[[LostPeers], T | None] | None = None,
        timeout: float | None = None,
        not_awaited: Callable[[], Collection[int]] = tuple,
    ) -> T | None:
        """Repeat `try_once` until it returns a result. Return None after `timeout` seconds.

        The wait is for `world_rank`, or, if that is None, for any member not in `not_awaited`.
        After each failed try, `on_peer_loss` gets the lost peers, and may raise or return a result.
        A send passes no `on_peer_loss`: it handles a lost peer itself. A send cannot be
        undone, so it checks for a declared deadlock before each try. A receive checks after each.
        """
        group, router, waiter = self.group, self.router, None
        if router.is_reentered():
            if timeout == 0:
                return None
            raise OmnidistError(
                f"{call} cannot wait in a signal handler that has interrupted another message "
                "call. Have the handler set a flag, and make the call from the script."
            )
        polled = monotonic()
        deadline = math.inf if timeout is None else polled + timeout
        lost: LostPeers = {}
        try:
            while True:
                # `lost` was read before this try, so the try sees all that those peers sent.
                sequence = router.doorbell_sequence()
                if waiter and not on_peer_loss:
                    waiter.raise_if_deadlocked()
                if group.failure or group.is_exiting:
                    group.raise_if_unusable()
                found = try_once()
                if waiter and on_peer_loss:
                    waiter.raise_if_deadlocked()
                if found is None and on_peer_loss:
                    found = on_peer_loss(lost)
                if found is not None:
                    return found
                lost_before, lost = lost, self.lost_peers(world_rank)
                if len(lost) > len(lost_before):
                    continue
                if (now := monotonic()) >= deadline:
                    return None
                if now - polled >= POLL_SECONDS:
                    polled, has_timeout = now, timeout is not None
                    waiter = waiter or MessageWaiter(call, group, self.detector, has_timeout)
                    awaited = set(self._peers(world_rank)).difference(lost, not_awaited())
                    waiter.wait_for = sorted(awaited) or [self.detector.rank]
                    waiter.poll()
                interval = CHECK_SECONDS if waiter else POLL_SECONDS
                router.wait_for_doorbell(sequence, min(interval, deadline - now), not waiter)
                if process.call_observers:
                    process.thread_local.thread.seconds_waited += monotonic() - now
        finally:
            if waiter:
                waiter.end()

    def receive(
        self,
        call: str,
        request: Request,
        on_peer_loss: Callable[[LostPeers], bool | None],
        timeout: float | None,
        not_awaited: Callable[[], Collection[int]] = tuple,
    ) -> bool | None:
        """`wait` until the request is done. If the caller then fails, it must put the request back.

        It is posted only during each try, so it takes nothing from a signal handler's receive.
        """
        router, waits_in_c = self.router, timeout is None and not process.call_observers
        if router.receive(request, QUICK_WAIT_SECONDS if waits_in_c else 0):
            return True
        peer = request.source if request.source >= 0 else None
        try_once = lambda: router.receive(request, 0) or None  # noqa: E731
        return self.wait(call, try_once, peer, on_peer_loss, timeout, not_awaited)

    def raise_peer_lost(self, call: str, cause: Cause) -> NoReturn:
        raise_p2p_peer_lost(cause, call, self.group, self.detector, PeerLostError)

    def raise_for_failures(self, call: str, lost: LostPeers, ignored: Collection[int] = ()) -> None:
        """Raise `PeerLostError` if a lost peer that is not `ignored` did not leave cleanly."""
        for rank, cause in lost.items():
            if not cause.is_clean and rank not in ignored:
                self.raise_peer_lost(call, cause)

    def _peers(self, world_rank: int | None) -> list[int]:
        ranks = self.group.ranks if world_rank is None else [world_rank]
        return [rank for rank in ranks if rank != self.detector.rank]


def p2p_context_of(group: Communicator) -> P2PContext:
    """Return the group's `P2PContext`, creating it when the group first uses messages."""
    group.raise_if_failed()
    rank = group.world_rank  # A group of one rank has a detector of its own, which needs no job.
    if not (detector := group.detector or process.local_detectors.get(rank)):
        detector = FailureDetector(rank, rank + 1, process.count_threads)
        detector = process.local_detectors.setdefault(rank, detector)  # Threads may race.
    detector.announce_p2p_use()
    with _CREATION_LOCK:
        p2p = group.p2p = group.p2p or P2PContext(group, detector)
    return p2p
