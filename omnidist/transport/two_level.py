"""Several hosts: shared memory within each, and gloo among one leader per host."""

import math
import pickle
from collections.abc import Sequence

import numpy as np

from omnidist.transport.base import Op, Tally, Transport, Wire
from omnidist.transport.gloo import Bytes, pack, unpack

_MISMATCH = 0  # the signature of a host whose own ranks differ
_SHRINK = 2.0**-10  # keeps the sum of a host's weights finite, and rounds nothing


class TwoLevel:
    """Each exchange goes up to the leader, across, and down again.

    The way up and across works on a copy, since nothing may be written until every host's
    signature is known to agree. The way down carries that verdict along with the result.
    """

    name = "shm+gloo"

    def __init__(
        self,
        rank: int,
        hosts: Sequence[Sequence[int]],
        local: Transport,
        leaders: Transport | None,  # None but on a host's first rank
        tally: Tally,
    ):
        self.tally = tally
        self._rank, self._hosts, self._local, self._leaders = rank, hosts, local, leaders
        self._neighbours = next(ranks for ranks in hosts if rank in ranks)
        self._verdict = np.zeros(1)  # the total weight, or NaN for a mismatch
        self._verdict_address = self._verdict.ctypes.data
        self._grow(0)

    def waited(self) -> float:
        return self._local.waited() + (self._leaders.waited() if self._leaders else 0)

    def reduce(
        self,
        signature: int,
        addresses: list[int],
        lengths: tuple[int, ...],
        wire: Wire,
        op: Op,
        weight: float,
    ) -> float | None:
        copy = self._copy(sum(lengths))
        pack(addresses, lengths, self._buffer)
        shrunk = weight and max(weight * _SHRINK, math.ulp(0))
        total = self._local.reduce(signature, *copy, wire, op, shrunk)
        if total is None:
            self._report_mismatch()
            return None
        if self._leaders:
            total = self._leaders.reduce(signature, *copy, wire, op, total)
        total = self._hand_down(signature, total, copy)
        if total:
            unpack(self._buffer, addresses, lengths)
        return total and total / _SHRINK

    def broadcast(
        self, signature: int, addresses: list[int], lengths: tuple[int, ...], source: int
    ) -> bool:
        copy = self._copy(sum(lengths))
        if self._rank == source:
            pack(addresses, lengths, self._buffer)
        if source in self._neighbours:
            agreed = self._local.broadcast(signature, *copy, self._neighbours.index(source))
        else:
            agreed = self._local.all_gather(signature, b"") is not None
        if not agreed:
            self._report_mismatch()
            return False
        if self._leaders:
            host = next(index for index, ranks in enumerate(self._hosts) if source in ranks)
            agreed = self._leaders.broadcast(signature, *copy, host)
        if not self._hand_down(signature, 1 if agreed else None, copy):
            return False
        if self._rank != source:
            unpack(self._buffer, addresses, lengths)
        return True

    def all_gather(self, signature: int, payload: bytes) -> list[bytearray] | None:
        ours = self._local.all_gather(signature, payload)
        if ours is None:
            self._report_mismatch()
            return None
        bundles = self._leaders and self._leaders.all_gather(signature, pickle.dumps(ours))
        handed = self._local.all_gather(signature, pickle.dumps(bundles))
        if not handed or not (bundles := pickle.loads(handed[0])):
            return None
        parts = {
            rank: part
            for ranks, bundle in zip(self._hosts, bundles, strict=True)
            for rank, part in zip(ranks, pickle.loads(bundle), strict=True)
        }
        return [parts[rank] for rank in range(len(parts))]

    def close(self) -> None:
        self._local.close()
        if self._leaders:
            self._leaders.close()

    def _report_mismatch(self) -> None:
        """This host's ranks know of the mismatch already; the other hosts wait to hear of it."""
        if self._leaders:
            self._leaders.all_gather(_MISMATCH, b"")

    def _hand_down(
        self, signature: int, total: float | None, copy: tuple[list[int], tuple[int]]
    ) -> float | None:
        self._verdict[0] = math.nan if total is None else total
        self._local.broadcast(signature, [self._verdict_address, *copy[0]], (8, *copy[1]), 0)
        verdict: float = self._verdict.item()
        return None if math.isnan(verdict) else verdict

    def _copy(self, length: int) -> tuple[list[int], tuple[int]]:
        """The working copy as a message. It is never longer than a bucket."""
        if length > len(self._buffer):
            self._grow(length)
        return [self._buffer_address], (length,)

    def _grow(self, length: int) -> None:
        self._buffer: Bytes = np.zeros(length, np.uint8)
        self._buffer_address = self._buffer.ctypes.data
