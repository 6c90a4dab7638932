"""Holds this process's MPI state: joins the job, waits for messages in it, and finalizes."""

import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import TypeVar

from omnidist.cluster.placement import LONE
from omnidist.cluster.roles import Role
from omnidist.compat.mpi.constants import ERR_OTHER
from omnidist.compat.mpi.handles import MPIError
from omnidist.control.status import FINALIZED, Cause
from omnidist.errors import OmnidistError, name_ranks
from omnidist.launcher.command import PYTHON_VARIABLE
from omnidist.runtime.bootstrap import World, lone_world
from omnidist.runtime.communicator import Communicator
from omnidist.runtime.lifecycle import joined_world
from omnidist.runtime.p2p_context import LostPeers, p2p_context_of
from omnidist.runtime.process import process
from omnidist.system.settings import read_settings
from omnidist.transport.p2p.router import Mailbox

T = TypeVar("T")


class Session:
    """MPI's state in one job. Communicators share a `P2PContext`, so any wait progresses all."""

    def __init__(self, world: World):
        self.world = world
        self.group = world.communicator
        settings = self.group.settings
        if not settings.is_timeout_set:
            # MPI has no deadline, and its programs leave ranks idle in `recv` or `bcast` for days.
            self.group.settings = replace(settings, timeout=math.inf)
        self.p2p = p2p_context_of(self.group)
        self.router = self.p2p.router
        self.create_group_counts: Counter[object] = Counter()  # `Create_group` calls, by arguments
        rank = self.group.world_rank
        alone = Communicator("MPI alone", "COMM_SELF", (rank,), rank, self.group.settings)
        self.predefined = {
            "COMM_WORLD": (self.group, self.router.mpi_world_mailbox),
            "COMM_SELF": (alone, Mailbox(self.router, alone.id)),
        }

    def wait(
        self, call: str | None, try_once: Callable[[], T | None], wait_for: Collection[int]
    ) -> T | None:
        """Repeat `try_once` until its result is not None. Only the ranks `wait_for` can cause that.

        If `call` is None, try only once, but still raise if one of those ranks has failed: not
        every launcher ends the job when a rank fails, so a script could poll for ever.
        """
        if not call:
            if (found := try_once()) is None and wait_for:
                lost = self.p2p.lost_peers(None if len(wait_for) > 1 else next(iter(wait_for)))
                if lost:
                    self.p2p.raise_for_failures("a poll", lost, lost.keys() - wait_for)
            return found
        others = set(wait_for) - {self.router.rank}
        peer = None if len(others) > 1 else next(iter(others), self.router.rank)
        on_peer_loss = partial(self._on_peer_loss, call, others, self.router.rank in wait_for)
        everyone = range(self.group.size)
        not_awaited = partial(set(everyone).difference, others) if peer is None else tuple
        return self.p2p.wait(call, try_once, peer, on_peer_loss, None, not_awaited)

    def wait_for_all_to_finalize(self) -> None:
        """Wait until every other rank has called this too, or has finished without doing so."""
        self.p2p.detector.set_away(FINALIZED, Cause("", ""))

        def is_done(rank: int) -> bool | None:
            self.router.make_progress()  # That rank's send may wait for a receive posted here.
            if any(each.kind == FINALIZED for each in self.p2p.detector.absences([rank])):
                return True  # Skip `lost_peers`, which would connect to that rank.
            cause = self.p2p.lost_peers(rank).get(rank)
            return (cause and cause.is_clean) or None

        for rank in self.group.other_world_ranks:
            self.wait("Finalize", partial(is_done, rank), [rank])

    def _on_peer_loss(
        self, call: str, others: set[int], includes_self: bool, lost: LostPeers
    ) -> None:
        """Raise if an awaited rank has failed, or if nobody is left who could end the wait."""
        if causes := {rank: cause for rank, cause in lost.items() if rank in others}:
            self.p2p.raise_for_failures(call, causes)
            if len(causes) == len(others) and not (includes_self and process.count_threads() > 1):
                reason = f"{name_ranks(others)} {'have' if len(others) > 1 else 'has'} finished"
                self.p2p.raise_peer_lost(call, Cause(reason, "", is_clean=True))


class _State:
    is_initialized = is_finalized = False
    attached_buffer: object = None

    def __init__(self) -> None:
        """Reset the session and the lock. This also runs in the child after `os.fork`."""
        self.session: Session | None = None
        self.lock = threading.RLock()


state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=state.__init__)  # type: ignore[misc]


def join() -> Session:
    """Join the job if necessary, and return its session. A rank's child gets a job of one rank."""
    if state.is_finalized:
        raise MPIError(ERR_OTHER, "MPI was called after MPI.Finalize()")
    with state.lock:
        if process.world or process.lone_world or process.identify()[0] is not Role.WORKER:
            world = joined_world(with_default_group=False)
        elif state.session:
            world = state.session.world
        else:
            world = lone_world(LONE, read_settings(os.environ), process.device)
        if not state.session or state.session.group is not world.communicator:
            state.session = Session(world)
        state.session.world = world
        return state.session


def world_rank_and_size() -> tuple[int, int]:
    """Return COMM_WORLD's rank and size without joining. A rank's child gets that rank's."""
    role, placement = process.identify()
    if role is not Role.RANK and process.inherited_placement:
        placement = process.inherited_placement
    elif role is Role.WORKER and PYTHON_VARIABLE in os.environ and "PMI_RANK" not in os.environ:
        placement = LONE  # OpenAI Baselines hides PMI_* so that a spawned child has no job.
    return placement.rank, placement.size


def check_not_a_child(session: Session) -> None:
    """Raise if COMM_WORLD has ranks that this process cannot reach."""
    rank, size = world_rank_and_size()
    if size > session.group.size:
        raise OmnidistError(
            f"This process is a child of rank {rank}, so it cannot communicate in COMM_WORLD. Send "
            "the value to the rank, and make the call there. If the child is importing your "
            "script, put the call under `if __name__ == '__main__':`."
        )


def check_current(session: Session) -> None:
    """Raise unless the session belongs to this process and its current job."""
    if session.world is not process.world and session is not join():
        raise OmnidistError(
            "This communicator or request belongs to the process that forked this one, or to a job "
            "that this one has left."
        )


def finalize() -> None:
    # A failing rank must not wait for the others, and in an exit handler any rank may be failing.
    may_be_failing = sys.exc_info()[1] or process.script_has_ended
    if process.world and not (process.world.communicator.failure or may_be_failing):
        join().wait_for_all_to_finalize()
    state.is_finalized = True
    if state.session:
        state.session.router.make_progress()
        # Swap in a copy. It is not `process.world`, so later calls go to `join`, which raises.
        state.session.world = replace(state.session.world)
