"""Times every long wait: it checks on the peers, warns of a stall, and raises at the deadline.

`Waiter` has what all waits share. Its subclasses, here and in `group_waiters.py`, say which
absences end a wait. Ranks here are world ranks.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import dropwhile, filterfalse
from typing import NoReturn, TypeVar

from omnidist.control.failure_detector import FailureDetector
from omnidist.errors import (
    CollectiveTimeout,
    PeerLostError,
    call_site,
    name_ranks,
    short_path,
    warn,
)
from omnidist.system.clock import RunningTime, back_off
from omnidist.system.settings import Settings
from omnidist.transport.collective.base import POLL_SECONDS

T = TypeVar("T")
# The ranks that hold a wait up, or else a phrase that names what does.
Missing = Sequence[int] | str
LazyMissing = Missing | Callable[[], Missing]  # A function is called only if the answer is needed.

# Between checks of the peers. With a poll before and after, a rank that waits for a dead one
# notices in about a third of a second, which is well before the supervisor sends its SIGTERM.
CHECK_SECONDS = 0.15
_JOIN_ADVICE = "Every rank must reach fork() or init()."


class Waiter:
    """Monitors one wait. Call `poll` about ten times a second, or let `pause` do so."""

    _advice = "If a rank needs this long, raise OMNIDIST_TIMEOUT."
    _needs_any = False  # Any of the missing ranks can end the wait, which does not need them all.

    def __init__(
        self, detector: FailureDetector, settings: Settings, where: str, purpose: str = ""
    ):
        """Warnings and errors read "rank 0 has waited 60 s <where> for rank 1<purpose>"."""
        self._detector, self._settings = detector, settings
        self._where, self._purpose = where, purpose
        self._awaited: LazyMissing = ()
        self._began = time.monotonic()
        self._start_timing()

    def _start_timing(self) -> None:
        self._time, self._next_check, self._has_warned = RunningTime(), POLL_SECONDS, False

    def poll(self) -> None:
        """Run the checks that are due, and raise if the wait must end."""
        waited, timeout = self._time.seconds(), self._settings.timeout
        if waited >= self._next_check:
            self._next_check = waited + CHECK_SECONDS
            self._check(waited)
        if waited >= timeout:
            self._raise_timeout(self._missing(), waited)
        if waited >= self._settings.stall_warning and not self._has_warned:
            self._has_warned = True
            if self._is_first_to_wait(missing := self._missing()):
                text = self._describe_stall(missing, waited)
                limit = f"up to {timeout:g} s" if timeout < math.inf else "with no deadline"
                separator = "\n" if "\n" in text else " "
                warn(f"{text}{separator}It waits {limit} (OMNIDIST_TIMEOUT).")

    def begin(self) -> None:
        """Start a wait, so that `pause` begins with short sleeps."""
        self._began = time.monotonic()

    def pause(self, missing: LazyMissing) -> None:
        """Poll, then sleep before the next try. The sleep grows with the time since `begin`.

        Warnings and errors name `missing` as what holds the wait up.
        """
        self._awaited = missing
        self.poll()
        self._awaited = ()  # It may refer to much that the caller will be done with.
        back_off(self._began, POLL_SECONDS, shortest=0.0001)

    def until(self, try_once: Callable[[], T | None], missing: LazyMissing) -> T:
        """Call `try_once` until it returns a result."""
        self.begin()
        while (found := try_once()) is None:
            self.pause(missing)
        return found

    def until_all(self, ranks: Iterable[int], has_arrived: Callable[[int], object]) -> None:
        """Wait for each of the ranks in turn, so that a poll costs one request and not many."""
        self.begin()
        waiting = list(ranks)
        while waiting := list(dropwhile(has_arrived, waiting)):
            self.pause(lambda: list(filterfalse(has_arrived, waiting)) or waiting)

    def _check(self, waited: float) -> None:
        """Raise if a peer's absence, or a deadlock, ends the wait."""

    def _missing(self) -> Missing:
        return self._awaited() if callable(self._awaited) else self._awaited

    def _is_first_to_wait(self, missing: Missing) -> bool:
        """Return whether this rank should warn. Of the ranks in the same wait, only one does."""
        return True

    def _raise_timeout(self, missing: Missing, waited: float) -> NoReturn:
        raise CollectiveTimeout(f"{self._describe_stall(missing, waited)}\n{self._advice}")

    def _describe_stall(self, missing: Missing, waited: float) -> str:
        head = f"rank {self._detector.rank} has waited {waited:.0f} s {self._where}"
        if not missing:
            return f"{head}. All ranks have arrived, but no data moves: check the network."
        who, ranks = (missing, []) if isinstance(missing, str) else (name_ranks(missing), missing)
        who = "any of " * (self._needs_any and len(ranks) > 1) + who
        return "\n".join([f"{head} for {who}{self._purpose}.", *self._detector.describe(ranks)])


class JoinWaiter(Waiter):
    """Monitors the waits of joining the job. Each has the whole deadline."""

    _advice = f"{_JOIN_ADVICE} OMNIDIST_TIMEOUT sets this deadline."

    def __init__(self, detector: FailureDetector, settings: Settings):
        super().__init__(detector, settings, f"at {short_path(call_site())}", " to join the group")
        self._exited: set[int] = set()

    def begin(self) -> None:
        super().begin()
        self._start_timing()
        self._exited = set()

    def _check(self, waited: float) -> None:
        # Raise only for exits that the previous check found, since the wait has then been retried.
        if self._exited:
            raise PeerLostError(
                f"{name_ranks(self._exited)} ended without joining the group, while rank "
                f"{self._detector.rank} waits {self._where}. {_JOIN_ADVICE}"
            )
        self._exited = self._detector.exited_ranks(range(self._detector.size))
        if self._exited and not isinstance(missing := self._missing(), str):
            self._exited.intersection_update(missing)  # The others may have joined, and finished.

    def _is_first_to_wait(self, missing: Missing) -> bool:
        return self._detector.rank == 0 or isinstance(missing, str) or 0 in missing
