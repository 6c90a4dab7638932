"""The device and back end that ranks choose when they join a job, with mocks in place of GPUs."""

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

from omnidist.control.failure_detector import FailureDetector
from omnidist.runtime import lifecycle
from omnidist.runtime.bootstrap import bootstrap_world
from omnidist.system.settings import Settings


def join_on_gpus(visible=4, users=None, bound=None, launcher="torchrun", **settings):
    """On a pool's rank, bootstrap a second world, with mocks of CUDA and of torch's groups.

    If the script has made an NCCL group itself, `users` gives each rank's current GPU, and `bound`
    the GPU that the group is bound to, if any.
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
        detector, settings = FailureDetector(rank, placement.size, int), Settings(**settings)
        formed = bootstrap_world(detector, None, lambda: store, placement, settings, "cuda", None)
        formed.communicator.nccl._connect()
        formed.communicator.free_resources()
        scripts = [call.kwargs["timeout"] for call in groups["init_process_group"].call_args_list]
        return SimpleNamespace(
            gpu=torch.device(formed.device).index,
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
        ([0, 0], None, [0, 1], True),  # The script has chosen no GPU.
    ],
)
def test_the_gpu_of_the_scripts_own_nccl_group_is_kept(pools, users, bound, expected, made_current):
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
