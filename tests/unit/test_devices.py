"""The choice of device and back end, which needs no GPU."""

import contextlib
import io
import os
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from omnidist.cluster.placement import Placement
from omnidist.runtime import lifecycle
from omnidist.runtime.bootstrap import bootstrap_world, use_device
from omnidist.runtime.lifecycle import init, shutdown
from omnidist.runtime.process import process
from omnidist.system import devices
from omnidist.system.arguments import count_ranks
from omnidist.system.settings import Settings


@pytest.fixture
def four_gpus(monkeypatch):
    """Returns the devices that were made current."""
    current = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    return current


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [("cuda", [0, 1, 2, 3, 0]), ("cuda:2", [2, 3, 2, 3, 2]), ("cuda:3", [3] * 5)],
)
def test_gpus_go_by_local_rank_and_are_shared_when_too_few(four_gpus, wanted, expected):
    places = [Placement("torchrun", 5 + local, 10, local, 5, 1) for local in range(5)]
    chosen = [use_device(devices.check_device(wanted), place) for place in places]
    assert chosen == four_gpus == [torch.device("cuda", index) for index in expected]


def test_a_rank_that_sees_only_its_own_gpu_takes_it():
    assert devices.device_of_rank(torch.device("cuda"), 3, 1) == torch.device("cuda:0")


@pytest.mark.parametrize("name", ["cpu", "cpu:0", "mps"])
def test_other_devices_have_no_index_and_select_no_gpu(four_gpus, name):
    assert str(use_device(torch.device(name), Placement(local_rank=1))) == name[:3]
    assert four_gpus == []


def test_a_new_group_counts_from_the_gpu_first_asked_for(four_gpus, monkeypatch):
    for name in ("device", "wanted_device"):  # put back afterwards
        monkeypatch.setattr(process, name, torch.device("cpu"))
    init("cuda:2")
    shutdown()
    assert lifecycle._implied_device(None) == torch.device("cuda:2")


def test_auto_counts_the_gpus_from_the_first_one_asked_for(four_gpus):
    assert [count_ranks("auto", torch.device(name)) for name in ("cuda", "cuda:3")] == [4, 1]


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
        gpus.append(devices.gpu_identity(torch.device(device), host))
    assert devices.can_use_nccl(gpus, built) is expected


def join_on_gpus(visible=4, users=None, bound=None, launcher="torchrun", **settings):
    """In a pool's rank: forms a second world, with stand-ins for CUDA and for torch's groups.

    `users` has each rank's current GPU, if the script has made a group of NCCL's itself.
    """
    placement = replace(lifecycle.joined_world().placement, launcher=launcher)
    rank, store = placement.rank, dist.distributed_c10d._get_default_store()
    cuda = {
        "device_count": lambda: visible,
        "current_device": lambda: users[rank],
        "set_device": mock.Mock(),
        "get_device_properties": lambda gpu: SimpleNamespace(uuid=gpu if visible > 1 else rank),
    }
    device_id = bound and torch.device("cuda", bound[rank])
    groups = {
        "is_initialized": lambda: bool(users),
        "is_nccl_available": lambda: True,
        "get_backend_config": lambda: "cuda:nccl",
        "group": SimpleNamespace(WORLD=SimpleNamespace(bound_device_id=device_id)),
        "init_process_group": mock.Mock(),
        "ProcessGroupNCCL": mock.Mock(),
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(dist, create=True, **groups),
        mock.patch.dict(os.environ, LOCAL_RANK=""),
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        formed = bootstrap_world(
            store, placement, Settings(**settings), torch.device("cuda"), None, int
        )
        formed.communicator.nccl._connect()
        formed.communicator.free_resources()
        scripts = [call.kwargs["timeout"] for call in groups["init_process_group"].call_args_list]
        return SimpleNamespace(
            gpu=formed.device.index,
            made_current=cuda["set_device"].called,
            timeouts=[*scripts, groups["ProcessGroupNCCL"].call_args.args[-1]._timeout],
            local_rank=os.environ["LOCAL_RANK"],
            warning=stderr.getvalue(),
        )


@pytest.mark.parametrize(
    ("users", "bound", "expected", "made_current"),
    [
        ([3, 2], None, [3, 2], False),
        ([1, 0], None, [1, 0], False),
        ([0, 0], [0, 2], [0, 2], False),
        ([0, 0], None, [0, 1], True),  # It has chosen none.
    ],
)
def test_the_gpu_of_the_scripts_own_group_stands(pools, users, bound, expected, made_current):
    ranks = pools(2, "shm").run(join_on_gpus, users=users, bound=bound)
    assert [rank.gpu for rank in ranks] == expected
    assert [rank.made_current for rank in ranks] == [made_current] * 2


@pytest.mark.parametrize(
    ("settings", "scripts", "ours"),
    [
        ({}, None, 600),
        ({"timeout": 86400, "is_timeout_set": True}, timedelta(days=1), 600),
        ({"timeout": 60, "is_timeout_set": True}, timedelta(minutes=1), 60),
    ],
)
def test_nccl_keeps_torchs_deadline(pools, settings, scripts, ours):
    for rank in pools(2, "shm").run(join_on_gpus, **settings):
        assert rank.timeouts == [scripts, timedelta(seconds=ours)]


def test_tasks_that_see_one_gpu_each_are_told_what_to_change(pools):
    first, second = pools(2, "shm").run(join_on_gpus, visible=1, launcher="srun")
    assert "--gpus-per-node" in first.warning and second.warning == ""
    assert [first.local_rank, second.local_rank] == ["0", "0"]  # OmniSafe takes that GPU.
    ranks = pools(2, "shm").run(join_on_gpus, launcher="srun")
    assert [(rank.local_rank, rank.warning) for rank in ranks] == [("0", ""), ("1", "")]
