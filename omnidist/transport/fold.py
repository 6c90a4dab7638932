"""The kernel's arithmetic in NumPy, for gloo: the same order, and so the same bits.

gloo's own reductions lose NaN under min and max, know no weights, and add in ring order.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnidist.transport.base import Op, Wire

DTYPES = {Wire.FLOAT32: np.float32, Wire.FLOAT64: np.float64, Wire.INT64: np.int64}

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
def fold(rows: Sequence[NDArray[Any]], op: Op, weights: Sequence[float], out: NDArray[Any]) -> None:
    """Combine one row per rank into `out`, which is none of them. A weight must be above 0."""
    live = [rows[rank] for rank, weight in enumerate(weights) if weight > 0]
    if op in _UFUNCS:
        np.copyto(out, functools.reduce(functools.partial(_UFUNCS[op], out=out), live))
        return
    scaled, divisor = scale_weights([weight for weight in weights if weight > 0])
    terms = (row if w == 1 else row * w for row, w in zip(live, scaled, strict=True))
    np.divide(functools.reduce(functools.partial(np.add, out=out), terms), divisor, out=out)
    if op is Op.STEADY_MEAN:
        same = functools.reduce(np.logical_and, (row == live[0] for row in live))
        np.copyto(out, live[0], where=same)
