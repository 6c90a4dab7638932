"""`MPI.pickle`, and objects as the parts of a message.

One after the other the parts are an ordinary pickle, since a receiver may take them as a buffer.
Every second one is the data of a large array or bytearray, which is never copied into the rest.
"""

import copyreg
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

Parts = list[Any]

_SCALARS = {type(None), bool, int, float, str}
_LARGE_BYTES = 64 << 10  # From here on pickle hands a file the data itself.
_DATA_HEADER_BYTES = 9  # BYTEARRAY8, and the length


class Pickle:
    """`MPI.pickle.__init__(dill.dumps, dill.loads)` changes how all objects travel."""

    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[[Any], Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ):
        self._dumps, self._loads = dumps or pickle.dumps, loads or pickle.loads
        is_default = protocol is None and self._dumps is pickle.dumps
        self.PROTOCOL = pickle.HIGHEST_PROTOCOL if is_default else protocol
        self.THRESHOLD = threshold  # mpi4py uses it only in modules that the stand-in lacks.

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self.PROTOCOL is None else self._dumps(obj, self.PROTOCOL)

    def loads(self, data: Any) -> Any:
        return self._loads(data)


PICKLE = Pickle()


def dump(obj: object) -> Parts:
    """They may point into the object."""
    if type(obj) in _SCALARS or PICKLE._dumps is not pickle.dumps or PICKLE.PROTOCOL != 5:
        return [PICKLE.dumps(obj)]
    pieces: Parts = []
    pickler = pickle.Pickler(SimpleNamespace(write=pieces.append), 5)
    pickler.dispatch_table = _QUICKER | copyreg.dispatch_table
    pickler.dump(obj)
    if len(pieces) == 1:
        return pieces
    parts: Parts = []
    text: Parts = []
    for piece in pieces:
        if (view := pickle.PickleBuffer(piece).raw()).readonly:
            text.append(view)
        else:
            parts += b"".join(text), view
            text = []
    return [*parts, b"".join(text)]


def load(parts: Parts) -> Any:
    """It may run any code. The result takes over the parts."""
    if len(parts) == 1:
        return PICKLE._loads(parts[0]) if parts[0] else None
    if PICKLE._loads is not pickle.loads:
        return PICKLE._loads(b"".join(parts))
    texts = [text[:-_DATA_HEADER_BYTES] for text in parts[:-1:2]]
    return pickle.loads(pickle.NEXT_BUFFER.join([*texts, parts[-1]]), buffers=parts[1::2])


def _reduce_array(array: Any) -> Any:
    """NumPy's own way spends longer on the dtype than 64 KiB take to travel."""
    dtype = array.dtype
    if array.nbytes < _LARGE_BYTES or dtype.char not in "?bBhHiIlLefdFD" or dtype.isbuiltin != 1:
        return array.__reduce_ex__(5)
    if not array.flags.c_contiguous:
        return array.__reduce_ex__(5)
    return np.ndarray, (array.shape, dtype.char, pickle.PickleBuffer(array))


_QUICKER: dict[type, Any] = {np.ndarray: _reduce_array}
