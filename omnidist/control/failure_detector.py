"""What this process knows of the other ranks, and tells them: who has left, died, or waits."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from omnidist.control.membership import Membership
from omnidist.control.status import (
    FINISHED,
    Board,
    Cause,
    Departure,
    Excuse,
    Notice,
    Place,
    Status,
    Topic,
    Waiting,
    died,
)
from omnidist.errors import OmnidistError
from omnidist.system.processes import Neighbour
from omnidist.transport.p2p.router import Post

_DIED_OR_BLOCKED = (
    "It has exited or died, its host is out of reach, or a firewall does not pass all ports "
    "between the hosts."
)

_BOARD_TIMEOUT = 30  # seconds without the board's answer, after which a gone rank counts as dead

_OPEN = "open"  # in a notice on groups, in place of a departure
# There too, in place of a group, as are the kinds of `Excuse`:
_END = "end"  # the rank has left the job
_STOP = "stop"  # it has been asked to stop, by this signal
_MAIL = "mail"  # it uses messages; as it leaves, the last that it has sent over the network
_CUT_OFF = "cut off {}"  # it cannot reach that rank, which may not notice by itself
_DEADLOCK = "deadlock"  # in a notice on waits: the latest that the rank has found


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
        self.post = Post(rank)
        self.has_split = self.uses_mail = self.is_beating = False
        self.has_lost_a_peer = False
        self.has_ended = False
        self.script_has_ended = False
        self.signal = 0  # that which led another rank to end a wait of this one's
        self.on_failure: Callable[[BaseException], None] = lambda error: None  # of an exchange
        self._count_threads = count_threads
        self._board_deadline = math.inf  # until when `absences` waits for the board to answer
        self._left: dict[str, list[int]] = {}  # the other members of groups that may still be open
        self._waits: dict[str | Place, Waiting] = {}  # by group, or for a letter by place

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
        self._tell(changes)

    def fail(
        self, groups: Sequence[Membership], kind: type[OmnidistError], text: str, cause: Cause
    ) -> None:
        """Leave them for want of a peer. Their later calls raise."""
        self.has_lost_a_peer = True
        self.leave(groups, cause._replace(is_clean=False))
        for group in groups:
            group.fail(kind, text)

    def open_groups(self, ids: Iterable[str]) -> list[Membership]:
        return list(filter(None, map(self.groups.get, ids)))

    def use_mail(self) -> None:
        if not self.uses_mail:
            self.uses_mail = True
            self.board.post(Topic.GROUPS, {_MAIL: {}})

    def is_out_of_step(self) -> bool:
        """Whether the job has used `split` or messages, so that ranks may go their own ways."""
        if self.has_split or self.uses_mail:
            return True
        return any(_MAIL in notice for notice in self._read_all(Topic.GROUPS).values())

    def absences(self, group: Membership, ranks: Iterable[int]) -> dict[int, Cause]:
        """Those of its members from which no letter can come any more, and why."""
        ranks, courier, found = sorted(ranks), self.post.courier, {}
        gone = self.in_state(ranks, "gone")  # first: a rank announces its departure before it goes
        remote = [rank for rank in ranks if self.post.routes.get(rank) is courier]
        cut_off = courier.lost(remote) if courier else []
        notices = self.board.read(Topic.GROUPS, ranks)
        if notices is not None or self.board.is_lost():
            self._board_deadline = math.inf
        elif gone or cut_off:  # Only the board can tell whether they finished or died.
            self._board_deadline = min(self._board_deadline, time.monotonic() + _BOARD_TIMEOUT)
            if time.monotonic() < self._board_deadline:
                gone = []
                cut_off = [r for r in cut_off if courier and courier.sockets.is_unreachable(r)]
        frames = courier.counts() if courier else {}
        for rank in ranks:
            notice = (notices or {}).get(rank, {})
            cause = _last_word(notice, group)
            has_all = frames.get(rank, (0, 0))[0] >= notice.get(_MAIL, {}).get(str(self.rank), 0)
            is_cut_off = rank in cut_off or _CUT_OFF.format(self.rank) in notice
            # A rank whose last letters were lost has not finished well, whatever it says.
            if cause and (has_all or (not cause.is_clean and (rank in gone or is_cut_off))):
                found[rank] = cause
            elif rank in gone:
                found[rank] = died([rank])
            elif is_cut_off:
                found[rank] = Cause(f"the connection to rank {rank} was lost", _DIED_OR_BLOCKED)
                self.board.post(Topic.GROUPS, {_CUT_OFF.format(rank): True})
        return found

    def departures(self, group: Membership) -> list[Departure]:
        """In the order of leaving, as far as the hosts' clocks agree."""
        notices = self.board.read(Topic.GROUPS, group.others) or {}
        return sorted(filter(None, (_departure(notice, group) for notice in notices.values())))

    def excuse(self, kind: str, cause: Cause | None, whom: Sequence[int] = ()) -> None:
        """None takes it back."""
        self._tell({kind: cause and Excuse(cause, self.progress(), whom)})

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
        notices = self._read_all(Topic.GROUPS)
        return max((notice.get(_STOP, 0) for notice in notices.values()), default=0)

    def ended(self) -> dict[int, float]:
        """The ranks that have left the job, and when."""
        notices = self._read_all(Topic.GROUPS)
        return {rank: notice[_END][0] for rank, notice in notices.items() if _END in notice}

    def announce_wait(self, wait: Waiting) -> None:
        """Nothing takes back one in an exchange, which would cost every call some time."""
        self._waits[wait.place if wait.wakers else wait.group] = wait
        self._post_status()

    def withdraw_wait(self, wait: Waiting) -> None:
        self._waits.pop(wait.place, None)
        self._post_status()

    def declare_deadlock(self, cause: Cause, places: Sequence[Place]) -> None:
        """To the waits for letters. Those in exchanges hear of it as ranks leave their groups."""
        self.board.post(Topic.WAITS, {_DEADLOCK: [cause, places]})

    def declared_deadlock(self, place: Place) -> Cause | None:
        for notice in self._read_all(Topic.WAITS).values():
            cause, places = notice.get(_DEADLOCK, (None, ()))
            if place in map(tuple, places):
                return Cause(*cause)
        return None

    def absent(self, group: Membership) -> list[int] | None:
        """The members that do not wait in its present exchange; None if the board is silent."""
        notices = self.board.read(Topic.WAITS, group.others)
        if notices is None:
            return None
        here = group.id, group.exchanges
        return [
            rank
            for rank, notice in notices.items()
            if here not in [wait.place for wait in _status(notice).waits]
        ]

    def statuses(self) -> dict[int, Status]:
        """Of all ranks, less their exchanges in groups that somebody has left: those end anyway."""
        waits, groups = self._read_all(Topic.WAITS), self._read_all(Topic.GROUPS)
        statuses = {}
        for rank in waits.keys() & groups.keys():
            status = _status(waits[rank])
            statuses[rank] = status._replace(
                waits=[
                    wait
                    for wait in status.waits
                    if wait.wakers
                    or (
                        wait.group in groups[rank]
                        and all(each.get(wait.group, _OPEN) == _OPEN for each in groups.values())
                    )
                ]
            )
        return statuses

    def in_state(self, ranks: Iterable[int], state: str) -> list[int]:
        """Those of them that are on this host, and in that state."""
        return [r for r in ranks if r in self.neighbours and self.neighbours[r].state() == state]

    def progress(self) -> dict[str, int]:
        """The exchanges that this rank has completed in each of its open groups."""
        return {each.id: each.exchanges for each in list(self.groups.values())}

    def _read_all(self, topic: Topic) -> dict[int, Notice]:
        """Every rank's notice; none if the board is silent."""
        return self.board.read(topic, range(self.size)) or {}

    def _tell(self, changes: Mapping[str, object]) -> None:
        """Of something that ends waits for this rank, once its letters so far have come."""
        if self.uses_mail and (courier := self.post.courier):
            courier.ask_for_receipts()
            changes = {**changes, _MAIL: courier.last_letters()}
        self.board.post(Topic.GROUPS, changes)
        self.post.announce()

    def _post_status(self) -> None:
        progress, courier = self.progress(), self.post.courier
        waits = list(self._waits.values())
        waits = [wait for wait in waits if wait.wakers or progress.get(wait.group) == wait.exchange]
        frames = {str(r): each for r, each in courier.counts().items()} if courier else {}
        status = Status(waits, progress, self._count_threads() > 1, frames)
        self.board.post(Topic.WAITS, status._asdict())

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


def _departure(notice: Notice, group: Membership) -> Departure | None:
    """From the group, or else from the job."""
    entry = notice.get(group.id) or notice.get(_END)
    if not entry or entry == _OPEN:
        return None
    time, rank, exchanges, cause = entry
    return Departure(time, rank, exchanges, Cause(*cause))


def _last_word(notice: Notice, group: Membership) -> Cause | None:
    """A script that has ended well may still send, from its threads and exit handlers."""
    if departure := _departure(notice, group):
        return departure.cause
    cause = Cause(*notice[FINISHED][0]) if FINISHED in notice else None
    return None if cause and cause.is_clean else cause


def _status(notice: Notice) -> Status:
    waits = [Waiting(*wait)._replace(wakers=tuple(wait[3])) for wait in notice.get("waits", [])]
    threads, frames = notice.get("has_threads", False), notice.get("frames", {})
    return Status(waits, notice.get("progress", {}), threads, frames)
