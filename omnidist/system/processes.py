"""Identifies this machine, and lets its ranks see each other's state and Python stack.

Every Linux-only call in the package is guarded by this module's `LINUX`.
"""

import _thread
import contextlib
import ctypes
import faulthandler
import functools
import os
import queue
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from omnidist.system.lazy import psutil

# The variable lets the tests run the code for macOS and Windows on Linux.
LINUX = sys.platform == "linux" and "_OMNIDIST_NOT_LINUX" not in os.environ

LOOPBACK = "127.0.0.1"

_STACK_FILE = "omnidist-stack"
_SHOWN_STACKS, _SHOWN_FRAMES = 3, 8
# Real-time signals that request a stack dump, far from the numbers that libraries pick.
_DUMP_WITH_GIL, _DUMP_WITHOUT_GIL = 59, 60
# psutil's statuses, other than those of a running process:
_STATES = {"zombie": "gone", "dead": "gone", "stopped": "stopped", "tracing-stop": "stopped"}

# Linux's constants. Python lacks them if it was built for an old C library, as conda's is.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4
_PF_FORKNOEXEC = 0x40  # among the flags in /proc/self/stat

_PID_AT_IMPORT = os.getpid()


def machine_identity() -> str:
    """Return a string that is equal in processes that can share memory and use loopback."""
    parts = [socket.gethostname()]
    if LINUX:
        with contextlib.suppress(OSError):  # absent in some sandboxes; sharing is tested anyway
            parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return " ".join([*parts, namespace("net")])


def namespace(kind: str) -> str:
    try:
        return os.readlink(f"/proc/self/ns/{kind}") if LINUX else ""
    except OSError:
        return ""


def is_forked() -> bool:
    """Return whether this process is a forked copy of another, and so may lack threads that its
    libraries have started. The kernel's flag shows any fork. Where there is no such flag, the pid
    still shows a fork that came after omnidist was imported."""
    flags = 0
    if LINUX:
        with contextlib.suppress(OSError):
            flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return os.getpid() != _PID_AT_IMPORT or bool(flags & _PF_FORKNOEXEC)


def loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def has_memfd() -> bool:
    return LINUX and hasattr(_libc(), "memfd_create")


def create_memfd(name: str, fixed_length: int | None = None) -> int:
    """Create a memfd that only this user may open, and return its descriptor. Raises OSError."""
    if not has_memfd():
        raise OSError("it needs Linux, with glibc 2.27 or later")
    import fcntl  # not on Windows

    fd: int = _libc().memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    try:
        os.fchmod(fd, 0o600)
        if fixed_length is not None:
            os.ftruncate(fd, fixed_length)
            fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    except OSError:
        os.close(fd)
        raise
    return fd


class LocalPeer:
    """Another rank's process on this machine. Built from what its `expose_process` returned."""

    def __init__(self, exposed: Sequence[Any], is_alive: Callable[[], bool] | None = None):
        """`is_alive` overrides psutil, since a container or /proc's hidepid can hide a process."""
        self.pid, self._namespace, self._stack_dumper = exposed
        self._is_alive = is_alive
        self.can_be_monitored = bool(is_alive or self._process)

    @functools.cached_property
    def _process(self) -> Any:
        """The process as psutil sees it, which notices if a later one reuses the pid; or None."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid) if self._namespace == namespace("pid") else None
        return None

    def has_exited(self) -> bool:
        return not self._is_alive() if self._is_alive else self._state_from_psutil() == "gone"

    def state(self) -> str:
        """Return "running", "stopped" or "gone"."""
        if self.has_exited():
            return "gone"
        return "stopped" if self._state_from_psutil() == "stopped" else "running"

    def _state_from_psutil(self) -> str:
        try:
            if not (self._process and self._process.is_running()):
                return "gone"
            return _STATES.get(self._process.status(), "running")
        except psutil.NoSuchProcess:
            return "gone"
        except (OSError, psutil.Error):
            return "running"  # We may be out of descriptors, which says nothing of the peer.

    def frames(self) -> list[str]:
        """Return a line for each of the innermost few frames of the peer's main thread."""
        lines = self._stack().splitlines()[1:]
        return [each for each in lines if "rank_main.py" not in each][:_SHOWN_FRAMES]

    def _stack(self) -> str:
        """Return the peer's main thread's stack (a heading, then innermost frame first), or ""."""
        if not self._process or not self._stack_dumper:
            return ""
        fd, thread_id, main = self._stack_dumper
        path = f"/proc/{self.pid}/fd/{fd}"
        with contextlib.suppress(OSError):
            if _STACK_FILE not in os.readlink(path):
                return ""  # Another program has this pid, and our stack-dump signal would kill it.
            with open(path, errors="replace") as dump:
                dump.seek(0, os.SEEK_END)
                text = ""
                for number in _DUMP_WITH_GIL, _DUMP_WITHOUT_GIL:
                    if not text and not _libc().tgkill(self.pid, thread_id, number):
                        text = _read_dump(dump)
            found = re.search(rf"0x0*{main:x} .*\n(  .*\n)*", text)
            return found[0] if found else ""
        return ""


def describe_processes(by_rank: Mapping[int, LocalPeer]) -> list[str]:
    """Return lines that show the state, or else the stack, of each of the first few ranks."""
    lines = []
    for rank, peer in list(by_rank.items())[:_SHOWN_STACKS]:
        head = f"  rank {rank} (pid {peer.pid}) is"
        if (state := peer.state()) != "running":
            lines.append(f"{head} {state}.")
        elif frames := peer.frames():
            lines += [f"{head} here, innermost call first:", *(f"  {each}" for each in frames)]
    return lines


@functools.cache
def expose_process(pid: int) -> tuple[int, str, Sequence[int] | None]:
    """Let peers monitor this process, whose id is `pid`. Return what `LocalPeer` needs."""
    dumper = None
    if LINUX and hasattr(_libc(), "tgkill"):  # glibc 2.30
        with contextlib.suppress(OSError, RuntimeError):  # out of descriptors, or of threads
            fd, started = create_memfd(_STACK_FILE), queue.SimpleQueue[int]()
            faulthandler.register(_DUMP_WITHOUT_GIL, fd)
            _thread.start_new_thread(_dump_stacks_on_request, (fd, started))  # unseen by threading
            dumper = fd, started.get(), threading.main_thread().ident or 0
    return pid, namespace("pid"), dumper


def _dump_stacks_on_request(fd: int, started: "queue.SimpleQueue[int]") -> None:
    """Write all threads' stacks to `fd` whenever a peer sends this thread a dump signal.

    The signals go only to this thread, since in another they would end a native call with EINTR. A
    peer first sends `_DUMP_WITH_GIL`. If that gets no answer, native code is holding the GIL, so
    the stacks cannot change and are safe to read without it: the peer sends `_DUMP_WITHOUT_GIL`.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {_DUMP_WITHOUT_GIL})
    started.put(threading.get_native_id())
    while signal.sigwait([_DUMP_WITH_GIL]):
        faulthandler.dump_traceback(fd)


def _read_dump(dump: TextIO) -> str:
    text = ""
    for _ in range(20):
        time.sleep(0.02)
        more = dump.read()
        if text and not more:
            break
        text += more
    return text


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
