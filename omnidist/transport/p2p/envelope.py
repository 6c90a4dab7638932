"""A letter: what one rank sends to one other, outside the collectives."""

import contextlib
import ctypes
import itertools
import struct
from collections.abc import Callable
from typing import Any

from omnidist.native import load_extension
from omnidist.transport.spans import Spans, array_at

BACKLOG_BYTES = 64 << 20  # A counted letter waits while this much from its sender is unread.
# What an unread letter and each of its parts take besides their bytes, at most: Python's objects.
ENVELOPE_OVERHEAD, BUFFER_OVERHEAD = 1536, 256

# A tuple, since the kernel makes it: its box, sender, tag, cost against the backlog, and parts.
# They are the receiver's own bytearrays, and the first is the outline.
Envelope = tuple[int, int, int, int, list[Any]]

_extension: Any = None
with contextlib.suppress(OSError):
    _extension = load_extension()

# Of that length, with any contents. The kernel reuses long ones, which spares fresh pages.
new_buffer: Callable[[int], bytearray] = _extension.new_buffer if _extension else bytearray


def backlog_cost(length: int, buffer_count: int) -> int:
    """Return what a letter counts against the backlog. The lanes compute the same in C."""
    return length + ENVELOPE_OVERHEAD + buffer_count * BUFFER_OVERHEAD


def flatten(pickle_header: bytes, spans: Spans, offset: int = 0) -> bytearray:
    """A copy in one piece: `room` unset bytes, the number of parts, their lengths, the parts."""
    if _extension:
        return _extension.flatten(pickle_header, spans, offset)  # type: ignore[no-any-return]
    lengths = [len(pickle_header), *(length for _, length in spans)]
    head = (
        bytes(offset) + struct.pack(f"={1 + len(lengths)}Q", len(lengths), *lengths) + pickle_header
    )
    return bytearray().join([head, *(array_at(span).data for span in spans if span[1])])


def unflatten(flat: bytearray | memoryview, offset: int = 0) -> list[bytearray]:
    """Copies of the parts."""
    if _extension:
        return _extension.unflatten([(address_of(flat) + offset, len(flat) - offset)])  # type: ignore[no-any-return]
    (count,) = struct.unpack_from("=Q", flat, offset)
    lengths = struct.unpack_from(f"={count}Q", flat, offset + 8)
    edges = itertools.accumulate(lengths, initial=offset + 8 * (1 + count))
    return [bytearray(memoryview(flat)[start:end]) for start, end in itertools.pairwise(edges)]


def address_of(data: bytearray | memoryview) -> int:
    """It must be writable, and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(data))
