"""Reads, restores and reseeds the global random generators of Python, NumPy and torch."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from omnidist.runtime.identity import get_device


def get_random_states() -> dict[str, Any]:
    states: dict[str, Any] = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    if get_device().type == "mps":
        states["mps"] = torch.mps.get_rng_state()
    return states


def set_random_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_available():
        # Until CUDA starts, torch queues both seeds and states, and then applies the seeds last.
        if not torch.cuda._is_in_bad_fork():
            torch.cuda.init()
        torch.cuda.set_rng_state(states["cuda"])
    if "mps" in states and get_device().type == "mps":
        torch.mps.set_rng_state(states["mps"])


def reseed(generators: Iterable[np.random.Generator], salt: int) -> None:
    """Start new streams in the global generators and in `generators`, different for each `salt`.

    Each gets a seed from its own old stream, so those that were equal on two ranks stay equal.
    """
    random.seed(random.getrandbits(128) + salt)
    np.random.seed([*np.random.randint(1 << 31, size=4), salt])
    torch.manual_seed(int(torch.randint(1 << 62, (), device="cpu")) + salt)
    for generator in generators:
        bits: Any = generator.bit_generator
        bits.__init__([*bits.random_raw(2), salt])  # Unlike a new state, this also changes `spawn`.
