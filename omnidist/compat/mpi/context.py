"""Holds the state behind a communicator, and runs its collectives in C or else in Python."""

import contextlib
import operator
import weakref
from collections.abc import Iterator
from typing import Any

from omnidist.calls.call import Call
from omnidist.compat.mpi.buffers import extension
from omnidist.compat.mpi.constants import ANY_SOURCE, ERR_OTHER, ERR_RANK, ERR_ROOT, MPIError
from omnidist.compat.mpi.patterns import CollectiveSpec
from omnidist.compat.mpi.session import Session
from omnidist.compat.mpi.torch_modes import disable, is_dynamo_compiling, run_eagerly
from omnidist.errors import name_ranks
from omnidist.runtime.communicator import Communicator
from omnidist.runtime.group import close_dropped_groups
from omnidist.runtime.process import process
from omnidist.runtime.subgroups import MAX_OPEN_GROUPS, create_group
from omnidist.transport.p2p.mailbox import MatchingMailbox, make_mailbox_id


class Context:
    """A communicator's state: a group for its collectives, and a mailbox for its messages."""

    def __init__(self, session: Session, group: Communicator, mailbox: MatchingMailbox):
        self.session, self.group, self.mailbox = session, group, mailbox
        self.rank, self.size = group.rank, group.size
        self.group_rank_of = {rank: member for member, rank in enumerate(group.ranks)}
        # The world rank for each valid `source`, with None for any rank.
        self.sources: dict[int, int | None] = {ANY_SOURCE: None, **dict(enumerate(group.ranks))}
        self._is_strict_or_traced = group.settings.strict or group.settings.trace

    def check_rank(self, name: str, given: Any) -> int:
        if not 0 <= (rank := operator.index(given)) < self.size:
            text = f"{name} must be a rank from 0 to {self.size - 1}, not {rank}"
            raise MPIError(ERR_ROOT if name == "root" else ERR_RANK, text)
        return rank

    def run(self, collective: CollectiveSpec, sent: Any, received: Any, root: Any, op: Any) -> Any:
        """Run a collective on the C fast path, or fall back to its Python path."""
        # Call few Python functions here: each slows the smallest collectives by about a tenth.
        if is_dynamo_compiling():
            return disable(self.run)(collective, sent, received, root, op)
        process.count_call()
        group, outcome = self.group, NotImplemented
        channel = group.transport.channel
        needs_python = (
            self._is_strict_or_traced
            or process.no_collectives_scopes
            or process.call_observers
            or group.failure
        )
        if channel and group.busy_lock and not needs_python:
            group.busy_lock.pop()
            group.call = collective.name
            group.calls += 1
            try:
                signature, kind = collective.signature, collective.kind
                outcome = extension.try_mpi_collective(
                    channel, signature, group.rejected_calls, kind, sent, received, root, op
                )
                if outcome is not NotImplemented:
                    group.exchanges += 1
            except BaseException as error:
                group.abandon_exchange(error)
                raise
            finally:
                group.busy_lock.append(True)
                if group.failure:
                    group.free_resources()
            # NotImplemented: C declined the arguments. None: the ranks' calls did not match.
            if outcome is not None and outcome is not NotImplemented:
                if self.session.posted:
                    self.session.router.make_progress()
                return outcome
            group.calls -= 1
        arguments = self, collective, sent, received, root, op, outcome is None
        return run_eagerly(collective.python_path, *arguments)

    @contextlib.contextmanager
    def python_call(
        self, collective: CollectiveSpec, root: int, options: str, tried_fast_path: bool
    ) -> Iterator[Call]:
        with Call(collective.name, tried_fast_path, self.group) as call:
            has_root = collective.has_root and collective.name != "allreduce"  # It takes no root.
            call.options = ", ".join(filter(None, [options, f"root={root}" * has_root]))
            yield call
        if self.session.posted:
            self.session.router.make_progress()

    def create_child(self, call: str, world_ranks: tuple[int, ...], origin: object) -> "Context":
        """Return the context of a new communicator. Collective among its `world_ranks`.

        All must pass the same `origin`, which distinguishes communicators that have the same ranks.
        """
        close_dropped_groups()
        if len(process.subgroups) >= MAX_OPEN_GROUPS:
            advice = "Free those that are done with."
            raise MPIError(ERR_OTHER, f"a rank may have {MAX_OPEN_GROUPS} communicators. {advice}")
        id = f"{make_mailbox_id(self.group.id, world_ranks, origin):016x}"
        # The mailbox must be open before any member can send to it.
        mailbox = self.session.router.open_mailbox(MatchingMailbox(make_mailbox_id("MPI", id)))
        label = f"a communicator from {call} ({name_ranks(world_ranks)})"
        group = create_group(self.session.world, id, label, world_ranks, call)
        context = Context(self.session, group, mailbox)
        process.subgroups[context.group] = weakref.ref(context)
        return context
