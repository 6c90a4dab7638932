"""Receives the ranks' messages in the supervisor. Ranks send by `control/supervisor_link.py`."""

import contextlib
import hmac
import os
import pickle
import selectors
import socket
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from omnidist.control.supervisor_link import CHANNEL_FILE, NO_SIGPIPE
from omnidist.system import processes
from omnidist.system.threads import in_background


class Channel:
    """Listens for the ranks, without ever blocking on one.

    On Linux it uses an abstract socket, which opens no port and works on a full disk. That has no
    permissions, so it ignores any message that does not start with the job's secret.
    """

    def __init__(self, folder: Path, answers: dict[object, object]):
        """A rank that asks a question waits until that is a key of `answers`, which may change.

        An answer of bytes is a pickle already, so that all ranks can share one copy of a long one.
        """
        self.answers, self._secret = answers, os.urandom(16).hex().encode()
        name = f"omnidist-{os.urandom(16).hex()}"
        self.listener = socket.socket(socket.AF_UNIX if processes.LINUX else socket.AF_INET)
        self.listener.bind(f"\0{name}" if processes.LINUX else (processes.LOOPBACK, 0))
        self.listener.listen(socket.SOMAXCONN)
        self.listener.setblocking(False)
        address = name if processes.LINUX else self.listener.getsockname()[1]
        (folder / CHANNEL_FILE).write_text(f"{self._secret.decode()} {address}")
        self._incoming: dict[socket.socket, bytearray] = {}  # unfinished messages, oldest first
        self._questions: dict[socket.socket, object] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.listener, selectors.EVENT_READ)

    def wait(self, seconds: float) -> None:
        """Answer the questions that now have an answer, and sleep until a rank sends more."""
        for connection, question in list(self._questions.items()):
            if question in self.answers:
                del self._questions[connection]
                answer = self.answers[question]
                data = answer if isinstance(answer, bytes) else pickle.dumps(answer)
                in_background(partial(_send, connection, data))  # The rank may be stopped.
        self._selector.select(seconds)

    def receive(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the rank and the changes of each whole message, in the order of sending."""
        with contextlib.suppress(OSError):  # No connection is left, or no descriptor.
            while True:
                connection = self.listener.accept()[0]
                connection.setblocking(False)
                self._selector.register(connection, selectors.EVENT_READ)
                self._incoming[connection] = bytearray()
        for connection in filter(self._read_to_end, list(self._incoming)):
            self._selector.unregister(connection)
            data, question = self._incoming.pop(connection), None
            if self._has_secret(data):
                # A rank may have been killed halfway through.
                with contextlib.suppress(EOFError, pickle.UnpicklingError):
                    rank, question, changes = pickle.loads(memoryview(data)[len(self._secret) :])
                    yield rank, changes
            if question is None:
                connection.close()
            else:
                self._questions[connection] = question

    def has_open_connections(self) -> bool:
        return any(map(self._has_secret, self._incoming.values()))

    def close(self) -> None:
        self._selector.close()
        for each in self.listener, *self._incoming, *self._questions:
            each.close()

    def _read_to_end(self, connection: socket.socket) -> bool:
        """Read what has come, and return whether the message is over, or is a stranger's."""
        data = self._incoming[connection]
        with contextlib.suppress(ConnectionError):
            try:
                while more := connection.recv(1 << 20):
                    data += more
                    if len(data) >= len(self._secret) and not self._has_secret(data):
                        break
            except BlockingIOError:
                return False
        return True

    def _has_secret(self, data: bytearray) -> bool:
        return hmac.compare_digest(data[: len(self._secret)], self._secret)


def _send(connection: socket.socket, data: bytes) -> None:
    with connection, contextlib.suppress(OSError):
        connection.setblocking(True)
        connection.sendall(data, NO_SIGPIPE)
