"""`Group`, and which one is current."""

import itertools
import os
import sys
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NoReturn

from omnidist.errors import OmnidistError, call_site, short_path
from omnidist.system.settings import read_settings
from omnidist.world.communicator import Communicator
from omnidist.world.lifecycle import joined_world, refuse_in_worker
from omnidist.world.notices import SAME_CALLS, Cause
from omnidist.world.process import process


@dataclass(eq=False, slots=True)
class _Entry:
    """One open `with group:` block."""

    group: "Group"
    frame: tuple[int, object]  # Tells it from other blocks of this group, and holds no variables.
    entries: "list[_Entry]"  # its thread's


class Group(ABC):
    """Some of the job's ranks. It comes from `split`, `alone`, `everyone` or `get_group`.

    Inside `with group:` it is this thread's current group, to which every collective and
    `get_rank`, `world_size` and `is_master` refer. Entering is local, may be repeated and nested,
    and leaving does not close the group.
    """

    _entries: list[_Entry]  # of all threads

    @property
    @abstractmethod
    def rank(self) -> int:
        """This process's rank in the group."""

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

        Calling it again does nothing. A group that is dropped is closed at the next `split`.
        """

    @abstractmethod
    def _communicator(self) -> Communicator: ...

    def _check_process(self) -> None:
        refuse_in_worker()

    def __enter__(self) -> "Group":
        self._check_process()
        entry = _Entry(self, _caller(), process.local.thread.entries)
        self._entries.append(entry)
        entry.entries.append(entry)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # A generator's block may end out of order, or in another thread. An ExitStack leaves from
        # another frame than it entered from.
        frame, here = _caller(), process.local.thread.entries
        entries = self._entries[::-1]
        if entries:
            entry = max(entries, key=lambda each: (each.frame == frame, each.entries is here))
            self._entries.remove(entry)
            if entry in entry.entries:  # A pool of ranks clears them after each task.
                entry.entries.remove(entry)

    def __deepcopy__(self, memo: object) -> "Group":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Group cannot be pickled: it belongs to one process. Send its .ranks, or call "
            "split() on the ranks that need it."
        )


class Subgroup(Group):
    """From `split` or `alone`."""

    def __init__(self, communicator: Communicator):
        self._entries = []
        self._own, self._pid = communicator, os.getpid()

    @property
    def rank(self) -> int:
        return self._own.rank

    @property
    def size(self) -> int:
        return self._own.size

    @property
    def ranks(self) -> tuple[int, ...]:
        return self._own.ranks

    def close(self) -> None:
        if self._pid == os.getpid():  # A forked child does not speak for the rank.
            _close(self._own, "closed", f"was closed at {short_path(call_site())}")

    def _communicator(self) -> Communicator:
        return self._own

    def _check_process(self) -> None:
        super()._check_process()
        if self._pid != os.getpid():
            raise OmnidistError(f"{self._own.label} belongs to the process that forked this one.")

    def __repr__(self) -> str:
        return f"<omnidist.Group: rank {self.rank} in {self._own.label}>"


class _Everyone(Group):
    """It stands for whichever world this process has when it is asked."""

    def __init__(self) -> None:
        self._entries = []

    @property
    def rank(self) -> int:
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
_numbers = itertools.count()


def everyone() -> Group:
    """The group of the whole job. Local. It stays valid across `fork`, `init` and `shutdown`."""
    return _EVERYONE


def alone() -> Group:
    """A new group of just this rank. Local.

    `with alone():` lets one rank run code that makes collectives, such as an evaluation, while the
    others go on. On two ranks:

    >>> with alone():
    ...     dist_sum(1)
    tensor(1)
    """
    rank, world = process.identify()[1].rank, process.world or process.lone
    settings = world.communicator.settings if world else read_settings(os.environ)
    id, label = f"alone {next(_numbers)}", f"the group of rank {rank} alone"
    return Subgroup(Communicator(id, label, (rank,), rank, settings))


def get_group() -> Group:
    """This thread's current group: that of the innermost `with`, or else `everyone()`. Local."""
    entries: list[_Entry] = process.local.thread.entries
    return entries[-1].group if entries else _EVERYONE


def current_communicator() -> Communicator:
    """That of the current group, for a collective. Joins the job if need be."""
    thread = process.local.thread
    if thread.entries:
        entry: _Entry = thread.entries[-1]
        return entry.group._communicator()
    if process.splits and not thread.is_main:
        raise OmnidistError(
            f"A collective was called from the thread {threading.current_thread().name!r}, which "
            "has entered no group. This process has called split(), and a thread does not inherit "
            "the current group. In the thread, write `with team:` or `with everyone():`."
        )
    return (process.world or joined_world()).communicator


def close_dropped_groups() -> None:
    """Not in a finaliser: destroying an engine inside the garbage collector can hang."""
    for communicator, group in list(process.groups.items()):
        if not group():
            _close(communicator, "dropped", "was dropped")


def _close(group: Communicator, verb: str, how: str) -> None:
    process.groups.pop(group, None)
    advice = f"{SAME_CALLS}, and keep the group until its last one."
    group.close(Cause(f"rank {group.job_rank} has {verb} the group", advice, is_clean=True), how)


def _caller() -> tuple[int, object]:
    frame = sys._getframe(2)
    return id(frame), frame.f_code
