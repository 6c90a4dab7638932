"""Two networks of the same shape that have each been synced are never averaged together."""

import contextlib
import copy

import pytest
import torch

import omnidist as od
from omnidist import MismatchError, avg_grads, get_rank, sync_params
from omnidist.arrays import pairing
from omnidist.runtime.group import current_communicator
from support.ranks import agreed, mlp, own, python_path


def with_gradients(model, value):
    for param in model.parameters():
        param.grad = torch.full_like(param, value)
    return model


def gradient(model):
    return model[0].weight.grad[0, 0].item()


def exchanges_of(call, *arguments):
    group = current_communicator()
    before = group.exchanges
    call(*arguments)
    return group.exchanges - before


@pytest.mark.parametrize("path", ["fast", "python", "one of each"])
@pytest.mark.parametrize("average", [avg_grads, od.avg_params])
def test_twins_that_are_averaged_in_different_orders_are_a_mismatch(several, path, average):
    def run():
        a, b, c = with_gradients(mlp(1), 1), with_gradients(mlp(2), 100), with_gradients(mlp(3), 0)
        sync_params(a), sync_params([b, c]), sync_params(a)
        # The parameters get new memory, as with `.to(device)`.
        a.double().float(), b.double().float()
        uses_python = path == "python" or (path == "one of each" and get_rank())
        optimizers = [torch.optim.SGD(each.parameters()) for each in (a, b)]
        with python_path() if uses_python else contextlib.nullcontext():
            for wrong in own(a, b), own(b, c), [a, *own((b, c), (c, b))], own(*optimizers):
                with pytest.raises(MismatchError, match=r"different networks .* rank 0 and rank"):
                    average(wrong)
            average(a), average(b)
        return gradient(a), gradient(b), torch.equal(a[0].weight, mlp(1)[0].weight)

    assert agreed(several, run) == (1, 100, True)


def test_bare_tensors_are_told_apart_too_even_in_a_team(pools):
    @pools(3, "shm").run
    def _():
        a, b = (torch.zeros(1, requires_grad=True) for _ in range(2))
        sync_params(a), sync_params(b)
        a.grad, b.grad = torch.ones(1), torch.ones(1)
        with od.split(get_rank() // 2) as team:
            if team.size > 1:
                with pytest.raises(MismatchError, match="different networks"):
                    avg_grads(own(a, b))


def replaced_on_one_rank(model):
    sync_params(model)
    return own(copy.deepcopy(model), model)


def synced_in_teams(model):
    with od.split(get_rank() // 2):
        sync_params(model)
    return model


def synced_alone(model):
    sync_params(model)
    with od.alone():
        sync_params(model)
    return model


def copied_into_an_opponent(model):
    opponent = mlp(1)
    sync_params(model), sync_params(opponent)
    sync_params(own(model, opponent))
    return model


def swapped(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        sync_params(model)
        return model.double().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize(
    "prepare",
    [replaced_on_one_rank, synced_in_teams, synced_alone, copied_into_an_opponent, swapped],
)
def test_a_network_synced_differently_on_each_rank_needs_no_extra_exchange(pools, prepare):
    def run():
        model, unsynced = with_gradients(prepare(mlp(0)), get_rank()), with_gradients(mlp(0), 0)
        avg_grads(model)
        return gradient(model), exchanges_of(avg_grads, model) - exchanges_of(avg_grads, unsynced)

    assert agreed(pools(4, "shm"), run) == (1.5, 0)


def test_labels_are_freed_with_their_tensors(pools):
    def run():
        before = len(pairing.labels)
        for _ in range(20):
            sync_params(mlp(0))
        return len(pairing.labels) - before

    assert max(pools(2, "shm").run(run)) <= 0
