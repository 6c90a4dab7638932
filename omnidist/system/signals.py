"""Turning SIGTERM and SIGUSR1 into a request to stop, which the training loop answers."""

import signal
import threading
import time
from types import FrameType

from omnidist.errors import OmnidistError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]

_ECHO_SECONDS = 1


def insists(number: int, earlier: dict[int, float]) -> bool:
    """Whether this is a second SIGTERM, and no mere echo: GNU timeout sends each signal twice."""
    now = time.monotonic()
    return number == signal.SIGTERM and now - earlier.get(number, now) > _ECHO_SECONDS


class StopSignals:
    def __init__(self) -> None:
        self.received: dict[int, float] = {}  # when each first came
        self._deferred: list[int] = []
        self._forking = threading.local()

    def defer(self, alone: bool) -> bool:
        """From now on, only take note of these signals. Return whether that is new.

        A process that is `alone` still ends on a second SIGTERM. A rank leaves that to its
        launcher, since it may get one signal from both the scheduler and the launcher.
        """
        if self._deferred:
            return False
        if threading.current_thread() is not threading.main_thread():
            raise OmnidistError("The first should_stop() must come from the main thread.")
        for number in STOP_SIGNALS:
            signal.signal(number, self._note_or_end if alone else self._note)
            self._deferred.append(number)
        return True

    def hold(self) -> None:
        """Across a fork. Otherwise our handler would swallow a signal meant to end the child."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._deferred)

    def release(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def restore_in_child(self) -> None:
        """An environment worker must still end when its rank terminates it."""
        for number in self._deferred:
            signal.signal(number, signal.SIG_DFL)
        self._deferred.clear()
        self.received.clear()
        self.release()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received.setdefault(number, time.monotonic())

    def _note_or_end(self, number: int, frame: FrameType | None) -> None:
        if insists(number, self.received):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._note(number, frame)
