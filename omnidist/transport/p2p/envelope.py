"""Defines the envelope: one message, queue item or control message, with routing and payload."""

import contextlib
import ctypes
import itertools
import struct
from collections.abc import Callable
from typing import Any

from omnidist.native import load_extension
from omnidist.transport.spans import Spans, array_at

# Flow control. The backlog is the total cost, in bytes, of what one rank has sent to another with
# `is_counted`, and the other has not read. At this limit, further such sends are refused.
BACKLOG_BYTES = 64 << 20
# Upper bounds on the bytes that Python's objects take for an unread envelope, and for each buffer.
ENVELOPE_OVERHEAD, BUFFER_OVERHEAD = 1536, 256

# The mailbox id, sender, tag, cost against the backlog, and buffers. It is a tuple, since C creates
# it. The buffers are the receiver's own bytearrays, and the first is the pickle header.
Envelope = tuple[int, int, int, int, list[Any]]

_extension: Any = None
with contextlib.suppress(OSError):
    _extension = load_extension()

# Returns an uninitialised buffer of that length. The C code reuses long ones, to avoid fresh pages.
new_buffer: Callable[[int], bytearray] = _extension.new_buffer if _extension else bytearray


def backlog_cost(length: int, buffer_count: int) -> int:
    """Return an envelope's cost against the backlog. The rings compute the same in C."""
    return length + ENVELOPE_OVERHEAD + buffer_count * BUFFER_OVERHEAD


def flatten(pickle_header: bytes, spans: Spans, offset: int = 0) -> bytearray:
    """Copy the header and spans into one bytearray, after `offset` uninitialised bytes.

    The layout is the number of buffers, their lengths, and then their bytes.
    """
    if _extension:
        return _extension.flatten(pickle_header, spans, offset)  # type: ignore[no-any-return]
    lengths = [len(pickle_header), *(length for _, length in spans)]
    head = bytes(offset) + struct.pack(f"={1 + len(lengths)}Q", len(lengths), *lengths)
    return bytearray().join([head, pickle_header, *(array_at(s).data for s in spans if s[1])])


def unflatten(flat: bytearray | memoryview, offset: int = 0) -> list[bytearray]:
    """Return copies of the buffers that `flatten` has joined."""
    if _extension:
        return _extension.unflatten([(address_of(flat) + offset, len(flat) - offset)])  # type: ignore[no-any-return]
    (count,) = struct.unpack_from("=Q", flat, offset)
    lengths = struct.unpack_from(f"={count}Q", flat, offset + 8)
    edges = itertools.accumulate(lengths, initial=offset + 8 * (1 + count))
    return [bytearray(memoryview(flat)[start:end]) for start, end in itertools.pairwise(edges)]


def address_of(data: bytearray | memoryview) -> int:
    """Return the address of the data, which must be writable and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(data))
