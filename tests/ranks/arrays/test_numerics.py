"""No wrong value goes unnoticed: at a dtype's limits, in torch's modes, or in hidden state."""

import contextlib
import math
import statistics
import struct
import threading
import warnings
from collections import deque
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn, tensor

import omnidist as od
from omnidist import DesyncError, OmnidistError, get_rank, world_size
from omnidist.calls import serialize
from support.ranks import (
    agreed,
    assert_same,
    bits,
    laid_out,
    linux,
    mlp,
    noise,
    own,
    peak_growth_mib,
    python_path,
)

INF, NAN = math.inf, math.nan
FLOATS = torch.float32, torch.float64
OPERATIONS = "sum", "avg", "min", "max", "product"


def on_both_paths(pool, fn):
    """Check that `fn` gives the same bits on all ranks and both paths, and return its result."""

    def twice():
        first = fn()
        with python_path():
            assert bits(fn()) == bits(first)
        return first

    return agreed(pool, twice)


def make_fx(fn, **options):
    # This import takes seconds, and few pools need it.
    from torch.fx.experimental import proxy_tensor

    return proxy_tensor.make_fx(fn, **options)


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        self.call(x)
        return x + 1


TRACERS = {
    "fx": lambda module, x: torch.fx.symbolic_trace(module),
    "make_fx": lambda module, x: make_fx(module)(x),
    "make_fx-fake": lambda module, x: make_fx(module, tracing_mode="fake")(x),
    "make_fx-pre_dispatch": lambda module, x: make_fx(module, pre_dispatch=True)(x),
    "export": lambda module, x: torch.export.export(module, (x,), strict=False),
}
if hasattr(torch.jit, "trace"):
    TRACERS["jit"] = torch.jit.trace
    TRACERS["jit-function"] = lambda module, x: torch.jit.trace(lambda y: module.call(y) or y, x)


def refuses_every_call(tracer):
    model, rms, x = mlp(0), od.RunningMeanStd(), torch.ones(2)
    model(torch.ones(4)).sum().backward()
    optimizer, parts = torch.optim.SGD(model.parameters()), [x.clone() for _ in range(world_size())]
    calls = [od.dist_sum, od.dist_cat, od.avg_tensor, od.all_reduce, od.dist_statistics_scalar]
    calls += [lambda y: od.broadcast(y, 0), lambda y: od.all_gather(parts, y)]
    calls += [lambda y: od.reduce(y, 0), od.gather, od.scatter]
    untraced = [(od.dist_avg, 1.0), (od.dist_max, x), (od.dist_any, True), (od.barrier,)]
    untraced += [(od.broadcast_object, 1), (od.all_gather_object, 1), (od.reduce_metrics, {})]
    untraced += [(od.avg_grads, model), (od.avg_params, model), (od.sync_params, model)]
    untraced += [(od.check_synced, model), (od.sync_optimizer, optimizer), (rms.sync,)]
    untraced += [(iter, od.Rollout(1)), (od.profile().__enter__,), (od.should_stop,)]
    calls += [lambda _, each=each: each[0](*each[1:]) for each in untraced]

    def try_all(y):
        if tracer == "export" and not torch.fx._symbolic_trace.is_fx_tracing():
            return  # Older torch releases first run the module without tracing it.
        for call in calls:
            with pytest.raises(OmnidistError, match="while torch traces"):
                call(y)
        od.barrier()

    for path in contextlib.nullcontext, python_path:
        with path(), pytest.raises(OmnidistError, match="while torch traces"):
            TRACERS[tracer](Calling(try_all), x)
    assert od.dist_sum(1) == world_size()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_refuses_every_collective(pools, tracer):
    refuses_every_call(tracer)
    pools(2, "shm").run(refuses_every_call, tracer)


def test_a_call_that_only_one_rank_traces_pairs_with_no_later_one(pools):
    @pools(2, "shm").run
    def _():
        if get_rank() == 0:
            with pytest.raises(OmnidistError, match="traces"):
                make_fx(od.dist_sum)(torch.ones(1))
        with pytest.raises(od.MismatchError, match="1 call that raised"):
            od.dist_sum(torch.ones(1))


@pytest.mark.parametrize("tracer", ["fx", "make_fx"])
def test_another_threads_trace_refuses_nothing(tracer):
    sums = []

    def meanwhile(_):
        thread = threading.Thread(target=lambda: sums.extend([od.dist_sum(2), od.dist_any(True)]))
        thread.start()
        thread.join(30)

    TRACERS[tracer](Calling(meanwhile), torch.ones(1))
    assert sums == [2, True]


@pytest.mark.slow
def test_a_trace_keeps_a_collective_inside_a_custom_operator(pools):
    @pools(2, "shm").run
    def _():
        library = torch.library.Library("omnidist_test", "DEF")
        library.define("total(Tensor x) -> Tensor")
        library.impl("total", od.dist_sum, "CPU")
        torch.compile(torch.neg, backend="eager")(torch.ones(1))  # This patches fx for good.
        traced = make_fx(lambda x: torch.ops.omnidist_test.total(x))(torch.ones(1))
        assert traced(tensor([own(3.0, 4.0)])) == 7


@pytest.mark.parametrize("weights", [(None,), (3, 7, 0.1)])
def test_a_mean_of_the_largest_numbers_does_not_overflow(several, weights):
    def columns(dtype, rank):
        most = torch.finfo(dtype).max
        values = [-most, most, most / (1 + rank), most * (-1) ** rank, 1 + rank]
        return tensor([*values, [most, -INF][rank == size - 1]], dtype=dtype)

    def means():
        results = []
        for dtype in (*FLOATS, torch.bfloat16):
            # less than one block; then whole blocks, which are reduced in slices
            for repeats in 1, 6001:
                x = columns(dtype, get_rank()).repeat(repeats)
                mean = od.dist_avg(x, own(*weights))
                assert_same(mean, mean[:6].repeat(repeats))
            param = nn.Parameter(x[:66].clone())
            param.grad = x[:66].clone()
            sparse = nn.Parameter(torch.zeros_like(param))
            sparse.grad = x[:66].to_sparse()
            od.avg_grads(param, own(*weights))
            od.avg_grads(sparse, own(*weights))
            od.avg_params(param, own(*weights))
            results.append([mean[:6], param.grad[:6], sparse.grad.to_dense()[:6], param.data[:6]])
        return results

    size = several.size
    shares = [Fraction(weights[min(r, len(weights) - 1)] or 1) for r in range(several.size)]
    for results in on_both_paths(several, means):
        dtype = results[0].dtype
        rows = [columns(dtype, rank)[:5].tolist() for rank in range(several.size)]
        exact = [
            float(sum(Fraction(x) * w for x, w in zip(column, shares, strict=True)) / sum(shares))
            for column in zip(*rows, strict=True)
        ]
        for result in results:
            assert result.tolist() == pytest.approx([*exact, -INF], rel=8 * torch.finfo(dtype).eps)
            if weights == (None,):
                assert result[0] == torch.finfo(dtype).min


def test_a_mean_is_the_same_in_a_block_with_an_infinity(several):
    def run():
        x = noise(get_rank(), 200)
        expected = od.dist_avg(x, own(1, 3, 0.1))
        x[::50] = expected[::50] = INF
        return od.dist_avg(x, own(1, 3, 0.1)), expected

    assert_same(*on_both_paths(several, run))


def test_nans_and_zeros_of_either_sign_give_the_same_bits_everywhere(pools):
    def reduced():
        odd = struct.unpack("<d", struct.pack("<Q", 0xFFFC_0000_0000_0000))[0]
        results = []
        for dtype in (*FLOATS, torch.half, torch.bfloat16):
            values = own([NAN, odd, 1, INF, 0.0, -0.0], [-NAN, NAN, odd, -INF, -0.0, 0.0])
            for repeats in 1, 13, 1001:
                x = tensor(values, dtype=dtype).repeat(repeats)
                results += [od.dist_op(x, operation) for operation in OPERATIONS]
                od.avg_params(x := laid_out(x, own("stepped", "plain")))
                results.append(x)
        return results, od.dist_statistics_scalar([own(NAN, odd)], True)

    by_shm, by_gloo = (on_both_paths(pools(2, name), reduced) for name in ("shm", "gloo"))
    assert bits(by_shm) == bits(by_gloo)
    for result in by_shm[0]:
        nans = result[result.isnan()]
        assert len(nans) >= len(result) / 2 and bits(nans) == bits(torch.full_like(nans, NAN))
    assert bits(by_shm[1]) == bits([np.float64(NAN)] * 4)


def test_a_rank_that_flushes_denormals_gets_the_others_bits(several):
    def results(flushes):
        tiny = torch.full([2000], 2.0**-140) * (get_rank() + 1)
        sparse = tiny.to_sparse()
        if not torch.set_flush_denormal(flushes and get_rank() == 0):
            return None
        try:
            found = [od.dist_op(x, operation) for x in (tiny[:3], tiny) for operation in OPERATIONS]
            found += [od.dist_avg(1e-310), od.dist_statistics_scalar(tiny, True)]
            od.avg_params(sparse)
            # The rank's own setting is still in force.
            assert (tiny[0] * 1 == 0) == (flushes and get_rank() == 0)
        finally:
            torch.set_flush_denormal(False)
        return [*found, sparse]

    if (found := on_both_paths(several, lambda: results(True))) is None:
        pytest.skip("this processor cannot flush")
    assert found[1][0] == 2.0**-140 * (several.size + 1) / 2
    assert bits(found) == bits(agreed(several, results, False))


@pytest.mark.parametrize(
    "parts",
    [
        ([1e200], [2e200]),
        ([1e200, -3e200, 1.0], [2e200, 5e199]),
        ([1e-200, 2e-200], [4e-200]),
        ([1e308, 1.7e308], [1.5e308]),
        ([-1.7e308], [1.7e308, 1e308]),
        ([1e-200, 3e-200], [1.0, 2.0]),
        ([1e300, 1e300], [1e-300]),
    ],
)
def test_statistics_of_huge_and_tiny_values(pools, parts):
    def run():
        summary = od.reduce_metrics({"x": own(*parts)})["x"]
        found = od.dist_statistics_scalar(own(*parts), True)
        assert found == (summary.mean, summary.std, summary.min, summary.max)
        return found

    values = [value for part in parts for value in part]
    unit = Fraction(max(map(abs, values)))
    exact = [Fraction(value) / unit for value in values]
    mean, std = float(statistics.mean(exact) * unit), float(unit) * statistics.pstdev(exact)
    found = agreed(pools(2, "shm"), run)
    assert found[:2] == pytest.approx((mean, std), rel=1e-14, abs=0)
    assert found[2:] == (min(values), max(values))


def test_integers_that_would_be_rounded_are_refused():
    large = 2**63 + 1
    for value in (
        [np.uint64(large), np.uint64(1)],
        [np.array(large, np.uint64), 1],
        [tensor(large, dtype=torch.uint64), -1],
        [np.array([large], np.uint64), [1]],
        [large, 1],
    ):
        with pytest.raises(ValueError, match="must fit in int64"):
            od.dist_max(value)
    assert od.dist_max([np.uint64(large - 2), np.int8(-1)]).tolist() == [large - 2, -1]


def test_metrics_merge_lists_of_any_shape(pair):
    array = np.array([1.0, 2.0])
    ragged = [0.5, array], [array, 0.5], [[1, 2], [0.5]], deque([tensor(0.5), [[], tensor([1, 2])]])
    found = agreed(pair, lambda: od.reduce_metrics({str(i): x for i, x in enumerate(ragged)}))
    for summary in found.values():
        assert (summary.count, summary.sum, summary.min, summary.max) == (6, 7, 0.5, 2)
        assert summary.std == pytest.approx(np.std([0.5, 1, 2]))


def test_the_imaginary_part_of_a_conjugate_is_averaged_in_place(pair):
    def run():
        parts = [torch.full(shape, own(1 + 2j, 3 + 6j)).conj().imag for shape in ((), (1,), (3,))]
        for part in parts:
            od.avg_tensor(part)
        return [part.tolist() for part in parts]

    assert on_both_paths(pair, run) == [-4, [-4], [-4] * 3]


def test_averaging_before_unscaling_makes_all_ranks_skip_together(pair):
    def run():
        weight = nn.Parameter(torch.zeros(1))
        optimizer, scaler = torch.optim.SGD([weight], 1), torch.amp.GradScaler("cpu", 1024)
        history = []
        for slope in own([1, 1], [INF, 3]):
            optimizer.zero_grad()
            scaler.scale((weight * slope).sum()).backward()
            od.avg_grads(optimizer)
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            history.append((weight.item(), scaler.get_scale()))
        return history

    assert on_both_paths(pair, run) == [(0, 512), (-2, 512)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.ao, "quantization"), reason="torch has dropped it")
def test_quantized_layers_are_refused(pair):
    @pair.run
    def _():
        torch.manual_seed(get_rank())
        layers = nn.Linear(2, 2), nn.LSTM(2, 2), nn.GRUCell(2, 2)
        quantize = torch.ao.quantization.quantize_dynamic
        models = [quantize(nn.Sequential(layer, nn.LayerNorm(2))) for layer in layers]
        if "jit" in TRACERS:
            models.append(torch.jit.trace(models[0], torch.ones(1, 2)))
        for model in models:
            for call in od.sync_params, od.avg_params, od.check_synced:
                for path in contextlib.nullcontext, python_path:
                    with path(), pytest.raises(TypeError, match=r"'0\..* holds quantized weights"):
                        call(model)
            od.sync_params(model.parameters())


class Keeping(nn.Linear):
    def __init__(self, extra):
        super().__init__(1, 1)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_check_synced_reports_extra_state_that_differs(pair):
    @pair.run
    def _():
        rank = get_rank()
        extras = rank, {"x": [tensor([rank])]}, np.array([rank]), {rank}, deque([rank])
        for extra in *extras, set() if rank else {}:
            model = nn.Sequential(Keeping(extra))
            od.sync_params(model)
            with pytest.raises(DesyncError, match=r"'0._extra_state' differs .* 0 and rank 1"):
                od.check_synced(model)
            model.load_state_dict(od.broadcast_object(model.state_dict()))
            od.check_synced(model)

        square, pair = torch.arange(4.0).view(2, 2), [1, 2]
        model[0].extra = own(
            {"a": square, "b": {0, 8}, "c": [pair, pair], "d": square.numpy()},
            {"d": np.asfortranarray(square), "c": [pair, [1, 2]], "b": {8} | {0}}
            | {"a": square.T.contiguous().T},
        )
        od.check_synced(own(model, nn.Sequential(model)))
        pair.append(pair)
        for model[0].extra in threading.Lock(), pair:
            with pytest.raises(TypeError, match="cannot be compared"):
                od.check_synced(model)


def test_check_synced_tells_optimizers_apart(pair):
    @pair.run
    def _():
        params = list(mlp(0).parameters())
        counting, split = torch.optim.SGD(params), own(1, 2)
        counting.state[params[1]]["step"] = get_rank()
        for optimizer, name in (
            (own(torch.optim.SGD, torch.optim.Adam)(params), "class"),
            (counting, "'step' of parameter 1"),
        ):
            with pytest.raises(DesyncError, match=f"the optimizer's {name}"):
                od.check_synced(optimizer)
        for optimizer, name in (
            (torch.optim.Adam(params, own(0.1, 0.2)), "'lr' of group 0"),
            (torch.optim.SGD([{"params": params[:split]}, {"params": params[split:]}]), "size"),
        ):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                od.check_synced(optimizer)
            assert [name in str(each.message) for each in caught] == own([True], [])
        od.check_synced(torch.optim.SGD([{"params": params, "schedule": lambda: 1}]))


class Counted:
    pickled = 0

    def __reduce__(self):
        Counted.pickled += 1
        return bytes, (bytes(100_000),)


def test_pickling_stops_as_the_limit_is_passed():
    Counted.pickled = 0
    with mock.patch.object(serialize, "MAX_OBJECT_BYTES", 10**6), pytest.raises(ValueError):
        od.all_gather_object([Counted() for _ in range(100)])
    assert Counted.pickled == 10


@linux
def test_an_object_of_2_gib_is_refused_without_a_copy(pools):
    @pools(2, "shm").run
    def _():
        def refuse():
            for obj in bytes(2 << 30), {"x": [bytes(2 << 30)]}:  # Their pages are not touched.
                with pytest.raises(ValueError, match="at most 1073741824 bytes"):
                    od.all_gather_object(obj)

        assert peak_growth_mib(refuse) < 50
