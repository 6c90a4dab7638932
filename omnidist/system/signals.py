"""Records the signals that this process receives, and makes SIGTERM and SIGUSR1 request a stop."""

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryFile
from types import FrameType

from omnidist.errors import OmnidistError

Handler = Callable[[int, FrameType | None], object]


def _existing_signals(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


STOP_SIGNALS = _existing_signals("SIGTERM", "SIGUSR1")
USER_SIGNALS = _existing_signals("SIGUSR1", "SIGUSR2")  # The script decides what they mean.
JOB_SIGNALS = _existing_signals("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") + USER_SIGNALS
KEYBOARD_SIGNALS = _existing_signals("SIGINT", "SIGQUIT")
SUSPEND_SIGNALS = _existing_signals("SIGTSTP")

_DUPLICATE_SECONDS = 1  # GNU timeout sends each signal twice. Within this time, two count as one.
_DATA_LOADER_MODULE = "torch.utils.data._utils.signal_handling"


def name_signal(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def describe_killing(number: int) -> str:
    name = name_signal(number)
    hint = " If nobody sent that, the system ran out of memory." if name == "SIGKILL" else ""
    return f"was killed by {name}.{hint}"


def is_second_sigterm(number: int, first_seen: Mapping[int, float]) -> bool:
    """Return whether this signal is a SIGTERM that deliberately repeats an earlier one."""
    now = time.monotonic()
    return number == signal.SIGTERM and now - first_seen.get(number, now) > _DUPLICATE_SECONDS


def has_handler(pid: int, number: int) -> bool | None:
    """Return whether a process handles the signal, or None if the system does not say."""
    with contextlib.suppress(OSError, IndexError):
        mask = Path(f"/proc/{pid}/status").read_bytes().split(b"SigCgt:")[1].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return None


@contextlib.contextmanager
def temporary_handler(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    """Install `handler` for the block. A signal that is ignored, as under nohup, stays so."""
    with contextlib.ExitStack() as stack:
        for number in numbers if _is_main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block has ended."""
    caught: list[int] = []
    try:
        with temporary_handler([signal.SIGINT], lambda number, _: caught.append(number)):
            yield
    finally:
        if caught:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """Block signals in this thread. A process that it starts meanwhile has them blocked too."""
    with contextlib.ExitStack() as stack:
        if os.name == "posix":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def silence_data_loaders() -> None:
    """Stop torch's SIGCHLD handler from raising when a signal kills a DataLoader's worker.

    That handler would raise at any line of the script, even during the final checkpoint. After this
    call, a DataLoader raises only when it is asked for a batch.
    """
    for number in _existing_signals("SIGCHLD") if _is_main_thread() else ():
        previous = signal.getsignal(number)
        if callable(previous) and getattr(previous, "__module__", None) == _DATA_LOADER_MODULE:
            signal.signal(number, _silenced(previous))


def _silenced(previous: Handler) -> Handler:
    def handler(number: int, frame: FrameType | None) -> None:
        with contextlib.suppress(RuntimeError):
            previous(number, frame)

    return handler


class Signals:
    """The signals that this process has received, and the handlers behind `should_stop`."""

    def __init__(self) -> None:
        self._received: dict[int, float] = {}  # when each signal was first seen
        self._handlers: dict[int, Handler] = {}  # our latest handler for each signal
        self._log_fd: int | None = None  # a file with one byte for each signal received
        self._log_offset = 0  # how much of that file has been read
        self._forking = threading.local()

    def start_logging(self, path: Path | None = None) -> None:
        """Have Python log each handled signal to a file, whoever installed the handler."""
        if self._log_fd or os.name != "posix" or not _is_main_thread():
            return
        # If the file cannot be opened, only the signals that our own handlers see are recorded.
        with contextlib.suppress(OSError), open(path, "a+b") if path else TemporaryFile() as file:
            self._log_fd = os.dup(file.fileno())
            os.set_blocking(self._log_fd, False)
            if (other_fd := signal.set_wakeup_fd(self._log_fd)) != -1:
                signal.set_wakeup_fd(other_fd)  # Restore it, since an event loop depends on it.

    def received(self) -> Mapping[int, float]:
        """Return the `JOB_SIGNALS` received so far, each with the time it was first seen."""
        while self._log_fd and (numbers := os.pread(self._log_fd, 4096, self._log_offset)):
            self._log_offset += len(numbers)
            for number in set(numbers).intersection(JOB_SIGNALS):
                self.record(number)
        return self._received

    def record(self, number: int) -> None:
        self._received.setdefault(number, time.monotonic())

    def clear(self) -> None:
        self.received()
        self._received.clear()

    def stop_signal(self) -> int:
        """Return the signal that asked this process to stop, or 0."""
        received = self.received()
        return next((number for number in STOP_SIGNALS if number in received), 0) if received else 0

    def are_deferred(self) -> bool:
        """Return whether `defer`'s handlers are installed. The script may have replaced them."""
        # The public `signal.getsignal` takes ten times as long, because it makes an enum.
        return all(_signal.getsignal(n) is self._handlers.get(n, self) for n in STOP_SIGNALS)

    def defer(self, on_signal: Callable[[int, bool], None]) -> None:
        """Make the `STOP_SIGNALS` request a stop instead of ending the process.

        `on_signal` gets each signal's number, and whether the script has a handler for it too.
        """
        if not _is_main_thread():
            if not self._handlers:
                raise OmnidistError("The first should_stop() must come from the main thread.")
            return
        self.start_logging()
        for number in STOP_SIGNALS:
            if (previous := signal.getsignal(number)) is not self._handlers.get(number, self):
                chained = previous if callable(previous) else None
                self.install([number], self._make_handler(chained, on_signal))

    def install(self, numbers: Iterable[int], handler: Handler) -> None:
        """Install a handler that this process's forked children do not inherit."""
        for number in numbers:
            self._handlers[number] = handler
            signal.signal(number, handler)

    def block_before_fork(self) -> None:
        """Block the stop signals over `os.fork`, or our handler could swallow one for the child."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(self._handlers))

    def unblock_after_fork(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def restore_in_child(self) -> None:
        """Restore the default handlers, so that a rank can still terminate its forked workers."""
        for number in self._handlers:
            signal.signal(number, signal.SIG_DFL)
        if self._log_fd and (other_fd := signal.set_wakeup_fd(-1)) != self._log_fd:
            signal.set_wakeup_fd(other_fd)
        self._received, self._handlers, self._log_fd, self._log_offset = {}, {}, None, 0
        self.unblock_after_fork()

    def _make_handler(
        self, previous: Handler | None, on_signal: Callable[[int, bool], None]
    ) -> Handler:
        def handler(number: int, frame: FrameType | None) -> None:
            # The script may have installed a handler after ours, which is calling this one.
            on_signal(number, bool(previous) or signal.getsignal(number) is not handler)
            self.record(number)
            silence_data_loaders()
            if previous:
                with contextlib.suppress(SystemExit):  # Let the training loop save before it exits.
                    previous(number, frame)

        return handler


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
