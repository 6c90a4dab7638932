"""Letters on ZeroMQ, for ranks that share no memory. All ranks here are the job's.

Each letter is one frame, so an interrupt cannot tear it. A thread takes in what comes, so that a
letter reaches this process whatever the script is doing. The sender keeps each frame until it is
confirmed, and sends it again if the connection breaks. The receiver takes each once, and in order.
"""

import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from omnidist.transport.p2p.envelope import BACKLOG_BYTES, Letter, cost_of, flatten, unflatten
from omnidist.transport.p2p.zmq_sockets import SharedFrame, Sockets, share
from omnidist.transport.spans import Spans

# The sender; the frame's number on its link; the latest number that has arrived the other way, and
# the costs read there; what it asks for; and the letter's box, tag and cost.
_HEADER = struct.Struct("=qqqqqQqq")
_RECEIPT, _LOOK_AT_THE_BOARD = 1, 2
_CONFIRM_BYTES = 1 << 20  # The receiver confirms unasked after so much, for the sender to free it.
_FRAME_OVERHEAD = 256  # what the sender needs to keep a frame, besides its bytes
_SHARED_FROM_BYTES = 64 << 10  # A longer frame is kept in ZeroMQ's own memory, to spare a copy.

_Frames = tuple[bytearray | SharedFrame, ...]  # any version, and then a numbered frame


@dataclass
class _Link:
    """What has passed between this rank and one other. Numbers and costs only ever add up."""

    confirmed: int = 0  # the number of the latest frame that is known to have arrived
    unconfirmed: dict[int, _Frames] = field(default_factory=dict)  # all after it, by number
    written: int = 0  # the number of the latest that ZeroMQ has been given
    last_letter: int = 0  # of the latest that must arrive
    spent: int = 0  # the costs of the letters sent
    credited: int = 0  # of those known to be read
    # The other way:
    arrived: int = 0
    bytes_to_confirm: int = 0
    received: int = 0
    read: int = 0
    told_read: int = 0
    serials: dict[int, int] = field(default_factory=dict)  # of the latest version, by box
    # By box: the number that follows the latest version sent, and the version that waits for it.
    versions: dict[int, tuple[int, SharedFrame | None]] = field(default_factory=dict)

    @property
    def sent(self) -> int:
        """The number of the latest frame."""
        return self.confirmed + len(self.unconfirmed)

    def confirm(self, number: int) -> None:
        while self.confirmed < number:
            self.confirmed += 1
            del self.unconfirmed[self.confirmed]


class Courier:
    def __init__(self, rank: int, sockets: Sockets):
        self._rank, self.sockets = rank, sockets
        self._links: dict[int, _Link] = {}
        self._serials = itertools.count(1)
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
        self.sockets.start(addresses, self._take_in, ring, self._resend)

    def send(
        self, dst: int, box: int, tag: int, is_counted: bool, outline: bytes, spans: Spans
    ) -> bool:
        """False if it must wait, since too much is unread."""
        link = self._link(dst)
        if is_counted and link.spent - link.credited >= BACKLOG_BYTES:
            return False
        flat = flatten(outline, spans, _HEADER.size)
        cost = cost_of(len(flat), 1 + len(spans)) if is_counted else 0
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
        # It has no number. In place of a receipt, it says where the lead starts and ends; in place
        # of a cost it has a serial, by which a reader knows one that was sent again.
        start, serial = _HEADER.size + 8 * (2 + len(spans)), next(self._serials)
        _HEADER.pack_into(flat, 0, self._rank, 0, start, start + len(lead), 0, box, tag, serial)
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
        with self._lock:
            ranks = [r for r, link in links if link.confirmed < link.last_letter]
            return [rank for rank in ranks if not self.sockets.is_closed(rank)]

    def counts(self) -> dict[int, tuple[int, int]]:
        """For each rank that has had any, the frames that have arrived and been sent."""
        with self._lock:
            return {peer: (link.arrived, link.sent) for peer, link in list(self._links.items())}

    def last_letters(self) -> dict[int, int]:
        """The number that must have arrived at each rank for it to have all letters so far."""
        return {peer: link.last_letter for peer, link in list(self._links.items())}

    def lost(self, peers: Sequence[int]) -> list[int]:
        """Return those that have closed or are out of reach. The first call only connects."""
        sockets = self.sockets
        with self._lock:
            for peer in peers:
                sockets.require(peer, peer in self._links and self._links[peer].arrived > 0)
            return [r for r in peers if sockets.is_closed(r) or sockets.is_unreachable(r)]

    def close(self) -> None:
        """Whatever has not been confirmed may be lost."""
        with self._lock:
            self.sockets.disconnect()
        self.sockets.stop()
        self._links.clear()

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
        version: tuple[SharedFrame, ...] = (),
    ) -> None:
        """Every frame is a receipt too. One without a letter is nothing else."""
        link, flat = self._link(peer), flat or bytearray(_HEADER.size)
        while True:  # A signal handler that sends in between takes the number.
            number, read = link.sent + 1, link.read
            _HEADER.pack_into(flat, 0, self._rank, number, link.arrived, read, wish, box, tag, cost)
            frames = *version, flat if len(flat) < _SHARED_FROM_BYTES else share(flat)
            if link.unconfirmed.setdefault(number, frames) is frames:
                break
        link.told_read, link.bytes_to_confirm = read, 0
        self._flush(peer, link)

    def _flush(self, peer: int, link: _Link) -> None:
        """Give ZeroMQ what it has not had. After an interrupt it may get a frame twice."""
        number = max(link.written, link.confirmed) + 1
        while frames := link.unconfirmed.get(number):
            for frame in frames:
                if not self.sockets.put(peer, frame):
                    return
            link.written, number = number, number + 1

    def _resend(self) -> None:
        """Send again what broken connections may have lost, and what could not be sent before."""
        with self._lock:
            broken = self.sockets.find_broken()
            for peer, link in list(self._links.items()):
                if link.unconfirmed and self.sockets.is_closed(peer):
                    link.confirm(link.sent)  # which frees them
                if peer in broken:
                    link.written = link.confirmed
                self._flush(peer, link)

    def _send_version(self, peer: int, box: int, at_once: bool = False) -> None:
        link = self._link(peer)
        awaited, frame = link.versions[box]
        if frame is not None and (at_once or link.confirmed >= awaited):
            # The numbered frame names the version, and counts only if that has arrived.
            serial = _HEADER.unpack_from(frame.buffer)[-1]
            self._transmit(peer, box=box, tag=serial, wish=_RECEIPT, version=(frame,))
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
        link = self._link(src)
        if not number and cost > link.serials.get(box, 0):  # a version, which all readers get alike
            link.serials[box] = cost
            self._deliver((box, src, tag, 0, [frame[confirmed:credited], frame[credited:]]))
        if number != link.arrived + 1:  # It has come before, or will come again behind a lost one.
            return
        if len(frame) > _HEADER.size:
            self._deliver((box, src, tag, cost, unflatten(frame, _HEADER.size)))
        elif tag > link.serials.get(box, 0):  # The version before it was lost. Both come again.
            return
        with self._lock:
            link.arrived, link.credited = number, credited
            link.confirm(confirmed)
            link.received += cost
            link.bytes_to_confirm += len(frame) + _FRAME_OVERHEAD
            for each in list(link.versions):
                self._send_version(src, each)
            if wish == _RECEIPT or link.bytes_to_confirm >= _CONFIRM_BYTES:
                self._transmit(src)
            self._tell_of_reading(src)
        if wish == _LOOK_AT_THE_BOARD:
            self._pass_on_news()
