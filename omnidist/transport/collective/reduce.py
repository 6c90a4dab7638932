"""Reduces in NumPy for gloo, in the same order as the C extension, which gives the same bits.

gloo's own reductions lose NaN under min and max, take no weights, and add in ring order.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnidist.transport.collective.base import Accumulator, Op

DTYPES = {
    Accumulator.FLOAT32: np.float32,
    Accumulator.FLOAT64: np.float64,
    Accumulator.INT64: np.int64,
    Accumulator.INT32: np.int32,
}

# Scaled weights are under 2, so this factor keeps a sum over 1,024 ranks finite.
_OVERFLOW_SCALE = 2.0**-12
_UFUNCS: dict[Op, np.ufunc] = {
    Op.SUM: np.add,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.PRODUCT: np.multiply,
    Op.BAND: np.bitwise_and,
    Op.BOR: np.bitwise_or,
    Op.BXOR: np.bitwise_xor,
}


def scale_weights(weights: Sequence[float]) -> tuple[list[float], float]:
    """Bring weights near 1 without rounding them. Return them with their sum, taken in order."""
    most = max(weights)
    if all(weight in (0, most) for weight in weights):
        scaled = [float(weight > 0) for weight in weights]
    else:
        scaled = [math.ldexp(weight, 1 - math.frexp(most)[1]) for weight in weights]
    return scaled, functools.reduce(float.__add__, scaled)


@np.errstate(all="ignore")
def reduce_rows(
    rows: Sequence[NDArray[Any]], op: Op, weights: Sequence[float], out: NDArray[Any]
) -> None:
    """Reduce one row per rank into `out`, a separate array. Some weight must be above 0."""
    live = [rows[rank] for rank, weight in enumerate(weights) if weight > 0]
    if op in _UFUNCS:
        np.copyto(out, functools.reduce(functools.partial(_UFUNCS[op], out=out), live))
    else:
        scaled, divisor = scale_weights([weight for weight in weights if weight > 0])
        _mean(live, scaled, divisor, out)
    if out.dtype.kind != "f":
        return
    if op is Op.IDEMPOTENT_MEAN:
        same = functools.reduce(np.logical_and, (row == live[0] for row in live))
        np.copyto(out, live[0], where=same)
    elif op in (Op.MIN, Op.MAX) and (zeros := out == 0).any():
        for row in live[::-1]:  # Of 0 and -0, NumPy may take either. The C code takes the first.
            np.copyto(out, row, where=zeros & (row == 0))
    if np.isfinite(out).all():
        return
    if op not in _UFUNCS:  # Perhaps only the mean's sum overflowed, so try again scaled down.
        non_finite = np.flatnonzero(~np.isfinite(out))
        values, means = np.stack([row[non_finite] for row in live]), out[non_finite]
        _mean(list(values * _OVERFLOW_SCALE), scaled, divisor * _OVERFLOW_SCALE, means)
        out[non_finite] = means.clip(values.min(0), values.max(0))
    out[np.isnan(out)] = math.nan  # Use one NaN, as which of two NaNs survives is not portable.


def _mean(
    rows: Sequence[NDArray[Any]], weights: Sequence[float], divisor: float, out: NDArray[Any]
) -> None:
    terms = (row if w == 1 else row * w for row, w in zip(rows, weights, strict=True))
    np.divide(functools.reduce(functools.partial(np.add, out=out), terms), divisor, out=out)
