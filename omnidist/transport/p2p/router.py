"""Holds this process's link to each rank, and puts the envelopes that arrive in their mailboxes."""

import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeVar

from omnidist.transport.p2p.envelope import Envelope, flatten, unflatten
from omnidist.transport.p2p.mailbox import (
    Mailbox,
    MatchingMailbox,
    RoundRobinMailbox,
    TagMailbox,
    make_mailbox_id,
)
from omnidist.transport.p2p.shm import Rings
from omnidist.transport.spans import Spans

if TYPE_CHECKING:  # Most jobs never need ZeroMQ, whose import takes a while.
    from omnidist.transport.p2p.zmq import ZmqLink

B = TypeVar("B", bound=Mailbox)


class Link(Protocol):
    """Carries envelopes to some ranks: `Rings`, `ZmqLink`, or the `Router` for this rank itself."""

    @property
    def send(self) -> Callable[[int, int, int, bool, bytes, Spans], bool]:
        """`send(dst, mailbox_id, tag, is_counted, pickle_header, spans)` sends a copy of the data.

        It never waits for a receive. With `is_counted` the envelope counts towards `BACKLOG_BYTES`,
        and if that limit has been reached, `send` sends nothing and returns False.
        """

    @property
    def add_credit(self) -> Callable[[int, int], None]:
        """`add_credit(src, cost)` lets a sender know that an envelope of that cost was read."""


class _LocalDoorbell:
    """Wakes this process's waiting threads. Used only without `Rings`, which can do the same."""

    def __init__(self) -> None:
        self._sequence = self._changes = 0
        self._sleepers: list[threading.Lock] = []  # not a `Condition`, which Ctrl-C could corrupt

    def doorbell_sequence(self) -> int:
        return self._sequence

    def ring_doorbell(self, rank: int) -> None:
        self._sequence += 1
        for sleeper in self._sleepers[:]:
            try:  # noqa: SIM105 (quicker)
                sleeper.release()
            except RuntimeError:
                pass

    def wait_for_doorbell(self, sequence: int, seconds: float, spin_first: bool) -> None:
        sleeper = threading.Lock()
        sleeper.acquire()
        try:
            self._sleepers.append(sleeper)
            if self._sequence == sequence:
                sleeper.acquire(timeout=seconds)
        finally:
            self._sleepers.remove(sleeper)

    def announce_change(self) -> None:
        self._changes += 1
        self.ring_doorbell(0)

    def change_count(self) -> int:
        return self._changes


class Router:
    """Sorts arriving envelopes into mailboxes, and is also the `Link` from this rank to itself."""

    def __init__(self, rank: int):
        self.rank = rank
        self.links: dict[int, Link] = {rank: self}
        self.rings: Rings | None = None
        self.zmq_link: ZmqLink | None = None
        self.doorbell: Rings | _LocalDoorbell = _LocalDoorbell()
        self.lock = threading.RLock()  # guards the mailboxes and `arrivals`
        # True in a signal handler that interrupted the lock's holder. It must not touch mailboxes.
        self.is_reentered: Callable[[], bool] = self.lock._is_owned  # type: ignore[attr-defined]
        self.arrivals: deque[Envelope] = deque()  # received, but not yet in their mailboxes
        self.deliver_next: Callable[[], bool] = bool  # moves an envelope from rings to `arrivals`
        self.unread: Counter[int] = Counter()  # by sender; includes those of closed mailboxes
        self._mailboxes: weakref.WeakValueDictionary[int, Mailbox] = weakref.WeakValueDictionary()
        # Open from the start, as MPI messages may arrive before this rank imports the mpi4py shim.
        self.world_matching_mailbox = self.open_mailbox(MatchingMailbox(make_mailbox_id("match")))
        self.has_posted_receives = False  # If so, waits in collectives call `make_progress` too.

    def use_rings(self, rings: Rings) -> None:
        self.rings = self.doorbell = rings
        self.deliver_next = rings.deliver_next
        self.links |= {rank: rings for rank in rings.ranks if rank != self.rank}

    def use_zmq_link(self, zmq_link: "ZmqLink", addresses: list[str]) -> None:
        """Start the ZeroMQ link, and use it for all ranks that have no link yet."""
        self.zmq_link = zmq_link
        self.links = dict.fromkeys(range(len(addresses)), zmq_link) | self.links
        zmq_link.start(
            addresses, self.deliver, self.ring_own_doorbell, self.doorbell.announce_change
        )

    def open_mailbox(self, mailbox: B) -> B:
        """Register a mailbox. Do so before any rank sends to it, or the envelope is dropped."""
        self._mailboxes[mailbox.id] = mailbox
        return mailbox

    def close_mailbox(self, mailbox: Mailbox) -> None:
        is_reentered = self.is_reentered()
        self.make_progress()
        with self.lock:
            if self._mailboxes.get(mailbox.id) is mailbox:
                del self._mailboxes[mailbox.id]
            for envelope in [] if is_reentered else mailbox.drain():
                self._drop(envelope)
        self.ring_own_doorbell()

    def send(
        self,
        dst: int,
        mailbox_id: int,
        tag: int,
        is_counted: bool,
        pickle_header: bytes,
        spans: Spans,
    ) -> bool:
        flat = flatten(pickle_header, spans)
        self.deliver((mailbox_id, dst, tag, int(is_counted), unflatten(flat)))
        self.ring_own_doorbell()
        return True

    def add_credit(self, src: int, cost: int) -> None:
        """Do nothing: a rank's sends to itself are never held back."""

    def ring_own_doorbell(self) -> None:
        self.doorbell.ring_doorbell(self.rank)

    def announce_change(self) -> None:
        """Wake the ranks that may wait for this one, and make them read the store."""
        self.doorbell.announce_change()
        if self.zmq_link:
            self.zmq_link.announce_change()

    def deliver(self, envelope: Envelope) -> None:
        """Enqueue an envelope from another link, after those in the rings, which came earlier."""
        if self.rings:
            self.make_progress()
        self.arrivals.append(envelope)
        self.make_progress()

    def make_progress(self) -> None:
        """Put every envelope that has arrived into its mailbox."""
        if not self.is_reentered():
            with self.lock:
                while self.arrivals or self.deliver_next():
                    self._enqueue_arrivals()

    def take(
        self, mailbox: TagMailbox, src: int | None, tag: int | None, in_flight: list[Envelope]
    ) -> bool | None:
        """Move the oldest matching envelope to `in_flight`. Return True, or None if none matches.

        If the caller is interrupted, it finds the envelope in `in_flight` and can call `put_back`.
        """
        arrivals = self.arrivals
        if self.is_reentered():
            return None
        with self.lock:
            while True:
                if arrivals:
                    mailbox_id, sender, its_tag, cost, _ = envelope = arrivals[0]
                    # Usually the first arrival is the wanted one, and can bypass the mailbox.
                    is_wanted = src in (sender, None) and tag in (its_tag, None)
                    if (
                        is_wanted
                        and mailbox_id == mailbox.id
                        and not (mailbox.envelopes or mailbox.posted_receives)
                    ):
                        in_flight += (envelope,)
                        del arrivals[0]
                        break
                    self._enqueue_arrivals()
                if mailbox.envelopes and (found := mailbox.find(src, tag)):
                    _, sender, _, cost, _ = found
                    in_flight += (found,)
                    mailbox.remove(found)
                    break
                if not self.deliver_next():
                    return None
            self.links[sender].add_credit(sender, cost)
        return True

    def take_round_robin(
        self, mailbox: RoundRobinMailbox, other_senders: int, in_flight: list[Envelope]
    ) -> bool | None:
        """Like `take`, but take an item from the sender whose turn it is."""
        if self.is_reentered():
            return None
        queues = mailbox.queues
        with self.lock:
            # Read the rings only until each of the `other_senders` has an item here, which settles
            # whose turn it is. Reading more would delay the acknowledgement that a sender awaits.
            while self.arrivals or (
                len(queues) - (self.rank in queues) < other_senders and self.deliver_next()
            ):
                self._enqueue_arrivals()
            while queues:
                sender, queue = next(iter(queues.items()))
                if queue:
                    in_flight += (queue[0],)
                    del queue[0]
                    if queue:
                        queues.move_to_end(sender)
                    else:
                        del queues[sender]
                    return True
                del queues[sender]
        return None

    def put_back(self, mailbox: Mailbox, envelope: Envelope) -> None:
        """Undo a `take`. The sender may be credited twice, which only lets it send a bit more."""
        with self.lock:
            mailbox.put_back(envelope)

    def close(self) -> None:
        """Close all links. Afterwards `unread` is final."""
        if self.zmq_link:
            self.zmq_link.close()
        self.make_progress()
        self.ring_own_doorbell()
        with self.lock:
            if self.rings:
                self.rings.close()
            self.links, self.rings, self.zmq_link = {}, None, None
            self.deliver_next, self.doorbell = bool, _LocalDoorbell()

    def _enqueue_arrivals(self) -> None:
        while self.arrivals:
            envelope = self.arrivals[0]
            if mailbox := self._mailboxes.get(envelope[0]):
                mailbox.enqueue(envelope)
            else:
                self._drop(envelope)
            del self.arrivals[0]

    def _drop(self, envelope: Envelope) -> None:
        _, src, _, cost, _ = envelope
        if cost:
            self.unread[src] += 1
            if link := self.links.get(src):
                link.add_credit(src, cost)
