"""A letter: what one rank sends to one other, outside the collectives."""

import contextlib
import ctypes
import itertools
import struct
from collections.abc import Callable
from typing import Any

from omnidist.native import load_kernel
from omnidist.transport.spans import Spans, array_at

BACKLOG_BYTES = 64 << 20  # A counted letter waits while this much from its sender is unread.
# What an unread letter and each of its parts take besides their bytes, at most: Python's objects.
LETTER_OVERHEAD, PART_OVERHEAD = 1536, 256

# A tuple, since the kernel makes it: its box, sender, tag, cost against the backlog, and parts.
# They are the receiver's own bytearrays, and the first is the outline.
Letter = tuple[int, int, int, int, list[Any]]

_kernel: Any = None
with contextlib.suppress(OSError):
    _kernel = load_kernel()

# Of that length, with any contents. The kernel reuses long ones, which spares fresh pages.
new_part: Callable[[int], bytearray] = _kernel.new_part if _kernel else bytearray


def cost_of(length: int, parts: int) -> int:
    """Return what a letter counts against the backlog. The lanes compute the same in C."""
    return length + LETTER_OVERHEAD + parts * PART_OVERHEAD


def flatten(outline: bytes, spans: Spans, room: int = 0) -> bytearray:
    """A copy in one piece: `room` unset bytes, the number of parts, their lengths, the parts."""
    if _kernel:
        return _kernel.flatten(outline, spans, room)  # type: ignore[no-any-return]
    lengths = [len(outline), *(length for _, length in spans)]
    lead = bytes(room) + struct.pack(f"={1 + len(lengths)}Q", len(lengths), *lengths) + outline
    return bytearray().join([lead, *(array_at(span).data for span in spans if span[1])])


def unflatten(flat: bytearray | memoryview, room: int = 0) -> list[bytearray]:
    """Copies of the parts."""
    if _kernel:
        return _kernel.unflatten([(address_of(flat) + room, len(flat) - room)])  # type: ignore[no-any-return]
    (count,) = struct.unpack_from("=Q", flat, room)
    lengths = struct.unpack_from(f"={count}Q", flat, room + 8)
    edges = itertools.accumulate(lengths, initial=room + 8 * (1 + count))
    return [bytearray(memoryview(flat)[start:end]) for start, end in itertools.pairwise(edges)]


def address_of(data: bytearray | memoryview) -> int:
    """It must be writable, and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(data))
