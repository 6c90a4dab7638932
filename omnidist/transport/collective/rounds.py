"""Runs an all-to-all-v in rounds of bounded size, for the transports that are written in Python."""

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from omnidist.transport.collective.base import PIECE_BYTES
from omnidist.transport.hashing import stable_hash
from omnidist.transport.payload import (
    Buffers,
    Payload,
    copy_payload,
    frame,
    payload_length,
    spans_of,
    spans_to_unframe,
    split_payload,
)
from omnidist.transport.spans import Spans, SpanWriter, chunk_spans, span_of

_HEADER = struct.Struct("=QQ")  # starts every piece: the rounds that its sender needs; a checksum
_SHORTEST_PIECE = 64 << 10


def alltoallv_in_rounds(
    run_round: Callable[[list[Spans]], Sequence[Any] | None],
    rank: int,
    size: int,
    sent: list[Payload],
    received: list[Payload] | None,
) -> list[Buffers] | Literal[True] | None:
    """Do the work of `Transport.alltoallv`.

    `run_round` takes a piece for each rank, or one for all. It returns the bytes from each rank, or
    None if the signatures differ.
    """
    sent, allocates = sent * (size // len(sent)), received is None
    others = sent[:rank] + sent[rank + 1 :]
    is_shared = all(each is others[0] for each in others)
    outgoing = others[:1] if is_shared else [*others[:rank], [], *others[rank:]]
    framed = [frame(each) if each and allocates else each for each in outgoing]
    longest = max(_SHORTEST_PIECE, PIECE_BYTES // size - _HEADER.size)
    pieces = [chunk_spans(spans_of(each), longest) for each in framed]
    # Each length is added by its sender and subtracted by its receiver, so equal ones cancel out.
    checksum = sum(
        stable_hash(rank, peer, payload_length(sent[peer]))
        - stable_hash(peer, rank, payload_length(expected))
        for peer, expected in enumerate(received or ())
    )
    header = _HEADER.pack(max(map(len, pieces)), checksum % (1 << 64))

    def exchange(index: int) -> Sequence[Any] | None:
        own = [each[index] if index < len(each) else [] for each in pieces]
        return run_round([[*spans_of([header]), *piece] for piece in own])

    if not (rows := exchange(0)):
        return None
    rounds, checksums = zip(*map(_HEADER.unpack_from, rows), strict=True)
    if sum(checksums) % (1 << 64):
        return None
    own = copy_payload(sent[rank], received[rank] if received else None)
    if allocates and max(rounds) == 1:
        payloads = [split_payload(memoryview(row)[_HEADER.size :]) for row in rows]
    else:
        payloads = [[] for _ in rows]
        targets = map(spans_of, received) if received else map(spans_to_unframe, payloads)
        writers = {peer: SpanWriter(each) for peer, each in enumerate(targets) if peer != rank}
        for arrived in itertools.chain([rows], map(exchange, range(1, max(rounds)))):
            assert arrived  # The signatures have matched.
            for peer, writer in writers.items():
                writer.write(span_of(np.frombuffer(arrived[peer], np.uint8)[_HEADER.size :]))
    return [*payloads[:rank], own, *payloads[rank + 1 :]] if allocates else True
