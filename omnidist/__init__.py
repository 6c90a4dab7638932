"""omnidist is an MPI-style multiprocessing backend for RL, built on torch.distributed.

The names in `__all__`, `omnidist.testing` and `omnidist.compat` are public; the rest is private.
"""

from torch.distributed import ReduceOp

from omnidist.checkpoint.api import load_checkpoint, save_checkpoint
from omnidist.errors import (
    CollectiveTimeout,
    DeadlockError,
    DesyncError,
    LaunchError,
    MismatchError,
    OmnidistError,
    PeerLostError,
)
from omnidist.launcher.fork import fork
from omnidist.launcher.launch import launch
from omnidist.launcher.rank_hooks import install_hooks as _install_hooks
from omnidist.old_pickles import add_aliases as _add_aliases
from omnidist.ops.gradients import avg_grads
from omnidist.ops.messages import Message, recv, send
from omnidist.ops.replicate import Replica, replicate
from omnidist.ops.split import split
from omnidist.ops.state import avg_params, check_synced, sync_optimizer, sync_params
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
from omnidist.ops.values import (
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
from omnidist.rl.gym_normalizers import sync_normalizers
from omnidist.rl.metrics import Summary, reduce_metrics
from omnidist.rl.normalizers import RunningMeanStd
from omnidist.rl.profile import Profile, Row, profile
from omnidist.rl.published import PublishedParams
from omnidist.rl.queue import Queue
from omnidist.rl.rollout import Rollout
from omnidist.rl.runs import _Inert, master_only, run_dir
from omnidist.rl.seeding import local_share, print_once, seed_all
from omnidist.rl.stopping import should_stop
from omnidist.runtime.group import Group, alone, everyone, get_group
from omnidist.runtime.identity import (
    get_device,
    get_rank,
    is_master,
    local_rank,
    local_world_size,
    node_rank,
    world_size,
)
from omnidist.runtime.lifecycle import init, setup_distributed, shutdown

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

# A pickle names the module of each function and class in it. With the public name there, stored
# files still load when a private module moves. The last three are types that calls return.
for _item in (*map(globals().get, __all__), Profile, Row, _Inert):
    if _item is not ReduceOp:
        _item.__module__ = __name__

_add_aliases()
_install_hooks()
