"""On a GPU, autograd ends a backward pass in a thread of its own."""

import sys

import pytest
import torch

import omnidist
from omnidist import DeadlockError, MismatchError, get_device, get_rank, replicate
from omnidist.testing import RankPool
from ranks import agreed, bits, grads, mlp, noise, own
from sb3_parts import learn_and_record, learn_from_records

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def gpus():
    with RankPool(2, device="cuda", timeout=150) as pool:
        yield pool


def test_a_replica_on_the_gpu_and_one_on_the_cpu_in_one_backward(gpus):
    def loss(model, scale, x):
        return (model(x).cpu() * scale).square().mean()

    def run():
        model, scale = mlp(get_rank()).to(get_device()), torch.ones(1, requires_grad=True)
        with omnidist.split(0):
            replicate(model), replicate(scale)
        for _ in range(101):  # past a check of the parameters
            model.zero_grad()
            scale.grad = None
            with torch.cuda.stream(torch.cuda.Stream()):
                loss(model, scale, noise(get_rank(), 5, 4).to(get_device())).backward()
            torch.cuda.synchronize()
        return [grad.cpu() for grad in [*grads(model), scale.grad]]

    model, scale = mlp(0), torch.ones(1, requires_grad=True)
    loss(model, scale, torch.cat([noise(0, 5, 4), noise(1, 5, 4)])).backward()
    torch.testing.assert_close(agreed(gpus, run), [*grads(model), scale.grad])


def test_float16_with_an_overflow_on_one_rank(gpus):
    def run():
        model = torch.nn.Linear(256, 256).to(get_device())
        replicate(model)
        optimizer, scaler = (
            torch.optim.SGD(model.parameters(), 0.1),
            torch.amp.GradScaler("cuda", 8),
        )
        for size in [own(1, 1e6)] + [1] * 100:
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = model(size * torch.randn(4, 256, device=get_device())).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.weight.detach().cpu(), scaler.get_scale()

    weight, scale = agreed(gpus, run)
    assert weight.isfinite().all() and scale == 4


def test_errors_give_the_users_line_and_deadlocks_are_named(gpus):
    def run():
        x, y = (torch.ones(1, device=get_device(), requires_grad=True) for _ in range(2))
        replicate(x), replicate(y)
        with pytest.raises(MismatchError) as caught:
            own(x, y).sum().backward()
        assert str(caught.value).count(f"test_gpu_trainers.py:{sys._getframe().f_lineno - 1}") == 2
        team = omnidist.split(0)
        with pytest.raises(DeadlockError, match="backward of replica"), team:
            x.sum().backward() if get_rank() else omnidist.barrier()

    gpus.run(run)


@pytest.mark.parametrize(
    ("name", "settings"), [("PPO", {"target_kl": 0.1}), ("SAC", {}), ("DQN", {})]
)
@pytest.mark.filterwarnings("ignore:You are trying to run PPO on the GPU")
def test_sb3(gpus, name, settings):
    settings = settings | {"device": "cuda"}
    _, ends, records = zip(*gpus.run(learn_and_record, name, 64, **settings), strict=True)
    assert bits(ends[0]) == bits(ends[1])
    end = learn_from_records(name, 64, records, **settings)[1]
    torch.testing.assert_close(ends[0], end, rtol=1e-3, atol=1e-4, check_device=False)
