"""`dist_statistics_scalar`: its results compared with NumPy's, their types, and its cost."""

import math
import warnings

import numpy as np
import pytest
import torch
from torch import tensor

from omnidist import dist_statistics_scalar, get_rank
from omnidist.runtime.group import current_communicator
from support.ranks import agreed, noise, own

NAN = math.nan


def pooled(pool, *values):
    results = agreed(pool, lambda: dist_statistics_scalar(own(*values), with_min_and_max=True))
    return [float(result) for result in results]


def by_numpy(*values):
    flat = np.concatenate([np.asarray(value, np.float64).ravel() for value in values])
    return [flat.mean(), flat.std(), flat.min(), flat.max()]


def test_values_are_combined_whatever_their_number_and_shape(pool):
    for values in [
        (tensor([1, 5, 3]), tensor([4, 2, 6]), tensor([3])),
        ([2, 4], [], [9.5]),
        (noise(0, 23), noise(1, 26), noise(2, 3, 5).t()),
        (tensor(1.0), tensor(2.0), tensor(6.0)),
    ]:
        values = values[: pool.size]
        assert pooled(pool, *values) == pytest.approx(by_numpy(*values), rel=1e-6)


def test_awkward_values(pair):
    assert pooled(pair, [], [2, 4]) == [3, 1, 2, 4]
    assert pooled(pair, torch.ones(5, 4)) == [1, 0, 1, 1]
    assert pooled(pair, [0.1] * 3, [0.1] * 7) == [0.1, 0, 0.1, 0.1]
    close = 1e6 + 0.03 + np.array([-0.01, 0.01])
    assert pooled(pair, close, np.tile(close, 9))[1] == pytest.approx(0.01, rel=1e-6)
    assert pooled(pair, close[:1], close[1:])[1] == pytest.approx(0.01, rel=1e-6)
    np.testing.assert_equal(pooled(pair, [1], [2, math.inf]), [math.inf, NAN, 1, math.inf])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_tensors_that_numpy_cannot_view(pair):
    values = tensor([1.0, 0.0, 5.0])
    for make in (values.to_sparse, lambda: (-values)._neg_view()):
        mean, low = agreed(pair, lambda make=make: dist_statistics_scalar(make(), True))[::2]
        assert (mean, low) == (2, 0)
    for unreadable in (values.to("meta"), torch.nested.nested_tensor([values, values[:1]])):
        with pytest.raises(TypeError, match="cannot be exchanged"):
            dist_statistics_scalar(unreadable)


def test_nan_or_no_elements_give_nan(pool):
    assert np.isnan(pooled(pool, [])).all()
    for rank in range(pool.size):
        values = [[1.0, NAN if other == rank else 2.0, 3.0] for other in range(pool.size)]
        assert np.isnan(pooled(pool, *values)).all()


def test_types_are_the_same_at_any_size(pool):
    @pool.run
    def _():
        for dtype in (torch.half, torch.bfloat16, torch.float32, torch.float64, torch.int32, bool):
            narrow = dtype in (torch.half, torch.bfloat16, torch.float32)
            for count in (0, 3):
                results = dist_statistics_scalar(torch.ones(count, dtype=dtype), True)
                expected = (torch.Tensor, (), torch.float32 if narrow else torch.float64)
                assert [(type(r), r.shape, r.dtype) for r in results] == [expected] * 4
        for value, kind in [
            (np.ones(2, np.float32), np.float32),
            (np.float16(1), np.float32),
            (np.ones(2, int), np.float64),
            (1, np.float64),
            ([], np.float64),
            ([tensor(1.0), tensor(2.0)], np.float64),
        ]:
            results = dist_statistics_scalar(value)
            assert type(results) is tuple and list(map(type, results)) == [kind] * 2


def test_empty_arrays_and_python_numbers_do_not_decide_the_dtype(several):
    single, double = np.ones(2, np.float32), np.ones(2)
    assert agreed(several, lambda: dist_statistics_scalar(own(double[:0], single)))[0].itemsize == 4
    assert agreed(several, lambda: dist_statistics_scalar(own([1.5], single)))[0].itemsize == 4
    assert agreed(several, lambda: dist_statistics_scalar(own(single, double)))[0].itemsize == 8


def test_results_normalise_their_input_and_leave_it_alone(pool):
    def normalise():
        x = noise(get_rank(), 5, dtype=torch.float64)
        results = []
        for value in (x.clone().requires_grad_(), x.numpy().copy(), x.tolist()):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                mean, std, _, _ = dist_statistics_scalar(value, True)
            assert not getattr(mean, "requires_grad", False)
            assert (value if isinstance(value, list) else value.tolist()) == x.tolist()
            results.append(((value - mean) / std).tolist())
        return results

    normalised = np.concatenate(pool.run(normalise), axis=1)
    assert normalised.mean(1) == pytest.approx(0, abs=1e-12)
    assert normalised.std(1) == pytest.approx(1)


def test_the_statistics_take_one_exchange(several):
    def exchanges():
        group = current_communicator()
        before = group.exchanges
        dist_statistics_scalar(own([], torch.ones(100_000), 3), with_min_and_max=True)
        return group.exchanges - before

    assert agreed(several, exchanges) == 1


def test_complex_numbers_are_refused():
    with pytest.raises(TypeError, match="real numbers"):
        dist_statistics_scalar(tensor([1j]))
