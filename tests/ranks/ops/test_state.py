"""`sync_params`, `avg_params`, `sync_optimizer` and `check_synced`."""

import contextlib
import copy
import math
from itertools import permutations, product

import pytest
import torch
from torch import nn, tensor

import omnidist as od
from omnidist import DesyncError, get_rank
from support.ranks import agreed, assert_same, defaults, mlp, noise, own, python_path, scripted


def trained(seed):
    """Return a model with buffers of several dtypes and layouts, all of which depend on `seed`."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    model.to(memory_format=torch.channels_last if seed else torch.contiguous_format)
    for _ in range(seed + 1):
        model(torch.randn(4, 2, 3, 3))
    model.register_buffer("mask", torch.arange(3) == seed)
    model.register_buffer("scale", torch.randn(2, dtype=torch.float64), persistent=False)
    model.register_buffer("graph", (torch.eye(3).roll(seed, 0) * (seed + 1)).to_sparse())
    return model


def state(model):
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: value.detach().clone() for name, value in named}


def step(model, optimizer, seed):
    def closure():
        optimizer.zero_grad()
        loss = sum((p * noise(seed, *p.shape) - 1).square().sum() for p in model.parameters())
        loss.backward()
        return loss

    optimizer.step(closure)


def test_sync_params_copies_parameters_and_buffers(pool):
    def synced(src):
        model = trained(get_rank())
        addresses = [param.data_ptr() for param in model.parameters()]
        od.sync_params(model, src=src)
        od.check_synced(model)
        assert addresses == [param.data_ptr() for param in model.parameters()]
        return state(model)

    for src in {0, pool.size - 1}:
        original = pool.run(lambda: state(trained(get_rank())))[src]
        assert_same(agreed(pool, synced, src), original)


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize("path", [contextlib.nullcontext, python_path])
def test_sparse_tensors_are_copied_and_compared_whatever_their_entries(pair, path):
    @pair.run
    def _():
        values = torch.eye(4), torch.ones(4, 4), torch.zeros(4, 4)
        for layout, dtype, (source, other) in product(
            (torch.Tensor.to_sparse, lambda x: x.to_sparse(1), torch.Tensor.to_sparse_csr),
            (torch.float32, torch.bfloat16, torch.int16),
            permutations(values, 2),
        ):
            sparse = layout(own(source, other).to(dtype))
            with path():
                with pytest.raises(DesyncError):
                    od.check_synced(sparse)
                od.sync_params(sparse)
                od.check_synced(sparse)
            assert_same(sparse.to_dense(), source.to(dtype))


@pytest.mark.parametrize("weights", [(None,) * 3, (1, 0, 3)])
def test_avg_params_averages_floats_and_copies_the_rest(pool, weights):
    def averaged():
        model = trained(get_rank())
        od.avg_params(model, own(*weights))
        return state(model)

    states = [state(trained(rank)) for rank in range(pool.size)]
    shares = [1 if weight is None else weight for weight in weights[: pool.size]]
    for name, result in agreed(pool, averaged).items():
        values = [each[name].to_dense() for each in states]
        mean = sum(value * share for value, share in zip(values, shares, strict=True)) / sum(shares)
        expected = mean if result.is_floating_point() else values[0]
        torch.testing.assert_close(result.to_dense(), expected)


def test_avg_params_leaves_equal_values_exactly_as_they_are(trio):
    @trio.run
    def _():
        for weight in (None, own(0.1, 0.7, 5)):
            for count in (100, 50_000):
                same = noise(0, count)
                same[:3] = tensor([3e38, -math.inf, 1e-45])
                x = torch.cat([same, tensor([own(1.0, 2.0)])])
                od.avg_params(x, weight)
                assert_same(x[:-1], same)
                assert 1 < x[-1] < 2


def test_avg_params_changes_nothing_if_all_weights_are_zero(pool):
    @pool.run
    def _():
        model = trained(get_rank())
        od.avg_params(model, weight=0)
        assert_same(state(model), state(trained(get_rank())))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tied_scripted_and_wrapped_modules(pair):
    def models(seed):
        tied = mlp(seed).append(nn.Linear(8, 2))
        tied[3].weight = tied[2].weight
        return [tied, *scripted(seed), nn.DataParallel(mlp(seed))]

    @pair.run
    def _():
        ours, firsts = models(get_rank()), models(0)
        od.sync_params(model for model in [*ours, ours[0]])
        od.avg_params(ours)
        assert_same(list(map(state, ours)), list(map(state, firsts)))


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_what_cannot_be_written_is_refused(pool):
    @pool.run
    def _():
        x = noise(get_rank(), 4)
        for call in (od.sync_params, od.avg_params):
            with pytest.raises(ValueError, match="'weight' is uninitialised"):
                call(nn.LazyLinear(2))
            for target in ([x[:3], x[2:]], [x, tensor(1).expand(2)]):
                with pytest.raises(ValueError, match="overlap"):
                    call(target)
        assert_same(x, noise(get_rank(), 4))
        with pytest.raises(TypeError, match="must be an Optimizer"):
            od.sync_optimizer(mlp(0))


OPTIMIZERS = {
    "adam": lambda params, lr: torch.optim.Adam(params, lr, amsgrad=True),
    "fused": lambda params, lr: torch.optim.Adam(params, lr, fused=True),
    "tensor-lr": lambda params, lr: torch.optim.SGD(params, tensor(lr), momentum=0.9),
    "lbfgs": lambda params, lr: torch.optim.LBFGS(params, lr, max_iter=3),
}


def test_after_sync_optimizer_all_ranks_step_as_its_source_would(pool):
    def continued(name, src, sync):
        torch.manual_seed(0)
        model = nn.Conv2d(2, 3, 2)
        if name != "lbfgs":  # which needs contiguous parameters
            model.to(memory_format=torch.channels_last)
        is_source = not sync or get_rank() == src
        optimizer = OPTIMIZERS[name](model.parameters(), 0.1 if is_source else 0.5)
        if is_source or get_rank() == 1:  # The others have no state yet.
            step(model, optimizer, 0 if is_source else 9)
        if sync:
            od.sync_params(optimizer, src)
            od.sync_optimizer(optimizer, src)
        step(model, optimizer, 1)
        if sync:
            od.check_synced(optimizer)
        return state(model)

    @pool.run
    def _():
        for name in OPTIMIZERS:
            src = od.world_size() - 1
            assert_same(continued(name, src, True), continued(name, src, False))


def test_sync_optimizer_copies_exactly_what_its_source_has(pair):
    def build(rank):
        params = [nn.Parameter(torch.ones(2, dtype=torch.bfloat16)) for _ in range(2)]
        groups = [{"params": params[:1], f"only_{rank}": 1}, {"params": params[1:], "lr": rank}]
        optimizer = torch.optim.SGD(groups, lr=0.1)
        sparse = noise(rank, 3).to_sparse()
        optimizer.state[params[rank]] = {"master": noise(rank, 2), "step": 7, "sparse": sparse}
        return optimizer

    @pair.run
    def _():
        expected = copy.deepcopy(build(0).state_dict())
        for context in (torch.inference_mode(), defaults(torch.float64, "meta")):
            optimizer = build(get_rank())
            with context:
                od.sync_optimizer(optimizer)
            synced = optimizer.state_dict()
            assert synced["param_groups"] == expected["param_groups"]
            assert_same(synced["state"], expected["state"])
            assert not synced["state"][0]["master"].is_inference()
        optimizer.param_groups[0]["schedule"] = lambda: None
        with pytest.raises(TypeError, match="cannot be pickled"):
            od.sync_optimizer(optimizer, src=get_rank())


def test_check_synced_names_the_first_tensor_that_differs_and_the_ranks(trio):
    @trio.run
    def _():
        model = trained(0)
        model.scale[0] = math.nan
        od.check_synced(model)
        if get_rank() == 1:
            model[1].num_batches_tracked += 1
        with pytest.raises(DesyncError, match=r"'1.num_batches_tracked' .* ranks 0, 2 and rank 1"):
            od.check_synced(model)
        if get_rank() == 2:
            model[0].bias.data.view(torch.int32)[-1] ^= 1
        with pytest.raises(DesyncError, match=r"'0.bias' differs between ranks 0-1 and rank 2"):
            od.check_synced(model)
        od.barrier()


def test_check_synced_compares_an_optimizers_state(pair):
    @pair.run
    def _():
        model = mlp(0)
        optimizer = torch.optim.Adam(model.parameters())
        step(model, optimizer, get_rank())
        od.sync_params(model)
        with pytest.raises(DesyncError, match=r"(?s)'exp_avg' of parameter 0 .*sync_optimizer"):
            od.check_synced([model, optimizer])


def test_check_synced_sends_digests_not_parameters(pair):
    def sent():
        with od.profile() as result:
            od.check_synced(torch.ones(1 << 20))
        return result.rows[0].bytes

    assert 0 < agreed(pair, sent) < 200


@pytest.mark.parametrize("path", [contextlib.nullcontext, python_path])
def test_modules_in_another_order_are_not_mixed_up(pair, path):
    def run():
        agents = nn.ModuleDict({name: mlp(ord(name)) for name in own("ab", "ba")})
        for name, param in agents.named_parameters():
            param.grad = torch.full_like(param, {"a": 1, "b": 100}[name[0]])
        optimizer = torch.optim.SGD(agents.parameters())
        optimizer.param_groups[0]["param_names"] = [name for name, _ in agents.named_parameters()]
        calls = od.avg_grads, od.sync_params, od.avg_params, od.check_synced
        wrapped = own(agents["a"], nn.Sequential(agents["a"]))
        complaint = "the same names in another order, .* different orders on rank 0 and rank 1"
        with path():
            for call, target in (
                *product(calls, (agents, optimizer)),
                (od.sync_optimizer, optimizer),
            ):
                with pytest.raises(od.MismatchError, match=complaint):
                    call(target)
            for call in calls:
                call(wrapped)  # Different names are not an error.
        return agents["a"][0].weight.detach(), agents["a"][0].bias.grad

    assert_same(agreed(pair, run), (mlp(ord("a"))[0].weight.detach(), torch.ones(8)))


def test_groups_added_after_sync_optimizer_get_the_same_defaults(pair):
    def run():
        optimizer = torch.optim.SGD(mlp(0).parameters(), lr=own(0.1, 0.2))
        od.sync_optimizer(optimizer)
        optimizer.add_param_group({"params": mlp(1).parameters()})
        return optimizer.param_groups[1]["lr"]

    assert pair.run(run) == [0.1, 0.1]
