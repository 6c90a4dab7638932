"""Finding ranks that wait for each other: in different groups, or for messages."""

from collections import defaultdict
from collections.abc import Mapping

from omnidist.control.failure_detector import FailureDetector
from omnidist.control.status import Cause, WaitEntry, WaitId, WaitStatus
from omnidist.errors import name_ranks, warn

CHECK_SECONDS = 0.5  # into a wait, and between looks

Cycle = dict[WaitEntry, list[int]]  # the ranks that wait at each place

_ADVICE_FOR_COLLECTIVES = (
    "Ranks that share several groups must make their calls in them in the same order."
)
_ADVICE_FOR_MESSAGES = (
    "One of them must first send, take or publish what another waits for, or close."
)


class DeadlockDetector:
    """For one wait."""

    def __init__(self, detector: FailureDetector, wait_id: WaitId):
        self._detector, self._wait_id = detector, wait_id
        self.cycle: Cycle = {}  # as first seen
        self.has_warned = False

    def check(self) -> Cause | None:
        """The deadlock, once it is sure. Then the other ranks in it have been told."""
        statuses = self._detector.wait_statuses()
        cycle = find_cycle(self._wait_id, statuses)
        if not cycle or _without_check_counts(cycle) != _without_check_counts(self.cycle):
            self.cycle = cycle
            return None
        # Each wait for a letter must have had a whole look since all the others began.
        pairs = zip(cycle, self.cycle, strict=True)
        if any(now.wait_for and now.checks < then.checks + 2 for now, then in pairs):
            return None
        text, advice = _describe_with_advice(cycle)
        threaded = {r for ranks in cycle.values() for r in ranks if statuses[r].has_threads}
        if not threaded:
            cause = Cause(
                text, advice, deadlocked_groups=[wait.group for wait in cycle if not wait.wait_for]
            )
            self._detector.declare_deadlock(cause, [wait.id for wait in cycle if wait.wait_for])
            return cause
        if not self.has_warned:
            self.has_warned = True
            warn(
                f"{text}\nAnother thread on {name_ranks(threaded)} has used omnidist, and may yet "
                f"break this circle, so rank {self._detector.rank} waits on. {advice}"
            )
        return None


def find_cycle(start: WaitId, statuses: Mapping[int, WaitStatus]) -> Cycle:
    """The waits on the circles through `start`; none if there is no circle.

    An exchange needs another wait to end first if a member that has not entered it is in that wait.
    That is so at any later time too, so a status that is out of date makes no false circle.
    A wait for a letter is on a circle only if all the ranks that could end it are.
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
    """Whether that one waits too, and nothing is on the network between the two."""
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
    """In one step or more."""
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
    """And advise."""
    ranks = set().union(*cycle.values())
    has_messages = any(wait.wait_for for wait in cycle)
    how = "wait for each other" if len(ranks) > 1 else "waits for itself"
    head = f"{name_ranks(ranks)} {how}{'' if has_messages else ', in different groups'}:"
    rows = [f"  {name_ranks(ranks)}: {wait.where}" for wait, ranks in cycle.items()]
    return "\n".join(
        [head, *rows]
    ), _ADVICE_FOR_MESSAGES if has_messages else _ADVICE_FOR_COLLECTIVES
