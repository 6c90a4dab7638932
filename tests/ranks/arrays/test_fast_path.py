"""The fast path (C) gives the same bits as the Python path, and falls back to it when it must."""

import contextlib
import gc
import itertools
import sys
import threading
import weakref
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

import omnidist as od
from omnidist import MismatchError, get_rank, world_size
from omnidist.arrays import fastpath
from omnidist.calls import signature
from omnidist.runtime.group import current_communicator
from support.jobs import wait_until
from support.pools import pool_fixture
from support.ranks import (
    Wrapper,
    agreed,
    assert_same,
    bits,
    grads,
    interrupt_at,
    laid_out,
    mlp,
    noise,
    own,
    python_path,
)

needs_fast_path = pytest.mark.skipif(
    not fastpath.try_collective, reason="needs the C extension and a newer torch"
)

many = pool_fixture(
    *itertools.product([2, 3], ["shm", "gloo"]), (3, "shm+gloo"), (4, "shm"), (5, "shm")
)


@contextlib.contextmanager
def takes(path):
    """Check that the calls in this block end on `path`, which is "fast" or "python"."""
    with mock.patch.object(fastpath, "Call", wraps=fastpath.Call) as frame:
        yield
    assert ("python" if frame.called else "fast") == (path if fastpath.try_collective else "python")


def with_grads(model, seed=0):
    for index, param in enumerate(model.parameters()):
        param.grad = noise(seed + 100 * get_rank() + index, *param.shape, dtype=param.dtype)
    return model


# A tensor is described by its shape and whether it has a gradient, or by the index of an earlier
# tensor that it repeats.
shapes = st.lists(st.sampled_from([1, 2, 3, 37, 0]), max_size=3).map(tuple)
members = st.tuples(shapes, st.booleans()) | st.integers(0, 5)
trees = st.recursive(members, lambda children: st.lists(children, max_size=4), max_leaves=8)


def build(tree, dtype, made):
    module = nn.Module()
    for index, item in enumerate(tree):
        if isinstance(item, list):
            module.add_module(f"m{index}", build(item, dtype, made))
            continue
        if isinstance(item, tuple):
            seed = 1000 * get_rank() + len(made)
            made.append(nn.Parameter(noise(seed, *item[0], dtype=dtype)))
            made[-1].grad = noise(seed + 500, *item[0], dtype=dtype) if item[1] else None
        setattr(module, f"p{index}", made[item % len(made) if isinstance(item, int) else -1])
    return module


@needs_fast_path
@settings(max_examples=15)
@given(
    st.lists(trees, max_size=4),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from(["module", "optimizer", "list", "generator"]),
    st.sampled_from([(None,), (1, 3, 0.1), (2.5,)]),
    st.sampled_from([2, 1500, 70_001]),
)
def test_both_paths_give_the_same_bits(many, tree, dtype, form, weights, length):
    def outcome():
        made = []
        model = build([((length,), True), *tree], dtype, made)
        model.register_buffer("buffer", noise(get_rank(), 3, dtype=dtype))
        optimizer, weight = (
            torch.optim.SGD([{"params": made[:1]}, {"params": made[1:]}]),
            own(*weights),
        )
        target = {
            "module": lambda: model,
            "optimizer": lambda: optimizer,
            "list": lambda: [made[-1], (model, made[0])],
            "generator": lambda: [itertools.chain(model.parameters())],
        }[form]
        x, whole = made[0].detach().clone(), (1000 * made[0]).long()
        results = [od.dist_avg(x, weight), od.dist_avg(x[0].item(), weight), od.dist_min(x)]
        results += [od.dist_avg(whole[0].item(), weight), od.dist_op(whole, "bxor")]
        results += [od.dist_sum(whole[0].item()), od.dist_op(x[1], "product")]
        results += [od.dist_avg(x.numpy()[0], weight), od.dist_max(x[:2].tolist())]
        od.avg_tensor(x, weight)
        od.all_reduce(whole, "max")
        od.avg_grads(target(), weight)
        od.avg_params(target(), weight)
        results += [x, whole, grads(model), [param.detach().clone() for param in made]]
        made[0].data += get_rank()
        od.sync_params(target(), world_size() - 1)
        od.broadcast(half := noise(get_rank(), length).half(), 1)
        return [results, half, made, model.buffer if form in ("module", "list") else None]

    def on_each():
        with takes("fast"):
            first = outcome()
        with python_path(), takes("python"):
            assert bits(outcome()) == bits(first)
        with own(contextlib.nullcontext(), python_path(), contextlib.nullcontext()):
            assert bits(outcome()) == bits(first)
        return bits(first)

    agreed(many, on_each)


@needs_fast_path
@pytest.mark.parametrize("size", [2, 3, 4, 5], ids="shm-{}".format)
def test_narrow_and_mixed_dtypes_and_gathers_give_the_python_paths_bits(pools, size):
    def outcome():
        rank, results = get_rank(), []
        # Every pattern of 16 bits meets others, and its neighbours, whose means are exact ties.
        shuffled = torch.randperm(1 << 16, generator=torch.Generator().manual_seed(rank))
        for dtype, order in itertools.product(
            [torch.half, torch.bfloat16], [shuffled, torch.arange(1 << 16).roll(rank)]
        ):
            values = (order - (1 << 15)).short().view(dtype)
            results += [od.dist_op(values, op) for op in ("avg", "sum", "min", "max", "product")]
            results += [od.dist_avg(values, 1 + rank), od.dist_avg(values[1000:1003])]
        # torch gives a NaN different bits at different places in a tensor.
        results = [each.masked_fill(each.isnan(), torch.nan) for each in results]
        dtypes = torch.float32, torch.bfloat16, torch.float64, torch.half
        model = nn.Sequential(*(mlp(rank).to(dtype) for dtype in dtypes), nn.BatchNorm1d(2))
        model[-1].num_batches_tracked += 1 + rank
        od.avg_grads(with_grads(model), 1 + rank)
        od.avg_params(model)
        results += [grads(model), list(model.state_dict().values())]
        for rows in 1, 1 + rank, 40_000 * (1 + rank % 2):
            results.append(od.dist_cat(noise(rank, rows, 3)))
        mine, items = noise(rank, 70_000), [torch.zeros(70_000) for _ in range(size)]
        results += [od.dist_cat(mine[0]), od.dist_cat(np.arange(rank + 1))]
        od.all_gather(items, mine)
        od.scatter(mine, items[::-1] if rank == 1 else None, 1)
        od.gather(mine, items if rank == size - 1 else None, size - 1)
        return bits([results, mine, items])

    @pools(size, "shm").run
    def _():
        with takes("fast"):
            first = outcome()
        with python_path(), takes("python"):
            assert outcome() == first
        with own(contextlib.nullcontext(), python_path(), contextlib.nullcontext()):
            assert outcome() == first


@pytest.mark.parametrize("path", [contextlib.nullcontext, python_path])
def test_an_interrupt_anywhere_leaves_no_group_busy(path):
    interrupts = 0
    for call, number in itertools.product([od.dist_sum, od.dist_any, od.dist_cat], range(80)):
        with od.alone(), path():
            try:
                with interrupt_at(number):
                    call(torch.ones(1))
            except KeyboardInterrupt:
                interrupts += 1
            assert od.dist_sum(1) == 1
    assert interrupts > 20


def test_ranks_with_unusual_tensors_fall_back_to_the_python_path(several):
    class Subclass(torch.Tensor):
        pass

    @several.run
    def _():
        # Whole numbers add up exactly in any order.
        values = [(100 * noise(rank, 4, 4)).round() for rank in range(world_size())]
        for change in (
            lambda x: x.as_subclass(own(Subclass, torch.Tensor)),
            lambda x: laid_out(x, own("reversed", "plain")),
            lambda x: laid_out(x, own("plain", "stepped")),
            lambda x: own((-x)._neg_view(), x),
            lambda x: torch.complex(x[0, 0], -x[0, 0]).conj().imag,
            lambda x: own(torch.complex(x, -x).conj(), torch.complex(x, x)),
        ):
            tensor = change(values[get_rank()].clone())
            expected = sum(change(each.clone()) for each in values)
            with takes("python"):
                assert (od.dist_sum(tensor) == expected).all()
            with takes("python"):
                od.all_reduce(tensor)
            assert (tensor == expected).all()
            with takes("python"):
                od.broadcast(tensor := change(values[get_rank()].clone()), 1)
            assert (tensor == change(values[1].clone())).all()
        wrapped = Wrapper(values[get_rank()].clone())
        od.all_reduce(own(wrapped, wrapped.inner))
        assert_same(wrapped.inner, sum(values))


def shrunk(tensor, length):
    tensor.untyped_storage().resize_(length)
    return tensor


def as_gradient(tensor):
    param = torch.zeros(4, requires_grad=True)
    param.grad = torch.zeros(4)
    with mock.patch.object(torch.Tensor, "grad", property(lambda _: tensor), create=True):
        od.avg_grads(param)


def test_tensors_without_values_are_refused(pool):
    @pool.run
    def _():
        with FakeTensorMode():
            fake = torch.ones(4)
        calls = [od.avg_tensor, od.dist_sum, od.dist_cat, od.sync_params, od.avg_params]
        calls += [as_gradient, od.dist_statistics_scalar, lambda x: od.broadcast(x, 0)]
        calls += [lambda x: od.all_gather([x] * world_size(), x), lambda x: od.reduce(x, 0)]
        for call in calls:
            for tensor in (
                fake,
                shrunk(torch.ones(4), 0),
                shrunk(torch.ones(8)[4:], 0),
                shrunk(torch.ones(8)[4:], 16),
                torch._to_functional_tensor(torch.ones(4)),
            ):
                with pytest.raises(TypeError, match="no values in memory"):
                    call(tensor)
            with pytest.raises(TypeError, match="meta"):
                call(torch.ones(4, device="meta"))
            for transform, shape in (torch.func.functionalize, 4), (torch.vmap, (2, 4)):
                with pytest.raises(TypeError, match="vmap or functionalize"):
                    transform(call)(torch.ones(shape))
        assert od.dist_sum(1) == world_size()


def test_tensors_without_strides_are_refused(pair):
    @pair.run
    def _():
        for odd in torch.ones(2, 2).to_sparse(), torch.ones(2, 2).to_sparse_csr():
            with pytest.raises(TypeError, match="dense"):
                od.avg_tensor(odd)
        nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], requires_grad=True)
        torch.nested.to_padded_tensor(nested, 0).sum().backward()
        with pytest.raises(TypeError, match="nested"):
            od.avg_grads(nested)


def test_autograds_zero_tensor_is_reduced_like_any_gradient(pair):
    def run():
        x = torch.ones(3, requires_grad=True)
        own(x.sgn(), 2 * x).sum().backward()
        total = od.dist_sum(x.grad)
        od.avg_grads(x)
        return total, x.grad

    assert_same(agreed(pair, run), (torch.full([3], 2.0), torch.ones(3)))


def test_shapes_dtypes_and_options_are_compared(pair):
    @pair.run
    def _():
        for call, *arguments in (
            (od.avg_tensor, torch.ones(own((2, 3), (3, 2)))),
            (od.avg_tensor, torch.ones(2), own(None, 1)),
            (own(od.dist_min, od.dist_max), 1.0),
            (od.all_reduce, torch.ones(2), own("sum", "max")),
            (od.all_reduce, torch.ones(2, dtype=own(torch.int64, torch.float64))),
            (od.broadcast, torch.ones(2, dtype=own(torch.half, torch.bfloat16)), 0),
            (od.broadcast, torch.ones(2), own(0, 1)),
            (od.sync_params, own([x := torch.ones(2), x], [x, x.clone()])),
        ):
            with pytest.raises(MismatchError):
                call(*arguments)


def test_gradients_that_overlap_are_averaged_once(pair):
    @pair.run
    def _():
        params = [torch.zeros(4, requires_grad=True) for _ in range(2)]
        for second, path in (slice(4, 8), "fast"), (slice(2, 6), "python"), (slice(4), "python"):
            flat = torch.arange(8.0) * (1 + 2 * get_rank())
            params[0].grad, params[1].grad = flat[:4], flat[second]
            with takes(path):
                od.avg_grads(params)
            assert_same(params[0].grad, 2 * torch.arange(4.0))
            assert_same(params[1].grad, 2 * torch.arange(8.0)[second])
        assert params[0].grad.untyped_storage() is not params[1].grad.untyped_storage()


def test_a_modules_overrides_and_order_of_parameters_are_respected(pair):
    class Hidden(nn.Linear):
        def named_modules(self, *args, **kwargs):
            return iter(())

    @pair.run
    def _():
        hidden = with_grads(Hidden(1, 1).requires_grad_(False))
        hidden.weight.grad = torch.full((1, 1), own(1.0, 3.0))
        od.avg_grads(nn.Sequential(with_grads(mlp(0)), hidden))
        assert hidden.weight.grad == own(1, 3)

        looped = with_grads(mlp(0))
        looped.add_module("itself", looped)
        od.avg_grads(looped)
        od.check_synced(grads(looped))

        moved = with_grads(nn.Linear(1, 1))
        moved._parameters = OrderedDict(moved._parameters)
        moved._parameters.move_to_end(own("weight", "bias"))
        with pytest.raises(MismatchError, match="the same names in another order"):
            od.avg_grads(moved)


@needs_fast_path
def test_a_module_that_is_emptied_while_it_is_read_stays_in_memory(pair):
    class Emptying(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.untyped_storage:
                seen.append(args[0])
            if len(seen) == 2 and len(model):
                seen[0].data = torch.empty(0)  # This would free its storage, if nobody held it.
                model._modules.clear()
                gc.collect()
            return func(*args, **(kwargs or {}))

    seen, model = [], nn.Sequential()

    @pair.run
    def _():
        model.extend(with_grads(nn.Linear(512, 512)) for _ in range(2))
        last = model[1].bias.grad.fill_(own(1, 3))
        with takes("fast"), Emptying():
            od.avg_grads(model)
        assert not len(model) and (last == 2).all()


def test_a_module_that_another_thread_changes_crashes_nothing():
    model, done = nn.ModuleDict({"kept": with_grads(mlp(0))}), threading.Event()

    def meddle():
        while not done.is_set():
            model["other"] = with_grads(nn.Linear(64, 64))
            model["other"].weight.grad.data = torch.ones(64, 64)
            # torch frees a gradient before it clears `.grad`, and lets other threads run between.
            # Any reader of `.grad` could crash then, so the last reference goes afterwards.
            removed, model["other"].bias.grad = model["other"].bias.grad, None
            del removed, model["other"]

    before, interval = [grad.clone() for grad in grads(model)], sys.getswitchinterval()
    thread = threading.Thread(target=meddle)
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        for _ in range(3000):
            with contextlib.suppress(RuntimeError):  # Python raises it if a dict changes size.
                od.avg_grads(model)
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert_same(grads(model), before)


@pytest.mark.parametrize("path", [contextlib.nullcontext, python_path])
def test_a_module_that_is_converted_during_the_wait_crashes_nothing(pair, path, tmp_path):
    @pair.run
    def _():
        model, group = nn.Linear(3000, 3000, bias=False), current_communicator()
        model.weight.grad = torch.ones_like(model.weight)  # so large that freeing unmaps it
        if get_rank() == 0:
            wait_until((tmp_path / "converted").exists, 30)

        def convert():
            model.half()
            (tmp_path / "converted").touch()

        with path(), mock.patch.object(type(group.waiter(0)), "poll", lambda _: convert()):
            od.avg_grads(model)
        assert model.weight.grad.eq(1).all()


def test_a_refused_call_under_a_transform_spoils_no_later_one(pair):
    @pair.run
    def _():
        od.avg_tensor(torch.ones(5).half())
        x = torch.full([7], own(1.0, 3.0)).half()
        with contextlib.suppress(TypeError):
            torch.func.grad(lambda y: od.avg_tensor(x) or y)(torch.tensor(1.0))
        od.avg_tensor(x)
        assert x.eq(2).all()


def test_a_call_keeps_no_reference_to_its_arguments_or_result(pair):
    @pair.run
    def _():
        model, number = with_grads(mlp(0)), float(np.float32(0.1))
        model[0].bias.grad = laid_out(model[0].bias.grad, own("plain", "stepped"))
        tracked = [model, model[0]._parameters, model[0].weight.grad.untyped_storage(), number]
        tracked += [*model.parameters(), *grads(model)]
        counts = list(map(sys.getrefcount, tracked))
        for call in od.avg_grads, od.avg_params, od.sync_params:
            call(model)
        results = [weakref.ref(od.dist_sum(each)) for each in (number, model[0].weight)]
        gc.collect()
        assert list(map(sys.getrefcount, tracked)) == counts
        assert [result() for result in results] == [None, None]


@pytest.mark.slow
def test_the_limit_on_tensors_is_the_same_on_both_paths():
    tensors = torch.zeros(signature.MAX_TENSORS + 1).unbind()
    with takes("fast"):
        od.sync_params(tensors[1:])
    with pytest.raises(ValueError, match="at most 100000 tensors"):
        od.sync_params(tensors)


def test_a_profile_measures_the_fast_path(pair):
    @pair.run
    def _():
        with od.profile() as result, takes("fast"):
            od.avg_tensor(torch.ones(5))
            od.dist_avg(1.0)
        rows = [(row.name, row.calls, row.bytes) for row in result.rows]
        assert rows == [("avg_tensor", 1, 20), ("dist_avg", 1, 8)] * 2


@pytest.mark.slow
def test_every_call_is_a_graph_break_under_compile(pools):
    def step(x, model):
        y = 2 * x
        od.avg_tensor(first := y[:1].clone())
        od.all_reduce(first)
        od.broadcast(first, 1)
        od.barrier()
        for call in od.avg_grads, od.avg_params, od.sync_params, od.check_synced:
            call(model)
        od.all_gather(parts := [torch.empty(1), torch.empty(1)], y[:1])
        values = [od.dist_sum(y[0]), od.dist_avg(1.0), od.dist_min(y[0]), od.dist_max(y[0])]
        values += [od.dist_op(y[0], "product"), od.dist_statistics_scalar(y)[0], *parts]
        values += [od.reduce_metrics({"y": y})["y"].sum, od.reduce(first.clone(), 0)]
        flags = od.dist_any(True), od.broadcast_object(1), od.all_gather_object(2)
        return od.dist_cat(y) + first, values, flags

    def clash(x):
        return own(od.dist_sum, od.dist_cat)(x + 1)

    @pools(2, "shm").run
    def _():
        compiled, model = torch.compile(step, backend="eager"), with_grads(mlp(0))
        with mock.patch.object(torch._dynamo.convert_frame.log, "warning") as complain:
            for length in 2, 3, 5:
                x = torch.arange(1.0, length + get_rank()) + get_rank()
                assert bits(compiled(x, model)) == bits(step(x, model))
        assert not complain.called, complain.call_args
        with pytest.raises(MismatchError, match=r"at \S*test_fast_path.py"):
            torch.compile(clash, backend="eager")(torch.ones(1))
        torch._dynamo.reset()
