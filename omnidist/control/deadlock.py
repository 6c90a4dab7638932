"""Publishes long waits, and finds deadlocks: ranks that wait for each other for ever."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from omnidist.control.failure_detector import FailureDetector
from omnidist.control.status import Cause, WaitEntry, WaitId, WaitStatus
from omnidist.control.store import Column, Record
from omnidist.errors import name_ranks, warn

_DEADLOCK = "deadlock"  # a key in `Column.WAITS`: the latest deadlock that the rank has found

Cycle = dict[WaitEntry, list[int]]  # each wait on the cycle, with the ranks that wait there

_ADVICE_FOR_COLLECTIVES = (
    "Ranks that share several groups must make their calls in them in the same order."
)
_ADVICE_FOR_MESSAGES = (
    "One of them must first send, take or publish what another waits for, or close."
)


class PublishedWait:
    """One wait, which peers can see. It checks whether it is on a cycle that can never end."""

    def __init__(self, detector: FailureDetector, entry: WaitEntry):
        self._detector, self.entry = detector, entry
        self.cycle: Cycle = {}  # the suspected cycle, as it was when first seen
        self.has_warned = False

    def publish(self, wait_for: Iterable[int] = ()) -> None:
        """Publish the wait. `wait_for` has the ranks that could end a wait for a message."""
        entry = self.entry = self.entry._replace(wait_for=tuple(wait_for))
        self._detector.waits[entry.id if entry.wait_for else entry.group] = entry
        self._publish_all()

    def withdraw(self) -> None:
        """Withdraw a wait for a message. Doing so for exchanges would slow every call."""
        if self._detector.waits.pop(self.entry.id, None):
            self._publish_all()

    def ranks_elsewhere(self, ranks: Iterable[int]) -> list[int] | None:
        """Return those of `ranks` that are not in this wait; None if the store does not answer."""
        if (records := self._detector.store.read(Column.WAITS, ranks)) is None:
            return None
        waits = {rank: _parse(record).waits for rank, record in records.items()}
        return [rank for rank in waits if all(each.id != self.entry.id for each in waits[rank])]

    def statuses(self) -> dict[int, WaitStatus]:
        """Return what each rank waits for, except collectives that a lost member will fail."""
        records, intact = self._detector.read_all(Column.WAITS), self._detector.intact_groups()
        found = {rank: _parse(records[rank]) for rank in records.keys() & intact.keys()}
        for rank, status in found.items():
            status.waits[:] = [w for w in status.waits if w.wait_for or w.group in intact[rank]]
        return found

    def declared_deadlock(self) -> Cause | None:
        """Return the cause if a peer has found this wait for a message to be deadlocked."""
        for record in self._detector.read_all(Column.WAITS).values() if self.entry.checks else ():
            cause, wait_ids = record.get(_DEADLOCK, (None, ()))
            if self.entry.id in map(tuple, wait_ids):
                return Cause(*cause)
        return None

    def find_deadlock(self) -> Cause | None:
        """Return the deadlock's cause once it is certain, after telling the other ranks."""
        if self.cycle and self.entry.wait_for:  # only then, as each new count means a write
            self.entry = self.entry._replace(checks=self.entry.checks + 1)
        self.publish(self.entry.wait_for)  # Other threads may have started, ended or moved on.
        statuses = self.statuses()
        cycle = find_cycle(self.entry.id, statuses)
        if not cycle or _without_check_counts(cycle) != _without_check_counts(self.cycle):
            self.cycle = cycle
            return None
        # A rank may not yet have noticed a message that ends its wait. So each wait for a message
        # must have begun and finished a check (two counts) since the cycle was first seen.
        pairs = zip(cycle, self.cycle, strict=True)
        if any(now.wait_for and now.checks < then.checks + 2 for now, then in pairs):
            return None
        text, advice = _describe_with_advice(cycle)
        threaded = {r for ranks in cycle.values() for r in ranks if statuses[r].has_threads}
        if not threaded:
            groups = [wait.group for wait in cycle if not wait.wait_for]
            cause = Cause(text, advice, deadlocked_groups=groups)
            # Ranks that wait in exchanges find out when their peers leave the groups.
            for_messages = [wait.id for wait in cycle if wait.wait_for]
            self._detector.store.publish(Column.WAITS, {_DEADLOCK: [cause, for_messages]})
            return cause
        if not self.has_warned:
            self.has_warned = True
            warn(
                f"{text}\nAnother thread on {name_ranks(threaded)} has used omnidist, and may yet "
                f"break this cycle, so rank {self._detector.rank} keeps waiting. {advice}"
            )
        return None

    def _publish_all(self) -> None:
        detector = self._detector
        progress, zmq_link = detector.progress(), detector.router.zmq_link
        waits = list(detector.waits.values())
        waits = [w for w in waits if w.wait_for or progress.get(w.group) == w.exchange]
        frames = {str(r): each for r, each in zmq_link.frame_counts().items()} if zmq_link else {}
        status = WaitStatus(waits, progress, detector.count_threads() > 1, frames)
        detector.store.publish(Column.WAITS, status._asdict())


def _parse(record: Record) -> WaitStatus:
    waits = [WaitEntry(*wait)._replace(wait_for=tuple(wait[3])) for wait in record.get("waits", [])]
    threads, frames = record.get("has_threads", False), record.get("frames", {})
    return WaitStatus(waits, record.get("progress", {}), threads, frames)


def find_cycle(start: WaitId, statuses: Mapping[int, WaitStatus]) -> Cycle:
    """Return the waits on the cycles through `start`, or nothing if there is no cycle.

    Wait A needs wait B if A cannot end before B does. An exchange needs the waits of each member
    that has yet to enter it. That member cannot enter until those waits end, so even an outdated
    status causes no false cycle. A wait for a message needs the waits of its possible senders, and
    is on a cycle only if all of those senders are on the cycle too.
    """
    waits = {wait.id: wait for status in statuses.values() for wait in status.waits}
    exchanges = [wait_id for wait_id, wait in waits.items() if not wait.wait_for]
    needs: dict[WaitId, set[WaitId]] = defaultdict(set)
    waits_of = {rank: {wait.id for wait in each.waits} for rank, each in statuses.items()}
    for rank, status in statuses.items():
        entered = {wait.group for wait in status.waits if not wait.wait_for}
        for group, number in exchanges:
            if group not in entered and status.progress.get(group, number + 1) <= number:
                needs[group, number] |= waits_of[rank]
        for wait in status.waits:
            if wait.wait_for and all(_cannot_wake(rank, peer, statuses) for peer in wait.wait_for):
                needs[wait.id] = set().union(*(waits_of[peer] for peer in wait.wait_for))

    while on_cycle := _waits_on_cycles(start, needs):
        can_end = [
            p for p in on_cycle if any(not waits_of[r] & on_cycle for r in waits[p].wait_for)
        ]
        if not can_end:
            break
        for wait_id in can_end:
            del needs[wait_id]
    cycle: Cycle = {}
    for rank in sorted(statuses):
        for wait in statuses[rank].waits:
            if wait.id in on_cycle:
                cycle.setdefault(wait, []).append(rank)
    return cycle


def _cannot_wake(rank: int, other: int, statuses: Mapping[int, WaitStatus]) -> bool:
    """Return whether `other` is waiting too, and no ZeroMQ frame is in transit between the two."""
    if other not in statuses or not statuses[other].waits:
        return False
    arrived, sent = statuses[rank].frames.get(str(other), (0, 0))
    return [sent, arrived] == list(statuses[other].frames.get(str(rank), (0, 0)))


def _waits_on_cycles(start: WaitId, needs: Mapping[WaitId, set[WaitId]]) -> set[WaitId]:
    needed_by: dict[WaitId, set[WaitId]] = defaultdict(set)
    for wait_id in (ahead := _reachable(start, needs)):
        for needed in needs.get(wait_id, ()):
            needed_by[needed].add(wait_id)
    return ahead & _reachable(start, needed_by)


def _reachable(start: WaitId, edges: Mapping[WaitId, set[WaitId]]) -> set[WaitId]:
    """Return the waits that can be reached from `start` in one step or more."""
    found: set[WaitId] = set()
    frontier = [start]
    while frontier:
        new = edges.get(frontier.pop(), set()) - found
        found |= new
        frontier += new
    return found


def _without_check_counts(cycle: Cycle) -> list[object]:
    return [(wait._replace(checks=0), ranks) for wait, ranks in cycle.items()]


def _describe_with_advice(cycle: Cycle) -> tuple[str, str]:
    ranks = set().union(*cycle.values())
    has_messages = any(wait.wait_for for wait in cycle)
    how = "wait for each other" if len(ranks) > 1 else "waits for itself"
    head = f"{name_ranks(ranks)} {how}{'' if has_messages else ', in different groups'}:"
    rows = [f"  {name_ranks(ranks)}: {wait.where}" for wait, ranks in cycle.items()]
    advice = _ADVICE_FOR_MESSAGES if has_messages else _ADVICE_FOR_COLLECTIVES
    return "\n".join([head, *rows]), advice
