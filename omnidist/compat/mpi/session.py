"""This process's MPI: the job that it has joined, and each communicator's share of that."""

import contextlib
import itertools
import operator
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch.compiler import disable, is_dynamo_compiling

from omnidist.compat.mpi.basics import (
    ANY_SOURCE,
    ERR_OTHER,
    ERR_RANK,
    ERR_ROOT,
    MPIError,
)
from omnidist.compat.mpi.buffers import kernel
from omnidist.compat.mpi.dealing import Collective
from omnidist.errors import OmnidistError, name_ranks
from omnidist.exchange.call import Call
from omnidist.ops.groups import MAX_OPEN_GROUPS
from omnidist.system.settings import read_settings
from omnidist.transport.boxes import Box, Matcher, box_number
from omnidist.transport.letters import Letter
from omnidist.world.communicator import Communicator
from omnidist.world.forming import form_group
from omnidist.world.group import close_dropped_groups
from omnidist.world.joining import World, lone_world
from omnidist.world.lifecycle import joined_world
from omnidist.world.lineage import Role
from omnidist.world.mail import Absences, mail_of
from omnidist.world.notices import Cause
from omnidist.world.placement import LONE
from omnidist.world.process import process

T = TypeVar("T")

_QUICK_LOOKS = 4  # before a proper wait, which takes longer to set up than an answer to come


class Receipts(Box):
    """A receipt is an empty letter whose tag is the ticket of a synchronous send."""

    def __init__(self) -> None:
        super().__init__(box_number("MPI", "receipts"))
        self.awaited: dict[int, Any] = {}

    def file(self, letter: Letter) -> None:
        if transfer := self.awaited.get(letter[2]):
            transfer.is_done = True
            del self.awaited[letter[2]]

    def put_back(self, letter: Letter) -> None:
        self.file(letter)

    def empty(self) -> list[Letter]:
        return []


class Session:
    """The messages of all communicators go by the job's mail, so that one wait serves them all."""

    def __init__(self, world: World):
        self.world = world
        self.group = world.communicator
        self.mail = mail_of(self.group)
        self.post = self.mail.post
        self.receipts, self.tickets = self.post.open(Receipts()), itertools.count()
        self.posted: set[object] = set()  # receives, which outlive their requests
        self.everyone = Context(self, self.group, self.post.mpi_box)
        rank = self.group.job_rank
        alone = Communicator("MPI alone", "COMM_SELF", (rank,), rank, self.group.settings)
        self.alone = Context(self, alone, self.post.open(Matcher(box_number(alone.id))))

    def wait(self, call: str, attempt: Callable[[], T | None], wakers: Collection[int]) -> T:
        """Until the `attempt` gives something. Only those ranks of the job can make it do so."""
        bell = self.post.bell
        for _ in range(_QUICK_LOOKS):
            rung = bell.rung()
            if (found := attempt()) is not None:
                return found
            bell.sleep(rung, 0.001, True)
        others = set(wakers) - {self.post.rank}
        whom = None if len(others) > 1 else next(iter(others), self.post.rank)
        judge = partial(self._judge, call, others, self.post.rank in wakers)
        excused = partial(set(range(self.group.size)).difference, others) if whom is None else tuple
        return self.mail.wait(call, attempt, whom, judge, None, excused)  # type: ignore[return-value]

    def _judge(self, call: str, others: set[int], may_be_own: bool, absent: Absences) -> None:
        if causes := {rank: cause for rank, cause in absent.items() if rank in others}:
            self.mail.raise_for_failures(call, causes)
            if len(causes) == len(others) and not (may_be_own and process.count_threads() > 1):
                verb = "have" if len(others) > 1 else "has"
                self.mail.lose(
                    call, Cause(f"{name_ranks(others)} {verb} finished", "", is_clean=True)
                )


class Context:
    """What is behind a communicator: a group for its collectives, and a box for its messages."""

    def __init__(self, session: Session, group: Communicator, box: Matcher):
        self.session, self.group, self.box = session, group, box
        self.rank, self.size = group.rank, group.size
        self.members = {rank: member for member, rank in enumerate(group.ranks)}
        self.sources: dict[int, int | None] = {ANY_SOURCE: None, **dict(enumerate(group.ranks))}
        self.creations: Counter[object] = Counter()  # by Create_group, of each group and tag
        self._is_watched = group.settings.strict or group.settings.trace

    def check_rank(self, name: str, given: Any) -> int:
        if not 0 <= (rank := operator.index(given)) < self.size:
            text = f"{name} must be a rank from 0 to {self.size - 1}, not {rank}"
            raise MPIError(ERR_ROOT if name == "root" else ERR_RANK, text)
        return rank

    def run(self, collective: Collective, sent: Any, received: Any, root: Any, op: Any) -> Any:
        """The kernel makes the whole call, or else hands it on, as on omnidist's native path.

        Each further Python frame would take a tenth of a small call's time.
        """
        if is_dynamo_compiling():
            return disable(self.run)(collective, sent, received, root, op)
        group, outcome = self.group, NotImplemented
        channel = group.transport.channel
        is_unusual = self._is_watched or process.bans or process.observers or group.failure
        if channel and group.baton and not is_unusual:
            process.local.thread  # noqa: B018 (Now this thread has used omnidist.)
            group.baton.pop()
            group.call = collective.name
            group.calls += 1
            try:
                signature, kind = collective.signature, collective.kind
                outcome = kernel.attempt_mpi(
                    channel, signature, group.rejected_calls, kind, sent, received, root, op
                )
                if outcome is not NotImplemented:
                    group.exchanges += 1
            except BaseException as error:
                group.abandon(error)
                raise
            finally:
                group.baton.append(True)
                if group.failure:
                    group.free()
            if outcome is not None and outcome is not NotImplemented:
                if self.session.posted:
                    self.session.post.sort()
                return outcome
            group.calls -= 1
        return collective.plain(self, collective, sent, received, root, op, outcome is None)

    @contextlib.contextmanager
    def call(
        self, collective: Collective, root: int, options: str, has_tried: bool
    ) -> Iterator[Call]:
        """For the plain path."""
        with Call(collective.name, has_tried, self.group) as call:
            has_root = collective.has_root and collective.name != "allreduce"  # It uses rank 0.
            call.options = ", ".join(filter(None, [options, f"root={root}" * has_root]))
            yield call
        if self.session.posted:
            self.session.post.sort()

    def form(self, call: str, ranks: tuple[int, ...], origin: object) -> "Context":
        """Collective among these ranks of the job, which agree on what tells it from others."""
        close_dropped_groups()
        if len(process.groups) >= MAX_OPEN_GROUPS:
            text = (
                f"a rank may have {MAX_OPEN_GROUPS} communicators. Free those that are done with."
            )
            raise MPIError(ERR_OTHER, text)
        id = f"{box_number(self.group.id, ranks, origin):016x}"
        box = self.session.post.open(Matcher(box_number("MPI", id)))  # before any member can send
        label = f"a communicator from {call} ({name_ranks(ranks)})"
        context = Context(self.session, form_group(self.session.world, id, label, ranks, call), box)
        process.groups[context.group] = weakref.ref(context)
        return context


class _State:
    is_initialized = is_finalized = False

    def __init__(self) -> None:
        """A forked child does this again."""
        self.session: Session | None = None
        self.lock = threading.RLock()


state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=state.__init__)  # type: ignore[misc]


def join() -> Session:
    """That of this process's present job. A rank's child process is alone."""
    if state.is_finalized:
        raise MPIError(ERR_OTHER, "MPI was called after MPI.Finalize()")
    with state.lock:
        if process.world or process.lone or process.identify()[0] is not Role.WORKER:
            world = joined_world()
        elif state.session:
            world = state.session.world
        else:
            world = lone_world(LONE, read_settings(os.environ), process.device)
        if not state.session or state.session.group is not world.communicator:
            state.session = Session(world)
        state.session.world = world
        return state.session


def place() -> tuple[int, int]:
    """The rank and the size in COMM_WORLD. It never joins."""
    role, placement = process.identify()
    return (0, 1) if role is Role.WORKER else (placement.rank, placement.size)


def check_current(session: Session) -> None:
    if session.world is not process.world and session is not join():
        raise OmnidistError(
            "This communicator or request belongs to the process that forked this one, or to a job "
            "that this one has left."
        )


def finalize() -> None:
    state.is_finalized = True
    if state.session:
        state.session.post.sort()
        state.session.world = replace(state.session.world)  # Every call now asks `join`.
