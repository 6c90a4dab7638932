"""Pickles objects for collectives, with a size limit and without copying large arrays."""

import copyreg
import ctypes
import functools
import io
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnidist.calls.call import Call
from omnidist.errors import UNPICKLABLE
from omnidist.runtime.process import process
from omnidist.system.lazy import is_torch_imported, torch
from omnidist.transport.spans import span_of

MAX_OBJECT_BYTES = 1 << 30

_LARGE_BYTES = 64 << 10  # A buffer this large is sent from its own memory, outside the pickle.
_USE_TENSORS = "Send large tensors with broadcast() or dist_cat()."
_SCALAR_TYPES = {type(None), bool, int, float}
_LENGTH = np.dtype("<i8")  # Its last byte is 0, so it cannot be taken for a pickle's STOP.
# Allocates without zeroing. `bytearray(length)` zeroes, which takes as long as half the exchange.
_new_bytearray = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)

Serialized = tuple[bytearray, list[bytearray]]  # a pickle and its out-of-band buffers


def serialize_object(obj: object, large: list[memoryview] | None = None) -> bytes:
    """Pickle `obj`. If `large` is a list, large buffers are appended to it instead of pickled."""
    if type(obj) in _SCALAR_TYPES:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    file = LimitedFile(large)
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL, buffer_callback=file.is_in_band)
    pickler.dispatch_table = _size_checking_reducers(is_torch_imported()) | copyreg.dispatch_table
    try:
        pickler.dump(obj)
    except UNPICKLABLE as error:
        raise TypeError(f"the object cannot be pickled: {error}") from error
    return b"".join(file.pieces)


def gather_small(call: Call, obj: object) -> list[Any]:
    """Return a copy of every rank's `obj`, in one exchange. Only for omnidist's own values."""
    return list(map(pickle.loads, call.all_gather(serialize_object(obj))))


def gather_serialized(call: Call, obj: object, keeps_copy: bool) -> list[Serialized]:
    """Return every rank's `obj`, still serialized. Large buffers follow in separate broadcasts.

    This rank's own entry can be deserialized only with `keeps_copy`.
    """
    large: list[memoryview] = []
    payload = serialize_object(obj, large)
    if large:  # Append the buffers' lengths and count. Unpickling ignores what follows a pickle.
        payload += np.array([*map(len, large), len(large)], _LENGTH).tobytes()
    objects: list[Serialized] = [(part, []) for part in call.all_gather(payload)]
    for rank, (part, buffers) in enumerate(objects):
        if rank == call.rank and large:
            call.length += sum(map(len, large))
            _broadcast(call, large, rank)
        elif not part.endswith(pickle.STOP):
            tail = np.frombuffer(part, _LENGTH, offset=len(part) % _LENGTH.itemsize)
            buffers += [_new_bytearray(None, n) for n in tail[-1 - tail[-1] : -1].tolist()]
            _broadcast(call, buffers, rank)
    if keeps_copy:
        objects[call.rank][1].extend(map(bytearray, large))
    return objects


def deserialize(serialized: Serialized) -> Any:
    """Rebuild an object. Call this outside the `Call`, since unpickling may run any code."""
    return pickle.loads(serialized[0], buffers=serialized[1])


def _broadcast(call: Call, buffers: Sequence[bytearray | memoryview], source: int) -> None:
    spans = [span_of(np.frombuffer(buffer, np.uint8)) for buffer in buffers]
    outcome = call.exchange(call.group.transport.broadcast, call.signature(), spans, source)
    call.require_match(outcome)


class LimitedFile:
    """A file that collects a pickler's output, and raises once that exceeds `MAX_OBJECT_BYTES`."""

    __slots__ = ("_advice", "_large", "_length", "pieces")

    def __init__(self, large: list[memoryview] | None, advice: str = _USE_TENSORS):
        self.pieces: list[bytes | memoryview] = []
        self._large, self._length, self._advice = large, 0, advice

    def write(self, piece: Any) -> None:
        """Keep a piece without copying it. The pickler passes large data here uncopied too."""
        self._keep(piece.raw() if type(piece) is pickle.PickleBuffer else piece, self.pieces)

    def is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        # A read-only buffer must arrive as `bytes`, which a broadcast cannot write into.
        if self._large is None or (view := buffer.raw()).nbytes < _LARGE_BYTES or view.readonly:
            return True
        self._keep(view, self._large)
        return False

    def _keep(self, piece: bytes | memoryview, destination: list[Any]) -> None:
        self._length += len(piece)
        if self._length > MAX_OBJECT_BYTES:
            raise _size_error(self._length, self._advice)
        destination.append(piece)


def _reduce_array(array: NDArray[Any]) -> Any:
    if array.nbytes > MAX_OBJECT_BYTES and not array.dtype.hasobject:
        raise _size_error(array.nbytes)
    return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _reduce_checked_storage(storage: Any) -> Any:
    if (length := getattr(storage, "_untyped_storage", storage).nbytes()) > MAX_OBJECT_BYTES:
        raise _size_error(length)
    return reduce_storage(storage)


def reduce_storage(storage: Any) -> Any:
    """Pickle a tensor's storage so that a GPU tensor is loaded onto the receiver's own device."""
    untyped = getattr(storage, "_untyped_storage", storage)
    if storage is untyped:  # as for float8: torch can pickle an untyped storage, but not load it
        storage = torch.TypedStorage(wrap_storage=untyped, dtype=torch.uint8, _internal=True)
    load, saved = storage.__reduce__()
    stays = torch.serialization.location_tag(untyped) in ("cpu", "meta")
    return load if stays else _load_on_own_device, saved


def _load_on_own_device(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), map_location=process.device, weights_only=False)


def _size_error(length: int, advice: str = _USE_TENSORS) -> ValueError:
    return ValueError(
        f"a pickled object may have at most {MAX_OBJECT_BYTES} bytes, but this one has {length} "
        f"or more. {advice}"
    )


@functools.cache
def _size_checking_reducers(has_torch: bool) -> dict[type, Any]:
    """Return reducers for the types that may copy all their data before `LimitedFile` sees any."""
    storages = (torch.TypedStorage, torch.UntypedStorage) if has_torch else ()
    return {np.ndarray: _reduce_array, **dict.fromkeys(storages, _reduce_checked_storage)}
