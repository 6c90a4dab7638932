"""Several hosts: shared memory within each, and gloo among one leader per host."""

import math
import pickle
from collections.abc import Sequence
from itertools import chain

import numpy as np

from omnidist.transport.collective.base import EVERYONE, Op, Tally, Transport, Wire
from omnidist.transport.collective.gloo import PIECE_BYTES
from omnidist.transport.spans import (
    Scratch,
    Spans,
    cut,
    length_of,
    pack,
    portions,
    span_of,
    split,
    unpack,
)

_MISMATCH = 0  # the signature of a host whose own ranks differ
_SHRINK = 2.0**-10  # keeps the sum of a host's weights finite, and rounds nothing


class TwoLevel:
    """Each exchange goes up to the leader, across, and down again.

    The leader works on a copy, a piece at a time, since nothing may be written until every host's
    signature is known to agree. The way down starts with that verdict.
    """

    name = "shm+gloo"
    channel: object = None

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
        self._neighbours = hosts[self._host_of(rank)]
        self._verdict = np.zeros(1)  # the total weight, or NaN for a mismatch
        self._scratch = Scratch()

    def waited(self) -> float:
        return self._local.waited() + (self._leaders.waited() if self._leaders else 0)

    def reduce(
        self, signature: int, spans: Spans, wire: Wire, op: Op, weight: float, root: int
    ) -> float | None:
        shrunk, total = weight and max(weight * _SHRINK, math.ulp(0)), None
        root_host = root if root == EVERYONE else self._host_of(root)
        for piece in cut(spans, PIECE_BYTES):
            copy = self._scratch.borrow(length_of(piece))
            if self._leaders:
                pack(piece, copy)
            way = [span_of(copy)] if self._leaders else piece
            total = self._local.reduce(signature, way, wire, op, shrunk, 0)
            if total is None:
                self._report_mismatch()
                return None
            if self._leaders:
                total = self._leaders.reduce(signature, way, wire, op, total, root_host)
            if not (total := self._hand_down(signature, total)):
                return total
            wants = root in (self._rank, EVERYONE)
            if root == EVERYONE or root in self._neighbours[1:]:
                self._local.broadcast(signature, way if wants else [span_of(copy)], 0)
            if wants and self._leaders:
                unpack(copy, piece)
        return total and total / _SHRINK

    def broadcast(self, signature: int, spans: Spans, source: int) -> bool:
        # The source's neighbours learn of other hosts' signatures only after they have been served.
        is_near = source in self._neighbours
        for piece in cut(spans, PIECE_BYTES):
            copy = self._scratch.borrow(length_of(piece))
            way = piece if self._rank == source else [span_of(copy)]
            if is_near:
                agreed = self._local.broadcast(signature, way, self._neighbours.index(source))
            else:
                agreed = self._local.all_gather(signature, b"") is not None
            if not agreed:
                self._report_mismatch()
                return False
            if self._leaders:
                agreed = self._leaders.broadcast(signature, way, self._host_of(source))
            if not self._hand_down(signature, 1 if agreed else None):
                return False
            if not is_near:
                self._local.broadcast(signature, way, 0)
            if self._rank != source:
                unpack(copy, piece)
        return True

    def route(
        self, signature: int, spans: Spans, lengths: list[int], root: int, inward: bool
    ) -> bool:
        if self.all_gather(signature, b"") is None:
            return False
        most = max(1 << 16, PIECE_BYTES // len(lengths))
        rounds = len(portions(max(lengths), most))
        sizes = [portions(length, most, rounds) for length in lengths]
        held = dict(enumerate(split(spans, lengths))) if self._rank == root else {self._rank: spans}
        pieces = {rank: split(message, sizes[rank]) for rank, message in held.items()}
        hops = self._hops_to(root)[:: 1 if inward else -1]
        passing = sorted({rank for *_, carried in hops for rank in carried} - set(held))
        for index, size in enumerate(zip(*sizes, strict=True)):
            copy = self._scratch.borrow(sum(size[rank] for rank in passing))
            places = split([span_of(copy)], [size[rank] for rank in passing])
            place = dict(zip(passing, places, strict=True))
            place |= {rank: each[index] for rank, each in pieces.items()}
            for transport, hub, cargo, carried in hops:
                way = [span for rank in carried for span in place[rank]]
                loads = [sum(size[rank] for rank in ranks) for ranks in cargo]
                transport.route(signature, way, loads, hub, inward)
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

    def _hand_down(self, signature: int, total: float | None) -> float | None:
        self._verdict[0] = math.nan if total is None else total
        self._local.broadcast(signature, [span_of(self._verdict)], 0)
        verdict: float = self._verdict.item()
        return None if math.isnan(verdict) else verdict

    def _host_of(self, rank: int) -> int:
        return next(index for index, ranks in enumerate(self._hosts) if rank in ranks)

    def _hops_to(self, root: int) -> list["_Hop"]:
        """Of those to the leader, to the root's leader and to the root, the ones made here."""
        near, hosts = self._neighbours, self._hosts
        index = near.index(self._rank)
        hops = [_hop(self._local, index, 0, [[], *([rank] for rank in near[1:])])]
        if self._leaders:
            cargo = [[] if root in ranks else ranks for ranks in hosts]
            hops.append(_hop(self._leaders, self._host_of(self._rank), self._host_of(root), cargo))
        if root in near[1:]:
            cargo = [list(chain(*hosts)), *[[]] * (len(near) - 1)]
            hops.append(_hop(self._local, index, near.index(root), cargo))
        return hops


# A transport and its hub; whose messages go between each member and the hub; and through this rank.
_Hop = tuple[Transport, int, Sequence[Sequence[int]], Sequence[int]]


def _hop(transport: Transport, index: int, hub: int, cargo: Sequence[Sequence[int]]) -> _Hop:
    return transport, hub, cargo, list(chain(*cargo)) if index == hub else cargo[index]
