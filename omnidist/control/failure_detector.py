"""Detects that a peer has left or died, and publishes this rank's own status."""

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

_TABLE_SECONDS = 30  # If the table gives no answer this long, an exited rank counts as dead.

# A rank's record in `Column.GROUPS` maps the id of each group to a `LeaveRecord`, or to this:
_OPEN = "open"
# That record may also have a key for each kind of `AwayStatus`, and these keys:
_LEFT_JOB = "left job"  # the `LeaveRecord` with which the rank left the job
_STOP_SIGNAL = "stop"  # the signal that has asked the rank to stop
# Set if the rank uses messages. On leaving, it adds how many ZeroMQ frames each peer must receive.
_P2P = "p2p"
_CUT_OFF = "cut off {}"  # The rank cannot reach that peer, which may not notice by itself.

_DEADLOCK = "deadlock"  # a key in `Column.WAITS`: the latest deadlock that the rank has found


class FailureDetector:
    """Tells which peers have left, died or are waiting, and publishes the same about this rank.

    It reads the status table, the processes on this host and the ZeroMQ connections. All groups of
    a process share one detector, so every rank here is a world rank.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        status_table: StatusTable,
        local_peers: Mapping[int, LocalPeer],
        count_threads: Callable[[], int],
    ):
        self.rank, self.size = rank, size
        self.status_table, self.local_peers = status_table, local_peers
        self.groups: dict[str, Membership] = {}  # the open groups, by id
        self.router = Router(rank)
        self.has_subgroups = self.uses_p2p = self.sends_heartbeats = False
        self.has_lost_a_peer = False
        self.has_left_job = False
        self.script_has_ended = False
        self.peer_signal = 0  # the signal that made a peer end one of this rank's waits
        self.on_failure: Callable[[BaseException], None] = lambda error: None  # when a call fails
        self._count_threads = count_threads
        self._table_deadline = math.inf  # when `lost_peers` stops waiting for the table to answer
        # The groups that this rank has left, each with the members that may still have it open.
        self._left_groups: dict[str, list[int]] = {}
        self._waits: dict[str | WaitId, WaitEntry] = {}  # exchanges by group, messages by wait id

    def add_group(self, group: Membership) -> None:
        self.groups[group.id] = group
        removals = dict.fromkeys(self._prune_left_groups())
        self.status_table.publish(Column.GROUPS, {**removals, group.id: _OPEN})

    def leave(self, groups: Iterable[Membership], cause: Cause, leaves_job: bool = False) -> None:
        """Tell the groups' members not to wait for this rank. Groups left before are skipped."""
        now = time.time()
        self.has_left_job |= leaves_job
        changes = {_LEFT_JOB: LeaveRecord(now, self.rank, 0, cause)} if leaves_job else {}
        for group in groups:
            if self.groups.pop(group.id, None):
                changes[group.id] = LeaveRecord(now, self.rank, group.exchanges, cause)
                self._waits.pop(group.id, None)
                if group.exchanges:  # Else keep the record: a member may open the group later.
                    self._left_groups[group.id] = group.other_world_ranks
        self._publish_and_wake(changes)

    def fail_groups(
        self, groups: Sequence[Membership], kind: type[OmnidistError], text: str, cause: Cause
    ) -> None:
        """Leave the groups because a peer is missing, and make their later calls raise."""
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
        """Return whether the job has used `split` or messages, which a deadlock requires."""
        if self.has_subgroups or self.uses_p2p:
            return True
        return any(_P2P in record for record in self._read_all(Column.GROUPS).values())

    def lost_peers(self, group: Membership, ranks: Iterable[int]) -> dict[int, Cause]:
        """Return those of `ranks` from which no more messages can come in the group, and why."""
        ranks, zmq_link, found = sorted(ranks), self.router.zmq_link, {}
        # Check the processes before the table: a rank publishes its leave record before it exits.
        gone = self.local_peers_in_state(ranks, "gone")
        remote = [rank for rank in ranks if self.router.links.get(rank) is zmq_link]
        cut_off = zmq_link.lost_peers(remote) if zmq_link else []
        records = self.status_table.read(Column.GROUPS, ranks)
        if records is not None or self.status_table.is_lost():
            self._table_deadline = math.inf
        elif gone or cut_off:  # Only the status table can tell whether they finished or died.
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
            # If a rank's last messages never arrive, do not believe a record of a clean finish.
            if cause and (has_all or (not cause.is_clean and (rank in gone or is_cut_off))):
                found[rank] = cause
            elif rank in gone:
                found[rank] = cause_for_dead_ranks([rank])
            elif is_cut_off:
                found[rank] = Cause(f"the connection to rank {rank} was lost", _DIED_OR_BLOCKED)
                self.status_table.publish(Column.GROUPS, {_CUT_OFF.format(rank): True})
        return found

    def leave_records(self, group: Membership) -> list[LeaveRecord]:
        """Return the members' leave records, oldest first as far as the hosts' clocks agree."""
        records = self.status_table.read(Column.GROUPS, group.other_world_ranks) or {}
        return sorted(filter(None, (_parse_leave_record(each, group) for each in records.values())))

    def set_away(self, kind: str, cause: Cause | None, for_ranks: Sequence[int] = ()) -> None:
        """Publish that this rank enters no exchange for now. A `cause` of None withdraws that."""
        self._publish_and_wake({kind: cause and AwayStatus(cause, self.progress(), for_ranks)})

    def away_members(self, kind: str, group: Membership) -> dict[int, Cause]:
        """Return the members that are away and will not enter the current exchange, and why."""
        found = {}
        records = self.status_table.read(Column.GROUPS, group.other_world_ranks) or {}
        for rank, record in records.items():
            if kind in record:
                cause, progress, for_ranks = record[kind]
                applies = self.rank in for_ranks or not for_ranks
                if applies and progress.get(group.id, 0) <= group.exchanges:
                    found[rank] = Cause(*cause)
        return found

    def announce_stop_signal(self, signal: int) -> None:
        self.status_table.publish(Column.GROUPS, {_STOP_SIGNAL: int(signal)})

    def stop_signal(self) -> int:
        """Return the signal that has asked any rank to stop, or 0."""
        records = self._read_all(Column.GROUPS)
        return max((record.get(_STOP_SIGNAL, 0) for record in records.values()), default=0)

    def ranks_that_left(self) -> dict[int, float]:
        """Return the ranks that have left the job, each with the time at which it left."""
        records = self._read_all(Column.GROUPS)
        return {rank: each[_LEFT_JOB][0] for rank, each in records.items() if _LEFT_JOB in each}

    def announce_wait(self, wait: WaitEntry) -> None:
        """Publish a wait. A wait in an exchange is never withdrawn: that would slow every call."""
        self._waits[wait.id if wait.wait_for else wait.group] = wait
        self._publish_waits()

    def withdraw_wait(self, wait: WaitEntry) -> None:
        self._waits.pop(wait.id, None)
        self._publish_waits()

    def declare_deadlock(self, cause: Cause, wait_ids: Sequence[WaitId]) -> None:
        """Mark these message waits as deadlocked. Ranks in exchanges find out when peers leave."""
        self.status_table.publish(Column.WAITS, {_DEADLOCK: [cause, wait_ids]})

    def declared_deadlock(self, wait_id: WaitId) -> Cause | None:
        for record in self._read_all(Column.WAITS).values():
            cause, wait_ids = record.get(_DEADLOCK, (None, ()))
            if wait_id in map(tuple, wait_ids):
                return Cause(*cause)
        return None

    def missing_members(self, group: Membership) -> list[int] | None:
        """Return the members not yet in the current exchange; None if the table does not answer."""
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
        """Return what each rank waits for, except collectives that a lost member will fail."""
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
        return [r for r in ranks if r in self.local_peers and self.local_peers[r].state() == state]

    def progress(self) -> dict[str, int]:
        """Return how many exchanges this rank has completed in each of its open groups."""
        return {each.id: each.exchanges for each in list(self.groups.values())}

    def _read_all(self, column: Column) -> dict[int, Record]:
        """Return every rank's record, or nothing if the status table does not answer."""
        return self.status_table.read(column, range(self.size)) or {}

    def _publish_and_wake(self, changes: Mapping[str, object]) -> None:
        """Publish a change after which peers must stop waiting for this rank, and wake them.

        It includes how many ZeroMQ frames each peer must receive first, so no message is missed.
        """
        if self.uses_p2p and (zmq_link := self.router.zmq_link):
            zmq_link.request_acks()
            changes = {**changes, _P2P: zmq_link.last_envelope_numbers()}
        self.status_table.publish(Column.GROUPS, changes)
        self.router.announce_change()

    def _publish_waits(self) -> None:
        progress, zmq_link = self.progress(), self.router.zmq_link
        waits = list(self._waits.values())
        waits = [w for w in waits if w.wait_for or progress.get(w.group) == w.exchange]
        frames = {str(r): each for r, each in zmq_link.frame_counts().items()} if zmq_link else {}
        status = WaitStatus(waits, progress, self._count_threads() > 1, frames)
        self.status_table.publish(Column.WAITS, status._asdict())

    def _prune_left_groups(self) -> list[str]:
        """Forget the groups that all members have left, and return their ids to be unpublished."""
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
    """Return the rank's leave record for the group, or else for the job, if it has one."""
    entry = record.get(group.id) or record.get(_LEFT_JOB)
    if not entry or entry == _OPEN:
        return None
    time, rank, exchanges, cause = entry
    return LeaveRecord(time, rank, exchanges, Cause(*cause))


def _why_no_more_messages(record: Record, group: Membership) -> Cause | None:
    """Return why the rank with this record will send nothing more, or None if it still may."""
    if leave_record := _parse_leave_record(record, group):
        return leave_record.cause
    cause = Cause(*record[SCRIPT_ENDED][0]) if SCRIPT_ENDED in record else None
    # A script that has ended without error may still send, from its threads and exit handlers.
    return None if cause and cause.is_clean else cause


def _parse_wait_status(record: Record) -> WaitStatus:
    waits = [WaitEntry(*wait)._replace(wait_for=tuple(wait[3])) for wait in record.get("waits", [])]
    threads, frames = record.get("has_threads", False), record.get("frames", {})
    return WaitStatus(waits, record.get("progress", {}), threads, frames)
