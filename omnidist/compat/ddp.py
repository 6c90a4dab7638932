"""Provides the helpers that DistributedDataParallel scripts usually define for themselves."""

import os
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

import omnidist
from omnidist.arrays.dtypes import Value
from omnidist.cluster.roles import Role
from omnidist.control import store_setup
from omnidist.ops.drift import DriftCheck
from omnidist.ops.optimizer_hooks import StepTracker
from omnidist.ops.torch_style import require_everyone
from omnidist.runtime.lifecycle import joined_world
from omnidist.runtime.process import process
from omnidist.system import processes
from omnidist.system.settings import read_settings, read_switch

__all__ = [
    "DDPHandler",
    "barrier",
    "cleanup",
    "get_distributed_backend",
    "get_rank",
    "get_world_size",
    "init_distributed",
    "is_dist_avail_and_initialized",
    "is_distributed_available_and_initialized",
    "is_distributed_local_debug",
    "is_main_process",
    "reduce_mean",
    "should_distribute",
]

_BYPASSED = (
    "DistributedDataParallel averages gradients only if the loss is computed by calling the model "
    "that wrap_model() returned, and not through get_actual_model() or .module. For a model with "
    "several methods, use replicate() in place of wrap_model()."
)

barrier = omnidist.barrier
get_rank = omnidist.get_rank
get_world_size = omnidist.world_size
is_main_process = omnidist.is_master


class DDPHandler:
    """Joins the job, and wraps models for DistributedDataParallel. Every rank must create one.

    Attributes:
        is_avail: Whether there are several ranks, with or without GPUs.
        is_main: Whether this is global rank 0.
        assigned_device: The device that `init_distributed` chose, such as "cuda:1".
        device_type: "cuda" or "cpu", as `torch.autocast` takes it.
    """

    def __init__(self) -> None:
        device = init_distributed()
        require_everyone("DDPHandler")
        self.world_size = omnidist.world_size()
        self.local_rank = omnidist.local_rank()
        self.is_avail = self.world_size > 1
        self.is_main = omnidist.is_master()
        self.assigned_device = str(device)
        self.device_type = "cuda" if device.type == "cuda" else "cpu"

    def wrap_model(self, model: nn.Module, **options: Any) -> nn.Module:
        """Return `DistributedDataParallel(model, **options)`, or `model` if there is one rank.

        Every rank must call it, with the model already on its device. Parameters and buffers are
        overwritten with rank 0's. CPU gradients are averaged by omnidist's own collectives, unless
        `options` name another process group.

        Compute the loss by calling the returned model, or gradients are not averaged. An
        optimizer's first steps raise `DesyncError` if the ranks' parameters differ.
        """
        require_everyone("wrap_model")
        if not self.is_avail:
            return model
        devices = {param.device for param in model.parameters()}
        if len(devices) == 1 and (device := next(iter(devices))).type == "cuda":
            options.setdefault("device_ids", [device])
        wrapped = DistributedDataParallel(model, **options)
        if wrapped.process_group is dist.group.WORLD:
            if devices == {torch.device("cpu")}:
                wrapped.register_comm_hook(None, _average_bucket)
            name = "a model from wrap_model"
            StepTracker(name, [model], None, DriftCheck(name, [model], [], [], _BYPASSED))
        return wrapped

    def get_actual_model(self, model: nn.Module) -> nn.Module:
        """Return the original model, given the result of `wrap_model`."""
        actual: nn.Module = model.module if isinstance(model, DistributedDataParallel) else model
        return actual

    def barrier(self) -> None:
        """Wait until every rank has called `barrier`."""
        barrier()

    def end(self) -> None:
        """Leave the job, as `cleanup` does."""
        cleanup()


def init_distributed(backend: str | None = None) -> torch.device:
    """Join the job, if there is one, and return this rank's device. Every rank must call it.

    If `fork` or `omnidist.init` has chosen a GPU, that is the device. Otherwise it is the CUDA GPU
    for this rank's local rank. Without CUDA it is Apple's MPS, if that is available and the script
    runs as a single process, or else the CPU.
    """
    debug = is_distributed_local_debug()
    joined = process.world
    device = omnidist.init(_best_device(), backend=backend)
    if joined and joined.made_default_group and joined.device == "cpu" != device.type:
        warnings.warn(
            "the group was formed for the CPU, so GPU tensors go over gloo, not NCCL. "
            "Pass device='cuda' to fork().",
            stacklevel=2,
        )
    if debug and not dist.is_initialized():
        has_nccl = device.type == "cuda" and dist.is_nccl_available()
        _create_group_of_one(backend or ("cpu:gloo,cuda:nccl" if has_nccl else "gloo"))
    return device


def cleanup() -> None:
    """Leave the job and destroy torch's default process group, whoever made it. Safe to repeat."""
    world = process.world
    is_rank = process.identify()[0] is Role.RANK
    user_made_group = is_rank and not (world and world.made_default_group)
    omnidist.shutdown()
    if user_made_group and dist.is_initialized():
        dist.destroy_process_group()


def reduce_mean(tensor: Value) -> Tensor:
    """Return the mean over the ranks, as a new, detached tensor. Every rank must call it."""
    return omnidist.dist_avg(tensor)


def is_dist_avail_and_initialized() -> bool:
    """Return whether torch.distributed has a default process group. A single process has none."""
    return dist.is_available() and dist.is_initialized()


is_distributed_available_and_initialized = is_dist_avail_and_initialized


def should_distribute() -> bool:
    """Return whether there are several ranks or `is_distributed_local_debug()`, without joining."""
    return is_distributed_local_debug() or omnidist.everyone().size > 1


def get_distributed_backend(use_cuda: bool) -> str | None:
    """Return "nccl" if `use_cuda`, else "gloo"; or None if `should_distribute()` is false."""
    if not should_distribute():
        return None
    return "nccl" if use_cuda else "gloo"


def is_distributed_local_debug() -> bool:
    """Return whether DISTRIBUTED_LOCAL_DEBUG=1 asks for a real process group of one rank.

    If so, it also sets RANK, WORLD_SIZE and torch's other variables in `os.environ`, so that
    `init_distributed` or the script's own `init_process_group` creates that group. A job of several
    ranks ignores DISTRIBUTED_LOCAL_DEBUG.
    """
    if not read_switch(os.environ, "DISTRIBUTED_LOCAL_DEBUG") or omnidist.everyone().size > 1:
        return False
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR=processes.LOOPBACK)
    if not os.environ.get("MASTER_PORT"):
        os.environ["MASTER_PORT"] = str(processes.free_port())
    if interface := processes.loopback_interface():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return True


def _best_device() -> str | None:
    if omnidist.get_device().type != "cpu":
        return None  # Keep the device that `fork` or `init` chose.
    if torch.cuda.is_available():
        return "cuda"
    # DistributedDataParallel has no back end for MPS tensors.
    return "mps" if torch.backends.mps.is_available() and not should_distribute() else None


def _create_group_of_one(backend: str) -> None:
    # Avoid torch's env://, whose store listens on every network interface.
    timeout = store_setup.torch_timeout(read_settings(os.environ))
    store = store_setup.host_tcp_store(processes.LOOPBACK, processes.free_port(), timeout)
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    joined_world().made_default_group = True  # so that omnidist destroys the group at exit


# A pickle of a wrapped model names this function, so its name must stay.
def _average_bucket(state: object, bucket: dist.GradBucket) -> Future[Tensor]:
    """Average a bucket, as DDP's hook. It blocks, since a group runs one collective at a time."""
    gradients = bucket.buffer()
    if gradients.is_sparse:
        return allreduce_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]
    with omnidist.everyone():
        omnidist.avg_tensor(gradients)
    done: Future[Tensor] = Future()
    done.set_result(gradients)
    return done
