"""The interface of every transport, and the transport of a lone process."""

from enum import IntEnum
from typing import NoReturn, Protocol

from omnidist.transport.spans import Spans

EVERYONE = -1  # in place of a root; as in native/core/collective.h


class Accumulator(IntEnum):
    """The types in which reductions are computed. Numbered as in native/core/reduce.h."""

    FLOAT32 = 0
    FLOAT64 = 1
    INT64 = 2


class Op(IntEnum):
    """Numbered as in native/core/reduce.h."""

    SUM = 0
    MEAN = 1
    IDEMPOTENT_MEAN = 2  # leaves alone a value that is already equal on all ranks
    MIN = 3
    MAX = 4
    PRODUCT = 5
    BAND = 6
    BOR = 7
    BXOR = 8


class ArrivalCounter(Protocol):
    """A shared counter outside the exchanges, which waits for nobody. Rounds count from 1."""

    def mark_arrival(self, round: int, /) -> None:
        """Count this rank, once, in this round."""

    def count_arrivals(self, round: int, /) -> int:
        """How many ranks have marked this round and no later one. It may lag a little."""


class WaitHandler(Protocol):
    """Whoever decides when a transport must stop waiting."""

    def poll(self) -> None:
        """Called about ten times a second during a wait. Raises to end it."""

    def raise_connection_lost(self, detail: str, /) -> NoReturn:
        """The transport has lost a peer, and does not know which."""


class Transport(Protocol):
    """Four exchanges. Every rank enters each, with a 64-bit signature of what it is doing.

    If the signatures differ, every rank gets None (or False), nothing has been written, and the
    transport is still usable.
    """

    name: str
    counter: ArrivalCounter
    channel: object  # the kernel's, if that is all there is to this transport; or else None

    def seconds_waited(self) -> float:
        """The seconds spent so far in waiting for other ranks, as opposed to moving data."""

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
        """Combine in place on the root, leaving out ranks of weight 0. Return the weights' sum."""

    def broadcast(self, signature: int, spans: Spans, source: int, /) -> bool:
        """Overwrite the message with the source's."""

    def gather_scatter(
        self, signature: int, spans: Spans, lengths: list[int], root: int, to_root: bool, /
    ) -> bool:
        """Move each rank's message to the root, or else from it.

        The root's message is all the others' in rank order, and its own entry in `lengths` is 0.
        """

    def all_gather(self, signature: int, payload: bytes, /) -> list[bytearray] | None:
        """Return every rank's payload. Their lengths may differ."""

    def close(self) -> None:
        """Free memory, sockets and threads, also after a wait that failed. Waits for no peer."""


class LoneTransport:
    """A group of one: every message is its own result."""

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
