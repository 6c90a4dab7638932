"""Short digests of tensors and other values, by which ranks compare them without sending them."""

import hashlib
import pickle
from types import FunctionType, MethodType, SimpleNamespace

import numpy as np
from torch import Tensor

from omnidist.exchange.memory import is_dense, to_bytes
from omnidist.exchange.objects import UNPICKLABLE
from omnidist.exchange.sparse import Entries


def digest_tensor(tensor: Tensor) -> bytes:
    """Of its elements alone, whatever its device and its strides."""
    data = to_bytes(tensor) if is_dense(tensor) else pickle.dumps(tuple(Entries.of(tensor)))
    return hashlib.sha256(data).digest()[:16]


def digest(value: object) -> bytes | None:
    """None if it cannot be pickled, or holds itself."""
    try:
        return _digest(value)
    except (*UNPICKLABLE, ValueError, RuntimeError):
        return None


def _digest(value: object) -> bytes:
    hasher = hashlib.sha256()
    pickler = _Canonical(SimpleNamespace(write=hasher.update))
    pickler.fast = True  # Its memo would tell equal objects from identical ones.
    pickler.dump(value)
    return hasher.digest()[:16]


class _Canonical(pickle.Pickler):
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
