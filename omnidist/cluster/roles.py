"""Tells a rank from its subprocesses, which inherit its variables and so look just like it."""

import hashlib
import multiprocessing
import os
from enum import Enum

from omnidist.cluster import detect
from omnidist.cluster.placement import LONE, Placement

# "<pid> <digest of the placement>". A subprocess with another placement was launched afresh.
OWNER_VARIABLE = "_OMNIDIST_OWNER"
# If it is set, the rank is the very process that our launcher started, whatever that imports.
LEADER_VARIABLE = "_OMNIDIST_LEADER"


class Role(Enum):
    LONE = "a lone process"
    RANK = "a rank"
    WORKER = "a multiprocessing child of a rank"


def claim_rank(placement: Placement) -> None:
    """Record, for its subprocesses to see, that this process is the rank."""
    os.environ[OWNER_VARIABLE] = f"{os.getpid()} {_digest(placement)}"


def identify() -> tuple[Role, Placement]:
    """What this process is. The first process to see a placement becomes its rank."""
    placement = detect.detect(os.environ)
    owner, _, digest = os.environ.get(OWNER_VARIABLE, "").partition(" ")
    if digest == _digest(placement) and owner != str(os.getpid()):
        return (Role.WORKER, placement) if _from_multiprocessing() else (Role.LONE, LONE)
    if placement.folder and _from_multiprocessing():  # Its rank has yet to import omnidist.
        return Role.WORKER, placement
    if placement.launcher == LONE.launcher:
        return Role.LONE, placement
    if placement.folder and os.environ.get(LEADER_VARIABLE) and os.getsid(0) != os.getpid():
        return Role.LONE, LONE
    claim_rank(placement)
    return Role.RANK, placement


def _digest(placement: Placement) -> str:
    # Not the address: scripts set MASTER_ADDR and MASTER_PORT themselves, after their imports.
    launch = (placement.launcher, placement.job, placement.rank, placement.size)
    return hashlib.blake2b(repr(launch).encode(), digest_size=8).hexdigest()


def _from_multiprocessing() -> bool:
    # While a spawned child or a fork server imports the script, it has no parent_process() yet.
    importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    return importing or multiprocessing.parent_process() is not None
