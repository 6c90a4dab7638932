"""`avg_grads` on every kind of target and gradient: dense, sparse, missing and overlapping."""

import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn, tensor

import omnidist as od
from omnidist import avg_grads, get_rank
from omnidist.calls import signature
from omnidist.runtime.group import current_communicator
from support.ranks import (
    agreed,
    assert_same,
    defaults,
    grads,
    linux,
    mlp,
    noise,
    own,
    peak_growth_mib,
    python_path,
    scripted,
)


def leaf(grad, like=None):
    param = torch.zeros_like(grad if like is None else like).requires_grad_()
    param.grad = grad
    return param


def fill_grads(model):
    """Fill the gradients so that their mean over the ranks is the number of ranks."""
    for param in model.parameters():
        param.grad = torch.full_like(param, 2 * get_rank() + 1) if param.requires_grad else None


def assert_averaged(model):
    for param in model.parameters():
        mean = torch.full_like(param, od.world_size()) if param.requires_grad else None
        assert_same(param.grad, mean)


@pytest.mark.parametrize("counts", [(6, 6, 6), (3, 8, 1), (5, 0, 2)])
def test_the_mean_is_the_gradient_of_the_whole_batch(pool, counts):
    batches = [noise(rank, count, 4) for rank, count in enumerate(counts[: pool.size])]

    def gradient(batch, average):
        model = mlp(0)
        model(batch).square().mean().backward()
        if average:
            avg_grads(model, len(batch) if len(set(counts)) > 1 else None)
        return grads(model)

    mean = agreed(pool, lambda: gradient(own(*batches), True))
    torch.testing.assert_close(mean, gradient(torch.cat(batches), False))


def test_every_kind_of_target(pool):
    @pool.run
    def _():
        model = mlp(0)
        optimizer = mock.Mock(torch.optim.SGD, param_groups=[{"params": list(model.parameters())}])
        for target in (
            optimizer,
            model.parameters(),
            dict(model.named_parameters()).values(),
            [model[0], (model[2].weight, [model[2].bias])],
            [model, optimizer, model[0].weight],
        ):
            fill_grads(model)
            before = grads(model)
            assert avg_grads(target) is None
            assert_averaged(model)
            assert all(a is b for a, b in zip(before, grads(model), strict=True))
        x = leaf(tensor(2.0 * get_rank() + 2))
        avg_grads(x)
        assert_same(x.grad, tensor(od.world_size() + 1.0))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_unusual_modules(pair):
    class Outside(nn.Module):
        """Keeps its parameters where torch does not look."""

        def __init__(self):
            super().__init__()
            self.hidden = [mlp(0)]

        def parameters(self, recurse=True):
            return self.hidden[0].parameters()

    @pair.run
    def _():
        tied = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        tied[1].weight = tied[0].weight
        layer = nn.Linear(2, 2)
        for model in (
            tied,
            *scripted(0),
            nn.Sequential(mlp(1), *scripted(0)),
            nn.ModuleDict({"some": mlp(0), "none": None}),
            nn.ModuleDict(
                {f"script{index}": each for index, each in enumerate([mlp(1), *scripted(0)])}
            ),
            nn.DataParallel(mlp(0)),
            nn.Sequential(layer, nn.Sequential(layer), nn.LSTM(2, 2)),
            nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
            nn.ParameterList([torch.ones(2), torch.ones(0), torch.ones(())]),
            Outside(),
        ):
            fill_grads(model)
            avg_grads(own(model, model.parameters()))  # which also compares the order
            assert_averaged(model)
            fill_grads(model)
            avg_grads(model)
            assert_averaged(model)


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_lazy_modules(pair):
    @pair.run
    def _():
        model = nn.ModuleList([nn.Linear(1, 1), nn.LazyLinear(1)])
        model[0].bias.grad = own(tensor([4.0]), None)
        avg_grads(model)
        assert model[0].bias.grad.item() == 2
        if get_rank() == 0:
            model[1](torch.ones(3)).sum().backward()
        with pytest.raises(od.MismatchError, match="tensor 2 is"):
            avg_grads(model)
        model[1](torch.ones(3))
        fill_grads(model)
        avg_grads(model)
        assert_averaged(model)


def test_a_model_that_changes_between_calls(pool):
    @pool.run
    def _():
        model = mlp(0)
        for change in (
            lambda: None,
            lambda: setattr(model[0], "weight", nn.Parameter(torch.ones(8, 4))),
            lambda: setattr(model[0].bias, "data", torch.ones(5)),
            lambda: model.append(nn.Linear(2, 3)),
            lambda: model[1].register_parameter("gain", nn.Parameter(torch.ones(()))),
            lambda: model[2].requires_grad_(False),
            model.double,
            lambda: model.__delitem__(0),
            model.bfloat16,
        ):
            change()
            fill_grads(model)
            avg_grads(model)
            assert_averaged(model)


def test_a_missing_gradient_counts_as_zero_unless_all_ranks_miss_it(several):
    def heads():
        gradients = own((6.0, None, None), (None, 60.0, None), (None, None, None))
        params = [leaf(grad and tensor([grad]), torch.ones(1)) for grad in gradients]
        avg_grads(params)
        return [param.grad if param.grad is None else param.grad.item() for param in params]

    assert agreed(several, heads) == [6 / several.size, 60 / several.size, None]


def test_dense_gradients_take_one_exchange_even_if_some_are_missing_on_all_ranks(pair):
    def exchanges():
        model = mlp(0)
        model[2].requires_grad_(False)
        fill_grads(model)
        group = current_communicator()
        before = group.exchanges
        avg_grads(model)
        return group.exchanges - before

    assert agreed(pair, exchanges) == 1


def test_a_rank_of_weight_zero_adds_nothing(pool):
    @pool.run
    def _():
        both = leaf(tensor([own(3.0, math.nan)]))
        idle_only = leaf(own(None, tensor([1.0])), torch.ones(1))
        avg_grads([both, idle_only], weight=own(7, 0))
        assert (both.grad.item(), idle_only.grad) == (3, None)
        avg_grads([both, idle_only], weight=0)
        assert (both.grad, idle_only.grad) == (None, None)


def test_dtypes_and_layouts_are_kept(pool):
    def gradients(scale):
        values = torch.arange(24.0).view(2, 3, 2, 2) * scale
        return [
            values.bfloat16(),
            values.contiguous(memory_format=torch.channels_last),
            values.view(4, 6).double().t(),
            values.half(),
            torch.complex(values, -values),
            tensor(float(scale)),
        ]

    def check(size):
        params = [leaf(grad) for grad in gradients(2 * get_rank() + 1)]
        avg_grads(params)
        for param, mean in zip(params, gradients(size), strict=True):
            assert_same(param.grad, mean)
            assert param.grad.stride() == mean.stride()
        params[1].grad = own(params[1].grad, None)
        avg_grads(params)
        assert params[1].grad.is_contiguous(memory_format=torch.channels_last)

    pool.run(check, pool.size)


def test_float64_is_not_rounded(pair):
    @pair.run
    def _():
        params = [leaf(torch.ones(1)), leaf(tensor([1 + 1e-10, 1e-60], dtype=torch.float64))]
        avg_grads(params)
        assert params[1].grad.tolist() == [1 + 1e-10, 1e-60]


@pytest.mark.parametrize("weights", [(None,) * 3, (1, 3, 0)])
@pytest.mark.parametrize("kinds", ["sss", "s-s", "sd-"])  # sparse, dense or missing
def test_sparse_gradients(pool, kinds, weights):
    kinds, weights = kinds[: pool.size], weights[: pool.size]

    def backward(rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 2, sparse=kinds[rank] == "s"), nn.Linear(2, 1))
        if kinds[rank] != "-":
            model(tensor([1, 1, rank + 2] * (rank + 1))).sum().backward()
        return model

    def average():
        model = backward(get_rank())
        avg_grads(model, own(*weights))
        result = [grad.clone() for grad in grads(model)]
        for _ in range(2):  # The new gradients must do all that autograd's own do.
            model(tensor([0, 5, 6, 7, 8])).sum().backward()
            model.zero_grad(set_to_none=False)
        return result

    shares = [1 if weight is None else weight for weight in weights]
    present = [rank for rank, kind in enumerate(kinds) if kind != "-"]
    results = agreed(pool, average)
    assert results[0].is_sparse == ("d" not in kinds)
    for index, result in enumerate(results):
        total = sum(grads(backward(rank))[index].to_dense() * shares[rank] for rank in present)
        torch.testing.assert_close(result.to_dense(), total / sum(shares))


def test_gradients_that_overlap_are_replaced_by_copies(pool):
    def check(size):
        mine = torch.arange(4.0) * (2 * get_rank() + 1)
        shared = mine.clone()
        views = [shared, own(shared, mine.clone()), shared[1:3], shared[1].expand(3)]
        params = [leaf(view) for view in views]
        avg_grads(params)
        mean = torch.arange(4.0) * size
        assert_same([param.grad for param in params], [mean, mean, mean[1:3], mean[1].expand(3)])
        assert_same(shared, mine)

    pool.run(check, pool.size)


def test_gradients_made_in_inference_mode_or_under_other_defaults_are_ordinary(pair):
    @pair.run
    def _():
        for context in (torch.inference_mode(), defaults(torch.float64, "meta")):
            ones = torch.ones(2)
            shared, sparse = ones.clone(), ones.to_sparse()
            gradients = [own(ones * 2, None), shared, shared, sparse, own(sparse, ones.clone())]
            params = [leaf(grad, ones) for grad in gradients]
            with context:
                avg_grads(params)
            for param in params:
                assert not param.grad.is_inference()
                param.sum().backward()
                assert_same(param.grad.to_dense(), ones * 2)


def test_bad_targets_are_refused(pool):
    @pool.run
    def _():
        model, meta = mlp(0), leaf(torch.ones(1, device="meta"))
        spent = model.parameters()
        avg_grads(spent)
        for call in (avg_grads, od.sync_params, od.avg_params, od.check_synced):
            for kind, message, target in [
                (ValueError, "no tensors", spent),
                (ValueError, "no tensors", nn.Tanh()),
                (TypeError, "set", set(model.parameters())),
                (TypeError, "values", model.state_dict()),
                (TypeError, "holds a str", model.named_parameters()),
                (TypeError, "holds a NoneType", [model, None]),
                (TypeError, "meta", meta),
            ]:
                with pytest.raises(kind, match=message) as caught:
                    call(target)
                assert caught.type is kind and not caught.value.__context__


def test_the_limit_on_tensors(pool):
    @pool.run
    def _():
        params = [leaf(tensor(1.0)) for _ in range(42)]
        with mock.patch.object(signature, "MAX_TENSORS", 41), python_path():
            for call in (avg_grads, od.sync_params, od.avg_params):
                call(params[:41])
                with pytest.raises(ValueError, match="at most 41 tensors, not 42"):
                    call(params)


@pytest.mark.slow
@linux
def test_memory_does_not_grow_with_the_model(trio):
    def growth(layout):
        grad = torch.empty(1024, 1024, 4, 6, memory_format=layout).fill_(2 * get_rank())  # 96 MiB
        param = torch.empty_like(grad).requires_grad_()  # never touched, so it takes no memory
        param.grad = grad
        grown = peak_growth_mib(lambda: avg_grads(param))
        assert grad.min() == grad.max() == 2
        return grown

    for layout in (torch.contiguous_format, torch.channels_last):
        assert max(trio.run(growth, layout)) < 40


@linux
def test_a_groups_segment_is_at_most_4_mib_a_rank(pools):
    def mapped():
        avg_grads(leaf(torch.ones(5 << 20)))
        maps = Path("/proc/self/maps").read_text()
        spans = re.findall(r"^(\w+)-(\w+) .*memfd:omnidist ", maps, re.MULTILINE)
        return max(int(end, 16) - int(start, 16) for start, end in spans)

    for size in (2, 3):
        assert max(pools(size, "shm").run(mapped)) <= size * (4 << 20)


def test_gradients_in_place_of_parameters_are_refused(pool):
    def run():
        x = tensor(1.0, requires_grad=True)
        with pytest.raises(TypeError, match="avg_tensor"):
            avg_grads(torch.autograd.grad(x * x, x))
        avg_grads(x)  # It merely has no gradient yet.
        return x.grad

    assert pool.run(run) == [None] * pool.size
