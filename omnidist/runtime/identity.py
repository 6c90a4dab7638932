"""Returns this process's rank, world size and device. No function here joins the job or waits."""

from typing import TYPE_CHECKING

from omnidist.cluster.roles import Role
from omnidist.runtime.group import unambiguous_group
from omnidist.runtime.process import process

if TYPE_CHECKING:
    import torch


def get_rank() -> int:
    """Return this process's rank, from 0, in the current group, which by default is the job.

    In the parent of `fork` it is -1 once the ranks have run, until the parent calls `init`.
    """
    return unambiguous_group().rank


def world_size() -> int:
    """Return the number of ranks in the current group (by default the job); 1 outside a job."""
    return unambiguous_group().size


def is_master() -> bool:
    """Return whether this is rank 0 of the current group.

    It is False in a rank's worker processes, and in the parent of `fork` once its ranks have run.
    """
    return get_rank() == 0 and process.identify()[0] is not Role.WORKER


def local_rank() -> int:
    """Return this process's rank among the ranks of its host, whatever the current group."""
    return process.identify()[1].local_rank or 0


def local_world_size() -> int:
    """Return the number of the job's ranks on this host."""
    return process.identify()[1].local_size or 1


def node_rank() -> int:
    """Return the index of this host in the job, from 0."""
    return process.identify()[1].node_rank or 0


def restart_count() -> int:
    """Return how often this job's ranks have been started again, by `max_restarts` or torchrun.

    It is 0 in the first attempt, and outside a job. On several hosts, each host counts its own.
    """
    return process.identify()[1].restarts


def get_device() -> "torch.device":
    """Return this rank's device, as chosen by `fork` or `init`; the CPU before that."""
    import torch  # not the lazy module, which torch.compile cannot trace

    return torch.device(process.device)
