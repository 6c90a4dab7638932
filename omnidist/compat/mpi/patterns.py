"""Who sends to whom in a collective, and moving that on any transport."""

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
    def __init__(self, name: str, kind: int, python_path: Callable[..., Any], options: str = ""):
        """`plain` is the path for what the kernel does not take. Ranks must agree on `options`."""
        self.python_path = python_path
        self.name, self.kind, self.base_kind, self.options = (
            name,
            kind,
            kind & _BASE_KIND_MASK,
            options,
        )
        self.signature = signature_of("MPI", name, kind, options)
        self.has_root = not kind & ALL
        self.is_personalized = self.base_kind == SCATTER  # or else a rank sends the same to all
        self.starts_at_root = self.has_root and self.base_kind in (BROADCAST, SCATTER)
        self.ends_at_root = self.has_root and self.base_kind in (GATHER, REDUCE)


class Pattern(NamedTuple):
    """A collective as one rank sees it."""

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
    """After the ranks have agreed on the call, and on the `lengths` of what each sends.

    `sent` has a message for each rank, or else one for all; `received` has one from each rank.
    """
    (collective, root, rank, _), transport, signature = (
        pattern,
        call.group.transport,
        call.signature(),
    )
    if collective.is_personalized:
        for sender in pattern.senders:
            own = _spans_of_others(sent, rank) if rank == sender else received[sender]
            transport.gather_scatter(
                signature, own, _zero_at(lengths[sender], sender), sender, False
            )
    elif collective.base_kind == BROADCAST:
        transport.broadcast(signature, sent[0] if rank == root else received[root], root)
    else:
        own = _spans_of_others(received, rank) if rank == root else sent[0]
        transport.gather_scatter(
            signature, own, _zero_at([each[0] for each in lengths], root), root, True
        )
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
