"""Defines the public `Group`, and finds the current group of a thread or task."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NoReturn

from omnidist.control.status import SAME_CALLS_ADVICE, Cause, leave_cause
from omnidist.errors import OmnidistError, call_site, short_path
from omnidist.runtime.lifecycle import joined_world, raise_if_in_worker
from omnidist.runtime.process import process
from omnidist.system.settings import read_settings

if TYPE_CHECKING:
    from omnidist.runtime.communicator import Communicator


class Group(ABC):
    """A set of the job's ranks. Get one from `split`, `alone`, `everyone` or `get_group`.

    Inside `with group:` it is the current group of this thread or asyncio task. Every collective
    uses the current group, as do `get_rank`, `world_size` and `is_master`. Entering a group is
    local, and may be repeated and nested. Leaving the block does not close the group.
    """

    @property
    def rank(self) -> int:
        """This process's rank in the group; -1 in the parent of `fork`, until it calls `init`."""
        if process.is_parent:
            process.advise_init()
            return -1
        return self._rank()

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of members."""

    @property
    @abstractmethod
    def ranks(self) -> tuple[int, ...]:
        """The members' ranks in the job, in the group's order."""

    @abstractmethod
    def close(self) -> None:
        """Free the group. Local; members that wait for this rank raise `PeerLostError`.

        Calling it again does nothing. A group with no references is closed at the next `split`.
        """

    @abstractmethod
    def _rank(self) -> int: ...

    @abstractmethod
    def _communicator(self) -> Communicator: ...

    def _check_process(self) -> None:
        raise_if_in_worker()

    def __enter__(self) -> Group:
        self._check_process()
        process.group_stack.push(self, _caller_frame_id())
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        process.group_stack.pop(self, _caller_frame_id())

    def __deepcopy__(self, memo: object) -> Group:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Group cannot be pickled: it belongs to one process. Send its .ranks, or call "
            "split() on the ranks that need it."
        )


class Subgroup(Group):
    """A group that `split` or `alone` created."""

    def __init__(self, communicator: Communicator):
        self._comm, self._pid = communicator, os.getpid()

    def _rank(self) -> int:
        return self._comm.rank

    @property
    def size(self) -> int:
        return self._comm.size

    @property
    def ranks(self) -> tuple[int, ...]:
        return self._comm.ranks

    def close(self) -> None:
        if self._pid == os.getpid():  # A child from `os.fork` must not close the rank's group.
            _close(self._comm, "closed", f"was closed at {short_path(call_site())}")

    def _communicator(self) -> Communicator:
        return self._comm

    def _check_process(self) -> None:
        super()._check_process()
        if self._pid != os.getpid():
            raise OmnidistError(f"{self._comm.label} belongs to the process that forked this one.")

    def __repr__(self) -> str:
        return f"<omnidist.Group: rank {self.rank} in {self._comm.label}>"


class _Everyone(Group):
    """The group of the whole job. It looks up the world at each use, as the world may change."""

    def _rank(self) -> int:
        return process.identify()[1].rank

    @property
    def size(self) -> int:
        return process.identify()[1].size

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(range(self.size))

    def close(self) -> None:
        raise OmnidistError("everyone() cannot be closed. To leave the job, call shutdown().")

    def _communicator(self) -> Communicator:
        return joined_world().communicator

    def __repr__(self) -> str:
        return f"<omnidist.Group: rank {self.rank} of all {self.size}>"


_EVERYONE = _Everyone()
_alone_numbers = itertools.count()


def everyone() -> Group:
    """Return the group of all ranks. Local. It stays valid across `fork`, `init` and `shutdown`."""
    return _EVERYONE


def alone() -> Group:
    """Return a new group of just this rank. Local.

    `with alone():` lets one rank run code that makes collectives, such as an evaluation, while the
    others go on. On two ranks:

    >>> with alone():
    ...     dist_sum(1)
    tensor(1)
    """
    from omnidist.runtime.communicator import Communicator  # not at the top: it imports NumPy

    rank, world = process.identify()[1].rank, process.world or process.lone_world
    settings = world.communicator.settings if world else read_settings(os.environ)
    id, label = f"alone {next(_alone_numbers)}", f"the group of rank {rank} alone"
    return Subgroup(Communicator(id, label, (rank,), rank, settings))


def get_group() -> Group:
    """Return the group of this thread's or task's innermost `with`, or else `everyone()`. Local."""
    stack = process.group_stack
    return (stack.is_used and stack.innermost()) or _EVERYONE


def unambiguous_group() -> Group:
    """Return the current group, for a call whose result depends on it.

    A thread other than the main one raises if it has entered no group while another thread is
    inside one, since the call might be meant for that thread's group.
    """
    stack = process.group_stack
    if not stack.is_used:
        return _EVERYONE
    if (group := stack.innermost()) is not None:
        return group  # type: ignore[no-any-return]
    if threading.current_thread() is not threading.main_thread():
        for other in stack.entered_by_other_threads():
            if other is not _EVERYONE:
                raise _no_group_error(f"Another thread is inside {other._communicator().label}")
    return _EVERYONE


def current_communicator() -> Communicator:
    """Return the current group's communicator, joining the job first if necessary."""
    thread, stack = process.count_call(), process.group_stack
    if stack.is_used and (group := stack.innermost()) is not None:
        return group._communicator()  # type: ignore[no-any-return]
    if not thread.is_main:
        unambiguous_group()  # only for its check
        if process.last_split_id:
            raise _no_group_error("This process has called split()")
    return (process.world or joined_world()).communicator


def _no_group_error(reason: str) -> OmnidistError:
    name = threading.current_thread().name
    return OmnidistError(
        f"This call depends on the current group, but the thread {name!r} has entered no group. "
        f"{reason}, and a thread does not inherit the current group. In the thread, write "
        "`with team:`, `with alone():` or `with everyone():`."
    )


def close_dropped_groups() -> None:
    """Close the groups that the user has dropped. In a finaliser, gloo or NCCL could hang."""
    for communicator, group in list(process.subgroups.items()):
        if not group():
            _close(communicator, "dropped", "was dropped")


def _close(group: Communicator, verb: str, how: str) -> None:
    process.subgroups.pop(group, None)
    advice = f"{SAME_CALLS_ADVICE}, and keep the group until its last one."
    cause = Cause(f"rank {group.world_rank} has {verb} the group", advice, is_clean=True)
    if group.detector and not group.failure and (failure := process.failures.describe()):
        failed = leave_cause(group.world_rank, failure)
        cause = process.failures.provisional_cause(group.detector, failed, cause)
    group.close(cause, how)


def _caller_frame_id() -> tuple[int, object]:
    frame = sys._getframe(2)
    return id(frame), frame.f_code
