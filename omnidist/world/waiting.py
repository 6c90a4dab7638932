"""Why a wait must end: a peer that left, a deadlock, the deadline. The same for every transport."""

import math
import signal
import textwrap
import threading
import time
from typing import NoReturn

from omnidist.errors import (
    CollectiveTimeout,
    DeadlockError,
    OmnidistError,
    PeerLostError,
    call_site,
    name_ranks,
    short_path,
    warn,
)
from omnidist.system.clock import RunningTime
from omnidist.world import deadlock
from omnidist.world.membership import RESCUE, Membership
from omnidist.world.watch import (
    FINISHED,
    SAME_CALLS,
    SAVING,
    SEE_ITS_ERROR,
    Cause,
    Departure,
    Watch,
)

_LONGEST_GAP_SECONDS = 0.25  # between looks at the peers: well within the parent's patience
_SKEW_SECONDS = 0.2  # for a launcher to pass one Ctrl-C on to all of its ranks
_CIRCLE_SECONDS = 0.5  # into a wait, and between looks for a deadlock
_SHOWN_STACKS = 3
_SHOWN_FRAMES = 8
_ROLL_CALL_SECONDS = 1.0
_ANSWER_SECONDS = 0.25  # into a wait, a rank says that it waits: well within a roll call
_SAME_ORDER = "Ranks that share several groups must make their calls in them in the same order."


class Wait:
    """One exchange that takes long. All ranks here are the job's."""

    def __init__(self, group: Membership, watch: Watch):
        self.exchange = group.exchanges
        self._group, self._watch, self._rank = group, watch, group.job_rank
        self._time = RunningTime(0.1)  # The transport waited that long before it asked.
        self._next_look = 0.0
        # A save's group forms whatever its members were waiting for elsewhere.
        self._is_rescue = group.id.startswith(RESCUE)
        self._next_circle = math.inf if self._is_rescue else _CIRCLE_SECONDS
        self._suspected = self._announced = self._warned = self._warned_of_circle = False
        self._past: set[int] = set()  # ranks that left after completing this exchange
        self._circle: deadlock.Circle = {}  # as of the latest look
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
        if self._watch.has_split and waited >= self._next_circle and not self._suspected:
            self._next_circle = waited + _CIRCLE_SECONDS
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
        self.lose(f"the connection to {who} was lost", f"gloo reported: {detail}")

    def lose(self, reason: str, advice: str) -> NoReturn:
        self._lose(Cause(reason, advice))

    def _lose(self, cause: Cause, raised: type[BaseException] = PeerLostError) -> NoReturn:
        self._watch.signal = self._watch.signal or cause.signal
        if cause.signal == signal.SIGINT:
            time.sleep(_SKEW_SECONDS)  # If not here, this rank's own would come in its clean-up.
        text = f"{cause.reason}, while rank {self._rank} waits in {self._where}.\n{cause.advice}"
        self._end(PeerLostError, text, cause._replace(overdue=()), raised)

    def _end(
        self,
        kind: type[OmnidistError],
        text: str,
        cause: Cause,
        raised: type[BaseException] | None = None,
    ) -> NoReturn:
        others = map(self._watch.groups.get, cause.circle)  # Ranks that wait there must hear of it.
        groups = [self._group, *filter(None, others)]
        self._watch.has_lost_a_peer = True
        self._watch.leave(groups, cause)
        for group in groups:
            group.fail(kind, text)
        raise (raised or kind)(text)

    def _announce(self) -> None:
        self._watch.announce_wait(self._group, self._where)
        self._announced = True

    def _departures(self) -> list[Departure]:
        """Of the ranks that left without completing this exchange."""
        departures = self._watch.departures(self._group)
        self._past |= {each.rank for each in departures if each.exchanges > self.exchange}
        return [each for each in departures if each.rank not in self._past]

    def _excuses(self, *kinds: str) -> list[Cause]:
        """Threads and exit handlers may go on making calls, so these end only the script's own."""
        if threading.current_thread() is not threading.main_thread():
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
            self.lose(
                f"{name_ranks(silent)} {'has' if len(silent) == 1 else 'have'} exited or died",
                "Look for its error above, or for a kill by the system, such as for memory.",
            )
        for cause in self._excuses(SAVING):
            self._lose(cause, KeyboardInterrupt if cause.signal == signal.SIGINT else PeerLostError)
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
        statuses = self._watch.statuses()
        circle = deadlock.find_circle((self._group.id, self.exchange), statuses)
        earlier, self._circle = self._circle, circle
        if not circle or circle != earlier:
            return
        text = deadlock.describe(circle)
        threaded = {r for ranks in circle.values() for r in ranks if statuses[r].has_threads}
        if not threaded:
            self._end_deadlock(Cause(text, _SAME_ORDER, circle=[wait.group for wait in circle]))
        if not self._warned_of_circle:
            self._warned_of_circle = True
            warn(
                f"{text}\nAnother thread on {name_ranks(threaded)} has used omnidist, and may yet "
                f"break this circle, so rank {self._rank} waits on. {_SAME_ORDER}"
            )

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
            limit = f"It waits up to {self._group.settings.timeout:g} s (OMNIDIST_TIMEOUT)."
            warn(f"{self._stall(missing, waited)}\n{limit}")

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
        lines = [f"{text} for {name_ranks(missing)}."]
        # One that is stopped may be holding up the missing ranks, in another group.
        stopped = self._watch.in_state(self._watch.neighbours, "stopped")
        shown = [r for r in dict.fromkeys(stopped + missing) if r in self._watch.neighbours]
        for rank in shown[:_SHOWN_STACKS]:
            process = self._watch.neighbours[rank]
            state = process.state()
            if state != "running":
                lines.append(f"  rank {rank} (pid {process.pid}) is {state}.")
            elif frames := process.stack().splitlines()[1 : _SHOWN_FRAMES + 1]:
                lines.append(f"  rank {rank} (pid {process.pid}) is here, innermost call first:")
                lines.append(textwrap.indent("\n".join(frames), "  "))
        return "\n".join(lines)
