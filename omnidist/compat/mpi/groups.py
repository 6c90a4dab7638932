"""Defines MPI's `Group`: an ordered set of ranks, from which a communicator can be made."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from omnidist.compat.mpi import constants
from omnidist.compat.mpi.constants import ERR_ARG, ERR_GROUP, ERR_RANK, PROC_NULL, UNDEFINED
from omnidist.compat.mpi.handles import ExplainingHandle, MPIError
from omnidist.compat.mpi.session import world_rank_and_size

Ranges = Sequence[tuple[int, int, int]]  # each is a first rank, a last rank and a stride


class Group(ExplainingHandle):
    """An ordered set of ranks. `rank` is UNDEFINED in a process that is not a member."""

    _members: tuple[int, ...] | None = None  # their world ranks; None in a null group
    _own = -1  # this process's world rank

    def __init__(self, group: "Group | None" = None):
        if group is not None:
            self._members, self._own = group._members, group._own

    @property
    def _world_ranks(self) -> tuple[int, ...]:
        if self._members is None:
            raise MPIError(ERR_GROUP, "the group is GROUP_NULL, or has been freed")
        return self._members

    def Get_size(self) -> int:
        return len(self._world_ranks)

    def Get_rank(self) -> int:
        return self._world_ranks.index(self._own) if self._own in self._world_ranks else UNDEFINED

    size, rank = property(Get_size), property(Get_rank)

    def Translate_ranks(
        self, ranks: Sequence[int] | None = None, group: "Group | None" = None
    ) -> list[int]:
        """Return the ranks that these members have in `group`, which by default is the world's."""
        others = range(world_rank_and_size()[1]) if group is None else group._world_ranks
        rank_of = {member: rank for rank, member in enumerate(others)}
        return [
            rank if rank == PROC_NULL else rank_of.get(self._select([rank])[0], UNDEFINED)
            for rank in (range(self.size) if ranks is None else ranks)
        ]

    def Compare(self, group: "Group") -> int:
        own, other = self._world_ranks, group._world_ranks
        if set(own) != set(other):
            return constants.UNEQUAL
        return constants.IDENT if own == other else constants.SIMILAR

    def Dup(self) -> "Group":
        return group_of(self._world_ranks, self._own)

    def Incl(self, ranks: Sequence[int]) -> "Group":
        return group_of(self._select(ranks), self._own)

    def Excl(self, ranks: Sequence[int]) -> "Group":
        return self.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Ranges) -> "Group":
        for first, last, step in ranks:
            if not step or (last - first) * step < 0:
                raise MPIError(ERR_ARG, f"steps of {step} do not lead from {first} to {last}")
        return self.Incl([r for a, b, step in ranks for r in range(a, b + step // abs(step), step)])

    def Range_excl(self, ranks: Ranges) -> "Group":
        return self.Difference(self, self.Range_incl(ranks))

    @classmethod
    def Union(cls, group1: "Group", group2: "Group") -> "Group":
        members = dict.fromkeys(group1._world_ranks + group2._world_ranks)
        return group_of(members, max(group1._own, group2._own))

    @classmethod
    def Difference(cls, group1: "Group", group2: "Group") -> "Group":
        removed = set(group2._world_ranks)
        return group_of([r for r in group1._world_ranks if r not in removed], group1._own)

    @classmethod
    def Intersection(cls, group1: "Group", group2: "Group") -> "Group":
        return cls.Difference(group1, cls.Difference(group1, group2))

    def Free(self) -> None:
        if not self._constant:
            self._members = None

    free = Free

    def __bool__(self) -> bool:
        return self._members is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self._members == other._members

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> Any:
        if self._constant or self._members:
            return super().__reduce__()
        return Group, (GROUP_EMPTY if self else None,)

    def _select(self, given: Sequence[int]) -> list[int]:
        ranks, size = list(map(operator.index, given)), self.size
        if len({rank for rank in ranks if 0 <= rank < size}) < len(ranks):
            text = f"the ranks must be from 0 to {size - 1}, each at most once, not {ranks}"
            raise MPIError(ERR_RANK, text)
        return [self._world_ranks[rank] for rank in ranks]


def group_of(world_ranks: Iterable[int], own_world_rank: int) -> Group:
    group = Group()
    group._members, group._own = tuple(world_ranks), own_world_rank
    return group


GROUP_NULL, GROUP_EMPTY = Group(), group_of((), -1)
GROUP_NULL._constant, GROUP_EMPTY._constant = "GROUP_NULL", "GROUP_EMPTY"
