"""Runs the collectives on objects (`bcast`, `allreduce`, ...), as all-to-all-vs of pickles."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from omnidist.compat.mpi.context import CollectiveSpec, Context, Kind, collective
from omnidist.compat.mpi.operations import PROD, SUM, name_of
from omnidist.compat.mpi.pickling import dump, is_simple_array, load
from omnidist.compat.mpi.torch_modes import disable, is_dynamo_compiling
from omnidist.errors import MismatchError
from omnidist.transport.payload import Buffers, Payload, payload_length

Operation = Callable[[Any, Any], Any]

_REDUCE_NAMES = {False: "reduce", True: "allreduce"}


def on_objects(name: str, kind: int, options: str = "", hides_root: bool = False) -> CollectiveSpec:
    return collective(name, kind | Kind.OBJECTS, _python_path, options, hides_root)


def run_on_objects(context: Context, spec: CollectiveSpec, given: Any, root: Any) -> list[Any]:
    """Run a collective, and return the object from each rank that sends to this one."""
    if is_dynamo_compiling():
        return disable(run_on_objects)(context, spec, given, root)  # type: ignore[no-any-return]
    sent = _pickle_for_ranks(context, spec, given, root)
    return [load(each) for each in context.run(spec, sent, None, root, None) if each]


def scan_objects(context: Context, name: str, pattern: int, given: Any, op: Operation) -> Any:
    objects = run_on_objects(context, on_objects(name, pattern | Kind.ALL, name_of(op)), given, 0)
    return functools.reduce(op, objects) if objects else None


def reduce_objects(context: Context, given: Any, op: Operation, root: Any, to_all: bool) -> Any:
    """Run `allreduce` or else `reduce`. The sum or product of simple arrays can skip pickling."""
    if is_dynamo_compiling():
        return disable(reduce_objects)(context, given, op, root, to_all)
    if type(given) is not np.ndarray or not (op is SUM or op is PROD) or not is_simple_array(given):
        return _reduce_pickles(context, to_all, given, root, op, False)
    kind, result = Kind.REDUCE | Kind.ALL if to_all else Kind.REDUCE, np.empty_like(given)
    spec = collective(_REDUCE_NAMES[to_all], kind, _reduce_arrays, str(given.shape))
    if (outcome := context.run(spec, given, result, root, op)) is not True:
        return outcome[0]
    return result if to_all or context.rank == root else None


def _reduce_arrays(context: Context, spec: CollectiveSpec, given: Any, _: Any, *rest: Any) -> Any:
    """Reduce arrays as pickles, since C has declined them, or the ranks' arrays differ."""
    return [_reduce_pickles(context, not spec.has_root, given, *rest)]


def _reduce_pickles(
    context: Context, to_all: bool, given: Any, root: Any, op: Operation, tried: bool
) -> Any:
    """Reduce in rank order on the root. In an `allreduce` of two ranks, each rank reduces."""
    name, broadcasts_result = _REDUCE_NAMES[to_all], to_all and context.size > 2
    kind = Kind.GATHER | Kind.ALL if to_all and not broadcasts_result else Kind.GATHER
    spec = on_objects(name, kind, name_of(op), hides_root=to_all)
    args = spec, _pickle_for_ranks(context, spec, given, root), None, root, None
    pickles = Context.run(context, *args, True) if tried else context.run(*args)
    if not broadcasts_result:
        return functools.reduce(op, map(load, pickles)) if pickles[0] else None
    broadcast = on_objects(name, Kind.BROADCAST, hides_root=True)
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
    pattern, has_root, size = spec.pattern, spec.has_root, context.size
    if type(root) is not int or not 0 <= root < size:
        root = context.check_rank("root", root)
    if has_root and pattern != Kind.GATHER and context.rank != root:
        return [[]]
    if pattern == Kind.SCATTER:
        items = [None] * size if given is None else list(given)
        if len(items) != size:
            raise ValueError(f"{size} ranks need as many items, not {len(items)}")
        return list(map(dump, items))
    if pattern in (Kind.SCAN, Kind.EXSCAN):
        first = context.rank + (pattern == Kind.EXSCAN)
        return [[]] * first + [dump(given)] * (size - first)
    if pattern == Kind.GATHER and has_root:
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
