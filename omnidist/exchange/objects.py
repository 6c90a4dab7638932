"""Python objects as payloads."""

import pickle
import struct
from typing import Any

import numpy as np

from omnidist.exchange.call import Call
from omnidist.transport.spans import span_of

MAX_OBJECT_BYTES = 1 << 30
UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)

_LARGE_BYTES = 64 << 10  # From here on an array is sent from where it lies, not inside the pickle.
_COUNT = struct.Struct("=Q")


def dump(obj: object, large: list[memoryview] | None = None) -> bytes:
    """Given a list, it leaves the object's large buffers out, and puts them there."""

    def is_kept_inside(buffer: pickle.PickleBuffer) -> bool:
        if large is None or (view := buffer.raw()).nbytes < _LARGE_BYTES:
            return True
        large.append(view)
        return False

    try:
        payload = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL, buffer_callback=is_kept_inside)
    except UNPICKLABLE as error:
        raise TypeError(f"the object cannot be pickled: {error}") from error
    if (length := len(payload) + sum(map(len, large or ()))) > MAX_OBJECT_BYTES:
        raise ValueError(
            f"a pickled object may have at most {MAX_OBJECT_BYTES} bytes, not {length}. "
            "Send large tensors with broadcast() or dist_cat()."
        )
    return payload


class Parcel:
    """A rank's object as it has arrived. Open it after the call: unpickling may run any code."""

    def __init__(self, part: bytearray):
        (count,) = _COUNT.unpack_from(part)
        lengths = struct.unpack_from(f"={count}Q", part, _COUNT.size)
        self.buffers = [np.empty(length, np.uint8) for length in lengths]
        self._pickle = memoryview(part)[(1 + count) * _COUNT.size :]

    def open(self) -> Any:
        return pickle.loads(self._pickle, buffers=self.buffers)


def share(call: Call, obj: object, keeps_copy: bool) -> list[Parcel]:
    """Every rank's object. This rank's own can be opened only if it keeps a copy."""
    large: list[memoryview] = []
    payload = dump(obj, large)
    lengths = struct.pack(f"={1 + len(large)}Q", len(large), *map(len, large))
    parcels = [Parcel(part) for part in call.all_gather(lengths + payload)]
    own = [np.frombuffer(view, np.uint8) for view in large]
    call.length += sum(map(len, own))
    for rank, parcel in enumerate(parcels):
        if parcel.buffers:
            spans = list(map(span_of, own if rank == call.rank else parcel.buffers))
            call.agreed(
                call.exchange(call.group.transport.broadcast, call.signature(), spans, rank)
            )
    if keeps_copy:
        for copy, original in zip(parcels[call.rank].buffers, own, strict=True):
            copy[:] = original
    return parcels
