"""Defines `MPI.pickle`, and converts objects to and from the parts of a message.

Joined together, the parts are an ordinary pickle, since a receiver may take them as a buffer. Every
second part is a view of the data of a large array or bytearray, which saves copying that data.
"""

import functools
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

Parts = list[Any]

_SCALARS = {type(None), bool, int, float, str}
_LARGE_BYTES = 64 << 10  # From this size on, pickle passes data to the file without a copy.
_REUSE_BYTES = 1 << 10  # After a longer pickle, a pickler's memo is slow to clear.
_SIMPLE_TYPECODES = "?bBhHiIlLfd"
_END_OF_ARRAY = pickle.TUPLE + pickle.REDUCE + pickle.STOP
_DATA_HEADER_BYTES = 9  # BYTEARRAY8, and the length


class Pickle:
    """The type of `MPI.pickle`. `MPI.pickle.__init__(dill.dumps, dill.loads)` switches to dill."""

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
        self.THRESHOLD = threshold  # mpi4py uses it only in modules that the shim lacks.

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self.PROTOCOL is None else self._dumps(obj, self.PROTOCOL)

    def loads(self, data: Any) -> Any:
        return self._loads(data)


PICKLE = Pickle()
# Picklers are reused, since creating one takes three times as long as a small dump.
_idle_picklers: list[tuple[pickle.Pickler, Parts]] = []


def dump(obj: Any) -> Parts:
    """Pickle `obj` as a list of parts, which may point into its memory."""
    if PICKLE._dumps is not pickle.dumps or PICKLE.PROTOCOL != 5:
        return [PICKLE.dumps(obj)]
    if type(obj) in _SCALARS:
        return [pickle.dumps(obj, 5)]
    # Bypass NumPy's own pickling, which spends longer on the dtype than it takes to send 64 KiB.
    if type(obj) is np.ndarray and is_simple_array(obj):
        start = _start_of_array(obj.shape, obj.dtype.char, obj.nbytes)
        array: Parts = [start, obj.data.cast("B"), _END_OF_ARRAY]
        return array if obj.nbytes >= _LARGE_BYTES else [b"".join(array)]
    try:
        pickler, pieces = _idle_picklers.pop()
    except IndexError:
        pickler, pieces = _new_pickler()
    pickler.dump(obj)
    if len(pieces) == 1 and len(pieces[0]) < _REUSE_BYTES:
        whole = [pieces.pop()]
        pickler.clear_memo()
        _idle_picklers.append((pickler, pieces))
        return whole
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
    """Unpickle the parts, which may run any code. The result may use the parts' memory."""
    if len(parts) == 1:
        return PICKLE._loads(parts[0]) if parts[0] else None
    if PICKLE._loads is not pickle.loads:
        return PICKLE._loads(b"".join(parts))
    texts = [text[:-_DATA_HEADER_BYTES] for text in parts[:-1:2]]
    return pickle.loads(pickle.NEXT_BUFFER.join([*texts, parts[-1]]), buffers=parts[1::2])


def _new_pickler() -> tuple[pickle.Pickler, Parts]:
    pieces: Parts = []
    return pickle.Pickler(SimpleNamespace(write=pieces.append), 5), pieces


def is_simple_array(array: Any) -> bool:
    """Return whether `array` is writable, C-contiguous, of a usual dtype, and not empty or 0-d."""
    is_plain = array.dtype.isbuiltin == 1 and array.dtype.char in _SIMPLE_TYPECODES
    return bool(is_plain and array.flags.carray and array.size and array.ndim)


@functools.lru_cache(maxsize=256)
def _start_of_array(shape: tuple[int, ...], typecode: str, length: int) -> bytes:
    """Return the start of a pickle that calls `numpy.ndarray(shape, typecode, data)`."""
    arguments = [pickle.dumps(each, 2)[2:-1] for each in (shape, typecode)]  # minus PROTO, STOP
    call = [pickle.PROTO, b"\5", pickle.GLOBAL, b"numpy\nndarray\n", pickle.MARK, *arguments]
    return b"".join([*call, pickle.BYTEARRAY8, length.to_bytes(8, "little")])
