"""The collectives that have torch.distributed's signatures."""

import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import tensor

import omnidist as od
from omnidist import ReduceOp, get_rank
from omnidist.runtime.group import current_communicator
from support.ranks import assert_same, own

NAMES = ("all_reduce", "reduce", "broadcast", "all_gather", "gather", "scatter")


def outcomes(library, dtype, root, **options):
    """Run each collective of `library`, and return what it leaves in its tensors."""
    size, is_root = od.world_size(), get_rank() == root

    def fresh(shift=0):
        return (torch.arange(6).view(2, 3) * (get_rank() + 1) + shift).to(dtype)

    def run(name, *arguments):
        if work := getattr(library, name)(*arguments, **options):
            work.wait()

    results = []
    for op in (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT):
        run("all_reduce", everywhere := fresh(), op)
        run("reduce", at_root := fresh(), root, op)
        results += [everywhere, at_root if is_root else None]
    run("broadcast", copied := fresh(), root)
    run("all_gather", everyone := [fresh() for _ in range(size)], fresh())
    run("gather", fresh(), gathered := [fresh() for _ in range(size)] if is_root else None, root)
    run("scatter", scattered := fresh(), [fresh(i) for i in range(size)] if is_root else None, root)
    return [*results, copied, everyone, gathered, scattered]


@pytest.mark.parametrize("name", NAMES)
def test_parameters_are_torchs(name):
    ours, torchs = (list(inspect.signature(getattr(lib, name)).parameters) for lib in (od, dist))
    assert ours[: len(torchs)] == torchs
    assert (od.allreduce, od.allgather) == (od.all_reduce, od.all_gather)


def test_results_are_torchs(several):
    def check(size):
        for dtype, root in ((torch.float32, 0), (torch.int32, size - 1), (torch.float64, 1)):
            assert_same(outcomes(od, dtype, root), outcomes(dist, dtype, root))

    several.run(check, several.size)


def test_calls_with_a_torch_group_or_async_op_go_to_torch(pair):
    @pair.run
    def _():
        expected = outcomes(dist, torch.float32, 1)
        group = current_communicator()
        calls = group.calls
        assert_same(outcomes(od, torch.float32, 1, group=dist.group.WORLD), expected)
        assert_same(outcomes(od, torch.float32, 1, async_op=True), expected)
        assert group.calls == calls


def test_a_config_is_handed_to_torch(pair):
    @pair.run
    def _():
        for name in ("all_reduce", "reduce", "broadcast", "all_gather"):
            with mock.patch.object(dist, name) as torchs:
                getattr(od, name)(None, None, config="the config")
            assert torchs.call_args.kwargs == {"config": "the config"}


def test_strided_tensors_of_any_dtype_at_any_size(pool):
    def check(size):
        rank, last = get_rank(), size - 1
        for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.complex64):
            table = (torch.arange(4 * size).view(4, size) % 3).to(dtype)
            for call, root in ((od.all_gather, rank), (od.gather, 0)):
                out = torch.zeros_like(table)
                columns = list(out.t()) if rank == root else None
                mine = table[:, rank]
                call(*((mine, columns) if call is od.gather else (columns, mine)))
                assert_same(out, table if rank == root else torch.zeros_like(table))
            out = torch.zeros(4, 2, dtype=dtype)
            od.scatter(out[:, 0], list(table.t()) if rank == 0 else None)
            assert_same(out, torch.stack([table[:, rank], torch.zeros(4, dtype=dtype)], 1))
            od.broadcast(out[:, 0], last)
            assert_same(out[:, 0], table[:, last])
            od.all_reduce(out[:, 0])
            assert_same(out[:, 0], (table[:, last] * size).to(dtype))
            assert not out[:, 1].any()

    pool.run(check, pool.size)


def test_reduce_writes_only_on_its_destination(pool):
    def mean():
        x = tensor([2.0 * get_rank()])
        od.reduce(x, dst=0, op=ReduceOp.AVG)
        return x.item()

    assert pool.run(mean) == [pool.size - 1, 2, 4][: pool.size]


def test_autograd_notices_a_filled_tensor(pool):
    def check(size):
        for fill in (
            lambda ws: od.all_gather(ws, torch.ones(2)),
            lambda ws: od.broadcast(ws[0], 0),
            lambda ws: od.scatter(ws[0], own(ws, None)),
        ):
            ws = [torch.ones(2, requires_grad=True) for _ in range(size)]
            y = (ws[0] * ws[0]).sum()
            fill(ws)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                y.backward()

    pool.run(check, pool.size)


def test_a_root_given_twice_rejects_the_call(pair):
    @pair.run
    def _():
        x = tensor([get_rank()])
        if get_rank() == 0:
            with pytest.raises(ValueError, match="give src or group_src, not both"):
                od.broadcast(x, 0, group_src=0)
        with pytest.raises(od.MismatchError, match="after 1 call that raised there"):
            od.broadcast(x, group_src=1)
        od.broadcast(x, group_src=1)
        assert x.item() == 1


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_bad_arguments(pool):
    def check(size):
        x, rank = torch.ones(2), get_rank()
        quantized = torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)
        for kind, message, call, *arguments in [
            (TypeError, "must be a tensor", od.all_reduce, [1.0]),
            (TypeError, "use dist_avg", od.all_reduce, tensor([1]), ReduceOp.AVG),
            (TypeError, "src must be a rank", od.broadcast, x),
            (TypeError, "quantized", od.broadcast, quantized, 0),
            (ValueError, "dst must be a rank from 0", od.reduce, x, -1),
            (ValueError, f"must hold {size} tensors", od.all_gather, [], x),
            (ValueError, "use dist_cat", od.all_gather, [torch.ones(3)] * size, x),
            (ValueError, "overlap", od.all_gather, [torch.ones(1).expand(2)] * size, x),
            (TypeError, "must be a list", od.gather, x, None, rank),
            (TypeError, "must be a list", od.scatter, x, x, rank),
        ]:
            with pytest.raises(kind, match=message) as caught:
                call(*arguments)
            assert caught.type is kind
        if size > 1:
            with pytest.raises(ValueError, match="must be None on this rank"):
                od.gather(x, [x] * size, dst=(rank + 1) % size)
        od.barrier()

    pool.run(check, pool.size)
