"""What ranks tell each other on the board: why they leave, and what they wait for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from omnidist.errors import name_ranks

SAME_CALLS = "Every rank must make the same calls in the same order"
SEE_ITS_ERROR = "Look for that rank's own error, above or in its log."

SAVING = "saving"  # an `Excuse`: it waits for the others to save with it
FINISHED = "finished"  # an `Excuse`: its script has ended, though its process may live on

Place = tuple[str, int]  # of a wait: its group, and its `exchange`


class Cause(NamedTuple):
    """Why a rank leaves a group. Those that leave because of it pass it on."""

    reason: str  # a clause, such as "rank 1 has finished"
    advice: str
    overdue: Sequence[int] = ()  # if it timed out: the ranks that it waited for
    circle: Sequence[str] = ()  # if it was deadlocked: the groups in which ranks waited
    signal: int = 0  # if one led to it
    is_clean: bool = False  # It has finished, as opposed to having failed.


def died(ranks: Sequence[int]) -> Cause:
    return Cause(
        f"{name_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} exited or died",
        "Look for its error above, or for a kill by the system, such as for memory.",
    )


class Departure(NamedTuple):
    time: float
    rank: int
    exchanges: int  # that it had completed
    cause: Cause


class Excuse(NamedTuple):
    """Why a rank will enter no further exchange for now. It has not left its groups."""

    cause: Cause
    progress: dict[str, int]  # the exchanges that it has completed in each of them
    whom: Sequence[int]  # the ranks that should not wait for it


class Waiting(NamedTuple):
    group: str
    exchange: int  # For a letter it is negative.
    where: str  # the call, its line and its group
    wakers: tuple[int, ...] = ()  # for a letter: the ranks of which any could end the wait
    looks: int = 0  # for a letter: in vain, since it saw a circle

    @property
    def place(self) -> Place:
        return self.group, self.exchange


class Status(NamedTuple):
    """What a rank said while it waited. It may have gone on since."""

    waits: list[Waiting]
    progress: dict[str, int]  # the exchanges that it had completed in each of its groups
    has_threads: bool  # others that have used omnidist
    frames: Mapping[str, Sequence[int]] = {}  # by rank: those that have arrived and been sent
