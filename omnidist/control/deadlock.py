"""Finding ranks that wait for each other: in different groups, or for messages."""

from collections import defaultdict
from collections.abc import Mapping

from omnidist.control.failure_detector import Watch
from omnidist.control.status import Cause, Place, Status, Waiting
from omnidist.errors import name_ranks, warn

LOOK_SECONDS = 0.5  # into a wait, and between looks

Circle = dict[Waiting, list[int]]  # the ranks that wait at each place

_SAME_ORDER = "Ranks that share several groups must make their calls in them in the same order."
_WHO_STARTS = "One of them must first send, take or publish what another waits for, or close."


class Lookout:
    """For one wait."""

    def __init__(self, watch: Watch, place: Place):
        self._watch, self._place = watch, place
        self.circle: Circle = {}  # as first seen
        self.has_warned = False

    def look(self) -> Cause | None:
        """The deadlock, once it is sure. Then the other ranks in it have been told."""
        statuses = self._watch.statuses()
        circle = find_circle(self._place, statuses)
        if not circle or _shape(circle) != _shape(self.circle):
            self.circle = circle
            return None
        # Each wait for a letter must have had a whole look since all the others began.
        pairs = zip(circle, self.circle, strict=True)
        if any(now.wakers and now.looks < then.looks + 2 for now, then in pairs):
            return None
        text, advice = _describe(circle)
        threaded = {r for ranks in circle.values() for r in ranks if statuses[r].has_threads}
        if not threaded:
            cause = Cause(text, advice, circle=[wait.group for wait in circle if not wait.wakers])
            self._watch.declare_deadlock(cause, [wait.place for wait in circle if wait.wakers])
            return cause
        if not self.has_warned:
            self.has_warned = True
            warn(
                f"{text}\nAnother thread on {name_ranks(threaded)} has used omnidist, and may yet "
                f"break this circle, so rank {self._watch.rank} waits on. {advice}"
            )
        return None


def find_circle(start: Place, statuses: Mapping[int, Status]) -> Circle:
    """The waits on the circles through `start`; none if there is no circle.

    An exchange needs another wait to end first if a member that has not entered it is in that wait.
    That is so at any later time too, so a status that is out of date makes no false circle.
    A wait for a letter is on a circle only if all the ranks that could end it are.
    """
    waits = {wait.place: wait for status in statuses.values() for wait in status.waits}
    exchanges = [place for place, wait in waits.items() if not wait.wakers]
    needs: dict[Place, set[Place]] = defaultdict(set)
    places_of = {rank: {wait.place for wait in each.waits} for rank, each in statuses.items()}
    for rank, status in statuses.items():
        entered = {wait.group for wait in status.waits if not wait.wakers}
        for group, number in exchanges:
            if group not in entered and status.progress.get(group, number + 1) <= number:
                needs[group, number] |= places_of[rank]
        for wait in status.waits:
            if wait.wakers and all(_is_quiet(rank, waker, statuses) for waker in wait.wakers):
                needs[wait.place] = set().union(*(places_of[waker] for waker in wait.wakers))

    while on_circle := _on_circles(start, needs):
        loose = [p for p in on_circle if any(not places_of[r] & on_circle for r in waits[p].wakers)]
        if not loose:
            break
        for place in loose:
            del needs[place]
    circle: Circle = {}
    for rank in sorted(statuses):
        for wait in statuses[rank].waits:
            if wait.place in on_circle:
                circle.setdefault(wait, []).append(rank)
    return circle


def _is_quiet(rank: int, other: int, statuses: Mapping[int, Status]) -> bool:
    """Whether that one waits too, and nothing is on the network between the two."""
    if other not in statuses or not statuses[other].waits:
        return False
    arrived, sent = statuses[rank].frames.get(str(other), (0, 0))
    return [sent, arrived] == list(statuses[other].frames.get(str(rank), (0, 0)))


def _on_circles(start: Place, needs: Mapping[Place, set[Place]]) -> set[Place]:
    needed_by: dict[Place, set[Place]] = defaultdict(set)
    for place in (ahead := _reachable(start, needs)):
        for needed in needs.get(place, ()):
            needed_by[needed].add(place)
    return ahead & _reachable(start, needed_by)


def _reachable(start: Place, edges: Mapping[Place, set[Place]]) -> set[Place]:
    """In one step or more."""
    found: set[Place] = set()
    frontier = [start]
    while frontier:
        new = edges.get(frontier.pop(), set()) - found
        found |= new
        frontier += new
    return found


def _shape(circle: Circle) -> list[object]:
    return [(wait._replace(looks=0), ranks) for wait, ranks in circle.items()]


def _describe(circle: Circle) -> tuple[str, str]:
    """And advise."""
    ranks = set().union(*circle.values())
    has_letters = any(wait.wakers for wait in circle)
    how = "wait for each other" if len(ranks) > 1 else "waits for itself"
    head = f"{name_ranks(ranks)} {how}{'' if has_letters else ', in different groups'}:"
    rows = [f"  {name_ranks(ranks)}: {wait.where}" for wait, ranks in circle.items()]
    return "\n".join([head, *rows]), _WHO_STARTS if has_letters else _SAME_ORDER
