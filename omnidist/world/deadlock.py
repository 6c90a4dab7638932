"""Finding ranks that wait for each other in different groups."""

from collections import defaultdict
from collections.abc import Mapping

from omnidist.errors import name_ranks
from omnidist.world.watch import Status, Waiting

Exchange = tuple[str, int]  # a group, and a number in it
Circle = dict[Waiting, list[int]]  # the ranks that wait at each place


def find_circle(start: Exchange, statuses: Mapping[int, Status]) -> Circle:
    """The waits on the circles through `start`; none if there is no circle.

    One exchange needs another to end first if a member that has not entered the one waits in the
    other. That is so at any later time too, so a status that is out of date makes no false circle.
    """
    exchanges = {wait[:2] for status in statuses.values() for wait in status.waits}
    needs: dict[Exchange, set[Exchange]] = defaultdict(set)
    needed_by: dict[Exchange, set[Exchange]] = defaultdict(set)
    for status in statuses.values():
        entered = {wait.group for wait in status.waits}
        for group, number in exchanges:
            if group not in entered and status.progress.get(group, number + 1) <= number:
                for wait in status.waits:
                    needs[group, number].add(wait[:2])
                    needed_by[wait[:2]].add((group, number))
    on_circle = _reachable(start, needs) & _reachable(start, needed_by)
    circle: Circle = {}
    for rank in sorted(statuses):
        for wait in statuses[rank].waits:
            if wait[:2] in on_circle:
                circle.setdefault(wait, []).append(rank)
    return circle


def describe(circle: Circle) -> str:
    everyone = name_ranks(set().union(*circle.values()))
    rows = [f"  {name_ranks(ranks)}: {wait.where}" for wait, ranks in circle.items()]
    return "\n".join([f"{everyone} wait for each other, in different groups:", *rows])


def _reachable(start: Exchange, edges: Mapping[Exchange, set[Exchange]]) -> set[Exchange]:
    """In one step or more."""
    found: set[Exchange] = set()
    frontier = [start]
    while frontier:
        new = edges.get(frontier.pop(), set()) - found
        found |= new
        frontier += new
    return found
