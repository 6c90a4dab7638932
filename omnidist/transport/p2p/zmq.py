"""Carries envelopes over ZeroMQ, reliably and in order, between ranks that share no memory.

Each envelope is one frame, so an interrupt cannot tear it. A thread receives the frames, so they
reach this process whatever the script is doing. The sender keeps each frame until it is
acknowledged, and sends it again if the connection breaks. The receiver accepts each only once.
"""

import itertools
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from omnidist.transport.p2p.matcher import ACKS, CREDIT_TAG
from omnidist.transport.p2p.zmq_sockets import SharedFrame, ZmqSockets, to_shared_frame
from omnidist.transport.payload import Payload, first_and_rest, join_payload, split_payload
from omnidist.transport.spans import Spans

# A frame's header: the sender; the frame's number; the latest frame that the sender has received
# from this peer; a request or 0; and the envelope's mailbox id, tag, ack tag and credit.
_HEADER = struct.Struct("=qqqqQqqq")
_REQUEST_ACK, _STATUS_CHANGED = 1, 2  # the requests
_ACK_BYTES = 1 << 20  # A receiver acknowledges after this much, so the sender can free its frames.
_FRAME_OVERHEAD = 256  # the memory that the sender needs to keep a frame, besides its bytes
_SHARED_FROM_BYTES = 64 << 10  # A longer frame is kept in ZeroMQ's own memory, to spare a copy.

_Frames = tuple[bytearray | SharedFrame, ...]  # a numbered frame, maybe after one of `send_latest`


@dataclass
class _PeerState:
    """Tracks the frames between this rank and one peer. Frame numbers only increase."""

    # To the peer:
    acked: int = 0  # the latest frame that is known to have arrived
    unacked: dict[int, _Frames] = field(default_factory=dict)  # all later frames, by number
    written: int = 0  # the latest frame that was given to ZeroMQ
    last_envelope: int = 0  # the latest frame with an envelope or version, which must arrive
    # For `send_latest`, by mailbox: the frame whose ack is awaited, and any version held back.
    versions: dict[int, tuple[int, SharedFrame | None]] = field(default_factory=dict)
    # From the peer:
    arrived: int = 0  # the latest frame that has arrived in order
    bytes_to_ack: int = 0
    serials: dict[int, int] = field(default_factory=dict)  # by mailbox: its latest version's serial

    @property
    def sent(self) -> int:
        return self.acked + len(self.unacked)

    def acknowledge(self, number: int) -> None:
        while self.acked < number:
            self.acked += 1
            del self.unacked[self.acked]


class ZmqLink:
    """The link to every rank that shares no memory with this one."""

    def __init__(self, rank: int, sockets: ZmqSockets):
        self._rank, self.sockets = rank, sockets
        self._peers: dict[int, _PeerState] = {}
        self._serials = itertools.count(1)
        self._lock = threading.RLock()  # guards peers and sockets; reentrant for signal handlers

    def start(
        self,
        addresses: Sequence[str],
        deliver: Callable[..., object],
        deliver_latest: Callable[[int, object], object],
        on_status_change: Callable[[], object],
    ) -> None:
        """Start the thread that receives frames.

        It calls `deliver` with each envelope, `deliver_latest` with each version and its mailbox
        id, and `on_status_change` when a peer has called `announce_change`.
        """
        self._deliver, self._deliver_latest = deliver, deliver_latest
        self._on_status_change = on_status_change
        self.sockets.start(addresses, self._receive_frame, self._resend)

    def send(
        self, dst: int, mailbox_id: int, tag: int, ack_tag: int, credit: int, payload: Payload
    ) -> None:
        state, flat = self._peer_state(dst), join_payload(payload, _HEADER.size)
        with self._lock:
            if mailbox_id in state.versions:  # An envelope must not overtake a held version.
                self._send_version(dst, mailbox_id, at_once=True)
            self._transmit(dst, flat, (mailbox_id, tag, ack_tag, credit))
            if (mailbox_id, tag) != (ACKS, CREDIT_TAG):  # No rank's exit should wait for credit.
                state.last_envelope = state.sent

    def send_latest(
        self, readers: Sequence[int], mailbox_id: int, spans: Spans, prefix: bytes
    ) -> None:
        """Send a new version of some data. A reader that is behind skips to the newest version.

        Until a reader acknowledges one version, the next is held back, and a newer one replaces it.
        A version arrives as two memoryviews: `prefix`, and all the spans' bytes.
        """
        flat = join_payload([prefix, *spans], _HEADER.size)
        # All readers share this frame, so it has the number 0. Its tag is a serial number instead.
        _HEADER.pack_into(flat, 0, self._rank, 0, 0, 0, mailbox_id, next(self._serials), 0, 0)
        frame = to_shared_frame(flat)
        with self._lock:
            for reader in readers:
                versions = self._peer_state(reader).versions
                versions[mailbox_id] = versions.get(mailbox_id, (0, None))[0], frame
                self._send_version(reader, mailbox_id)

    def request_acks(self) -> None:
        """Send the versions that are held back, and ask the peers to acknowledge all envelopes."""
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
        """Return the ranks that have not acknowledged every envelope, and can still be reached."""
        peers = list(self._peers.items())
        with self._lock:
            ranks = [r for r, state in peers if state.acked < state.last_envelope]
            return [rank for rank in ranks if not self.sockets.is_closed(rank)]

    def frame_counts(self) -> dict[int, tuple[int, int]]:
        """Return how many frames have been received from, and sent to, each peer."""
        with self._lock:
            return {peer: (state.arrived, state.sent) for peer, state in list(self._peers.items())}

    def last_envelope_numbers(self) -> dict[int, int]:
        """Return, by peer, the number of the frame that completes the envelopes sent so far."""
        return {peer: state.last_envelope for peer, state in list(self._peers.items())}

    def lost_peers(self, peers: Sequence[int]) -> list[int]:
        """Return the peers that have closed or are out of reach. The first call only connects."""
        sockets = self.sockets
        with self._lock:
            for peer in peers:
                has_connected_back = peer in self._peers and self._peers[peer].arrived > 0
                sockets.ensure_connecting(peer, has_connected_back)
            return [r for r in peers if sockets.is_closed(r) or sockets.is_unreachable(r)]

    def close(self) -> None:
        """Close the sockets and stop the thread. Frames that are not acknowledged may be lost."""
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
        fields: tuple[int, int, int, int] = (0, 0, 0, 0),
        request: int = 0,
        version: tuple[SharedFrame, ...] = (),
    ) -> None:
        """Send `flat`, or an empty frame, with the next number and an ack of what has arrived."""
        state, flat = self._peer_state(peer), flat or bytearray(_HEADER.size)
        while True:  # Try again if a signal handler has sent meanwhile, and taken the number.
            number = state.sent + 1
            _HEADER.pack_into(flat, 0, self._rank, number, state.arrived, request, *fields)
            frames = *version, flat if len(flat) < _SHARED_FROM_BYTES else to_shared_frame(flat)
            if state.unacked.setdefault(number, frames) is frames:
                break
        state.bytes_to_ack = 0
        self._flush(peer, state)

    def _flush(self, peer: int, state: _PeerState) -> None:
        """Pass the unwritten frames to ZeroMQ. After an interrupt, a frame may be passed twice."""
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
                    state.acknowledge(state.sent)  # They can never arrive, so free them.
                if peer in broken:
                    state.written = state.acked
                self._flush(peer, state)

    def _send_version(self, peer: int, mailbox_id: int, at_once: bool = False) -> None:
        """Send the held version if the peer has acknowledged the previous one, or if `at_once`."""
        state = self._peer_state(peer)
        awaited, frame = state.versions[mailbox_id]
        if frame is not None and (at_once or state.acked >= awaited):
            # The version has no number, so a numbered frame with its serial follows. The peer
            # accepts that frame only if the version has arrived, so its ack covers both.
            fields = mailbox_id, _HEADER.unpack_from(frame.buffer)[-3], 0, 0
            self._transmit(peer, None, fields, _REQUEST_ACK, (frame,))
            state.versions[mailbox_id], state.last_envelope = (state.sent, None), state.sent
        elif state.acked >= awaited:
            del state.versions[mailbox_id]

    def _receive_frame(self, frame: memoryview) -> None:
        src, number, acked, request, mailbox_id, tag, ack_tag, credit = _HEADER.unpack_from(frame)
        state = self._peer_state(src)
        if not number and tag > state.serials.get(mailbox_id, 0):  # new, from `send_latest`
            state.serials[mailbox_id] = tag
            self._deliver_latest(mailbox_id, first_and_rest(frame[_HEADER.size :]))
        if number != state.arrived + 1:  # a repeat, or it follows a lost frame and will be resent
            return
        if len(frame) > _HEADER.size:
            self._deliver(
                src, mailbox_id, tag, ack_tag, credit, split_payload(frame[_HEADER.size :])
            )
        elif tag > state.serials.get(mailbox_id, 0):  # Its version was lost; both get resent.
            return
        with self._lock:
            state.arrived = number
            state.acknowledge(acked)
            state.bytes_to_ack += len(frame) + _FRAME_OVERHEAD
            for each in list(state.versions):
                self._send_version(src, each)
            if request == _REQUEST_ACK or state.bytes_to_ack >= _ACK_BYTES:
                self._transmit(src)
        if request == _STATUS_CHANGED:
            self._on_status_change()
