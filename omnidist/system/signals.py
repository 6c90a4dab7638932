"""Turning SIGTERM and SIGUSR1 into a request to stop, which the training loop answers."""

import os
import signal
import threading
import time
from types import FrameType

from omnidist.errors import OmnidistError

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]

_ECHO_SECONDS = 1

_deferred: list[int] = []
_received: dict[int, float] = {}  # when each first came
_forking = threading.local()


def defer(alone: bool) -> bool:
    """From now on, only take note of these signals. Return whether that is new.

    A process that is `alone` still ends on a second SIGTERM. A rank leaves that to its launcher,
    since it may get one signal from both the scheduler and the launcher.
    """
    if _deferred:
        return False
    if threading.current_thread() is not threading.main_thread():
        raise OmnidistError("The first should_stop() must come from the main thread.")
    for number in STOP_SIGNALS:
        signal.signal(number, _note_or_end if alone else _note)
        _deferred.append(number)
    return True


def insists(number: int, earlier: dict[int, float]) -> bool:
    """Whether this is a second SIGTERM, and no mere echo: GNU timeout sends each signal twice."""
    now = time.monotonic()
    return number == signal.SIGTERM and now - earlier.get(number, now) > _ECHO_SECONDS


def stop_requested() -> bool:
    return bool(_received)


def _note(number: int, frame: FrameType | None) -> None:
    _received.setdefault(number, time.monotonic())


def _note_or_end(number: int, frame: FrameType | None) -> None:
    if insists(number, _received):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    _note(number, frame)


def _hold() -> None:
    """Across a fork. Otherwise our handler would swallow a signal meant to end the new child."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _deferred)


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_in_child() -> None:
    """An environment worker must still end when its rank terminates it."""
    for number in _deferred:
        signal.signal(number, signal.SIG_DFL)
    _deferred.clear()
    _received.clear()
    _release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_restore_in_child)
