"""Distinguishes a rank from its subprocesses, which inherit its variables and so resemble it."""

import hashlib
import os
import sys
from enum import Enum

from omnidist.cluster import detect
from omnidist.cluster.placement import LONE, Placement

# Holds the rank's pid and a digest of its placement. A child with another placement is a new rank.
OWNER_VARIABLE = "_OMNIDIST_OWNER"
# If set, only the process that our launcher started is the rank, even if it never imports omnidist.
LEADER_VARIABLE = "_OMNIDIST_LEADER"
# Set in each worker of a vector environment. It tells the worker how to reach its caller.
VECTOR_WORKER_VARIABLE = "_OMNIDIST_VECTOR_WORKER"


class Role(Enum):
    LONE = "a lone process"
    RANK = "a rank"
    WORKER = "a rank's multiprocessing child, or a worker of its vector environment"


def claim_rank(placement: Placement) -> None:
    """Record in the environment that this process is the rank, for its subprocesses to see."""
    os.environ[OWNER_VARIABLE] = f"{os.getpid()} {_digest(placement)}"


def identify() -> tuple[Role, Placement]:
    """Return this process's role and placement. The first process to see a placement claims it."""
    placement = detect.detect(os.environ)
    owner, _, digest = os.environ.get(OWNER_VARIABLE, "").partition(" ")
    if digest == _digest(placement) and owner != str(os.getpid()):
        is_worker = is_multiprocessing_child() or VECTOR_WORKER_VARIABLE in os.environ
        return (Role.WORKER, placement) if is_worker else (Role.LONE, LONE)
    if placement.folder and is_multiprocessing_child():  # Its rank has not imported omnidist yet.
        return Role.WORKER, placement
    if placement.launcher == LONE.launcher:
        return Role.LONE, placement
    if placement.folder and os.environ.get(LEADER_VARIABLE) and os.getsid(0) != os.getpid():
        return Role.LONE, LONE
    claim_rank(placement)
    return Role.RANK, placement


def _digest(placement: Placement) -> str:
    # Omit the address: scripts set MASTER_ADDR and MASTER_PORT themselves, after their imports.
    launch = (placement.launcher, placement.job, placement.rank, placement.size)
    return hashlib.blake2b(repr(launch).encode(), digest_size=8).hexdigest()


def is_multiprocessing_child() -> bool:
    module = sys.modules.get("multiprocessing.process")  # Such a child has always imported it.
    return is_spawning() or bool(module and module.parent_process())


def is_spawning() -> bool:
    """Return whether this is a spawned child or a fork server, and is importing the script."""
    module = sys.modules.get("multiprocessing.process")
    return bool(module and getattr(module.current_process(), "_inheriting", False))
