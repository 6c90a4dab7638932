"""Imports the public names that need torch. `omnidist` imports this when one is first used."""

from torch.distributed import ReduceOp

from omnidist.checkpoint.api import load_checkpoint, save_checkpoint
from omnidist.checkpoint.resumable import resumable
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
