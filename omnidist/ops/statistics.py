"""`dist_statistics_scalar`: statistics of all ranks' values pooled."""

import struct
from operator import itemgetter
from typing import Any, Literal, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnidist.exchange.call import Call
from omnidist.exchange.operands import Value, on_device, read_array, read_value
from omnidist.exchange.tracing import eager
from omnidist.ops.moments import measure, pool

# A rank's vote on the result's dtype; the highest wins. Python numbers are weakly typed.
_WEAK, _FLOAT32, _FLOAT64 = range(3)
_HAS_VALUES = 3  # is added to it, so that an empty rank counts only if all are empty
_VOTES: dict[object, int] = {np.dtype(np.float32): _FLOAT32, np.dtype(np.float64): _FLOAT64}
_MESSAGE = struct.Struct("=6dB")  # the moments, and that vote
_MOMENTS = struct.Struct("=6dx")
_vote_of = itemgetter(-1)


def as_float64(value: object) -> tuple[NDArray[np.float64], int]:
    """The value as an array that is only to be read, and its vote on the dtype of results."""
    if type(value) is np.ndarray and (vote := _VOTES.get(value.dtype)):  # nothing to check
        return value.astype(np.float64, copy=False), vote
    if isinstance(value, Tensor):
        tensor = read_value(value)[0]
        if tensor.dtype is torch.bfloat16 or (tensor.is_floating_point() and tensor.itemsize == 1):
            tensor = tensor.float()  # NumPy lacks these.
        array, weak = tensor.numpy(force=True), False
    else:
        array, weak = read_array(value)
    if array.dtype.kind == "c":
        raise TypeError("statistics need real numbers, not complex ones")
    narrow = array.dtype.kind == "f" and array.itemsize <= 4
    vote = _WEAK if weak else _FLOAT32 if narrow else _FLOAT64
    return array.astype(np.float64, copy=False), vote


@overload
def dist_statistics_scalar(
    value: Value, with_min_and_max: Literal[False] = False
) -> tuple[Any, Any]: ...
@overload
def dist_statistics_scalar(
    value: Value, with_min_and_max: Literal[True]
) -> tuple[Any, Any, Any, Any]: ...
@overload
def dist_statistics_scalar(value: Value, with_min_and_max: bool) -> tuple[Any, ...]: ...
@eager
def dist_statistics_scalar(value: Value, with_min_and_max: bool = False) -> tuple[Any, ...]:
    """`(mean, std)` or `(mean, std, min, max)` of all ranks' elements pooled.

    Every rank must call it, with any shape and any number of elements; nothing is changed. The
    std is the population's. Results are 0-d tensors for a tensor, else NumPy scalars: float32 if
    the ranks gave float32 or half, else float64. With no elements at all they are NaN.
    On two ranks:

    >>> dist_statistics_scalar(torch.tensor([[1.0], [1.0, 5.0, 5.0]][get_rank()]))
    (tensor(3.), tensor(2.))
    """
    with Call("dist_statistics_scalar") as call:
        if with_min_and_max:
            call.options = "with_min_and_max=True"
        values, vote = as_float64(value)
        vote += _HAS_VALUES if values.size else 0
        parts = call.all_gather(_MESSAGE.pack(*measure(values), vote))
    numbers = pool(map(_MOMENTS.unpack, parts))[2 : 6 if with_min_and_max else 4]
    scalar = np.float32 if max(map(_vote_of, parts)) % _HAS_VALUES == _FLOAT32 else np.float64
    if not isinstance(value, Tensor):
        return tuple(map(scalar, numbers))
    results = [torch.from_numpy(np.array(number, scalar)) for number in numbers]
    return tuple(results if value.is_cpu else [on_device(item, value.device) for item in results])
