"""Which signals this process has got, and turning two of them into a request to stop."""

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
USER_SIGNALS = _existing_signals("SIGUSR1", "SIGUSR2")  # They mean what the script makes of them.
JOB_SIGNALS = _existing_signals("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT") + USER_SIGNALS
KEYBOARD_SIGNALS = _existing_signals("SIGINT", "SIGQUIT")
SUSPEND_SIGNALS = _existing_signals("SIGTSTP")

_DUPLICATE_SECONDS = 1
_DATA_LOADER_MODULE = "torch.utils.data._utils.signal_handling"


def name_signal(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def is_second_sigterm(number: int, first_seen: Mapping[int, float]) -> bool:
    """Whether this is a second SIGTERM, and no mere echo: GNU timeout sends each signal twice."""
    now = time.monotonic()
    return number == signal.SIGTERM and now - first_seen.get(number, now) > _DUPLICATE_SECONDS


def has_handler(pid: int, number: int) -> bool | None:
    """Whether that process has a handler for the signal. None if the system does not say."""
    with contextlib.suppress(OSError, IndexError):
        mask = Path(f"/proc/{pid}/status").read_bytes().split(b"SigCgt:")[1].split()[0]
        return bool(int(mask, 16) >> (number - 1) & 1)
    return None


@contextlib.contextmanager
def temporary_handler(numbers: Iterable[int], handler: Handler) -> Iterator[None]:
    """In place of the present handlers. What is ignored, as under nohup, stays ignored."""
    with contextlib.ExitStack() as stack:
        for number in numbers if _is_main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def silence_data_loaders() -> None:
    """torch's raise wherever the script is when a signal kills a worker, even in its last save.
    From now on they do so only when asked for a batch."""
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
    def __init__(self) -> None:
        self._received: dict[int, float] = {}  # when each first came
        self._handlers: dict[int, Handler] = {}  # our latest
        self._log_fd: int | None = None  # a descriptor
        self._log_offset = 0  # bytes of it
        self._forking = threading.local()

    def start_logging(self, path: Path | None = None) -> None:
        """Have Python log, in a file, each signal that has a handler: whoever's that is."""
        if self._log_fd or os.name != "posix" or not _is_main_thread():
            return
        # Without a file we know only what our own handlers see.
        with contextlib.suppress(OSError), open(path, "a+b") if path else TemporaryFile() as file:
            self._log_fd = os.dup(file.fileno())
            os.set_blocking(self._log_fd, False)
            if (other_fd := signal.set_wakeup_fd(self._log_fd)) != -1:
                signal.set_wakeup_fd(other_fd)  # An event loop depends on it.

    def received(self) -> Mapping[int, float]:
        """The job's signals that have come, each with the time at which that was first seen."""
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
        """The signal that made one, or 0."""
        received = self.received()
        return next((number for number in STOP_SIGNALS if number in received), 0) if received else 0

    def are_deferred(self) -> bool:
        """Whether our handlers are in place. The script may have set its own since."""
        # The public function takes ten times as long, to make an enum.
        return all(_signal.getsignal(n) is self._handlers.get(n, self) for n in STOP_SIGNALS)

    def defer(self, on_signal: Callable[[int, bool], None]) -> None:
        """From now on these signals end nothing. `then` is told of each, and whether the script
        has a handler for it too."""
        if not _is_main_thread():
            if not self._handlers:
                raise OmnidistError("The first should_stop() must come from the main thread.")
            return
        self.start_logging()
        for number in STOP_SIGNALS:
            if (previous := signal.getsignal(number)) is not self._handlers.get(number, self):
                self._handlers[number] = self._make_handler(
                    previous if callable(previous) else None, on_signal
                )
                signal.signal(number, self._handlers[number])

    def block_before_fork(self) -> None:
        """Across a fork. Otherwise our handler would swallow a signal meant to end the child."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(self._handlers))

    def unblock_after_fork(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def restore_in_child(self) -> None:
        """An environment worker must still end when its rank terminates it."""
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
            # A later handler of the script's may be calling this one.
            on_signal(number, bool(previous) or signal.getsignal(number) is not handler)
            self.record(number)
            silence_data_loaders()
            if previous:
                with contextlib.suppress(SystemExit):  # The loop ends the script, after its save.
                    previous(number, frame)

        return handler


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
