"""Letters on ZeroMQ, for ranks that share no memory. All ranks here are the job's.

Each letter is one frame, so an interrupt cannot tear it. A thread takes in what comes, so that a
letter reaches this process whatever the script is doing.
"""

import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from omnidist.errors import OmnidistError
from omnidist.transport.letters import BACKLOG_BYTES, Letter, flatten, unflatten
from omnidist.transport.sockets import SharedFrame, Sockets, share
from omnidist.transport.spans import Spans

# The sender; the frame's number on its link; the latest number that has arrived the other way, and
# the costs read there; what it asks for; and the letter's box, tag and cost.
_HEADER = struct.Struct("=qqqqqQqq")
_RECEIPT, _LOOK_AT_THE_BOARD = 1, 2


@dataclass
class _Link:
    """What has passed between this rank and one other. Numbers and costs only ever add up."""

    sent: int = 0  # the number of the latest frame
    last_letter: int = 0  # of the latest that must arrive
    confirmed: int = 0  # of the latest that has
    spent: int = 0  # the costs of the letters sent
    credited: int = 0  # of those known to be read
    # The other way:
    arrived: int = 0
    received: int = 0
    read: int = 0
    told_read: int = 0
    # By box: the number that follows the latest version sent, and the version that waits for it.
    versions: dict[int, tuple[int, SharedFrame | None]] = field(default_factory=dict)


class Courier:
    def __init__(self, rank: int, sockets: Sockets):
        self._rank, self.sockets = rank, sockets
        self._links: dict[int, _Link] = {}
        self._lock = threading.RLock()  # for both. A signal handler may come in between.
        self.is_nested: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]

    def start(
        self,
        addresses: Sequence[str],
        deliver: Callable[[Letter], object],
        ring: Callable[[], object],
        announce: Callable[[], object],
    ) -> None:
        """The thread calls `deliver` with each letter, `announce` if another rank has, and `ring`
        after anything that has come."""
        self._deliver, self._pass_on_news = deliver, announce
        self.sockets.start(addresses, self._take_in, ring)

    def send(
        self, dst: int, box: int, tag: int, is_counted: bool, outline: bytes, spans: Spans
    ) -> bool:
        """False if it must wait, since too much is unread."""
        link = self._link(dst)
        if is_counted and link.spent - link.credited >= BACKLOG_BYTES:
            return False
        flat = flatten(outline, spans, _HEADER.size)
        cost = len(flat) if is_counted else 0
        with self._lock:
            if box in link.versions:  # The note that no more will follow must not overtake one.
                self._send_version(dst, box, at_once=True)
            self._transmit(dst, flat, box, tag, cost)
            link.last_letter = link.sent
            link.spent += cost
        return True

    def offer(self, readers: Sequence[int], box: int, tag: int, spans: Spans, lead: bytes) -> None:
        """A version. While an earlier one is on its way to a reader, only the newest waits.

        It arrives as two views: of the lead, and of all the spans.
        """
        flat = flatten(lead, spans, _HEADER.size)
        # It has no number. In place of a receipt, it says where the lead starts and ends.
        start = _HEADER.size + 8 * (2 + len(spans))
        _HEADER.pack_into(flat, 0, self._rank, 0, start, start + len(lead), 0, box, tag, 0)
        frame = share(flat)
        with self._lock:
            for reader in readers:
                versions = self._link(reader).versions
                versions[box] = versions.get(box, (0, None))[0], frame
                self._send_version(reader, box)

    def credit(self, src: int, cost: int) -> None:
        with self._lock:
            self._link(src).read += cost
            self._tell_of_reading(src)

    def ask_for_receipts(self) -> None:
        """For everything that has been sent or offered."""
        with self._lock:
            for peer, link in list(self._links.items()):
                for box in list(link.versions):
                    self._send_version(peer, box, at_once=True)
                if link.confirmed < link.last_letter:
                    self._transmit(peer, wish=_RECEIPT)

    def announce(self) -> None:
        with self._lock:
            for peer in self.sockets.connected():
                self._transmit(peer, wish=_LOOK_AT_THE_BOARD)

    def unconfirmed(self) -> list[int]:
        """The ranks that a letter may not have reached yet, but still can."""
        links = list(self._links.items())
        return [r for r, link in links if link.confirmed < link.last_letter and not self.is_lost(r)]

    def counts(self) -> dict[int, tuple[int, int]]:
        """For each rank that has had any, the frames that have arrived and been sent."""
        with self._lock:
            return {peer: (link.arrived, link.sent) for peer, link in list(self._links.items())}

    def last_letters(self) -> dict[int, int]:
        """The number that must have arrived at each rank for it to have all letters so far."""
        return {peer: link.last_letter for peer, link in list(self._links.items())}

    def is_lost(self, peer: int) -> bool:
        with self._lock:
            return self.sockets.is_lost(peer)

    def close(self) -> None:
        """Whatever has not been confirmed may be lost."""
        with self._lock:
            self.sockets.disconnect()
            self._links.clear()
        self.sockets.stop()

    def _link(self, peer: int) -> _Link:
        return self._links.get(peer) or self._links.setdefault(peer, _Link())

    def _transmit(
        self,
        peer: int,
        flat: bytearray | None = None,
        box: int = 0,
        tag: int = 0,
        cost: int = 0,
        wish: int = 0,
    ) -> None:
        """Every frame is a receipt too. One without a letter is nothing else."""
        link, flat = self._link(peer), flat or bytearray(_HEADER.size)
        link.sent += 1  # first: a signal handler may send in between
        numbers = link.sent, link.arrived, link.read
        _HEADER.pack_into(flat, 0, self._rank, *numbers, wish, box, tag, cost)
        self.sockets.put(peer, flat)
        link.told_read = numbers[2]

    def _send_version(self, peer: int, box: int, at_once: bool = False) -> None:
        link = self._link(peer)
        awaited, frame = link.versions[box]
        if frame is not None and (at_once or link.confirmed >= awaited):
            self.sockets.put(peer, frame)
            self._transmit(peer, wish=_RECEIPT)
            link.versions[box], link.last_letter = (link.sent, None), link.sent
        elif link.confirmed >= awaited:
            del link.versions[box]

    def _tell_of_reading(self, peer: int) -> None:
        """Only if the sender may be near its limit: a receipt takes as long as a letter."""
        link = self._link(peer)
        if link.read != link.told_read and link.received - link.told_read >= BACKLOG_BYTES // 2:
            self._transmit(peer)

    def _take_in(self, frame: memoryview) -> None:
        src, number, confirmed, credited, wish, box, tag, cost = _HEADER.unpack_from(frame)
        if not number:  # a version, which all readers get alike
            self._deliver((box, src, tag, 0, [frame[confirmed:credited], frame[credited:]]))
            return
        if len(frame) > _HEADER.size:
            self._deliver((box, src, tag, cost, unflatten(frame, _HEADER.size)))
        with self._lock:
            link = self._link(src)
            if number > link.arrived:
                link.arrived, link.confirmed, link.credited = number, confirmed, credited
            link.received += cost
            try:
                for each in list(link.versions):
                    self._send_version(src, each)
                if wish == _RECEIPT:
                    self._transmit(src)
                self._tell_of_reading(src)
            except OmnidistError:  # Nothing can go back, and the script hears of that.
                self.sockets.give_up(src)
        if wish == _LOOK_AT_THE_BOARD:
            self._pass_on_news()
