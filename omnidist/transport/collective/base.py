"""Defines the interface of the transports for collectives, and the transport of a lone process."""

from datetime import timedelta
from enum import IntEnum
from typing import Any, Literal, NoReturn, Protocol

from omnidist.transport.payload import Payload, copy_payload, payload_length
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
    INT32 = 3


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
    """Moves a group's data, in three kinds of exchange that every rank must enter.

    Each rank passes a 64-bit signature of what it is doing. If the signatures differ, every rank
    gets None, nothing has been written, and the transport is still usable.
    """

    name: str
    counter: ArrivalCounter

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

    def broadcast(self, signature: int, spans: Spans, source: int, /) -> Literal[True] | None:
        """Overwrite every rank's spans with the source's data."""

    def alltoallv(
        self, signature: int, sent: list[Payload], received: list[Payload] | None = None, /
    ) -> Any:
        """Send `sent[rank]` to each rank, or `sent[0]` to all if it is the only payload.

        If the payloads that are not empty are all one object, a transport may move it only once.
        Without `received`, return a list of new buffers from each rank: one for each that it sent.
        Otherwise fill `received[rank]` with each rank's bytes, and return True. It then counts as
        a mismatch if a sender and its receiver disagree on a length. All ranks must choose alike.
        """

    def close(self) -> None:
        """Free memory, sockets and threads without waiting for peers, even after a failed wait."""


def barrier(transport: Transport, signature: int) -> Literal[True] | None:
    """Wait for every rank, and return None if the signatures differ."""
    return transport.broadcast(signature, [], 0)


class LoneTransport:
    """The transport of a group of one rank, whose data is already the result."""

    name = "lone"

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

    def broadcast(self, signature: int, spans: Spans, source: int) -> Literal[True]:
        return True

    def alltoallv(
        self, signature: int, sent: list[Payload], received: list[Payload] | None = None
    ) -> Any:
        if received is None:
            return [copy_payload(sent[0], None)]
        if payload_length(sent[0]) != payload_length(received[0]):
            return None
        copy_payload(sent[0], received[0])
        return True

    def close(self) -> None:
        pass
