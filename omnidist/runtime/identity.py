"""Who am I. These questions are local: they never join the job or wait."""

import torch

from omnidist.cluster.roles import Role
from omnidist.runtime.group import unambiguous_group
from omnidist.runtime.process import process


def get_rank() -> int:
    """This process's rank in the current group, from 0. Outside any `with group:`, in the job.

    It is -1 in the parent of `fork` once its ranks have run, until that calls `init`.
    """
    return unambiguous_group().rank


def world_size() -> int:
    """The number of ranks in the current group, by default the job; 1 in a lone process."""
    return unambiguous_group().size


def is_master() -> bool:
    """Whether this is rank 0 of the current group.

    False in a rank's environment workers, and in the parent of `fork` once its ranks have run.
    """
    return get_rank() == 0 and process.identify()[0] is not Role.WORKER


def local_rank() -> int:
    """This process's rank among those of its host, whatever the current group."""
    return process.identify()[1].local_rank or 0


def local_world_size() -> int:
    """The number of the job's ranks on this host."""
    return process.identify()[1].local_size or 1


def node_rank() -> int:
    """The number of this host, from 0."""
    return process.identify()[1].node_rank or 0


def get_device() -> torch.device:
    """This rank's device, as chosen by `fork` or `init`; the CPU before that."""
    return process.device
