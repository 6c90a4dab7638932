"""The collectives in lower case, on anything that pickles."""

import functools
import marshal
from collections.abc import Callable
from typing import Any

import numpy as np

from omnidist.compat.mpi.buffers import kernel, span_of_bytes
from omnidist.compat.mpi.dealing import BROADCAST, REDUCE, Collective, Route, move
from omnidist.compat.mpi.operations import PROD, SUM, Op, name_of
from omnidist.compat.mpi.pickling import Parts, dump, is_usual, load
from omnidist.compat.mpi.session import Context
from omnidist.errors import MismatchError
from omnidist.exchange.tracing import eager
from omnidist.transport.letters import new_part
from omnidist.transport.spans import Spans

_INLINE_BYTES = 32 << 10  # So much may go to all ranks in the first exchange, from all together.

Arguments = tuple[Collective, int, list[Parts]]  # with the root, and what this rank sends


def on_objects(context: Context, collective: Collective, given: Any, root: Any) -> list[Any]:
    """The object from each rank that sends to this one."""
    return list(map(load, _deal(context, collective, given, root, False)))


def reduce_objects(
    context: Context, collective: Collective, given: Any, op: Callable[[Any, Any], Any], root: Any
) -> Any:
    """In rank order. Every rank that wants the result computes it, unless there are many."""
    outcome, channel = NotImplemented, context.group.transport.channel
    if type(given) is np.ndarray and (op is SUM or op is PROD) and channel and is_usual(given):
        assert isinstance(op, Op)
        result = np.empty_like(given)
        arguments = collective.kind, given, result, op._code, root
        exchange, signature = kernel.attempt_on_buffers, collective.signature + hash(given.shape)
        outcome = context.attempt(collective.name, exchange, channel, signature, arguments)
        if outcome is True:
            return None if collective.has_root and context.rank != root else result
    kind = collective.kind if context.size == 2 else REDUCE
    gathering = _reducing(collective.name, kind, name_of(op))
    parcels = _deal(context, gathering, given, root, outcome is None)
    if kind == collective.kind:
        return functools.reduce(op, map(load, parcels)) if parcels else None
    try:
        answer = "", functools.reduce(op, map(load, parcels)) if parcels else None
    except Exception as error:  # The other ranks must not go on as if this one had not failed.
        _deal(context, _HANDING_OUT, (repr(error), None), 0, False)
        raise
    [(failure, result)] = on_objects(context, _HANDING_OUT, answer, 0)
    if failure:
        raise MismatchError(f"allreduce failed on {context.group.name_members([0])}: {failure}")
    return result


_reducing = functools.cache(Collective)
_HANDING_OUT = Collective("allreduce", BROADCAST)


def _deal(
    context: Context, collective: Collective, given: Any, root: Any, has_tried: bool
) -> list[Parts]:
    if type(root) is not int or not 0 <= root < context.size:
        root = context.check_rank("root", root)
    if collective.starts_at_root and context.rank != root:
        parcels = []
    elif collective.is_personal:
        parcels = list(map(dump, _one_for_each(given, context.size)))
    else:
        parcels = [dump(given)]
    outcome, signature, arguments = None, collective.signature ^ root, (collective, root, parcels)
    if not has_tried:
        outcome = context.attempt(collective.name, _exchange, context, signature, arguments)
    if outcome is None or outcome is NotImplemented:
        return _in_a_call(context, signature, arguments, has_tried=outcome is None)
    return outcome


def _one_for_each(given: Any, size: int) -> list[Any]:
    items = [None] * size if given is None else list(given)
    if len(items) != size:
        raise ValueError(f"{size} ranks need as many items, not {len(items)}")
    return items


@eager
def _in_a_call(
    context: Context, signature: int, arguments: Arguments, has_tried: bool
) -> list[Parts]:
    collective, root, parcels = arguments
    with context.call(collective, root, collective.options, has_tried) as call:
        call.length = sum(len(part) for parts in parcels for part in parts)
        exchange = functools.partial(_exchange, context)
        return call.agreed(call.exchange(exchange, signature, arguments))


def _exchange(context: Context, signature: int, arguments: Arguments) -> list[Parts] | None:
    """All ranks first see each one's row: a short pickle for all, or none; or else a table with the
    short parts of its parcels, and the lengths of the long ones. The last byte says which."""
    collective, root, parcels = arguments
    most = _INLINE_BYTES // context.size
    if not parcels:
        row = b"\0"
    elif not collective.is_personal and len(parcels[0]) == 1 and len(parcels[0][0]) <= most:
        row = parcels[0][0] + b"\0"
    else:
        most //= len(parcels)
        table = [[len(part) if len(part) > most else part for part in each] for each in parcels]
        row = marshal.dumps(table) + (b"\1" if table == parcels else b"\2")
    rows = context.group.transport.all_gather(signature, row)
    if rows is None:
        return None
    marks = bytes(map(bytearray.pop, rows))
    receives = not collective.ends_at_root or context.rank == root
    if not any(marks):
        return [[row] for row in rows if row] if receives else []
    tables = [
        marshal.loads(row) if mark else [[row]] if row else []
        for row, mark in zip(rows, marks, strict=True)
    ]
    index = context.rank if collective.is_personal else 0
    received = [table[index] if table and receives else [] for table in tables]
    if 2 in marks:
        lengths = [[sum([n for n in each if type(n) is int]) for each in table] for table in tables]
        sent = [[span_of_bytes(part) for part in each if len(part) > most] for each in parcels]
        route = Route(collective, root, context.rank, context.size)
        move(context.group.transport, signature, route, lengths, sent, list(map(_allot, received)))
    return list(filter(None, received))


def _allot(parts: Parts) -> Spans:
    """Replace each length with room for that much."""
    spans = []
    for at, part in enumerate(parts):
        if type(part) is int:
            parts[at] = new_part(part)
            spans.append(span_of_bytes(parts[at]))
    return spans
