"""Letters on ZeroMQ, for ranks that share no memory. All ranks here are the job's.

Each letter is one frame, so an interrupt cannot tear it. A thread takes in what comes, so that a
letter reaches this process whatever the script is doing.
"""

import contextlib
import hmac
import os
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import psutil
import zmq

from omnidist.errors import OmnidistError
from omnidist.system.arguments import MAX_RANKS
from omnidist.transport.letters import BACKLOG_BYTES, Letter, flatten, unflatten
from omnidist.transport.spans import Spans

# The sender; the frame's number on its link; the latest number that has arrived the other way, and
# the costs read there; what it asks for; and the letter's box, tag and cost.
_HEADER = struct.Struct("=qqqqqQqq")
_RECEIPT, _LOOK_AT_THE_BOARD = 1, 2
_BATCH_BYTES = 256 << 10
_EVENTS, _POLLIN, _DONTWAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT)  # quicker
_GUARD = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether to let a connection in
_LOSSES = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED


@dataclass
class _Link:
    """What has passed between this rank and one other. Numbers and costs only ever add up."""

    socket: "zmq.Socket[bytes] | None" = None  # connected when first needed
    monitor: "zmq.Socket[bytes] | None" = None
    is_lost: bool = False
    sent: int = 0
    last_letter: int = 0
    confirmed: int = 0
    arrived: int = 0
    spent: int = 0
    credited: int = 0
    received: int = 0
    read: int = 0
    told_read: int = 0
    # By box: the number that follows the latest version sent, and the version that waits for it.
    versions: dict[int, tuple[int, "zmq.Frame | None"]] = field(default_factory=dict)


class Courier:
    def __init__(self, rank: int, token: str, host: str | None):
        """Listens on the address `host`, or with None for this user's processes on this machine.

        Raises OSError.
        """
        self._rank, self._token = rank, token.encode()
        self._links: dict[int, _Link] = {}
        self._lock = threading.RLock()  # for the links. A signal handler may come in between.
        self.is_nested: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]
        self._context = context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, 3 * MAX_RANKS + 2)
        # With no deadline for a handshake, which a rank that keeps the GIL would miss.
        for option in zmq.LINGER, zmq.SNDHWM, zmq.RCVHWM, zmq.HANDSHAKE_IVL:
            context.setsockopt(option, 0)
        try:
            self._listen(host)
        except zmq.ZMQError as error:
            context.destroy()
            raise OSError(str(error)) from None

    def _listen(self, host: str | None) -> None:
        self._guard, self._inbox = map(self._context.socket, (zmq.REP, zmq.PULL))
        self._guard.bind(_GUARD)
        self._inbox.plain_server = True
        if host is None:
            self._inbox.set(zmq.IPC_FILTER_UID, os.geteuid())
            self._inbox.bind(f"ipc://@omnidist-{os.urandom(16).hex()}")
        else:
            self._inbox.ipv6 = ":" in host
            self._inbox.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        self.address = self._inbox.getsockopt_string(zmq.LAST_ENDPOINT)

    def start(
        self,
        addresses: Sequence[str],
        deliver: Callable[[Letter], object],
        ring: Callable[[], object],
        announce: Callable[[], object],
    ) -> None:
        """The thread calls `deliver` with each letter, `announce` if another rank has, and `ring`
        after anything that has come."""
        self._addresses = addresses
        calls = deliver, ring, announce
        threading.Thread(target=self._serve, args=calls, name="omnidist-post", daemon=True).start()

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
        frame = zmq.Frame(flat, copy=True)  # All readers share it.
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
            for peer, link in list(self._links.items()):
                if link.socket:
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
        """Whether the connection to it has ended, or was refused. The first call only connects."""
        with self._lock:
            link = self._connected(peer)
            link.is_lost = link.is_lost or bool(link.monitor and link.monitor.poll(0))
            return link.is_lost

    def close(self) -> None:
        """Whatever has not been confirmed may be lost."""
        with self._lock:
            self._addresses = ()
            for link in list(self._links.values()):
                link.is_lost = True
                link.versions.clear()
                if link.socket and link.monitor:
                    link.socket.disable_monitor()
                    link.socket.close()
                    link.monitor.close()
        self._context.term()  # It ends the thread.

    def disown(self) -> None:
        """In a forked child, whose copies of the sockets would hide this rank's death."""
        port = self.address.rpartition(":")[2]
        with contextlib.suppress(OSError, psutil.Error), open(os.devnull) as nothing:
            for each in psutil.Process().net_connections("tcp") if port.isdecimal() else ():
                if each.laddr.port == int(port):
                    os.dup2(nothing.fileno(), each.fd, inheritable=False)

    def _link(self, peer: int) -> _Link:
        return self._links.get(peer) or self._links.setdefault(peer, _Link())

    def _connected(self, peer: int) -> _Link:
        link = self._link(peer)
        link.is_lost |= not self._addresses
        if not (link.socket or link.is_lost):
            with contextlib.ExitStack() as stack:
                try:
                    socket = stack.enter_context(self._context.socket(zmq.PUSH))
                    socket.plain_username, socket.plain_password = b"omnidist", self._token
                    socket.reconnect_ivl = -1  # Letters could be lost in between.
                    socket.ipv6 = "[" in self._addresses[peer]
                    name = f"inproc://{os.urandom(8).hex()}"
                    monitor = stack.enter_context(socket.get_monitor_socket(_LOSSES, name))
                    socket.connect(self._addresses[peer])
                except zmq.ZMQError as error:
                    raise OmnidistError(
                        f"rank {self._rank} cannot connect to rank {peer} for messages: {error}. "
                        "Each such rank takes five descriptors; look at `ulimit -n`."
                    ) from None
                stack.pop_all()
            link.socket, link.monitor = socket, monitor
        return link

    def _put(self, peer: int, frame: "bytearray | zmq.Frame") -> None:
        link = self._connected(peer)
        if link.socket and not link.is_lost:
            try:
                # pyzmq lets go of uncopied memory at exit, before the last letters have left.
                link.socket.send(frame, _DONTWAIT, copy=not isinstance(frame, zmq.Frame))
            except zmq.Again:
                link.is_lost = True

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
        self._put(peer, flat)
        link.told_read = numbers[2]

    def _send_version(self, peer: int, box: int, at_once: bool = False) -> None:
        link = self._link(peer)
        awaited, frame = link.versions[box]
        if frame is not None and (at_once or link.confirmed >= awaited):
            self._put(peer, frame)
            self._transmit(peer, wish=_RECEIPT)
            link.versions[box], link.last_letter = (link.sent, None), link.sent
        elif link.confirmed >= awaited:
            del link.versions[box]

    def _tell_of_reading(self, peer: int) -> None:
        """Only if the sender may be near its limit: a receipt takes as long as a letter."""
        link = self._link(peer)
        if link.read != link.told_read and link.received - link.told_read >= BACKLOG_BYTES // 2:
            self._transmit(peer)

    def _serve(
        self,
        deliver: Callable[[Letter], object],
        ring: Callable[[], object],
        announce: Callable[[], object],
    ) -> None:
        poller, inbox = zmq.Poller(), self._inbox
        with self._guard, inbox, contextlib.suppress(zmq.ContextTerminated):
            poller.register(self._guard, zmq.POLLIN)
            poller.register(inbox, zmq.POLLIN)
            while True:
                if self._guard in dict(poller.poll()):
                    self._check_token()
                # Several at a time: a thread that is woken for each would fight for the GIL.
                taken = 0
                while taken < _BATCH_BYTES and int(inbox.get(_EVENTS)) & _POLLIN:
                    frame = inbox.recv(0, False).buffer
                    taken += len(frame) + 1024
                    if self._take_in(frame, deliver):
                        announce()
                ring()

    def _check_token(self) -> None:
        version, request, *_, password = self._guard.recv_multipart()
        status = b"200" if hmac.compare_digest(password, self._token) else b"400"
        self._guard.send_multipart([version, request, status, b"", b"", b""])

    def _take_in(self, frame: memoryview, deliver: Callable[[Letter], object]) -> bool:
        """Return whether it is an announcement."""
        src, number, confirmed, credited, wish, box, tag, cost = _HEADER.unpack_from(frame)
        if not number:  # a version, which all readers get alike
            deliver((box, src, tag, 0, [frame[confirmed:credited], frame[credited:]]))
            return False
        if len(frame) > _HEADER.size:
            deliver((box, src, tag, cost, unflatten(frame, _HEADER.size)))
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
                link.is_lost = True
        return bool(wish == _LOOK_AT_THE_BOARD)
