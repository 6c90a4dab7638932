"""Defines MPI's `Group`: an ordered set of ranks, from which a communicator can be made."""

import operator
from collections.abc import Sequence

from omnidist.compat.mpi.constants import ERR_RANK, UNDEFINED, Handle, MPIError


class Group(Handle):
    """An ordered set of ranks. `rank` is UNDEFINED in a process that is not a member."""

    def __init__(self, ranks: Sequence[int] = (), own: int = 0):
        """Take the world ranks of the members, and this process's own world rank."""
        self._world_ranks, self._own_world_rank = tuple(ranks), own
        self.size = len(ranks)
        self.rank = ranks.index(own) if own in ranks else UNDEFINED

    def Get_size(self) -> int:
        return self.size

    def Get_rank(self) -> int:
        return self.rank

    def Incl(self, ranks: Sequence[int]) -> "Group":
        members = [self._world_ranks[rank] for rank in self._check_ranks(ranks)]
        return Group(members, self._own_world_rank)

    def Excl(self, ranks: Sequence[int]) -> "Group":
        return self.Incl(sorted(set(range(self.size)) - set(self._check_ranks(ranks))))

    def Free(self) -> None:
        """Do nothing: a group holds no resources."""

    free = Free

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self._world_ranks == other._world_ranks

    __hash__ = None  # type: ignore[assignment]

    def _check_ranks(self, given: Sequence[int]) -> list[int]:
        ranks = [operator.index(rank) for rank in given]
        if len(set(ranks) & set(range(self.size))) < len(ranks):
            text = f"the ranks must be from 0 to {self.size - 1}, each at most once, not {ranks}"
            raise MPIError(ERR_RANK, text)
        return ranks
