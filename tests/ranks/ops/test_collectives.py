"""`dist_*`, `avg_tensor`, `barrier` and the object collectives."""

import math
import pickle
import time
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import tensor

import omnidist as od
from omnidist import ReduceOp, get_rank
from omnidist.calls import serialize
from omnidist.runtime.group import current_communicator
from support.ranks import Wrapper, agreed, assert_same, defaults, noise, own

F64, I64 = torch.float64, torch.int64
FLOATS = (torch.float16, torch.bfloat16, torch.float32, F64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, I64)


def test_every_kind_of_value_gives_the_same_types_at_any_size(pool):
    def values():
        """Yield values, each with the dtypes of its sum, mean and maximum."""
        for dtype in FLOATS:
            yield torch.ones(2, 3, dtype=dtype), dtype, dtype, dtype
        for dtype in (torch.bool, *INTEGERS):
            yield torch.ones(2, 3, dtype=dtype), I64, F64, dtype
        for value in (np.float32(1), np.ones((2, 1), ">f4"), np.ones(4, "f4")[::-2], tensor(1.0)):
            yield value, torch.float32, torch.float32, torch.float32
        yield torch.ones(0, 3), torch.float32, torch.float32, torch.float32
        yield np.ones(2, np.int32), I64, F64, torch.int32
        yield np.True_, I64, F64, torch.bool
        for value in (1, True, [1, 1], [[1], [1]], range(1, 2), np.ones(2, np.uint64)):
            yield value, I64, F64, I64
        for value in (1.0, np.float64(1), [], (1, 1.0), [tensor(1.0), tensor(1)]):
            yield value, F64, F64, F64

    def check(size):
        for value, summed, averaged, compared in values():
            shape = np.shape(value)
            assert_same(od.dist_sum(value), torch.full(shape, size, dtype=summed))
            assert_same(od.dist_avg(value), torch.ones(shape, dtype=averaged))
            assert_same(od.dist_max(value), torch.ones(shape, dtype=compared))
            assert_same(od.dist_min(value), torch.ones(shape, dtype=compared))

    pool.run(check, pool.size)


def test_dist_op_takes_a_reduce_op_or_its_name(pool):
    rows = np.array([[6, -3, 7], [5, 2, 7], [12, 9, -1]])[: pool.size]
    ufuncs = {"sum": np.add, "min": np.minimum, "max": np.maximum, "product": np.multiply}
    ufuncs |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
    expected = {name: ufunc.reduce(rows) for name, ufunc in ufuncs.items()} | {"avg": rows.mean(0)}

    @pool.run
    def _():
        for name, result in expected.items():
            op = getattr(ReduceOp, name.upper())
            for operation in (name, op, ReduceOp(op)):
                assert_same(od.dist_op(own(*rows), operation), tensor(result))


def test_inputs_are_not_modified(pool):
    @pool.run
    def _():
        for call in (od.dist_avg, od.dist_sum, od.dist_min, od.dist_max, od.dist_cat):
            for x in (noise(get_rank(), 3), noise(get_rank(), 3).numpy()):
                call(x).zero_()
                assert x.tolist() == noise(get_rank(), 3).tolist()
            w = noise(get_rank(), 3).requires_grad_()
            y = w.exp()
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                assert not call(y).requires_grad
                y.sum().backward()
            assert_same(w.grad, w.detach().exp())


def test_sums_lose_nothing(several):
    n = several.size

    @several.run
    def _():
        assert od.dist_sum(16_777_217).item() == 16_777_217 * n
        assert od.dist_sum(2**61 + 1).item() == (2**61 + 1) * n
        assert od.dist_sum(tensor(200, dtype=torch.uint8)).item() == 200 * n
        assert od.dist_avg(tensor(60_000.0).half()).item() == 60_000
        assert od.dist_sum(tensor(own(256.0, 1.0)).bfloat16()).item() == {2: 256, 3: 258}[n]
        assert od.dist_sum(tensor([1 + 2j]).conj()).item() == (1 - 2j) * n


def test_nan_on_any_rank_is_nan_on_all(pool):
    def reduce(size):
        x = torch.ones(size + 1, 40)
        x[get_rank()] = math.nan
        return [call(x) for call in (od.dist_min, od.dist_max, od.dist_sum, od.dist_avg)]

    for result in agreed(pool, reduce, pool.size):
        assert result[:-1].isnan().all() and not result[-1].isnan().any()


def test_python_numbers_are_weakly_typed(several):
    small = tensor(1, dtype=torch.int8)
    cases = [
        (sum([]), 2.5, tensor(2.5, dtype=F64)),
        (sum([]), tensor(2.5), tensor(2.5)),
        (0.5, np.float16(2), tensor(2.5).half()),
        (2.0, small, tensor(3)),
        (1000, small, tensor(1001)),
        (0.5, small, tensor(1.5, dtype=F64)),
        (math.nan, small, tensor(math.nan, dtype=F64)),
        (2, tensor(True), tensor(3)),
        ([1, 2], tensor([0.5, 0.25]), tensor([1.5, 2.25])),
        ([], torch.zeros(0), torch.zeros(0)),
    ]

    @several.run
    def _():
        for weak, other, expected in cases:
            zero = np.zeros(np.shape(weak), int).tolist()
            assert_same(od.dist_sum(own(weak, other, zero)), expected)
            assert_same(od.dist_sum(own(other, weak, zero)), expected)
        assert_same(od.dist_max(own(2.0, small)), tensor(2, dtype=torch.int8))


def test_only_differing_dtypes_cost_a_second_exchange(pair):
    def exchanges(value):
        group = current_communicator()
        before = group.exchanges
        od.dist_sum(value)
        return group.exchanges - before

    counts = agreed(pair, lambda: [exchanges(own(1.0, b)) for b in (2.0, np.float64(2), 2)])
    assert counts[:2] == [1, 1] and counts[2] > 1


def test_means_are_weighted_by_rank(several):
    @several.run
    def _():
        assert od.dist_avg(own(10, 0), weight=own(1, 9, 0)).item() == 1
        assert od.dist_avg(own(math.nan, 4.0), weight=own(0, tensor(3), np.int64(3))).item() == 4
        assert od.dist_avg(own(4.0, math.inf), weight=own(2, 0)).item() == 4
        for scale in (1e-300, 5e307):
            mean = od.dist_avg(tensor(own(4.0, 8.0)), weight=own(3 * scale, scale, 0))
            assert mean.item() == pytest.approx(5)
        x = tensor([own(10.0, 0.0)])
        od.avg_tensor(x, own(1, 9, 0))
        assert x.item() == pytest.approx(1)


def test_all_zero_weights_give_nan_or_leave_the_tensor_unchanged(pool):
    @pool.run
    def _():
        assert_same(od.dist_avg([1, 2], weight=0), torch.full([2], math.nan, dtype=F64))
        for dtype in FLOATS:
            x = noise(get_rank(), 5, dtype=dtype)
            od.avg_tensor(x, weight=0)
            assert_same(x, noise(get_rank(), 5, dtype=dtype))


def test_any_and_all(pool):
    def decide(size):
        last = get_rank() == size - 1
        flags = (False, tensor([last]), np.bool_(not last), 1)
        return [(od.dist_any(flag), od.dist_all(flag)) for flag in flags]

    many = pool.size > 1
    answers = agreed(pool, decide, pool.size)
    assert answers == [(False, False), (True, not many), (many, False), (True, True)]
    assert {type(answer) for both in answers for answer in both} == {bool}


def test_cat_joins_rows_in_rank_order(pool):
    parts = [noise(rank, 2, count).t() for rank, count in enumerate((3, 0, 150_000))][: pool.size]
    assert_same(agreed(pool, lambda: od.dist_cat(own(*parts))), torch.cat(parts))
    assert_same(agreed(pool, lambda: od.dist_cat(get_rank())), torch.arange(pool.size))
    assert_same(agreed(pool, lambda: od.dist_cat([])), torch.zeros(0, dtype=F64))
    flags = agreed(pool, lambda: od.dist_cat(tensor([True, False])))
    assert_same(flags, tensor([True, False] * pool.size))


def test_cat_of_an_empty_input_takes_the_others_type(several):
    @several.run
    def _():
        rows = noise(0, 2, 3, dtype=torch.bfloat16)
        for empty in ([], torch.zeros(0), np.zeros((0, 7), int)):
            assert_same(od.dist_cat(own(empty, rows, empty)), rows)
        assert_same(od.dist_cat(own([], torch.zeros(0, 3))), torch.zeros(0, 3))
        assert_same(od.dist_cat(own([1], [2.5, 3], [])), tensor([1, 2.5, 3], dtype=F64))


def test_views_are_read_and_written_in_logical_order(pool):
    def matrix(rank):
        return torch.arange(12.0).view(3, 4) * (2 * rank + 1)

    def check(size):
        x, expected = matrix(get_rank()), matrix(get_rank())
        assert_same(od.dist_sum(x[:, 1]), matrix(0)[:, 1] * size**2)
        assert od.avg_tensor(x[:, 1]) is None
        expected[:, 1] = matrix(0)[:, 1] * size
        assert_same(x, expected)

        m = matrix(get_rank())
        z = torch.complex(m, m)
        for view in (own(m.t().contiguous().t(), m.clone()), own(torch._neg_view(-m), m.clone())):
            od.avg_tensor(view)
            assert_same(view.clone(), matrix(0) * size)
        view = own(z.conj().resolve_conj().conj(), z)
        od.avg_tensor(view)
        assert_same(view.clone(), torch.complex(matrix(0), matrix(0)) * size)

        scalar = tensor(get_rank() + 1.0)
        od.avg_tensor(scalar)
        assert_same(scalar, tensor((size + 1) / 2))

    pool.run(check, pool.size)


def test_tensors_without_memory_of_their_own(pair):
    @pair.run
    def _():
        x = Wrapper(tensor([own(1.0, 2.0)]))
        assert od.dist_cat(x).tolist() == [1, 2]
        od.avg_tensor(x)
        od.check_synced(x)
        assert x.inner.item() == 1.5


def test_autograd_notices_a_write_in_place(pool):
    @pool.run
    def _():
        for write in (od.avg_tensor, od.sync_params, od.avg_params, od.all_reduce):
            for w in (noise(0, 3), noise(0, 3, 2).t(), noise(0, 3).bfloat16()):
                y = (w.requires_grad_() * w).sum()
                write(w)
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    y.backward()


def test_inference_mode_and_its_tensors(pool):
    def check(size):
        with torch.inference_mode():
            made_inside = [torch.ones(3), torch.ones(3, 2).t()]
            assert od.dist_sum(made_inside[0]).tolist() == [size] * 3
            for x in made_inside:
                od.all_reduce(x)
        for x in made_inside:
            od.all_reduce(x)
            od.broadcast(x, 0)
            assert (od.dist_avg(x) == size**2).all()

    pool.run(check, pool.size)


def test_torchs_default_dtype_and_device_play_no_part(pool):
    def results(x):
        y = x.clone().t()
        od.avg_tensor(y)
        numbers = [od.dist_avg(1), od.dist_sum(own(1, 0.1)), od.dist_cat([]), od.dist_cat(x)]
        return [y, od.dist_sum(x), *numbers, *od.dist_statistics_scalar(x)]

    @pool.run
    def _():
        x = noise(get_rank(), 2, 3)
        with defaults(torch.float16, "meta"):
            unusual = results(x)
        assert_same(unusual, results(x))


def test_barrier_waits_for_the_last_rank(several):
    def meet():
        time.sleep(own(0, 0.05, 0))
        arrived = time.monotonic()
        od.barrier()
        return arrived, time.monotonic()

    arrived, left = zip(*several.run(meet), strict=True)
    assert max(arrived) <= min(left)


def test_objects_are_broadcast_and_gathered(pool):
    def exchange(size):
        mine = {"rank": get_rank(), "data": b"x" * (get_rank() * 1_100_000)}
        unsent = mine if get_rank() == size - 1 else lambda: None
        return [od.broadcast_object(unsent, src=size - 1), od.all_gather_object(mine)]

    everyone = [{"rank": rank, "data": b"x" * (rank * 1_100_000)} for rank in range(pool.size)]
    assert agreed(pool, exchange, pool.size) == [everyone[-1], everyone]


def test_bad_arguments_raise_builtin_errors_that_name_the_cause(pool):
    @pool.run
    def _():
        for kind, message, call, *arguments in [
            (TypeError, "holds a str", od.dist_sum, "1"),
            (TypeError, "holds a NoneType", od.dist_sum, [1, None]),
            (TypeError, "array of <U1", od.dist_sum, np.array(["a"])),
            (TypeError, "mask", od.dist_sum, np.ma.masked_array([1.0])),
            (TypeError, "meta", od.dist_sum, torch.ones(1, device="meta")),
            (ValueError, "int64", od.dist_sum, 2**63),
            (ValueError, "int64", od.dist_sum, [2**70]),
            (ValueError, "int64", od.dist_sum, [2**63, -1]),
            (TypeError, "'max' is not defined", od.dist_max, 1j),
            (TypeError, "'band' is not defined", od.dist_op, 1.0, "band"),
            (ValueError, "one of sum, avg", od.dist_op, 1, "mean"),
            (TypeError, "ReduceOp", od.dist_op, 1, 0),
            (ValueError, "at least 0", od.dist_avg, 1, -1),
            (ValueError, "finite", od.dist_avg, 1, math.nan),
            (ValueError, "finite", od.dist_avg, 1, math.inf),
            (TypeError, "weight must be a number", od.dist_avg, 1, "2"),
            (ValueError, "one flag", od.dist_any, [False]),
            (ValueError, "one flag", od.dist_any, (flag for flag in [False])),
            (ValueError, "one flag", od.dist_all, torch.ones(2)),
            (TypeError, "must be a tensor", od.avg_tensor, np.ones(2)),
            (TypeError, "use dist_avg", od.avg_tensor, tensor([1])),
            (TypeError, "dense", od.avg_tensor, torch.ones(2).to_sparse()),
            (ValueError, "overlap", od.avg_tensor, torch.ones(1).expand(3)),
            (ValueError, "overlap", od.avg_tensor, torch.ones(5).unfold(0, 3, 1)),
            (ValueError, "src must be a rank from 0", od.broadcast_object, 1, 3),
            (TypeError, "src must be a rank", od.broadcast_object, 1, tensor(0.5)),
            (TypeError, "pickled", od.all_gather_object, lambda: None),
        ]:
            with pytest.raises(kind, match=message) as caught:
                call(*arguments)
            assert caught.type is kind
        with mock.patch.object(serialize, "MAX_OBJECT_BYTES", 1000):
            od.all_gather_object(bytes(900))
            with pytest.raises(ValueError, match="at most 1000 bytes"):
                od.all_gather_object(bytes(1000))
            assert od.all_gather_object(np.ones(10**5))[0].all()  # Arrays do not count.
        assert od.dist_all(True)


def test_large_arrays_in_objects_arrive_as_copies_like_the_originals(pool):
    def arrays_of(rank):
        wide = np.arange(300_000.0 + 1000 * rank).reshape(-1, 1000) + rank
        frozen = np.arange(20_000) + rank
        frozen.flags.writeable = False
        return [wide, wide.T, wide[:, ::2], frozen, np.arange(3)][: 5 - 5 * (rank == 1)]

    @pool.run
    def _():
        mine, last = arrays_of(get_rank()), od.world_size() - 1
        gathered = od.all_gather_object(mine)
        for rank, got in *enumerate(gathered), (last, od.broadcast_object(mine, last)):
            for array, original in zip(got, arrays_of(rank), strict=True):
                np.testing.assert_array_equal(array, original, strict=True)
                assert got is mine or (array.flags.writeable and array.flags.aligned)
        assert not any(map(np.shares_memory, gathered[get_rank()], mine))


def test_objects_carry_only_a_views_elements_and_tensors_keep_requires_grad(several):
    @several.run
    def _():
        table = torch.arange(1e6).view(1000, 1000) + get_rank()
        alpha = torch.full([2], float(get_rank()), requires_grad=True)
        mine = {"column": table[:, 1], "alpha": alpha, "again": alpha}
        with od.profile() as result:
            last, first = od.all_gather_object(mine)[-1], od.broadcast_object(mine)
        assert max(row.bytes for row in result.rows) < 5000
        for got, rank in (last, od.world_size() - 1), (first, 0):
            assert_same(got["column"], torch.arange(1.0, 1e6, 1000) + rank)
            assert got["alpha"] is got["again"] and got["alpha"].tolist() == [rank] * 2
            assert got["alpha"].requires_grad and got["alpha"].is_leaf
        assert last["column"].untyped_storage().nbytes() == 4000


def test_an_objects_own_buffers_arrive_in_the_types_that_pickle_gives(pair):
    class Blob:
        def __init__(self, data):
            self.data = data

        def __reduce_ex__(self, protocol):
            return type, (pickle.PickleBuffer(self.data),)

    kinds = [(kind, length) for length in (100, 70_000) for kind in (bytes, bytearray)]
    gathered = pair.run(lambda: od.all_gather_object([Blob(kind(n)) for kind, n in kinds]))
    assert gathered == [[[bytes, bytearray] * 2] * 2] * 2


def test_a_number_too_large_for_the_tensors_dtype_does_not_overflow(pair):
    result = agreed(pair, lambda: od.dist_sum(own(70000, tensor(1.0).half())))
    assert_same(result, tensor(70001, dtype=F64))
