"""The choice of device and back end, which needs no GPU."""

from types import SimpleNamespace

import pytest
import torch

from omnidist.runtime import joining
from omnidist.runtime.lifecycle import init, shutdown
from omnidist.runtime.process import process
from omnidist.system import devices
from omnidist.system.arguments import count_ranks


@pytest.fixture
def four_gpus(monkeypatch):
    """Mock four GPUs, and return a list that records each device that is made current."""
    current = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    return current


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [("cuda", [0, 1, 2, 3, 0]), ("cuda:2", [2, 3, 2, 3, 2]), ("cuda:3", [3] * 5)],
)
def test_gpus_go_by_local_rank_and_are_shared_when_too_few(four_gpus, wanted, expected):
    chosen = [devices.use_device(devices.check_device(wanted), local) for local in range(5)]
    assert chosen == four_gpus == [f"cuda:{index}" for index in expected]


def test_a_rank_that_sees_only_its_own_gpu_takes_it(four_gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert devices.use_device("cuda", 3) == "cuda:0"


@pytest.mark.parametrize("name", ["cpu", "cpu:0", "mps"])
def test_other_devices_have_no_index_and_select_no_gpu(four_gpus, monkeypatch, name):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.use_device(devices.check_device(torch.device(name)), 1) == name[:3]
    assert four_gpus == []


def test_a_new_group_counts_from_the_gpu_first_asked_for(four_gpus, monkeypatch):
    for name in ("device", "wanted_device"):  # put back afterwards
        monkeypatch.setattr(process, name, "cpu")
    init("cuda:2")
    shutdown()
    assert joining._implied_device(None) == "cuda:2"


def test_auto_counts_the_gpus_from_the_first_one_asked_for(four_gpus):
    assert [count_ranks("auto", name) for name in ("cuda", "cuda:3")] == [4, 1]


@pytest.mark.parametrize(
    "device", ["", "gpu", "CUDA", "cuda:", "cuda:-1", "cuda:4", "cuda:200", "cuda:256", "meta"]
)
def test_bad_devices_are_refused_by_name(four_gpus, device):
    with pytest.raises(ValueError, match=f"device.*{device!r}"):
        devices.check_device(device)


@pytest.mark.parametrize("device", [0, None, b"cpu"])
def test_a_device_is_a_string_or_a_torch_device(device):
    with pytest.raises(TypeError, match="device must be"):
        devices.check_device(device)


@pytest.mark.parametrize(("device", "cause"), [("cuda", "sees 0 GPUs"), ("mps", "no MPS")])
def test_missing_hardware_is_refused(monkeypatch, device, cause):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ValueError, match=cause):
        devices.check_device(device)


@pytest.mark.parametrize(
    ("ranks", "built", "expected"),
    [
        ([("a", "cuda:0", "X"), ("a", "cuda:1", "Y")], True, True),
        ([("a", "cuda:0", "X"), ("a", "cuda:1", "Y")], False, False),
        ([("a", "cuda:0", "X"), ("a", "cuda:0", "Y")], True, True),  # each sees only its own
        ([("a", "cuda:0", "X"), ("a", "cuda:1", "X")], True, False),  # one GPU, two numbers
        ([("a", "cuda:0", None), ("a", "cuda:0", None)], True, False),  # torch 2.4 has no uuid
        ([("a", "cuda:0", None), ("b", "cuda:0", None)], True, True),
        ([("a", "cuda:0", "X"), ("a", "cpu", None)], True, False),
        ([("a", "mps", None), ("b", "mps", None)], True, False),
    ],
)
def test_nccl_needs_a_gpu_of_its_own_for_every_rank(monkeypatch, ranks, built, expected):
    gpus = []
    for host, device, uuid in ranks:
        properties = SimpleNamespace(uuid=uuid) if uuid else SimpleNamespace()
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, p=properties: p)
        gpus.append(devices.gpu_identity(device, host))
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: built)
    assert devices.can_use_nccl(gpus) is expected
