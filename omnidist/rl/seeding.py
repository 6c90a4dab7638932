"""What follows from a rank's number alone: its seeds, its share of the work, whether it prints."""

import random
from typing import Any

import numpy as np
import torch

from omnidist.runtime.identity import get_rank, is_master, world_size
from omnidist.runtime.process import process
from omnidist.system.arguments import check_int

# Seeds for environments leave room in an int32 for a vector environment's index. Steps of the
# golden section keep any number of them about as far apart as they can be.
_ENV_SEEDS = 1 << 30
_GOLDEN_STEP = 663_608_943


def seed_all(seed: int) -> int:
    """Seed `random`, NumPy and torch differently on each rank, and return a seed for `env.reset`.

    Local: it waits for nobody. Give every rank the same `seed`. The returned seeds are then far
    apart, so that a vector environment may add its index to them.
    """
    seed, rank = check_int("seed", seed, 0), _rank()
    words = np.random.SeedSequence([seed, rank]).generate_state(12)
    random.seed(words[:4].astype("<u4").tobytes())
    np.random.seed(words[4:8])
    torch.manual_seed(int(words[8]) | int(words[9]) << 32)
    first = int(np.random.SeedSequence([seed, 0]).generate_state(12)[10])
    return (first + rank * _GOLDEN_STEP) % _ENV_SEEDS


def local_share(total: int) -> int:
    """This rank's part of `total`. Local. The parts differ by at most 1, and add up exactly."""
    share, rest = divmod(check_int("total", total, 0), world_size())
    return share + (_rank() < rest)


def print_once(*args: Any, **kwargs: Any) -> None:
    """`print`, on rank 0 only. Local: it waits for nobody."""
    if is_master():
        print(*args, **kwargs)


def _rank() -> int:
    """Return `get_rank()`; but the parent of `fork` seeds and shares as a lone process does."""
    return 0 if process.is_parent else get_rank()
