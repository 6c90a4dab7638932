"""Computes the moments of each rank's values, and merges them into statistics over all ranks."""

import math
import struct
from collections.abc import Iterable
from operator import itemgetter
from typing import Any, Literal, cast, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnidist.arrays.dtypes import Value, on_device, read_array, read_value
from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.native import extension
from omnidist.ops.mean_var import merge_mean_var

# Each rank proposes a dtype for the result, and the highest wins. Python numbers propose `_WEAK`.
_WEAK, _FLOAT32, _FLOAT64 = range(3)
_HAS_VALUES = 3  # added to the proposal of a rank that has values, so that it beats an empty rank's
_PROPOSALS: dict[object, int] = {np.dtype(np.float32): _FLOAT32, np.dtype(np.float64): _FLOAT64}
_PAYLOAD = struct.Struct("=6dB")  # the moments and the proposal
_MOMENTS = struct.Struct("=6dx")
_proposal_of = itemgetter(-1)

# The values' count, sum, mean, std, min and max.
Moments = tuple[float, float, float, float, float, float]
_NO_VALUES = (0, 0.0, math.nan, math.nan, math.nan, math.nan)
_SMALL, _LARGE = 1e-120, 1e120  # Between these, squares neither underflow nor overflow.


def as_float64(value: object) -> tuple[NDArray[np.float64], int]:
    """Return `value` as a float64 array that must not be written to, and its dtype proposal."""
    if type(value) is np.ndarray and (proposal := _PROPOSALS.get(value.dtype)):  # nothing to check
        return value.astype(np.float64, copy=False), proposal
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
    proposal = _WEAK if weak else _FLOAT32 if narrow else _FLOAT64
    return array.astype(np.float64, copy=False), proposal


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
    """Return `(mean, std)` over all elements of `value` on all ranks. Every rank must call it.

    With `with_min_and_max`, it returns `(mean, std, min, max)`. The ranks may pass different shapes
    and numbers of elements, and `value` is not changed. `std` is the population standard deviation.
    If no rank has any elements, the results are NaN.

    The results are 0-d tensors if `value` is a tensor, and NumPy scalars otherwise. They are
    float32 if the ranks passed float32 or half precision, and float64 otherwise. On two ranks:

    >>> dist_statistics_scalar(torch.tensor([[1.0], [1.0, 5.0, 5.0]][get_rank()]))
    (tensor(3.), tensor(2.))
    """
    with Call("dist_statistics_scalar") as call:
        if with_min_and_max:
            call.options = "with_min_and_max=True"
        values, proposal = as_float64(value)
        proposal += _HAS_VALUES if values.size else 0
        parts = call.all_gather(_PAYLOAD.pack(*compute_moments(values), proposal))
    numbers = pool_moments(map(_MOMENTS.unpack, parts))[2 : 6 if with_min_and_max else 4]
    scalar = np.float32 if max(map(_proposal_of, parts)) % _HAS_VALUES == _FLOAT32 else np.float64
    if not isinstance(value, Tensor):
        return tuple(np.array(numbers, scalar).flat)
    results = [torch.from_numpy(np.array(number, scalar)) for number in numbers]
    return tuple(results if value.is_cpu else [on_device(item, value.device) for item in results])


def compute_moments(values: NDArray[np.float64]) -> Moments:
    if not (count := values.size):
        return _NO_VALUES
    total, squares, low, high = _raw_moments(values.tobytes())
    if low == high and math.isfinite(low):
        return count, total, low, 0.0, low, high
    if (unit := _unit(low, high)) != 1:
        with np.errstate(under="ignore"):
            return _from_units(compute_moments(values / unit), unit, low, high)
    return count, total, total / count, math.sqrt(squares / count), low, high


def pool_moments(moments: Iterable[Moments]) -> Moments:
    """Merge the moments of several sets of values. The same list always gives the same bits."""
    parts = [part for part in moments if part[0]]
    if not parts:
        return _NO_VALUES
    samples, total, mean, std, low, high = parts[0]
    var = std * std
    for count, own_total, own_mean, std, least, most in parts[1:]:
        samples, mean, var = merge_mean_var(samples, mean, var, count, own_mean, std * std)
        total += own_total
        # Python's min and max would keep or lose a NaN by its position.
        low = low if low <= least or low != low else least
        high = high if high >= most or high != high else most
    if (unit := _unit(low, high)) != 1:
        return _from_units(pool_moments(_in_units(part, unit) for part in parts), unit, low, high)
    # Unlike the running mean, `total / samples` is exact for whole numbers, and keeps an infinity.
    pooled = samples, total, low if low == high else total / samples, math.sqrt(var), low, high
    if var != var:  # Use one standard NaN: which of two NaNs survives depends on the instructions.
        return cast(Moments, tuple([each if each == each else math.nan for each in pooled]))
    return pooled


def _unit(low: float, high: float) -> float:
    """Return a power of two, usually 1, to divide values in this range by before squaring them."""
    peak = high if high > -low else -low
    if _SMALL < peak < _LARGE or not 0 < peak < math.inf:
        return 1.0
    return math.ldexp(0.5, math.frexp(peak)[1])


def _in_units(moments: Moments, unit: float) -> Moments:
    count, total, mean, std, low, high = moments
    total = total / unit if math.isfinite(total) else mean / unit * count
    return count, total, mean / unit, std / unit, low / unit, high / unit


def _from_units(moments: Moments, unit: float, low: float, high: float) -> Moments:
    """Undo `_in_units`. The extremes are passed in, since scaling may have rounded one to 0."""
    count, total, mean, std, _, _ = moments
    return count, total * unit, mean * unit, std * unit, low, high


@np.errstate(all="ignore")
def _raw_moments_with_numpy(doubles: bytes) -> tuple[float, float, float, float]:
    """Return the sum, the sum of squared distances from the mean, the min and the max."""
    # Take two passes, like the C code: with a large mean, one pass would lose a small variance.
    values = np.frombuffer(doubles)
    total = float(values.sum())
    distances = values - total / len(values)
    return total, float(distances.dot(distances)), float(values.min()), float(values.max())


_raw_moments = extension.compute_moments if extension else _raw_moments_with_numpy
