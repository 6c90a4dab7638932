"""Computes short digests of tensors and other values, so that ranks can compare them cheaply."""

import hashlib
import pickle
from types import FunctionType, MethodType, SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from omnidist.arrays.sparse import sparse_entries
from omnidist.arrays.tensors import is_dense, to_bytes
from omnidist.errors import UNPICKLABLE

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SUMS = 1021  # per fingerprint: a prime, so that no layer's rows or columns line up with the sums


def digest_tensor(tensor: Tensor) -> bytes:
    """Hash the tensor's elements. Its device and strides do not affect the result."""
    if not is_dense(tensor):
        return _digest(sparse_entries(tensor))
    return hashlib.sha256(to_bytes(tensor)).digest()[:16]


def fingerprint(tensor: Tensor) -> bytes:
    """Hash a tensor like `digest_tensor`, but many times faster if the tensor is large.

    A large tensor's bits are first reduced to `_SUMS` sums, on its own device. A difference goes
    unnoticed only if it cancels exactly in each of the sums.
    """
    if not is_dense(tensor) or type(tensor) not in (Tensor, Parameter) or tensor.nbytes < 1 << 16:
        return digest_tensor(tensor)
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    words = flat.view(_WORDS.get(flat.itemsize, torch.int64))
    rows, rest = words.tensor_split([len(words) // _SUMS * _SUMS])
    return digest_tensor(torch.cat([rows.view(-1, _SUMS).sum(0, dtype=words.dtype), rest]))


def digest(value: object) -> bytes | None:
    """Hash any value. Returns None if the value cannot be pickled, or contains itself."""
    try:
        return _digest(value)
    except (*UNPICKLABLE, ValueError, RuntimeError):
        return None


def _digest(value: object) -> bytes:
    hasher = hashlib.sha256()
    pickler = _CanonicalPickler(SimpleNamespace(write=hasher.update))
    pickler.fast = True  # No memo: one object twice must hash like two equal objects.
    pickler.dump(value)
    return hasher.digest()[:16]


class _CanonicalPickler(pickle.Pickler):
    """Pickles equal values alike, whatever their addresses, memory layouts and order of keys."""

    def persistent_id(self, obj: object) -> bytes | None:
        if isinstance(obj, Tensor):
            return f"{obj.dtype}{obj.shape}".encode() + digest_tensor(obj)
        if isinstance(obj, np.ndarray) and not obj.dtype.hasobject:
            return f"{obj.dtype}{obj.shape}".encode() + hashlib.sha256(obj.tobytes()).digest()
        if isinstance(obj, dict | set | frozenset):
            kind, items = (b"dict", obj.items()) if isinstance(obj, dict) else (b"set", obj)
            return kind + b"".join(sorted(map(_digest, items)))
        if isinstance(obj, FunctionType | MethodType):  # by name, which works for lambdas too
            return obj.__qualname__.encode()
        return None
