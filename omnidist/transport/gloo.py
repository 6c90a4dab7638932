"""torch.distributed's gloo as a `Transport`. It only moves bytes; `fold` does the arithmetic."""

import contextlib
import ctypes
import os
import struct
import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from omnidist.transport.base import Op, Tally, Waiter, Wire
from omnidist.transport.fold import DTYPES, fold

Bytes = NDArray[np.uint8]

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
POLL = timedelta(seconds=0.1)
# The watch keeps the deadline. gloo's own must never come first, and overflows beyond 24 days.
LONGEST_WAIT = timedelta(days=24)

_MOMENT = timedelta(milliseconds=1)
_UNUSED_TAG = 0x6F6D6E00
_HEADER = struct.Struct("=QQd8x")  # signature, length, weight
_FRAMES_BYTES = 64 << 10  # all ranks' frames together
_GATHER_STEP_BYTES = 16 << 20


def leak(*objects: object) -> None:
    """Never run these objects' destructors: they would wait for threads or peers that are gone."""
    for item in objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


def connect_gloo(store: dist.Store, rank: int, size: int, interface: str | None) -> Any:
    """Blocks until all ranks have connected. The user's own choice of interface wins."""
    engine: Any = dist.ProcessGroupGloo
    if not interface or os.environ.get(INTERFACE_VARIABLE):
        return engine(store, rank, size, LONGEST_WAIT)
    options = engine._Options()
    options._devices = [engine.create_device(interface=interface)]
    options._timeout = LONGEST_WAIT
    return engine(store, rank, size, options)


def sever(group: Any) -> None:
    """Close the connections of a group of gloo's, so that all work on them fails, the peers' too.

    gloo has no call for that, but does it when a receive times out.
    """
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(_MOMENT)


def pack(addresses: list[int], lengths: tuple[int, ...], into: Bytes) -> None:
    at = into.ctypes.data
    for address, length in zip(addresses, lengths, strict=True):
        ctypes.memmove(at, address, length)
        at += length


def unpack(source: NDArray[Any], addresses: list[int], lengths: tuple[int, ...]) -> None:
    at = source.ctypes.data
    for address, length in zip(addresses, lengths, strict=True):
        ctypes.memmove(address, at, length)
        at += length


class Gloo:
    """Every exchange opens with a frame of fixed size, since gloo aborts the process when sizes
    differ. The frame holds the signature and, if it fits, the whole message.

    All-to-all does nearly all the work: it is gloo's quickest collective, a single hop.
    """

    name = "gloo"

    def __init__(self, group: Any, waiter: Waiter, tally: Tally):
        """`group` is from `connect_gloo`."""
        self.tally = tally
        self._group, self._waiter = group, waiter
        self._rank = group.rank()
        self._size = size = group.size()
        self._waited = 0.0
        self._abandoned: Any = None  # the work of a wait that failed
        frame = max(256, _FRAMES_BYTES // size // 64 * 64)
        self._room = frame - _HEADER.size
        self._sent, self._received = np.zeros((2, size, frame), np.uint8)
        self._frames = torch.from_numpy(self._received), torch.from_numpy(self._sent)
        self._outbox = self._sent[0, _HEADER.size :]
        self._inboxes = self._received[:, _HEADER.size :]
        self._scratch = np.zeros(0, np.uint8)  # for two buckets at most

    def waited(self) -> float:
        return self._waited  # It includes the frame's own way, which cannot be told apart.

    def reduce(
        self,
        signature: int,
        addresses: list[int],
        lengths: tuple[int, ...],
        wire: Wire,
        op: Op,
        weight: float,
    ) -> float | None:
        length = sum(lengths)
        if length <= self._room:
            pack(addresses, lengths, self._outbox)
        headers = self._open(signature, length, weight)
        if headers is None:
            return None
        weights = [weight for _, _, weight in headers]
        if not any(weights):
            return 0.0
        dtype = DTYPES[wire]
        if length <= self._room:
            result = self._outbox[:length]
            fold(self._inboxes[:, :length].view(dtype), op, weights, result.view(dtype))
        else:  # Each rank folds one slice, and sends that to all.
            width = -(-length // (self._size * 8)) * 8
            ours, result = self._borrow(2 * self._size * width).reshape(2, self._size, width)
            pack(addresses, lengths, ours)
            self._swap(result, ours)
            fold(result.view(dtype), op, weights, ours[0].view(dtype))
            ours[1:] = ours[0]
            self._swap(result, ours)
        unpack(result, addresses, lengths)
        return sum(weights)

    def broadcast(
        self, signature: int, addresses: list[int], lengths: tuple[int, ...], source: int
    ) -> bool:
        length = sum(lengths)
        fits = length <= self._room
        message = self._outbox if fits else np.empty(length, np.uint8)
        if self._rank == source:
            pack(addresses, lengths, message)
        if self._open(signature, length) is None:
            return False
        if not fits:
            self._spread(message, source)
        if self._rank != source:
            unpack(self._inboxes[source] if fits else message, addresses, lengths)
        return True

    def all_gather(self, signature: int, payload: bytes) -> list[bytearray] | None:
        if len(payload) <= self._room:
            self._outbox[: len(payload)] = np.frombuffer(payload, np.uint8)
        headers = self._open(signature, len(payload))
        if headers is None:
            return None
        parts = []
        for rank, (_, length, _) in enumerate(headers):
            if length <= self._room:
                parts.append(bytearray(self._inboxes[rank, :length].data))
                continue
            parts.append(bytearray(payload) if rank == self._rank else bytearray(length))
            part = np.frombuffer(parts[rank], np.uint8)
            for at in range(0, length, _GATHER_STEP_BYTES):
                self._spread(part[at : at + _GATHER_STEP_BYTES], rank)
        return parts

    def close(self) -> None:
        group, work = self._group, self._abandoned
        self._group = self._abandoned = None
        if work is None:
            return
        sever(group)  # The destructor would wait for that work.
        with contextlib.suppress(RuntimeError):
            work.wait(10 * POLL)
        if not work.is_completed():
            leak(self, group, work)

    def _borrow(self, length: int) -> Bytes:
        """Kept between calls, since fresh pages cost more than the copies into them."""
        if length > len(self._scratch):
            self._scratch = np.zeros(length, np.uint8)
        return self._scratch[:length]

    def _open(self, signature: int, length: int, weight: float = 0) -> list[Any] | None:
        """Swap frames, and return every rank's header if the signatures agree."""
        _HEADER.pack_into(self._sent.data, 0, signature, length, weight)
        used = _HEADER.size + (length if length <= self._room else 0)
        self._sent[1:, :used] = self._sent[0, :used]
        start = time.perf_counter()
        self._wait(self._group.alltoall_base(*self._frames, [], []))
        self._waited += time.perf_counter() - start
        headers = [_HEADER.unpack_from(frame.data) for frame in self._received]
        return headers if all(header[0] == signature for header in headers) else None

    def _swap(self, received: Bytes, sent: Bytes) -> None:
        tensors = torch.from_numpy(received), torch.from_numpy(sent)
        self._wait(self._group.alltoall_base(*tensors, [], []))

    def _spread(self, message: Bytes, source: int) -> None:
        self._wait(self._group.broadcast(torch.from_numpy(message), source))

    def _wait(self, work: Any) -> None:
        # In short spells, because Python handles no signal while gloo blocks.
        try:
            while True:
                completed = work.is_completed()
                try:
                    work.wait(POLL)
                    return
                except RuntimeError as error:
                    if completed:
                        self._waiter.lose_connection(str(error))
                if not work.is_completed():
                    self._waiter.poll()
        except BaseException:
            self._abandoned = work
            raise
