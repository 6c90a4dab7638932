"""Keeps the membership table, which says which ranks have left or died, and why."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from omnidist.control.group_state import GroupState
from omnidist.control.status import (
    DIED,
    KINDS,
    LEFT,
    SCRIPT_ENDED,
    Absence,
    Cause,
    WaitEntry,
    cause_for_dead_ranks,
)
from omnidist.control.store import Column, Record, Store
from omnidist.errors import OmnidistError
from omnidist.system.processes import LocalPeer, describe_processes
from omnidist.transport.p2p.router import Router

_DIED_OR_BLOCKED = (
    "It has exited or died, its host is out of reach, or a firewall does not pass all ports "
    "between the hosts."
)

_STORE_SECONDS = 30  # If the store gives no answer this long, an exited rank counts as dead.

# A rank's record in `Column.GROUPS` maps the id of each group to this, or else to a leave record:
# the cause, how many exchanges the rank had completed, and the time.
_OPEN = "open"
# That record may also have a key for each kind of absence that `set_away` publishes, and these:
_LEFT_JOB = "left job"  # the leave record for the whole job
_STOP_SIGNAL = "stop"  # the signal that has asked the rank to stop
# Set if the rank uses messages. On leaving, it adds how many ZeroMQ frames each peer must receive.
_P2P = "p2p"
_CUT_OFF = "cut off {}"  # The rank cannot reach that peer, which may not notice by itself.


class FailureDetector:
    """Tells which peers have left or died, and publishes when this rank leaves.

    `absences` combines what the store, this host's processes and the launcher say, and every wait
    reads that. All groups of a process share one detector, so every rank here is a world rank.
    """

    def __init__(self, rank: int, size: int, count_threads: Callable[[], int]):
        """Create a detector that sees no peer until it has a `store` and `local_peers`."""
        self.store = Store(rank)
        self.local_peers: Mapping[int, LocalPeer] = {}
        # Returns those of the given ranks that the launcher has seen exit. Set only while joining.
        self.ask_launcher: Callable[[Sequence[int]], Iterable[int]] | None = None
        self.rank, self.size, self.count_threads = rank, size, count_threads
        self.groups: dict[str, GroupState] = {}  # the open groups, by id
        self.waits: dict[object, WaitEntry] = {}  # this rank's waits, as deadlock.py publishes them
        self.router = Router(rank)
        self.has_subgroups = self.uses_p2p = False
        self.has_lost_a_peer = self.has_left_job = self.script_has_ended = False
        self.peer_signal = 0  # the signal that made a peer end one of this rank's waits
        self.on_failure: Callable[[BaseException], None] = lambda error: None  # when a call fails
        self._records: dict[int, Record] = {}  # as last read, since the store may stop answering
        self._is_store_slow = False  # It did not answer the latest read, but may yet.
        self._store_deadline = math.inf  # when `lost_peers` stops waiting for a slow store
        # The groups that this rank has left, each with the members that may still have it open.
        self._left_groups: dict[str, list[int]] = {}

    def absences(self, ranks: Sequence[int], group_id: str = "") -> list[Absence]:
        """Return why any of `ranks` are absent from the group, or by default from the job.

        A rank may be absent in several ways. The absence that is most to blame comes first.
        """
        # Check the processes before the store: a rank publishes its leave record before it exits.
        exited = self.exited_ranks(ranks)
        records = self.store.read(Column.GROUPS, ranks)
        self._records |= records or {}
        self._is_store_slow = records is None and not self.store.is_lost
        found = []
        for rank in ranks:
            record = (records or self._records).get(rank, {})
            if (left := record.get(group_id) or record.get(_LEFT_JOB, _OPEN)) != _OPEN:
                found.append(Absence(rank, LEFT, Cause(*left[0]), left[1], left[2], rank in exited))
            elif rank in exited:
                found.append(Absence(rank, DIED, cause_for_dead_ranks([rank]), has_exited=True))
            # Take these only from a fresh record, as `set_away` may since have withdrawn them.
            for kind in record.keys() & KINDS if records else ():
                cause, progress, for_ranks = record[kind]
                if self.rank in for_ranks or not for_ranks:
                    found.append(Absence(rank, kind, Cause(*cause), progress.get(group_id, 0)))
        return sorted(found, key=lambda each: (KINDS.index(each.kind), each.time))

    def lost_peers(self, group: GroupState, ranks: Sequence[int]) -> dict[int, Cause]:
        """Return those of `ranks` from which no more messages can come in the group, and why."""
        zmq_link, found = self.router.zmq_link, {}
        remote = [rank for rank in ranks if rank not in self.router.local_ranks]
        cut_off = zmq_link.lost_peers(remote) if zmq_link else []
        absences = self.absences(ranks, group.id)
        exited = [each.rank for each in absences if each.has_exited]
        # A script that has ended without error may still send, from its threads and exit handlers.
        causes = {
            each.rank: each.cause
            for each in reversed(absences)
            if each.kind == LEFT or (each.kind == SCRIPT_ENDED and not each.cause.is_clean)
        }
        if not self._is_store_slow:
            self._store_deadline = math.inf
        elif exited or cut_off:  # Only the store can tell whether they finished or died.
            self._store_deadline = min(self._store_deadline, time.monotonic() + _STORE_SECONDS)
            if time.monotonic() < self._store_deadline:
                exited = []
                cut_off = [r for r in cut_off if zmq_link and zmq_link.sockets.is_unreachable(r)]
        frames = zmq_link.frame_counts() if zmq_link else {}
        for rank in ranks:
            record, cause = self._records.get(rank, {}), causes.get(rank)
            has_all = frames.get(rank, (0, 0))[0] >= record.get(_P2P, {}).get(str(self.rank), 0)
            is_cut_off = rank in cut_off or _CUT_OFF.format(self.rank) in record
            # The death of a rank on another host would go unseen once it has left the job.
            is_watched = rank in self.local_peers or not (is_cut_off or _LEFT_JOB in record)
            if cause and cause.may_recover and is_watched and rank not in exited:
                continue  # It will publish whether it has failed, or else die.
            # If a rank's last messages never arrive, do not believe a record of a clean finish.
            if cause and (has_all or (not cause.is_clean and (rank in exited or is_cut_off))):
                found[rank] = cause
            elif rank in exited:
                found[rank] = cause_for_dead_ranks([rank])
            elif is_cut_off:
                found[rank] = Cause(f"the connection to rank {rank} was lost", _DIED_OR_BLOCKED)
                self.store.publish(Column.GROUPS, {_CUT_OFF.format(rank): True})
        return found

    def exited_ranks(self, ranks: Sequence[int]) -> set[int]:
        """Return those of `ranks` whose processes are known to have ended."""
        seen = {r for r in ranks if r in self.local_peers and self.local_peers[r].has_exited()}
        return seen.union(self.ask_launcher(ranks) if self.ask_launcher else ())

    def ended_ranks(self, ranks: Sequence[int]) -> set[int]:
        """Return those of `ranks` that have left the job or died."""
        return {each.rank for each in self.absences(ranks) if each.kind in (LEFT, DIED)}

    def add_group(self, group: GroupState) -> None:
        self.groups[group.id] = group
        removals = dict.fromkeys(self._prune_left_groups())
        self.store.publish(Column.GROUPS, {**removals, group.id: _OPEN})

    def leave(self, groups: Iterable[GroupState], cause: Cause, leaves_job: bool = False) -> None:
        """Tell the groups' members not to wait for this rank. Groups left before are skipped."""
        now = time.time()
        self.has_left_job |= leaves_job
        changes = {_LEFT_JOB: (cause, 0, now)} if leaves_job else {}
        for group in groups:
            if self.groups.pop(group.id, None):
                changes[group.id] = cause, group.exchanges, now
                self.waits.pop(group.id, None)
                if group.exchanges:  # Else keep the record: a member may open the group later.
                    self._left_groups[group.id] = group.other_world_ranks
        self._publish_and_wake(changes)

    def revise_cause(self, old: Cause, new: Cause) -> None:
        """Replace the cause in the leave records that this rank has published."""
        own = self.store.own_records[Column.GROUPS]
        left = {key: each for key, each in own.items() if type(each) is tuple and each[0] is old}
        self.store.publish(Column.GROUPS, {key: (new, *each[1:]) for key, each in left.items()})

    def fail_groups(
        self, groups: Sequence[GroupState], kind: type[OmnidistError], text: str, cause: Cause
    ) -> None:
        """Leave the groups because a peer is missing, and make their later calls raise."""
        self.has_lost_a_peer = True
        self.leave(groups, cause._replace(is_clean=False, may_recover=False))
        for group in groups:
            group.fail(kind, text)

    def announce_p2p_use(self) -> None:
        if not self.uses_p2p:
            self.uses_p2p = True
            self.store.publish(Column.GROUPS, {_P2P: {}})

    def has_used_split_or_messages(self) -> bool:
        """Return whether this rank has called `split`, or any rank has used messages."""
        if self.has_subgroups or self.uses_p2p:
            return True
        return any(_P2P in record for record in self.read_all(Column.GROUPS).values())

    def set_away(self, kind: str, cause: Cause | None, for_ranks: Sequence[int] = ()) -> None:
        """Publish that this rank enters no exchange for now, though its groups stay open.

        Only `for_ranks`, or by default all ranks, see that. A `cause` of None withdraws it.
        """
        self._publish_and_wake({kind: cause and (cause, self.progress(), for_ranks)})

    def announce_stop_signal(self, signal: int) -> None:
        self.store.publish(Column.GROUPS, {_STOP_SIGNAL: int(signal)})

    def stop_signal(self) -> int:
        """Return the signal that has asked any rank to stop, or 0."""
        records = self.read_all(Column.GROUPS)
        return max((record.get(_STOP_SIGNAL, 0) for record in records.values()), default=0)

    def intact_groups(self) -> dict[int, set[str]]:
        """Return, by rank, the ids of the rank's open groups that no member has left."""
        records = self.read_all(Column.GROUPS)
        left = {id for each in records.values() for id, state in each.items() if state != _OPEN}
        return {rank: record.keys() - left for rank, record in records.items()}

    def local_peers_in_state(self, ranks: Iterable[int], state: str) -> list[int]:
        return [r for r in ranks if r in self.local_peers and self.local_peers[r].state() == state]

    def describe(self, ranks: Iterable[int]) -> list[str]:
        """Return lines that show the state or stack of those of `ranks` that are on this host."""
        # Show stopped ranks too: one may be holding up the others, in another group.
        stopped = self.local_peers_in_state(self.local_peers, "stopped")
        shown = [rank for rank in [*stopped, *ranks] if rank in self.local_peers]
        return describe_processes({rank: self.local_peers[rank] for rank in shown})

    def progress(self) -> dict[str, int]:
        """Return how many exchanges this rank has completed in each of its open groups."""
        return {each.id: each.exchanges for each in list(self.groups.values())}

    def read_all(self, column: Column) -> dict[int, Record]:
        """Return every rank's record, or nothing if the store does not answer."""
        return self.store.read(column, range(self.size)) or {}

    def _publish_and_wake(self, changes: Mapping[str, object]) -> None:
        """Publish a change after which peers must stop waiting for this rank, and wake them.

        It includes how many ZeroMQ frames each peer must receive first, so no message is missed.
        """
        if self.uses_p2p and (zmq_link := self.router.zmq_link):
            zmq_link.request_acks()
            changes = {**changes, _P2P: zmq_link.last_envelope_numbers()}
        self.store.publish(Column.GROUPS, changes)
        self.router.announce_change()

    def _prune_left_groups(self) -> list[str]:
        """Forget the groups that all members have left, and return their ids to be unpublished."""
        left = dict(self._left_groups)
        if not (records := left and self.store.read(Column.GROUPS, set().union(*left.values()))):
            return []
        done = [g for g in left if all(records[rank].get(g) != _OPEN for rank in left[g])]
        for group in done:
            self._left_groups.pop(group, None)
        return done
