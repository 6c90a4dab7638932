"""A message is a list of spans of memory, read as one stream. Ranks may cut it differently."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]  # an address, and a length in bytes
Spans = list[Span]
Bytes = NDArray[np.uint8]


def span_of(array: NDArray[Any]) -> Span:
    """The array must be contiguous, and outlive the span."""
    return array.ctypes.data, array.nbytes


def array_at(span: Span) -> Bytes:
    return np.frombuffer(memoryview((ctypes.c_char * span[1]).from_address(span[0])), np.uint8)


def length_of(spans: Spans) -> int:
    return sum([length for _, length in spans])


def split_spans(spans: Spans, lengths: Sequence[int]) -> list[Spans]:
    """Consecutive messages of these lengths, from the start of the stream."""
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
    """`length` dealt out `most` at a time: in `count` portions, or as few as it takes, but one."""
    count = count or max(1, -(-length // max_length))
    return [max(0, min(max_length, length - index * max_length)) for index in range(count)]


def chunk_spans(spans: Spans, max_length: int) -> list[Spans]:
    """At least one message, and none longer than `most`."""
    length = length_of(spans)
    return (
        [spans] if length <= max_length else split_spans(spans, chunk_lengths(length, max_length))
    )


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


class ScratchBuffer:
    """Memory that is kept between calls, since fresh pages cost more than the copies into them."""

    def __init__(self) -> None:
        self._bytes = np.zeros(0, np.uint8)

    def borrow(self, length: int) -> Bytes:
        """Valid until the next is borrowed."""
        if length > len(self._bytes):
            self._bytes = np.zeros(length, np.uint8)
        return self._bytes[:length]
