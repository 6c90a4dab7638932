"""Tracks whether this rank is failing, so that its peers never take a failure for a finish."""

import queue
import sys
import threading
from collections.abc import Callable, Container
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from omnidist.control.exception_chain import describe_failure
from omnidist.control.status import Cause
from omnidist.control.supervisor_link import RankError

if TYPE_CHECKING:  # Until a process joins a job, it does not need this.
    from omnidist.control.failure_detector import FailureDetector

Action = Callable[[], object]


class ThreadError(NamedTuple):
    """An exception that has ended one of this rank's threads."""

    name: str
    report: RankError
    calls: int  # `Process.calls` at the time


class PendingFailure(NamedTuple):
    """An exception that a thread was handling, and from which it may yet recover."""

    thread: int  # its ident
    description: str  # as `Failures.describe` gave it
    if_recovered: Action | None
    if_failed: Action | None


class Failures:
    """Holds how this rank's script and threads have failed, and what they may yet recover from."""

    def __init__(self, calls_so_far: Callable[[], int]):
        self._calls_so_far = calls_so_far
        self.of_script = ""  # how the script's end was a failure, such as "has failed with X"
        self.of_thread: ThreadError | None = None  # the latest
        self.pending: list[PendingFailure] = []

    def describe(self) -> str:
        """Return how this rank is failing, as in "has failed with KeyError", or "" if it is not.

        An exception that is being handled counts, since the caller may be a `finally` block.
        """
        fatal = self.fatal_thread_error()
        in_thread = f"has failed with {fatal.name} in a thread" if fatal else ""
        return self.of_script or describe_failure(sys.exc_info()[1]) or in_thread

    def may_be_failing(self) -> bool:
        """Return whether this rank is failing, or is closing a generator, which cannot see why."""
        return bool(self.describe()) or isinstance(sys.exc_info()[1], GeneratorExit)

    def fatal_thread_error(self) -> ThreadError | None:
        """Return `of_thread`, unless later calls show that the thread was not essential."""
        error = self.of_thread
        return error if error and error.calls == self._calls_so_far() else None

    def add_pending(
        self, if_recovered: Action | None = None, if_failed: Action | None = None
    ) -> None:
        """Remember this thread's present failure until the rank has recovered, or has ended."""
        thread = threading.get_ident()
        self.pending.append(PendingFailure(thread, self.describe(), if_recovered, if_failed))

    def provisional_cause(self, detector: "FailureDetector", failed: Cause, clean: Cause) -> Cause:
        """Return why the rank leaves during an exception. `failed` or `clean` will replace it."""
        cause = failed._replace(may_recover=True)
        revise = partial(detector.revise_cause, cause)
        self.add_pending(partial(revise, clean), partial(revise, failed))
        return cause

    def settle_recovered(self) -> None:
        """Take threads that now handle no exception as recovered, unless the rank is failing."""
        if not self.may_be_failing():
            handled = sys._current_exceptions()
            busy = {thread for thread, each in handled.items() if _may_be_failure(each)}
            # The main thread handles nothing while Python prints the exception that has ended it.
            busy.add(threading.main_thread().ident or 0)
            self.settle(has_recovered=True, except_in=busy - {threading.get_ident()})

    def settle(self, has_recovered: bool, except_in: Container[int] = ()) -> None:
        """Give the pending failures this outcome, except those of the given threads."""
        for failure in self.pending[:]:
            # Another thread may have settled it since the list was copied.
            if failure.thread not in except_in and failure in self.pending:
                self.pending.remove(failure)
                if action := failure.if_recovered if has_recovered else failure.if_failed:
                    action()


def _may_be_failure(handled: object) -> bool:
    """Return whether a thread's entry in `sys._current_exceptions` may be its failure."""
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    if isinstance(error, queue.Empty) and (caught_in := error.__traceback__):
        # From Python 3.12 on, an executor's idle thread waits for work inside `except Empty`.
        return caught_in.tb_frame.f_globals.get("__name__") != "concurrent.futures.thread"
    return error is not None
