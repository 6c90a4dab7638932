"""One rank's place in one group, and how far it has come there."""

import operator
from collections.abc import Iterable
from typing import Any

from omnidist.errors import OmnidistError, name_ranks
from omnidist.system.settings import Settings

WORLD = "world"
EMERGENCY_PREFIX = "rescue"  # starts the id of a group that forms only for a save


class Membership:
    """Whoever runs the exchanges keeps `call`, `calls` and `exchanges` up to date."""

    def __init__(
        self, id: str, label: str, ranks: tuple[int, ...], world_rank: int, settings: Settings
    ):
        self.id = id  # the same on all members, and on no other group of the job
        self.label = label  # for messages; the world has none
        self.ranks = ranks  # the members' ranks in the job
        self.world_rank, self.rank, self.size = world_rank, ranks.index(world_rank), len(ranks)
        self.settings = settings
        self.call = ""
        self.calls = 0
        self.exchanges = 0
        self.emergency_groups = 0
        # What every later collective raises. Not the error itself, which would hold its frames.
        self.failure: tuple[type[OmnidistError], str] | None = None
        self.is_broken = False  # It has failed, as opposed to being closed.
        self.is_exiting = False

    @property
    def other_world_ranks(self) -> list[int]:
        """In the job."""
        return [rank for rank in self.ranks if rank != self.world_rank]

    @property
    def in_group_phrase(self) -> str:
        """To follow a phrase in a message."""
        return f" in {self.label}" if self.label else ""

    def name_members(self, members: Iterable[int]) -> str:
        """Messages give the job's ranks, by which the user finds the processes."""
        return name_ranks(self.ranks[member] for member in members)

    def check_rank(self, name: str, rank: Any) -> int:
        """An argument such as `src`."""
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
            raise SystemExit  # This is a daemon thread, which ends without a word.

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self.failure[0](self.failure[1])
