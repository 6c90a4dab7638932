"""The DDP helpers, against stock DistributedDataParallel on gloo."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import omnidist
from omnidist.compat import ddp
from omnidist.runtime.group import current_communicator


@pytest.fixture(autouse=True)
def without_accelerators(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


needs_cpu_ranks = pytest.mark.skipif(torch.cuda.is_available(), reason="ranks would take the GPU")


@pytest.mark.slow
@needs_cpu_ranks
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}, {"static_graph": True}],
    ids=["default", "many bucket views", "static graph"],
)
def test_wrap_model_trains_as_stock_ddp_does(pair, options):
    def work():
        handler = ddp.DDPHandler()
        torch.manual_seed(ddp.get_rank())
        model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 2))
        stock = DistributedDataParallel(copy.deepcopy(model), **options)
        hooked = handler.wrap_model(model, **options)
        assert type(hooked) is DistributedDataParallel
        assert handler.get_actual_model(hooked) is model
        initial = nn.utils.parameters_to_vector(model.parameters()).detach()
        batches, calls = torch.randn(4, 8, 5), []
        for each in stock, hooked:
            before = current_communicator().calls
            for batch in batches:
                each.zero_grad(set_to_none=False)
                (each(batch) - 1).square().mean().backward()
                with torch.no_grad():
                    for param in each.parameters():
                        param -= 0.1 * param.grad
            calls.append(current_communicator().calls - before)
        assert calls[0] == 0 and calls[1] >= len(batches), "the hook did not carry the gradients"
        # Halving is exact, so with two ranks the order of adding and dividing changes no bit.
        torch.testing.assert_close(hooked.state_dict(), stock.state_dict(), rtol=0, atol=0)
        final = nn.utils.parameters_to_vector(model.parameters()).detach()
        assert not torch.equal(final, initial)
        return final

    assert torch.equal(*pair.run(work))


@pytest.mark.slow
@needs_cpu_ranks
def test_sparse_unused_and_accumulated_gradients(pair):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 1, sparse=True)
            self.heads = nn.ParameterList(torch.ones(()) for _ in range(3))

        def forward(self, index):
            return self.table(torch.tensor([index])).sum() + 3 * self.heads[index]

    def work():
        net = Net()
        wrapped = ddp.DDPHandler().wrap_model(net, find_unused_parameters=True)
        with wrapped.no_sync():
            wrapped(ddp.get_rank()).backward()
        wrapped(ddp.get_rank()).backward()
        heads = [head.grad if head.grad is None else head.grad.item() for head in net.heads]
        return net.table.weight.grad.to_dense().flatten().tolist(), heads

    assert pair.run(work) == [([1, 1, 0], [3, 3, None])] * 2


@pytest.mark.slow
@needs_cpu_ranks
def test_a_group_of_the_callers_own_is_respected(pools):
    def work():
        own = [dist.new_group([rank]) for rank in range(2)][ddp.get_rank()]
        wrapped = ddp.DDPHandler().wrap_model(nn.Linear(1, 1), process_group=own)
        wrapped(torch.tensor([ddp.get_rank() + 1.0])).backward()
        return wrapped.module.weight.grad.item()

    assert pools(2, "shm").run(work) == [1, 2]


@pytest.mark.slow
@needs_cpu_ranks
def test_a_skipped_backward_pass_is_an_error_and_no_hang(pools):
    def work():
        wrapped = ddp.DDPHandler().wrap_model(nn.Linear(1, 1))
        loss = wrapped(torch.ones(1)).sum()
        with pytest.raises(omnidist.MismatchError, match=r"(?s)avg_tensor.*barrier"):
            loss.backward() if ddp.is_main_process() else ddp.barrier()

    pools(2, "shm").run(work)


@pytest.mark.slow
@needs_cpu_ranks
def test_the_handlers_attributes_and_the_functions_match_the_job(pool):
    def work():
        handler = ddp.DDPHandler()
        handler.barrier()
        ddp.barrier()
        loss = torch.tensor(float(ddp.get_rank()), requires_grad=True)
        mean = ddp.reduce_mean(loss)
        assert not mean.requires_grad and loss.item() == ddp.get_rank()
        assert ddp.init_distributed() == torch.device("cpu")
        assert ddp.is_dist_avail_and_initialized() == dist.is_initialized()
        assert ddp.is_distributed_available_and_initialized() == dist.is_initialized()
        backends = ddp.get_distributed_backend(use_cuda=True), ddp.get_distributed_backend(False)
        answers = ddp.get_world_size(), ddp.is_main_process(), ddp.should_distribute(), backends
        return vars(handler), omnidist.local_rank(), answers, mean.item()

    size = pool.size
    for rank, (attributes, local_rank, answers, mean) in enumerate(pool.run(work)):
        assert attributes == {
            "is_avail": size > 1,
            "world_size": size,
            "local_rank": local_rank,
            "is_main": rank == 0,  # not on each host's first rank
            "assigned_device": "cpu",
            "device_type": "cpu",
        }
        assert answers == (size, rank == 0, size > 1, ("nccl", "gloo") if size > 1 else (None,) * 2)
        assert mean == (size - 1) / 2


def test_a_lone_process_wraps_nothing_and_creates_no_group():
    handler, model = ddp.DDPHandler(), nn.Linear(1, 1)
    assert handler.wrap_model(model) is handler.get_actual_model(model) is model
    assert not ddp.is_dist_avail_and_initialized()
    assert not ddp.is_distributed_local_debug()
    handler.end()


@pytest.mark.parametrize(
    ("cuda", "mps", "ranks", "chosen", "wanted"),
    [
        (True, True, 2, "cpu", "cuda"),
        (True, False, 2, "cuda:3", None),
        (False, True, 1, "cpu", "mps"),
        (False, True, 2, "cpu", None),
    ],
)
def test_choice_of_device(monkeypatch, cuda, mps, ranks, chosen, wanted):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(omnidist, "everyone", lambda: mock.Mock(size=ranks))
    monkeypatch.setattr(omnidist, "get_device", lambda: torch.device(chosen))
    monkeypatch.setattr(omnidist, "init", lambda device, backend: device)
    assert ddp.init_distributed() == wanted


def test_a_real_job_ignores_local_debugging(pools):
    def work():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DISTRIBUTED_LOCAL_DEBUG", "1")
            return ddp.is_distributed_local_debug(), os.environ["WORLD_SIZE"]

    assert pools(2, "shm").run(work) == [(False, "2")] * 2


def test_a_bad_value_of_distributed_local_debug_is_named(monkeypatch):
    monkeypatch.setenv("DISTRIBUTED_LOCAL_DEBUG", "maybe")
    with pytest.raises(ValueError, match="DISTRIBUTED_LOCAL_DEBUG"):
        ddp.should_distribute()


def test_local_debugging_forms_a_real_group_of_one(jobs):
    script = """
        import psutil
        import torch.distributed as dist
        from omnidist.compat import ddp

        def use_group():
            value = torch.tensor(3.0)
            dist.all_reduce(value)  # torch's own, which raises without a group
            report([dist.get_world_size(), value.item(), ddp.reduce_mean(value).item()])

        report([ddp.should_distribute(), ddp.is_dist_avail_and_initialized()])
        handler = ddp.DDPHandler()
        use_group()
        listening = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        report([handler.is_avail, sorted({connection.laddr.ip for connection in listening})])
        handler.end()
        report(ddp.is_dist_avail_and_initialized())

        dist.init_process_group(ddp.get_distributed_backend(use_cuda=False))  # the script's own
        use_group()
        ddp.cleanup()
        ddp.cleanup()
        report(ddp.is_dist_avail_and_initialized())

        ddp.init_distributed("gloo")  # left for the exit to destroy
        use_group()
    """
    env = {"DISTRIBUTED_LOCAL_DEBUG": "1", "CUDA_VISIBLE_DEVICES": ""}
    used = [1, 3, 3]
    expected = [[True, False], used, [False, ["127.0.0.1"]], False, used, False, used]
    assert jobs.run(script, env=env).succeeded() == expected
