"""Passing a file in memory to this user's other processes, on Linux.

The descriptor travels over an abstract socket. That leaves nothing on disk, and unlike /proc it
reaches into other containers, if they share the network. Such sockets have no permissions, so both
ends check the user.
"""

import contextlib
import hashlib
import os
import socket
import struct
import weakref
from pathlib import Path

from omnidist.system import processes

_NOBODY = 65534  # also stands for every user whom this user namespace does not know


class SharedFile:
    """It closes with its last reference."""

    def __init__(self, fd: int):
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False

    @classmethod
    def create(cls, name: str, fixed_length: int | None = None) -> "SharedFile":
        """Raises OSError."""
        return cls(processes.create_memfd(name, fixed_length))

    def lock_byte(self, byte: int) -> "SharedFile":
        """Lock a byte until this process dies or closes the file. Children do not inherit that."""
        import fcntl  # not on Windows

        fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        return self

    def is_byte_locked(self, byte: int) -> bool:
        """By another process. If it is not, it cannot be any more."""
        import fcntl

        try:
            fcntl.lockf(self.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, byte)
        except OSError:
            return True
        return False


class FileServer(contextlib.AbstractContextManager["FileServer"]):
    """The end that has the file. It never waits."""

    def __init__(self, name: str, file: SharedFile):
        """Raises OSError if the name is taken."""
        self._file, self._listener = file, _bind(name)
        self._listener.listen()

    def serve(self) -> set[int]:
        """Answer the requests that have come, and return their ranks. Raises OSError."""
        served: set[int] = set()
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", self._file.fd)
        while True:
            try:
                sock, address = self._listener.accept()
            except BlockingIOError:
                return served
            with sock, contextlib.suppress(ConnectionError):  # It has given up.
                if _is_same_user(sock):
                    sock.sendmsg([b"."], [rights], socket.MSG_NOSIGNAL)
                    served.add(int(address.rpartition(b"/")[2]))

    def __exit__(self, *_: object) -> None:
        self._listener.close()


class FileRequest(contextlib.AbstractContextManager["FileRequest"]):
    """The end that wants it. It never waits either."""

    def __init__(self, name: str, rank: int):
        """Raises OSError."""
        self._name, self._socket, self._is_connected = name, _bind(name, f"/{rank}"), False

    def poll(self) -> SharedFile | None:
        """Ask for it, and give None until it has come. Raises OSError if it will not."""
        try:
            if not self._is_connected:
                self._socket.connect(_address(self._name))  # The queue there may be full just now.
                if not _is_same_user(self._socket):
                    raise PermissionError("the shared memory may be another user's")
                self._is_connected = True
            fds = socket.recv_fds(self._socket, 1, 1)[1]
        except BlockingIOError:
            return None
        if not fds:
            raise OSError("the shared memory was withheld, or this rank is out of descriptors")
        os.set_inheritable(fds[0], False)
        return SharedFile(fds[0])

    def __exit__(self, *_: object) -> None:
        self._socket.close()


def credentials(sock: socket.socket) -> tuple[int, ...]:
    """The process, user and group at the other end. The process is 0 if it is out of sight."""
    return struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def _is_same_user(sock: socket.socket) -> bool:
    user = credentials(sock)[1]
    if user == _NOBODY and Path("/proc/self/uid_map").read_text().split()[2:] != [str(2**32 - 1)]:
        return False
    return user == os.geteuid()


def _address(name: str, suffix: str = "") -> str:
    return f"\0omnidist-{hashlib.blake2b(os.fsencode(name), digest_size=16).hexdigest()}{suffix}"


def _bind(name: str, suffix: str = "") -> socket.socket:
    with contextlib.ExitStack() as stack:
        sock = stack.enter_context(socket.socket(socket.AF_UNIX))
        sock.dup().close()  # Either end needs one more descriptor later, and could not say so then.
        sock.setblocking(False)
        sock.bind(_address(name, suffix))
        stack.pop_all()
    return sock
