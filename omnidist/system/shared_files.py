"""Passes an in-memory file (a memfd) to this user's other processes, on Linux.

The descriptor travels over an abstract Unix socket, which leaves nothing on disk. Unlike a path in
/proc, the socket also works between containers that share a network. Abstract sockets have no
permissions, so each end checks the other's user.
"""

import contextlib
import hashlib
import os
import socket
import struct
import weakref
from pathlib import Path

from omnidist.system import processes

_NOBODY = 65534  # Linux also reports this uid for any user that the user namespace does not map.


class SharedFile:
    """The descriptor of an in-memory file, closed when the last reference is dropped."""

    def __init__(self, fd: int):
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False

    @classmethod
    def create(cls, name: str, fixed_length: int | None = None) -> "SharedFile":
        """Create a file that only this user may open. Raises OSError."""
        return cls(processes.create_memfd(name, fixed_length))

    def lock_byte(self, byte: int) -> "SharedFile":
        """Lock a byte until this process dies or closes the file. Children inherit no lock."""
        import fcntl  # not on Windows

        fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        return self

    def is_byte_locked(self, byte: int) -> bool:
        """Return whether another process locks the byte. The test takes a shared lock and keeps
        it, so call this only after the byte's owner has called `lock_byte`."""
        import fcntl

        try:
            fcntl.lockf(self.fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, byte)
        except OSError:
            return True
        return False


class FileServer(contextlib.AbstractContextManager["FileServer"]):
    """Hands a file to each `FileRequest`, without blocking. Raises OSError if `name` is taken."""

    def __init__(self, name: str, file: SharedFile):
        self._file, self._listener = file, _bind(name)
        self._listener.listen()

    def serve(self) -> set[int]:
        """Answer the pending requests, and return the ranks that made them. Raises OSError."""
        served: set[int] = set()
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", self._file.fd)
        while True:
            try:
                sock, address = self._listener.accept()
            except BlockingIOError:
                return served
            with sock, contextlib.suppress(ConnectionError):  # The requester has given up.
                if _is_same_user(sock):
                    sock.sendmsg([b"."], [rights], socket.MSG_NOSIGNAL)
                    served.add(int(address.rpartition(b"/")[2]))

    def __exit__(self, *_: object) -> None:
        self._listener.close()


class FileRequest(contextlib.AbstractContextManager["FileRequest"]):
    """Fetches a `SharedFile` from the `FileServer` called `name`. Never blocks; raises OSError."""

    def __init__(self, name: str, rank: int):
        self._name, self._socket, self._is_connected = name, _bind(name, f"/{rank}"), False

    def poll(self) -> SharedFile | None:
        """Return the file, or None if it has not arrived yet. Raises OSError if it never will."""
        try:
            if not self._is_connected:
                self._socket.connect(_address(self._name))  # The server's backlog may be full.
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
    """Return the pid, uid and gid of the socket's other end. The pid is 0 if it is invisible."""
    return struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def is_supported() -> bool:
    """Return whether this user's processes can share files in memory on this machine."""
    return processes.has_memfd() and _is_known_user()


def _is_known_user() -> bool:
    every_user = [str(2**32 - 1)]
    return (
        os.geteuid() != _NOBODY or Path("/proc/self/uid_map").read_text().split()[2:] == every_user
    )


def _is_same_user(sock: socket.socket) -> bool:
    return credentials(sock)[1] == os.geteuid() and _is_known_user()


def _address(name: str, suffix: str = "") -> str:
    return f"\0omnidist-{hashlib.blake2b(os.fsencode(name), digest_size=16).hexdigest()}{suffix}"


def _bind(name: str, suffix: str = "") -> socket.socket:
    with contextlib.ExitStack() as stack:
        sock = stack.enter_context(socket.socket(socket.AF_UNIX))
        sock.dup().close()  # Test for a spare descriptor: a lack of it cannot be reported later.
        sock.setblocking(False)
        sock.bind(_address(name, suffix))
        stack.pop_all()
    return sock
