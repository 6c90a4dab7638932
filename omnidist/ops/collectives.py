"""The `dist_*` family, `avg_tensor`, `barrier` and the object collectives.

Every rank must make the same calls in the same order.
"""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from omnidist.exchange.call import Call, counting_errors
from omnidist.exchange.memory import locate
from omnidist.exchange.native import Collective, Kind
from omnidist.exchange.objects import open_parcel, share
from omnidist.exchange.operands import (
    OP_NAMES,
    Typing,
    Value,
    read_op,
    read_value,
    read_weight,
    settle_dtype,
)
from omnidist.exchange.plan import specs_of
from omnidist.exchange.tracing import eager
from omnidist.exchange.transfers import reduce, try_gather_rows, try_reduce
from omnidist.transport.base import Op

T = TypeVar("T")

_WIDENED = {Op.MEAN: torch.float64, Op.SUM: torch.int64, Op.PRODUCT: torch.int64}  # of integers


def dist_sum(value: Value) -> Tensor:
    """The sum over the ranks, element by element, as a new tensor. Every rank must call it.

    Integers and bools are summed in int64. On two ranks:

    >>> dist_sum([get_rank(), 10])
    tensor([ 1, 20])
    """
    return _DIST_SUM.run(value, None)


def dist_min(value: Value) -> Tensor:
    """The minimum over the ranks, element by element, as a new tensor. Every rank must call it."""
    return _DIST_MIN.run(value, None)


def dist_max(value: Value) -> Tensor:
    """The maximum over the ranks, element by element, as a new tensor. Every rank must call it."""
    return _DIST_MAX.run(value, None)


def dist_avg(value: Value, weight: float | None = None) -> Tensor:
    """The mean over the ranks, element by element, as a new tensor. Every rank must call it.

    All ranks or none give a `weight`, usually their number of samples. A rank of weight 0 adds
    nothing, not even a NaN; if all weights are 0 the mean is NaN. Integers give float64.
    On two ranks:

    >>> dist_avg([2.0, 6.0][get_rank()], weight=[3, 1][get_rank()])
    tensor(3., dtype=torch.float64)
    """
    return _DIST_AVG.run(value, weight)


def dist_op(value: Value, operation: ReduceOp | ReduceOp.RedOpType | str) -> Tensor:
    """Reduce with a `ReduceOp` or its lower-case name, as a new tensor. Every rank must call it."""
    return _DIST[counting_errors(read_op, operation)].run(value, None)


def dist_any(flag: object) -> bool:
    """Whether `flag` is true on any rank. Every rank must call it, and gets the same answer."""
    return any(_flags("dist_any", flag))


def dist_all(flag: object) -> bool:
    """Whether `flag` is true on all ranks. Every rank must call it, and gets the same answer."""
    return all(_flags("dist_all", flag))


@eager
def dist_cat(value: Value) -> Tensor:
    """Every rank's rows, in rank order, as a new tensor. Every rank must call it.

    The first dimension may differ between ranks. A scalar is one row. An input without rows takes
    the others' dtype and trailing shape. On two ranks:

    >>> dist_cat([[7], [8, 9]][get_rank()])
    tensor([7, 8, 9])
    """
    with Call("dist_cat") as call:
        tensor, weak = read_value(value)
        call.specs = specs_of([tensor])
        rows = tensor if tensor.ndim else tensor[None]
        if call.size == 1:
            return rows.clone(memory_format=torch.contiguous_format)
        if (parts := try_gather_rows(call, rows)) is None:
            infos = call.compare_calls((Typing.of(rows, weak), len(rows), tuple(rows.shape[1:])))
            offers = [info.offer for info in infos]
            dtype = settle_dtype([typing for typing, _, _ in offers])
            shapes = {shape for _, count, shape in offers if count}
            if dtype is None or len(shapes) > 1:
                raise call.mismatch(infos)
            trailing = shapes.pop() if shapes else max((offer[2] for offer in offers), key=len)
            rows = (rows.cpu() if rows.is_mps else rows).to(dtype).reshape(len(rows), *trailing)
            parts = call.agreed(try_gather_rows(call, rows))
        joined = torch.cat(parts, out=parts[0].new_empty(0))  # With `out`, autocast keeps off.
        return on_device(joined, tensor.device)


def avg_tensor(tensor: Tensor, weight: float | None = None) -> None:
    """Replace a floating-point tensor, in place, by its mean over the ranks.

    Every rank must call it. `weight` is as in `dist_avg`, but nothing changes if all are 0.
    """
    _AVG_TENSOR.run(tensor, weight)


@eager
def barrier() -> None:
    """Wait until every rank has called it."""
    with Call("barrier") as call:
        call.all_gather()


@eager
def broadcast_object(obj: T, src: int = 0) -> T:
    """Return rank `src`'s object, sent by pickle. Every rank must call it; nothing is changed."""
    with Call("broadcast_object") as call:
        src = call.check_rank("src", src)
        parcels = share(call, obj if call.rank == src else None, keeps_copy=False)
    return obj if call.rank == src else open_parcel(parcels[src])


@eager
def all_gather_object(obj: Any) -> list[Any]:
    """Return every rank's object, copied by pickle, in rank order. Every rank must call it."""
    with Call("all_gather_object") as call:
        parcels = share(call, obj, keeps_copy=True)
    return list(map(open_parcel, parcels))


def weight_of(call: Call, weight: object) -> float:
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


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "mps" and tensor.dtype is torch.float64:
        tensor = tensor.float()  # MPS has no float64.
    return tensor.to(device)


@eager
def _flags(name: str, flag: object) -> list[int]:
    with Call(name) as call:
        shape = () if type(flag) is bool else getattr(flag, "shape", None)
        if isinstance(flag, Iterable) if shape is None else math.prod(shape) != 1:
            raise ValueError(f"{name} takes one flag, not several; reduce them with any() or all()")
        return [part[0] for part in call.all_gather(b"\1" if flag else b"\0")]


def _avg_tensor(call: Call, tensor: object, op: Op, weight: object) -> None:
    reduce(call, [check_tensor("tensor", tensor)], op, weight_of(call, weight))


def _reduce_value(call: Call, value: Value, op: Op, weight: object) -> Tensor:
    weight = weight_of(call, weight)
    given, weak = read_value(value)
    tensor = given.cpu() if given.is_mps else given
    call.specs = specs_of([tensor])
    result = _accumulator(tensor, op, copy=isinstance(value, Tensor))
    total = try_reduce(call, [locate(result)], op, weight, tensor.dtype)
    if total is None:
        infos = call.compare_calls(Typing.of(tensor, weak))
        settled = settle_dtype([info.offer for info in infos])
        if settled is None or len({each.specs[0] and each.specs[0][1] for each in infos}) > 1:
            raise call.mismatch(infos)
        result = _accumulator(tensor.to(settled), op, copy=True)
        total = reduce(call, [result], op, weight)
    if not total:
        result.fill_(math.nan)
    return on_device(result, given.device) if given.is_mps else result


def _accumulator(tensor: Tensor, op: Op, copy: bool) -> Tensor:
    """The tensor in the dtype of the result, ready to be reduced in place."""
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = _WIDENED.get(op, dtype)
    if dtype is not tensor.dtype:
        return tensor.to(dtype, memory_format=torch.contiguous_format)
    return tensor.clone(memory_format=torch.contiguous_format) if copy else tensor


_DIST: dict[Op, Collective[Tensor]] = {
    op: Collective(f"dist_{name}", Kind.VALUE, op, _reduce_value) for op, name in OP_NAMES.items()
}
_DIST_SUM, _DIST_MIN, _DIST_MAX, _DIST_AVG = (_DIST[op] for op in (Op.SUM, Op.MIN, Op.MAX, Op.MEAN))
_AVG_TENSOR = Collective("avg_tensor", Kind.TENSOR, Op.MEAN, _avg_tensor)
