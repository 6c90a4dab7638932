"""Decides when a long wait must end: a peer has left, there is a deadlock, or time has run out.

The rules are the same for every transport. `CollectiveWaiter` applies them to an exchange (one
round of a collective), and `MessageWaiter` to a point-to-point call. Ranks here are world ranks.
"""

import itertools
import math
import signal
import sys
import textwrap
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from omnidist.control import deadlock
from omnidist.control.failure_detector import FailureDetector
from omnidist.control.membership import EMERGENCY_PREFIX, Membership
from omnidist.control.status import (
    IN_EMERGENCY_GROUP,
    SAME_CALLS_ADVICE,
    SCRIPT_ENDED,
    SEE_ITS_ERROR_ADVICE,
    Cause,
    LeaveRecord,
    WaitEntry,
    cause_for_dead_ranks,
)
from omnidist.errors import (
    CollectiveTimeout,
    DeadlockError,
    OmnidistError,
    PeerLostError,
    call_site,
    is_in_backward,
    name_ranks,
    short_path,
    warn,
)
from omnidist.system.arguments import MAX_RANKS
from omnidist.system.clock import RunningTime

# Between checks of the peers. After a failure, the parent waits only 0.9 s to send SIGTERM.
_LONGEST_GAP_SECONDS = 0.25
_DEADLOCK_GAP_SECONDS = 1.0  # at most, between the costly deadlock checks of a message wait
_IDENTIFY_PEER_SECONDS = 1.0  # after a lost connection, for the live ranks to publish their waits
_ANNOUNCE_SECONDS = 0.25  # before a rank publishes its wait; well within `_IDENTIFY_PEER_SECONDS`
_SIGINT_SKEW_SECONDS = 0.2  # for a launcher to pass one Ctrl-C on to all of its ranks
_SHOWN_STACKS = 3
_SHOWN_FRAMES = 8

_COUNT_MESSAGES_ADVICE = "Count the messages that are to come, or end with one that says so."
_message_wait_numbers = itertools.count(1)


class CollectiveWaiter:
    """Monitors one exchange that is taking long. If the wait fails, the group becomes unusable."""

    def __init__(self, group: Membership, detector: FailureDetector):
        self.exchange = group.exchanges
        self._group, self._detector, self._world_rank = group, detector, group.world_rank
        self._time = RunningTime(0.1)  # The transport waits this long before its first poll.
        self._next_peer_check = 0.0
        # An emergency group cannot deadlock: its members give up their other waits to join it.
        self._is_emergency_group = group.id.startswith(EMERGENCY_PREFIX)
        self._next_deadlock_check = math.inf if self._is_emergency_group else deadlock.CHECK_SECONDS
        self._suspects_loss = self._announced = self._warned = False
        self._finished_ranks: set[int] = set()  # ranks that left after completing this exchange
        self._deadlock_detector = deadlock.DeadlockDetector(detector, (group.id, self.exchange))
        self._where = (
            f"{group.call} at {short_path(call_site())} "
            f"(collective number {group.calls}){group.in_group_phrase}"
        )

    def poll(self) -> None:
        """Run the checks that are due, and raise if the wait must end."""
        waited, settings = self._time.seconds(), self._group.settings
        # A peer may finish this exchange and leave just before we see the exchange end. So a peer
        # that one poll finds missing counts as lost only if the transport still waits at the next.
        if self._suspects_loss:
            self._raise_if_lost()
        announce_at = min(_ANNOUNCE_SECONDS, settings.stall_warning / 4, settings.timeout / 4)
        if not self._announced and waited >= announce_at:
            self._announce()
        if waited >= self._next_peer_check:  # ever more rarely: checks are most of a wait's cost
            self._next_peer_check = waited + min(waited, _LONGEST_GAP_SECONDS)
            self._suspects_loss = bool(
                self._leave_records() or self._peers_in_state("gone") or self._away_causes()
            )
        if waited >= self._next_deadlock_check and not self._suspects_loss:
            self._next_deadlock_check = waited + deadlock.CHECK_SECONDS
            if self._detector.can_deadlock():
                self._check_for_deadlock()
        if waited >= settings.timeout:
            self._raise_timeout(self._missing_ranks(), waited)
        if not self._warned and waited >= settings.stall_warning:
            self._warned = True
            self._warn_of_stall(waited)

    def raise_connection_lost(self, detail: str) -> NoReturn:
        """Find out which peer the transport has lost, and raise an error that names it."""
        self._announce()
        deadline = time.monotonic() + _IDENTIFY_PEER_SECONDS
        while time.monotonic() < deadline:
            self._raise_if_lost()
            time.sleep(0.02)
        # By now the live ranks have had time to publish their waits.
        missing = self._missing_ranks()
        busy = self._peers_in_state("running")  # alive on this host, but not in the collective yet
        missing = [rank for rank in missing if rank not in busy] or missing
        who = name_ranks(missing) if missing else "another rank"
        if len(missing) > 1:  # On another host, a late rank looks the same as a lost one.
            who = f"one or more of {who}"
        self.raise_peer_lost(f"the connection to {who} was lost", f"torch reported: {detail}")

    def raise_peer_lost(self, reason: str, advice: str) -> NoReturn:
        self._raise_peer_lost(Cause(reason, advice))

    def _raise_peer_lost(
        self, cause: Cause, raised: type[BaseException] = PeerLostError
    ) -> NoReturn:
        record_peer_signal(cause, self._detector)
        text = (
            f"{cause.reason}, while rank {self._world_rank} waits in {self._where}.\n{cause.advice}"
        )
        self._fail_and_raise(PeerLostError, text, cause._replace(overdue=()), raised)

    def _fail_and_raise(
        self,
        kind: type[OmnidistError],
        text: str,
        cause: Cause,
        raised: type[BaseException] | None = None,
    ) -> NoReturn:
        """Leave the group, and raise `raised` (or `kind` if None). Later calls raise `kind`."""
        self._group.raise_if_exiting()  # If this rank is exiting, the peers may just have followed.
        # Leave the other groups of a deadlock too, so that the ranks that wait in them find out.
        others = self._detector.find_open_groups(cause.deadlocked_groups)
        self._detector.fail_groups([self._group, *others], kind, text, cause)
        raise (raised or kind)(text)

    def _announce(self) -> None:
        self._detector.announce_wait(WaitEntry(self._group.id, self.exchange, self._where))
        self._announced = True

    def _leave_records(self) -> list[LeaveRecord]:
        """Return the leave records of the ranks that left without completing this exchange."""
        records = self._detector.leave_records(self._group)
        self._finished_ranks |= {each.rank for each in records if each.exchanges > self.exchange}
        return [each for each in records if each.rank not in self._finished_ranks]

    def _away_causes(self, *kinds: str) -> list[Cause]:
        """Return the cause of each member's `AwayStatus` of these kinds (by default, any kind)."""
        # Only an away rank's main script has stopped: its threads and exit handlers may still make
        # calls. So of this rank's waits, only those of the main script end.
        if not acts_for_main_thread():
            return []
        ignored = {
            IN_EMERGENCY_GROUP: self._is_emergency_group,
            SCRIPT_ENDED: self._detector.script_has_ended,
        }
        return [
            cause
            for kind in kinds or ignored
            if not ignored[kind]
            for rank, cause in self._detector.away_members(kind, self._group).items()
            if rank not in self._finished_ranks
        ]

    def _peers_in_state(self, state: str) -> list[int]:
        awaited = sorted(set(self._group.other_world_ranks) - self._finished_ranks)
        return self._detector.local_peers_in_state(awaited, state)

    def _raise_if_lost(self) -> None:
        # Check the processes before the table: a rank publishes its leave record before it exits.
        gone = self._peers_in_state("gone")
        leave_records = self._leave_records()
        if dead := set(gone) - {each.rank for each in leave_records} - self._finished_ranks:
            self._raise_peer_lost(cause_for_dead_ranks(sorted(dead)))
        for cause in self._away_causes(IN_EMERGENCY_GROUP):
            self._raise_peer_lost(cause, error_type_for(cause))
        if leave_records:
            cause = leave_records[0].cause
            if cause.deadlocked_groups:
                self._raise_deadlock(cause)
            if cause.overdue and self._world_rank not in cause.overdue:
                self._raise_timeout(list(cause.overdue), self._group.settings.timeout)
            self._raise_peer_lost(cause)
        for cause in self._away_causes(SCRIPT_ENDED):
            self._raise_peer_lost(cause)

    def _check_for_deadlock(self) -> None:
        self._announce()  # again, since other threads may have started, ended or moved on
        if cause := self._deadlock_detector.check():
            self._raise_deadlock(cause)

    def _raise_deadlock(self, cause: Cause) -> NoReturn:
        self._fail_and_raise(DeadlockError, f"{cause.reason}\n{cause.advice}", cause)

    def _raise_timeout(self, missing: list[int], waited: float) -> NoReturn:
        who = name_ranks(missing) if missing else "the others"
        reason = f"rank {self._world_rank} gave up waiting for {who} after {waited:.0f} s"
        cause = Cause(reason, SEE_ITS_ERROR_ADVICE, missing)
        self._detector.leave([self._group], cause)  # first, since collecting the stacks is slow
        advice = f"{SAME_CALLS_ADVICE}. If a rank needs this long, raise OMNIDIST_TIMEOUT."
        text = f"{self._describe_stall(missing, waited)}\n{advice}"
        self._fail_and_raise(CollectiveTimeout, text, cause)

    def _warn_of_stall(self, waited: float) -> None:
        missing = self._missing_ranks()
        if self._world_rank == min(set(self._group.ranks) - set(missing)):  # Only one rank warns.
            deadline = describe_deadline(self._group.settings.timeout)
            warn(f"{self._describe_stall(missing, waited)}\n{deadline}")

    def _missing_ranks(self) -> list[int]:
        stopped = self._peers_in_state("stopped")
        missing = self._detector.missing_members(self._group)
        if missing is None:  # The table does not answer: some rank is stopped or out of reach.
            others = self._group.other_world_ranks
            remote = [rank for rank in others if rank not in self._detector.local_peers]
            missing = stopped or self._peers_in_state("gone") or remote or others
        return sorted({*missing, *stopped})

    def _describe_stall(self, missing: list[int], waited: float) -> str:
        text = f"rank {self._world_rank} has waited {waited:.0f} s in {self._where}"
        if not missing:
            return f"{text}. All ranks have arrived, but no data moves: check the network."
        details = describe_ranks(missing, self._detector)
        return "\n".join([f"{text} for {name_ranks(missing)}.", *details])


def acts_for_main_thread() -> bool:
    """Return whether this is the main thread, or a torch thread that runs its backward pass."""
    this, main = threading.current_thread(), threading.main_thread()
    if this is main or not isinstance(this, threading._DummyThread):  # a thread Python started
        return this is main
    frame = sys._current_frames().get(main.ident or 0)
    return bool(frame and is_in_backward(frame))


def describe_deadline(timeout: float) -> str:
    if timeout == math.inf:
        return "It waits with no deadline; OMNIDIST_TIMEOUT sets one."
    return f"It waits up to {timeout:g} s (OMNIDIST_TIMEOUT)."


def record_peer_signal(cause: Cause, detector: FailureDetector) -> None:
    """Record the signal, if any, that made a peer leave. Call it before raising for that peer."""
    detector.peer_signal = detector.peer_signal or cause.signal
    if cause.signal == signal.SIGINT:
        # Let this rank's own Ctrl-C arrive now. Otherwise it would interrupt the clean-up.
        time.sleep(_SIGINT_SKEW_SECONDS)


def error_type_for(cause: Cause) -> type[BaseException]:
    """Return the exception to raise when an awaited peer has gone to an emergency group."""
    return KeyboardInterrupt if cause.signal == signal.SIGINT else PeerLostError


def describe_ranks(missing: list[int], detector: FailureDetector) -> Iterator[str]:
    """Yield lines that show the state or stack of the missing ranks that are on this host."""
    # A stopped rank may be holding up the missing ranks, in another group.
    stopped = detector.local_peers_in_state(detector.local_peers, "stopped")
    shown = [rank for rank in dict.fromkeys(stopped + missing) if rank in detector.local_peers]
    for rank in shown[:_SHOWN_STACKS]:
        process = detector.local_peers[rank]
        state = process.state()
        if state != "running":
            yield f"  rank {rank} (pid {process.pid}) is {state}."
        elif frames := process.stack().splitlines()[1 : _SHOWN_FRAMES + 1]:
            yield f"  rank {rank} (pid {process.pid}) is here, innermost call first:"
            yield textwrap.indent("\n".join(frames), "  ")


def describe_call_site(call: str, group: Membership) -> str:
    return f"{call} at {short_path(call_site())}{group.in_group_phrase}"


def raise_p2p_peer_lost(
    cause: Cause, call: str, group: Membership, detector: FailureDetector, kind: type[BaseException]
) -> NoReturn:
    """Raise `kind` because a point-to-point call has lost its peer. The group stays usable."""
    group.raise_if_exiting()
    record_peer_signal(cause, detector)
    detector.has_lost_a_peer = True
    where = describe_call_site(call, group)
    advice = _COUNT_MESSAGES_ADVICE if cause.is_clean else cause.advice
    error = kind(f"{cause.reason}, while rank {detector.rank} is in {where}.\n{advice}")
    if not cause.is_clean:  # After a clean exit the job is not ending, and the script may go on.
        detector.on_failure(error)
    raise error


class MessageWaiter:
    """Monitors one long point-to-point wait. A lost peer or a timeout leaves the group usable."""

    def __init__(self, call: str, group: Membership, detector: FailureDetector, has_timeout: bool):
        self._call, self._group, self._detector = call, group, detector
        self._has_timeout = has_timeout  # If the caller has set a timeout, the wait cannot hang.
        self._time = RunningTime(0.1)
        # Negative, unlike any exchange's number, and different from every other rank's.
        number = -next(_message_wait_numbers) * MAX_RANKS - detector.rank
        self._entry = WaitEntry(group.id, number, describe_call_site(call, group))
        self._deadlock_detector = deadlock.DeadlockDetector(detector, self._entry.id)
        self._next_check = deadlock.CHECK_SECONDS / 2
        self._warned = False

    def poll(self, wait_for: list[int]) -> None:
        """Raise if the wait must end. `wait_for` has the ranks that could still satisfy it."""
        waited, settings = self._time.seconds(), self._group.settings
        if waited >= self._next_check:
            self._raise_if_peer_is_away(wait_for)
            if not self._has_timeout:
                self._check_for_deadlock(wait_for)
            sees_cycle = self._deadlock_detector.cycle and not self._deadlock_detector.has_warned
            self._next_check = waited + (0 if sees_cycle else min(waited, _DEADLOCK_GAP_SECONDS))
        if self._has_timeout:
            return
        if waited >= settings.timeout:
            advice = "If a rank needs this long, raise OMNIDIST_TIMEOUT."
            raise CollectiveTimeout(f"{self._describe_stall(wait_for, waited)}\n{advice}")
        if not self._warned and waited >= settings.stall_warning:
            self._warned = True
            if not self._lower_rank_warns(wait_for):
                deadline = describe_deadline(settings.timeout)
                warn(f"{self._describe_stall(wait_for, waited)}\n{deadline}")

    def raise_if_deadlocked(self) -> None:
        """Raise if a peer has declared this wait deadlocked, even if it has since sent or left."""
        if self._entry.checks and (cause := self._detector.declared_deadlock(self._entry.id)):
            self._raise_deadlock(cause)

    def end(self) -> None:
        if self._entry.wait_for:
            self._detector.withdraw_wait(self._entry)

    def _raise_if_peer_is_away(self, wait_for: list[int]) -> None:
        if threading.current_thread() is threading.main_thread():
            for rank, cause in self._detector.away_members(IN_EMERGENCY_GROUP, self._group).items():
                if rank in wait_for:
                    kind = error_type_for(cause)
                    raise_p2p_peer_lost(cause, self._call, self._group, self._detector, kind)

    def _check_for_deadlock(self, wait_for: list[int]) -> None:
        self.raise_if_deadlocked()
        # Count checks only while a cycle is suspected: each new count means a write to the table.
        checks = self._entry.checks + bool(self._deadlock_detector.cycle)
        self._entry = self._entry._replace(wait_for=tuple(wait_for), checks=checks)
        self._detector.announce_wait(self._entry)
        if cause := self._deadlock_detector.check():
            self._raise_deadlock(cause)

    def _raise_deadlock(self, cause: Cause) -> NoReturn:
        text = f"{cause.reason}\n{cause.advice}"
        groups = self._detector.find_open_groups(cause.deadlocked_groups)
        self._detector.fail_groups(groups, DeadlockError, text, cause)
        self._detector.on_failure(error := DeadlockError(text))
        raise error

    def _lower_rank_warns(self, wait_for: list[int]) -> bool:
        """Return whether a lower rank waits for the same ranks. Only the lowest of them warns."""
        return any(
            list(wait.wait_for) == wait_for
            for rank, status in self._detector.wait_statuses().items()
            if rank < self._detector.rank
            for wait in status.waits
        )

    def _describe_stall(self, wait_for: list[int], waited: float) -> str:
        who = f"{'any of ' * (len(wait_for) > 1)}{name_ranks(wait_for)}"
        head = f"rank {self._detector.rank} has waited {waited:.0f} s in {self._entry.where}"
        return "\n".join([f"{head} for {who}.", *describe_ranks(wait_for, self._detector)])
