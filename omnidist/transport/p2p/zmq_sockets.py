"""Manages the ZeroMQ sockets, which queue frames without limit and admit only this job's ranks.

ZeroMQ reconnects after a connection breaks, but loses the frames that were in transit. The caller
finds out from `find_broken`, and sends them again.
"""

import contextlib
import hmac
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil
import zmq
from zmq.utils.monitor import recv_monitor_message

from omnidist.errors import OmnidistError
from omnidist.system.arguments import MAX_RANKS

_BATCH_BYTES = 256 << 10
_EVENTS, _DONTWAIT = int(zmq.EVENTS), int(zmq.DONTWAIT)  # Plain ints are quicker than enums.
_POLLIN, _POLLOUT = int(zmq.POLLIN), int(zmq.POLLOUT)
_ZAP_ADDRESS = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether to let a connection in
_TICK_SECONDS = 0.25  # between checks of the connections
_PROBE_SECONDS = 10  # between TCP's keepalive probes
_OUTAGE_SECONDS = 900  # about as long as Linux retransmits on the job's other connections

SharedFrame = zmq.Frame


def to_shared_frame(data: bytearray) -> SharedFrame:
    """Copy the data into a frame that can be sent any number of times without another copy."""
    with memoryview(data) as view:  # The frame would keep the bytearray itself alive.
        return zmq.Frame(view, copy=True)


@dataclass
class _Connection:
    socket: "zmq.Socket[bytes]"
    monitor: "zmq.Socket[bytes]"
    is_up: bool = False
    seconds_down: float = 0  # grows once per tick, so time spent suspended does not count


class ZmqSockets:
    """Holds one listening socket, and one to each peer in use. It is not thread-safe."""

    def __init__(self, token: str, host: str | None, timeout: float):
        """Listen on the address `host`, or if it is None, only for this user's local processes.

        Give up on a peer that is down for `timeout` seconds (15 minutes at most). Raises OSError.
        """
        self._token, self._longest_outage = token.encode(), min(timeout, _OUTAGE_SECONDS)
        self._addresses: Sequence[str] = ()
        self._outgoing: dict[int, _Connection] = {}
        self._is_stopped = False
        self._context = context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, 3 * MAX_RANKS + 2)
        # No lingering, queue limits or handshake deadline (a rank holding the GIL may miss it).
        for option in zmq.LINGER, zmq.SNDHWM, zmq.RCVHWM, zmq.HANDSHAKE_IVL:
            context.setsockopt(option, 0)
        probe = max(1, int(min(timeout / 10, _PROBE_SECONDS)))
        for option, value in [
            (zmq.BACKLOG, MAX_RANKS),
            (zmq.RECONNECT_IVL, 20),
            (zmq.RECONNECT_IVL_MAX, 1000),
            (zmq.RECONNECT_STOP, zmq.RECONNECT_STOP_CONN_REFUSED),  # Refused means closed.
            # Connect again if a connection, or an attempt at one, has no answer for three probes.
            (zmq.TCP_KEEPALIVE, 1),
            (zmq.TCP_KEEPALIVE_IDLE, probe),
            (zmq.TCP_KEEPALIVE_INTVL, probe),
            (zmq.TCP_MAXRT, 3000 * probe),
            (zmq.CONNECT_TIMEOUT, 3000 * probe),
        ]:
            context.setsockopt(option, value)
        try:
            self._authenticator, self._inbox = context.socket(zmq.REP), context.socket(zmq.PULL)
            self._authenticator.bind(_ZAP_ADDRESS)
            self._inbox.plain_server = True
            if host is None:
                self._inbox.set(zmq.IPC_FILTER_UID, os.geteuid())
                self._inbox.bind(f"ipc://@omnidist-{os.urandom(16).hex()}")
            else:
                self._inbox.ipv6 = ":" in host
                self._inbox.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        except zmq.ZMQError as error:
            context.destroy()
            raise OSError(str(error)) from None
        self.address = self._inbox.getsockopt_string(zmq.LAST_ENDPOINT)

    def start(
        self,
        addresses: Sequence[str],
        on_frame: Callable[[memoryview], object],
        on_tick: Callable[[], object],
    ) -> None:
        """Start the thread that receives frames, and calls `on_tick` a few times a second."""
        self._addresses, calls = addresses, (on_frame, on_tick)
        threading.Thread(
            target=self._receive_loop, args=calls, name="omnidist-zmq", daemon=True
        ).start()

    def send_frame(self, peer: int, frame: bytearray | SharedFrame) -> bool:
        """Queue a frame without waiting. Return False if there is no socket for it just now."""
        try:
            if not self._is_stopped:
                socket = (self._outgoing.get(peer) or self._connect(peer)).socket
                # Copy, since pyzmq releases uncopied memory at exit, before the last frames leave.
                socket.send(frame, _DONTWAIT, copy=not isinstance(frame, SharedFrame))
        except zmq.ZMQError:
            return False
        return True

    def connected_ranks(self) -> list[int]:
        return list(self._outgoing)

    def ensure_connecting(self, peer: int, has_connected_back: bool) -> None:
        """Start to connect to the peer. Raise if this rank has no file descriptor to spare for it.

        The peer's connection back needs one too. ZeroMQ itself would keep trying in silence.
        """
        if self.is_closed(peer):
            return
        try:
            connection = self._outgoing.get(peer) or self._connect(peer)
            if not (connection.is_up and has_connected_back):
                os.close(os.open(os.devnull, os.O_RDONLY))  # raises if no descriptor is free
        except (zmq.ZMQError, OSError) as error:
            raise OmnidistError(
                f"This rank cannot connect to rank {peer} for messages: {error.strerror}. Each "
                "such rank takes five descriptors; look at `ulimit -n`."
            ) from None

    def is_closed(self, peer: int) -> bool:
        """Return whether no frame can ever reach the peer, as when it refused the connection."""
        connection = self._outgoing.get(peer)
        is_refused = connection and not int(connection.socket.get(_EVENTS)) & _POLLOUT
        return self._is_stopped or bool(is_refused)

    def is_unreachable(self, peer: int) -> bool:
        """Return whether the connection has been down for too long. ZeroMQ keeps trying."""
        connection = self._outgoing.get(peer)
        return connection is not None and connection.seconds_down >= self._longest_outage

    def find_broken(self) -> set[int]:
        """Return the peers whose connections broke since the last call. Call it once per tick."""
        broken = set()
        for peer, connection in list(self._outgoing.items()):
            while int(connection.monitor.get(_EVENTS)) & _POLLIN:
                event = recv_monitor_message(connection.monitor)["event"]
                connection.is_up = event == zmq.EVENT_CONNECTED
                if not connection.is_up:
                    broken.add(peer)
            down = connection.seconds_down + _TICK_SECONDS
            connection.seconds_down = 0 if connection.is_up else down
            # An ipc connection breaks only if the peer closed it, but RECONNECT_STOP needs TCP.
            if peer in broken and self.address.startswith("ipc") and not self.is_closed(peer):
                connection.socket.disconnect(self._addresses[peer])
        return broken

    def disconnect(self) -> None:
        """Close all outgoing sockets for good. Frames that have not left yet are dropped."""
        self._is_stopped = True
        while self._outgoing:
            connection = self._outgoing.popitem()[1]
            connection.socket.disable_monitor()
            connection.socket.close()
            connection.monitor.close()

    def stop(self) -> None:
        """Wait for the thread to end, after `disconnect`. Hold no lock that `on_frame` needs."""
        self._context.term()

    def close_in_forked_child(self) -> None:
        """Close a forked child's copies of the TCP sockets, which would hide this rank's death."""
        port = self.address.rpartition(":")[2]
        with contextlib.suppress(OSError, psutil.Error), open(os.devnull) as nothing:
            for each in psutil.Process().net_connections("tcp") if port.isdecimal() else ():
                if each.laddr.port == int(port):
                    os.dup2(nothing.fileno(), each.fd, inheritable=False)

    def _connect(self, peer: int) -> _Connection:
        """Open the socket to a peer. Raises ZMQError if file descriptors are lacking."""
        with contextlib.ExitStack() as stack:
            socket = stack.enter_context(self._context.socket(zmq.PUSH))
            socket.plain_username, socket.plain_password = b"omnidist", self._token
            socket.ipv6 = "[" in self._addresses[peer]
            events = zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED
            name = f"inproc://{os.urandom(8).hex()}"
            monitor = stack.enter_context(socket.get_monitor_socket(events, name))
            socket.connect(self._addresses[peer])
            if self._outgoing.setdefault(peer, _Connection(socket, monitor)).socket is socket:
                stack.pop_all()  # Keep the socket, unless a signal handler has connected meanwhile.
        return self._outgoing[peer]

    def _receive_loop(
        self,
        on_frame: Callable[[memoryview], object],
        on_tick: Callable[[], object],
    ) -> None:
        poller, inbox, next_tick = zmq.Poller(), self._inbox, 0.0
        with (
            self._authenticator,
            inbox,
            contextlib.suppress(zmq.ContextTerminated),
            contextlib.ExitStack() as stack,
        ):
            # If this thread fails, say for lack of memory, end the waits for further frames.
            stack.callback(setattr, self, "_is_stopped", True)
            poller.register(self._authenticator, zmq.POLLIN)
            poller.register(inbox, zmq.POLLIN)
            while True:
                if self._authenticator in dict(poller.poll(int(_TICK_SECONDS * 1000))):
                    self._check_token()
                taken = 0  # Receive in batches, which saves polls.
                while taken < _BATCH_BYTES and int(inbox.get(_EVENTS)) & _POLLIN:
                    on_frame(frame := inbox.recv(0, False).buffer)
                    taken += len(frame) + 1024
                    del frame  # Free it now: it may be large, and the next may not come soon.
                if (now := time.monotonic()) >= next_tick:
                    next_tick = now + _TICK_SECONDS
                    on_tick()

    def _check_token(self) -> None:
        version, request, *_, password = self._authenticator.recv_multipart()
        status = b"200" if hmac.compare_digest(password, self._token) else b"400"
        self._authenticator.send_multipart([version, request, status, b"", b"", b""])
