"""Training on a GPU, where autograd ends a backward pass in a thread of its own."""

# ruff: noqa: F811

import sys
import threading

import pytest
import torch

import omnidist
from omnidist import DeadlockError, MismatchError, get_device, get_rank, replicate
from omnidist.testing import RankPool
from support.gpus import device, gpu_pair, on_gpus, two  # noqa: F401
from support.ranks import agreed, bits, grads, mlp, noise, own


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        model(batch.to(model[0].weight.device)).square().mean().backward()
        optimizer.step()
    return [param.detach().cpu() for param in model.parameters()]


def test_replicas_train_as_one_process_does(two, device):
    def run():
        model, threads = mlp(get_rank()).to(get_device()), set()
        replicate(model)
        model[0].weight.register_hook(lambda grad: threads.add(threading.current_thread()))
        trained = train(model, [noise(2 * step + get_rank(), 5, 4) for step in range(5)])
        assert (threads == {threading.main_thread()}) == (device == "cpu")
        return trained

    whole = [torch.cat([noise(2 * step + rank, 5, 4) for rank in (0, 1)]) for step in range(5)]
    torch.testing.assert_close(agreed(two, run), train(mlp(0), whole))


@pytest.mark.slow
def test_a_learner_on_the_device_with_actors_on_the_cpu(device, pools):
    def act(policy, rank):
        return policy(noise(rank, 5, 4)).detach().repeat(1, 2)

    def run():
        policy = mlp(get_rank()).to(own(device, "cpu"))
        with omnidist.PublishedParams(policy) as params, omnidist.Queue(dst=0) as rollouts:
            for version in range(3):
                if get_rank() == 0:
                    batches = dict(rollouts.get() for _ in range(2))
                    train(policy, [batches[1], batches[2]])
                    params.publish()
                else:
                    params.refresh(version)
                    rollouts.put((get_rank(), act(policy, get_rank())))
            if get_rank():
                params.refresh(3)
            omnidist.barrier()
        copy = omnidist.broadcast_object(policy)
        if get_rank():
            assert bits(list(copy.parameters())) == bits(list(policy.parameters()))
            assert not torch.cuda.is_initialized()
        return train(policy, [])

    policy = mlp(0)
    for _ in range(3):
        expected = train(policy, [act(policy, 1), act(policy, 2)])
    with RankPool(3) as fresh:  # The shared pools' ranks must not initialise CUDA.
        trained = agreed(pools(3, "shm") if device == "cpu" else fresh, run)
    torch.testing.assert_close(trained, expected)


def test_a_replica_on_the_gpu_and_one_on_the_cpu_in_one_backward(two, device):
    def loss(model, scale, x):
        return (model(x).cpu() * scale).square().mean()

    def run():
        model, scale = mlp(get_rank()).to(get_device()), torch.ones(1, requires_grad=True)
        with omnidist.split(0):
            replicate(model), replicate(scale)
        for _ in range(101):  # past a check of the parameters
            model.zero_grad()
            scale.grad = None
            backend = getattr(torch, device)
            backend.synchronize()
            with backend.stream(backend.Stream()):
                loss(model, scale, noise(get_rank(), 5, 4).to(get_device())).backward()
            backend.synchronize()
        return [grad.cpu() for grad in [*grads(model), scale.grad]]

    model, scale = mlp(0), torch.ones(1, requires_grad=True)
    loss(model, scale, torch.cat([noise(0, 5, 4), noise(1, 5, 4)])).backward()
    torch.testing.assert_close(agreed(two, run), [*grads(model), scale.grad])


def test_float16_with_an_overflow_on_one_rank(two, device):
    def run():
        model = torch.nn.Linear(256, 256).to(get_device())
        replicate(model)
        optimizer, scaler = (
            torch.optim.SGD(model.parameters(), 0.1),
            torch.amp.GradScaler(device, 8),
        )
        for size in [own(1, 1e6)] + [1] * 100:
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = model(size * torch.randn(4, 256, device=get_device())).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.weight.detach().cpu(), scaler.get_scale()

    weight, scale = agreed(two, run)
    assert weight.isfinite().all() and scale == 4


def test_errors_give_the_users_line_and_deadlocks_are_named(two):
    def run():
        x, y = (torch.ones(1, device=get_device(), requires_grad=True) for _ in range(2))
        replicate(x), replicate(y)
        with pytest.raises(MismatchError) as caught:
            own(x, y).sum().backward()
        assert str(caught.value).count(f"test_gpu_trainers.py:{sys._getframe().f_lineno - 1}") == 2
        team = omnidist.split(0)
        with pytest.raises(DeadlockError, match="backward of replica"), team:
            x.sum().backward() if get_rank() else omnidist.barrier()

    two.run(run)


@pytest.mark.parametrize(
    ("name", "settings"), [("PPO", {"target_kl": 0.1}), ("SAC", {}), ("DQN", {})]
)
@pytest.mark.filterwarnings("ignore:You are trying to run PPO on the GPU")
@pytest.mark.parametrize("device", [on_gpus("cuda")])  # compat/test_sb3.py tests the CPU.
def test_sb3(two, device, name, settings):
    pytest.importorskip("sb3_contrib")
    from support.sb3_models import learn_and_record, learn_from_records

    settings = settings | {"device": device}
    _, ends, records = zip(*two.run(learn_and_record, name, 64, **settings), strict=True)
    assert bits(ends[0]) == bits(ends[1])
    end = learn_from_records(name, 64, records, **settings)[1]
    torch.testing.assert_close(ends[0], end, rtol=1e-3, atol=1e-4, check_device=False)
