"""Holds this rank's view of one group: the members, and how many calls the rank has made."""

import operator
from collections.abc import Iterable
from typing import Any

from omnidist.errors import OmnidistError, name_ranks
from omnidist.native import prefer_native
from omnidist.system.settings import Settings

WORLD = "world"
# Starts the id of an emergency group, in which ranks meet when their usual group may be broken.
EMERGENCY_PREFIX = "emergency"


@prefer_native
class CallState:
    """The fields of a group that the call frame uses. In C they are the fields of a struct."""

    rank: int
    size: int
    settings: Settings
    is_busy = False  # A collective is running.
    call = ""  # the name of the current or latest collective
    calls = 0
    exchanges = 0  # completed so far
    rejected_calls = 0  # calls that raised before any exchange, since the last mismatch
    # The type and text that later collectives raise. (An exception object would hold frames.)
    failure: tuple[type[OmnidistError], str] | None = None


class GroupState(CallState):
    """The state of a group that waiters and the failure detector need."""

    def __init__(
        self, id: str, label: str, ranks: tuple[int, ...], world_rank: int, settings: Settings
    ):
        self.id = id  # the same on all members, and on no other group of the job
        self.label = label  # names the group in error messages; empty for the world
        self.ranks = ranks  # the members' world ranks
        self.world_rank, self.rank, self.size = world_rank, ranks.index(world_rank), len(ranks)
        self.settings = settings
        self.is_broken = False  # The group has failed, as opposed to being closed.
        self.is_exiting = False

    @property
    def other_world_ranks(self) -> list[int]:
        return [rank for rank in self.ranks if rank != self.world_rank]

    @property
    def in_group_phrase(self) -> str:
        """The words " in <label>" for an error message, or "" for the world."""
        return f" in {self.label}" if self.label else ""

    def name_members(self, members: Iterable[int]) -> str:
        """Name these members by their world ranks, which are how the user knows the processes."""
        return name_ranks(self.ranks[member] for member in members)

    def check_rank(self, name: str, rank: Any) -> int:
        """Return an argument such as `src` as an int, or raise if it is no rank of this group."""
        try:
            index = operator.index(rank)
        except TypeError:
            index = None
        if index is None or isinstance(rank, bool):
            raise TypeError(f"{name} must be a rank, an int, not {rank!r}")
        if not 0 <= index < self.size:
            raise ValueError(
                f"{name} must be a rank from 0 to {self.size - 1}{self.in_group_phrase}, not {rank}"
            )
        return index

    def fail(self, kind: type[OmnidistError], cause: str) -> None:
        text = f"{self.label or 'the group'} is unusable since this: {cause}"
        self.failure = self.failure or (kind, text)
        self.is_broken = True

    def raise_if_exiting(self) -> None:
        if self.is_exiting:
            raise SystemExit  # Only a daemon thread gets here, and this ends it silently.

    def raise_if_unusable(self) -> None:
        self.raise_if_exiting()
        self.raise_if_failed()  # Another thread may have closed the group.

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self.failure[0](self.failure[1])
