"""What this process knows of the other ranks, and tells them: who has left, died, or waits."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from omnidist.system.host import Neighbour
from omnidist.transport.board import Board, Notice, Topic
from omnidist.world.membership import Membership

SAME_CALLS = "Every rank must make the same calls in the same order"
SEE_ITS_ERROR = "Look for that rank's own error, above or in its log."

_OPEN = "open"  # in a notice on groups, in place of a departure
# There too, in place of a group:
_END = "end"  # the rank has left the job
_STOP = "stop"  # it has been asked to stop, by this signal
SAVING = "saving"  # an `Excuse`: it waits for the others to save with it
FINISHED = "finished"  # an `Excuse`: its script has ended, though its process may live on


class Cause(NamedTuple):
    """Why a rank leaves a group. Those that leave because of it pass it on."""

    reason: str  # a clause, such as "rank 1 has finished"
    advice: str
    overdue: Sequence[int] = ()  # if it timed out: the ranks that it waited for
    circle: Sequence[str] = ()  # if it was deadlocked: the groups in which ranks waited
    signal: int = 0  # if one led to it


class Departure(NamedTuple):
    time: float
    rank: int
    exchanges: int  # that it had completed
    cause: Cause


class Excuse(NamedTuple):
    """Why a rank will enter no further exchange for now. It has not left its groups."""

    cause: Cause
    progress: dict[str, int]  # the exchanges that it has completed in each of them
    whom: Sequence[int]  # the ranks that should not wait for it


class Waiting(NamedTuple):
    group: str
    exchange: int
    where: str  # the call, its line and its group


class Status(NamedTuple):
    """What a rank said while it waited. It may have gone on since."""

    waits: list[Waiting]
    progress: dict[str, int]  # the exchanges that it had completed in each of its groups
    has_threads: bool  # others that have used omnidist


class Watch:
    """One for all of a process's groups. All ranks here are the job's."""

    def __init__(
        self,
        rank: int,
        size: int,
        board: Board,
        neighbours: Mapping[int, Neighbour],
        count_threads: Callable[[], int],
    ):
        self.rank, self.size, self.board, self.neighbours = rank, size, board, neighbours
        self.groups: dict[str, Membership] = {}  # those that are open
        self.has_split = False
        self.has_lost_a_peer = False
        self.has_ended = False
        self.script_has_ended = False
        self.signal = 0  # that which led another rank to end a wait of this one's
        self.on_failure: Callable[[BaseException], None] = lambda error: None  # of an exchange
        self._count_threads = count_threads
        self._left: dict[str, list[int]] = {}  # the other members of groups that may still be open
        self._waits: dict[str, Waiting] = {}

    def open(self, group: Membership) -> None:
        self.groups[group.id] = group
        self.board.post(Topic.GROUPS, {**dict.fromkeys(self._forgotten()), group.id: _OPEN})

    def leave(self, groups: Iterable[Membership], cause: Cause, for_good: bool = False) -> None:
        """Tell the members not to wait for this rank. Only the first cause counts."""
        now = time.time()
        self.has_ended |= for_good
        changes = {_END: Departure(now, self.rank, 0, cause)} if for_good else {}
        for group in groups:
            if self.groups.pop(group.id, None):
                changes[group.id] = Departure(now, self.rank, group.exchanges, cause)
                self._waits.pop(group.id, None)
                if group.exchanges:  # If not, a member may have yet to open it.
                    self._left[group.id] = group.others
        self.board.post(Topic.GROUPS, changes)

    def departures(self, group: Membership) -> list[Departure]:
        """In the order of leaving, as far as the hosts' clocks agree."""
        notices = self.board.read(Topic.GROUPS, group.others) or {}
        entries = [notice.get(group.id) or notice.get(_END) for notice in notices.values()]
        return sorted(_departure(*entry) for entry in entries if entry and entry != _OPEN)

    def excuse(self, kind: str, cause: Cause | None, whom: Sequence[int] = ()) -> None:
        """None takes it back."""
        self.board.post(Topic.GROUPS, {kind: cause and Excuse(cause, self.progress(), whom)})

    def excuses(self, kind: str, group: Membership) -> dict[int, Cause]:
        """Of the members that will not come to its present exchange."""
        found = {}
        for rank, notice in (self.board.read(Topic.GROUPS, group.others) or {}).items():
            if kind in notice:
                cause, progress, whom = notice[kind]
                if progress.get(group.id, 0) <= group.exchanges and (self.rank in whom or not whom):
                    found[rank] = Cause(*cause)
        return found

    def ask_to_stop(self, signal: int) -> None:
        self.board.post(Topic.GROUPS, {_STOP: int(signal)})

    def request_to_stop(self) -> int:
        """The signal by which any rank was asked, or 0."""
        notices = self.board.read(Topic.GROUPS, range(self.size)) or {}
        return max((notice.get(_STOP, 0) for notice in notices.values()), default=0)

    def ended(self) -> dict[int, float]:
        """The ranks that have left the job, and when."""
        notices = self.board.read(Topic.GROUPS, range(self.size)) or {}
        return {rank: notice[_END][0] for rank, notice in notices.items() if _END in notice}

    def announce_wait(self, group: Membership, where: str) -> None:
        """Nothing takes it back, which would cost every call some time."""
        self._waits[group.id] = Waiting(group.id, group.exchanges, where)
        progress = self.progress()
        waits = [w for w in list(self._waits.values()) if progress.get(w.group) == w.exchange]
        self.board.post(Topic.WAITS, Status(waits, progress, self._count_threads() > 1)._asdict())

    def absent(self, group: Membership) -> list[int] | None:
        """The members that do not wait in its present exchange; None if the board is silent."""
        notices = self.board.read(Topic.WAITS, group.others)
        if notices is None:
            return None
        here = group.id, group.exchanges
        return [
            rank
            for rank, notice in notices.items()
            if here not in [wait[:2] for wait in _status(notice).waits]
        ]

    def statuses(self) -> dict[int, Status]:
        """Of all ranks, less their waits in groups that somebody has left: those end anyway."""
        waits = self.board.read(Topic.WAITS, range(self.size)) or {}
        groups = self.board.read(Topic.GROUPS, range(self.size)) or {}
        statuses = {}
        for rank in waits.keys() & groups.keys():
            status = _status(waits[rank])
            statuses[rank] = status._replace(
                waits=[
                    wait
                    for wait in status.waits
                    if wait.group in groups[rank]
                    and all(notice.get(wait.group, _OPEN) == _OPEN for notice in groups.values())
                ]
            )
        return statuses

    def in_state(self, ranks: Iterable[int], state: str) -> list[int]:
        """Those of them that are on this host, and in that state."""
        return [r for r in ranks if r in self.neighbours and self.neighbours[r].state() == state]

    def progress(self) -> dict[str, int]:
        """The exchanges that this rank has completed in each of its open groups."""
        return {each.id: each.exchanges for each in list(self.groups.values())}

    def _forgotten(self) -> list[str]:
        """The groups that all members have left, so that nobody needs our departure any more."""
        left = dict(self._left)
        notices = self.board.read(Topic.GROUPS, set().union(*left.values())) if left else None
        if notices is None:
            return []
        done = [g for g in left if all(notices[rank].get(g) != _OPEN for rank in left[g])]
        for group in done:
            self._left.pop(group, None)
        return done


def _departure(time: float, rank: int, exchanges: int, cause: list[Any]) -> Departure:
    return Departure(time, rank, exchanges, Cause(*cause))


def _status(notice: Notice) -> Status:
    waits = [Waiting(*wait) for wait in notice.get("waits", [])]
    return Status(waits, notice.get("progress", {}), notice.get("has_threads", False))
