"""Measures how long a wait has run, and paces its polls."""

import time

_LONGEST_STEP_SECONDS = 1.0


class RunningTime:
    """A stopwatch that stops while the process is suspended, so that Ctrl-Z uses up no deadline.

    Read it several times a second, since a long gap is taken for a suspension.
    """

    def __init__(self, seconds: float = 0.0):
        self._seconds, self._read_at = seconds, time.monotonic()

    def seconds(self) -> float:
        step = time.monotonic() - self._read_at
        self._read_at += step
        self._seconds += step if step < _LONGEST_STEP_SECONDS else _LONGEST_STEP_SECONDS / 10
        return self._seconds


def back_off(start: float, longest: float, shortest: float = 0.0) -> None:
    """Sleep between two polls, for a twentieth of the time since `start`, within these bounds."""
    time.sleep(min(shortest + (time.monotonic() - start) / 20, longest))
