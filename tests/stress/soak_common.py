"""What the soak tests of collectives and of messages share."""

import time

import numpy as np

import omnidist

LONGEST = 1_200_000  # elements: more than a bucket, and more than a sender's buffer pool
TEAMS = 3  # the number of teams that each rank is in at a time


class WrongValue(Exception):
    pass


def require(got, expected):
    if not np.array_equal(np.asarray(got), expected):
        raise WrongValue(f"{got} is not {expected}")


def regroup(rng):
    """Split into random teams. Every rank draws all ranks' colours, so it can check its team."""
    size = omnidist.world_size()
    colors, keys = rng.choices(range(rng.randint(1, 3)), k=size), rng.choices(range(4), k=size)
    color, key = colors[omnidist.get_rank()], keys[omnidist.get_rank()]
    team = omnidist.split(color, key)
    require(
        team.ranks, sorted((r for r in range(size) if colors[r] == color), key=keys.__getitem__)
    )
    return team


def maybe_sleep(own_rng):
    if own_rng.random() < 0.005:  # long enough for the others to spin, yield or sleep
        time.sleep(own_rng.choice((1e-5, 3e-4, 2e-3)))
