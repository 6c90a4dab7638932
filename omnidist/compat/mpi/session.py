"""This process's MPI: the job that it has joined, and waiting for messages in it."""

import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from omnidist.compat.mpi.basics import (
    ERR_OTHER,
    MPIError,
)
from omnidist.errors import OmnidistError, name_ranks
from omnidist.system.settings import read_settings
from omnidist.transport.boxes import Box, Matcher, box_number
from omnidist.transport.letters import Letter
from omnidist.world.communicator import Communicator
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
        self.creations: Counter[object] = Counter()  # by Create_group, for each set of arguments
        rank = self.group.job_rank
        alone = Communicator("MPI alone", "COMM_SELF", (rank,), rank, self.group.settings)
        self.predefined = {
            "COMM_WORLD": (self.group, self.post.mpi_box),
            "COMM_SELF": (alone, self.post.open(Matcher(box_number(alone.id)))),
        }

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
                reason = f"{name_ranks(others)} {'have' if len(others) > 1 else 'has'} finished"
                self.mail.lose(call, Cause(reason, "", is_clean=True))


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
            world = joined_world(with_torch=False)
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
