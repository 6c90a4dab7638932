"""Defines MPI's `Win`, for memory that the ranks of one host share and access directly."""

import itertools
import mmap
import operator
from functools import partial

from omnidist.calls.call import Call
from omnidist.compat.mpi.comm import COMM_SELF, Comm
from omnidist.compat.mpi.constants import ERR_OTHER, ERR_SIZE, ERR_WIN, PROC_NULL
from omnidist.compat.mpi.handles import ExplainingHandle, MPIError
from omnidist.runtime.subgroups import rendezvous_in
from omnidist.system.shared_files import SharedFile


class Win(ExplainingHandle):
    """Shared memory, in which the parts of the ranks lie one after another."""

    _comm: Comm | None = None
    _parts: list[tuple[memoryview, int]]  # by rank: its memory, and its `disp_unit`

    @classmethod
    def Allocate_shared(
        cls, size: int, disp_unit: int = 1, info: object = None, comm: Comm = COMM_SELF
    ) -> "Win":
        """Allocate `size` bytes for this rank. All ranks of `comm` must call it, on one host."""
        own = operator.index(size), operator.index(disp_unit)
        sizes, units = zip(*comm.allgather(own), strict=True)
        if min(sizes) < 0 or min(units) < 1:
            wanted = "a window needs sizes of 0 or more and a disp_unit of 1 or more"
            raise MPIError(ERR_SIZE, f"{wanted}, not {list(sizes)} and {list(units)}")
        win, own_comm = cls(), Comm(comm).Dup()  # The caller may free `comm` before the window.
        memory = memoryview(_map_shared(own_comm, max(1, sum(sizes))))
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        win._parts = [(memory[a:b], unit) for (a, b), unit in zip(edges, units, strict=True)]
        win._comm = own_comm
        return win

    def Shared_query(self, rank: int) -> tuple[memoryview, int]:
        """Return that rank's memory and `disp_unit`; for PROC_NULL, the first that has any."""
        context = self._open_comm()._context
        if rank == PROC_NULL:
            return next((part for part in self._parts if part[0]), self._parts[0])
        return self._parts[context.check_rank("rank", rank)]

    def tomemory(self) -> memoryview:
        return self.Shared_query(self._open_comm().rank)[0]

    def Fence(self, assertion: int = 0) -> None:
        self._open_comm().Barrier()

    def Lock_all(self, assertion: int = 0) -> None:
        """Only check that the window is open: this lock is shared, and no lock is exclusive."""
        self._open_comm()

    def Sync(self) -> None:
        """Only check that the window is open: any message or collective orders the accesses."""
        self._open_comm()

    Unlock_all = Sync

    def Free(self) -> None:
        """Release the window, on all ranks together. An array over its memory stays valid."""
        self.Fence()
        self._open_comm().Free()
        self._comm, self._parts = None, []

    def __bool__(self) -> bool:
        return self._comm is not None

    def _open_comm(self) -> Comm:
        if self._comm is None:
            raise MPIError(ERR_WIN, "the window is null, or has been freed")
        return self._comm


def _map_shared(comm: Comm, length: int) -> mmap.mmap:
    group, peers = comm._context.group, comm._context.session.world.peers
    if not peers or group.size == 1:
        return mmap.mmap(-1, length)
    memory, problem = None, "the ranks are on several hosts; use Split_type(COMM_TYPE_SHARED)"
    if len({peers.hosts[rank] for rank in group.ranks}) == 1:
        create = partial(SharedFile.create, "omnidist-window", length)
        call = Call("Allocate_shared", group=group)
        with call, call.abandon_on_error(), rendezvous_in(group) as rendezvous:
            memory, problem = rendezvous.share_file(0, create, lambda f: mmap.mmap(f.fd, length))
    if memory is None:
        comm.Free()
        raise MPIError(ERR_OTHER, f"Allocate_shared cannot have shared memory: {problem}")
    return memory
