"""Finds and ends a job's processes. It also runs as a script, to do so if the parent is killed.

It imports only the standard library, so that the script starts at once and stays small.
"""

import collections
import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable

_KILL_AFTER_SECONDS = 1  # from the first signal to SIGKILL; all must be gone within 2 s


def survivors(leaders: Collection[int], marker: str | None) -> list[int]:
    """Return the live processes in the `leaders`' sessions or process groups, or with `marker`.

    The marker, "NAME=value" in the environment, finds those that made a session; "" finds none.
    Outside Linux, `marker` is None, and the result is the live process groups, as negative ids.
    """
    if marker is None:
        return [-pid for pid in leaders if os.name == "posix" and send_signal([-pid], 0)]
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            is_ours = not {pid, os.getsid(pid), os.getpgid(pid)}.isdisjoint(leaders) or (
                marker and os.fsencode(marker) in _read(pid, "environ").split(b"\0")
            )
            if is_ours and _read(pid, "stat").rpartition(b")")[2][1:2] not in b"ZX":  # no zombie
                found.append(pid)
    return found


def _read(pid: int, name: str) -> bytes:
    """Return a file of the process, or b"" if it has gone. psutil takes too long to import."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""


def send_signal(pids: Iterable[int], number: int) -> bool:
    """Signal processes that may be gone already. Return whether any was there."""
    reached = False
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)
            reached = True
    return reached


def kill(pids: Iterable[int]) -> bool:
    return send_signal(pids, 9)  # Windows has no name for SIGKILL.


def terminate(find: Callable[[], list[int]]) -> bool:
    """End the processes that `find` returns, with SIGTERM first. Return whether there were any."""
    if has_found := send_signal(find(), signal.SIGTERM):
        wait_or_kill(find)
    return has_found


def wait_or_kill(find: Callable[[], list[int]]) -> None:
    """Wait for signalled processes to end, and kill those that do not."""
    if os.name != "posix":
        return  # On Windows the first signal kills.
    send_signal(find(), signal.SIGCONT)
    remaining = _wait_until_gone(find, _KILL_AFTER_SECONDS)
    # multiprocessing's tracker goes last: it removes the others' semaphores once they are gone.
    kill(pid for pid in remaining if b"resource_tracker" not in _read(pid, "cmdline"))
    for _ in range(10):  # A process may fork while we kill it.
        if not kill(_wait_until_gone(find, 0.2)):
            break


def _wait_until_gone(find: Callable[[], list[int]], seconds: float) -> list[int]:
    deadline = time.monotonic() + seconds
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


def main(parent: str, marker: str, *folders: str) -> None:
    """Read lines of the leaders' pids until the parent dies, then clean up after it."""

    def is_orphan() -> bool:
        return os.name == "posix" and os.getppid() != int(parent)

    for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2":
        if hasattr(signal, name):  # A scheduler sends these to every process of a job.
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    latest = collections.deque([b""], maxlen=1)  # Each line replaces the one before.
    lines = iter(os.fdopen(0, "rb").readline, b"")
    reader = threading.Thread(target=latest.extend, args=[lines], daemon=True)
    reader.start()
    # A forked child of the parent would keep the pipe open, so look at the parent too.
    while reader.is_alive() and not is_orphan():
        reader.join(0.2)
    reader.join(0.1)
    # The pipe closes before the children are orphans, and until then workers ignore SIGTERM.
    _wait_until_gone(lambda: [] if is_orphan() else [int(parent)], 0.5)
    leaders = list(map(int, latest[0].split()))
    if not terminate(lambda: survivors(leaders, marker or None)):
        send_signal(leaders, signal.SIGTERM)  # On Windows, `survivors` finds none.
    for path in folders:
        shutil.rmtree(path, ignore_errors=True)
    os._exit(0)  # The reader may still hold its file's lock, which a normal exit would need.


if __name__ == "__main__":
    main(*sys.argv[1:])
