"""Computes a call's signature: a hash of its name, options and shapes that the ranks compare."""

import functools
from typing import TYPE_CHECKING

from omnidist.transport.hashing import stable_hash

if TYPE_CHECKING:
    import torch

MAX_TENSORS = 100_000

# A tensor's dtype and shape. None is a tensor that takes no part, such as a missing gradient.
Spec = tuple["torch.dtype", tuple[int, ...]] | None

signature_of = functools.lru_cache(maxsize=1024)(stable_hash)


def check_tensor_count(tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise ValueError(f"a call takes at most {MAX_TENSORS} tensors, not {tensors}")
