"""Defines what ranks publish about themselves: why they are absent, and what they wait for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from omnidist.errors import name_ranks

SAME_CALLS_ADVICE = "Every rank must make the same calls in the same order"
SEE_ITS_ERROR_ADVICE = "Look for that rank's own error, above or in its log."

# The kinds of `Absence`, in the order in which they are blamed for ending a wait:
DIED = "died"  # The rank's process has ended, and it had not left the group.
IN_EMERGENCY_GROUP = "emergency"  # The rank waits for the others to join an emergency group.
LEFT = "left"  # The rank has left the group, or the job.
SCRIPT_ENDED = "script ended"  # The rank's script has ended, though its process may live on.
FINALIZED = "finalized"  # The rank waits in MPI's Finalize, where it still takes in messages.
KINDS = DIED, IN_EMERGENCY_GROUP, LEFT, SCRIPT_ENDED, FINALIZED

WaitId = tuple[str, int]  # the `group` and `exchange` of a `WaitEntry`


class Cause(NamedTuple):
    """Says why a rank leaves a group. Ranks that leave as a result pass the same cause on."""

    reason: str  # a clause, such as "rank 1 has finished"
    advice: str
    overdue: Sequence[int] = ()  # after a timeout: the ranks that had not arrived
    deadlocked_groups: Sequence[str] = ()  # after a deadlock: the groups in which ranks waited
    signal: int = 0  # the signal that made the rank leave, or 0
    is_clean: bool = False  # The rank has finished, as opposed to having failed.
    may_recover: bool = False  # The rank has left during an exception, and may yet end well.


def leave_cause(rank: int, failure: str = "") -> Cause:
    """Return why the rank leaves: it has finished, unless `failure` says how it has failed."""
    if failure:
        return Cause(f"rank {rank} {failure}", SEE_ITS_ERROR_ADVICE)
    advice = f"{SAME_CALLS_ADVICE}; decide when to stop with dist_any()."
    return Cause(f"rank {rank} has finished", advice, is_clean=True)


def cause_for_dead_ranks(ranks: Sequence[int]) -> Cause:
    return Cause(
        f"{name_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} exited or died",
        "Look for its error above, or for a kill by the system, such as for memory.",
    )


class Absence(NamedTuple):
    """Says that a rank will enter no further exchange of a group, at least for now, and why."""

    rank: int
    kind: str
    cause: Cause
    exchanges: int = 0  # how many the rank had completed in the group
    time: float = 0  # when the rank left, by its own clock
    has_exited: bool = False


class WaitEntry(NamedTuple):
    """Describes one long wait: for a message if `wait_for` is set, and otherwise in an exchange."""

    group: str
    exchange: int  # the exchange's number; for a message, a unique negative number
    where: str  # the call, its line and its group
    wait_for: tuple[int, ...] = ()  # for a message: the ranks that could each end the wait
    checks: int = 0  # for a message: the deadlock checks made while a cycle was suspected

    @property
    def id(self) -> WaitId:
        return self.group, self.exchange


class WaitStatus(NamedTuple):
    """What a rank published while it waited. The rank may have moved on since."""

    waits: list[WaitEntry]
    progress: dict[str, int]  # how many exchanges the rank had completed in each group
    has_threads: bool  # whether more than one of its threads has used omnidist
    frames: Mapping[str, Sequence[int]] = {}  # by peer: ZeroMQ frames received and sent
