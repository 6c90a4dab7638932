"""Moments of one rank's values, which merge with other ranks' without loss."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from omnidist.transport.shm import load_kernel

# The values' count, sum, mean, std, min and max.
Moments = tuple[float, float, float, float, float, float]
_NO_VALUES = (0, 0.0, math.nan, math.nan, math.nan, math.nan)
_SMALL, _LARGE = 1e-120, 1e120  # Between these, squares neither vanish nor overflow.


class Spread(NamedTuple):
    """The mean and variance of each feature. The arrays are float64, and are never written to."""

    samples: float
    mean: NDArray[np.float64]
    var: NDArray[np.float64]

    @staticmethod
    def of(samples: float, mean: Any, var: Any) -> "Spread":
        return Spread(float(samples), np.array(mean, np.float64), np.array(var, np.float64))

    def merge(self, other: "Spread") -> "Spread":
        if not (self.samples and other.samples):
            return other if other.samples else self
        return Spread(*_merge(*self, *other))


NOTHING = Spread.of(0, 0, 1)


def measure(values: NDArray[np.float64]) -> Moments:
    if not (count := values.size):
        return _NO_VALUES
    total, squares, low, high = _scan(values.tobytes())
    if low == high and math.isfinite(low):
        return count, total, low, 0.0, low, high
    if (unit := _unit(low, high)) != 1:
        with np.errstate(under="ignore"):
            return _times(measure(values / unit), unit, low, high)
    return count, total, total / count, math.sqrt(squares / count), low, high


def pool(moments: Iterable[Moments]) -> Moments:
    """Of the union. The same list gives the same bits."""
    parts = [part for part in moments if part[0]]
    if not parts:
        return _NO_VALUES
    samples, total, mean, std, low, high = parts[0]
    var = std * std
    for count, own_total, own_mean, std, least, most in parts[1:]:
        samples, mean, var = _merge(samples, mean, var, count, own_mean, std * std)
        total += own_total
        # Python's min and max would keep or lose a NaN by its position.
        low = low if low <= least or low != low else least
        high = high if high >= most or high != high else most
    if (unit := _unit(low, high)) != 1:
        return _times(pool(_in_units(part, unit) for part in parts), unit, low, high)
    # Unlike the running mean, this one is exact for whole numbers, and keeps an infinity.
    pooled = samples, total, low if low == high else total / samples, math.sqrt(var), low, high
    if var != var:  # Which of two NaNs survives depends on the instructions.
        return cast(Moments, tuple([each if each == each else math.nan for each in pooled]))
    return pooled


def _unit(low: float, high: float) -> float:
    """A power of two, in which such values can be squared. Mostly 1."""
    peak = high if high > -low else -low
    if _SMALL < peak < _LARGE or not 0 < peak < math.inf:
        return 1.0
    return math.ldexp(0.5, math.frexp(peak)[1])


def _in_units(moments: Moments, unit: float) -> Moments:
    count, total, mean, std, low, high = moments
    total = total / unit if math.isfinite(total) else mean / unit * count
    return count, total, mean / unit, std / unit, low / unit, high / unit


def _times(moments: Moments, unit: float, low: float, high: float) -> Moments:
    """The extremes are given, since the smaller one may have vanished in those units."""
    count, total, mean, std, _, _ = moments
    return count, total * unit, mean * unit, std * unit, low, high


def _merge(
    samples: float, mean: Any, var: Any, more: float, their_mean: Any, their_var: Any
) -> tuple[float, Any, Any]:
    """The count, mean and variance of two sets together, for numbers and for arrays."""
    total = samples + more
    ours, theirs, gap = samples / total, more / total, their_mean - mean
    return total, mean + theirs * gap, ours * var + theirs * their_var + ours * theirs * gap * gap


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
