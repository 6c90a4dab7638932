"""Computes a call's signature: a hash of its name, options and shapes that the ranks compare."""

import functools
import hashlib
from collections.abc import Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

MAX_TENSORS = 100_000

# A tensor's dtype and shape. None is a tensor that takes no part, such as a missing gradient.
Spec = tuple["torch.dtype", tuple[int, ...]] | None


@functools.lru_cache(maxsize=1024)
def signature_of(*terms: Hashable) -> int:
    """Return a 64-bit hash of `terms` that, unlike `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(terms).encode(), digest_size=8).digest(), "little")


def check_tensor_count(tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise ValueError(f"a call takes at most {MAX_TENSORS} tensors, not {tensors}")
