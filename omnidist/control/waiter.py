"""Why a wait must end: a peer that left, a deadlock, the deadline. The same for every transport.

A wait for a letter that takes long. Unlike a collective, it leaves its group usable.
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
from omnidist.control.failure_detector import Watch
from omnidist.control.membership import RESCUE, Membership
from omnidist.control.status import (
    FINISHED,
    SAME_CALLS,
    SAVING,
    SEE_ITS_ERROR,
    Cause,
    Departure,
    Waiting,
    died,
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

_LONGEST_GAP_SECONDS = 0.25  # between looks at the peers: well within the parent's patience
_SKEW_SECONDS = 0.2  # for a launcher to pass one Ctrl-C on to all of its ranks
_SHOWN_STACKS = 3
_SHOWN_FRAMES = 8
_ROLL_CALL_SECONDS = 1.0
_ANSWER_SECONDS = 0.25  # into a wait, a rank says that it waits: well within a roll call


_DEADLOCK_GAP_SECONDS = 1.0  # between looks for a deadlock. They are much of what waiting costs.
_COUNT_THEM = "Count the messages that are to come, or end with one that says so."
_numbers = itertools.count(1)


class Wait:
    """One exchange that takes long. All ranks here are the job's."""

    def __init__(self, group: Membership, watch: Watch):
        self.exchange = group.exchanges
        self._group, self._watch, self._rank = group, watch, group.job_rank
        self._time = RunningTime(0.1)  # The transport waited that long before it asked.
        self._next_look = 0.0
        # A save's group forms whatever its members were waiting for elsewhere.
        self._is_rescue = group.id.startswith(RESCUE)
        self._next_circle = math.inf if self._is_rescue else deadlock.LOOK_SECONDS
        self._suspected = self._announced = self._warned = False
        self._past: set[int] = set()  # ranks that left after completing this exchange
        self._lookout = deadlock.Lookout(watch, (group.id, self.exchange))
        self._where = (
            f"{group.call} at {short_path(call_site())} "
            f"(collective number {group.calls}){group.in_group}"
        )

    def poll(self) -> None:
        """Raises to end the wait."""
        waited, settings = self._time.seconds(), self._group.settings
        # A peer may finish this exchange and leave just before we see it end. So a loss counts
        # only if the transport has looked once more, and is still waiting.
        if self._suspected:
            self._raise_if_lost()
        answer_at = min(_ANSWER_SECONDS, settings.stall_warning / 4, settings.timeout / 4)
        if not self._announced and waited >= answer_at:
            self._announce()
        if waited >= self._next_look:  # ever more rarely: looks are most of what waiting costs
            self._next_look = waited + min(waited, _LONGEST_GAP_SECONDS)
            self._suspected = bool(self._departures() or self._in_state("gone") or self._excuses())
        if waited >= self._next_circle and not self._suspected:
            self._next_circle = waited + deadlock.LOOK_SECONDS
            if self._watch.is_out_of_step():
                self._look_for_circle()
        if waited >= settings.timeout:
            self._time_out(self._missing(), waited)
        if not self._warned and waited >= settings.stall_warning:
            self._warned = True
            self._warn(waited)

    def explain_lost_connection(self, detail: str) -> NoReturn:
        self._announce()
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while time.monotonic() < deadline:
            self._raise_if_lost()
            time.sleep(0.02)
        # Those that live have had time to answer.
        missing = self._missing()
        busy = self._in_state("running")  # on this host, and merely not in the collective yet
        missing = [rank for rank in missing if rank not in busy] or missing
        who = name_ranks(missing) if missing else "another rank"
        if len(missing) > 1:  # On another host, one that is late looks like one that is lost.
            who = f"one or more of {who}"
        self.lose(f"the connection to {who} was lost", f"torch reported: {detail}")

    def lose(self, reason: str, advice: str) -> NoReturn:
        self._lose(Cause(reason, advice))

    def _lose(self, cause: Cause, raised: type[BaseException] = PeerLostError) -> NoReturn:
        heed(cause, self._watch)
        text = f"{cause.reason}, while rank {self._rank} waits in {self._where}.\n{cause.advice}"
        self._end(PeerLostError, text, cause._replace(overdue=()), raised)

    def _end(
        self,
        kind: type[OmnidistError],
        text: str,
        cause: Cause,
        raised: type[BaseException] | None = None,
    ) -> NoReturn:
        self._group.raise_if_exiting()  # The peers may have left because this rank has.
        others = self._watch.open_groups(cause.circle)  # Ranks that wait there must hear of it.
        self._watch.fail([self._group, *others], kind, text, cause)
        raise (raised or kind)(text)

    def _announce(self) -> None:
        self._watch.announce_wait(Waiting(self._group.id, self.exchange, self._where))
        self._announced = True

    def _departures(self) -> list[Departure]:
        """Of the ranks that left without completing this exchange."""
        departures = self._watch.departures(self._group)
        self._past |= {each.rank for each in departures if each.exchanges > self.exchange}
        return [each for each in departures if each.rank not in self._past]

    def _excuses(self, *kinds: str) -> list[Cause]:
        """Threads and exit handlers may go on making calls, so these end only the script's own."""
        if not works_for_main_thread():
            return []
        waived = {SAVING: self._is_rescue, FINISHED: self._watch.script_has_ended}
        return [
            cause
            for kind in kinds or waived
            if not waived[kind]
            for rank, cause in self._watch.excuses(kind, self._group).items()
            if rank not in self._past
        ]

    def _in_state(self, state: str) -> list[int]:
        return self._watch.in_state(sorted(set(self._group.others) - self._past), state)

    def _raise_if_lost(self) -> None:
        gone = self._in_state("gone")  # first: a rank announces its departure before it goes
        departures = self._departures()
        if silent := set(gone) - {each.rank for each in departures} - self._past:
            self._lose(died(sorted(silent)))
        for cause in self._excuses(SAVING):
            self._lose(cause, raised_by(cause))
        if departures:
            cause = departures[0].cause
            if cause.circle:
                self._end_deadlock(cause)
            if cause.overdue and self._rank not in cause.overdue:
                self._time_out(list(cause.overdue), self._group.settings.timeout)
            self._lose(cause)
        for cause in self._excuses(FINISHED):
            self._lose(cause)

    def _look_for_circle(self) -> None:
        self._announce()  # again: this process's other threads may have come, gone or moved on
        if cause := self._lookout.look():
            self._end_deadlock(cause)

    def _end_deadlock(self, cause: Cause) -> NoReturn:
        self._end(DeadlockError, f"{cause.reason}\n{cause.advice}", cause)

    def _time_out(self, missing: list[int], waited: float) -> NoReturn:
        who = name_ranks(missing) if missing else "the others"
        reason = f"rank {self._rank} gave up waiting for {who} after {waited:.0f} s"
        cause = Cause(reason, SEE_ITS_ERROR, missing)
        self._watch.leave([self._group], cause)  # at once: the stacks take a while
        advice = f"{SAME_CALLS}. If a rank needs this long, raise OMNIDIST_TIMEOUT."
        self._end(CollectiveTimeout, f"{self._stall(missing, waited)}\n{advice}", cause)

    def _warn(self, waited: float) -> None:
        missing = self._missing()
        if self._rank == min(set(self._group.ranks) - set(missing)):  # The first that waits speaks.
            warn(f"{self._stall(missing, waited)}\n{name_deadline(self._group.settings.timeout)}")

    def _missing(self) -> list[int]:
        stopped = self._in_state("stopped")
        absent = self._watch.absent(self._group)
        if absent is None:  # Whoever keeps the store from answering is stopped, or out of reach.
            remote = [rank for rank in self._group.others if rank not in self._watch.neighbours]
            absent = stopped or self._in_state("gone") or remote or self._group.others
        return sorted({*absent, *stopped})

    def _stall(self, missing: list[int], waited: float) -> str:
        text = f"rank {self._rank} has waited {waited:.0f} s in {self._where}"
        if not missing:
            return f"{text}. All ranks have arrived, but no data moves: check the network."
        return "\n".join([f"{text} for {name_ranks(missing)}.", *show_ranks(missing, self._watch)])


def works_for_main_thread() -> bool:
    """Return whether this is the main thread, or torch's, running a backward pass for it."""
    this, main = threading.current_thread(), threading.main_thread()
    if this is main or not isinstance(this, threading._DummyThread):  # Python did not start it.
        return this is main
    frame = sys._current_frames().get(main.ident or 0)
    return bool(frame and is_in_backward(frame))


def name_deadline(timeout: float) -> str:
    """Return the last line of a warning about a long wait."""
    if timeout == math.inf:
        return "It waits with no deadline; OMNIDIST_TIMEOUT sets one."
    return f"It waits up to {timeout:g} s (OMNIDIST_TIMEOUT)."


def heed(cause: Cause, watch: Watch) -> None:
    """Before a wait ends for it."""
    watch.signal = watch.signal or cause.signal
    if cause.signal == signal.SIGINT:
        time.sleep(_SKEW_SECONDS)  # If not here, this rank's own would come in its clean-up.


def raised_by(saving: Cause) -> type[BaseException]:
    """In a rank that waits for one that has gone to save."""
    return KeyboardInterrupt if saving.signal == signal.SIGINT else PeerLostError


def show_ranks(missing: list[int], watch: Watch) -> Iterator[str]:
    """Lines on what they are doing, as far as they are on this host."""
    # One that is stopped may be holding up the missing ranks, in another group.
    stopped = watch.in_state(watch.neighbours, "stopped")
    shown = [rank for rank in dict.fromkeys(stopped + missing) if rank in watch.neighbours]
    for rank in shown[:_SHOWN_STACKS]:
        process = watch.neighbours[rank]
        state = process.state()
        if state != "running":
            yield f"  rank {rank} (pid {process.pid}) is {state}."
        elif frames := process.stack().splitlines()[1 : _SHOWN_FRAMES + 1]:
            yield f"  rank {rank} (pid {process.pid}) is here, innermost call first:"
            yield textwrap.indent("\n".join(frames), "  ")


def where_now(call: str, group: Membership) -> str:
    return f"{call} at {short_path(call_site())}{group.in_group}"


def lose_peer(
    cause: Cause, call: str, group: Membership, watch: Watch, kind: type[BaseException]
) -> NoReturn:
    group.raise_if_exiting()
    heed(cause, watch)
    watch.has_lost_a_peer = True
    where = where_now(call, group)
    advice = _COUNT_THEM if cause.is_clean else cause.advice
    error = kind(f"{cause.reason}, while rank {watch.rank} is in {where}.\n{advice}")
    if not cause.is_clean:  # Else the job is not ending, and the script may well go on.
        watch.on_failure(error)
    raise error


class MailWait:
    """All ranks here are the job's."""

    def __init__(self, call: str, group: Membership, watch: Watch, has_timeout: bool):
        self._call, self._group, self._watch, self._has_timeout = call, group, watch, has_timeout
        self._time = RunningTime(0.1)
        number = -next(_numbers) * MAX_RANKS - watch.rank  # like no exchange, and no other rank's
        self._waiting = Waiting(group.id, number, where_now(call, group))
        self._lookout = deadlock.Lookout(watch, self._waiting.place)
        self._next_look = deadlock.LOOK_SECONDS / 2
        self._warned = False

    def poll(self, wakers: list[int]) -> None:
        """After a look in vain, with the ranks that could end the wait. Raises to end it."""
        waited, settings = self._time.seconds(), self._group.settings
        if waited >= self._next_look:
            self._raise_if_saving(wakers)
            if not self._has_timeout:
                self._look_for_circle(wakers)
            is_near = self._lookout.circle and not self._lookout.has_warned
            self._next_look = waited + (0 if is_near else min(waited, _DEADLOCK_GAP_SECONDS))
        if self._has_timeout:
            return
        if waited >= settings.timeout:
            advice = "If a rank needs this long, raise OMNIDIST_TIMEOUT."
            raise CollectiveTimeout(f"{self._stall(wakers, waited)}\n{advice}")
        if not self._warned and waited >= settings.stall_warning:
            self._warned = True
            if not self._is_spoken_for(wakers):
                warn(f"{self._stall(wakers, waited)}\n{name_deadline(settings.timeout)}")

    def raise_if_deadlocked(self) -> None:
        """Another rank may have found that first, and then have sent or left."""
        if self._waiting.looks and (cause := self._watch.declared_deadlock(self._waiting.place)):
            self._end_deadlock(cause)

    def end(self) -> None:
        if self._waiting.wakers:
            self._watch.withdraw_wait(self._waiting)

    def _raise_if_saving(self, wakers: list[int]) -> None:
        if threading.current_thread() is threading.main_thread():
            for rank, cause in self._watch.excuses(SAVING, self._group).items():
                if rank in wakers:
                    lose_peer(cause, self._call, self._group, self._watch, raised_by(cause))

    def _look_for_circle(self, wakers: list[int]) -> None:
        self.raise_if_deadlocked()
        looks = self._waiting.looks + bool(self._lookout.circle)  # Else the notice stays as it is.
        self._waiting = self._waiting._replace(wakers=tuple(wakers), looks=looks)
        self._watch.announce_wait(self._waiting)
        if cause := self._lookout.look():
            self._end_deadlock(cause)

    def _end_deadlock(self, cause: Cause) -> NoReturn:
        text = f"{cause.reason}\n{cause.advice}"
        self._watch.fail(self._watch.open_groups(cause.circle), DeadlockError, text, cause)
        self._watch.on_failure(error := DeadlockError(text))
        raise error

    def _is_spoken_for(self, wakers: list[int]) -> bool:
        """Of all the actors that wait for one learner, the first warns."""
        return any(
            list(wait.wakers) == wakers
            for rank, status in self._watch.statuses().items()
            if rank < self._watch.rank
            for wait in status.waits
        )

    def _stall(self, wakers: list[int], waited: float) -> str:
        who = f"{'any of ' * (len(wakers) > 1)}{name_ranks(wakers)}"
        head = f"rank {self._watch.rank} has waited {waited:.0f} s in {self._waiting.where}"
        return "\n".join([f"{head} for {who}.", *show_ranks(wakers, self._watch)])
