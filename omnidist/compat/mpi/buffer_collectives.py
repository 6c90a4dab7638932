"""The plain path of the capitalised collectives: any buffer, on any transport."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from omnidist.arrays.plan import BUCKET_BYTES
from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.calls.serialize import gather_small
from omnidist.compat.mpi.buffers import WIRES, Buffer, is_in_place
from omnidist.compat.mpi.constants import ERR_OP, MPIError
from omnidist.compat.mpi.context import Context
from omnidist.compat.mpi.operations import Array, OnArrays, Op, name_of, on_arrays
from omnidist.compat.mpi.patterns import (
    BARRIER,
    BROADCAST,
    GATHER,
    REDUCE,
    VECTOR,
    Collective,
    Route,
    move,
)
from omnidist.errors import MismatchError, short_path
from omnidist.transport.collective import base
from omnidist.transport.spans import Span, Spans, array_at, span_of

_NOTHING = 0, 0


@eager
def on_buffers(
    context: Context,
    collective: Collective,
    sendbuf: Any,
    recvbuf: Any,
    root: Any,
    op: Any,
    has_tried: bool,
) -> None:
    route = Route(collective, context.check_rank("root", root), context.rank, context.size)
    held: list[object] = []
    options = ""
    exchange: Callable[[Call], Any] = Call.all_gather
    # Before the call begins: as in MPI, one that is refused does not count.
    if collective.pattern == REDUCE:
        options, exchange = _plan_reduction(route, sendbuf, recvbuf, op, held)
    elif collective.pattern != BARRIER:
        exchange = partial(_deal, route, *_plan_deal(route, sendbuf, recvbuf, held))
    with context.call(collective, route.root, options, has_tried) as call:
        exchange(call)


def _plan_deal(route: Route, sendbuf: Any, recvbuf: Any, held: list[object]) -> tuple[Spans, Spans]:
    """What this rank sends, to each or to all, and its room for what each rank sends."""
    collective, root, rank, size = route

    def one(given: Any, writable: bool) -> Span:
        held.append(buffer := Buffer(given, writable))
        return buffer.one()

    def each(given: Any, writable: bool) -> Spans:
        held.append(buffer := Buffer(given, writable, bool(collective.kind & VECTOR)))
        return buffer.vector(size) if collective.kind & VECTOR else buffer.blocks(size)

    received = [_NOTHING] * size
    if collective.pattern == BROADCAST:
        received[root] = one(recvbuf, rank != root)
        return [received[root]] if rank == root else [], received
    if collective.pattern == GATHER:
        if rank in route.receivers:
            received = each(recvbuf, True)
            if is_in_place(sendbuf):
                return [received[rank]], received
        sent = [one(sendbuf, False)]
    elif collective.has_root:
        sent = each(sendbuf, False) if rank == root else []
        if sent and is_in_place(recvbuf):
            return sent, [sent[root] if peer == root else _NOTHING for peer in range(size)]
        received[root] = one(recvbuf, True)
    else:
        received = each(recvbuf, True)
        sent = received if is_in_place(sendbuf) else each(sendbuf, False)
    return _set_apart(sent, received, held), received


def _set_apart(sent: Spans, received: Spans, held: list[object]) -> Spans:
    """Those that may be overwritten before they have left are replaced by copies."""
    low = min((start for start, length in received if length), default=0)
    high = max(start + length for start, length in received)
    if not any(low < start + length and start < high for start, length in sent):
        return sent
    held += (copies := [array_at(span).copy() for span in sent])
    return list(map(span_of, copies))


def _deal(route: Route, sent: Spans, received: Spans, call: Call) -> None:
    own = [length for _, length in sent], [length for _, length in received]
    lengths, rooms = zip(*gather_small(call, own), strict=True)
    call.length = sum(own[0])
    for receiver in route.receivers:
        for sender in route.senders:
            length = lengths[sender][receiver if route.collective.is_personal else 0]
            if length != rooms[receiver][sender]:
                raise _misfit(call, sender, length, receiver, rooms[receiver][sender])
    with call.guarded():
        messages = ([[span] for span in spans] for spans in (sent, received))
        move(call, route, list(lengths), *messages)


def _misfit(call: Call, sender: int, length: int, receiver: int, room: int) -> MismatchError:
    """All ranks raise it, with each one's line."""
    infos, name = call.compare_calls(), lambda rank: call.group.name_members([rank])
    return MismatchError(
        f"the buffers of {call.name} do not fit{call.group.in_group}:\n"
        f"  {name(sender)} sends {length} bytes, at {short_path(infos[sender].site)}\n"
        f"  {name(receiver)} expects {room} from it, at {short_path(infos[receiver].site)}"
    )


def _plan_reduction(
    route: Route, sendbuf: Any, recvbuf: Any, op: Op, held: list[object]
) -> tuple[str, Callable[[Call], Any]]:
    """What the ranks must agree on, and the exchanges."""
    if not isinstance(op, Op):
        raise TypeError(f"op must be one of MPI's operations, such as MPI.SUM, not {op!r}")
    target = Buffer(recvbuf, True) if route.rank in route.receivers else None
    source = target if target and is_in_place(sendbuf) else Buffer(sendbuf, False)
    held += source, target
    if source.is_opaque and not op._function:
        raise MPIError(ERR_OP, "MPI cannot reduce bfloat16 or float8. Convert it with float().")
    values, results = _elements(source), _elements(target or source)
    if (values.dtype, values.size) != (results.dtype, results.size):
        raise ValueError(
            f"{route.collective.name} was given {values.size} {values.dtype} to send, but room for "
            f"{results.size} {results.dtype}"
        )
    if target and source is not target and np.may_share_memory(values, results):
        values = values.copy()
    exchange = partial(_reduce, route, values, results, op, on_arrays(op, source.datatype))
    return f"{values.size} {values.dtype}, {name_of(op)}", exchange


def _reduce(
    route: Route, values: Array, results: Array, op: Op, combine: OnArrays, call: Call
) -> None:
    call.all_gather()  # Nothing is written unless the ranks agree.
    call.length, wire = values.nbytes, WIRES.get(values.dtype.str[1:])
    if wire is not None and op._code >= 0:
        if route.rank in route.receivers:
            results[:] = values
        root = route.root if route.collective.has_root else base.EVERYONE
        arguments = [span_of(results)], wire, base.Op(op._code), 1.0, root
        call.agreed(call.exchange(call.group.transport.reduce, call.signature(), *arguments))
        return
    # A user's function may count on seeing all elements at once.
    step = max(1, values.size if op._function else BUCKET_BYTES // (values.itemsize * route.size))
    with call.guarded():
        for start in range(0, values.size, step):
            _fold(call, route, values[start : start + step], results[start : start + step], combine)


def _elements(buffer: Buffer) -> Array:
    buffer.check_elements()
    return array_at(buffer.one()).view(buffer.datatype._dtype)


def _fold(call: Call, route: Route, values: Array, results: Array, combine: OnArrays) -> None:
    """On the root, in rank order."""
    collective, root, rank, size = route
    rows = np.empty((size if rank == root else 0, values.size), values.dtype)
    gathering = route._replace(collective=_GATHER)
    places = [[span_of(row)] for row in rows]
    move(call, gathering, [[values.nbytes]] * size, [[span_of(values)]], places)
    if rank == root:
        with np.errstate(all="ignore"):
            for earlier, later in itertools.pairwise(rows):
                combine(earlier, later)
        results[:] = rows[-1]
    if not collective.has_root:
        call.exchange(call.group.transport.broadcast, call.signature(), [span_of(results)], root)


_GATHER = Collective("Gather", GATHER, on_buffers)
