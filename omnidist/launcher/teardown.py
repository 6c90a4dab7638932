"""Ending a crew: each rank that is cleaning up gets its time, and no other holds the job up."""

import contextlib
import signal
import sys
from collections.abc import Collection, Iterable

from omnidist.errors import name_ranks
from omnidist.launcher import reaper
from omnidist.launcher.rank_processes import RankProcesses
from omnidist.system.clock import RunningTime

_NOTICE_SECONDS = 0.9  # after a failure, for a waiting rank to raise PeerLostError
_SHORT_SECONDS = 1.5  # for a rank that has no claim to the grace; all must be gone within 2 s
_QUIET_SECONDS = 2  # before the parent says whom it waits for


def print_to_stderr(*lines: str) -> None:
    with contextlib.suppress(OSError):  # After SIGHUP there may be no terminal to print to.
        print(*lines, sep="\n", file=sys.stderr, flush=True)


class Teardown:
    """Call `step`, after each `update` of the crew, until no rank runs."""

    def __init__(self, crew: RankProcesses, grace: float, given_grace: Collection[int] = ()):
        """The `patient` ranks get the grace whatever they do."""
        self.signal_number = 0  # of the signal to the parent that ends the job, if one does
        self._ranks, self._grace, self._given_grace = crew, grace, set(given_grace)
        self._time = RunningTime()
        self._handled: dict[int, int] = {}  # by rank: the signal for which it has a handler
        self._had_subprocesses: dict[int, bool] = {}  # by rank: whether it had subprocesses then
        self._has_announced_wait = False

    def interrupt(self, number: int) -> None:
        """Pass a signal on. After an earlier one, it ends all."""
        crew, records = self._ranks, self._ranks.event_log.states
        if self.signal_number:
            self._kill(crew.running(), "at the second signal")
            return
        self.signal_number, self._time, self._has_announced_wait = number, RunningTime(), False
        ready = [rank for rank in crew.running() if records[rank].is_ready]
        if number == signal.SIGINT:
            self._given_grace = set(ready)
        else:  # One that is busy would die of the signal, unless it has a handler.
            self._given_grace = set()
            ready = [r for r in ready if not records[r].is_busy or crew.catches(r, number)]
        self._ask_to_end(ready, number)

    def step(self, cause_is_known: bool) -> None:
        crew, records, waited = self._ranks, self._ranks.event_log.states, self._time.seconds()
        running = crew.running()
        self._end_subprocesses(crew.statuses)
        owed = [rank for rank in running if self._gets_grace_period(rank, cause_is_known)]
        # A rank that is on its way out may run its exit handlers, and its status may be the cause.
        leaving = [rank for rank in running if rank not in owed and records[rank].is_about_to_exit]
        rest = [rank for rank in running if rank not in owed and rank not in leaving]
        crew.kill([rank for rank in rest if rank in crew.signalled])  # It has ignored the signal.
        # While a rank imports, it would answer Ctrl-C with a traceback.
        due = [r for r in rest if waited >= _NOTICE_SECONDS or not records[r].is_ready]
        self._ask_to_end([rank for rank in due if rank not in crew.signalled], signal.SIGTERM)
        if waited >= _SHORT_SECONDS:
            self._kill(leaving, f"after {_SHORT_SECONDS:g} s")
        if waited >= self._grace:
            # A rank may only be waiting for them, as at the end of a pool's `with` block.
            self._end_subprocesses(owed)
            is_last = waited >= self._grace + _SHORT_SECONDS
            late = [rank for rank in owed if is_last or not self._had_subprocesses[rank]]
            self._kill(late, f"after {self._grace:g} s (OMNIDIST_GRACE)")
        elif waited >= min(_QUIET_SECONDS, self._grace / 2):
            self._announce_wait([rank for rank in owed if not records[rank].is_exiting])

    def _end_subprocesses(self, ranks: Iterable[int]) -> None:
        for rank in set(ranks) - self._had_subprocesses.keys():
            self._had_subprocesses[rank] = reaper.send_signal(
                self._ranks.subprocesses_of(rank), signal.SIGTERM
            )

    def _ask_to_end(self, ranks: list[int], number: int) -> None:
        self._ranks.signalled.update(ranks)
        self._handled |= dict.fromkeys(self._ranks.forward_signal(number, ranks), number)

    def _gets_grace_period(self, rank: int, cause_is_known: bool) -> bool:
        record, number = self._ranks.event_log.states[rank], self._handled.get(rank)
        if rank in self._given_grace or record.is_busy:
            return True
        if number and record.is_ready and number not in record.unhandled_signals:
            return True
        if (
            record.failed
            and not record.uses_should_stop
            and self._ranks.catches(rank, signal.SIGTERM)
        ):
            return True  # It gets no signal, which would cut its exit handlers short.
        return record.script_has_ended and not cause_is_known

    def _announce_wait(self, ranks: list[int]) -> None:
        if ranks and not self._has_announced_wait:
            self._has_announced_wait = True
            hint = " Ctrl-C ends all now." if self.signal_number else ""
            print_to_stderr(
                f"omnidist: waiting up to {self._grace:g} s (OMNIDIST_GRACE) for "
                f"{name_ranks(ranks)} to clean up.{hint}"
            )

    def _kill(self, ranks: list[int], when: str) -> None:
        self._ranks.kill(ranks)
        if busy := [rank for rank in ranks if not self._ranks.event_log.states[rank].is_exiting]:
            print_to_stderr(
                f"omnidist: killed {name_ranks(busy)} {when}, with the clean-up unfinished."
            )
