"""Runs the collectives on buffers (`Bcast`, `Allreduce`, ...) in Python, where C cannot."""

import itertools
import operator
from typing import Any

import numpy as np

from omnidist.calls.call import Call
from omnidist.compat.mpi.buffers import ACCUMULATORS, Buffer, is_in_place
from omnidist.compat.mpi.constants import ERR_OP
from omnidist.compat.mpi.context import CollectiveSpec, Context, Kind, collective
from omnidist.compat.mpi.handles import MPIError
from omnidist.compat.mpi.operations import Array, ArrayFunction, Op, array_function, name_of
from omnidist.errors import MismatchError, short_path
from omnidist.transport.collective import base
from omnidist.transport.payload import Payload, payload_length
from omnidist.transport.spans import array_at, span_of


def on_buffers(name: str, kind: int) -> CollectiveSpec:
    return collective(name, kind, _reduce if kind & Kind.PATTERN >= Kind.REDUCE else _transfer)


# Both paths check the arguments outside the `Call`: as in MPI, a rank may retry a refused call.


def _transfer(
    context: Context,
    spec: CollectiveSpec,
    sendbuf: Any,
    recvbuf: Any,
    root: int,
    _: None,
    tried: bool,
) -> None:
    """Run any collective that only moves bytes, as one all-to-all-v."""
    rank, size, pattern = context.rank, context.size, spec.pattern
    roots = [root] if spec.has_root else range(size)
    held: list[Buffer] = []  # keeps the memory behind the spans alive

    def for_roots(payload: Payload) -> list[Payload]:
        return [payload if peer in roots else [] for peer in range(size)]

    def whole(given: Any, writable: bool) -> Payload:
        held.append(buffer := Buffer(given, writable))
        return [buffer.span()]

    def blocks(given: Any, writable: bool) -> list[Payload]:
        held.append(buffer := Buffer(given, writable, bool(spec.kind & Kind.VECTOR)))
        split = buffer.vector_blocks if spec.kind & Kind.VECTOR else buffer.equal_blocks
        return [[span] for span in split(size)]

    sent = received = for_roots([])
    if pattern == Kind.BROADCAST:
        received = for_roots(whole(recvbuf, rank != root))
        sent = [received[root]] * size if rank == root else sent
    elif pattern == Kind.GATHER:
        received = blocks(recvbuf, True) if rank in roots else received
        in_place = rank in roots and is_in_place(sendbuf)
        sent = for_roots(received[rank] if in_place else whole(sendbuf, False))
    elif pattern == Kind.SCATTER and spec.has_root:
        sent = blocks(sendbuf, False) if rank == root else sent
        in_place = rank == root and is_in_place(recvbuf)
        received = for_roots(sent[root] if in_place else whole(recvbuf, True))
    elif pattern == Kind.SCATTER:
        received = blocks(recvbuf, True)
        sent = received if is_in_place(sendbuf) else blocks(sendbuf, False)
    sent = _copy_if_overwritten(sent, received, rank)
    with context.python_call(spec, root, tried) as call:
        call.length = sum(map(payload_length, {id(each): each for each in sent}.values()))
        if not call.try_alltoallv(sent, received):
            raise _length_mismatch(call, sent, received)


def _copy_if_overwritten(sent: list[Payload], received: list[Payload], rank: int) -> list[Payload]:
    """Return `sent`, with a copy of each payload that receiving could overwrite too early."""
    own = received[rank]
    written = [span for each in received for span in each if span[1] and each is not sent[rank]]
    low = min((start for start, _ in written), default=0)
    high = max((start + length for start, length in written), default=0)
    copies = {
        id(each): [array_at(span).copy()]
        for each in {id(each): each for each in sent if each is not own}.values()
        for span in each
        if low < span[0] + span[1] and span[0] < high
    }
    return [copies.get(id(each), each) for each in sent]


def _length_mismatch(call: Call, sent: list[Payload], received: list[Payload]) -> MismatchError:
    """Return the error that all ranks raise. It names the line of each side's call."""
    infos = call.compare_calls([list(map(payload_length, side)) for side in (sent, received)])
    for receiver, sender in itertools.product(range(call.size), repeat=2):
        length, expected = infos[sender].proposal[0][receiver], infos[receiver].proposal[1][sender]
        if length != expected:
            first, second = (call.group.name_members([rank]) for rank in (sender, receiver))
            return MismatchError(
                f"the buffers of {call.name} do not fit{call.group.in_group_phrase}:\n"
                f"  {first} sends {length} bytes, at {short_path(infos[sender].site)}\n"
                f"  {second} expects {expected} from it, at {short_path(infos[receiver].site)}"
            )
    return call.mismatch_error(infos)


def _reduce(
    context: Context,
    spec: CollectiveSpec,
    sendbuf: Any,
    recvbuf: Any,
    root: int,
    op: Op,
    tried: bool,
) -> None:
    """Run a reduction, a scan or a reduce-scatter. For the last, `recvbuf` comes with counts."""
    if not isinstance(op, Op):
        raise TypeError(f"op must be one of MPI's operations, such as MPI.SUM, not {op!r}")
    rank, size, pattern = context.rank, context.size, spec.pattern
    recvbuf, counts = recvbuf if pattern == Kind.REDUCE_SCATTER else (recvbuf, None)
    target = Buffer(recvbuf, True) if not spec.has_root or rank == root else None
    source = target if target and is_in_place(sendbuf) else Buffer(sendbuf, False)
    if source.is_opaque and not op._function:
        raise MPIError(ERR_OP, "MPI cannot reduce bfloat16 or float8. Convert it with float().")
    combine, values = array_function(op, source.datatype), source.as_array()
    results = (target or source).as_array()
    options = f"{values.size} {values.dtype}, {name_of(op)}"

    # Rank r's result combines `parts[r]` of the first `contributors[r]` ranks.
    parts, contributors = [values] * size, [size * (peer == root) for peer in range(size)]
    if pattern in (Kind.SCAN, Kind.EXSCAN):
        contributors = [peer + (pattern == Kind.SCAN) for peer in range(size)]
    elif pattern == Kind.REDUCE_SCATTER:
        counts = _scatter_counts(context, spec, counts, values.size, results.size, source is target)
        parts, contributors = np.split(values, np.cumsum(counts[:-1], dtype=int)), [size] * size
        results = results[: counts[rank]] if source is target else results
        options += f", recvcounts={counts}"
    if (parts[rank].dtype, parts[rank].size) != (results.dtype, results.size):
        raise ValueError(
            f"{spec.name} was given {parts[rank].size} {values.dtype} to reduce, but room for "
            f"{results.size} {results.dtype}"
        )
    if target and source is not target and np.may_share_memory(values, results):
        parts = [each.copy() for each in parts] if counts else [values.copy()] * size

    with context.python_call(spec, root, tried, options) as call:
        call.barrier()  # Nothing is written unless the ranks agree.
        call.length, transport = values.nbytes, call.group.transport
        accumulator, spans = ACCUMULATORS.get(values.dtype.str[1:]), [span_of(results)]
        if pattern == Kind.REDUCE and accumulator is not None and op._code >= 0:
            if target:
                results[:] = parts[rank]
            code, receiver = base.Op(op._code), root if spec.has_root else base.EVERYONE
            signature = call.signature()
            call.exchange(transport.reduce, signature, spans, accumulator, code, 1.0, receiver)
            return
        with call.abandon_on_error():
            _combine_parts(call, parts, contributors, results, combine, in_pieces=not op._function)
        if spec.kind == Kind.REDUCE | Kind.ALL:
            call.exchange(transport.broadcast, call.signature(), spans, root)


def _scatter_counts(
    context: Context, spec: CollectiveSpec, given: Any, total: int, own: int, in_place: bool
) -> list[int]:
    """Return how many elements each rank gets from a reduce-scatter of `total` elements."""
    if not spec.kind & Kind.VECTOR:
        given = [total // context.size] * context.size
    elif given is None and in_place:
        raise ValueError("with IN_PLACE, Reduce_scatter needs recvcounts")
    elif given is None:
        with Call(spec.name, group=context.group) as call:
            given = list(map(int, call.all_gather(b"%d" % own)))
    counts = list(map(operator.index, given))
    if len(counts) != context.size or min(counts) < 0 or sum(counts) != total:
        raise ValueError(f"{total} elements cannot go to {context.size} ranks as {counts}")
    return counts


def _combine_parts(
    call: Call,
    parts: list[Array],
    contributors: list[int],
    results: Array,
    combine: ArrayFunction,
    in_pieces: bool,
) -> None:
    """Send `parts[r]` to each rank r, which combines those of its contributors in rank order."""
    longest = max(1, *map(len, parts))
    step = base.PIECE_BYTES // (results.itemsize * call.size) if in_pieces else longest
    for start in range(0, longest, step):
        pieces = {id(part): [span_of(part[start : start + step])] for part in parts}
        sent = [
            pieces[id(part)] if call.rank < n else []
            for part, n in zip(parts, contributors, strict=True)
        ]
        rows = [np.frombuffer(each[0], results.dtype) for each in call.alltoallv(sent) if each]
        if rows and rows[0].size:
            with np.errstate(all="ignore"):
                for earlier, later in itertools.pairwise(rows):
                    combine(earlier, later)
            results[start : start + step] = rows[-1]
