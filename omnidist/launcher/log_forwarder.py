"""This script copies the ranks' output from pipes to their logs and, labelled, to the terminal.

It is a separate process, so that it outlives a killed rank or parent and does not need their GIL.
It ends only when all writers have closed the pipes, so a server that outlives its rank can print.
It imports nothing of omnidist, and so no torch: it starts at once and stays small.
"""

import contextlib
import os
import re
import select
import selectors
import signal
import sys
import time

_HOLD_SECONDS = 0.1  # the wait for the rest of a line, which may be a prompt or a progress bar
_MAX_BYTES = 1 << 20  # the limit of one read (enough to empty a pipe), and of an unfinished line
# These find where a label goes. One combined pattern, with no literal start, is many times slower.
_LINE_STARTS = {b"\n": re.compile(rb"\n(?=[^\r])"), b"\r": re.compile(rb"\r(?=[^\r\n])")}


def open_log(path: str | bytes | os.PathLike[str]) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)


def request_to_move(token: str, path: os.PathLike[str]) -> bytes:
    """Return the bytes that, written to a rank's pipe, send its later output to another log."""
    return b"\0%s%s\0" % (token.encode(), os.fsencode(path))


def write(fd: int, data: bytes) -> None:
    """Write whole lines, in pieces that a pipe takes atomically, as other processes share `fd`."""
    start = 0
    while start < len(data):
        end = start + select.PIPE_BUF
        if end < len(data):
            end = data.rfind(b"\n", start, end) + 1 or end
        try:
            start += os.write(fd, data[start:end])
        except BlockingIOError:  # Some program has left the terminal non-blocking.
            time.sleep(0.01)


class _Terminal:
    """Labels the ranks' lines on this process's stdout or stderr, and keeps them from mixing."""

    def __init__(self, fd: int):
        self.fd = fd
        self.first_error: OSError | None = None
        self._writer: _Stream | None = None  # the output whose line on the terminal is unfinished
        self._is_redrawn = False  # That line has had a carriage return.
        self._is_at_start = True  # The cursor is at the start of that line.

    def show(self, stream: "_Stream", text: bytes) -> None:
        if self._writer not in (None, stream):
            if self._is_redrawn and text.startswith(b"\r"):  # Progress bars share one line.
                self._writer = None
            else:
                self.end_line()
        if not self._writer and stream.is_mid_line:  # end_line has already ended its line.
            text = text.removeprefix(b"\n")
        stream.is_mid_line = bool(text) and not text.endswith(b"\n")
        if not text:
            return
        # Prepend a byte that tells the patterns where the cursor is. That byte is not written.
        labelled = (b"\n" if not self._writer else b"\r" if self._is_at_start else b" ") + text
        for mark, pattern in _LINE_STARTS.items():
            labelled = pattern.sub(mark + stream.label, labelled)
        self._write(labelled[1:])
        _, newline, last = text.rpartition(b"\n")
        self._is_redrawn = b"\r" in last or (self._is_redrawn and not newline)
        self._writer, self._is_at_start = stream if last else None, last.endswith(b"\r")

    def end_line(self) -> None:
        if self._writer:
            self._write(b"\n")
        self._writer, self._is_redrawn = None, False

    def _write(self, data: bytes) -> None:
        try:
            write(self.fd, data)
        except OSError as error:
            self.first_error = self.first_error or error


class _Stream:
    """Holds the log file and the unfinished line of one rank's stdout or stderr pipe."""

    def __init__(self, rank: int, terminal: _Terminal, path: bytes):
        self.label, self.terminal = b"[rank %d] " % rank, terminal
        self.path, self.log = path, open_log(path)
        self.is_mid_line = False
        self.held = bytearray()  # an unfinished line
        self.flush_at = 0.0  # when to show that line anyway

    def show(self, data: bytes) -> None:
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self.held += lines + newline
            self.flush()
        if not self.held:
            self.flush_at = time.monotonic() + _HOLD_SECONDS
        self.held += rest
        if len(self.held) >= _MAX_BYTES:
            self.flush()

    def flush(self) -> None:
        if self.held:
            self.terminal.show(self, bytes(self.held))
            self.held.clear()


class _Forwarder:
    def __init__(self, token: str, control: int, pipes: list[str]):
        self._terminals = {fd: _Terminal(fd) for fd in (1, 2)}
        self._move_request = re.compile(rb"\x00%s([^\x00]+)\x00" % token.encode())
        self._control = control
        self._streams: dict[int, _Stream] = {}
        self._warned: set[object] = set()
        self._selector = selectors.PollSelector()
        for pipe in pipes:
            rank, source, target, path = pipe.split(":", 3)
            terminal = self._terminals[int(target)]
            self._streams[int(source)] = _Stream(int(rank), terminal, os.fsencode(path))
        for fd in *self._streams, control:
            os.set_blocking(fd, False)
            self._selector.register(fd, selectors.EVENT_READ)

    def run(self) -> None:
        while self._streams:
            deadlines = [stream.flush_at for stream in self._streams.values() if stream.held]
            ready = self._selector.select(min(deadlines) - time.monotonic() if deadlines else None)
            now = time.monotonic()  # before writing, so that a slow write cannot time a line out
            for key, _ in ready:
                if key.fd == self._control:
                    self._answer_flush_request()
                elif key.fd in self._streams:
                    self._copy(key.fd)
            for stream in self._streams.values():
                if stream.flush_at <= now:
                    stream.flush()
            self._warn_of_terminal_errors()
        self._flush_all()

    def _answer_flush_request(self) -> None:
        """Write out all output so far, then echo the byte that `LogForwarder.drain` sent."""
        try:
            request = os.read(self._control, 1)
        except OSError:
            request = b""
        if not request:
            self._selector.unregister(self._control)
            return
        self._flush_all()
        if self._streams:  # Otherwise this process exits, and that ends the wait in `drain` too.
            with contextlib.suppress(OSError):
                os.write(self._control, request)

    def _flush_all(self) -> None:
        for fd, stream in list(self._streams.items()):
            self._copy(fd)
            stream.flush()
        self._warn_of_terminal_errors()
        for terminal in self._terminals.values():
            terminal.end_line()

    def _copy(self, fd: int) -> None:
        stream = self._streams[fd]
        try:
            data = os.read(fd, _MAX_BYTES)
        except BlockingIOError:
            return
        for index, part in enumerate(self._move_request.split(data)):
            if index % 2:
                self._move_log(stream, part)
            else:
                self._log(stream, part)
                stream.show(part)
        if not data:
            stream.flush()
            self._warn_of_terminal_errors()
            self._selector.unregister(fd)
            del self._streams[fd]

    def _move_log(self, stream: _Stream, path: bytes) -> None:
        try:
            earlier, stream.log, stream.path = stream.log, open_log(path), path
            os.close(earlier)
        except OSError as error:
            self._warn_of_log_error(path, error)

    def _log(self, stream: _Stream, data: bytes) -> None:
        try:
            write(stream.log, data)
        except OSError as error:  # Keep the log open: the disk may have room again later.
            self._warn_of_log_error(stream.path, error)

    def _warn_of_log_error(self, path: bytes, error: OSError) -> None:
        text = f"cannot write {os.fsdecode(path)} ({error.strerror}), so it will lack output"
        self._warn_once(path, f"{text}. The job goes on.")

    def _warn_of_terminal_errors(self) -> None:
        for name, terminal in zip(("stdout", "stderr"), self._terminals.values(), strict=True):
            if terminal.first_error and name not in self._warned:
                text = f"cannot write to {name} ({terminal.first_error.strerror})"
                line = self._warn_once(name, f"{text}. The job goes on, and so do its logs.")
                for stream in {each.path: each for each in self._streams.values()}.values():
                    self._log(stream, line)

    def _warn_once(self, subject: object, text: str) -> bytes:
        line = os.fsencode(f"omnidist: {text}\n")
        if subject not in self._warned:
            self._warned.add(subject)
            for terminal in self._terminals.values():
                terminal.end_line()
            with contextlib.suppress(OSError):
                write(2, line)
        return line


def main(token: str, control: str, *pipes: str) -> None:
    """Start forwarding. Each pipe is "<rank>:<pipe's fd>:<terminal's fd>:<log's path>"."""
    for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2":
        signal.signal(getattr(signal, name), signal.SIG_IGN)  # A scheduler signals every process.
    forwarder = _Forwarder(token, int(control), list(pipes))
    os.chdir("/")
    # This process exits to signal that it is ready. Its child does the work, so that the user's
    # script has no extra child process to wait for or to kill.
    if not os.fork():
        forwarder.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
