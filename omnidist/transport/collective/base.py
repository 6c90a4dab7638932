"""Defines the interface of the transports for collectives, and the transport of a lone process."""

from datetime import timedelta
from enum import IntEnum
from typing import NoReturn, Protocol

from omnidist.transport.spans import Spans

EVERYONE = -1  # as a root: every rank gets the result. The same as in native/core/collective.h
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
POLL_SECONDS = 0.1  # between a waiting transport's calls of `WaitHandler.poll`
# gloo's time-out must never fire, since omnidist enforces its own. A longer one would overflow.
LONGEST_WAIT = timedelta(days=24)
PIECE_BYTES = 4 << 20  # Longer data travels in pieces, which bounds the memory that is allocated.


class Accumulator(IntEnum):
    """The dtypes in which reductions are computed, numbered as in native/core/reduce.h."""

    FLOAT32 = 0
    FLOAT64 = 1
    INT64 = 2


class Op(IntEnum):
    """The reduction operations, numbered as in native/core/reduce.h."""

    SUM = 0
    MEAN = 1
    IDEMPOTENT_MEAN = 2  # a mean that keeps the exact bits of a value that is equal on all ranks
    MIN = 3
    MAX = 4
    PRODUCT = 5
    BAND = 6
    BOR = 7
    BXOR = 8


class ArrivalCounter(Protocol):
    """Counts the ranks that have reached a point, without any waiting. Rounds count from 1."""

    def mark_arrival(self, round: int, /) -> None:
        """Count this rank as arrived in this round. Call it once for each round."""

    def count_arrivals(self, round: int, /) -> int:
        """Return how many ranks have marked this round and no later one. It may lag a little."""


class WaitHandler(Protocol):
    """Decides when a transport must stop waiting for other ranks."""

    def poll(self) -> None:
        """Raise if the wait must end. A waiting transport calls this about ten times a second."""

    def raise_connection_lost(self, detail: str, /) -> NoReturn:
        """Raise the error for a lost peer, when the transport does not know which peer it is."""


class Transport(Protocol):
    """Moves a group's data, in four kinds of exchange that every rank must enter.

    Each rank passes a 64-bit signature of what it is doing. If the signatures differ, every rank
    gets None (or False), nothing has been written, and the transport is still usable.
    """

    name: str
    counter: ArrivalCounter
    channel: object  # the C extension's channel, if it carries whole exchanges; else None

    def seconds_waited(self) -> float:
        """Return the time spent so far in waiting for other ranks, as opposed to moving data."""

    def reduce(
        self,
        signature: int,
        spans: Spans,
        accumulator: Accumulator,
        op: Op,
        weight: float,
        root: int,
        /,
    ) -> float | None:
        """Reduce into the root's spans, leaving out ranks of weight 0. Return the weights' sum."""

    def broadcast(self, signature: int, spans: Spans, source: int, /) -> bool:
        """Overwrite every rank's spans with the source's data."""

    def gather_scatter(
        self, signature: int, spans: Spans, lengths: list[int], root: int, to_root: bool, /
    ) -> bool:
        """Move each rank's data to the root if `to_root` (gatherv), or else from it (scatterv).

        The root's spans hold all the other ranks' data in rank order, and `lengths[root]` is 0.
        """

    def all_gather(self, signature: int, payload: bytes, /) -> list[bytearray] | None:
        """Return every rank's payload. Their lengths may differ."""

    def close(self) -> None:
        """Free memory, sockets and threads without waiting for peers, even after a failed wait."""


class LoneTransport:
    """The transport of a group of one rank, whose data is already the result."""

    name = "lone"
    channel: object = None

    def __init__(self) -> None:
        self.counter: ArrivalCounter = self
        self._round = 0

    def mark_arrival(self, round: int) -> None:
        self._round = round

    def count_arrivals(self, round: int) -> int:
        return int(self._round == round)

    def seconds_waited(self) -> float:
        return 0.0

    def reduce(
        self,
        signature: int,
        spans: Spans,
        accumulator: Accumulator,
        op: Op,
        weight: float,
        root: int,
    ) -> float:
        return weight

    def broadcast(self, signature: int, spans: Spans, source: int) -> bool:
        return True

    def gather_scatter(
        self, signature: int, spans: Spans, lengths: list[int], root: int, to_root: bool
    ) -> bool:
        return True

    def all_gather(self, signature: int, payload: bytes) -> list[bytearray]:
        return [bytearray(payload)]

    def close(self) -> None:
        pass
