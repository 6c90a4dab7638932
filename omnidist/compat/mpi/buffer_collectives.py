"""Runs the collectives on buffers (`Bcast`, `Allreduce`, ...) in Python, where C cannot."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from omnidist.calls.call import Call
from omnidist.calls.serialize import gather_small
from omnidist.compat.mpi.buffers import ACCUMULATORS, Buffer, is_in_place
from omnidist.compat.mpi.constants import ERR_OP, MPIError
from omnidist.compat.mpi.context import Context
from omnidist.compat.mpi.operations import Array, ArrayFunction, Op, array_function, name_of
from omnidist.compat.mpi.patterns import (
    BARRIER,
    BROADCAST,
    GATHER,
    REDUCE,
    VECTOR,
    CollectiveSpec,
    Pattern,
    move_data,
)
from omnidist.errors import MismatchError, short_path
from omnidist.transport.collective import base
from omnidist.transport.spans import Span, Spans, array_at, span_of

_EMPTY_SPAN = 0, 0


def run_on_buffers(
    context: Context,
    collective: CollectiveSpec,
    sendbuf: Any,
    recvbuf: Any,
    root: Any,
    op: Any,
    tried_fast_path: bool,
) -> None:
    pattern = Pattern(collective, context.check_rank("root", root), context.rank, context.size)
    held: list[object] = []  # keeps the memory behind the spans alive
    options = ""
    exchange: Callable[[Call], Any] = Call.all_gather
    # Check the arguments outside the `Call`: as in MPI, a rank may retry a call that was refused.
    if collective.base_kind == REDUCE:
        options, exchange = _plan_reduction(pattern, sendbuf, recvbuf, op, held)
    elif collective.base_kind != BARRIER:
        exchange = partial(_transfer, pattern, *_plan_transfer(pattern, sendbuf, recvbuf, held))
    with context.python_call(collective, pattern.root, options, tried_fast_path) as call:
        exchange(call)


def _plan_transfer(
    pattern: Pattern, sendbuf: Any, recvbuf: Any, held: list[object]
) -> tuple[Spans, Spans]:
    """Return the spans to send (one per rank, or one for all) and to receive (one per rank)."""
    collective, root, rank, size = pattern

    def whole(given: Any, writable: bool) -> Span:
        held.append(buffer := Buffer(given, writable))
        return buffer.span()

    def blocks(given: Any, writable: bool) -> Spans:
        held.append(buffer := Buffer(given, writable, bool(collective.kind & VECTOR)))
        return buffer.vector_blocks(size) if collective.kind & VECTOR else buffer.equal_blocks(size)

    received = [_EMPTY_SPAN] * size
    if collective.base_kind == BROADCAST:
        received[root] = whole(recvbuf, rank != root)
        return [received[root]] if rank == root else [], received
    if collective.base_kind == GATHER:
        if rank in pattern.receivers:
            received = blocks(recvbuf, True)
            if is_in_place(sendbuf):
                return [received[rank]], received
        sent = [whole(sendbuf, False)]
    elif collective.has_root:
        sent = blocks(sendbuf, False) if rank == root else []
        if sent and is_in_place(recvbuf):
            return sent, [sent[root] if peer == root else _EMPTY_SPAN for peer in range(size)]
        received[root] = whole(recvbuf, True)
    else:
        received = blocks(recvbuf, True)
        sent = received if is_in_place(sendbuf) else blocks(sendbuf, False)
    return _copy_if_overlapping(sent, received, held), received


def _copy_if_overlapping(sent: Spans, received: Spans, held: list[object]) -> Spans:
    """Return `sent`, or copies of it if receiving could overwrite it before it is sent."""
    low = min((start for start, length in received if length), default=0)
    high = max(start + length for start, length in received)
    if not any(low < start + length and start < high for start, length in sent):
        return sent
    held += (copies := [array_at(span).copy() for span in sent])
    return list(map(span_of, copies))


def _transfer(pattern: Pattern, sent: Spans, received: Spans, call: Call) -> None:
    """Check that every length sent equals the length expected, and then move the data."""
    own = [length for _, length in sent], [length for _, length in received]
    lengths, capacities = zip(*gather_small(call, own), strict=True)
    call.length = sum(own[0])
    for receiver in pattern.receivers:
        for sender in pattern.senders:
            length = lengths[sender][receiver if pattern.collective.is_personalized else 0]
            if length != capacities[receiver][sender]:
                raise _length_mismatch(call, sender, length, receiver, capacities[receiver][sender])
    with call.abandon_on_error():
        messages = ([[span] for span in spans] for spans in (sent, received))
        move_data(call, pattern, list(lengths), *messages)


def _length_mismatch(
    call: Call, sender: int, length: int, receiver: int, expected: int
) -> MismatchError:
    """Return the error that all ranks raise. It names the line of each side's call."""
    infos, name = call.compare_calls(), lambda rank: call.group.name_members([rank])
    return MismatchError(
        f"the buffers of {call.name} do not fit{call.group.in_group_phrase}:\n"
        f"  {name(sender)} sends {length} bytes, at {short_path(infos[sender].site)}\n"
        f"  {name(receiver)} expects {expected} from it, at {short_path(infos[receiver].site)}"
    )


def _plan_reduction(
    pattern: Pattern, sendbuf: Any, recvbuf: Any, op: Op, held: list[object]
) -> tuple[str, Callable[[Call], Any]]:
    """Return the options that the ranks must agree on, and a function that does the reduction."""
    if not isinstance(op, Op):
        raise TypeError(f"op must be one of MPI's operations, such as MPI.SUM, not {op!r}")
    target = Buffer(recvbuf, True) if pattern.rank in pattern.receivers else None
    source = target if target and is_in_place(sendbuf) else Buffer(sendbuf, False)
    held += source, target
    if source.is_opaque and not op._function:
        raise MPIError(ERR_OP, "MPI cannot reduce bfloat16 or float8. Convert it with float().")
    values, results = _as_array(source), _as_array(target or source)
    if (values.dtype, values.size) != (results.dtype, results.size):
        raise ValueError(
            f"{pattern.collective.name} was given {values.size} {values.dtype} to send, but room "
            f"for {results.size} {results.dtype}"
        )
    if target and source is not target and np.may_share_memory(values, results):
        values = values.copy()
    exchange = partial(_reduce, pattern, values, results, op, array_function(op, source.datatype))
    return f"{values.size} {values.dtype}, {name_of(op)}", exchange


def _reduce(
    pattern: Pattern, values: Array, results: Array, op: Op, combine: ArrayFunction, call: Call
) -> None:
    call.all_gather()  # Nothing is written unless the ranks agree.
    call.length, accumulator = values.nbytes, ACCUMULATORS.get(values.dtype.str[1:])
    if accumulator is not None and op._code >= 0:
        if pattern.rank in pattern.receivers:
            results[:] = values
        root = pattern.root if pattern.collective.has_root else base.EVERYONE
        arguments = [span_of(results)], accumulator, base.Op(op._code), 1.0, root
        call.require_match(call.exchange(call.group.transport.reduce, call.signature(), *arguments))
        return
    per_piece = base.PIECE_BYTES // (values.itemsize * pattern.size)
    step = max(1, values.size if op._function else per_piece)  # A user's function may need all.
    with call.abandon_on_error():
        for start in range(0, values.size, step):
            chunk = slice(start, start + step)
            _reduce_at_root(call, pattern, values[chunk], results[chunk], combine)


def _as_array(buffer: Buffer) -> Array:
    buffer.check_elements()
    return array_at(buffer.span()).view(buffer.datatype._dtype)


def _reduce_at_root(
    call: Call, pattern: Pattern, values: Array, results: Array, combine: ArrayFunction
) -> None:
    """Gather `values` and combine them in rank order on the root. `Allreduce` then broadcasts."""
    collective, root, rank, size = pattern
    rows = np.empty((size if rank == root else 0, values.size), values.dtype)
    gathering = pattern._replace(collective=_GATHER)
    targets = [[span_of(row)] for row in rows]
    move_data(call, gathering, [[values.nbytes]] * size, [[span_of(values)]], targets)
    if rank == root:
        with np.errstate(all="ignore"):
            for earlier, later in itertools.pairwise(rows):
                combine(earlier, later)
        results[:] = rows[-1]
    if not collective.has_root:
        call.exchange(call.group.transport.broadcast, call.signature(), [span_of(results)], root)


_GATHER = CollectiveSpec("Gather", GATHER, run_on_buffers)
