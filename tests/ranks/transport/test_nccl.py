"""Jobs on GPUs. Without a GPU, the same checks run on a mock of NCCL made of gloo and the CPU."""

import contextlib
import functools
import itertools
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import omnidist as od
from omnidist import get_rank
from omnidist.arrays import fastpath, transfers
from omnidist.arrays.staging import StagedBucket
from omnidist.runtime.group import current_communicator
from omnidist.system import devices
from omnidist.testing import RankPool
from omnidist.transport.collective import nccl as nccl_module
from omnidist.transport.collective.base import EVERYONE
from omnidist.transport.collective.gloo import connect_gloo
from omnidist.transport.collective.nccl import Nccl
from support.gpus import on_gpus, pool_on_one_gpu
from support.jobs import wait_until
from support.nccl import LONG, install_mock_nccl, on_nccl, remove_mock_nccl
from support.ranks import agreed, assert_same, error_of, grads, laid_out, noise, own, this_process


def pose_as_a_host():
    """Give this rank its own host id, since NCCL refuses two ranks of one host on one GPU."""
    if "NCCL_HOSTID" not in os.environ:
        os.environ["NCCL_HOSTID"] = name = f"host-{get_rank()}"
        devices.gpu_identity = lambda device, host: name
        od.shutdown()
        od.init("cuda")


@pytest.fixture(scope="module")
def own_pools():
    """Return a function `own_pools(name)`, which starts each pool of two once and reuses it."""
    recipes = {
        "mock": lambda: RankPool(2),
        "own-gpus": lambda: RankPool(2, device="cuda"),
        "shared-gpu": pool_on_one_gpu,
        "posing": lambda: pool_on_one_gpu(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"),
    }
    with contextlib.ExitStack() as stack:
        start = functools.cache(lambda name: stack.enter_context(recipes[name]()))

        def get(name):
            pool = start(name)
            if name == "posing":
                pool.run(pose_as_a_host)
            has_nccl = agreed(pool, lambda: current_communicator().nccl is not None)
            assert has_nccl == (name in ("own-gpus", "posing"))
            return pool

        yield get


WITH_NCCL = ["mock", on_gpus("own-gpus", count=2), on_gpus("posing")]


@pytest.fixture(params=[*WITH_NCCL, on_gpus("shared-gpu")])
def job(request, pools, own_pools):
    if request.param == "mock":
        pool = pools(3, "shm")
        pool.run(install_mock_nccl)
        yield pool
        pool.run(remove_mock_nccl)
    else:
        yield own_pools(request.param)


@pytest.fixture(params=WITH_NCCL)
def spare_job(request, pools, own_pools):
    """Return a separate pool, for tests that leave threads behind.

    Requesting `pools` puts these tests in the same xdist worker as the others.
    """
    return own_pools(request.param)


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


def test_means_over_nccl_are_weighted_by_rank(job):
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


def test_a_bucket_takes_a_handful_of_operations_and_none_copies_to_the_host(job):
    def operations(count, length):
        params = [ramp(0, length).requires_grad_() for _ in range(count)]
        for _ in range(2):  # The first call also makes the buffer and its views.
            for param in params:
                param.grad = ramp(get_rank(), length)
            with Counting() as counting:
                od.avg_grads(params)
        aside = "detach" if params[0].is_cpu else None  # Only the mock's tensors need it.
        return [name for name in counting.names if name != aside]

    @job.run
    def _():
        if current_communicator().nccl:
            handful = ["_foreach_copy_", "mul_", "new_full", "div_", "_foreach_copy_"]
            assert operations(16, LONG) == operations(200, LONG) == handful
            assert operations(50, (1 << 20) // 4) == 2 * handful  # 50 MiB


def test_short_tensors_cpu_tensors_and_max_go_through_the_host(job):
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
    """Make new groups connect gloo in NCCL's place, in the job that mocks NCCL.

    Yields two lists, which record each connection and each disconnection.
    """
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


class BlockingAtFirst:
    """A gloo group whose first launch of each operation waits for all ranks, as NCCL's may."""

    def __init__(self):
        self._group, self._launched = dist.new_group(backend="gloo"), set()
        self.rank = self._group.rank
        for name in "allreduce", "reduce", "broadcast", "alltoall_base", "_allgather_base":
            setattr(self, name, functools.partial(self._launch, name))

    def _launch(self, name, *arguments, **options):
        if name not in self._launched:
            self._group.barrier().wait()
            self._launched.add(name)
        return getattr(self._group, name)(*arguments, **options)


@contextlib.contextmanager
def team_on_nccl():
    """Yield a new group of all ranks, with its own NCCL or with gloo in NCCL's place."""
    team = od.split(0)
    if od.get_device().type == "cpu":
        engine = BlockingAtFirst()
        team._communicator().nccl = Nccl(od.get_device(), lambda: engine, id)
    with mock.patch.object(fastpath, "try_collective", None):
        yield team


def fail_before_the_launch(error):
    return mock.patch.object(StagedBucket, "copy_in", side_effect=error)


def fail_after_the_launch(error):
    """Fail after the launch. The peer's operation ends with any result, as it may on an abort."""

    def has_finished(work):
        wait_until(work.is_completed, 30)
        raise error

    return mock.patch.object(nccl_module, "_has_finished", has_finished)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fail", "error", "is_connected"),
    [
        (fail_before_the_launch, KeyboardInterrupt, True),
        (fail_before_the_launch, KeyboardInterrupt, False),
        (fail_before_the_launch, torch.cuda.OutOfMemoryError, True),
        (fail_after_the_launch, KeyboardInterrupt, True),
    ],
)
def test_a_failure_after_the_ranks_choose_nccl_aborts_it_and_the_peer_can_save(
    spare_job, tmp_path, fail, error, is_connected
):
    def run():
        x, rank = ramp(1 + get_rank()), get_rank()
        abort = mock.patch.object(nccl_module, "abort", wraps=nccl_module.abort)
        with team_on_nccl() as team, team, abort as aborted:
            if is_connected:
                od.dist_sum(x)
            failing = fail(error) if rank else contextlib.nullcontext()
            with failing, pytest.raises(own(od.PeerLostError, error)) as caught:
                od.avg_tensor(x)
        assert rank or f"rank 1 was interrupted by {error.__name__}" in str(caught.value)
        assert aborted.call_count == (is_connected or rank == 0)
        od.save_checkpoint(tmp_path / "last.pt", None, x)
        return od.load_checkpoint(tmp_path / "last.pt")[1]

    assert_same(spare_job.run(run), [ramp(1), ramp(2)])


FIRST_CALLS = {
    "reduce": lambda x: od.reduce(x, 0),
    "broadcast": lambda x: od.broadcast(x, 1),
    "gather": lambda x: od.gather(x, own([x.clone(), x.clone()], None), 0),
    "scatter": lambda x: od.scatter(x, own([x.clone(), x.clone()], None), 0),
    "dist_cat": od.dist_cat,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FIRST_CALLS)
def test_a_failure_releases_a_peer_that_is_making_a_new_connection(spare_job, name):
    """NCCL makes each connection when an operation first needs it, such as at the first gather."""

    def run():
        x = ramp(1)
        with team_on_nccl() as team, team:
            od.dist_sum(x)
            failing = mock.patch.object(Nccl, "_connected", side_effect=MemoryError)
            with own(contextlib.nullcontext(), failing):
                error = error_of(own(od.PeerLostError, MemoryError), FIRST_CALLS[name], x)
        assert_same(x, ramp(1))
        return error

    assert "rank 1 was interrupted by MemoryError" in spare_job.run(run)[0]


def test_a_gather_can_be_a_groups_first_operation(spare_job):
    @spare_job.run
    def _():
        items = own([ramp(0), ramp(0)], None)
        with team_on_nccl() as team, team, on_nccl(True):
            od.gather(ramp(1 + get_rank()), items, 0)
        assert_same(items, own([ramp(1), ramp(2)], None))


@pytest.mark.parametrize("name", [*WITH_NCCL[1:], on_gpus("shared-gpu")])
def test_a_call_waits_for_the_work_on_the_callers_stream(own_pools, name):
    @own_pools(name).run
    def _():
        with torch.cuda.stream(torch.cuda.Stream()):
            # The first rounds load kernels and allocate buffers, which synchronises the GPU.
            for scale in 1, 2, 3:
                x = ramp(scale)
                torch.cuda._sleep(own(200_000_000, 0))  # cycles: about 0.1 s
                assert_same(od.dist_sum(x), ramp(2 * scale))


def test_an_operation_is_launched_on_the_callers_stream():
    streams, launched_on = threading.local(), []

    def broadcast(*_):
        launched_on.append(getattr(streams, "current", "the default"))
        return mock.Mock()

    engine = Nccl(torch.device("cuda", 3), lambda: mock.Mock(broadcast=broadcast), id)
    with mock.patch.multiple(
        torch.cuda,
        current_stream=lambda device: f"{threading.current_thread().name} on {device}",
        set_stream=functools.partial(setattr, streams, "current"),
    ):
        engine.broadcast(lambda is_done: wait_until(is_done, 30), torch.ones(1), 0)
    assert launched_on == [f"{threading.current_thread().name} on cuda:3"]


def run_on_nccl(jobs, name, body):
    """Run a whole job of two ranks that use NCCL. Each has a tensor `x` of ones on its GPU."""
    posing = """
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ["NCCL_HOSTID"] = name = str(os.getpid())
        omnidist.system.devices.gpu_identity = lambda device, host: name
        """
    start = """
        if fork(2, device="cuda"):
            sys.exit()
        assert omnidist.runtime.group.current_communicator().nccl
        x = torch.ones(5000, device=get_device())
        """
    return jobs.run(posing * (name == "posing") + start + body)


@pytest.mark.parametrize("name", WITH_NCCL[1:])
def test_a_job_that_trains_over_nccl_exits_silently(jobs, name):
    body = """
        from omnidist.compat.ddp import DDPHandler
        with profile(), split(0):
            dist_sum(x)
        replica, other = (torch.nn.Linear(5000, 1).to(get_device()) for _ in range(2))
        replicate(replica)
        for model in replica, DDPHandler().wrap_model(other):
            model(x * (1 + get_rank())).backward()
        report([model.weight.grad.unique().tolist() for model in (replica, other)])
        """
    assert run_on_nccl(jobs, name, body).succeeded() == [[[1.5], [1.5]]] * 2


@pytest.mark.parametrize(
    "call", ["dist_sum(x)", "gather(x, None if get_rank() else [x * 0, x * 0], 0)"]
)
@pytest.mark.parametrize("name", WITH_NCCL[1:])
def test_a_rank_can_read_its_gpu_after_its_peer_is_killed(jobs, name, call):
    body = f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        dist_sum(x)
        def die(*_):
            time.sleep(0.5)  # Let rank 0 launch the operation.
            os.kill(os.getpid(), signal.SIGKILL)
        if get_rank():
            omnidist.transport.collective.nccl.Nccl._connected = die
        try:
            {call}
        except PeerLostError as error:
            report([str(error)[:25], x.sum().item()])
        """
    result = run_on_nccl(jobs, name, body)
    assert (result.status, result.reports) == (137, [["rank 1 has exited or died", 5000]]), result


@pytest.mark.parametrize(
    "is_completed", ["False", "torch.distributed.DistBackendError('the peer has gone')"]
)
def test_a_peer_that_dies_in_nccl_is_named(jobs, is_completed):
    result = jobs.run(
        f"""
        from unittest import mock
        from omnidist.transport.collective.nccl import Nccl
        if fork(2):
            sys.exit()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        def is_completed():
            if get_rank():
                os.kill(os.getpid(), signal.SIGKILL)
            if error := {is_completed}:
                raise error
        engine = mock.Mock(**{{"allreduce.return_value.is_completed": is_completed}})
        omnidist.arrays.fastpath.try_collective = None
        omnidist.runtime.group.current_communicator().nccl = Nccl(get_device(), lambda: engine, id)
        try:
            dist_sum(torch.ones(5000))
        except PeerLostError as error:
            report([str(error)[:6], engine.abort.call_count])
        """
    )
    assert result.reports == [["rank 1", 1]]


def test_a_rank_whose_first_launch_fails_does_not_wait_for_those_of_its_peers(spare_job):
    def run():
        rank, aborted = get_rank(), threading.Event()

        def launch(_):
            if rank:
                raise MemoryError
            aborted.wait(10)  # as NCCL waits for all ranks to connect

        engine = mock.Mock(allreduce=launch, abort=aborted.set)
        with team_on_nccl() as team, team:
            team._communicator().nccl = Nccl(od.get_device(), lambda: engine, id)
            with pytest.raises(own(od.PeerLostError, MemoryError)) as caught:
                od.dist_sum(ramp(1))
        return str(caught.value)

    assert "rank 1 was interrupted by MemoryError" in spare_job.run(run)[0]


def sum_in(team, is_on_nccl):
    with team, on_nccl(is_on_nccl):
        assert_same(od.dist_sum(ramp(1 + get_rank())), ramp(3))


@pytest.mark.slow
def test_threads_in_two_groups_go_through_the_host(spare_job):
    @spare_job.run
    def _():
        with team_on_nccl() as first, team_on_nccl() as second, ThreadPoolExecutor(2) as threads:
            teams = own([first, second], [second, first])
            list(threads.map(sum_in, teams, [False, False]))
            if get_rank():  # One rank's thread decides for all.
                threads.submit(sum_in, first, False).result()
            else:
                sum_in(first, False)
            sum_in(first, True)


def test_a_thread_uses_nccl_if_there_is_no_other_group(job):
    def check(size):
        with ThreadPoolExecutor(1) as thread, on_nccl(True):
            assert_same(thread.submit(od.dist_sum, ramp(1)).result(), ramp(size))

    job.run(check, job.size)


def test_a_backward_pass_goes_through_the_host_while_another_group_has_nccl(spare_job):
    def backward(team):
        wait_until(transfers._NCCL_LOCK.locked, 30)
        leaf = ramp(1).requires_grad_()
        leaf.register_hook(lambda grad: sum_in(team, False))
        leaf.sum().backward()

    @spare_job.run
    def _():
        with team_on_nccl() as first, team_on_nccl() as second, ThreadPoolExecutor(1) as thread:
            other = thread.submit(backward, second) if get_rank() == 0 else sum_in(second, False)
            sum_in(first, True)
            if other:
                other.result()
            leaf = ramp(1).requires_grad_()
            leaf.register_hook(lambda grad: sum_in(second, True))
            leaf.sum().backward()


@pytest.fixture(params=["cpu", on_gpus("cuda")])
def lone_rank(request, pools):
    with pool_on_one_gpu(1) if request.param == "cuda" else contextlib.nullcontext() as pool:
        yield pool or pools(1, "shm")


def test_nccl_in_a_group_of_one(lone_rank):
    def connect():
        if od.get_device().type == "cpu":
            return connect_gloo(dist.HashStore(), 0, 1, "lo")
        return nccl_module.connect(dist.HashStore(), "one", 0, [0], timedelta(seconds=30))

    def wait(is_done):
        wait_until(is_done, 30)

    @lone_rank.run
    def _():
        is_real = od.get_device().type == "cuda"
        engine = Nccl(od.get_device(), connect, nccl_module.disconnect if is_real else id)
        for dtype in torch.float32, torch.float64, torch.complex64:
            for op, root in itertools.product(nccl_module.OPS, (EVERYONE, 0)):
                engine.reduce(wait, x := ramp(3, dtype=dtype), op, [0.75], root)
                assert_same(x, ramp(3, dtype=dtype))
        for dtype in torch.bool, torch.int16, torch.bfloat16:
            engine.broadcast(wait, x := ramp(1, dtype=dtype), 0)
            assert_same(engine.all_gather(wait, x, [LONG]), [ramp(1, dtype=dtype)])
        engine.close(clean=True)

        assert ("nccl" in dist.get_backend_config()) == is_real  # torch's group, from `init`
        dist.all_reduce(x := ramp(2))
        assert_same(x, ramp(2))
        if is_real:
            (group := connect()).allreduce(x).wait()
            assert_same(x, ramp(2))
            nccl_module.abort(group)
            with pytest.raises(RuntimeError, match="aborted"):
                group.allreduce(x)


@pytest.mark.parametrize("setting", [{}, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}])
def test_only_our_own_groups_are_spared_torchs_teardown(setting):
    engine = mock.Mock(side_effect=lambda *_: dict(os.environ))
    with (
        mock.patch.dict(os.environ, setting, clear=True),
        mock.patch.object(dist, "ProcessGroupNCCL", engine, create=True),
    ):
        seen = nccl_module.connect(None, "name", 0, [0], timedelta(seconds=1))
        assert (seen, dict(os.environ)) == ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}, setting)
