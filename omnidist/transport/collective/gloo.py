"""Carries collectives over torch.distributed's gloo, for ranks that share no memory."""

import contextlib
import os
import struct
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import accumulate, chain, pairwise, starmap
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from omnidist.system import processes
from omnidist.system.threads import leak
from omnidist.transport.collective.base import (
    EVERYONE,
    INTERFACE_VARIABLE,
    LONGEST_WAIT,
    PIECE_BYTES,
    POLL_SECONDS,
    Accumulator,
    ArrivalCounter,
    Op,
    WaitHandler,
)
from omnidist.transport.collective.reduce import DTYPES, reduce_rows
from omnidist.transport.collective.rounds import alltoallv_in_rounds
from omnidist.transport.payload import Payload
from omnidist.transport.spans import (
    Bytes,
    ScratchBuffer,
    Spans,
    chunk_lengths,
    chunk_spans,
    copy_from_spans,
    copy_to_spans,
    length_of,
    span_of,
    split_spans,
)

_POLL_INTERVAL = timedelta(seconds=POLL_SECONDS)
_ABORT_TIMEOUT = timedelta(milliseconds=1)
_UNUSED_TAG = 0x6F6D6E00
_HEADER = struct.Struct("=QQQd")  # signature, length, longest length to any rank, weight
_HOP_BYTES = 128 << 10  # Sending about this many bytes takes as long as one more gloo call.
_MAX_UNSLICED_BYTES = 1 << 20  # Above this, reducing only a slice is worth one more gloo call.


class FunctionStore(dist.Store):
    """Lets gloo exchange its addresses through two functions. It must outlive `connect_gloo`."""

    def __init__(self, set: Callable[[str, bytes], None], get: Callable[[str], bytes]):
        super().__init__()
        self._set, self._get = set, get

    def set(self, key: str, value: Any) -> None:
        self._set(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._get(key)

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self._get(key)


def connect_gloo(store: dist.Store, rank: int, size: int, interface: str | None) -> Any:
    """Return a gloo group once all ranks have connected. GLOO_SOCKET_IFNAME beats `interface`."""
    engine: Any = dist.ProcessGroupGloo
    if not interface or os.environ.get(INTERFACE_VARIABLE):
        return engine(store, rank, size, LONGEST_WAIT)
    options = engine._Options()
    options._devices = [engine.create_device(interface=interface)]
    options._timeout = LONGEST_WAIT
    return engine(store, rank, size, options)


def abort_gloo(group: Any) -> None:
    """Close a gloo group's connections, so that all work on them fails, on the peers too.

    gloo has no call for that, but it closes the connections when a receive times out.
    """
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(_ABORT_TIMEOUT)


class _Frames(NamedTuple):
    """The contents of the frames that opened an exchange, by sender."""

    weights: Sequence[float]
    lengths: Sequence[int]
    rows: list[Bytes] | None  # the data sent to this rank; None if any data did not fit a frame


class GlooTransport:
    """A `Transport` that opens each exchange with a frame: the signature, and the data if it fits.

    gloo aborts the process if more bytes arrive than were expected, so all ranks expect a frame of
    full size. On Linux gloo accepts a shorter frame, so that size can be large. Elsewhere it is
    small, and frames are padded to it. Nearly all data moves by all-to-all, which takes a single
    hop and is gloo's quickest collective.
    """

    name = "gloo"

    def __init__(self, group: Any, wait_handler: WaitHandler, counter: ArrivalCounter):
        """Wrap a `group` that `connect_gloo` has returned."""
        self.counter = counter
        self._group, self._wait_handler = group, wait_handler
        self._rank, self._size = group.rank(), group.size()
        self._seconds_waited = 0.0
        self._pending: list[Any] = []  # gloo's `Work` object, from its start until it has succeeded
        all_frames = PIECE_BYTES if processes.LINUX else _HOP_BYTES // 2
        self._frame_capacity = max(256, -(-all_frames // (64 * self._size)) * 64)
        self._padding = np.zeros(0 if processes.LINUX else self._frame_capacity, np.uint8)
        self._headers = np.zeros((self._size, _HEADER.size), np.uint8)
        self._header_spans = [span_of(header) for header in self._headers]
        self._sent, self._received = ScratchBuffer(), ScratchBuffer()

    def seconds_waited(self) -> float:
        return self._seconds_waited  # includes the frames' transit time, which cannot be separated

    def reduce(
        self,
        signature: int,
        spans: Spans,
        accumulator: Accumulator,
        op: Op,
        weight: float,
        root: int,
    ) -> float | None:
        total = None
        for piece in chunk_spans(spans, PIECE_BYTES):
            if not (total := self._reduce_piece(signature, piece, accumulator, op, weight, root)):
                break
        return total

    def broadcast(self, signature: int, spans: Spans, source: int) -> Literal[True] | None:
        length, receives = length_of(spans), self._rank != source
        fits = length <= self._frame_capacity and length * (self._size - 2) <= _HOP_BYTES
        sent = spans if fits and not receives else []
        if not (frames := self._exchange_frames(signature, [sent] * self._size)):
            return None
        if not fits:
            self._broadcast_pieces(spans, source)
        elif receives and frames.rows:
            copy_to_spans(frames.rows[source], spans)
        return True

    def alltoallv(
        self, signature: int, sent: list[Payload], received: list[Payload] | None = None
    ) -> Any:
        run_round = partial(self._run_round, signature)
        return alltoallv_in_rounds(run_round, self._rank, self._size, sent, received)

    def close(self) -> None:
        for work in self._pending:
            abort_gloo(self._group)  # Otherwise the group's destructor would wait for that work.
            with contextlib.suppress(RuntimeError):
                work.wait(10 * _POLL_INTERVAL)
            if not work.is_completed():
                leak(self, self._group, work)
        self._pending.clear()
        self._group = None

    __del__ = close  # in case Ctrl-C has interrupted `close`

    def _run_round(self, signature: int, pieces: list[Spans]) -> list[Bytes] | None:
        streams = pieces * (self._size // len(pieces))
        streams[self._rank] = streams[self._rank][:1]  # This rank needs only its own header.
        frames = self._exchange_frames(signature, streams)
        return frames and (frames.rows or self._all_to_all(streams, frames.lengths))

    def _reduce_piece(
        self,
        signature: int,
        spans: Spans,
        accumulator: Accumulator,
        op: Op,
        weight: float,
        root: int,
    ) -> float | None:
        """Reduce one piece of the data, and return as `reduce` does.

        A short piece is reduced whole by each rank that wants the result. A long piece is sliced:
        every rank reduces one slice, and sends it to the ranks that want the result.
        """
        size, length = self._size, length_of(spans)
        wants = [root in (rank, EVERYONE) for rank in range(size)]
        is_whole = length * (size - 2) <= _HOP_BYTES and length <= _MAX_UNSLICED_BYTES
        if is_whole:
            streams = [spans if wanted else [] for wanted in wants]
        else:
            widths = chunk_lengths(length, -(-length // (8 * size)) * 8, size)
            streams = split_spans(spans, widths)
        if not (frames := self._exchange_frames(signature, streams, weight)):
            return None
        if not any(frames.weights):
            return 0.0
        rows = frames.rows or self._all_to_all(streams, frames.lengths)
        # This saves a copy: the next `_all_to_all` begins by copying the result onto itself.
        result, dtype = self._sent.borrow(len(rows[0])), DTYPES[accumulator]
        reduce_rows([row.view(dtype) for row in rows], op, frames.weights, result.view(dtype))
        if is_whole:
            copy_to_spans(result, streams[self._rank])
        else:
            sent = [[span_of(result)] if wanted else [] for wanted in wants]
            sent[self._rank] = []
            rows = self._all_to_all(sent, widths if wants[self._rank] else [0] * size)
            rows[self._rank] = result
            for row, stream in zip(rows, streams if wants[self._rank] else (), strict=False):
                copy_to_spans(row, stream)
        return sum(frames.weights)

    def _exchange_frames(
        self, signature: int, streams: Sequence[Spans], weight: float = 0
    ) -> _Frames | None:
        """Send every rank a frame. Return what arrived, or None if the signatures differ."""
        lengths = [length_of(stream) for stream in streams]
        longest, outgoing = max(lengths), []
        for rank, length in enumerate(lengths):
            _HEADER.pack_into(self._headers[rank].data, 0, signature, length, longest, weight)
            content = streams[rank] if longest <= self._frame_capacity else []
            padding = span_of(self._padding[length_of(content) :])
            outgoing.append([self._header_spans[rank], *content, padding])
        start = time.perf_counter()
        received = self._all_to_all(outgoing, [_HEADER.size + self._frame_capacity] * self._size)
        self._seconds_waited += time.perf_counter() - start
        headers = [_HEADER.unpack_from(frame.data) for frame in received]
        signatures, arrived, longests, weights = zip(*headers, strict=True)
        if set(signatures) != {signature}:
            return None
        rows = [frame[_HEADER.size :][:n] for frame, n in zip(received, arrived, strict=True)]
        return _Frames(weights, arrived, rows if max(longests) <= self._frame_capacity else None)

    def _all_to_all(self, streams: Sequence[Spans], expected: Sequence[int]) -> list[Bytes]:
        """Send streams[r] to rank r, and return what each rank sent. This rank's own is copied."""
        rank, own = self._rank, streams[self._rank]
        outgoing, incoming = [length_of(stream) for stream in streams], list(expected)
        outgoing[rank] = incoming[rank] = 0
        starts = [0, *accumulate(incoming)]
        sent = self._sent.borrow(sum(outgoing))
        received = self._received.borrow(starts[-1] + length_of(own))
        copy_from_spans(chain(*streams[:rank], *streams[rank + 1 :]), sent)
        tensors = map(torch.from_numpy, (received[: starts[-1]], sent))
        self._start(self._group.alltoall_base, *tensors, incoming, outgoing)
        rows = [received[start:end] for start, end in pairwise(starts)]
        rows[rank] = received[starts[-1] :]
        copy_from_spans(own, rows[rank])
        self._wait()
        return rows

    def _broadcast_pieces(self, spans: Spans, source: int) -> None:
        for piece in chunk_spans(spans, PIECE_BYTES):
            stream = self._sent.borrow(length_of(piece))
            if self._rank == source:
                copy_from_spans(piece, stream)
            self._start(self._group.broadcast, torch.from_numpy(stream), source)
            self._wait()
            if self._rank != source:
                copy_to_spans(stream, piece)

    def _start(self, operation: Callable[..., Any], *arguments: object) -> None:
        # This line runs wholly in C, so no Ctrl-C can come between starting and recording the work.
        self._pending.extend(starmap(operation, [arguments]))

    def _wait(self) -> None:
        # Wait in short intervals, because Python handles no signal while gloo blocks.
        # Keep the work and its tensors out of locals, which a traceback would keep after `close`.
        while pending := self._pending:
            completed = pending[0].is_completed()
            try:
                pending[0].wait(_POLL_INTERVAL)
                pending.clear()
            except RuntimeError as error:
                if completed:
                    self._wait_handler.raise_connection_lost(str(error))
            if pending and not pending[0].is_completed():
                self._wait_handler.poll()
