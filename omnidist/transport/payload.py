"""Frames payloads. A payload is a list of buffers, and arrives as a list of new bytearrays.

Its framed bytes are the number of buffers, their lengths, and then their bytes. Messages and
collectives use this framing on every transport.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from omnidist.native import prefer_native
from omnidist.transport.spans import Span, Spans, SpanWriter, copy_from_spans, length_of, span_of

Payload = list[Any]  # of bytes-like objects, or `Span`s. A span's third item may be its owner.
Buffers = list[bytearray]

_SHORT_BYTES = 256 << 10  # Below this, C copies twice in less time than Python needs to copy once.


@prefer_native
def new_buffer(length: int) -> bytearray:
    """Return a buffer with any content. The C code aligns it, and reuses long ones."""
    return bytearray(length)


def spans_of(payload: Iterable[Any]) -> Spans:
    """Return the spans of a payload, which must outlive them."""
    return [each[:2] if type(each) is tuple else _span_of_bytes(each) for each in payload]


@prefer_native
def payload_length(payload: Payload) -> int:
    return length_of(spans_of(payload))


def frame(payload: Payload) -> Payload:
    """Return the parts of the framed payload, without copying its buffers."""
    lengths = [length for _, length in spans_of(payload)]
    return [struct.pack(f"={1 + len(lengths)}Q", len(lengths), *lengths), *payload]


def spans_to_unframe(buffers: Buffers) -> Iterator[Span]:
    """Yield the spans to fill, in turn, with framed bytes. It adds each buffer to `buffers`."""
    yield span_of(count := np.zeros(1, np.uint64))
    yield span_of(lengths := np.zeros(count.item(), np.uint64))
    buffers += map(new_buffer, lengths.tolist())
    yield from spans_of(buffers)


@prefer_native
def join_payload(payload: Payload, offset: int = 0) -> bytearray:
    """Return the framed payload in one new bytearray, after `offset` bytes of any content."""
    spans = spans_of(framed := frame(payload))  # noqa: F841 (It keeps the spans' memory alive.)
    joined = new_buffer(offset + length_of(spans))
    copy_from_spans(spans, np.frombuffer(joined, np.uint8)[offset:])
    return joined


@prefer_native
def split_payload(framed: Any) -> Buffers:
    """Return copies of the buffers whose framed bytes these are."""
    buffers: Buffers = []
    SpanWriter(spans_to_unframe(buffers)).write(_span_of_bytes(framed))
    return buffers


def first_and_rest(framed: memoryview) -> tuple[memoryview, memoryview]:
    """Return views of a framed payload's first buffer, and of the bytes of all its other ones."""
    count, length = struct.unpack_from("=QQ", framed)
    data = framed[8 * (1 + count) :]
    return data[:length], data[length:]


def copy_payload(payload: Payload, target: Payload | None) -> Buffers:
    """Copy the payload's bytes to `target`; or if that is None, return them in new buffers."""
    if target is None and payload_length(payload) < _SHORT_BYTES:
        return split_payload(join_payload(payload))
    spans = spans_of(payload)
    buffers = [new_buffer(length) for _, length in spans if target is None]
    writer = SpanWriter(spans_of(target or buffers))
    for span in spans:
        writer.write(span)
    return buffers


def _span_of_bytes(data: Any) -> Span:
    return span_of(np.frombuffer(data, np.uint8))
