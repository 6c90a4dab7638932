"""The signature of a call: a hash of its name and shapes, which the ranks compare."""

import functools
import hashlib
from collections.abc import Hashable

import torch

MAX_TENSORS = 100_000

# A tensor's dtype and shape. None is a tensor that takes no part, such as a missing gradient.
Spec = tuple[torch.dtype, tuple[int, ...]] | None


@functools.lru_cache(maxsize=1024)
def signature_of(*terms: Hashable) -> int:
    """64 bits that are equal on all ranks for equal terms, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(repr(terms).encode(), digest_size=8).digest(), "little")


def check_tensor_count(tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise ValueError(f"a call takes at most {MAX_TENSORS} tensors, not {tensors}")
