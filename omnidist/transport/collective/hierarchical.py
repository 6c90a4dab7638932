"""Carries collectives across hosts: shared memory within each, and gloo among their leaders."""

import math
import pickle
from collections.abc import Sequence
from itertools import chain

import numpy as np

from omnidist.transport.collective.base import (
    EVERYONE,
    PIECE_BYTES,
    Accumulator,
    ArrivalCounter,
    Op,
    Transport,
)
from omnidist.transport.spans import (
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

_MISMATCH_SIGNATURE = 0  # what a leader sends if the signatures on its own host differ
_WEIGHT_SCALE = 2.0**-10  # keeps the sum of a host's weights finite, and rounds nothing


class Hierarchical:
    """A `Transport` that moves data up to each host's leader, among the leaders, and down again.

    The leader is the host's first rank. It works on a copy of the data, a piece at a time, since
    nothing may be written until the signatures of all hosts are known to agree. Before it passes a
    result down, it tells its host's ranks whether the signatures agreed.
    """

    name = "shm+gloo"
    channel: object = None

    def __init__(
        self,
        rank: int,
        hosts: Sequence[Sequence[int]],
        local: Transport,
        leaders: Transport | None,  # None unless this rank is its host's leader
        counter: ArrivalCounter,
    ):
        self.counter = counter
        self._rank, self._hosts, self._local, self._leaders = rank, hosts, local, leaders
        self._host_ranks = hosts[self._host_of(rank)]
        self._outcome = np.zeros(1)  # the total weight, or NaN for a mismatch
        self._scratch = ScratchBuffer()

    def seconds_waited(self) -> float:
        among_leaders = self._leaders.seconds_waited() if self._leaders else 0
        return self._local.seconds_waited() + among_leaders

    def reduce(
        self,
        signature: int,
        spans: Spans,
        accumulator: Accumulator,
        op: Op,
        weight: float,
        root: int,
    ) -> float | None:
        scaled_weight, total = weight and max(weight * _WEIGHT_SCALE, math.ulp(0)), None
        root_host = root if root == EVERYONE else self._host_of(root)
        for piece in chunk_spans(spans, PIECE_BYTES):
            copy = self._scratch.borrow(length_of(piece))
            if self._leaders:
                copy_from_spans(piece, copy)
            operand = [span_of(copy)] if self._leaders else piece
            total = self._local.reduce(signature, operand, accumulator, op, scaled_weight, 0)
            if total is None:
                self._report_mismatch()
                return None
            if self._leaders:
                total = self._leaders.reduce(signature, operand, accumulator, op, total, root_host)
            if not (total := self._broadcast_outcome(signature, total)):
                return total
            wants = root in (self._rank, EVERYONE)
            if root == EVERYONE or root in self._host_ranks[1:]:
                self._local.broadcast(signature, operand if wants else [span_of(copy)], 0)
            if wants and self._leaders:
                copy_to_spans(copy, piece)
        return total and total / _WEIGHT_SCALE

    def broadcast(self, signature: int, spans: Spans, source: int) -> bool:
        # Ranks on the source's host get the data before they know whether the other hosts agree, so
        # they too receive into a copy.
        is_local = source in self._host_ranks
        for piece in chunk_spans(spans, PIECE_BYTES):
            copy = self._scratch.borrow(length_of(piece))
            operand = piece if self._rank == source else [span_of(copy)]
            if is_local:
                agreed = self._local.broadcast(signature, operand, self._host_ranks.index(source))
            else:
                agreed = self._local.all_gather(signature, b"") is not None
            if not agreed:
                self._report_mismatch()
                return False
            if self._leaders:
                agreed = self._leaders.broadcast(signature, operand, self._host_of(source))
            if not self._broadcast_outcome(signature, 1 if agreed else None):
                return False
            if not is_local:
                self._local.broadcast(signature, operand, 0)
            if self._rank != source:
                copy_to_spans(copy, piece)
        return True

    def gather_scatter(
        self, signature: int, spans: Spans, lengths: list[int], root: int, to_root: bool
    ) -> bool:
        if self.all_gather(signature, b"") is None:
            return False
        max_length = max(1 << 16, PIECE_BYTES // len(lengths))
        rounds = len(chunk_lengths(max(lengths), max_length))
        sizes = [chunk_lengths(length, max_length, rounds) for length in lengths]
        is_root = self._rank == root
        held = dict(enumerate(split_spans(spans, lengths))) if is_root else {self._rank: spans}
        pieces = {rank: split_spans(stream, sizes[rank]) for rank, stream in held.items()}
        hops = self._hops_to(root)[:: 1 if to_root else -1]
        forwarded = sorted({rank for *_, carried in hops for rank in carried} - set(held))
        for index, size in enumerate(zip(*sizes, strict=True)):
            copy = self._scratch.borrow(sum(size[rank] for rank in forwarded))
            scratch_spans = split_spans([span_of(copy)], [size[rank] for rank in forwarded])
            spans_of = dict(zip(forwarded, scratch_spans, strict=True))
            spans_of |= {rank: each[index] for rank, each in pieces.items()}
            for transport, hop_root, owners, carried in hops:
                operand = [span for rank in carried for span in spans_of[rank]]
                hop_lengths = [sum(size[rank] for rank in ranks) for ranks in owners]
                transport.gather_scatter(signature, operand, hop_lengths, hop_root, to_root)
        return True

    def all_gather(self, signature: int, payload: bytes) -> list[bytearray] | None:
        ours = self._local.all_gather(signature, payload)
        if ours is None:
            self._report_mismatch()
            return None
        bundles = self._leaders and self._leaders.all_gather(signature, pickle.dumps(ours))
        from_leader = self._local.all_gather(signature, pickle.dumps(bundles))
        if not from_leader or not (bundles := pickle.loads(from_leader[0])):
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
        """Tell the other hosts, which are waiting, that this host's signatures differed."""
        if self._leaders:
            self._leaders.all_gather(_MISMATCH_SIGNATURE, b"")

    def _broadcast_outcome(self, signature: int, total: float | None) -> float | None:
        """Return the leader's `total` on every rank of this host. None stands for a mismatch."""
        self._outcome[0] = math.nan if total is None else total
        self._local.broadcast(signature, [span_of(self._outcome)], 0)
        outcome: float = self._outcome.item()
        return None if math.isnan(outcome) else outcome

    def _host_of(self, rank: int) -> int:
        return next(index for index, ranks in enumerate(self._hosts) if rank in ranks)

    def _hops_to(self, root: int) -> list["_Hop"]:
        """Return this rank's hops in a gather: to its leader, the root's leader, and the root."""
        local_ranks, hosts = self._host_ranks, self._hosts
        index = local_ranks.index(self._rank)
        hops = [_hop(self._local, index, 0, [[], *([rank] for rank in local_ranks[1:])])]
        if self._leaders:
            owners = [[] if root in ranks else ranks for ranks in hosts]
            hops.append(_hop(self._leaders, self._host_of(self._rank), self._host_of(root), owners))
        if root in local_ranks[1:]:
            owners = [list(chain(*hosts)), *[[]] * (len(local_ranks) - 1)]
            hops.append(_hop(self._local, index, local_ranks.index(root), owners))
        return hops


# A hop is one stage of a gather or scatter. It holds its transport; its root; for each member, the
# ranks whose data moves between that member and the root; and the ranks whose data this rank moves.
_Hop = tuple[Transport, int, Sequence[Sequence[int]], Sequence[int]]


def _hop(transport: Transport, index: int, root: int, owners: Sequence[Sequence[int]]) -> _Hop:
    return transport, root, owners, list(chain(*owners)) if index == root else owners[index]
