"""What the processes around this one tell of its launcher, and the variables cannot."""

import contextlib
import socket

from omnidist.system import host
from omnidist.system.sharing import credentials


def launcher_at(fd: int | None) -> int:
    """The id of the process at the other end of an inherited socket, or 0."""
    if fd is not None and host.LINUX:
        with contextlib.suppress(OSError, OverflowError):
            link = socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_STREAM)
            with link:
                return credentials(link)[0]
    return 0
