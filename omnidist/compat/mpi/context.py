"""Holds the state behind a communicator, and runs its collectives in C or else in Python."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from omnidist.calls.call import Call
from omnidist.calls.signature import signature_of
from omnidist.compat.mpi.constants import ERR_OTHER, ERR_RANK, ERR_ROOT
from omnidist.compat.mpi.handles import MPIError
from omnidist.compat.mpi.session import Session
from omnidist.compat.mpi.torch_modes import run_eagerly
from omnidist.errors import name_ranks
from omnidist.runtime.communicator import Communicator
from omnidist.runtime.group import close_dropped_groups
from omnidist.runtime.process import process
from omnidist.runtime.subgroups import MAX_OPEN_GROUPS, create_group
from omnidist.transport.hashing import stable_hash
from omnidist.transport.p2p.router import Mailbox

C = TypeVar("C", bound="Context")


class Kind:
    """Numbers the collectives as native/bind/mpi.c does. A kind is a pattern, plus any flags."""

    BARRIER, BROADCAST, GATHER, SCATTER, REDUCE = range(5)
    SCAN, EXSCAN, REDUCE_SCATTER = range(5, 8)  # C declines these on buffers.
    PATTERN = 7  # the mask that leaves out the flags
    ALL, VECTOR, OBJECTS = 8, 16, 32  # With ALL, every rank is a root.


class CollectiveSpec(NamedTuple):
    """Describes one of MPI's collectives. The C extension reads the first three fields."""

    name: str
    kind: int
    signature: int
    python_path: Callable[..., Any]  # runs the calls that C declines
    options: str  # what else the ranks must agree on
    pattern: int  # `kind` without its flags
    has_root: bool
    hides_root: bool  # Errors and traces leave the root out, since the user has not chosen it.


@functools.lru_cache(maxsize=1024)
def collective(
    name: str, kind: int, path: Callable[..., Any], options: str = "", hides_root: bool = False
) -> CollectiveSpec:
    signature = signature_of("MPI", name, kind, options)
    pattern, has_root = kind & Kind.PATTERN, not kind & Kind.ALL
    return CollectiveSpec(name, kind, signature, path, options, pattern, has_root, hides_root)


class Context:
    """A communicator's state: a group for its collectives, and a mailbox for its messages."""

    def __init__(self, session: Session, group: Communicator, mailbox: Mailbox):
        self.session, self.group, self.mailbox = session, group, mailbox
        self.router, self.mailbox_id, self.ranks = session.router, mailbox.id, group.ranks
        self.rank, self.size = group.rank, group.size
        self.group_rank_of = {rank: member for member, rank in enumerate(group.ranks)}

    def check_rank(self, name: str, given: Any) -> int:
        if not 0 <= (rank := operator.index(given)) < self.size:
            text = f"{name} must be a rank from 0 to {self.size - 1}, not {rank}"
            raise MPIError(ERR_ROOT if name == "root" else ERR_RANK, text)
        return rank

    def run(
        self,
        spec: CollectiveSpec,
        sent: Any,
        received: Any,
        root: Any,
        op: Any,
        tried: bool = False,
    ) -> Any:
        """Run a collective on its Python path. `tried` says that the fast path met a mismatch."""
        process.count_call()
        arguments = self, spec, sent, received, self.check_rank("root", root), op, tried
        outcome = run_eagerly(spec.python_path, *arguments)
        if self.router.has_posted_receives:
            self.router.make_progress()
        return outcome

    def python_call(self, spec: CollectiveSpec, root: int, tried: bool, options: str = "") -> Call:
        """Return the frame for a collective's Python path."""
        call = Call(spec.name, tried, self.group)
        root_option = f"root={root}" if spec.has_root and not spec.hides_root else ""
        call.options = ", ".join(filter(None, [options or spec.options, root_option]))
        return call

    def create_child(self: C, call: str, world_ranks: tuple[int, ...], origin: object) -> C:
        """Return the context of a new communicator. Collective among its `world_ranks`.

        All must pass the same `origin`, which distinguishes communicators that have the same ranks.
        """
        close_dropped_groups()
        if len(process.subgroups) >= MAX_OPEN_GROUPS:
            advice = "Free those that are done with."
            raise MPIError(ERR_OTHER, f"a rank may have {MAX_OPEN_GROUPS} communicators. {advice}")
        id = f"{stable_hash(self.group.id, world_ranks, origin):016x}"
        # The mailbox must be open before any member can send to it.
        mailbox = Mailbox(self.router, "MPI", id)
        label = f"a communicator from {call} ({name_ranks(world_ranks)})"
        group = create_group(self.session.world, id, label, world_ranks, call)
        context = type(self)(self.session, group, mailbox)
        process.subgroups[context.group] = weakref.ref(context)
        return context
