"""Decides when a wait in a group must end: a peer is absent, or there is a deadlock.

The rules are the same for every transport. `CollectiveWaiter` applies them to an exchange (one
round of a collective), and `MessageWaiter` to a point-to-point call. Ranks here are world ranks.
"""

import itertools
import math
import signal
import sys
import threading
import time
from dataclasses import replace
from typing import NoReturn

from omnidist.control.deadlock import PublishedWait
from omnidist.control.failure_detector import FailureDetector
from omnidist.control.group_state import EMERGENCY_PREFIX, GroupState
from omnidist.control.status import (
    DIED,
    IN_EMERGENCY_GROUP,
    LEFT,
    SAME_CALLS_ADVICE,
    SCRIPT_ENDED,
    SEE_ITS_ERROR_ADVICE,
    Absence,
    Cause,
    WaitEntry,
    cause_for_dead_ranks,
)
from omnidist.control.waiter import Missing, Waiter
from omnidist.errors import (
    CollectiveTimeout,
    DeadlockError,
    OmnidistError,
    PeerLostError,
    call_site,
    is_in_backward,
    name_ranks,
    short_path,
)
from omnidist.system.arguments import MAX_RANKS
from omnidist.system.clock import RunningTime
from omnidist.transport.collective.base import POLL_SECONDS

_PUBLISH_SECONDS = 0.25  # before a rank publishes its wait; well within `_IDENTIFY_PEER_SECONDS`
_IDENTIFY_PEER_SECONDS = 1.0  # after a lost connection, for the live ranks to publish their waits
_DEADLOCK_SECONDS = 0.5  # before a wait's first deadlock check; later ones come once a second
_SIGINT_SKEW_SECONDS = 0.2  # for a launcher to pass one Ctrl-C on to all of its ranks

_COUNT_MESSAGES_ADVICE = "Count the messages that are to come, or end with one that says so."
_message_wait_numbers = itertools.count(1)


class _GroupWaiter(Waiter):
    """Publishes a wait once it is long, so that peers can name late ranks and find deadlocks."""

    def __init__(self, group: GroupState, detector: FailureDetector, number: int, where: str):
        super().__init__(detector, group.settings, f"in {where}")
        self._group = group
        self._wait = PublishedWait(detector, WaitEntry(group.id, number, where))
        self._next_deadlock_check = _DEADLOCK_SECONDS

    def _check_for_deadlock(self, waited: float) -> None:
        if waited >= self._next_deadlock_check:
            can_deadlock = self._detector.has_used_split_or_messages()
            if can_deadlock and (cause := self._wait.find_deadlock()):
                self._raise_deadlock(cause)
            is_suspected = self._wait.cycle and not self._wait.has_warned
            self._next_deadlock_check = waited + _DEADLOCK_SECONDS * (0.5 if is_suspected else 2)

    def _raise_deadlock(self, cause: Cause) -> NoReturn:
        self._fail_and_raise(DeadlockError, f"{cause.reason}\n{cause.advice}", cause)

    def _fail_and_raise(
        self,
        kind: type[OmnidistError],
        text: str,
        cause: Cause,
        raised: type[BaseException] | None = None,
    ) -> NoReturn:
        """Leave the groups that the wait has broken, and raise `raised` (or `kind` if None)."""
        self._group.raise_if_exiting()  # If this rank is exiting, the peers may just have followed.
        detector, is_for_a_message = self._detector, bool(self._wait.entry.wait_for)
        broken = [] if is_for_a_message else [self._group]
        # Leave the other groups of a deadlock too, so that the ranks that wait in them find out.
        broken += filter(None, map(detector.groups.get, cause.deadlocked_groups))
        detector.fail_groups(broken, kind, text, cause)
        if is_for_a_message:  # For a collective, `abandon_exchange` does this.
            detector.on_failure(kind(text))
        raise (raised or kind)(text)


class CollectiveWaiter(_GroupWaiter):
    """Monitors one exchange that is taking long. If the wait fails, the group becomes unusable."""

    _advice = f"{SAME_CALLS_ADVICE}. {Waiter._advice}"

    def __init__(self, group: GroupState, detector: FailureDetector, waited: float):
        """`waited` is how long the transport has waited before its first poll."""
        where = f"{group.call} at {short_path(call_site())} (collective number {group.calls})"
        super().__init__(group, detector, group.exchanges, where + group.in_group_phrase)
        self._time = RunningTime(waited)
        self.exchange = group.exchanges
        self._suspects_loss = self._is_published = False
        self._is_emergency_group = group.id.startswith(EMERGENCY_PREFIX)

    def poll(self) -> None:
        self._group.raise_if_unusable()
        if self._detector.router.has_posted_receives:
            self._detector.router.make_progress()  # A peer may be waiting for an acknowledgement.
        super().poll()

    def raise_connection_lost(self, detail: str) -> NoReturn:
        """Find out which peer the transport has lost, and raise an error that names it."""
        self._wait.publish()
        deadline = time.monotonic() + _IDENTIFY_PEER_SECONDS
        while time.monotonic() < deadline:
            self._raise_for(self._absences())
            time.sleep(0.02)
        # By now the live ranks have had time to publish their waits.
        missing = self._missing()
        busy = self._detector.local_peers_in_state(missing, "running")  # alive, but not here yet
        missing = [rank for rank in missing if rank not in busy] or missing
        who = name_ranks(missing) if missing else "another rank"
        if len(missing) > 1:  # On another host, a late rank looks the same as a lost one.
            who = f"one or more of {who}"
        cause = Cause(f"the connection to {who} was lost", f"torch reported: {detail}")
        self._raise_peer_lost(cause)

    def _check(self, waited: float) -> None:
        # A peer may finish this exchange and leave just before we see the exchange end. So a peer
        # that one poll finds absent counts as lost only if the transport still waits at the next.
        absences = self._absences()
        if self._suspects_loss:
            self._raise_for(absences)
        self._suspects_loss = bool(absences)
        publish_at = min(
            _PUBLISH_SECONDS, self._settings.stall_warning / 4, self._settings.timeout / 4
        )
        if waited >= publish_at and not self._is_published:
            self._wait.publish()
            self._is_published = True
        if absences:
            self._next_check = waited
        elif not self._is_emergency_group:  # Its members give up their other waits to join it.
            self._check_for_deadlock(waited)

    def _absences(self) -> list[Absence]:
        """Return the absences that keep this exchange from ending."""
        kinds = [DIED, LEFT]
        # The threads and exit handlers of a rank may make calls while its main script is away. So
        # of this rank's waits, only those of the main script end.
        if acts_for_main_thread():
            kinds += [IN_EMERGENCY_GROUP] * (not self._is_emergency_group)
            kinds += [SCRIPT_ENDED] * (not self._detector.script_has_ended)
        found = self._detector.absences(self._group.other_world_ranks, self._group.id)
        done = {each.rank for each in found if each.kind == LEFT and each.exchanges > self.exchange}
        return [
            each
            for each in found
            if each.kind in kinds and each.exchanges <= self.exchange and each.rank not in done
        ]

    def _raise_for(self, absences: list[Absence]) -> None:
        if dead := [each.rank for each in absences if each.kind == DIED]:
            self._raise_peer_lost(cause_for_dead_ranks(dead))
        for _, kind, cause, *_ in absences:
            if cause.deadlocked_groups:
                self._raise_deadlock(cause)
            if cause.overdue and self._detector.rank not in cause.overdue:
                self._raise_timeout(cause.overdue, self._settings.timeout)
            self._raise_peer_lost(cause, _error_type_for(kind, cause))

    def _raise_peer_lost(self, cause: Cause, raised: type[BaseException] | None = None) -> NoReturn:
        _record_peer_signal(cause, self._detector)
        text = f"{cause.reason}, while rank {self._detector.rank} waits {self._where}."
        passed_on = cause._replace(overdue=())
        self._fail_and_raise(PeerLostError, f"{text}\n{cause.advice}", passed_on, raised)

    def _raise_timeout(self, missing: Missing, waited: float) -> NoReturn:
        assert not isinstance(missing, str)
        who = name_ranks(missing) if missing else "the others"
        reason = f"rank {self._detector.rank} gave up waiting for {who} after {waited:.0f} s"
        cause = Cause(reason, SEE_ITS_ERROR_ADVICE, missing)
        self._detector.leave([self._group], cause)  # first, since collecting the stacks is slow
        text = f"{self._describe_stall(missing, waited)}\n{self._advice}"
        self._fail_and_raise(CollectiveTimeout, text, cause)

    def _missing(self) -> list[int]:
        detector, others = self._detector, self._group.other_world_ranks
        stopped = detector.local_peers_in_state(others, "stopped")
        missing = self._wait.ranks_elsewhere(others)
        if missing is None:  # The store does not answer: some rank is stopped or out of reach.
            remote = [rank for rank in others if rank not in detector.local_peers]
            missing = stopped or [*detector.exited_ranks(others)] or remote or others
        return sorted({*missing, *stopped})

    def _is_first_to_wait(self, missing: Missing) -> bool:
        return self._detector.rank == min(set(self._group.ranks).difference(missing))


class MessageWaiter(_GroupWaiter):
    """Monitors one long point-to-point wait. A lost peer or a timeout leaves the group usable.

    Before each `poll`, the caller sets `wait_for` to the ranks that could still end the wait.
    """

    _needs_any = True

    def __init__(self, call: str, group: GroupState, detector: FailureDetector, has_timeout: bool):
        # The number is negative, unlike any exchange's, and different from every other rank's.
        number = -next(_message_wait_numbers) * MAX_RANKS - detector.rank
        super().__init__(group, detector, number, _describe_call_site(call, group))
        self._time = RunningTime(POLL_SECONDS)
        self.wait_for: list[int] = []
        self._call, self._has_timeout = call, has_timeout
        if has_timeout:  # The caller's own timeout ends the wait, so it cannot hang.
            self._settings = replace(self._settings, timeout=math.inf, stall_warning=math.inf)

    def raise_if_deadlocked(self) -> None:
        """Raise if a peer has declared this wait deadlocked, even if it has since sent or left."""
        if cause := self._wait.declared_deadlock():
            self._raise_deadlock(cause)

    def end(self) -> None:
        self._wait.withdraw()

    def _check(self, waited: float) -> None:
        if waited < _PUBLISH_SECONDS:
            return
        group, detector = self._group, self._detector
        if threading.current_thread() is threading.main_thread():
            for _, kind, cause, *_ in detector.absences(self.wait_for, group.id):
                if kind == IN_EMERGENCY_GROUP:
                    error_type = _error_type_for(kind, cause)
                    raise_p2p_peer_lost(cause, self._call, group, detector, error_type)
        if not self._has_timeout:
            if tuple(self.wait_for) != self._wait.entry.wait_for:
                self._wait.publish(self.wait_for)
            self._check_for_deadlock(waited)

    def _missing(self) -> list[int]:
        return self.wait_for

    def _is_first_to_wait(self, missing: Missing) -> bool:
        lower = [each for rank, each in self._wait.statuses().items() if rank < self._detector.rank]
        return all(list(wait.wait_for) != missing for each in lower for wait in each.waits)


def raise_p2p_peer_lost(
    cause: Cause, call: str, group: GroupState, detector: FailureDetector, kind: type[BaseException]
) -> NoReturn:
    """Raise `kind` because a point-to-point call has lost its peer. The group stays usable."""
    group.raise_if_exiting()
    _record_peer_signal(cause, detector)
    detector.has_lost_a_peer = True
    where = _describe_call_site(call, group)
    advice = _COUNT_MESSAGES_ADVICE if cause.is_clean else cause.advice
    error = kind(f"{cause.reason}, while rank {detector.rank} is in {where}.\n{advice}")
    if not cause.is_clean:  # After a clean exit the job is not ending, and the script may go on.
        detector.on_failure(error)
    raise error


def _describe_call_site(call: str, group: GroupState) -> str:
    return f"{call} at {short_path(call_site())}{group.in_group_phrase}"


def acts_for_main_thread() -> bool:
    """Return whether this is the main thread, or a torch thread that runs its backward pass."""
    this, main = threading.current_thread(), threading.main_thread()
    if this is main or not isinstance(this, threading._DummyThread):  # a thread Python started
        return this is main
    frame = sys._current_frames().get(main.ident or 0)
    return bool(frame and is_in_backward(frame))


def _record_peer_signal(cause: Cause, detector: FailureDetector) -> None:
    """Record the signal, if any, that made a peer leave. Call it before raising for that peer."""
    detector.peer_signal = detector.peer_signal or cause.signal
    if cause.signal == signal.SIGINT:
        # Let this rank's own Ctrl-C arrive now. Otherwise it would interrupt the clean-up.
        time.sleep(_SIGINT_SKEW_SECONDS)


def _error_type_for(kind: str, cause: Cause) -> type[BaseException]:
    """Return what a wait raises for an absent peer: Ctrl-C's own error, if the peer is saving."""
    is_ctrl_c = kind == IN_EMERGENCY_GROUP and cause.signal == signal.SIGINT
    return KeyboardInterrupt if is_ctrl_c else PeerLostError
