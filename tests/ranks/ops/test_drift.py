"""Drift checks: parameters stepped beside a replica stay equal on all ranks, or it raises.

Each `with_*` function sets up one way of training, and returns a function that takes step n.
"""

import contextlib
import copy
import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import omnidist as od
from omnidist import DesyncError, get_rank, replicate
from omnidist.compat.ddp import DDPHandler
from omnidist.runtime.group import current_communicator
from support.ranks import agreed, assert_same, bits, mlp, noise, own, python_path


def rows(step, rank=None):
    return noise(100 * step + (get_rank() if rank is None else rank), 6, 4)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def first_error(step, steps=120):
    """Return the first step (from 1) that raises `DesyncError` and its message, or (None, "")."""
    for number in range(1, steps + 1):
        try:
            step(number)
        except DesyncError as error:
            return number, str(error)
    return None, ""


def with_copied_critic():
    actor, critic = mlp(1), mlp(2)
    replicate([actor, critic])
    twin = copy.deepcopy(critic)
    optimizer = torch.optim.Adam([*actor.parameters(), *twin.parameters()])
    return lambda n: descend(optimizer, (actor(rows(n)) * twin(rows(n))).mean())


def with_own_temperature(start=1):
    actor, log_alpha = mlp(1), torch.zeros((), requires_grad=True)
    replicate(actor)
    first, second = torch.optim.Adam(actor.parameters()), torch.optim.Adam([log_alpha])

    def step(n):
        descend(first, actor(rows(n)).square().mean())
        if n >= start:  # Adam's first step is the same on all ranks.
            descend(second, log_alpha * (1000 + 100 * rows(n).square().sum()))

    return step


def with_added_group(start=1):
    actor, extra = mlp(1), torch.ones(2, requires_grad=True)
    optimizer = torch.optim.Adam(actor.parameters())
    replicate(optimizer)

    def step(n):
        if n == start:
            optimizer.add_param_group({"params": [extra]})
        descend(optimizer, (actor(rows(n)) * extra).square().mean())

    return step


def with_step_in_hook():
    model = mlp(0)
    replicate(model)
    optimizers = {param: torch.optim.SGD([param], 0.1) for param in model.parameters()}

    def hook(param):
        optimizers[param].step()
        optimizers[param].zero_grad()

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(hook)
    return lambda n: model(rows(n)).square().mean().backward()


def with_assigned_gradients(start=1, averages=False, in_part=False):
    model, critic = mlp(0), mlp(1)
    replicate([model, critic])
    optimizer = torch.optim.Adam([*model.parameters(), *critic.parameters()])

    def step(n):
        optimizer.zero_grad()
        loss = model(rows(n)).square().mean()
        if n < start:
            return descend(optimizer, loss)
        if in_part:
            critic(rows(n)).sum().backward()
        params = list(model.parameters())
        for param, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
            param.grad = grad
        if averages:
            od.avg_grads(model)
        optimizer.step()

    return step


def with_uneven_accumulation(start=1):
    model = mlp(0)
    replicate(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(n):
        optimizer.zero_grad()
        for part in range(2 if n < start else 2 + (n - start + get_rank()) % 2):
            model(rows(n + part)).square().mean().backward()
        optimizer.step()

    return step


def with_replaced_parameters():
    model = mlp(0)
    replicate(model)
    with pytest.warns(UserWarning, match="have been replaced"):
        model.load_state_dict(mlp(1).state_dict(), assign=True)
    optimizer = torch.optim.Adam(model.parameters())
    return lambda n: descend(optimizer, model(rows(n)).square().mean())


def with_one_rank_stepping(context=contextlib.nullcontext):
    model, probe = mlp(0), mlp(1)
    replica = replicate(model)
    first, second = torch.optim.Adam(model.parameters()), torch.optim.Adam(probe.parameters())

    def step(n):
        descend(first, model(rows(n)).square().mean())
        if get_rank() == 0:
            with replica.paused() if context == "paused" else context():
                descend(second, probe(rows(n)).square().mean())

    return step


def with_ddp(bypass=True):
    handler = DDPHandler()
    wrapped = handler.wrap_model(mlp(get_rank()))
    optimizer = torch.optim.Adam(wrapped.parameters())

    def step(n):
        model = handler.get_actual_model(wrapped) if bypass else wrapped
        descend(optimizer, model(rows(n)).square().mean())

    return step


def with_new_optimizers(averages):
    actor, log_alpha = mlp(1), torch.zeros((), requires_grad=True)
    replicate(actor)

    def step(n):
        loss, params = actor(rows(n)).square().mean(), list(actor.parameters())
        if averages:
            descend(torch.optim.SGD(params, 0.1), loss)
            return descend(torch.optim.SGD([log_alpha], 0.1), log_alpha * rows(n).sum())
        for param, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
            param.grad = grad
        torch.optim.SGD(params, 0.1).step()

    return step


def with_a_shared_encoder():
    actor, encoder, critic, decoder = mlp(0), mlp(1), nn.Linear(2, 1), nn.Linear(2, 4)
    replicate(actor), od.sync_params([encoder, critic, decoder])
    first = torch.optim.Adam(actor.parameters())
    heads = {
        head: torch.optim.SGD([*encoder.parameters(), *head.parameters()], 0.1)
        for head in (critic, decoder)
    }

    def step(n):
        descend(first, actor(rows(n)).square().mean())
        for head, optimizer in heads.items():
            optimizer.zero_grad()
            head(encoder(rows(n))).square().mean().backward()
            od.avg_grads([encoder, decoder])  # and never the critic
            optimizer.step()

    return step


OUTERMOST = "Replicate the outermost module"
WRONG = [
    (with_copied_critic, None, "parameter 4, of shape (8, 4), of the Adam that steps", OUTERMOST),
    (with_own_temperature, 1, "parameter 0, of shape (), of the Adam that steps", OUTERMOST),
    (with_own_temperature, 40, "parameter 0, of shape (), of the Adam that steps", OUTERMOST),
    (with_added_group, 1, "parameter 4, of shape (2,)", OUTERMOST),
    (with_added_group, 40, "parameter 4, of shape (2,)", OUTERMOST),
    (with_a_shared_encoder, None, "parameter 4, of shape (1, 2)", OUTERMOST),
    (with_step_in_hook, None, "'0.weight' differs", "post-accumulate hook"),
    (with_assigned_gradients, 1, "'0.weight' of item 0 differs", "torch.autograd.grad"),
    (with_assigned_gradients, 40, "'0.weight' of item 0 differs", "torch.autograd.grad"),
    (lambda: with_assigned_gradients(in_part=True), None, "of item 0", "torch.autograd.grad"),
    (lambda: with_new_optimizers(True), None, "parameter 0, of shape ()", OUTERMOST),
    (lambda: with_new_optimizers(False), None, "'0.weight' differs", "torch.autograd.grad"),
    (with_replaced_parameters, None, "'0.weight' differs", "needs a new replicate()"),
    (with_one_rank_stepping, None, "of the Adam that steps", "Only some ranks step it"),
    (lambda: with_one_rank_training_for_all(2), None, "of the Adam", "no sync_params() follows"),
    (with_ddp, None, "'0.weight' differs", "get_actual_model"),
]


@pytest.mark.parametrize(("make", "start", "what", "cause"), WRONG)
def test_training_that_nothing_averages_is_an_error_within_three_steps(
    pair, make, start, what, cause
):
    number, message = agreed(pair, lambda: first_error(make(start) if start else make()))
    assert (start or 1) <= number < (start or 1) + 3
    assert what in message and cause in message and "test_drift.py" in message


def test_ranks_on_different_paths_agree_on_when_to_compare(pools):
    def run():
        with python_path() if get_rank() else contextlib.nullcontext():
            return first_error(with_one_rank_stepping())[0], first_error(with_added_group(7))[0]

    assert agreed(pools(3, "shm"), run) == (3, 9)


@pytest.mark.parametrize("start", [1, 40])
def test_averages_of_different_steps_do_not_pair_unnoticed(pair, start):
    (first, message), (second, _) = pair.run(lambda: first_error(with_uneven_accumulation(start)))
    assert (first, second) == (start + 1, start)  # Rank 1 has not taken that step.
    assert "same number of backward() calls between two steps" in message


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="dynamo had no such setting")
def test_a_backward_that_dynamo_has_come_to_trace_is_an_error_or_right(pools):
    def run():
        model = mlp(0)
        replicate(model)
        optimizer = torch.optim.Adam(model.parameters())
        backward = torch.compile(lambda x: model(x).square().mean().backward(), backend="eager")

        def step(n):
            optimizer.zero_grad()
            backward(rows(n))
            optimizer.step()

        with importlib.import_module("torch._dynamo.config").patch(trace_autograd_ops=True):
            found = first_error(step, 3)
        torch.compiler.reset()
        return found

    number, message = agreed(pools(2, "shm"), run)
    assert number and "trace_autograd_ops" in message


def test_a_critic_that_is_frozen_at_every_other_average_is_compared(pools):
    def run():
        actor, critic = mlp(0), mlp(1)
        replicate([actor, critic])
        first, second = (
            torch.optim.SGD(critic.parameters(), 0.1),
            torch.optim.SGD(actor.parameters()),
        )

        def step(n):
            first.param_groups[0]["lr"] = own(0.01, 0.02) if n > 10 else 0.01
            descend(first, critic.requires_grad_()(rows(n)).square().mean())
            descend(second, (actor(rows(n)) * critic.requires_grad_(False)(rows(n))).mean())

        return first_error(step)

    number, message = agreed(pools(2, "shm"), run)
    assert number == 50 and "of item 1 differs" in message and "learning rate" in message


def with_a_subclass():
    class Base(torch.optim.Optimizer):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data -= 0.01 * param.grad

    class Subclass(Base):
        def step(self):
            super().step()

    model = mlp(0)
    replicate(model)
    if get_rank() == 0:  # From now on torch calls the hooks twice here.
        Base(mlp(1).parameters(), {})
    optimizer = Subclass(model.parameters(), {})
    return lambda n: descend(optimizer, model(rows(n)).square().mean())


def with_sharded_optimizers():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    big, small, other = nn.Linear(4, 50, bias=False), nn.BatchNorm1d(4), mlp(1)
    replicate(big), replicate(small)
    first = ZeroRedundancyOptimizer([big.weight, *small.parameters()], torch.optim.Adam)
    second = ZeroRedundancyOptimizer(other.parameters(), torch.optim.Adam)

    def step(n):
        descend(first, big(small(rows(n))).square().mean())
        second.zero_grad()
        other(rows(n)).square().mean().backward()
        od.avg_grads(other)
        second.step()

    return step


def with_twins_that_step_in_any_order():
    model, twins = mlp(0), [mlp(1), mlp(2)]
    replicate(model), od.sync_params(twins)
    optimizers = [torch.optim.Adam(twin.parameters()) for twin in twins]

    def step(n, _alive=model):
        sum(twin(rows(n)).square().mean() for twin in twins).backward()
        od.avg_grads(twins)
        for optimizer in own(optimizers, optimizers[::-1]):
            optimizer.step()
            optimizer.zero_grad()

    return step


def with_own_averages():
    model, second, multiplier = mlp(0), mlp(get_rank()), torch.zeros(2, requires_grad=True)
    replicate(model), od.sync_params(second)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, second)]
    twins = [torch.optim.SGD([each], 0.1) for each in (multiplier, multiplier.detach() + 1)]
    twins[1].param_groups[0]["params"][0].requires_grad_()

    def step(n):
        descend(optimizers[0], model(rows(n)).square().mean())
        for _ in range(4):  # more than the first steps, whose checks wait for the next average
            optimizers[1].zero_grad()
            second(rows(n)).square().mean().backward()
            od.avg_grads(second)
            optimizers[1].step()
            for optimizer in twins:  # A cost that is equal on all ranks needs no average.
                descend(optimizer, optimizer.param_groups[0]["params"][0].square().sum() * 0.1)

    return step


def with_pretraining_on_one_rank():
    model, encoder = mlp(0), mlp(1)
    replicate(model)
    if get_rank() == 0:
        early = torch.optim.Adam(encoder.parameters())
        for n in range(5):
            descend(early, encoder(rows(n)).square().mean())
    od.sync_params(encoder)
    optimizer = torch.optim.Adam([*model.parameters(), *encoder.parameters()])

    def step(n):
        optimizer.zero_grad()
        (model(rows(n)) * encoder(rows(n))).mean().backward()
        od.avg_grads(encoder)
        optimizer.step()

    return step


def with_one_rank_training_for_all(until=1000):
    model, rewards = mlp(0), mlp(1)
    replicate(model), od.sync_params(rewards)
    first, second = torch.optim.Adam(model.parameters()), torch.optim.Adam(rewards.parameters())

    def step(n):
        if get_rank() == 0:
            descend(second, rewards(rows(n)).square().mean())
        if n < until:
            od.sync_params(rewards)
        descend(first, model(rows(n)).square().mean())

    return step


def with_closure():
    model = mlp(0)
    replicate(model)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=1)

    def closure(n):
        optimizer.zero_grad()
        (loss := model(rows(n)).square().mean()).backward()
        return od.dist_avg(loss)

    return lambda n: optimizer.step(lambda: closure(n))


def with_a_thread_of_its_own():
    model, other = mlp(0), mlp(1)
    replicate(model)
    first, second = torch.optim.Adam(model.parameters()), torch.optim.Adam(other.parameters())

    def step(n):
        descend(first, model(rows(n)).square().mean())
        thread = threading.Thread(target=descend, args=(second, other(rows(n)).sum()))
        thread.start(), thread.join()

    return step


def with_a_lazy_layer_that_is_not_used_yet():
    model, lazy = mlp(0), nn.LazyLinear(2)
    replicate(model)
    optimizer = torch.optim.Adam([*model.parameters(), *lazy.parameters()])
    return lambda n: descend(optimizer, model(rows(n)).square().mean())


def without_checks():
    model, probe = mlp(0), mlp(1)
    replicate(model, check=False)
    optimizer = torch.optim.Adam([*model.parameters(), *probe.parameters()])
    return lambda n: descend(optimizer, (model(rows(n)) * probe(rows(n))).mean())


RIGHT = [
    with_own_averages,
    with_pretraining_on_one_rank,
    with_one_rank_training_for_all,
    with_closure,
    with_a_subclass,
    with_sharded_optimizers,
    with_twins_that_step_in_any_order,
    with_a_thread_of_its_own,
    with_a_lazy_layer_that_is_not_used_yet,
    without_checks,
    lambda: with_assigned_gradients(averages=True),
    lambda: with_one_rank_stepping(od.alone),
    lambda: with_one_rank_stepping("paused"),
    lambda: with_ddp(bypass=False),
]


@pytest.mark.slow
@pytest.mark.parametrize("make", RIGHT)
def test_what_stays_equal_or_is_meant_to_be_local_is_no_error(pools, make):
    assert agreed(pools(2, "shm"), lambda: first_error(make(), 104)) == (None, "")


def test_a_team_may_train_its_own_network_beside_the_jobs_replica(pools):
    def run():
        shared, head = mlp(0), mlp(1)
        replicate(shared)
        first, second = torch.optim.Adam(shared.parameters()), torch.optim.Adam(head.parameters())
        team = od.split(get_rank() // 2)

        def step(n):
            descend(first, shared(rows(n)).square().mean())
            with team:
                second.zero_grad()
                head(rows(n)).square().mean().backward()
                od.avg_grads(head)
                second.step()

        return first_error(step, 6)

    assert agreed(pools(4, "shm"), run) == (None, "")


def test_the_checks_follow_the_training_to_another_thread(pools):
    def run():
        step = with_own_temperature(start=10)
        for n in range(1, 6):
            step(n)
        with ThreadPoolExecutor(1) as learner:
            return learner.submit(first_error, step).result()

    number, message = agreed(pools(2, "shm"), run)
    assert 10 <= number < 13 and OUTERMOST in message


def test_a_thread_may_step_a_replica_while_another_is_alone(pools):
    def run():
        model = nn.BatchNorm1d(4)
        replicate(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with od.alone(), ThreadPoolExecutor(1) as learner:
            learner.submit(descend, optimizer, model(rows(0, od.everyone().rank)).sum()).result()
        od.check_synced(model)

    pools(2, "shm").run(run)


def test_a_step_that_has_nothing_to_do_with_a_replica_makes_no_collective(pair):
    def run():
        model, other = nn.Sequential(mlp(0), nn.BatchNorm1d(2)), mlp(0)
        replicate(model)
        optimizer, before = torch.optim.Adam(other.parameters()), current_communicator().calls
        for n in range(own(105, 0)):
            descend(optimizer, other(rows(n)).square().mean())
        return current_communicator().calls - before, od.dist_sum(1).item()

    assert agreed(pair, run) == (0, 2)


def test_a_copy_that_is_trained_in_place_of_the_replica_is_an_error_on_the_later_rank(pair):
    def run():
        model = mlp(0)
        replicate(model)
        twin = copy.deepcopy(model)
        optimizer = torch.optim.Adam(twin.parameters())
        if get_rank():
            od.recv(0)
        found = first_error(lambda n: descend(optimizer, twin(rows(n)).square().mean()), 205)
        if not get_rank():
            od.send(None, 1)
        od.barrier()
        return found

    first, (number, message) = pair.run(run)
    assert first == (None, "") and number == 3
    assert "of the Adam that steps at" in message and OUTERMOST in message


def test_reentrant_checkpointing_averages_once_whatever_the_number_of_blocks(pair):
    def train(ranks):
        torch.manual_seed(0)
        blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        optimizer = torch.optim.SGD(blocks.parameters(), 0.1)
        if len(ranks) == 1:
            replicate(blocks)

        def loss(step, rank):
            def block_in_block(x, block):
                return checkpoint(block, x, use_reentrant=True).tanh()

            x = rows(step, rank).requires_grad_()
            for block in blocks[: 2 + (step + rank) % 2]:
                x = checkpoint(block_in_block, x, block, use_reentrant=True)
            return x.square().mean()

        for step in range(4):
            descend(optimizer, sum(loss(step, rank) for rank in ranks) / len(ranks))
        return blocks.state_dict()

    torch.testing.assert_close(agreed(pair, lambda: train([get_rank()])), train([0, 1]))


def test_detached_tensors_are_refused(pool):
    @pool.run
    def _():
        model = mlp(0)
        for target in model.state_dict().values(), [param.data for param in model.parameters()]:
            with pytest.raises(TypeError, match="pass the module itself"):
                replicate(target)


@pytest.mark.parametrize("check", [True, False])
def test_buffers_are_equal_after_each_step(several, check):
    def run():
        model = nn.Sequential(nn.BatchNorm1d(4), mlp(0))
        model.register_buffer("scale", torch.tensor([0.1, -torch.inf]))
        replicate(model, check=check)
        # as a first forward pass may
        model[1].register_buffer("late", torch.tensor(float(get_rank())))
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
        x = torch.ones((), requires_grad=True)
        later = x * model.scale[0]  # Its backward needs the buffer as it is now.
        for step in range(3):
            descend(optimizer, model(rows(step) + get_rank()).square().mean())
            seen.append(copy.deepcopy(dict(model.named_buffers())))
        later.backward()
        return seen

    mean = torch.zeros(4)
    for step, buffers in enumerate(agreed(several, run)):
        whole = torch.cat([rows(step, rank) + rank for rank in range(several.size)])
        mean = mean.lerp(whole.mean(0), 0.1)
        torch.testing.assert_close(buffers["0.running_mean"], mean)
        assert buffers["1.late"] == (several.size - 1) / 2
        assert_same(buffers["scale"], torch.tensor([0.1, -torch.inf]))


def test_buffers_are_found_in_a_dropped_container_and_unsaved_ones_stay_local(pools):
    def run():
        norm, head = nn.BatchNorm1d(4), mlp(0)
        head.register_buffer("state", torch.zeros(1), persistent=False)
        head[0].register_buffer("later", None)
        replicate(nn.ModuleList([norm, head]))
        optimizer = torch.optim.SGD([*norm.parameters(), *head.parameters()], 0.1)
        head.state = torch.zeros(1 + get_rank())
        for step in range(2):
            head[0].later = torch.tensor(float(get_rank())) if step else None
            descend(optimizer, head(norm(rows(step))).square().mean())
        return norm.running_mean, head[0].later.item(), len(head.state) - get_rank()

    assert agreed(pools(2, "shm"), run)[1:] == (0.5, 1)


def test_only_the_steps_of_a_model_with_buffers_are_collectives(pools):
    def calls_of_a_step(model, context=contextlib.nullcontext):
        replica, group = replicate(model), current_communicator()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(rows(0)).square().mean().backward()
        before = group.calls
        with replica.paused() if context == "paused" else context():
            optimizer.step()
        return group.calls - before

    def run():
        local = [calls_of_a_step(nn.BatchNorm1d(4), each) for each in (od.alone, "paused")]
        return calls_of_a_step(mlp(0)), calls_of_a_step(nn.BatchNorm1d(4)), local

    assert agreed(pools(2, "shm"), run) == (0, 1, [0, 0])


@pytest.mark.slow
def test_a_compiled_step_is_checked_too(pools):
    def run():
        model, extra = nn.Sequential(nn.BatchNorm1d(4), mlp(0)), torch.ones(2, requires_grad=True)
        replicate(model)
        optimizer = torch.optim.SGD([*model.parameters(), extra], 0.1)
        compiled, buffers = torch.compile(lambda: optimizer.step(), backend="eager"), []

        def step(n):
            (model(rows(n)) * extra).square().mean().backward()
            compiled()
            buffers.append(bits(model[0].running_mean))

        number = first_error(step)[0]
        torch.compiler.reset()
        return number, buffers

    assert agreed(pools(2, "shm"), run)[0] == 2
