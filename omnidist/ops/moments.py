"""Moments of one rank's values, which merge with other ranks' without loss."""

import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from omnidist.transport.shm import load_kernel

# The values' count, sum, mean, sum of squared distances from the mean, min and max.
Moments = tuple[float, float, float, float, float, float]
_NO_VALUES = (0, 0.0, math.nan, math.nan, math.nan, math.nan)


def measure(values: NDArray[np.float64]) -> Moments:
    if not (count := values.size):
        return _NO_VALUES
    total, squares, low, high = _scan(values.tobytes())
    if low == high and math.isfinite(low):
        return count, total, low, 0.0, low, high
    return count, total, total / count, squares, low, high


def pool(moments: Iterable[Moments]) -> Moments:
    """Of the union, with the std in place of the squares. The same list gives the same bits."""
    parts = [part for part in moments if part[0]]
    if not parts:
        return _NO_VALUES
    samples, total, mean, squares, low, high = parts[0]
    if len(parts) > 1:
        for count, own_total, _, _, least, most in parts[1:]:
            samples += count
            total += own_total
            # Python's min and max would keep or lose a NaN by its position.
            low = low if low <= least or low != low else least
            high = high if high >= most or high != high else most
        mean, squares = low if low == high else total / samples, 0.0
        for count, _, centre, own_squares, _, _ in parts:
            squares += own_squares + count * (centre - mean) * (centre - mean)
    return samples, total, mean, math.sqrt(squares / samples), low, high


@np.errstate(all="ignore")
def _scan_with_numpy(doubles: bytes) -> tuple[float, float, float, float]:
    """Two passes, as in the kernel: a plain sum of squares loses a small spread to a large mean."""
    values = np.frombuffer(doubles)
    total = float(values.sum())
    distances = values - total / len(values)
    return total, float(distances.dot(distances)), float(values.min()), float(values.max())


try:
    _scan: Callable[[bytes], tuple[float, float, float, float]] = load_kernel().scan
except OSError:
    _scan = _scan_with_numpy
