"""Names the ranks that keep a job alive after the others have finished, and ends a hung actor."""

from omnidist.errors import name_ranks, print_to_stderr
from omnidist.launcher.rank_processes import RankProcesses
from omnidist.launcher.root_cause import Failure
from omnidist.system.clock import RunningTime
from omnidist.system.processes import LocalPeer, describe_processes
from omnidist.system.settings import Settings


class SilentRanks:
    """Watches the last rank that runs, or the last few if one feeds a queue that nobody reads."""

    def __init__(self, ranks: RankProcesses, settings: Settings):
        self._ranks, self._settings = ranks, settings
        self._time: RunningTime | None = None  # since the other ranks have finished
        self._last_call: dict[int, tuple[int, float]] = {}  # by rank: its `calls`, and since when
        self._has_warned = False

    def check(self) -> Failure | None:
        """Warn once of such ranks. Return a failure if a sender has been silent for too long."""
        states, finished, running = self._ranks.states, self._ranks.statuses, self._ranks.running()
        senders = [rank for rank in running if finished.keys() & states[rank].feeds.values()]
        if not (senders or (finished and len(running) == 1)):
            return None
        self._time = self._time or RunningTime()
        waited = self._time.seconds()
        if waited >= self._settings.stall_warning and not self._has_warned:
            self._has_warned = True
            head = f"omnidist: this host's other ranks finished {waited:.0f} s ago; the job waits"
            print_to_stderr(f"{head} for {name_ranks(running)}.", *self._stacks(running))
        for rank in senders if senders == running else ():  # Another rank may be evaluating.
            if self._last_call.get(rank, [None])[0] != states[rank].calls:
                self._last_call[rank] = states[rank].calls, waited
            if waited - self._last_call[rank][1] >= self._settings.timeout:
                cause = (
                    f"omnidist: rank {rank} has made no call for {self._settings.timeout:g} s "
                    "(OMNIDIST_TIMEOUT), and feeds a queue whose receiver has finished."
                )
                return Failure(rank, 1, "\n".join([*self._stacks([rank]), cause]))
        return None

    def _stacks(self, ranks: list[int]) -> list[str]:
        exposed = {rank: self._ranks.states[rank].process for rank in ranks}
        return describe_processes({r: LocalPeer(each) for r, each in exposed.items() if each})
