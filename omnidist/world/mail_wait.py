"""A wait for a letter that takes long. Unlike a collective, it leaves its group usable."""

import itertools
import threading
from typing import NoReturn

from omnidist.errors import (
    CollectiveTimeout,
    DeadlockError,
    call_site,
    name_ranks,
    short_path,
    warn,
)
from omnidist.system.arguments import MAX_RANKS
from omnidist.system.clock import RunningTime
from omnidist.world import deadlock
from omnidist.world.membership import Membership
from omnidist.world.notices import SAVING, Cause, Waiting
from omnidist.world.waiting import heed, name_deadline, raised_by, show_ranks
from omnidist.world.watch import Watch

_LONGEST_GAP_SECONDS = 1.0  # between looks for a deadlock. They are much of what waiting costs.
_COUNT_THEM = "Count the messages that are to come, or end with one that says so."
_numbers = itertools.count(1)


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
            self._next_look = waited + (0 if is_near else min(waited, _LONGEST_GAP_SECONDS))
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
