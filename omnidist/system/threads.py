"""Runs a blocking call in a daemon thread, so that the caller can keep a deadline."""

import threading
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
