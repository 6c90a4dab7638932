"""Tensors on a GPU in objects, messages, checkpoints and CUDA graphs."""

# ruff: noqa: F811

import contextlib
import pickle
from unittest import mock

import pytest
import torch

import omnidist as od
from omnidist import get_device, get_rank
from omnidist.calls import modes
from omnidist.launcher import tasks
from support.gpus import device, gpu_pair, two  # noqa: F401
from support.ranks import assert_same, bits, mlp, this_process


class SelfPickling(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


def by_message(value):
    od.send(value, 1 - get_rank())
    return od.recv().value


def by_broadcast(value):
    return [od.broadcast_object(value, src) for src in (0, 1)][1 - get_rank()]


def by_gather(value):
    return od.all_gather_object(value)[1 - get_rank()]


WAYS = pytest.mark.parametrize("swap", [by_message, by_broadcast, by_gather])


@WAYS
def test_tensors_in_objects_arrive_on_the_receivers_device(two, swap):
    def values(rank):
        x = torch.arange(4.0, device=get_device()) + rank
        return {
            "plain": x,
            "view": x[1::2],
            "new dtype": x.to(torch.float8_e4m3fn),
            "sparse": x.to_sparse(),
            "parameter": torch.nn.Parameter(x.clone()),
            "subclass": x.clone().as_subclass(SelfPickling),
            "on the CPU": x.cpu(),
        }

    @two.run
    def _():
        got, expected = swap(values(get_rank())), values(1 - get_rank())
        for name, tensor in expected.items():
            assert (type(got[name]), got[name].device) == (type(tensor), tensor.device), name
        assert bits(got) == bits(expected)


@WAYS
@pytest.mark.parametrize("receiver", ["cpu", "meta"])
def test_a_storage_does_not_go_to_the_senders_gpu(pools, swap, receiver):
    """A patch makes torch tag one storage as GPU 7's. The meta device mocks another GPU."""

    @pools(2, "shm").run
    def _():
        moves, stays = (torch.arange(4.0).as_subclass(SelfPickling) for _ in range(2))
        address = moves.data_ptr()
        tagger = 0, lambda storage: "cuda:7" * (storage.data_ptr() == address), lambda *_: None
        registry = [tagger, *torch.serialization._package_registry]
        with (
            mock.patch.object(torch.serialization, "_package_registry", registry),
            mock.patch.object(this_process(), "device", torch.device(receiver)),
        ):
            moved, stayed = swap([moves, stays])
        assert (moved.device.type, moved.shape, stayed.tolist()) == (receiver, (4,), [0, 1, 2, 3])
        assert moved.is_meta or moved.tolist() == [0, 1, 2, 3]


def test_a_task_for_ranks_on_gpus_does_not_go_to_the_callers_gpu():
    x = torch.arange(4.0)
    with mock.patch.object(torch.serialization, "location_tag", return_value="cuda:7"):
        task = tasks.pack_task(lambda y: (x + y).tolist(), [x + 1], {}, is_for_gpus=True)
    assert pickle.loads(tasks.run_task(task)) == [1, 3, 5, 7]


def test_published_parameters_reach_a_model_on_the_device(two):
    def run():
        model = mlp(get_rank()).to(get_device())
        with od.PublishedParams(model) as params:
            if get_rank() == 0:
                model.load_state_dict(mlp(7).state_dict())
                params.publish()
            params.refresh(1)
        return bits(list(model.parameters()))

    assert two.run(run) == [bits(list(mlp(7).parameters()))] * 2


def test_a_checkpoint_restores_each_ranks_random_state_on_the_device(two, tmp_path):
    def run():
        od.seed_all(0)
        x = torch.rand(5, device=get_device())
        od.save_checkpoint(tmp_path / "last.pt", None, x)
        expected = torch.rand(5, device=get_device())
        od.seed_all(1)
        assert_same(od.load_checkpoint(tmp_path / "last.pt")[1], x.cpu())
        assert_same(torch.rand(5, device=get_device()), expected)
        return expected.tolist()

    first, second = two.run(run)
    assert first != second


def test_views_on_the_device_load_as_views_on_the_cpu(device, tmp_path):
    flat = torch.arange(20.0, device=device)
    od.save_checkpoint(tmp_path / "last.pt", [flat[5:15], flat[10::2], flat.clone()[10:]])
    middle, tail, other = od.load_checkpoint(tmp_path / "last.pt")[0]
    middle.zero_()
    assert tail.is_cpu and tail.tolist() == [0, 0, 0, 16, 18]
    assert other.tolist() == list(range(10, 20))


@contextlib.contextmanager
def capturing():
    if get_device().type == "cuda":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield
        return
    cuda = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: True}
    with mock.patch.object(modes, "_HAS_CUDA", True), mock.patch.multiple(torch.cuda, **cuda):
        modes.MODE_CHECKS.append(modes.is_capturing)
        try:
            yield
        finally:
            modes.MODE_CHECKS.pop()


def test_a_call_is_refused_while_a_cuda_graph_is_captured(two):
    @two.run
    def _():
        x = torch.ones(3, device=get_device())
        with capturing():
            x.mul_(1)
            for call in od.avg_tensor, od.dist_cat, by_message, lambda x: od.dist_sum(1):
                with pytest.raises(od.OmnidistError, match="capture of a CUDA graph"):
                    call(x)
        assert od.dist_sum(x).tolist() == [2, 2, 2]
