"""The `dist_*` family, `avg_tensor`, `barrier` and the object collectives.

Every rank must make the same calls in the same order.
"""

import math
import pickle
import struct
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from omnidist.exchange.call import Call
from omnidist.exchange.objects import dump
from omnidist.exchange.operands import (
    Typing,
    Value,
    read_op,
    read_value,
    read_weight,
    settle_dtype,
)
from omnidist.exchange.plan import Spec
from omnidist.exchange.staging import from_bytes, to_bytes
from omnidist.transport.base import Op

T = TypeVar("T")

_ROWS = struct.Struct("=Q")
_FLOAT: Spec = (torch.float64, ())
_WIDENED = {Op.MEAN: torch.float64, Op.SUM: torch.int64, Op.PRODUCT: torch.int64}  # of integers


def dist_sum(value: Value) -> Tensor:
    """The sum over the ranks, element by element, as a new tensor. Every rank must call it.

    Integers and bools are summed in int64. On two ranks:

    >>> dist_sum([get_rank(), 10])
    tensor([ 1, 20])
    """
    with Call("dist_sum") as call:
        return _reduce_value(call, value, Op.SUM, 1.0)


def dist_min(value: Value) -> Tensor:
    """The minimum over the ranks, element by element, as a new tensor. Every rank must call it."""
    with Call("dist_min") as call:
        return _reduce_value(call, value, Op.MIN, 1.0)


def dist_max(value: Value) -> Tensor:
    """The maximum over the ranks, element by element, as a new tensor. Every rank must call it."""
    with Call("dist_max") as call:
        return _reduce_value(call, value, Op.MAX, 1.0)


def dist_avg(value: Value, weight: float | None = None) -> Tensor:
    """The mean over the ranks, element by element, as a new tensor. Every rank must call it.

    All ranks or none give a `weight`, usually their number of samples. A rank of weight 0 adds
    nothing, not even a NaN; if all weights are 0 the mean is NaN. Integers give float64.
    On two ranks:

    >>> dist_avg([2.0, 6.0][get_rank()], weight=[3, 1][get_rank()])
    tensor(3., dtype=torch.float64)
    """
    with Call("dist_avg") as call:
        return _reduce_value(call, value, Op.MEAN, weight_of(call, weight))


def dist_op(value: Value, operation: ReduceOp | ReduceOp.RedOpType | str) -> Tensor:
    """Reduce with a `ReduceOp` or its lower-case name, as a new tensor. Every rank must call it."""
    with Call("dist_op") as call:
        name, op = read_op(operation)
        call.name = f"dist_{name}"
        return _reduce_value(call, value, op, 1.0)


def dist_any(flag: object) -> bool:
    """Whether `flag` is true on any rank. Every rank must call it, and gets the same answer."""
    return any(_flags("dist_any", flag))


def dist_all(flag: object) -> bool:
    """Whether `flag` is true on all ranks. Every rank must call it, and gets the same answer."""
    return all(_flags("dist_all", flag))


def dist_cat(value: Value) -> Tensor:
    """Every rank's rows, in rank order, as a new tensor. Every rank must call it.

    The first dimension may differ between ranks. A scalar is one row. An input without rows takes
    the others' dtype and trailing shape. On two ranks:

    >>> dist_cat([[7], [8, 9]][get_rank()])
    tensor([7, 8, 9])
    """
    with Call("dist_cat") as call:
        tensor, weak = read_value(value)
        call.specs = ((tensor.dtype, tensor.shape),)
        rows = tensor if tensor.ndim else tensor[None]
        if call.size == 1:
            return rows.clone(memory_format=torch.contiguous_format)
        dtype, trailing = rows.dtype, tuple(rows.shape[1:])
        parts = call.try_all_gather(to_bytes(rows) + _ROWS.pack(len(rows)), (dtype, trailing))
        if parts is None:
            infos = call.compare_calls((Typing.of(rows, weak), len(rows), trailing))
            offers = [info.offer for info in infos]
            settled = settle_dtype([typing for typing, _, _ in offers])
            shapes = {shape for _, count, shape in offers if count}
            if settled is None or len(shapes) > 1:
                raise call.mismatch(infos)
            dtype = settled
            trailing = shapes.pop() if shapes else max((offer[2] for offer in offers), key=len)
            call.specs = ((dtype, trailing),)
            parts = call.all_gather(to_bytes(rows.cpu().to(dtype)) + _ROWS.pack(len(rows)))
        count = sum(_ROWS.unpack(part[-_ROWS.size :])[0] for part in parts)
        data = bytearray().join(memoryview(part)[: -_ROWS.size] for part in parts)
        return on_device(from_bytes(data, dtype, (count, *trailing)), tensor.device)


def avg_tensor(tensor: Tensor, weight: float | None = None) -> None:
    """Replace a floating-point tensor, in place, by its mean over the ranks.

    Every rank must call it. `weight` is as in `dist_avg`, but nothing changes if all are 0.
    """
    with Call("avg_tensor") as call:
        call.reduce([check_tensor("tensor", tensor)], Op.MEAN, weight_of(call, weight))


def barrier() -> None:
    """Wait until every rank has called it."""
    with Call("barrier") as call:
        call.all_gather()


def broadcast_object(obj: T, src: int = 0) -> T:
    """Return rank `src`'s object, sent by pickle. Every rank must call it; nothing is changed."""
    with Call("broadcast_object") as call:
        src = call.check_rank("src", src)
        parts = call.all_gather(dump(obj) if call.rank == src else b"")
    return obj if call.rank == src else pickle.loads(parts[src])


def all_gather_object(obj: Any) -> list[Any]:
    """Return every rank's object, copied by pickle, in rank order. Every rank must call it."""
    with Call("all_gather_object") as call:
        parts = call.all_gather(dump(obj))
    return [pickle.loads(part) for part in parts]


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


def _flags(name: str, flag: object) -> list[int]:
    with Call(name) as call:
        shape = () if type(flag) is bool else getattr(flag, "shape", None)
        if isinstance(flag, Iterable) if shape is None else math.prod(shape) != 1:
            raise ValueError(f"{name} takes one flag, not several; reduce them with any() or all()")
        return [part[0] for part in call.all_gather(b"\1" if flag else b"\0")]


def _reduce_value(call: Call, value: Value, op: Op, weight: float) -> Tensor:
    device = None  # of the result, if that is not the CPU
    if type(value) is float:  # the commonest value, and ready as it is
        result = tensor = torch.from_numpy(np.array(value))
        weak, dtype, spec = True, torch.float64, _FLOAT
    else:
        tensor, weak = read_value(value)
        if not tensor.is_cpu:
            device, tensor = tensor.device, tensor.cpu() if tensor.is_mps else tensor
        dtype = tensor.dtype
        call.specs = ((dtype, tensor.shape),)
        result = _accumulator(tensor, op, copy=isinstance(value, Tensor))
        spec = result.dtype, result.shape
    total = call.try_reduce_copy(result, spec, op, weight, dtype)
    if total is None:
        infos = call.compare_calls(Typing.of(tensor, weak))
        settled = settle_dtype([info.offer for info in infos])
        if settled is None or len({each.specs[0] and each.specs[0][1] for each in infos}) > 1:
            raise call.mismatch(infos)
        result = _accumulator(tensor.to(settled), op, copy=True)
        total = call.reduce([result], op, weight)
    if not total:
        result.fill_(math.nan)
    return on_device(result, device) if device else result


def _accumulator(tensor: Tensor, op: Op, copy: bool) -> Tensor:
    """The tensor in the dtype of the result, ready to be reduced in place."""
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = _WIDENED.get(op, dtype)
    if dtype is not tensor.dtype:
        return tensor.to(dtype, memory_format=torch.contiguous_format)
    return tensor.clone(memory_format=torch.contiguous_format) if copy else tensor
