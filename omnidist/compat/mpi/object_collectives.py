"""Runs the collectives on objects (`bcast`, `allreduce`, ...), as all-to-all-vs of pickles."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from omnidist.compat.mpi.context import (
    ALL,
    BROADCAST,
    GATHER,
    OBJECTS,
    PATTERN,
    REDUCE,
    SCAN,
    SCATTER,
    CollectiveSpec,
    Context,
    collective,
)
from omnidist.compat.mpi.operations import PROD, SUM, name_of
from omnidist.compat.mpi.pickling import dump, is_simple_array, load
from omnidist.compat.mpi.torch_modes import disable, is_dynamo_compiling
from omnidist.errors import MismatchError
from omnidist.transport.payload import Buffers, Payload, payload_length

Operation = Callable[[Any, Any], Any]


def on_objects(name: str, kind: int, options: str = "") -> CollectiveSpec:
    return collective(name, kind | OBJECTS, _python_path, options)


def run_on_objects(context: Context, spec: CollectiveSpec, given: Any, root: Any) -> list[Any]:
    """Run a collective, and return the object from each rank that sends to this one."""
    if is_dynamo_compiling():
        return disable(run_on_objects)(context, spec, given, root)  # type: ignore[no-any-return]
    sent = _pickle_for_ranks(context, spec, given, root)
    return [load(each) for each in context.run(spec, sent, None, root, None) if each]


def scan_objects(context: Context, name: str, given: Any, op: Operation) -> Any:
    objects = run_on_objects(context, on_objects(name, SCAN | ALL, name_of(op)), given, 0)
    return functools.reduce(op, objects) if objects else None


def reduce_objects(context: Context, name: str, given: Any, op: Operation, root: Any) -> Any:
    """Run `reduce` or `allreduce`. The sum or product of simple arrays can skip pickling."""
    if is_dynamo_compiling():
        return disable(reduce_objects)(context, name, given, op, root)
    kind = REDUCE | (ALL if name == "allreduce" else 0)
    if type(given) is not np.ndarray or not (op is SUM or op is PROD) or not is_simple_array(given):
        return _reduce_pickles(context, name, given, root, op, False)
    spec, result = collective(name, kind, _reduce_arrays, str(given.shape)), np.empty_like(given)
    if (outcome := context.run(spec, given, result, root, op)) is not True:
        return outcome[0]
    return result if name == "allreduce" or context.rank == root else None


def _reduce_arrays(context: Context, spec: CollectiveSpec, given: Any, _: Any, *rest: Any) -> Any:
    """Reduce arrays as pickles, since C has declined them, or the ranks' arrays differ."""
    return [_reduce_pickles(context, spec.name, given, *rest)]


def _reduce_pickles(
    context: Context, name: str, given: Any, root: Any, op: Operation, tried: bool
) -> Any:
    """Reduce in rank order on the root. In an `allreduce` of two ranks, each rank reduces."""
    broadcasts_result = name == "allreduce" and context.size > 2
    kind = GATHER | ALL if name == "allreduce" and not broadcasts_result else GATHER
    spec = on_objects(name, kind, name_of(op))
    args = spec, _pickle_for_ranks(context, spec, given, root), None, root, None
    pickles = Context.run(context, *args, True) if tried else context.run(*args)
    if not broadcasts_result:
        return functools.reduce(op, map(load, pickles)) if pickles[0] else None
    broadcast = on_objects(name, BROADCAST)
    try:
        answer = "", functools.reduce(op, map(load, pickles)) if pickles[0] else None
    except Exception as error:  # Tell the other ranks, so that they raise too.
        run_on_objects(context, broadcast, (repr(error), None), 0)
        raise
    [(failure, result)] = run_on_objects(context, broadcast, answer, 0)
    if failure:
        raise MismatchError(f"allreduce failed on {context.group.name_members([0])}: {failure}")
    return result


def _pickle_for_ranks(
    context: Context, spec: CollectiveSpec, given: Any, root: Any
) -> list[Payload]:
    """Return what this rank sends, in the form that `Transport.alltoallv` takes."""
    pattern, has_root, size = spec.kind & PATTERN, not spec.kind & ALL, context.size
    if type(root) is not int or not 0 <= root < size:
        root = context.check_rank("root", root)
    if has_root and pattern != GATHER and context.rank != root:
        return [[]]
    if pattern == SCATTER:
        items = [None] * size if given is None else list(given)
        if len(items) != size:
            raise ValueError(f"{size} ranks need as many items, not {len(items)}")
        return list(map(dump, items))
    if pattern == SCAN:
        first = context.rank + (spec.name == "exscan")
        return [[]] * first + [dump(given)] * (size - first)
    if pattern == GATHER and has_root:
        return [[]] * root + [dump(given)] + [[]] * (size - root - 1)
    return [dump(given)]


def _python_path(
    context: Context,
    spec: CollectiveSpec,
    sent: list[Payload],
    _: None,
    root: int,
    __: None,
    tried: bool,
) -> list[Buffers]:
    with context.python_call(spec, root, tried) as call:
        call.length = sum(map(payload_length, sent))
        return call.alltoallv(sent)
