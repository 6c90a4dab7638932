"""Replaces a file atomically, and removes the temporary files that dead writers left."""

import contextlib
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable
from typing import IO

import psutil

from omnidist.errors import OmnidistError
from omnidist.system import processes

# The name holds the writer's host and process id. The first release's names lack the process id.
_TEMPORARY_NAME = re.compile(r"\.omnidist-([0-9a-f]{16})(?:-([0-9]{1,9}))?-[0-9a-f]{16}\.partial")
_ABANDONED_SECONDS = 3600


def replace(path: str | os.PathLike[str], fill: Callable[[IO[bytes]], None]) -> None:
    """Replace `path`, so that it holds either its old contents or all that `fill` wrote."""
    path = os.path.realpath(path)  # Replace a symbolic link's target, not the link.
    mode, folder = mode_of(path), os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    # Count each pid namespace as a host: a process id means nothing in another container.
    host = os.fsencode(processes.machine_identity() + processes.namespace("pid"))
    host_id = hashlib.sha256(host).hexdigest()[:16]
    with contextlib.suppress(OSError):  # A folder may be writable and not readable.
        _remove_abandoned_files(folder, host_id)
    name = f".omnidist-{host_id}-{os.getpid()}-{os.urandom(8).hex()}.partial"
    temporary = os.path.join(folder, name)
    try:
        with open(temporary, "x+b") as file:
            if mode is not None:
                with contextlib.suppress(OSError):  # Not every file system has permissions.
                    os.chmod(temporary, mode)
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    _flush_folder(folder)


def mode_of(path: str) -> int | None:
    """Return the file's permission bits, or None if there is no such file."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        raise OmnidistError("it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file")
    return stat.S_IMODE(mode)


def _remove_abandoned_files(folder: str, host_id: str) -> None:
    """Remove the temporary files of dead writers. A file lock would not show whether the writer is
    alive, since on many clusters a lock is visible only on its own host."""
    for match in filter(None, map(_TEMPORARY_NAME.fullmatch, os.listdir(folder))):
        temporary, pid = os.path.join(folder, match[0]), int(match[2] or 0)
        with contextlib.suppress(OSError):
            # A file with our own pid may be another thread's, or left by an earlier container.
            if match[1] == host_id and pid != os.getpid():
                is_dead = not psutil.pid_exists(pid)
            else:
                is_dead = time.time() - os.stat(temporary).st_mtime > _ABANDONED_SECONDS
            if is_dead:
                os.unlink(temporary)


def _flush_folder(folder: str) -> None:
    """Make the rename survive a power cut, if the system supports that."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
