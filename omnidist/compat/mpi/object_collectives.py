"""Runs the collectives on objects (`bcast`, `allreduce`, ...), which send pickles."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from omnidist.calls.serialize import gather_small
from omnidist.compat.mpi.buffers import spans_of_parts
from omnidist.compat.mpi.context import Context
from omnidist.compat.mpi.operations import PROD, SUM, name_of
from omnidist.compat.mpi.patterns import (
    ALL,
    BROADCAST,
    GATHER,
    OBJECTS,
    REDUCE,
    CollectiveSpec,
    Pattern,
    move_data,
)
from omnidist.compat.mpi.pickling import Parts, dump, is_simple_array, load
from omnidist.compat.mpi.torch_modes import disable, is_dynamo_compiling
from omnidist.errors import MismatchError
from omnidist.transport.p2p.envelope import new_buffer
from omnidist.transport.spans import Spans

Operation = Callable[[Any, Any], Any]

_INLINE_BYTES = 32 << 10  # the most data that all ranks together put in the first exchange


def run_on_objects(
    context: Context, collective: CollectiveSpec, given: Any, root: Any
) -> list[Any]:
    """Run a collective, and return the object from each rank that sends to this one."""
    if is_dynamo_compiling():
        return disable(run_on_objects)(context, collective, given, root)  # type: ignore[no-any-return]
    if type(root) is not int or not 0 <= root < context.size:
        root = context.check_rank("root", root)
    if collective.starts_at_root and context.rank != root:
        pickles = []
    elif collective.is_personalized:
        pickles = list(map(dump, _one_per_rank(given, context.size)))
    else:
        pickles = [dump(given)]
    return list(map(load, context.run(collective, pickles, None, root, None)))


def reduce_objects(context: Context, name: str, given: Any, op: Operation, root: Any) -> Any:
    """Run `reduce` or `allreduce`. The sum or product of simple arrays can skip pickling."""
    if is_dynamo_compiling():
        return disable(reduce_objects)(context, name, given, op, root)
    if type(given) is not np.ndarray or not (op is SUM or op is PROD) or not is_simple_array(given):
        return _reduce_pickles(context, name, given, op, root, False)
    result = np.empty_like(given)
    outcome = context.run(_array_reduction_spec(name, given.shape), given, result, root, op)
    if outcome is not True:
        return outcome[0]
    return result if name == "allreduce" or context.rank == root else None


@functools.lru_cache(maxsize=256)
def _array_reduction_spec(name: str, shape: tuple[int, ...]) -> CollectiveSpec:
    """Return a reduction that runs in C if the ranks' arrays match, and otherwise on pickles."""

    def python_path(
        context: Context, _: object, given: Any, __: Any, root: Any, op: Any, tried_fast_path: bool
    ) -> Any:
        return [_reduce_pickles(context, name, given, op, root, tried_fast_path)]

    kind = REDUCE | (ALL if name == "allreduce" else 0)
    return CollectiveSpec(name, kind, python_path, str(shape))


def _reduce_pickles(
    context: Context, name: str, given: Any, op: Operation, root: Any, tried_fast_path: bool
) -> Any:
    """Reduce in rank order on the root. In an `allreduce` of two ranks, each rank reduces."""
    broadcasts_result = name == "allreduce" and context.size > 2
    kind = GATHER | ALL if name == "allreduce" and not broadcasts_result else GATHER
    collective = object_spec(name, kind, name_of(op))
    args = collective, [dump(given)], None, context.check_rank("root", root), None
    pickles = _python_path(context, *args, True) if tried_fast_path else context.run(*args)
    if not broadcasts_result:
        return functools.reduce(op, map(load, pickles)) if pickles else None
    broadcast = object_spec(name, BROADCAST)
    try:
        answer = "", functools.reduce(op, map(load, pickles)) if pickles else None
    except Exception as error:  # Tell the other ranks, so that they raise too.
        run_on_objects(context, broadcast, (repr(error), None), 0)
        raise
    [(failure, result)] = run_on_objects(context, broadcast, answer, 0)
    if failure:
        raise MismatchError(f"allreduce failed on {context.group.name_members([0])}: {failure}")
    return result


@functools.cache
def object_spec(name: str, kind: int, options: str = "") -> CollectiveSpec:
    return CollectiveSpec(name, kind | OBJECTS, _python_path, options)


def _one_per_rank(given: Any, size: int) -> list[Any]:
    items = [None] * size if given is None else list(given)
    if len(items) != size:
        raise ValueError(f"{size} ranks need as many items, not {len(items)}")
    return items


def _python_path(
    context: Context,
    collective: CollectiveSpec,
    pickles: list[Parts],
    _: None,
    root: int,
    __: None,
    tried_fast_path: bool,
) -> list[Parts]:
    """Run a collective on pickles in Python, and return the pickles that this rank receives.

    Each pickle is a list of parts (see pickling.py). The ranks first all-gather the short parts and
    the lengths of the long parts, and then move the long parts.
    """
    pattern = Pattern(collective, root, context.rank, context.size)
    limit = _INLINE_BYTES // (pattern.size * (len(pickles) or 1))
    table = [[len(part) if len(part) > limit else part for part in each] for each in pickles]
    index = pattern.rank if collective.is_personalized else 0
    with context.python_call(collective, root, collective.options, tried_fast_path) as call:
        tables = gather_small(call, table)
        call.length = sum(len(part) for each in pickles for part in each)
        received: list[Parts] = [
            each[index] if each and pattern.rank in pattern.receivers else [] for each in tables
        ]
        lengths = [[sum([n for n in parts if type(n) is int]) for parts in each] for each in tables]
        if any(map(any, lengths)):
            sent = [
                spans_of_parts([part for part in each if len(part) > limit]) for each in pickles
            ]
            with call.abandon_on_error():
                move_data(call, pattern, lengths, sent, list(map(_allocate_parts, received)))
    return list(filter(None, received))


def _allocate_parts(parts: Parts) -> Spans:
    """Replace each length in `parts` with a buffer of that size. Return the buffers' spans."""
    indices = [at for at, part in enumerate(parts) if type(part) is int]
    for at in indices:
        parts[at] = new_buffer(parts[at])
    return spans_of_parts([parts[at] for at in indices])
