"""What this process knows of the other ranks, and tells them: who has left, died, or waits."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from omnidist.control.membership import Membership
from omnidist.control.status import (
    SCRIPT_ENDED,
    AwayStatus,
    Cause,
    Column,
    LeaveRecord,
    Record,
    StatusTable,
    WaitEntry,
    WaitId,
    WaitStatus,
    cause_for_dead_ranks,
)
from omnidist.errors import OmnidistError
from omnidist.system.processes import LocalPeer
from omnidist.transport.p2p.router import Router

_DIED_OR_BLOCKED = (
    "It has exited or died, its host is out of reach, or a firewall does not pass all ports "
    "between the hosts."
)

_TABLE_SECONDS = 30  # seconds without the board's answer, after which a gone rank counts as dead

_OPEN = "open"  # in a notice on groups, in place of a departure
# There too, in place of a group, as are the kinds of `Excuse`:
_LEFT_JOB = "end"  # the rank has left the job
_STOP_SIGNAL = "stop"  # it has been asked to stop, by this signal
_P2P = "mail"  # it uses messages; as it leaves, the last that it has sent over the network
_CUT_OFF = "cut off {}"  # it cannot reach that rank, which may not notice by itself
_DEADLOCK = "deadlock"  # in a notice on waits: the latest that the rank has found


class FailureDetector:
    """One for all of a process's groups. All ranks here are the job's."""

    def __init__(
        self,
        rank: int,
        size: int,
        status_table: StatusTable,
        local_peers: Mapping[int, LocalPeer],
        count_threads: Callable[[], int],
    ):
        self.rank, self.size, self.status_table, self.local_peers = (
            rank,
            size,
            status_table,
            local_peers,
        )
        self.groups: dict[str, Membership] = {}  # those that are open
        self.router = Router(rank)
        self.has_subgroups = self.uses_p2p = self.sends_heartbeats = False
        self.has_lost_a_peer = False
        self.has_left_job = False
        self.script_has_ended = False
        self.peer_signal = 0  # that which led another rank to end a wait of this one's
        self.on_failure: Callable[[BaseException], None] = lambda error: None  # of an exchange
        self._count_threads = count_threads
        self._table_deadline = math.inf  # until when `absences` waits for the board to answer
        self._left_groups: dict[
            str, list[int]
        ] = {}  # the other members of groups that may still be open
        self._waits: dict[str | WaitId, WaitEntry] = {}  # by group, or for a letter by place

    def add_group(self, group: Membership) -> None:
        self.groups[group.id] = group
        self.status_table.publish(
            Column.GROUPS, {**dict.fromkeys(self._prune_left_groups()), group.id: _OPEN}
        )

    def leave(self, groups: Iterable[Membership], cause: Cause, leaves_job: bool = False) -> None:
        """Tell the members not to wait for this rank. Only the first cause counts."""
        now = time.time()
        self.has_left_job |= leaves_job
        changes = {_LEFT_JOB: LeaveRecord(now, self.rank, 0, cause)} if leaves_job else {}
        for group in groups:
            if self.groups.pop(group.id, None):
                changes[group.id] = LeaveRecord(now, self.rank, group.exchanges, cause)
                self._waits.pop(group.id, None)
                if group.exchanges:  # If not, a member may have yet to open it.
                    self._left_groups[group.id] = group.other_world_ranks
        self._publish_and_wake(changes)

    def fail_groups(
        self, groups: Sequence[Membership], kind: type[OmnidistError], text: str, cause: Cause
    ) -> None:
        """Leave them for want of a peer. Their later calls raise."""
        self.has_lost_a_peer = True
        self.leave(groups, cause._replace(is_clean=False))
        for group in groups:
            group.fail(kind, text)

    def find_open_groups(self, ids: Iterable[str]) -> list[Membership]:
        return list(filter(None, map(self.groups.get, ids)))

    def announce_p2p_use(self) -> None:
        if not self.uses_p2p:
            self.uses_p2p = True
            self.status_table.publish(Column.GROUPS, {_P2P: {}})

    def can_deadlock(self) -> bool:
        """Whether the job has used `split` or messages, so that ranks may go their own ways."""
        if self.has_subgroups or self.uses_p2p:
            return True
        return any(_P2P in record for record in self._read_all(Column.GROUPS).values())

    def lost_peers(self, group: Membership, ranks: Iterable[int]) -> dict[int, Cause]:
        """Those of its members from which no letter can come any more, and why."""
        ranks, zmq_link, found = sorted(ranks), self.router.zmq_link, {}
        gone = self.local_peers_in_state(
            ranks, "gone"
        )  # first: a rank announces its departure before it goes
        remote = [rank for rank in ranks if self.router.links.get(rank) is zmq_link]
        cut_off = zmq_link.lost_peers(remote) if zmq_link else []
        records = self.status_table.read(Column.GROUPS, ranks)
        if records is not None or self.status_table.is_lost():
            self._table_deadline = math.inf
        elif gone or cut_off:  # Only the board can tell whether they finished or died.
            self._table_deadline = min(self._table_deadline, time.monotonic() + _TABLE_SECONDS)
            if time.monotonic() < self._table_deadline:
                gone = []
                cut_off = [r for r in cut_off if zmq_link and zmq_link.sockets.is_unreachable(r)]
        frames = zmq_link.frame_counts() if zmq_link else {}
        for rank in ranks:
            record = (records or {}).get(rank, {})
            cause = _why_no_more_messages(record, group)
            has_all = frames.get(rank, (0, 0))[0] >= record.get(_P2P, {}).get(str(self.rank), 0)
            is_cut_off = rank in cut_off or _CUT_OFF.format(self.rank) in record
            # A rank whose last letters were lost has not finished well, whatever it says.
            if cause and (has_all or (not cause.is_clean and (rank in gone or is_cut_off))):
                found[rank] = cause
            elif rank in gone:
                found[rank] = cause_for_dead_ranks([rank])
            elif is_cut_off:
                found[rank] = Cause(f"the connection to rank {rank} was lost", _DIED_OR_BLOCKED)
                self.status_table.publish(Column.GROUPS, {_CUT_OFF.format(rank): True})
        return found

    def leave_records(self, group: Membership) -> list[LeaveRecord]:
        """In the order of leaving, as far as the hosts' clocks agree."""
        records = self.status_table.read(Column.GROUPS, group.other_world_ranks) or {}
        return sorted(
            filter(None, (_parse_leave_record(record, group) for record in records.values()))
        )

    def set_away(self, kind: str, cause: Cause | None, for_ranks: Sequence[int] = ()) -> None:
        """None takes it back."""
        self._publish_and_wake({kind: cause and AwayStatus(cause, self.progress(), for_ranks)})

    def away_members(self, kind: str, group: Membership) -> dict[int, Cause]:
        """Of the members that will not come to its present exchange."""
        found = {}
        for rank, record in (
            self.status_table.read(Column.GROUPS, group.other_world_ranks) or {}
        ).items():
            if kind in record:
                cause, progress, for_ranks = record[kind]
                if progress.get(group.id, 0) <= group.exchanges and (
                    self.rank in for_ranks or not for_ranks
                ):
                    found[rank] = Cause(*cause)
        return found

    def announce_stop_signal(self, signal: int) -> None:
        self.status_table.publish(Column.GROUPS, {_STOP_SIGNAL: int(signal)})

    def stop_signal(self) -> int:
        """The signal by which any rank was asked, or 0."""
        records = self._read_all(Column.GROUPS)
        return max((record.get(_STOP_SIGNAL, 0) for record in records.values()), default=0)

    def ranks_that_left(self) -> dict[int, float]:
        """The ranks that have left the job, and when."""
        records = self._read_all(Column.GROUPS)
        return {
            rank: record[_LEFT_JOB][0] for rank, record in records.items() if _LEFT_JOB in record
        }

    def announce_wait(self, wait: WaitEntry) -> None:
        """Nothing takes back one in an exchange, which would cost every call some time."""
        self._waits[wait.id if wait.wait_for else wait.group] = wait
        self._publish_waits()

    def withdraw_wait(self, wait: WaitEntry) -> None:
        self._waits.pop(wait.id, None)
        self._publish_waits()

    def declare_deadlock(self, cause: Cause, wait_ids: Sequence[WaitId]) -> None:
        """To the waits for letters. Those in exchanges hear of it as ranks leave their groups."""
        self.status_table.publish(Column.WAITS, {_DEADLOCK: [cause, wait_ids]})

    def declared_deadlock(self, wait_id: WaitId) -> Cause | None:
        for record in self._read_all(Column.WAITS).values():
            cause, wait_ids = record.get(_DEADLOCK, (None, ()))
            if wait_id in map(tuple, wait_ids):
                return Cause(*cause)
        return None

    def missing_members(self, group: Membership) -> list[int] | None:
        """The members that do not wait in its present exchange; None if the board is silent."""
        records = self.status_table.read(Column.WAITS, group.other_world_ranks)
        if records is None:
            return None
        here = group.id, group.exchanges
        return [
            rank
            for rank, record in records.items()
            if here not in [wait.id for wait in _parse_wait_status(record).waits]
        ]

    def wait_statuses(self) -> dict[int, WaitStatus]:
        """Of all ranks, less their exchanges in groups that somebody has left: those end anyway."""
        waits, groups = self._read_all(Column.WAITS), self._read_all(Column.GROUPS)
        statuses = {}
        for rank in waits.keys() & groups.keys():
            status = _parse_wait_status(waits[rank])
            statuses[rank] = status._replace(
                waits=[
                    wait
                    for wait in status.waits
                    if wait.wait_for
                    or (
                        wait.group in groups[rank]
                        and all(each.get(wait.group, _OPEN) == _OPEN for each in groups.values())
                    )
                ]
            )
        return statuses

    def local_peers_in_state(self, ranks: Iterable[int], state: str) -> list[int]:
        """Those of them that are on this host, and in that state."""
        return [r for r in ranks if r in self.local_peers and self.local_peers[r].state() == state]

    def progress(self) -> dict[str, int]:
        """The exchanges that this rank has completed in each of its open groups."""
        return {each.id: each.exchanges for each in list(self.groups.values())}

    def _read_all(self, column: Column) -> dict[int, Record]:
        """Every rank's notice; none if the board is silent."""
        return self.status_table.read(column, range(self.size)) or {}

    def _publish_and_wake(self, changes: Mapping[str, object]) -> None:
        """Of something that ends waits for this rank, once its letters so far have come."""
        if self.uses_p2p and (zmq_link := self.router.zmq_link):
            zmq_link.request_acks()
            changes = {**changes, _P2P: zmq_link.last_envelope_numbers()}
        self.status_table.publish(Column.GROUPS, changes)
        self.router.announce_change()

    def _publish_waits(self) -> None:
        progress, zmq_link = self.progress(), self.router.zmq_link
        waits = list(self._waits.values())
        waits = [
            wait for wait in waits if wait.wait_for or progress.get(wait.group) == wait.exchange
        ]
        frames = {str(r): each for r, each in zmq_link.frame_counts().items()} if zmq_link else {}
        status = WaitStatus(waits, progress, self._count_threads() > 1, frames)
        self.status_table.publish(Column.WAITS, status._asdict())

    def _prune_left_groups(self) -> list[str]:
        """The groups that all members have left, so that nobody needs our departure any more."""
        left = dict(self._left_groups)
        records = (
            self.status_table.read(Column.GROUPS, set().union(*left.values())) if left else None
        )
        if records is None:
            return []
        done = [g for g in left if all(records[rank].get(g) != _OPEN for rank in left[g])]
        for group in done:
            self._left_groups.pop(group, None)
        return done


def _parse_leave_record(record: Record, group: Membership) -> LeaveRecord | None:
    """From the group, or else from the job."""
    entry = record.get(group.id) or record.get(_LEFT_JOB)
    if not entry or entry == _OPEN:
        return None
    time, rank, exchanges, cause = entry
    return LeaveRecord(time, rank, exchanges, Cause(*cause))


def _why_no_more_messages(record: Record, group: Membership) -> Cause | None:
    """A script that has ended well may still send, from its threads and exit handlers."""
    if leave_record := _parse_leave_record(record, group):
        return leave_record.cause
    cause = Cause(*record[SCRIPT_ENDED][0]) if SCRIPT_ENDED in record else None
    return None if cause and cause.is_clean else cause


def _parse_wait_status(record: Record) -> WaitStatus:
    waits = [WaitEntry(*wait)._replace(wait_for=tuple(wait[3])) for wait in record.get("waits", [])]
    threads, frames = record.get("has_threads", False), record.get("frames", {})
    return WaitStatus(waits, record.get("progress", {}), threads, frames)
