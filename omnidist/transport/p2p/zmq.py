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

from omnidist.transport.p2p.envelope import (
    BACKLOG_BYTES,
    Envelope,
    backlog_cost,
    flatten,
    unflatten,
)
from omnidist.transport.p2p.zmq_sockets import SharedFrame, ZmqSockets, to_shared_frame
from omnidist.transport.spans import Spans

# The sender; the frame's number on its link; the latest number that has arrived the other way, and
# the costs read there; what it asks for; and the letter's box, tag and cost.
_HEADER = struct.Struct("=qqqqqQqq")
_REQUEST_ACK, _STATUS_CHANGED = 1, 2
_ACK_BYTES = 1 << 20  # The receiver confirms unasked after so much, for the sender to free it.
_FRAME_OVERHEAD = 256  # what the sender needs to keep a frame, besides its bytes
_SHARED_FROM_BYTES = 64 << 10  # A longer frame is kept in ZeroMQ's own memory, to spare a copy.

_Frames = tuple[bytearray | SharedFrame, ...]  # any version, and then a numbered frame


@dataclass
class _PeerState:
    """What has passed between this rank and one other. Numbers and costs only ever add up."""

    acked: int = 0  # the number of the latest frame that is known to have arrived
    unacked: dict[int, _Frames] = field(default_factory=dict)  # all after it, by number
    written: int = 0  # the number of the latest that ZeroMQ has been given
    last_envelope: int = 0  # of the latest that must arrive
    cost_sent: int = 0  # the costs of the letters sent
    cost_credited: int = 0  # of those known to be read
    # The other way:
    arrived: int = 0
    bytes_to_ack: int = 0
    cost_received: int = 0
    cost_read: int = 0
    cost_reported: int = 0
    serials: dict[int, int] = field(default_factory=dict)  # of the latest version, by box
    # By box: the number that follows the latest version sent, and the version that waits for it.
    versions: dict[int, tuple[int, SharedFrame | None]] = field(default_factory=dict)

    @property
    def sent(self) -> int:
        """The number of the latest frame."""
        return self.acked + len(self.unacked)

    def acknowledge(self, number: int) -> None:
        while self.acked < number:
            self.acked += 1
            del self.unacked[self.acked]


class ZmqLink:
    def __init__(self, rank: int, sockets: ZmqSockets):
        self._rank, self.sockets = rank, sockets
        self._peers: dict[int, _PeerState] = {}
        self._serials = itertools.count(1)
        self._lock = threading.RLock()  # for both. A signal handler may come in between.
        self.is_reentered: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]

    def start(
        self,
        addresses: Sequence[str],
        deliver: Callable[[Envelope], object],
        ring_doorbell: Callable[[], object],
        on_status_change: Callable[[], object],
    ) -> None:
        """The thread calls `deliver` with each letter, `announce` if another rank has, and `ring`
        after anything that has come."""
        self._deliver, self._on_status_change = deliver, on_status_change
        self.sockets.start(addresses, self._receive_frame, ring_doorbell, self._resend)

    def send(
        self,
        dst: int,
        mailbox_id: int,
        tag: int,
        is_counted: bool,
        pickle_header: bytes,
        spans: Spans,
    ) -> bool:
        """False if it must wait, since too much is unread."""
        state = self._peer_state(dst)
        if is_counted and state.cost_sent - state.cost_credited >= BACKLOG_BYTES:
            return False
        flat = flatten(pickle_header, spans, _HEADER.size)
        cost = backlog_cost(len(flat), 1 + len(spans)) if is_counted else 0
        with self._lock:
            if (
                mailbox_id in state.versions
            ):  # The note that no more will follow must not overtake one.
                self._send_version(dst, mailbox_id, at_once=True)
            self._transmit(dst, flat, mailbox_id, tag, cost)
            state.last_envelope = state.sent
            state.cost_sent += cost
        return True

    def send_latest(
        self, readers: Sequence[int], mailbox_id: int, tag: int, spans: Spans, prefix: bytes
    ) -> None:
        """A version. While an earlier one is on its way to a reader, only the newest waits.

        It arrives as two views: of the lead, and of all the spans.
        """
        flat = flatten(prefix, spans, _HEADER.size)
        # It has no number. In place of a receipt, it says where the lead starts and ends; in place
        # of a cost it has a serial, by which a reader knows one that was sent again.
        start, serial = _HEADER.size + 8 * (2 + len(spans)), next(self._serials)
        _HEADER.pack_into(
            flat, 0, self._rank, 0, start, start + len(prefix), 0, mailbox_id, tag, serial
        )
        frame = to_shared_frame(flat)
        with self._lock:
            for reader in readers:
                versions = self._peer_state(reader).versions
                versions[mailbox_id] = versions.get(mailbox_id, (0, None))[0], frame
                self._send_version(reader, mailbox_id)

    def add_credit(self, src: int, cost: int) -> None:
        with self._lock:
            self._peer_state(src).cost_read += cost
            self._report_credit(src)

    def request_acks(self) -> None:
        """For everything that has been sent or offered."""
        with self._lock:
            for peer, state in list(self._peers.items()):
                for mailbox_id in list(state.versions):
                    self._send_version(peer, mailbox_id, at_once=True)
                if state.acked < state.last_envelope:
                    self._transmit(peer, request=_REQUEST_ACK)

    def announce_change(self) -> None:
        with self._lock:
            for peer in self.sockets.connected_ranks():
                self._transmit(peer, request=_STATUS_CHANGED)

    def unacked_ranks(self) -> list[int]:
        """The ranks that a letter may not have reached yet, but still can."""
        peers = list(self._peers.items())
        with self._lock:
            ranks = [r for r, state in peers if state.acked < state.last_envelope]
            return [rank for rank in ranks if not self.sockets.is_closed(rank)]

    def frame_counts(self) -> dict[int, tuple[int, int]]:
        """For each rank that has had any, the frames that have arrived and been sent."""
        with self._lock:
            return {peer: (state.arrived, state.sent) for peer, state in list(self._peers.items())}

    def last_envelope_numbers(self) -> dict[int, int]:
        """The number that must have arrived at each rank for it to have all letters so far."""
        return {peer: state.last_envelope for peer, state in list(self._peers.items())}

    def lost_peers(self, peers: Sequence[int]) -> list[int]:
        """Return those that have closed or are out of reach. The first call only connects."""
        sockets = self.sockets
        with self._lock:
            for peer in peers:
                sockets.ensure_connecting(
                    peer, peer in self._peers and self._peers[peer].arrived > 0
                )
            return [r for r in peers if sockets.is_closed(r) or sockets.is_unreachable(r)]

    def close(self) -> None:
        """Whatever has not been confirmed may be lost."""
        with self._lock:
            self.sockets.disconnect()
        self.sockets.stop()
        self._peers.clear()

    def _peer_state(self, peer: int) -> _PeerState:
        return self._peers.get(peer) or self._peers.setdefault(peer, _PeerState())

    def _transmit(
        self,
        peer: int,
        flat: bytearray | None = None,
        mailbox_id: int = 0,
        tag: int = 0,
        cost: int = 0,
        request: int = 0,
        version: tuple[SharedFrame, ...] = (),
    ) -> None:
        """Every frame is a receipt too. One without a letter is nothing else."""
        state, flat = self._peer_state(peer), flat or bytearray(_HEADER.size)
        while True:  # A signal handler that sends in between takes the number.
            number, read = state.sent + 1, state.cost_read
            _HEADER.pack_into(
                flat, 0, self._rank, number, state.arrived, read, request, mailbox_id, tag, cost
            )
            frames = *version, flat if len(flat) < _SHARED_FROM_BYTES else to_shared_frame(flat)
            if state.unacked.setdefault(number, frames) is frames:
                break
        state.cost_reported, state.bytes_to_ack = read, 0
        self._flush(peer, state)

    def _flush(self, peer: int, state: _PeerState) -> None:
        """Give ZeroMQ what it has not had. After an interrupt it may get a frame twice."""
        number = max(state.written, state.acked) + 1
        while frames := state.unacked.get(number):
            for frame in frames:
                if not self.sockets.send_frame(peer, frame):
                    return
            state.written, number = number, number + 1

    def _resend(self) -> None:
        """Send again what broken connections may have lost, and what could not be sent before."""
        with self._lock:
            broken = self.sockets.find_broken()
            for peer, state in list(self._peers.items()):
                if state.unacked and self.sockets.is_closed(peer):
                    state.acknowledge(state.sent)  # which frees them
                if peer in broken:
                    state.written = state.acked
                self._flush(peer, state)

    def _send_version(self, peer: int, mailbox_id: int, at_once: bool = False) -> None:
        state = self._peer_state(peer)
        awaited, frame = state.versions[mailbox_id]
        if frame is not None and (at_once or state.acked >= awaited):
            # The numbered frame names the version, and counts only if that has arrived.
            serial = _HEADER.unpack_from(frame.buffer)[-1]
            self._transmit(
                peer, mailbox_id=mailbox_id, tag=serial, request=_REQUEST_ACK, version=(frame,)
            )
            state.versions[mailbox_id], state.last_envelope = (state.sent, None), state.sent
        elif state.acked >= awaited:
            del state.versions[mailbox_id]

    def _report_credit(self, peer: int) -> None:
        """Only if the sender may be near its limit: a receipt takes as long as a letter."""
        state = self._peer_state(peer)
        if (
            state.cost_read != state.cost_reported
            and state.cost_received - state.cost_reported >= BACKLOG_BYTES // 2
        ):
            self._transmit(peer)

    def _receive_frame(self, frame: memoryview) -> None:
        src, number, acked, credited, request, mailbox_id, tag, cost = _HEADER.unpack_from(frame)
        state = self._peer_state(src)
        if not number and cost > state.serials.get(
            mailbox_id, 0
        ):  # a version, which all readers get alike
            state.serials[mailbox_id] = cost
            self._deliver((mailbox_id, src, tag, 0, [frame[acked:credited], frame[credited:]]))
        if number != state.arrived + 1:  # It has come before, or will come again behind a lost one.
            return
        if len(frame) > _HEADER.size:
            self._deliver((mailbox_id, src, tag, cost, unflatten(frame, _HEADER.size)))
        elif tag > state.serials.get(
            mailbox_id, 0
        ):  # The version before it was lost. Both come again.
            return
        with self._lock:
            state.arrived, state.cost_credited = number, credited
            state.acknowledge(acked)
            state.cost_received += cost
            state.bytes_to_ack += len(frame) + _FRAME_OVERHEAD
            for each in list(state.versions):
                self._send_version(src, each)
            if request == _REQUEST_ACK or state.bytes_to_ack >= _ACK_BYTES:
                self._transmit(src)
            self._report_credit(src)
        if request == _STATUS_CHANGED:
            self._on_status_change()
