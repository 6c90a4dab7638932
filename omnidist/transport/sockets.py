"""Frames between ranks on ZeroMQ: in order, without a limit, and for this job alone."""

import contextlib
import hmac
import os
import threading
from collections.abc import Callable, Sequence

import psutil
import zmq

from omnidist.errors import OmnidistError
from omnidist.system.arguments import MAX_RANKS

_BATCH_BYTES = 256 << 10
_EVENTS, _POLLIN, _DONTWAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT)  # quicker
_GUARD = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether to let a connection in
_LOSSES = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED

SharedFrame = zmq.Frame


def share(data: bytearray) -> SharedFrame:
    """A copy that can be sent to any number of ranks without another."""
    return zmq.Frame(data, copy=True)


class Sockets:
    """One to listen on, and one to each rank that has been needed. For one thread at a time."""

    def __init__(self, token: str, host: str | None):
        """Listens on the address `host`, or with None for this user's processes on this machine.

        Raises OSError.
        """
        self._token = token.encode()
        self._addresses: Sequence[str] = ()
        self._outgoing: dict[int, tuple[zmq.Socket[bytes], zmq.Socket[bytes]]] = {}  # and monitors
        self._lost: set[int] = set()
        self._context = context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, 3 * MAX_RANKS + 2)
        # With no deadline for a handshake, which a rank that keeps the GIL would miss.
        for option in zmq.LINGER, zmq.SNDHWM, zmq.RCVHWM, zmq.HANDSHAKE_IVL:
            context.setsockopt(option, 0)
        try:
            self._guard, self._inbox = context.socket(zmq.REP), context.socket(zmq.PULL)
            self._guard.bind(_GUARD)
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
        take_in: Callable[[memoryview], object],
        ring: Callable[[], object],
    ) -> None:
        """A thread calls `take_in` with each frame, and `ring` after each batch of them."""
        self._addresses, calls = addresses, (take_in, ring)
        threading.Thread(target=self._serve, args=calls, name="omnidist-post", daemon=True).start()

    def put(self, peer: int, frame: bytearray | SharedFrame) -> None:
        """It never waits. A frame for a rank that is lost is dropped."""
        if peer not in self._lost:
            socket, _ = self._outgoing.get(peer) or self._connect(peer)
            try:
                # pyzmq lets go of uncopied memory at exit, before the last frames have left.
                socket.send(frame, _DONTWAIT, copy=not isinstance(frame, SharedFrame))
            except zmq.Again:
                self.give_up(peer)

    def connected(self) -> list[int]:
        return list(self._outgoing)

    def is_lost(self, peer: int) -> bool:
        """Whether the connection to it has ended, or was refused. The first call only connects."""
        if peer not in self._lost and (self._outgoing.get(peer) or self._connect(peer))[1].poll(0):
            self.give_up(peer)
        return peer in self._lost

    def give_up(self, peer: int) -> None:
        self._lost.add(peer)

    def disconnect(self) -> None:
        """For good. Frames that have not left yet are dropped."""
        self._lost.update(range(len(self._addresses)))
        while self._outgoing:
            socket, monitor = self._outgoing.popitem()[1]
            socket.disable_monitor()
            socket.close()
            monitor.close()

    def stop(self) -> None:
        """After `disconnect`. It waits for the thread, so hold nothing that `take_in` needs."""
        self._context.term()

    def disown(self) -> None:
        """In a forked child, whose copies of the sockets would hide this rank's death."""
        port = self.address.rpartition(":")[2]
        with contextlib.suppress(OSError, psutil.Error), open(os.devnull) as nothing:
            for each in psutil.Process().net_connections("tcp") if port.isdecimal() else ():
                if each.laddr.port == int(port):
                    os.dup2(nothing.fileno(), each.fd, inheritable=False)

    def _connect(self, peer: int) -> "tuple[zmq.Socket[bytes], zmq.Socket[bytes]]":
        with contextlib.ExitStack() as stack:
            try:
                socket = stack.enter_context(self._context.socket(zmq.PUSH))
                socket.plain_username, socket.plain_password = b"omnidist", self._token
                socket.reconnect_ivl = -1  # Frames could be lost in between.
                socket.ipv6 = "[" in self._addresses[peer]
                name = f"inproc://{os.urandom(8).hex()}"
                monitor = stack.enter_context(socket.get_monitor_socket(_LOSSES, name))
                socket.connect(self._addresses[peer])
            except zmq.ZMQError as error:
                raise OmnidistError(
                    f"This rank cannot connect to rank {peer} for messages: {error}. Each such "
                    "rank takes five descriptors; look at `ulimit -n`."
                ) from None
            if self._outgoing.setdefault(peer, (socket, monitor))[0] is socket:
                stack.pop_all()  # If not, a signal handler has connected in between.
        return self._outgoing[peer]

    def _serve(self, take_in: Callable[[memoryview], object], ring: Callable[[], object]) -> None:
        poller, inbox = zmq.Poller(), self._inbox
        with (
            self._guard,
            inbox,
            contextlib.suppress(zmq.ContextTerminated),
            contextlib.ExitStack() as stack,
        ):
            # If this thread fails, as for memory, no wait must go on for frames that cannot come.
            stack.callback(self._lost.update, range(len(self._addresses)))
            poller.register(self._guard, zmq.POLLIN)
            poller.register(inbox, zmq.POLLIN)
            while True:
                if self._guard in dict(poller.poll()):
                    self._check_token()
                # Several at a time: a thread that is woken for each would fight for the GIL.
                taken = 0
                while taken < _BATCH_BYTES and int(inbox.get(_EVENTS)) & _POLLIN:
                    take_in(frame := inbox.recv(0, False).buffer)
                    taken += len(frame) + 1024
                    del frame  # It may be long, and the next may be long in coming.
                ring()

    def _check_token(self) -> None:
        version, request, *_, password = self._guard.recv_multipart()
        status = b"200" if hmac.compare_digest(password, self._token) else b"400"
        self._guard.send_multipart([version, request, status, b"", b"", b""])
