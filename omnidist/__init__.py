"""omnidist is an MPI-style multiprocessing backend for RL, built on torch.distributed.

The names in `__all__`, `omnidist.vector`, `omnidist.testing` and `omnidist.compat` are public; the
rest is private. The names imported here need no torch. The others are in `torch_api.py`.
"""

import importlib as _importlib
import typing as _typing

from omnidist.errors import (
    CollectiveTimeout,
    DeadlockError,
    DesyncError,
    LaunchError,
    MismatchError,
    OmnidistError,
    PeerLostError,
    WorkerLostError,
)
from omnidist.launcher.fork import fork
from omnidist.launcher.launch import launch
from omnidist.launcher.rank_hooks import install_hooks as _install_hooks
from omnidist.old_pickles import add_aliases as _add_aliases
from omnidist.runtime.group import Group, alone, everyone, get_group
from omnidist.runtime.identity import (
    get_device,
    get_rank,
    is_master,
    local_rank,
    local_world_size,
    node_rank,
    restart_count,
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
    "WorkerLostError",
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
    "restart_count",
    "resumable",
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


_PICKLED_NAMES = {*__all__, "Profile", "Row", "_Inert"}  # The last three are types of results.


def _export(namespace: dict[str, object]) -> None:
    """Make the namespace's public objects attributes of this module.

    A pickle names the module of each function and class in it. With the public module there, stored
    files still load when a private module moves.
    """
    for name in _PICKLED_NAMES & namespace.keys():
        item = globals()[name] = namespace[name]
        if name != "ReduceOp":  # which is torch's
            item.__module__ = __name__


if _typing.TYPE_CHECKING:
    from omnidist.torch_api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name not in _PICKLED_NAMES:
            raise AttributeError(f"module 'omnidist' has no attribute {name!r}")
        _export(vars(_importlib.import_module("omnidist.torch_api")))
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_export(globals())
_add_aliases()
_install_hooks()
