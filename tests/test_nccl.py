"""Jobs on GPUs. The same checks run without one, with gloo and the CPU in NCCL's place."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import omnidist as od
from jobs import wait_until
from omnidist import get_rank
from omnidist.exchange import native
from omnidist.testing import RankPool
from omnidist.transport import nccl as nccl_module
from omnidist.transport.gloo import connect_gloo
from omnidist.transport.nccl import SHORTEST_BYTES, Nccl
from omnidist.world.group import current_communicator
from ranks import agreed, assert_same, grads, laid_out, noise, own, this_process

GPUS = torch.cuda.device_count()
LONG = SHORTEST_BYTES  # in elements, so long enough in any dtype


def stand_in():
    engine = dist.new_group(backend="gloo")
    nccl = Nccl(torch.device("cpu"), lambda: engine, dist.destroy_process_group)
    current_communicator().nccl = nccl
    # The native path leaves a GPU's tensors alone, but would take these.
    mock.patch.object(native, "attempt", None).start()


def stand_down():
    group = current_communicator()
    if group.nccl:
        group.nccl.close(clean=True)
    group.nccl = None
    mock.patch.stopall()


@pytest.fixture(scope="module")
def gpu_pools():
    with contextlib.ExitStack() as stack:
        first = str(torch.cuda._parse_visible_devices()[0]) if GPUS else ""
        yield {
            "own-gpus": stack.enter_context(RankPool(2, device="cuda")),
            "shared-gpu": stack.enter_context(
                RankPool(2, device="cuda", env={"CUDA_VISIBLE_DEVICES": first})
            ),
        }


@pytest.fixture(
    params=[
        "stand-in",
        pytest.param("own-gpus", marks=pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")),
        pytest.param("shared-gpu", marks=pytest.mark.skipif(GPUS < 1, reason="needs a GPU")),
    ]
)
def job(request, pools):
    if request.param == "stand-in":
        pool = pools(3, "shm")
        pool.run(stand_in)
        yield pool
        pool.run(stand_down)
    else:
        pool = request.getfixturevalue("gpu_pools")[request.param]
        has_nccl = agreed(pool, lambda: current_communicator().nccl is not None)
        assert has_nccl == (request.param == "own-gpus")
        yield pool


@contextlib.contextmanager
def on_nccl(expected):
    """Check whether the calls inside use NCCL. Ranks that share a GPU never do."""
    nccl = current_communicator().nccl
    if not nccl:
        yield
        return
    with mock.patch.object(nccl, "_connected", wraps=nccl._connected) as connected:
        yield
    assert connected.called == expected


def ramp(scale, count=LONG, dtype=torch.float32):
    return (torch.arange(count) % 13 * scale).to(od.get_device(), dtype)


def test_sums_means_and_broadcasts_of_every_dtype(job):
    def check(size):
        scale = 2 * get_rank() + 1
        for dtype in (torch.float32, torch.float64, torch.half, torch.bfloat16, torch.complex64):
            with on_nccl(True):
                assert_same(od.dist_sum(ramp(scale, dtype=dtype)), ramp(size**2, dtype=dtype))
            x = laid_out(ramp(scale, dtype=dtype).view(4, -1), own("reversed", "plain"))
            with on_nccl(True):
                od.avg_tensor(x)
            assert_same(x, ramp(size, dtype=dtype).view(4, -1))
        for dtype in (torch.bool, torch.int16, torch.complex64):
            x = ramp(get_rank(), dtype=dtype)
            with on_nccl(True):
                od.broadcast(x, 1)
            assert_same(x, ramp(1, dtype=dtype))
        assert_same(od.dist_sum(ramp(2**40 + 1, dtype=int)), ramp((2**40 + 1) * size, dtype=int))
        count = nccl_module.BUCKET_BYTES // 4 + 1
        assert_same(od.dist_avg(ramp(scale, count)), ramp(size, count))

    job.run(check, job.size)


def test_a_mean_of_masked_logits_stays_finite(job):
    @job.run
    def _():
        masked = torch.full([LONG], torch.finfo(torch.float32).min, device=od.get_device())
        with on_nccl(True):
            assert_same(od.dist_avg(masked), masked)


def test_weights(job):
    @job.run
    def _():
        with on_nccl(True):
            assert_same(od.dist_avg(ramp(own(10, 0, math.nan)), own(1, 9, 0)), ramp(1))
            assert_same(od.dist_avg(ramp(own(math.nan, 2)), own(0, 4)), ramp(2))
        x = ramp(get_rank())
        with on_nccl(False):
            od.avg_tensor(x, 0)
        assert_same(x, ramp(get_rank()))


def test_avg_params_keeps_equal_values_and_nan(job):
    def averaged(weights):
        same = noise(0, LONG)
        same[:3] = torch.tensor([3e38, -math.inf, 0])
        x = torch.cat([same, torch.tensor([own(1.0, math.nan, 1.0), own(1.0, 2.0)])])
        x = (x if own(*weights) != 0 else x + 1).to(od.get_device())
        with on_nccl(True):
            od.avg_params(x, own(*weights))
        assert_same(x[:LONG].cpu(), same)
        assert x[-2].isnan() and 1 < x[-1] < 2
        return x.cpu()

    for weights in ((None,), (0.1, 0.7, 0)):
        agreed(job, averaged, weights)


def test_a_model_trains_in_step(job):
    def backward(model, ranks):
        batch = torch.cat([noise(rank, 5, 64) for rank in ranks]).to(model[0].weight.device)
        model(batch).square().mean().backward()

    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))

    def train():
        model = build(get_rank()).to(od.get_device())
        optimizer = torch.optim.Adam(model.parameters(), lr=own(0.1, 0.2))
        with on_nccl(True):
            od.sync_params(model)
        backward(model, [get_rank()])
        with on_nccl(True):
            od.avg_grads(model)
        mean = [grad.cpu().clone() for grad in grads(model)]
        if get_rank() == 0:
            optimizer.step()
        od.sync_params(model)
        od.sync_optimizer(optimizer)
        model[0].bias.grad = own(model[0].bias.grad, None)
        od.avg_grads(model)
        optimizer.step()
        od.check_synced([model, optimizer])
        return mean

    whole = build(0)
    backward(whole, range(job.size))
    torch.testing.assert_close(agreed(job, train), grads(whole))


def test_gathers_stay_on_the_gpus(job):
    def check(size):
        rank, ranks = get_rank(), range(size)
        for dtype in torch.float32, torch.bool, torch.complex64:
            every = [ramp(each, dtype=dtype).view(4, -1) for each in ranks]
            mine = laid_out(every[rank], own("reversed", "plain"))
            items = [torch.empty_like(mine) for _ in ranks]
            with on_nccl(True):
                od.all_gather(items, mine)
            assert_same(items, every)
            with on_nccl(True):
                joined = od.dist_cat(mine[: own(4, 0, 1)])
            assert_same(
                joined, torch.cat([each[:n] for each, n in zip(every, (4, 0, 1), strict=False)])
            )
            items = [torch.zeros_like(mine) for _ in ranks] if rank == 1 else None
            with on_nccl(True):
                od.gather(mine, items, 1)
            assert_same(items or every, every)
            with on_nccl(True):
                od.scatter(mine, items and items[::-1], 1)
            assert_same(mine, every[-1 - rank])
        with on_nccl(True):
            od.reduce(x := ramp(2 * rank + 1), 1, "avg")
        assert_same(x, ramp(size if rank == 1 else 2 * rank + 1))

    job.run(check, job.size)


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def test_a_bucket_takes_a_handful_of_operations_and_none_waits_for_the_gpu(job):
    def operations(count, length):
        params = [ramp(0, length).requires_grad_() for _ in range(count)]
        for _ in range(2):  # The first call also makes the buffer and its views.
            for param in params:
                param.grad = ramp(get_rank(), length)
            with Counting() as counting:
                od.avg_grads(params)
        aside = "allreduce_", "detach"  # The latter is only of the stand-in's CPU tensors.
        return [name for name in counting.names if name not in aside[: 1 + params[0].is_cpu]]

    @job.run
    def _():
        if current_communicator().nccl:
            handful = ["_foreach_copy_", "mul_", "new_full", "div_", "_foreach_copy_"]
            assert operations(16, LONG) == operations(200, LONG) == handful
            assert operations(50, (1 << 20) // 4) == 2 * handful  # 50 MiB


def test_what_goes_through_the_host(job):
    def check(size):
        device = od.get_device()
        with on_nccl(False):
            assert_same(od.dist_sum(1), torch.tensor(size))
            assert_same(od.dist_sum(ramp(1, 3)), ramp(size, 3))
            assert od.dist_max(ramp(own(1, math.nan))).isnan().all()
            assert_same(od.dist_cat(ramp(1, 3)), ramp(1, 3).repeat(size))
            mean, _ = od.dist_statistics_scalar(ramp(1, 3))
            assert_same(mean, torch.tensor(1.0, device=device))
        with on_nccl(device.type == "cpu"):
            for x in (ramp(1).cpu(), own(ramp(1).cpu(), ramp(1))):
                assert_same(od.dist_sum(x), ramp(size).to(x.device))

    job.run(check, job.size)


def test_one_rank_that_cannot_use_nccl_takes_all_through_the_host(job):
    def check(size):
        nccl = current_communicator().nccl or mock.Mock()
        elsewhere = own(nccl.device, torch.device("meta"), nccl.device)
        with mock.patch.object(nccl, "device", elsewhere), on_nccl(False):
            assert_same(od.dist_sum(ramp(1)), ramp(size))
            od.broadcast(x := ramp(get_rank()), 1)
        assert_same(x, ramp(1))

    job.run(check, job.size)


def test_a_mismatch_is_found_before_nccl_could_hang(job):
    def check(size):
        for count in (3, LONG + 1):
            x = ramp(get_rank(), own(LONG, count))
            for call in (od.avg_tensor, od.dist_sum, od.sync_params):
                with on_nccl(False), pytest.raises(od.MismatchError, match=rf"\({count},\)"):
                    call(x)
            assert_same(x, ramp(get_rank(), len(x)))
        assert_same(od.dist_sum(own([1] * LONG, ramp(0) + 1)).cpu(), torch.ones(LONG) * size)

    job.run(check, job.size)


@contextlib.contextmanager
def gloo_for_the_teams_nccl():
    """In the stand-in's job. Yields the names of the groups that connect, and that disconnect."""
    connected, disconnected = [], []

    def connect(store, name, rank, ranks, timeout):
        connected.append(name)
        return connect_gloo(store, rank, len(ranks), "lo")

    with (
        mock.patch.object(this_process().world.peers, "gpus", ["a", "b", "b"]),
        mock.patch.object(dist, "is_nccl_available", lambda: True),
        mock.patch.object(nccl_module, "connect", connect),
        mock.patch.object(nccl_module, "disconnect", disconnected.append),
    ):
        yield connected, disconnected


def use_a_team(team, has_nccl):
    with team:
        with on_nccl(has_nccl):
            mean = od.dist_avg(ramp(4 * get_rank()), weight=own(3, 1))
        with on_nccl(has_nccl):
            od.broadcast(x := ramp(od.everyone().rank), 0)
        assert (current_communicator().nccl is not None) == has_nccl
    assert_same([mean, x], [ramp(team.size - 1), ramp(team.ranks[0])])


def test_a_team_has_its_own_nccl(job):
    @job.run
    def _():
        if od.get_device().type == "cuda":
            team = od.split(0, key=-get_rank())
            return use_a_team(team, current_communicator().nccl is not None)
        with gloo_for_the_teams_nccl() as (connected, disconnected):
            rank = get_rank()
            team, sharing = od.split(rank < 2, key=-rank), od.split(rank > 0)
            assert connected == []  # until it is needed
            use_a_team(team, rank < 2)
            use_a_team(sharing, False)
            team.close()
            wait_until(lambda: len(connected) == len(disconnected) == (rank < 2), 30)


def test_autograd_notices_the_write(job):
    @job.run
    def _():
        w = ramp(1).requires_grad_()
        y = (w * w).sum()
        with on_nccl(True):
            od.sync_params(w)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward()
