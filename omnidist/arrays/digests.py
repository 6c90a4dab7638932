"""Short digests of tensors and other values, by which ranks compare them without sending them."""

import hashlib
import pickle
from types import FunctionType, MethodType, SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from omnidist.arrays.sparse import SparseEntries
from omnidist.arrays.tensors import is_dense, to_bytes
from omnidist.calls.serialize import UNPICKLABLE

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SUMS = 1021  # a prime, so that no layer's rows or columns line up with them


def digest_tensor(tensor: Tensor) -> bytes:
    """Of its elements alone, whatever its device and its strides."""
    data = to_bytes(tensor) if is_dense(tensor) else pickle.dumps(tuple(SparseEntries.of(tensor)))
    return hashlib.sha256(data).digest()[:16]


def fingerprint(tensor: Tensor) -> bytes:
    """Many times quicker for a large tensor, whose bits are first summed, on its own device.

    Differences go unseen only if they cancel exactly in each of the sums.
    """
    if not is_dense(tensor) or type(tensor) not in (Tensor, Parameter) or tensor.nbytes < 1 << 16:
        return digest_tensor(tensor)
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    words = flat.view(_WORDS.get(flat.itemsize, torch.int64))
    rows, rest = words.tensor_split([len(words) // _SUMS * _SUMS])
    return digest_tensor(torch.cat([rows.view(-1, _SUMS).sum(0, dtype=words.dtype), rest]))


def digest(value: object) -> bytes | None:
    """None if it cannot be pickled, or holds itself."""
    try:
        return _digest(value)
    except (*UNPICKLABLE, ValueError, RuntimeError):
        return None


def _digest(value: object) -> bytes:
    hasher = hashlib.sha256()
    pickler = _CanonicalPickler(SimpleNamespace(write=hasher.update))
    pickler.fast = True  # Its memo would tell equal objects from identical ones.
    pickler.dump(value)
    return hasher.digest()[:16]


class _CanonicalPickler(pickle.Pickler):
    """Leaves out what equal values may differ in: addresses, layouts, and the order of keys."""

    def persistent_id(self, obj: object) -> bytes | None:
        if isinstance(obj, Tensor):
            return f"{obj.dtype}{obj.shape}".encode() + digest_tensor(obj)
        if isinstance(obj, np.ndarray) and not obj.dtype.hasobject:
            return f"{obj.dtype}{obj.shape}".encode() + hashlib.sha256(obj.tobytes()).digest()
        if isinstance(obj, dict | set | frozenset):
            return b"".join(sorted(map(_digest, obj.items() if isinstance(obj, dict) else obj)))
        if isinstance(obj, FunctionType | MethodType):  # A lambda too is known by its name.
            return obj.__qualname__.encode()
        return None
