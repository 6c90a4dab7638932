"""Sends each envelope by the right link, and keeps the mailboxes in which envelopes arrive."""

import weakref
from typing import TYPE_CHECKING, Any

from omnidist.system.shared_files import SharedFile
from omnidist.transport.hashing import stable_hash
from omnidist.transport.p2p.matcher import Matcher
from omnidist.transport.payload import Payload, copy_payload

if TYPE_CHECKING:  # Most jobs never need ZeroMQ, whose import takes a while.
    from omnidist.transport.p2p.zmq import ZmqLink


class Mailbox:
    """Keeps the envelopes for its id, until they are taken, or it is closed or garbage-collected.

    Open it before any rank sends to it, or the envelope is dropped.
    """

    def __init__(self, router: "Router", *names: object):
        """Open the mailbox that has these names, on every rank."""
        self.id, self._router = stable_hash(*names), weakref.ref(router)
        self.latest: Any = None  # the newest version that `ZmqLink.send_latest` has brought
        if earlier := router.mailboxes.get(self.id):
            earlier.close()
        router.mailboxes[self.id] = self
        router.open_ids.add(self.id)

    def close(self) -> None:
        """Drop what is unread, now and in future. Receives that are posted can still complete."""
        router, self._router, self.latest = self._router(), lambda: None, None  # type: ignore[assignment]
        if router:
            router.open_ids.discard(self.id)
            router.drop_unread(self.id)

    __del__ = close


class Router(Matcher):
    """A `Matcher` that reaches every rank: by shared memory, by ZeroMQ, or by copying to itself."""

    def __init__(self, rank: int):
        super().__init__(rank)
        self.rank = rank
        self.local_ranks: tuple[int, ...] = (rank,)  # those that need no ZeroMQ
        self.zmq_link: ZmqLink | None = None
        self.mailboxes: weakref.WeakValueDictionary[int, Mailbox] = weakref.WeakValueDictionary()
        # Open from the start, as MPI messages may arrive before this rank imports the mpi4py shim.
        self.mpi_world_mailbox = Mailbox(self, "MPI")

    def map_rings(self, file: SharedFile, ranks: tuple[int, ...], spin: bool) -> "Router":
        """Reach these ranks by the file's rings. `spin` says that each has a core to spin on."""
        self.use_rings(file, file.fd, ranks, spin)  # type: ignore[attr-defined]
        self.local_ranks = ranks
        return self

    def use_zmq_link(self, zmq_link: "ZmqLink", addresses: list[str]) -> None:
        self.zmq_link = zmq_link
        zmq_link.start(addresses, self.deliver, self._deliver_latest, super().announce_change)

    def is_reentered(self) -> bool:
        """Return whether a signal handler has interrupted a call that holds up arrivals."""
        # The C matcher has no lock, since no handler runs inside its methods.
        holders = filter(None, [self, self.zmq_link])
        return any(hasattr(each, "_lock") and each._lock._is_owned() for each in holders)  # type: ignore[attr-defined]

    def close_mailbox(self, mailbox: Mailbox) -> None:
        """Close the mailbox, and wake the threads that wait on it."""
        mailbox.close()
        self.make_progress()  # This also tells the senders of the room that they have gained.
        self.ring_doorbell(self.rank)

    def announce_change(self) -> None:
        """Wake the ranks that may wait for this one, and make them read the store."""
        super().announce_change()
        if self.zmq_link:
            self.zmq_link.announce_change()

    def close(self) -> None:
        """Close all links. Afterwards `dropped` is final."""
        if self.zmq_link:
            self.zmq_link.close()
        self.zmq_link, self.local_ranks = None, (self.rank,)
        self.make_progress()
        self.ring_doorbell(self.rank)
        super().close()

    def _send_elsewhere(
        self, dst: int, mailbox_id: int, tag: int, ack_tag: int, credit: int, payload: Payload
    ) -> None:
        if dst == self.rank:
            self.deliver(dst, mailbox_id, tag, ack_tag, credit, copy_payload(payload, None))
        elif link := self.zmq_link:
            link.send(dst, mailbox_id, tag, ack_tag, credit, payload)

    def _deliver_latest(self, mailbox_id: int, version: object) -> None:
        if mailbox_id in self.open_ids and (mailbox := self.mailboxes.get(mailbox_id)):
            mailbox.latest = version
            self.ring_doorbell(self.rank)
