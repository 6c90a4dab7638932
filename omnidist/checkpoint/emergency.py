"""Saves a checkpoint after a signal, when the group may be broken or inside another collective.

The ranks then meet in an emergency group, which is created just for that save.
"""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar
from weakref import WeakKeyDictionary

from omnidist.calls.call import Call
from omnidist.calls.serialize import gather_small
from omnidist.control.exception_chain import is_secondary_error, uncaught_error, walk_chain
from omnidist.control.group_state import EMERGENCY_PREFIX
from omnidist.control.status import IN_EMERGENCY_GROUP, SAME_CALLS_ADVICE, Cause, leave_cause
from omnidist.errors import PeerLostError, call_site, short_path
from omnidist.runtime.communicator import Communicator
from omnidist.runtime.group import Subgroup, current_communicator
from omnidist.runtime.lifecycle import joined_world
from omnidist.runtime.process import process
from omnidist.runtime.subgroups import create_group
from omnidist.system.signals import (
    USER_SIGNALS,
    name_signal,
    silence_data_loaders,
    temporary_handler,
)

T = TypeVar("T")

# How many emergency groups have been created from each group, so that each gets its own id.
_groups_created: "WeakKeyDictionary[Communicator, int]" = WeakKeyDictionary()


def save_with_fallback(save: Callable[[], T], path: str) -> T:
    """Run the collective `save` in the current group. Use an emergency group instead if the job has
    received a signal and the ranks may be out of step, as after an interrupted collective."""
    group, handled = current_communicator(), sys.exc_info()[1] or uncaught_error()
    if process.signals.received():
        silence_data_loaders()
    if not _needs_emergency_group(group, handled):
        try:
            return save()
        except BaseException as error:
            # The other ranks may already be waiting for this one in an emergency group.
            lost_a_peer = group.failure and group.failure[0] is PeerLostError
            if group.size == 1 or not (lost_a_peer or is_secondary_error(error)):
                raise
            if not _received_signal(handled):
                raise
    signum = _received_signal(handled)
    process.supervisor_link.report(is_cleaning_up=True)
    # Ignore the signal during the save, or its handler would start the save again. It may not have
    # reached this rank yet, or a launcher may forward it again. Only a second Ctrl-C gets through.
    received = process.signals.received().keys()
    with temporary_handler({signum, *received} - (received & {signal.SIGINT}), lambda *_: None):
        while True:
            with _emergency_group(group, signum):
                if _all_make_same_save((call_site(), path), bool(handled)):
                    return save()


def _received_signal(handled: BaseException | None) -> int:
    """Return a signal that this rank knows to have reached the job, or 0."""
    if any(isinstance(error, KeyboardInterrupt) for error in walk_chain(handled)):
        return signal.SIGINT
    peers = process.world and process.world.peers
    own = next(reversed(list(process.signals.received())), 0)
    return own or (peers and (peers.detector.peer_signal or peers.detector.stop_signal())) or 0


def _needs_emergency_group(group: Communicator, handled: BaseException | None) -> bool:
    if group.is_broken or group.is_busy:
        return bool(_received_signal(handled))
    if not handled or group.size == 1:
        return False
    signum = _received_signal(handled)  # SIGUSR1 may only ask the script to print its statistics.
    return process.signals.are_deferred() if signum in USER_SIGNALS else bool(signum)


@contextlib.contextmanager
def _emergency_group(group: Communicator, signum: int) -> Iterator[None]:
    """Create a new group of the same ranks, and make it current in this block. Collective."""
    world = joined_world()
    count = _groups_created[group] = _groups_created.get(group, 0) + 1
    id = f"{EMERGENCY_PREFIX} {count} of {group.id}"
    reason = (
        f"rank {group.world_rank} has gone to save_checkpoint at {short_path(call_site())} after "
        f"{name_signal(signum)}"
    )
    set_away = world.peers.detector.set_away if world.peers and group.size > 1 else lambda *_: None
    cause = Cause(reason, "Every rank must make that save.", signal=signum)
    set_away(IN_EMERGENCY_GROUP, cause, group.ranks)
    try:
        emergency = create_group(world, id, group.label, group.ranks, "save_checkpoint")
    finally:
        set_away(IN_EMERGENCY_GROUP, None)
    try:
        with Subgroup(emergency):
            yield
    finally:
        emergency.close(leave_cause(group.world_rank), "was closed after its save")


def _all_make_same_save(own_save: tuple[str, str], is_handling: bool) -> bool:
    """Return whether all ranks are in the same save, identified by its call site and path.

    The save of a rank that is handling an exception wins, or rank 0's if there is no such rank. A
    rank in another save raises, so that it reaches the right one. The others get False and retry.
    """
    with Call("save_checkpoint") as call:
        reports = gather_small(call, (own_save, is_handling))
    wanted = [each for each, handles in reports if handles] or [reports[0][0]]
    if own_save not in wanted:
        raise PeerLostError(
            f"The job is stopping, and other ranks have gone to save_checkpoint at "
            f"{short_path(wanted[0][0])}, while rank {call.group.world_rank} makes the one at "
            f"{short_path(own_save[0])}.\n{SAME_CALLS_ADVICE}."
        )
    return all(each in wanted for each, _ in reports)
