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
        # One that is read-only must arrive as bytes, which cannot be written into.
        if large is None or (view := buffer.raw()).nbytes < _LARGE_BYTES or view.readonly:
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

    def __init__(self, part: bytearray, is_own: bool):
        (count,) = _COUNT.unpack_from(part)
        lengths = struct.unpack_from(f"={count}Q", part, _COUNT.size)
        self.buffers = [] if is_own else list(map(bytearray, lengths))
        self._pickle = memoryview(part)[(1 + count) * _COUNT.size :]

    def open(self) -> Any:
        return pickle.loads(self._pickle, buffers=self.buffers)


def share(call: Call, obj: object, keeps_copy: bool) -> list[Parcel]:
    """Every rank's object. This rank's own can be opened only if it keeps a copy."""
    large: list[memoryview] = []
    payload = dump(obj, large)
    lengths = struct.pack(f"={1 + len(large)}Q", len(large), *map(len, large))
    parts = call.all_gather(lengths + payload)
    parcels = [Parcel(part, rank == call.rank) for rank, part in enumerate(parts)]
    call.length += sum(map(len, large))
    broadcast = call.group.transport.broadcast
    for rank, parcel in enumerate(parcels):
        if buffers := large if rank == call.rank else parcel.buffers:
            spans = [span_of(np.frombuffer(buffer, np.uint8)) for buffer in buffers]
            call.agreed(call.exchange(broadcast, call.signature(), spans, rank))
    if keeps_copy:
        parcels[call.rank].buffers = list(map(bytearray, large))
    return parcels
