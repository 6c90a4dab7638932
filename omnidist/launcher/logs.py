"""Implements `log_dir`, by putting a log forwarder process between the ranks and the terminal.

A parent that was given `log_dir` starts one forwarder for all ranks; otherwise each starts its own.
"""

import contextlib
import ctypes
import io
import os
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from omnidist.cluster.detect import JOB_VARIABLE
from omnidist.cluster.roles import is_spawning
from omnidist.control.supervisor_link import NO_SIGPIPE
from omnidist.errors import LaunchError
from omnidist.launcher import command, log_forwarder
from omnidist.runtime.process import process
from omnidist.system import processes
from omnidist.system.arguments import check_path

TOKEN_VARIABLE = "_OMNIDIST_LOG_TOKEN"  # not empty if the parent has started a forwarder
# Python and C's stdio buffer output to a pipe, so a rank that is killed would lose that output.
UNBUFFERED = {"PYTHONUNBUFFERED": "1"}

DRAIN_SECONDS = 5  # The wait is limited, as a pager may stop reading. The forwarder then goes on.
_IONBF = 2


def check_log_dir(log_dir: object) -> Path | None:
    if log_dir is None:
        return None
    path = Path(os.path.expanduser(check_path("log_dir", log_dir)))
    if os.name != "posix":
        raise LaunchError("log_dir does not work on Windows. Leave it out there.")
    return path.absolute()


def make_log(log_dir: Path, rank: int) -> Path:
    path = log_dir / f"rank{rank}.log"
    try:
        log_dir.mkdir(parents=True, exist_ok=True)
        os.close(log_forwarder.open_log(path))
    except OSError as error:
        why = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise LaunchError(f"log_dir cannot be used: {path} cannot be written ({why}).") from None
    return path


def append(path: Path, text: str) -> None:
    """Add the parent's lines to a log. Errors are ignored, since the forwarder reports them."""
    start = b""
    with contextlib.suppress(OSError):
        if path.stat().st_size:
            with open(path, "rb") as file:
                file.seek(-1, os.SEEK_END)
                start = b"" if file.read(1) == b"\n" else b"\n"
    with contextlib.suppress(OSError), open(log_forwarder.open_log(path), "wb") as log:
        log.write(start + text.encode(errors="backslashreplace") + b"\n")


class LogForwarder:
    """Starts and controls the process that runs `log_forwarder.py`."""

    def __init__(
        self,
        logs: Mapping[int, Path],
        terminals: Iterable[int | None] = (None, None),
        held: Iterable[int] = (),
    ):
        """Copy each rank's output to `logs[rank]` and to `terminals` (by default our stdout and
        stderr). The forwarder keeps the `held` descriptors open for as long as it lives."""
        # If this process has a forwarder itself, bypass that, or it would label the lines again.
        own = _own_logs.get(os.getpid())
        ours = {fd: fd for fd in _standard_streams()} | (own.terminals if own else {})
        out, err = (
            ours.get(stream, subprocess.DEVNULL) if fd is None else fd
            for fd, stream in zip(terminals, (1, 2), strict=True)
        )
        # If stdout and stderr go to one file, use one pipe for both, to keep their lines in order.
        is_same_file = min(out, err) >= 0 and os.path.sameopenfile(out, err)
        self.token = os.urandom(16).hex()
        self.pipes: dict[int, list[int]] = {}  # write ends by rank: stdout first, stderr last
        self._control, forwarders_end = socket.socketpair()
        with contextlib.ExitStack() as stack:
            stack.push(lambda kind, *_: self.close() if kind else None)
            with forwarders_end:
                sources = [_move_above_stderr(forwarders_end.detach())]
            stack.callback(_close, sources)
            arguments = [self.token, str(sources[0])]
            for rank, path in logs.items():
                for target in (1,) if is_same_file else (1, 2):
                    source, end = map(_move_above_stderr, os.pipe())
                    sources.append(source)
                    self.pipes.setdefault(rank, []).append(end)
                    arguments.append(f"{rank}:{source}:{target}:{path}")
            status = subprocess.call(
                [sys.executable, "-I", "-S", log_forwarder.__file__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                pass_fds=[*sources, *held],
                start_new_session=True,
                # Hide the forwarder from the job's reaper, so it can write the last output.
                env={name: value for name, value in os.environ.items() if name != JOB_VARIABLE},
            )
            if status:
                raise OSError(f"the process that writes them exited with status {status}")

    def drain(self) -> None:
        """Wait until what has been printed so far is in the logs, and on the terminal."""
        self.close_pipes()
        with self._control, contextlib.suppress(OSError):
            self._control.settimeout(DRAIN_SECONDS)
            self._control.send(b"?", NO_SIGPIPE)
            self._control.recv(1)

    def close_pipes(self) -> None:
        while self.pipes:
            _close(self.pipes.popitem()[1])

    def close(self) -> None:
        self.close_pipes()
        self._control.close()


@dataclass
class _OwnLog:
    log_dir: Path  # the folder that the script last asked for
    token: str
    fds: list[int]  # pipes to the forwarder, which stay valid if the script redirects its output
    forwarder: LogForwarder | None = None  # None if the parent started the forwarder
    terminals: dict[int, int] = field(default_factory=dict)  # copies of the original fds 1 and 2


_own_logs: dict[int, _OwnLog] = {}  # by process id, since a child made by os.fork is not the rank
_parents_pipes: list[int] = []


def log_this_process(log_dir: Path, rank: int) -> None:
    """Log this process's output from now on. A later call with another folder moves the log."""
    if is_spawning():
        return  # A spawned worker is importing the script. It already prints to its parent's log.
    own = _own_logs.get(os.getpid())
    if own and own.log_dir == log_dir:
        return
    if not own and _parents_pipes and process.supervisor_link.is_connected:
        # The parent made this same call. Keep the parent's folder: its name may include the time.
        _own_logs[os.getpid()] = _OwnLog(log_dir, os.environ[TOKEN_VARIABLE], _parents_pipes[:])
        return
    path = make_log(log_dir, rank)
    flush()
    if own:
        own.log_dir = log_dir
        for fd in own.fds:
            log_forwarder.write(fd, log_forwarder.request_to_move(own.token, path))
    else:
        _own_logs[os.getpid()] = _start_own_forwarder(rank, path)
    process.supervisor_link.report(log=path)


def keep_parents_pipes() -> None:
    """Duplicate the pipes to the parent's forwarder, before the rank's script can redirect them."""
    if os.environ.get(TOKEN_VARIABLE):
        with contextlib.suppress(OSError):
            _parents_pipes.extend(map(os.dup, (1, 2)))


def at_exit() -> None:
    """Drain this process's own forwarder, before a launcher kills it or a shell shows a prompt."""
    if (own := _own_logs.get(os.getpid())) and own.forwarder:
        flush()
        own.forwarder.drain()


def _start_own_forwarder(rank: int, path: Path) -> _OwnLog:
    held = []
    try:
        if process.supervisor_link.is_connected:  # The parent waits until this is closed.
            held.append(_move_above_stderr(process.supervisor_link.connect().detach()))
        forwarder = LogForwarder({rank: path}, held=held)
    except OSError as error:
        raise LaunchError(f"the logs cannot start: {error}") from None
    finally:
        _close(held)
    pipes = forwarder.pipes.pop(rank)
    terminals = {fd: _move_above_stderr(os.dup(fd)) for fd in _standard_streams()}
    for fd in terminals:
        os.dup2(pipes[0 if fd == 1 else -1], fd)
    os.environ.update(UNBUFFERED)
    if isinstance(sys.__stdout__, io.TextIOWrapper) and not command.is_unbuffered():
        with contextlib.suppress(OSError, ValueError):
            sys.__stdout__.reconfigure(line_buffering=True)
    if processes.LINUX:  # Unbuffer C's stdout: it is too late for PYTHONUNBUFFERED to do so.
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _IONBF, ctypes.c_size_t(0))
    return _OwnLog(path.parent, forwarder.token, pipes, forwarder, terminals)


def _standard_streams() -> list[int]:
    """Return fds 1 and 2, except one that was closed at start-up and may have been reused."""
    return [fd for fd, stream in ((1, sys.__stdout__), (2, sys.__stderr__)) if stream]


def _move_above_stderr(fd: int) -> int:
    """Renumber a descriptor above 2, where a child's standard streams cannot overwrite it."""
    if fd > 2:
        return fd
    try:
        return _move_above_stderr(os.dup(fd))
    finally:
        os.close(fd)


def _close(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def flush() -> None:
    for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()  # type: ignore[union-attr]
