"""Implements `split`, which divides the current group into new groups."""

import math
import numbers
import weakref

import numpy as np

from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.calls.serialize import gather_small
from omnidist.errors import OmnidistError, name_ranks
from omnidist.runtime.communicator import Communicator
from omnidist.runtime.group import Group, Subgroup, close_dropped_groups
from omnidist.runtime.lifecycle import joined_world
from omnidist.runtime.process import process
from omnidist.runtime.subgroups import MAX_OPEN_GROUPS, create_group
from omnidist.transport.hashing import stable_hash


@eager
def split(color: int | str, key: float | None = None) -> Group:
    """Divide the current group into new groups, and return the one that this rank is in.

    Every rank must call it. Ranks that pass the same `color` form one group, in which they are
    ordered by `key` and then by their current rank. `key=None` counts as 0. Calls use the new group
    only inside `with group:`. On two ranks:

    >>> with split("both", key=-get_rank()) as group:
    ...     group.ranks, dist_cat([everyone().rank])
    ((1, 0), tensor([1, 0]))
    """
    with Call("split") as call:
        color, key = _check_color(color), _check_key(key)
        close_dropped_groups()
        parent = call.group
        own = color, key, process.last_split_id, len(process.subgroups)
        colors, keys, splits, counts = zip(*gather_small(call, own), strict=True)
        call.exchanges_finished = True
        if full := [rank for rank, count in enumerate(counts) if count >= MAX_OPEN_GROUPS]:
            raise OmnidistError(
                f"A rank may have {MAX_OPEN_GROUPS} groups open, and split() would pass that on "
                f"{parent.name_members(full)}. Close or drop the groups that are done with."
            )
        process.last_split_id = number = max(splits) + 1
        members = sorted((r for r in range(call.size) if colors[r] == color), key=keys.__getitem__)
        ranks = tuple(parent.ranks[member] for member in members)
        label = f"group {color!r} of split {number} ({name_ranks(ranks)})"
        id = f"{stable_hash(parent.id, parent.exchanges, ranks):016x}"
        if call.size == 1:  # as under `alone()`: this must work even before the job is joined
            communicator = Communicator(id, label, ranks, parent.world_rank, parent.settings)
        else:
            communicator = create_group(joined_world(), id, label, ranks, call.name)
        group = Subgroup(communicator)
        process.subgroups[communicator] = weakref.ref(group)
        return group


def _check_color(color: object) -> int | str:
    if isinstance(color, str):
        return str.__str__(color)  # an exact `str`, even for a member of an enum
    if isinstance(color, int | np.integer | np.bool_):
        return int(color)
    raise TypeError(
        f"color must be an int or a str, not {type(color).__name__}. A rank that joins no team "
        "gives a color of its own."
    )


def _check_key(key: object) -> float:
    if key is None:
        return 0
    if isinstance(key, numbers.Integral):
        return int(key)  # not `float(key)`, which could round a large integer
    if not isinstance(key, numbers.Real):
        raise TypeError(f"key must be a number or None, not {type(key).__name__}")
    if math.isnan(key):
        raise ValueError("key must not be NaN, which has no place in an order")
    return float(key)
