"""An MPI-style multiprocessing backend for reinforcement learning, on torch.distributed.

The names below, `omnidist.testing` and `omnidist.compat` are public.
All other modules are private.
"""

import sys as _sys

from torch.distributed import ReduceOp

from omnidist.errors import (
    CollectiveTimeout,
    DeadlockError,
    DesyncError,
    LaunchError,
    MismatchError,
    OmnidistError,
    PeerLostError,
)
from omnidist.launcher.enlisting import enlist as _enlist
from omnidist.launcher.forking import fork
from omnidist.launcher.launching import launch
from omnidist.ops.backward import Replica, replicate
from omnidist.ops.collectives import (
    all_gather_object,
    avg_tensor,
    barrier,
    broadcast_object,
    dist_all,
    dist_any,
    dist_avg,
    dist_cat,
    dist_max,
    dist_min,
    dist_op,
    dist_sum,
)
from omnidist.ops.gradients import avg_grads
from omnidist.ops.groups import split
from omnidist.ops.messages import Message, recv, send
from omnidist.ops.replicas import avg_params, check_synced, sync_optimizer, sync_params
from omnidist.ops.statistics import dist_statistics_scalar
from omnidist.ops.torch_style import (
    all_gather,
    all_reduce,
    allgather,
    allreduce,
    broadcast,
    gather,
    reduce,
    scatter,
)
from omnidist.rl.checkpoint import load_checkpoint, save_checkpoint
from omnidist.rl.metrics import Summary, reduce_metrics
from omnidist.rl.normalizer import RunningMeanStd
from omnidist.rl.profiling import profile
from omnidist.rl.published import PublishedParams
from omnidist.rl.queue import Queue
from omnidist.rl.ranks import local_share, print_once, seed_all
from omnidist.rl.runs import master_only, run_dir
from omnidist.rl.stopping import should_stop
from omnidist.rl.stragglers import Rollout
from omnidist.rl.wrappers import sync_normalizers
from omnidist.world import (
    get_device,
    get_rank,
    init,
    is_master,
    local_rank,
    local_world_size,
    node_rank,
    setup_distributed,
    shutdown,
    world_size,
)
from omnidist.world.group import Group, alone, everyone, get_group

__all__ = [
    "CollectiveTimeout",
    "DeadlockError",
    "DesyncError",
    "Group",
    "LaunchError",
    "Message",
    "MismatchError",
    "OmnidistError",
    "PeerLostError",
    "PublishedParams",
    "Queue",
    "ReduceOp",
    "Replica",
    "Rollout",
    "RunningMeanStd",
    "Summary",
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "allgather",
    "allreduce",
    "alone",
    "avg_grads",
    "avg_params",
    "avg_tensor",
    "barrier",
    "broadcast",
    "broadcast_object",
    "check_synced",
    "dist_all",
    "dist_any",
    "dist_avg",
    "dist_cat",
    "dist_max",
    "dist_min",
    "dist_op",
    "dist_statistics_scalar",
    "dist_sum",
    "everyone",
    "fork",
    "gather",
    "get_device",
    "get_group",
    "get_rank",
    "init",
    "is_master",
    "launch",
    "load_checkpoint",
    "local_rank",
    "local_share",
    "local_world_size",
    "master_only",
    "node_rank",
    "print_once",
    "profile",
    "recv",
    "reduce",
    "reduce_metrics",
    "replicate",
    "run_dir",
    "save_checkpoint",
    "scatter",
    "seed_all",
    "send",
    "setup_distributed",
    "should_stop",
    "shutdown",
    "split",
    "sync_normalizers",
    "sync_optimizer",
    "sync_params",
    "world_size",
]

# A pickle names the module of each function and class in it, so released modules keep their names.
_MOVED = {
    "cluster": "world.cluster",
    "collectives": "ops.collectives",
    "gradients": "ops.gradients",
    "replicas": "ops.replicas",
    "rl.spread": "ops.moments",
    "stats": "ops.statistics",
    "torch_style": "ops.torch_style",
}
_sys.modules.update(
    {f"omnidist.{old}": _sys.modules[f"omnidist.{new}"] for old, new in _MOVED.items()}
)

_enlist()
