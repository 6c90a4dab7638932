"""One rank's moments, computed by the C extension and by NumPy, compared with exact sums."""

import math

import numpy as np
import pytest

from omnidist.native import _native
from omnidist.ops import statistics

INF, NAN = math.inf, math.nan

implementations = pytest.mark.parametrize(
    "compute", [_native.compute_moments, statistics._raw_moments_with_numpy]
)


def test_the_extension_is_used_where_it_is_built():
    assert statistics._raw_moments is _native.compute_moments


@implementations
def test_lengths_around_the_vector_width_and_the_pairwise_split(compute):
    rng = np.random.default_rng(0)
    for count in [*range(1, 20), 255, 256, 257, 511, 513, 1000, 1_000_003]:
        values = 1e6 + rng.standard_normal(count)
        total = math.fsum(values)
        squares = math.fsum((values - total / count) ** 2)
        assert compute(values.tobytes()) == (
            pytest.approx(total, rel=2e-15),
            pytest.approx(squares, rel=1e-12),
            values.min(),
            values.max(),
        )


@implementations
@pytest.mark.parametrize("odd", [-5.0, 5.0, -INF, INF, NAN])
def test_an_odd_value_counts_wherever_it_stands(compute, odd):
    for place in range(19):
        values = np.zeros(19)
        values[place] = odd
        total, squares, low, high = compute(values.tobytes())
        np.testing.assert_equal([total, low, high], [odd, values.min(), values.max()])
        assert math.isnan(squares) == (not math.isfinite(odd))


@implementations
def test_opposite_infinities_stay_the_extremes(compute):
    np.testing.assert_equal(compute(np.array([1, INF, -INF]).tobytes()), (NAN, NAN, -INF, INF))


def test_the_extension_takes_only_whole_doubles():
    for data in (b"", b"1234567", b"123456789"):
        with pytest.raises(ValueError, match="whole doubles"):
            _native.compute_moments(data)
    with pytest.raises(TypeError):
        _native.compute_moments("12345678")
