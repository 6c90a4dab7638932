"""Random inputs compared with NumPy, and sizes around every threshold in the code."""

import contextlib
import hashlib
import math
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import omnidist as od
from omnidist import get_rank
from omnidist.arrays import overlap, plan, staging, tensors
from omnidist.runtime.group import current_communicator
from omnidist.system import processes
from omnidist.transport.collective import gloo, shm
from support.ranks import agreed, bits, laid_out, noise

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.uint8, torch.bool]

few = settings(max_examples=25)
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 17, 0]), max_size=4).map(tuple)
layouts = st.sampled_from(["plain", "reversed", "stepped", "offset"])
seeds = st.integers(0, 1000)


def three(strategy):
    """Return a strategy that draws one value for each of three ranks."""
    return st.tuples(strategy, strategy, strategy)


weightings = st.just((None,) * 3) | three(st.sampled_from([1, 0, 0.3, 7, 1000]))


def values(seed, shape, dtype):
    return (noise(seed, *shape) * 3).abs().to(dtype) * (-1 if seed % 2 and dtype.is_signed else 1)


def weighted_mean(rows, weights):
    shares = [1 if weight is None else weight for weight in weights[: len(rows)]]
    total = sum(row.double().numpy() * share for row, share in zip(rows, shares, strict=True))
    return total / sum(shares) if any(shares) else None


def assert_near(result, expected):
    epsilon = torch.finfo(result.dtype).eps
    floor = 50 * min(epsilon, torch.finfo(torch.float32).eps)  # Terms may cancel.
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(result.double().numpy(), expected, rtol=4 * epsilon, atol=floor)


@pytest.mark.slow
@few
@given(shapes, st.sampled_from(FLOATS + INTEGERS), three(layouts), seeds)
def test_reductions_match_numpy(pool, shape, dtype, layouts, seed):
    ufuncs = {"sum": np.add, "min": np.minimum, "max": np.maximum, "product": np.multiply}
    if not dtype.is_floating_point:
        ufuncs |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
    rows = [values(seed + rank, shape, dtype) for rank in range(pool.size)]

    def reduce(names):
        mine = laid_out(rows[get_rank()], layouts[get_rank()])
        return [od.dist_op(mine, name) for name in names]

    wide = np.stack([(r.double() if dtype.is_floating_point else r.long()).numpy() for r in rows])
    for result, ufunc in zip(agreed(pool, reduce, list(ufuncs)), ufuncs.values(), strict=True):
        if dtype.is_floating_point:
            assert_near(result, ufunc.reduce(wide))
        else:
            assert result.tolist() == ufunc.reduce(wide).tolist()


@few
@given(
    st.lists(
        st.tuples(shapes, st.sampled_from(FLOATS), three(layouts | st.none())),
        min_size=1,
        max_size=5,
    ),
    weightings,
    seeds,
)
def test_averaged_gradients_match_numpy(pool, tensors, weights, seed):
    """A layout of None is a missing gradient."""

    def gradients(rank):
        return [
            layouts[rank]
            and laid_out(noise(seed + 9 * rank + i, *shape, dtype=dtype), layouts[rank])
            for i, (shape, dtype, layouts) in enumerate(tensors)
        ]

    def average():
        params = [
            torch.zeros(shape, dtype=dtype, requires_grad=True) for shape, dtype, _ in tensors
        ]
        for param, grad in zip(params, gradients(get_rank()), strict=True):
            param.grad = grad
        od.avg_grads(params, weights[get_rank()])
        return [param.grad for param in params]

    by_tensor = zip(*map(gradients, range(pool.size)), strict=True)
    for result, rows, (shape, dtype, _) in zip(
        agreed(pool, average), by_tensor, tensors, strict=True
    ):
        if all(row is None or weights[rank] == 0 for rank, row in enumerate(rows)):
            assert result is None
        else:
            assert result.dtype == dtype
            rows = [torch.zeros(shape) if row is None else row for row in rows]
            assert_near(result, weighted_mean(rows, weights))


@few
@given(three(st.lists(st.floats(-1e3, 1e3), max_size=6)), st.sampled_from([0, 1e9]))
def test_statistics_and_cat_match_numpy(several, lists, offset):
    arrays = [np.array(each) + offset for each in lists[: several.size]]

    def both():
        return od.dist_cat(arrays[get_rank()]), od.dist_statistics_scalar(arrays[get_rank()], True)

    joined, statistics = agreed(several, both)
    flat = np.concatenate(arrays)
    assert joined.tolist() == flat.tolist()
    expected = [flat.mean(), flat.std(), flat.min(), flat.max()] if len(flat) else [math.nan] * 4
    np.testing.assert_allclose(statistics, expected, rtol=1e-12, atol=1e-9 + offset * 1e-15)


def test_collectives_are_exact_around_every_size_threshold(several):
    size = several.size
    hops = [
        gloo._HOP_BYTES,
        gloo._MAX_UNSLICED_BYTES,
        gloo.PIECE_BYTES,
        gloo.PIECE_BYTES // 2,
        gloo.PIECE_BYTES // size // 64 * 64 + 64,
    ]
    edges = [128, 2048, 4096, shm.SLICED_FROM_BYTES, *hops, shm.CHUNK_BYTES, plan.BUCKET_BYTES]

    @several.run
    def _():
        scale = 2 * get_rank() + 1  # Over the ranks, its mean is `size` and its sum is `size**2`.
        for edge in sorted(set(edges)):
            for step in (-1, 0, 1):
                for dtype in (torch.float32, torch.float64):
                    base = torch.arange(edge // dtype.itemsize + step, dtype=dtype) % 8191
                    assert torch.equal(od.dist_sum(base * scale), base * size**2)
                    padded = torch.cat([base * scale, torch.ones(1, dtype=dtype)])
                    od.avg_params(padded[:-1].tensor_split([1, 8, len(base) - 1]))
                    assert torch.equal(padded[:-1], base * size) and padded[-1] == 1
                data = (torch.arange(edge + step, dtype=torch.int32) % 251).byte()
                copied = data + get_rank()
                od.broadcast(copied, size - 1)
                assert torch.equal(copied, data + size - 1)
                assert torch.equal(od.dist_cat(data), data.repeat(size))


def test_a_strided_tensor_that_spans_buckets(several):
    def check(size):
        base = (torch.arange(3 * 7 * 51_001.0) % 61).view(3, 7, -1)
        for dtype in (torch.float32, torch.float16):
            mine = (base * (2 * get_rank() + 1)).to(dtype)
            mine = laid_out(mine, ["reversed", "plain", "stepped"][get_rank()])
            od.avg_tensor(mine)
            assert torch.equal(mine, (base * size).to(dtype))

    several.run(check, several.size)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_bits_repeat_and_are_the_same_on_shared_memory_and_gloo(pools, size):
    def means():
        results = []
        for count in (100, 30_000, 600_000):
            x = noise(get_rank(), count)
            x[:3] = torch.tensor([1e-45, 3e38, -0.0])
            results += [od.dist_sum(x), od.dist_avg(x), od.dist_avg(x.double())]
            results += [od.dist_avg(x, 1 + get_rank()), od.dist_sum((x[3:] * 2**60).long())]
        return hashlib.sha256(pickle.dumps(bits(results))).digest()

    first = agreed(pools(size, "shm"), means)
    assert agreed(pools(size, "shm"), means) == agreed(pools(size, "gloo"), means) == first


def test_gloo_with_the_padded_frames_of_other_systems(pools):
    def check():
        group = current_communicator()
        with mock.patch.object(processes, "LINUX", False):
            padded = gloo.GlooTransport(group.transport._group, group, group.transport.counter)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, group, "transport", group.transport)
            group.transport = padded
            for count in 1, padded._frame_capacity // 4, padded._frame_capacity // 4 + 1, 100_000:
                base = torch.arange(float(count))
                mine = base + get_rank()
                assert torch.equal(od.dist_sum(mine), 3 * base + 3)
                assert torch.equal(od.dist_cat(mine), torch.cat([base, base + 1, base + 2]))
                od.scatter(mine, [base, -base, 2 * base] if get_rank() == 0 else None)
                od.broadcast(mine, 1)
                assert torch.equal(mine, -base)
        with mock.patch.object(padded, "_group", mock.Mock(wraps=padded._group)) as engine:
            padded.alltoallv(0, [[bytes(get_rank())]])
            frames = engine.alltoall_base.call_args.args[2:]
        assert frames[0] == frames[1]  # exactly as much is sent as is expected

    pools(3, "gloo").run(check)


@given(shapes.filter(math.prod), layouts, st.data())
def test_any_run_of_elements_is_staged_in_logical_order(shape, layout, data):
    count = math.prod(shape)
    start = data.draw(st.integers(0, count - 1))
    stop = data.draw(st.integers(start + 1, count))
    views = staging._views(laid_out(torch.arange(count).view(shape), layout), start, stop)
    assert [item for view in views for item in view.flatten().tolist()] == list(range(start, stop))


def overlapping(views):
    return overlap.find_overlapping(tensors.locate_all(views))


axes = st.lists(st.tuples(st.integers(1, 3), st.integers(0, 7)), max_size=3)


@settings(max_examples=500)
@given(st.lists(st.tuples(axes, st.integers(0, 30), st.booleans()), min_size=1, max_size=6))
def test_overlap_is_found_exactly(descriptions):
    cells = torch.arange(200)
    views = [  # Half of them run down the rows of one matrix.
        cells.as_strided([3, 2][: 1 + offset % 2], [12, 1][: 1 + offset % 2], offset)
        if is_column
        else cells.as_strided([n for n, _ in axes], [step for _, step in axes], offset)
        for axes, offset, is_column in descriptions
    ]
    uses = np.bincount([cell for view in views for cell in view.flatten().tolist()])
    expected = [i for i, view in enumerate(views) if (uses[view.flatten().tolist()] > 1).any()]
    assert overlapping(views) == expected


def test_overlap_takes_a_few_comparisons_for_each_view_and_no_memory():
    matrix, square, cube = torch.empty(50, 1000), torch.empty(500, 500), torch.empty(10, 30, 40)
    columns = list(matrix.unbind(1))
    tiles = [tile for band in matrix.split(10) for tile in band.split(5, dim=1)]
    fibres = [fibre for plane in cube.unbind(2) for fibre in plane.split(3, dim=1)]
    for views, expected in (
        (columns, []),
        (tiles, []),
        ([square.diagonal(), *(square[i + 1 :, i] for i in range(499))], []),
        ([matrix[::7, 0], matrix[::7, 1], *columns[2:]], []),
        (fibres, []),
        ([*columns, matrix[3, 7:9]], [7, 8, 1000]),
        ([*columns, matrix], list(range(1001))),
        ([matrix] * 1000, list(range(1000))),
    ):
        with mock.patch.object(np, "shares_memory", wraps=np.shares_memory) as compare:
            assert overlapping(views) == expected
        assert compare.call_count <= 4 * len(views)
    long = torch.empty(10**7)  # never touched
    assert overlapping([long.unfold(0, 10**6, 1)]) == [0]
    assert overlapping([long.as_strided((10**6, 3), (3, 4))]) == []
    assert overlapping([long.as_strided((10**6, 3), (4, 6))]) == [0]
