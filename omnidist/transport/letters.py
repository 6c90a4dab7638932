"""A letter: what one rank sends to one other, outside the collectives."""

import ctypes
import itertools
import struct
from typing import Any

from omnidist.transport.spans import Spans, length_of

BACKLOG_BYTES = 64 << 20  # A counted letter waits while this much from its sender is unread.
ALIGNMENT = 64  # as in kernel/faces.h

# A tuple, since the kernel makes it: its box, sender, tag, cost against the backlog, and parts.
# The first part is the outline. They are all the receiver's own bytearrays, or else all views.
Letter = tuple[int, int, int, int, list[Any]]

_COUNT = struct.Struct("=Q")
# `bytearray(length)` would fill it with zeros first, which takes as long as filling it with data.
new_bytearray = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)


def flatten(outline: bytes, spans: Spans, room: int = 0) -> bytearray:
    """A copy of the parts in one piece, behind `room` unset bytes."""
    lengths = [length for _, length in spans]
    lead = struct.pack(f"={len(spans) + 2}Q", len(spans) + 1, len(outline), *lengths) + outline
    flat: bytearray = new_bytearray(None, room + len(lead) + length_of(spans))
    flat[room : room + len(lead)] = lead
    at = address_of(flat) + room + len(lead)
    for address, length in spans:
        ctypes.memmove(at, address, length)
        at += length
    return flat


def unflatten(flat: memoryview) -> list[memoryview]:
    (count,) = _COUNT.unpack_from(flat)
    lengths = struct.unpack_from(f"={count}Q", flat, _COUNT.size)
    edges = itertools.accumulate(lengths, initial=(1 + count) * _COUNT.size)
    return [flat[start:end] for start, end in itertools.pairwise(edges)]


def own_copy(part: memoryview) -> bytearray:
    """A long one is aligned, as from the kernel's `new_aligned`, which saves a second copy."""
    if len(part) < 1024 * ALIGNMENT:
        return bytearray(part)
    copy: bytearray = new_bytearray(None, len(part) + ALIGNMENT)
    del copy[: -address_of(copy) % ALIGNMENT]
    del copy[len(part) :]
    memoryview(copy)[:] = part
    return copy


def address_of(data: bytearray | memoryview) -> int:
    """It must be writable, and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(data))
