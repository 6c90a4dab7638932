"""Measures time, leaving out any while the process is suspended: Ctrl-Z uses up no deadline."""

import time

_LONGEST_STEP_SECONDS = 1.0


class RunningTime:
    """A stopwatch. Read it several times a second: a long gap is taken for a suspension."""

    def __init__(self, seconds: float = 0.0):
        self._seconds, self._read_at = seconds, time.monotonic()

    def seconds(self) -> float:
        step = time.monotonic() - self._read_at
        self._read_at += step
        self._seconds += step if step < _LONGEST_STEP_SECONDS else _LONGEST_STEP_SECONDS / 10
        return self._seconds
