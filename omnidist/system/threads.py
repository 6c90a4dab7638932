"""Keeps blocking calls and destructors from holding up the calling thread."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(function: Callable[[], T]) -> "Future[T]":
    """Start `function` in a thread. Some torch calls block silently for hours, ignoring Ctrl-C."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="omnidist", daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread at exit.
        run()
    return future


def repeat_in_background(step: Callable[[], bool], seconds: float) -> None:
    """Call `step` in a daemon thread, with these pauses, for as long as it returns True."""

    def run() -> None:
        while step():
            time.sleep(seconds)

    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit.
        threading.Thread(target=run, name="omnidist-heartbeat", daemon=True).start()


def leak(*objects: object) -> None:
    """Keep these objects' destructors from running: they would wait for lost threads or peers."""
    for item in objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
