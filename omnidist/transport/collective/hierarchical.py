"""Carries collectives across hosts: shared memory within each, and gloo among their leaders."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from omnidist.transport.collective.base import (
    EVERYONE,
    PIECE_BYTES,
    Accumulator,
    ArrivalCounter,
    Op,
    Transport,
    barrier,
)
from omnidist.transport.collective.rounds import alltoallv_in_rounds
from omnidist.transport.payload import Buffers, Payload
from omnidist.transport.spans import (
    ScratchBuffer,
    Spans,
    array_at,
    chunk_spans,
    copy_from_spans,
    copy_to_spans,
    length_of,
    span_of,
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
        self._host_ranks, self._size = hosts[self._host_of(rank)], sum(map(len, hosts))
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

    def broadcast(self, signature: int, spans: Spans, source: int) -> Literal[True] | None:
        # Ranks on the source's host get the data before they know whether the other hosts agree, so
        # they too receive into a copy.
        is_local = source in self._host_ranks
        for piece in chunk_spans(spans, PIECE_BYTES):
            copy = self._scratch.borrow(length_of(piece))
            operand = piece if self._rank == source else [span_of(copy)]
            if is_local:
                agreed = self._local.broadcast(signature, operand, self._host_ranks.index(source))
            else:
                agreed = barrier(self._local, signature)
            if not agreed:
                self._report_mismatch()
                return None
            if self._leaders:
                agreed = self._leaders.broadcast(signature, operand, self._host_of(source))
            if not self._broadcast_outcome(signature, 1 if agreed else None):
                return None
            if not is_local:
                self._local.broadcast(signature, operand, 0)
            if self._rank != source:
                copy_to_spans(copy, piece)
        return True

    def alltoallv(
        self, signature: int, sent: list[Payload], received: list[Payload] | None = None
    ) -> Any:
        run_round = partial(self._run_round, signature)
        return alltoallv_in_rounds(run_round, self._rank, self._size, sent, received)

    def close(self) -> None:
        self._local.close()
        if self._leaders:
            self._leaders.close()

    def _run_round(self, signature: int, pieces: list[Spans]) -> Buffers | None:
        """Pass the pieces up to the leader, among the leaders, and down to their receivers."""
        joined = [b"".join([array_at(span).data for span in piece if span[1]]) for piece in pieces]
        nothing: list[Payload] = [[]] * len(self._host_ranks)
        if not (gathered := self._local.alltoallv(signature, [joined, *nothing[1:]])):
            self._report_mismatch()
            return None
        for_own_host = self._exchange_among_leaders(signature, gathered)
        return self._local.alltoallv(signature, for_own_host or nothing)[0] or None

    def _exchange_among_leaders(self, signature: int, own: list[Buffers]) -> list[Buffers] | None:
        """Send this host's pieces to the other leaders, and return those that are for this host.

        `own[i]` holds what this host's rank i sends. `result[i][sender]` is what it receives. The
        result is None on a rank that is no leader, and if the signatures differ.
        """
        if not self._leaders:
            return None
        sent = [[each for row in own for each in _pieces_for(host, row)] for host in self._hosts]
        if not (arrived := self._leaders.alltoallv(signature, sent)):
            return None
        width, rows = len(own), {}
        for host, pieces in zip(self._hosts, arrived, strict=True):
            for index, sender in enumerate(host):
                rows[sender] = pieces[index * width : (index + 1) * width]
        by_sender = [rows[sender] for sender in range(self._size)]
        return [[row[index] or row[0] for row in by_sender] for index in range(width)]

    def _report_mismatch(self) -> None:
        """Tell the other hosts, which are waiting, that this host's signatures differed."""
        if self._leaders:
            barrier(self._leaders, _MISMATCH_SIGNATURE)

    def _broadcast_outcome(self, signature: int, total: float | None) -> float | None:
        """Return the leader's `total` on every rank of this host. None stands for a mismatch."""
        self._outcome[0] = math.nan if total is None else total
        self._local.broadcast(signature, [span_of(self._outcome)], 0)
        outcome: float = self._outcome.item()
        return None if math.isnan(outcome) else outcome

    def _host_of(self, rank: int) -> int:
        return next(index for index, ranks in enumerate(self._hosts) if rank in ranks)


def _pieces_for(host: Sequence[int], pieces: Buffers) -> Payload:
    """Return a sender's piece for each rank of the host. A piece for all goes only to the first."""
    if len(pieces) == 1:
        return [*pieces, *[b""] * (len(host) - 1)]
    return [pieces[rank] for rank in host]
