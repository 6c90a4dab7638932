"""Implements `seed_all`, `local_share` and `print_once`, which depend only on the rank's number."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from omnidist.runtime.identity import get_rank, is_master, world_size
from omnidist.runtime.process import process
from omnidist.system.arguments import check_int
from omnidist.system.lazy import is_torch_imported, torch

# Environment seeds stay below 2**30, so adding a sub-environment's index still fits an int32. Each
# rank steps on by the golden ratio of that range, which spreads any number of seeds evenly.
_ENV_SEEDS = 1 << 30
_GOLDEN_STEP = 663_608_943


def seed_all(seed: int) -> int:
    """Seed `random`, NumPy and torch differently on each rank, and return a seed for `env.reset`.

    Give every rank the same `seed`. The ranks' returned seeds are then far apart, so a vector
    environment can add each sub-environment's index. It does not wait for other ranks.
    """
    seed, rank = check_int("seed", seed, 0), _rank()
    seed_global_generators([seed, rank])
    first = int(np.random.SeedSequence([seed, 0]).generate_state(12)[10])
    return (first + rank * _GOLDEN_STEP) % _ENV_SEEDS


def seed_global_generators(entropy: Sequence[int]) -> None:
    """Seed `random` and NumPy, and torch if it has been imported, each with its own stream."""
    words = np.random.SeedSequence(entropy).generate_state(12)
    random.seed(words[:4].astype("<u4").tobytes())
    np.random.seed(words[4:8])
    if is_torch_imported():
        torch.manual_seed(int(words[8]) | int(words[9]) << 32)


def local_share(total: int) -> int:
    """Return this rank's share of the integer `total`, without waiting for other ranks. The ranks'
    shares differ by at most 1, and add up to `total`."""
    share, rest = divmod(check_int("total", total, 0), world_size())
    return share + (_rank() < rest)


def print_once(*args: Any, **kwargs: Any) -> None:
    """Call `print` on rank 0, and do nothing on other ranks. It does not wait for other ranks."""
    if is_master():
        print(*args, **kwargs)


def _rank() -> int:
    """Return `get_rank()`, but 0 in the parent of `fork`, which acts as a lone process here."""
    return 0 if process.is_parent else get_rank()
