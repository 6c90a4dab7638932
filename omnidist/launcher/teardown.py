"""Ends a job's ranks: those that are cleaning up get a grace period, and the rest end quickly."""

import signal
from collections.abc import Collection, Iterable

from omnidist.errors import print_to_stderr
from omnidist.launcher import reaper
from omnidist.launcher.rank_processes import RankProcesses
from omnidist.system.clock import RunningTime

_NOTICE_SECONDS = 0.9  # how long after a failure a waiting rank has to raise PeerLostError
_SHORT_SECONDS = 1.5  # when a rank with no grace period is killed; those must be gone within 2 s
_QUIET_SECONDS = 2  # how long the parent waits before it says which ranks it is waiting for


class Teardown:
    """Ends the ranks. Call `step` after each `RankProcesses.update`, until no rank is running."""

    def __init__(self, ranks: RankProcesses, grace: float, given_grace: Collection[int] = ()):
        """`grace` is the grace period in seconds. The ranks in `given_grace` always get it."""
        self.signal_number = 0  # the signal to the parent that is ending the job, or 0
        self._ranks, self._grace, self._given_grace = ranks, grace, set(given_grace)
        self._time = RunningTime()
        self._handled: dict[int, int] = {}  # by rank: the signal that we sent, if it has a handler
        self._had_subprocesses: dict[int, bool] = {}  # by rank: whether our SIGTERM found any
        self._has_announced_wait = False

    def interrupt(self, number: int) -> None:
        """Forward a signal that ends the job. If this is the second such signal, kill all ranks."""
        ranks, states = self._ranks, self._ranks.states
        if self.signal_number:
            self._kill(ranks.running(), "at the second signal")
            return
        self.signal_number, self._time, self._has_announced_wait = number, RunningTime(), False
        ready = [rank for rank in ranks.running() if states[rank].is_ready]
        if number == signal.SIGINT:
            self._given_grace = set(ready)
        else:  # Skip a busy rank that has no handler: the signal would kill it.
            self._given_grace = set()
            ready = [r for r in ready if not states[r].is_busy or ranks.has_handler(r, number)]
        self._ask_to_end(ready, number)

    def step(self, cause_is_known: bool) -> None:
        """Signal or kill each rank whose time is up."""
        ranks, states, waited = self._ranks, self._ranks.states, self._time.seconds()
        running = ranks.running()
        self._end_subprocesses(ranks.statuses)
        in_grace = [rank for rank in running if self._gets_grace_period(rank, cause_is_known)]
        # An exiting rank gets time for its exit handlers, as its status may show the root cause.
        leaving = [
            rank for rank in running if rank not in in_grace and states[rank].is_about_to_exit
        ]
        rest = [rank for rank in running if rank not in in_grace and rank not in leaving]
        ranks.kill([rank for rank in rest if rank in ranks.signalled])  # It has ignored the signal.
        # A rank that is still importing gets SIGTERM at once, as SIGINT would print a traceback.
        due = [r for r in rest if waited >= _NOTICE_SECONDS or not states[r].is_ready]
        self._ask_to_end([rank for rank in due if rank not in ranks.signalled], signal.SIGTERM)
        if waited >= _SHORT_SECONDS:
            self._kill(leaving, f"after {_SHORT_SECONDS:g} s")
        if waited >= self._grace:
            # A rank may just be waiting for its subprocesses, as after a pool's `with` block.
            self._end_subprocesses(in_grace)
            is_last = waited >= self._grace + _SHORT_SECONDS
            late = [rank for rank in in_grace if is_last or not self._had_subprocesses[rank]]
            self._kill(late, f"after {self._grace:g} s (OMNIDIST_GRACE)")
        elif waited >= min(_QUIET_SECONDS, self._grace / 2):
            self._announce_wait([rank for rank in in_grace if not states[rank].is_exiting])

    def _end_subprocesses(self, targets: Iterable[int]) -> None:
        for rank in set(targets) - self._had_subprocesses.keys():
            pids = self._ranks.subprocesses_of(rank)
            self._had_subprocesses[rank] = reaper.send_signal(pids, signal.SIGTERM)

    def _ask_to_end(self, targets: list[int], number: int) -> None:
        self._ranks.signalled.update(targets)
        self._handled |= dict.fromkeys(self._ranks.forward_signal(number, targets), number)

    def _gets_grace_period(self, rank: int, cause_is_known: bool) -> bool:
        state, number = self._ranks.states[rank], self._handled.get(rank)
        if rank in self._given_grace or state.is_busy:
            return True
        if number and state.is_ready and number not in state.unhandled_signals:
            return True  # The script's own handler is running.
        if (
            state.failed
            and not state.uses_should_stop
            and self._ranks.has_handler(rank, signal.SIGTERM)
        ):
            return True  # Send no SIGTERM: its handler would cut the exit handlers short.
        return state.script_has_ended and not cause_is_known

    def _announce_wait(self, targets: list[int]) -> None:
        if targets and not self._has_announced_wait:
            self._has_announced_wait = True
            hint = " Ctrl-C ends all now." if self.signal_number else ""
            print_to_stderr(
                f"omnidist: waiting up to {self._grace:g} s (OMNIDIST_GRACE) for "
                f"{self._ranks.name(targets)} to clean up.{hint}"
            )

    def _kill(self, targets: list[int], when: str) -> None:
        self._ranks.kill(targets)
        if busy := [rank for rank in targets if not self._ranks.states[rank].is_exiting]:
            print_to_stderr(
                f"omnidist: killed {self._ranks.name(busy)} {when}, with the clean-up unfinished."
            )
