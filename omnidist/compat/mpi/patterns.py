"""Describes who sends to whom in each collective, and moves the data on any transport."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from omnidist.calls.call import Call
from omnidist.calls.signature import signature_of
from omnidist.transport.spans import Spans

# Numbered as in native/bind/mpi.c. With ALL, every rank is a root.
BARRIER, BROADCAST, GATHER, SCATTER, REDUCE = range(5)
_BASE_KIND_MASK, ALL, VECTOR, OBJECTS = 7, 8, 16, 32


class CollectiveSpec:
    """Describes one of MPI's collectives. `kind` is a base kind, such as GATHER, plus flags."""

    def __init__(self, name: str, kind: int, python_path: Callable[..., Any], options: str = ""):
        """`python_path` runs the calls that C cannot handle. All ranks need the same `options`."""
        self.name, self.python_path, self.options = name, python_path, options
        self.kind, self.base_kind = kind, kind & _BASE_KIND_MASK
        self.signature = signature_of("MPI", name, kind, options)
        self.has_root = not kind & ALL
        self.is_personalized = self.base_kind == SCATTER  # Each receiver gets different data.
        self.starts_at_root = self.has_root and self.base_kind in (BROADCAST, SCATTER)
        self.ends_at_root = self.has_root and self.base_kind in (GATHER, REDUCE)


class Pattern(NamedTuple):
    """The senders and receivers of one call of a collective, and this rank's part in it."""

    collective: CollectiveSpec
    root: int
    rank: int
    size: int

    @property
    def senders(self) -> Sequence[int]:
        return [self.root] if self.collective.starts_at_root else range(self.size)

    @property
    def receivers(self) -> Sequence[int]:
        return [self.root] if self.collective.ends_at_root else range(self.size)


def move_data(
    call: Call,
    pattern: Pattern,
    lengths: list[list[int]],
    sent: list[Spans],
    received: list[Spans],
) -> None:
    """Move the data, once the ranks have agreed on the call and on the `lengths` that each sends.

    `sent` has a message for each rank, or else one for all; `received` has one from each rank.
    """
    collective, root, rank, _ = pattern
    transport, signature = call.group.transport, call.signature()
    if collective.is_personalized:
        for sender in pattern.senders:
            own = _spans_of_others(sent, rank) if rank == sender else received[sender]
            peer_lengths = _zero_at(lengths[sender], sender)
            transport.gather_scatter(signature, own, peer_lengths, sender, False)
    elif collective.base_kind == BROADCAST:
        transport.broadcast(signature, sent[0] if rank == root else received[root], root)
    else:
        own = _spans_of_others(received, rank) if rank == root else sent[0]
        peer_lengths = _zero_at([each[0] for each in lengths], root)
        transport.gather_scatter(signature, own, peer_lengths, root, True)
    if rank in pattern.senders and rank in pattern.receivers:
        own = sent[rank if collective.is_personalized else 0]
        for (source, length), (target, _) in zip(own, received[rank], strict=True):
            if source != target:
                ctypes.memmove(target, source, length)
    if not (collective.has_root or collective.is_personalized):
        transport.broadcast(signature, list(chain(*received)), root)
    call.group.exchanges += 1


def _spans_of_others(messages: list[Spans], rank: int) -> Spans:
    return list(chain(*messages[:rank], *messages[rank + 1 :]))


def _zero_at(lengths: list[int], rank: int) -> list[int]:
    return [*lengths[:rank], 0, *lengths[rank + 1 :]]
