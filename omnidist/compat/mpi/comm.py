"""Defines `Comm`, with mpi4py's methods for collectives, messages and new communicators."""

import operator
import warnings
from sys import modules
from types import SimpleNamespace
from typing import Any, NoReturn

from omnidist.compat.mpi import constants, p2p
from omnidist.compat.mpi.buffer_collectives import on_buffers
from omnidist.compat.mpi.constants import ANY_SOURCE, ANY_TAG, ERR_ARG, ERR_COMM, UNDEFINED
from omnidist.compat.mpi.context import Kind
from omnidist.compat.mpi.groups import Group, group_of
from omnidist.compat.mpi.handles import Handle, MPIError, lacks
from omnidist.compat.mpi.object_collectives import (
    on_objects,
    reduce_objects,
    run_on_objects,
    scan_objects,
)
from omnidist.compat.mpi.operations import SUM
from omnidist.compat.mpi.p2p import BUFFERED, OBJECT, STANDARD, SYNCHRONOUS, MessageContext
from omnidist.compat.mpi.requests import Request, request_for
from omnidist.compat.mpi.session import check_current, check_not_a_child, join, world_rank_and_size
from omnidist.compat.mpi.status import Status
from omnidist.compat.mpi.torch_modes import Uncompiled, is_dynamo_compiling
from omnidist.errors import MismatchError, call_site, short_path
from omnidist.launcher import rank_hooks
from omnidist.runtime.group import Subgroup
from omnidist.runtime.process import process

_BARRIER = on_buffers("Barrier", Kind.BARRIER | Kind.ALL)
_BCAST = on_buffers("Bcast", Kind.BROADCAST)
_GATHER = on_buffers("Gather", Kind.GATHER)
_GATHERV = on_buffers("Gatherv", Kind.GATHER | Kind.VECTOR)
_ALLGATHER = on_buffers("Allgather", Kind.GATHER | Kind.ALL)
_ALLGATHERV = on_buffers("Allgatherv", Kind.GATHER | Kind.ALL | Kind.VECTOR)
_SCATTER = on_buffers("Scatter", Kind.SCATTER)
_SCATTERV = on_buffers("Scatterv", Kind.SCATTER | Kind.VECTOR)
_ALLTOALL = on_buffers("Alltoall", Kind.SCATTER | Kind.ALL)
_ALLTOALLV = on_buffers("Alltoallv", Kind.SCATTER | Kind.ALL | Kind.VECTOR)
_REDUCE = on_buffers("Reduce", Kind.REDUCE)
_ALLREDUCE = on_buffers("Allreduce", Kind.REDUCE | Kind.ALL)
_SCAN = on_buffers("Scan", Kind.SCAN | Kind.ALL)
_EXSCAN = on_buffers("Exscan", Kind.EXSCAN | Kind.ALL)
_REDUCE_SCATTER = on_buffers("Reduce_scatter", Kind.REDUCE_SCATTER | Kind.ALL | Kind.VECTOR)
_REDUCE_SCATTER_BLOCK = on_buffers("Reduce_scatter_block", Kind.REDUCE_SCATTER | Kind.ALL)
_BCAST_OBJECTS = on_objects("bcast", Kind.BROADCAST)
_GATHER_OBJECTS = on_objects("gather", Kind.GATHER)
_ALLGATHER_OBJECTS = on_objects("allgather", Kind.GATHER | Kind.ALL)
_SCATTER_OBJECTS = on_objects("scatter", Kind.SCATTER)
_ALLTOALL_OBJECTS = on_objects("alltoall", Kind.SCATTER | Kind.ALL)

_PREDEFINED = "COMM_WORLD", "COMM_SELF"
# For a communicator that is null, freed or not yet used. Its `world` equals no process's world.
_NO_CONTEXT: Any = SimpleNamespace(session=SimpleNamespace(world=object()))

_ATTRIBUTES = {
    constants.TAG_UB: p2p.MAX_TAG,
    constants.IO: ANY_SOURCE,
    constants.WTIME_IS_GLOBAL: 0,
    constants.UNIVERSE_SIZE: None,
    constants.APPNUM: 0,
}
_COLLECTIVES = """Allgather Allgatherv Allreduce Alltoall Alltoallv Alltoallw Barrier Bcast
    Exscan Gather Gatherv Reduce Reduce_scatter Reduce_scatter_block Scan Scatter Scatterv"""
_LACKING = """Accept Ack_failed Agree Alltoallw Attach_buffer Bsend_init Call_errhandler Cart_map
    Connect Create_cart Create_dist_graph Create_dist_graph_adjacent Create_errhandler
    Create_from_group Create_graph Create_intercomm Create_keyval Delete_attr Detach_buffer
    Disconnect Dup_with_info Flush_buffer Free_keyval Get_errhandler Get_failed Get_info Get_name
    Get_parent Get_topology Graph_map Iagree Idup Idup_with_info Iflush_buffer Improbe Is_revoked
    Isendrecv Isendrecv_replace Ishrink Join Mprobe Precv_init Psend_init Recv_init Revoke
    Rsend_init Send_init Set_attr Set_errhandler Set_info Set_name Shrink Spawn Spawn_multiple
    Ssend_init improbe info is_topo mprobe name topology"""


@lacks(*_LACKING.split())
@lacks(*(each for name in _COLLECTIVES.split() for each in (f"I{name.lower()}", f"{name}_init")))
class Comm(Handle):
    """An MPI communicator. All its members must call its collectives in the same order."""

    _context: MessageContext = _NO_CONTEXT

    def __new__(cls, comm: "Comm | None" = None, *_: object, **__: object) -> "Comm":
        """Share `comm`'s context here, since mpi4py lets a subclass skip `__init__`."""
        self = super().__new__(cls)
        if isinstance(comm, Comm):
            self._context, self._constant = comm._context, comm._constant
        elif comm is not None and cls in (Comm, Intracomm):
            raise TypeError(f"a communicator is made from another one, not from {comm!r}")
        return self

    def Get_rank(self) -> int:
        context = self._context
        if context.session.world is process.world:
            return context.rank
        if process.is_parent and self._constant == "COMM_WORLD":  # as omnidist's `get_rank` does
            process.advise_init()
            return -1
        return self._rank_and_size()[0]

    def Get_size(self) -> int:
        context = self._context
        return context.size if context.session.world is process.world else self._rank_and_size()[1]

    def Get_group(self) -> Group:
        group = _context_of(self).group
        return group_of(group.ranks, group.world_rank)

    def Is_inter(self) -> bool:
        return False

    def Is_intra(self) -> bool:
        return True

    rank, size, group = property(Get_rank), property(Get_size), property(Get_group)
    is_inter, is_intra = property(Is_inter), property(Is_intra)

    def Get_attr(self, keyval: int) -> int | None:
        if keyval not in _ATTRIBUTES:
            raise MPIError(
                constants.ERR_KEYVAL, f"{keyval} is no predefined attribute, such as MPI.TAG_UB"
            )
        return _ATTRIBUTES[keyval]

    def Compare(self, comm: "Comm") -> int:
        order: int = self.group.Compare(comm.group)
        return constants.CONGRUENT if order == constants.IDENT and self != comm else order

    # ---- Collectives on objects ----

    def bcast(self, obj: Any, root: int = 0) -> Any:
        return run_on_objects(_context_of(self), _BCAST_OBJECTS, obj, root)[0]

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        return run_on_objects(_context_of(self), _GATHER_OBJECTS, sendobj, root) or None

    def allgather(self, sendobj: Any) -> list[Any]:
        return run_on_objects(_context_of(self), _ALLGATHER_OBJECTS, sendobj, 0)

    def scatter(self, sendobj: Any, root: int = 0) -> Any:
        return run_on_objects(_context_of(self), _SCATTER_OBJECTS, sendobj, root)[0]

    def alltoall(self, sendobj: Any) -> list[Any]:
        return run_on_objects(_context_of(self), _ALLTOALL_OBJECTS, sendobj, 0)

    def reduce(self, sendobj: Any, op: Any = SUM, root: int = 0) -> Any:
        return reduce_objects(_context_of(self), sendobj, op, root, to_all=False)

    def allreduce(self, sendobj: Any, op: Any = SUM) -> Any:
        return reduce_objects(_context_of(self), sendobj, op, 0, to_all=True)

    def scan(self, sendobj: Any, op: Any = SUM) -> Any:
        return scan_objects(_context_of(self), "scan", Kind.SCAN, sendobj, op)

    def exscan(self, sendobj: Any, op: Any = SUM) -> Any:
        return scan_objects(_context_of(self), "exscan", Kind.EXSCAN, sendobj, op)

    # ---- Collectives on buffers, which write into `buf` or `recvbuf` ----

    def Barrier(self) -> None:
        _eager_context(self).run(_BARRIER, None, None, 0, None)

    barrier = Barrier

    def Bcast(self, buf: Any, root: int = 0) -> None:
        _eager_context(self).run(_BCAST, None, buf, root, None)

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        _eager_context(self).run(_GATHER, sendbuf, recvbuf, root, None)

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        _eager_context(self).run(_GATHERV, sendbuf, recvbuf, root, None)

    def Allgather(self, sendbuf: Any, recvbuf: Any) -> None:
        _eager_context(self).run(_ALLGATHER, sendbuf, recvbuf, 0, None)

    def Allgatherv(self, sendbuf: Any, recvbuf: Any) -> None:
        _eager_context(self).run(_ALLGATHERV, sendbuf, recvbuf, 0, None)

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        _eager_context(self).run(_SCATTER, sendbuf, recvbuf, root, None)

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0) -> None:
        _eager_context(self).run(_SCATTERV, sendbuf, recvbuf, root, None)

    def Alltoall(self, sendbuf: Any, recvbuf: Any) -> None:
        _eager_context(self).run(_ALLTOALL, sendbuf, recvbuf, 0, None)

    def Alltoallv(self, sendbuf: Any, recvbuf: Any) -> None:
        _eager_context(self).run(_ALLTOALLV, sendbuf, recvbuf, 0, None)

    def Reduce(self, sendbuf: Any, recvbuf: Any, op: Any = SUM, root: int = 0) -> None:
        _eager_context(self).run(_REDUCE, sendbuf, recvbuf, root, op)

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Any = SUM) -> None:
        _eager_context(self).run(_ALLREDUCE, sendbuf, recvbuf, 0, op)

    def Scan(self, sendbuf: Any, recvbuf: Any, op: Any = SUM) -> None:
        _eager_context(self).run(_SCAN, sendbuf, recvbuf, 0, op)

    def Exscan(self, sendbuf: Any, recvbuf: Any, op: Any = SUM) -> None:
        _eager_context(self).run(_EXSCAN, sendbuf, recvbuf, 0, op)

    def Reduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Any = SUM
    ) -> None:
        _eager_context(self).run(_REDUCE_SCATTER, sendbuf, (recvbuf, recvcounts), 0, op)

    def Reduce_scatter_block(self, sendbuf: Any, recvbuf: Any, op: Any = SUM) -> None:
        _eager_context(self).run(_REDUCE_SCATTER_BLOCK, sendbuf, (recvbuf, None), 0, op)

    # ---- Messages ----

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        _eager_context(self).send("send", obj, False, dest, tag, STANDARD)

    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        _eager_context(self).send("Send", buf, True, dest, tag, STANDARD)

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return request_for(_eager_context(self).send(None, obj, False, dest, tag, STANDARD))

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return request_for(_eager_context(self).send(None, buf, True, dest, tag, STANDARD))

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        _eager_context(self).send("ssend", obj, False, dest, tag, SYNCHRONOUS)

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        _eager_context(self).send("Ssend", buf, True, dest, tag, SYNCHRONOUS)

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return request_for(
            _eager_context(self).send(None, obj, False, dest, tag, SYNCHRONOUS), False
        )

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return request_for(
            _eager_context(self).send(None, buf, True, dest, tag, SYNCHRONOUS), False
        )

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        _eager_context(self).send("bsend", obj, False, dest, tag, BUFFERED)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        _eager_context(self).send("Bsend", buf, True, dest, tag, BUFFERED)

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return request_for(_eager_context(self).send(None, obj, False, dest, tag, BUFFERED))

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return request_for(_eager_context(self).send(None, buf, True, dest, tag, BUFFERED))

    Rsend, Irsend = Send, Isend  # A receive that is posted beforehand makes no difference.

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        if buf is not None:  # A script that calls recv(1) may think that 1 is the source.
            warnings.warn("recv's first argument, buf, is deprecated and unused", stacklevel=2)
        return _eager_context(self).receive("recv", OBJECT, source, tag, status)

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        _eager_context(self).receive("Recv", buf, source, tag, status)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        """Start to receive an object of any size. `buf` is not needed."""
        return request_for(_eager_context(self).receive(None, OBJECT, source, tag, None))

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return request_for(_eager_context(self).receive(None, buf, source, tag, None))

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        sent = sendobj, False, dest, sendtag
        return _eager_context(self).sendrecv("sendrecv", sent, OBJECT, source, recvtag, status)

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        sent = sendbuf, True, dest, sendtag
        _eager_context(self).sendrecv("Sendrecv", sent, recvbuf, source, recvtag, status)

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        self.Sendrecv(buf, dest, sendtag, buf, source, recvtag, status)  # The send copies first.

    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return _eager_context(self).probe("Probe", source, tag, status)

    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        return _eager_context(self).probe(None, source, tag, status)

    probe, iprobe = Probe, Iprobe

    # ---- New communicators ----

    def Split(self, color: int = 0, key: int = 0) -> "Comm":
        if (color := operator.index(color)) < 0 and color != UNDEFINED:
            raise MPIError(ERR_ARG, f"color must be 0 or more, or MPI.UNDEFINED, not {color}")
        return self._split("Split", color, key)

    def Split_type(self, split_type: int, key: int = 0, info: object = None) -> "Comm":
        if split_type not in (constants.COMM_TYPE_SHARED, UNDEFINED):
            raise MPIError(ERR_ARG, f"split_type must be MPI.COMM_TYPE_SHARED, not {split_type}")
        session = _context_of(self).session
        peers = session.world.peers
        host = peers.hosts[session.group.rank] if peers else 0
        return self._split("Split_type", UNDEFINED if split_type == UNDEFINED else host, key)

    def Dup(self, info: object = None) -> "Comm":
        return self._split("Dup", 0, 0)

    def Clone(self) -> "Comm":
        return self.Dup()

    def Create(self, group: Group) -> "Comm":
        """Return a communicator for `group`. All ranks call it, but may give disjoint groups."""
        ranks = self._world_ranks_of(group)
        made = self._split("Create", UNDEFINED if group.rank < 0 else ranks, group.rank)
        if made and made._context.group.ranks != ranks:
            raise MismatchError(
                f"Create at {short_path(call_site())} was given the job's ranks {list(ranks)}, "
                f"but only {list(made._context.group.ranks)} of them gave that group."
            )
        return made

    def Create_group(self, group: Group, tag: int = 0) -> "Comm":
        """Return a communicator for `group`. Only the group's members need to call it."""
        context, ranks = _context_of(self), self._world_ranks_of(group)
        if group.rank < 0:
            return self._new_comm(_NO_CONTEXT)
        counts = context.session.create_group_counts
        key = context.group.id, ranks, operator.index(tag)
        counts[key] += 1
        return self._new_comm(context.create_child("Create_group", ranks, (key, counts[key])))

    def Free(self) -> None:
        """Release the communicator. Receives that were posted on it can still complete."""
        if self._constant:
            raise MPIError(ERR_COMM, f"{self} is predefined, and cannot be freed")
        Subgroup((context := _context_of(self)).group).close()
        # Close the mailbox, or its unread messages would fill their senders' backlog for ever.
        context.router.close_mailbox(context.mailbox)
        self._context = _NO_CONTEXT

    def free(self) -> None:
        if self and not self._constant:
            self.Free()

    def Abort(self, errorcode: int = 0) -> NoReturn:
        """End the whole job at once. Its exit status is `errorcode`, or 1 in place of 0."""
        rank = world_rank_and_size()[0]
        text = f"rank {rank} called Abort({errorcode}) at {short_path(call_site())}"
        rank_hooks.abort(operator.index(errorcode) % 256 or 1, text)

    def _split(self, call: str, color: object, key: int) -> "Comm":
        context = _context_of(self)
        group, own = context.group, (color, operator.index(key))
        colors_and_keys = run_on_objects(context, on_objects(call, Kind.GATHER | Kind.ALL), own, 0)
        if color == UNDEFINED:
            return self._new_comm(_NO_CONTEXT)
        members = sorted((k, member) for member, (c, k) in enumerate(colors_and_keys) if c == color)
        ranks = tuple(group.ranks[member] for _, member in members)
        return self._new_comm(context.create_child(call, ranks, group.exchanges))

    def _new_comm(self, context: MessageContext) -> "Comm":
        comm = Comm.__new__(type(self))
        comm._context = context
        return comm

    def _world_ranks_of(self, group: Group) -> tuple[int, ...]:
        if not isinstance(group, Group):
            raise TypeError(f"group must be from Get_group(), not {group!r}")
        if not _context_of(self).group_rank_of.keys() >= set(group._world_ranks):
            raise MPIError(
                constants.ERR_GROUP, "the group has ranks that are not in this communicator"
            )
        return group._world_ranks

    def _rank_and_size(self) -> tuple[int, int]:
        """Return the rank and the size without joining the job."""
        if self._constant in _PREDEFINED:
            return world_rank_and_size() if self._constant == "COMM_WORLD" else (0, 1)
        context = _context_of(self) if self._context is _NO_CONTEXT else self._context
        return context.rank, context.size

    def _identity(self) -> object:
        return self._constant if self._constant in _PREDEFINED else self._context

    def __reduce__(self) -> Any:
        original = next((each for each in (COMM_WORLD, COMM_SELF, COMM_NULL) if each == self), self)
        return super().__reduce__() if original is self else (Intracomm, (original,))

    def __bool__(self) -> bool:
        return self._identity() is not _NO_CONTEXT

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Comm) and self._identity() == other._identity()

    __hash__ = None  # type: ignore[assignment]


class Intracomm(Comm):
    """The only kind of communicator that the shim has."""


def _eager_context(comm: Comm) -> MessageContext:
    """Return `comm`'s context, in a form whose next call `torch.compile` does not trace."""
    context = comm._context
    is_current = context.session.world is process.world
    # Test `modules` first: calling `is_dynamo_compiling` would add about 10% to an `Iprobe`.
    if is_current and ("torch._dynamo" not in modules or not is_dynamo_compiling()):
        return context
    return Uncompiled(_context_of(comm))  # type: ignore[return-value]


def _context_of(comm: Comm) -> MessageContext:
    """Return `comm`'s context. COMM_WORLD and COMM_SELF get theirs on first use in each job."""
    context = comm._context
    if context.session.world is process.world:
        return context
    if comm._constant in _PREDEFINED:
        if context.session is not (session := join()):
            if comm._constant == "COMM_WORLD":
                check_not_a_child(session)
            comm._context = p2p.new_context(session, *session.predefined[comm._constant])
    elif context is _NO_CONTEXT:
        raise MPIError(ERR_COMM, "the communicator is COMM_NULL, or has been freed")
    else:
        check_current(context.session)
    return comm._context


COMM_WORLD, COMM_SELF, COMM_NULL = Intracomm(), Intracomm(), Comm()
COMM_WORLD._constant, COMM_SELF._constant = _PREDEFINED
COMM_NULL._constant = "COMM_NULL"
