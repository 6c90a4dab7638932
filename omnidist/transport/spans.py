"""Splits and copies spans of memory, which describe data by address so that it needs no packing.

A list of spans is read as one stream of bytes. Two ranks may divide the same stream differently.
"""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]  # an address, and a length in bytes
Spans = list[Span]
Bytes = NDArray[np.uint8]


def span_of(array: NDArray[Any]) -> Span:
    """Return the array's span. The array must be contiguous, and must outlive the span."""
    return array.ctypes.data, array.nbytes


def array_at(span: Span) -> Bytes:
    """Return an array of bytes over the span's memory, without a copy."""
    return np.frombuffer(memoryview((ctypes.c_char * span[1]).from_address(span[0])), np.uint8)


def length_of(spans: Spans) -> int:
    return sum([length for _, length in spans])


def split_spans(spans: Spans, lengths: Sequence[int]) -> list[Spans]:
    """Cut consecutive streams of these lengths from the start of `spans`."""
    streams: list[Spans] = [[] for _ in lengths]
    rest, address, left = iter(spans), 0, 0
    for stream, length in zip(streams, lengths, strict=True):
        while length:
            if not left:
                address, left = next(rest)
            taken = min(left, length)
            stream.append((address, taken))
            address, left, length = address + taken, left - taken, length - taken
    return streams


def chunk_lengths(length: int, max_length: int, count: int = 0) -> list[int]:
    """Return the lengths of the chunks, each at most `max_length`, that make up `length`.

    Empty chunks are added to reach `count`. By default there are as few as possible, at least one.
    """
    count = count or max(1, -(-length // max_length))
    return [max(0, min(max_length, length - index * max_length)) for index in range(count)]


def chunk_spans(spans: Spans, max_length: int) -> list[Spans]:
    """Split a stream into one or more streams, none longer than `max_length`."""
    length = length_of(spans)
    if length <= max_length:
        return [spans]
    return split_spans(spans, chunk_lengths(length, max_length))


def copy_from_spans(spans: Iterable[Span], into: Bytes) -> None:
    at = into.ctypes.data
    for address, length in spans:
        ctypes.memmove(at, address, length)
        at += length


def copy_to_spans(source: Bytes, spans: Spans) -> None:
    at = source.ctypes.data
    for address, length in spans:
        ctypes.memmove(address, at, length)
        at += length


class SpanWriter:
    """Copies a stream into spans, as its pieces arrive. It asks for each span only in its turn."""

    def __init__(self, spans: Iterable[Span]):
        self._spans, self._unfilled = iter(spans), (0, 0)

    def write(self, piece: Span) -> None:
        source, rest = piece
        while True:
            target, room = self._unfilled
            length = min(rest, room)
            if target != source:  # Data that is already in place may be read-only.
                ctypes.memmove(target, source, length)
            source, rest = source + length, rest - length
            self._unfilled = target + length, room - length
            if length < room or not (span := next(self._spans, None)):
                return
            self._unfilled = span


class ScratchBuffer:
    """A buffer that is kept between calls, since fresh pages cost more than copying into them."""

    def __init__(self) -> None:
        self._bytes = np.zeros(0, np.uint8)

    def borrow(self, length: int) -> Bytes:
        """Return `length` bytes of the buffer, which are valid until the next `borrow`."""
        if length > len(self._bytes):
            self._bytes = np.zeros(length, np.uint8)
        return self._bytes[:length]
