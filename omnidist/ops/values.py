"""Implements the `dist_*` collectives, `avg_tensor`, `barrier` and the object collectives."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from omnidist.arrays.codec import decode_value, encode_value
from omnidist.arrays.dtypes import (
    OP_NAMES,
    Proposal,
    Value,
    agree_on_reduction,
    agree_on_rows,
    convert_rows,
    is_mapping,
    on_device,
    prepare_reduction,
    read_op,
    read_value,
    read_weight,
)
from omnidist.arrays.fastpath import FastCollective, TargetKind
from omnidist.arrays.plan import specs_of
from omnidist.arrays.tensors import locate
from omnidist.arrays.transfers import reduce, try_gather_rows, try_reduce
from omnidist.calls.call import Call, read_argument
from omnidist.calls.modes import eager
from omnidist.ops.mappings import cat_mapping, reduce_mapping
from omnidist.transport.collective.base import Op
from omnidist.transport.payload import payload_length

T = TypeVar("T")
K = TypeVar("K")

_Given = Value | Mapping[Any, object]
_Result = Tensor | dict[Any, Any]
_Operation = ReduceOp | ReduceOp.RedOpType | str


@overload
def dist_sum(value: Value) -> Tensor: ...
@overload
def dist_sum(value: Mapping[K, Value]) -> dict[K, Tensor]: ...
@overload
def dist_sum(value: Mapping[K, object]) -> dict[K, Any]: ...
def dist_sum(value: _Given) -> _Result:
    """Return the element-wise sum of `value` over the ranks. Every rank must call it.

    `value` is a tensor, a NumPy array, a number or a list of numbers, and the result is a new
    tensor. Integers and bools are summed in int64. A mapping of values, which may be nested, gives
    a dict of the same structure. All ranks need the same keys, in any order. On two ranks:

    >>> dist_sum([get_rank(), 10])
    tensor([ 1, 20])
    >>> dist_sum({"steps": 128, "ends": {"won": get_rank()}})
    {'steps': tensor(256), 'ends': {'won': tensor(1)}}
    """
    return _DIST_SUM.run(value, None)


@overload
def dist_min(value: Value) -> Tensor: ...
@overload
def dist_min(value: Mapping[K, Value]) -> dict[K, Tensor]: ...
@overload
def dist_min(value: Mapping[K, object]) -> dict[K, Any]: ...
def dist_min(value: _Given) -> _Result:
    """Return the element-wise minimum of `value` over the ranks. Every rank must call it.

    As in `dist_sum`, the result is a new tensor, or a dict of them if `value` is a mapping.
    """
    return _DIST_MIN.run(value, None)


@overload
def dist_max(value: Value) -> Tensor: ...
@overload
def dist_max(value: Mapping[K, Value]) -> dict[K, Tensor]: ...
@overload
def dist_max(value: Mapping[K, object]) -> dict[K, Any]: ...
def dist_max(value: _Given) -> _Result:
    """Return the element-wise maximum of `value` over the ranks. Every rank must call it.

    As in `dist_sum`, the result is a new tensor, or a dict of them if `value` is a mapping.
    """
    return _DIST_MAX.run(value, None)


@overload
def dist_avg(value: Value, weight: float | None = None) -> Tensor: ...
@overload
def dist_avg(value: Mapping[K, Value], weight: float | None = None) -> dict[K, Tensor]: ...
@overload
def dist_avg(value: Mapping[K, object], weight: float | None = None) -> dict[K, Any]: ...
def dist_avg(value: _Given, weight: float | None = None) -> _Result:
    """Return the element-wise mean of `value` over the ranks. Every rank must call it.

    As in `dist_sum`, the result is a new tensor, or a dict of them if `value` is a mapping. The
    mean of integers is float64. For a weighted mean, every rank passes a `weight`, usually its
    number of samples; it applies to all values of a mapping. A rank whose weight is 0 is ignored,
    even if it passes NaN. If all weights are 0, the mean is NaN. On two ranks:

    >>> dist_avg([2.0, 6.0][get_rank()], weight=[3, 1][get_rank()])
    tensor(3., dtype=torch.float64)
    """
    return _DIST_AVG.run(value, weight)


@overload
def dist_op(value: Value, operation: _Operation) -> Tensor: ...
@overload
def dist_op(value: Mapping[K, Value], operation: _Operation) -> dict[K, Tensor]: ...
@overload
def dist_op(value: Mapping[K, object], operation: _Operation) -> dict[K, Any]: ...
def dist_op(value: _Given, operation: _Operation) -> _Result:
    """Combine the ranks' values element-wise with `operation`. Every rank must call it.

    `operation` is a `ReduceOp` or its name in lower case, such as `"product"`. As in `dist_sum`,
    the result is a new tensor, or a dict of them if `value` is a mapping.
    """
    return _DIST[read_argument(read_op, operation)].run(value, None)


def dist_any(flag: object) -> bool:
    """Return whether `flag` is true on any rank. Every rank must call it; all get one answer."""
    return any(_gather_flags("dist_any", flag))


def dist_all(flag: object) -> bool:
    """Return whether `flag` is true on all ranks. Every rank must call it; all get one answer."""
    return all(_gather_flags("dist_all", flag))


@overload
def dist_cat(value: Value) -> Tensor: ...
@overload
def dist_cat(value: Mapping[K, Value]) -> dict[K, Tensor]: ...
@overload
def dist_cat(value: Mapping[K, object]) -> dict[K, Any]: ...
def dist_cat(value: _Given) -> _Result:
    """Concatenate the ranks' values along the first dimension, in rank order, into a new tensor.

    Every rank must call it. The number of rows may differ between ranks, and a scalar counts as one
    row. An input with no rows takes its dtype and other dimensions from the other ranks. A mapping
    gives a dict, as in `dist_sum`, and its values may have different numbers of rows. On two ranks:

    >>> dist_cat([[7], [8, 9]][get_rank()])
    tensor([7, 8, 9])
    >>> dist_cat({"action": [[7], [8, 9]][get_rank()], "rank": get_rank()})
    {'action': tensor([7, 8, 9]), 'rank': tensor([0, 1])}
    """
    return _DIST_CAT.run(value, None)


def avg_tensor(tensor: Tensor, weight: float | None = None) -> None:
    """Average a floating-point tensor over the ranks, in place. Every rank must call it.

    For a weighted mean, every rank passes a `weight`. If all weights are 0, nothing changes.
    """
    _AVG_TENSOR.run(tensor, weight)


@eager
def barrier() -> None:
    """Wait until every rank has called `barrier()`."""
    with Call("barrier") as call:
        call.barrier()


@eager
def broadcast_object(obj: T, src: int = 0) -> T:
    """Return the `obj` of rank `src`; on the other ranks, a copy. Every rank must call it.

    `obj` is copied as by `send`, except that tensors keep their `requires_grad`.
    """
    with Call("broadcast_object") as call:
        src = call.check_rank("src", src)
        payload, _held = encode_value(obj, keeps_grad=True) if call.rank == src else ([], None)
        call.length = payload_length(payload)
        buffers = call.alltoallv([[] if rank == src else payload for rank in range(call.size)])[src]
    return obj if call.rank == src else decode_value(buffers)


@eager
def all_gather_object(obj: Any) -> list[Any]:
    """Return a copy of each rank's `obj`, in rank order. Every rank must call it.

    `obj` is copied as by `send`, except that tensors keep their `requires_grad`.
    """
    return gather_objects("all_gather_object", obj)


def gather_objects(name: str, obj: object) -> list[Any]:
    """Do the work of `all_gather_object`, as the collective `name`."""
    with Call(name) as call:
        payload, _held = encode_value(obj, keeps_grad=True)
        call.length = payload_length(payload)
        payloads = call.alltoallv([payload])
    return list(map(decode_value, payloads))  # outside the call, since unpickling may run any code


def check_weight(call: Call, weight: object) -> float:
    """Return the weight as a float, 1 for None. If one rank passes a weight, all must."""
    if weight is None:
        return 1.0
    call.options = "weighted"
    return read_weight(weight)


def check_tensor(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{name} is quantized or nested, and cannot be exchanged")
    return tensor


@eager
def _gather_flags(name: str, flag: object) -> list[int]:
    with Call(name) as call:
        shape = () if type(flag) is bool else getattr(flag, "shape", None)
        if isinstance(flag, Iterable) if shape is None else math.prod(shape) != 1:
            raise ValueError(f"{name} takes one flag, not several; reduce them with any() or all()")
        return [part[0] for part in call.all_gather(b"\1" if flag else b"\0")]


def _avg_tensor(call: Call, tensor: object, op: Op, weight: object) -> None:
    reduce(call, [check_tensor("tensor", tensor)], op, check_weight(call, weight))


def _cat_value(call: Call, value: _Given, op: None, argument: None) -> _Result:
    if is_mapping(value):
        return cat_mapping(call, value)
    tensor, weak = read_value(value)
    call.specs = specs_of([tensor])
    rows = tensor if tensor.ndim else tensor[None]
    if call.size == 1:
        return rows.clone(memory_format=torch.contiguous_format)
    if (parts := try_gather_rows(call, rows)) is None:
        infos = call.compare_calls(Proposal.of(rows, weak))
        if (layout := agree_on_rows([info.proposal for info in infos])) is None:
            raise call.mismatch_error(infos)
        parts = call.require_match(try_gather_rows(call, convert_rows(rows, *layout)))
    joined = torch.cat(parts, out=parts[0].new_empty(0))  # `out` turns autocast off.
    return on_device(joined, tensor.device)


def _reduce_value(call: Call, value: _Given, op: Op, weight: object) -> _Result:
    weight = check_weight(call, weight)
    if is_mapping(value):
        return reduce_mapping(call, value, op, weight)
    tensor, weak = read_value(value)
    call.specs = specs_of([tensor])
    result = prepare_reduction(tensor, op, copy=isinstance(value, Tensor))
    total = try_reduce(call, [locate(result)], op, weight, tensor.dtype)
    if total is None:
        infos = call.compare_calls(Proposal.of(tensor, weak))
        if (agreed_dtype := agree_on_reduction([info.proposal for info in infos])) is None:
            raise call.mismatch_error(infos)
        result = prepare_reduction(tensor, op, copy=True, agreed_dtype=agreed_dtype)
        total = reduce(call, [result], op, weight)
    if not total:
        result.fill_(math.nan)
    return on_device(result, tensor.device) if tensor.is_mps else result


_DIST: dict[Op, FastCollective[_Result]] = {
    op: FastCollective(f"dist_{name}", TargetKind.VALUE, op, _reduce_value)
    for op, name in OP_NAMES.items()
}
_DIST_SUM, _DIST_MIN, _DIST_MAX, _DIST_AVG = (_DIST[op] for op in (Op.SUM, Op.MIN, Op.MAX, Op.MEAN))
_DIST_CAT = FastCollective("dist_cat", TargetKind.ROWS, None, _cat_value)
_AVG_TENSOR = FastCollective("avg_tensor", TargetKind.TENSOR, Op.MEAN, _avg_tensor)
