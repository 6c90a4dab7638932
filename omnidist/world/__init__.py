"""Who am I: this process's place in the job, and its group. The package's global state."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from omnidist.errors import LaunchError, OmnidistError, PeerLostError
from omnidist.system import cpus
from omnidist.system.devices import check_device
from omnidist.system.settings import read_settings
from omnidist.transport.gloo import leak
from omnidist.transport.watch import FINISHED, Watch
from omnidist.world import cluster, lineage, stores
from omnidist.world.cluster import Placement
from omnidist.world.group import Group, form_group, lone_group, use_device
from omnidist.world.lineage import Role


@dataclass
class _State:
    group: Group | None = None  # once joined
    lone: Group | None = None  # stands in while there is no group to join
    joined_as: Placement | None = None  # outlives the group
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    wanted_device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # as asked for
    store: dist.Store | None = None  # outlives the group too: rank 0 may be serving it
    serving: Watch | None = None  # of the latest group, if its store lives in this process
    parents_group: object = None  # in a forked child, torch still reports the parent's group
    parents_placement: Placement | None = None
    busy: threading.Lock = field(default_factory=threading.Lock)  # held during a collective
    no_collectives: str | None = None  # why none may be made just now
    observers: list[Callable[[Any], None]] = field(default_factory=list)  # of each finished Call
    tell_parent: Callable[[str], object] | None = None  # of "joining", "leaving", "exiting"


state = _State()


def init(
    device: str | torch.device | None = None,
    *,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
) -> torch.device:
    """Join the group that a launcher described, or adopt the one that torch.distributed has.

    Every rank must call it, though `fork` and the first collective do so themselves. A later call
    changes nothing but the `device`, if one is given. Returns this rank's device.

    `backend` is for torch.distributed's default group. `timeout`, in seconds, takes the place of
    OMNIDIST_TIMEOUT.
    """
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a string such as 'gloo', not {backend!r}")
    if backend and "nccl" in backend.lower() and not dist.is_nccl_available():
        raise ValueError(f"backend={backend!r}, but this build of torch has no NCCL; use 'gloo'")
    wanted = None if device is None else check_device(device)
    settings = read_settings(os.environ)
    if timeout is not None:
        settings = replace(settings, timeout=_seconds(timeout))

    state.lone = None  # Look again: a script may have set a launcher's variables itself.
    role, placement = identify()
    if placement.problem:
        raise LaunchError(placement.problem)
    if role is Role.RANK and not state.group:
        if state.tell_parent:
            state.tell_parent("joining")
        adopting = _users_group()
        if wanted is None:
            wanted = _implied_device(dist.get_backend() if adopting else backend)
        if adopting:
            lineage.claim(cluster.detect(os.environ))
        try:
            if not adopting and not state.store:
                state.store = stores.open_store(placement, settings)
            store = dist.distributed_c10d._get_default_store() if adopting else state.store
            assert store
            state.group = form_group(store, placement, settings, wanted, backend)
        except (dist.DistNetworkError, dist.DistStoreError) as error:
            raise PeerLostError(
                f"rank {placement.rank} lost the store while the group was forming. Rank 0 or its "
                f"launcher has exited, or is out of reach. torch reported: {error}"
            ) from None
        state.joined_as, state.device = state.group.placement, state.group.device
        if isinstance(state.store, dist.TCPStore) and stores.serves(placement):
            state.serving = state.group.watch
        setup_distributed()
    elif wanted is not None:
        state.device = use_device(wanted, placement)
    state.wanted_device = wanted or state.wanted_device
    if role is Role.LONE:
        state.lone = lone_group(placement, settings, state.device)
    return state.device


def shutdown() -> None:
    """Leave the group, without waiting for the other ranks. Also runs at exit.

    Destroys torch.distributed's default group only if omnidist made it. Calling it again does
    nothing. `init`, on every rank, forms a new group.
    """
    _leave("leaving", FINISHED, clean=True)


def get_rank() -> int:
    """This process's rank, from 0. Safe at any time, like all of the questions below."""
    return identify()[1].rank


def world_size() -> int:
    """The number of ranks in the job; 1 in a lone process."""
    return identify()[1].size


def local_rank() -> int:
    """This process's rank among those of its host."""
    return identify()[1].local_rank or 0


def local_world_size() -> int:
    """The number of ranks on this host."""
    return identify()[1].local_size or 1


def node_rank() -> int:
    """The number of this host, from 0."""
    return identify()[1].node_rank or 0


def is_master() -> bool:
    """Whether this is global rank 0, or a lone process. False in a rank's environment workers."""
    role, placement = identify()
    return placement.rank == 0 and role is not Role.WORKER


def get_device() -> torch.device:
    """This rank's device, as chosen by `fork` or `init`; the CPU before that."""
    return state.device


def setup_distributed() -> None:
    """Lower torch's thread count to this rank's fair share of the CPUs; never raise it.

    Local: any rank may call it alone. In a rank, `init` already does.
    """
    share = (state.group and state.group.threads) or cpus.thread_share(local_world_size())
    if share < torch.get_num_threads():
        torch.set_num_threads(share)


def identify() -> tuple[Role, Placement]:
    """What this process is, and where. Never joins, waits or raises."""
    if state.group:
        return Role.RANK, state.group.placement
    if _users_group():
        return Role.RANK, _adopted_placement()
    if state.lone:
        return Role.LONE, state.lone.placement
    role, placement = lineage.identify()
    if role is Role.WORKER:
        return role, state.parents_placement or placement
    if role is Role.RANK:
        return role, state.joined_as or placement
    return role, placement


def current_group() -> Group:
    """The group for a collective, joined now if need be."""
    if state.group:
        return state.group
    if state.lone and not _users_group():
        return state.lone
    role, placement = identify()
    if role is Role.WORKER:
        raise OmnidistError(
            f"This process is a multiprocessing child of rank {placement.rank}, not a rank, and "
            "cannot take part in collectives. Send the value to the rank, and make the call there. "
            "If the child is importing your script, put the training under "
            "`if __name__ == '__main__':`."
        )
    if role is Role.RANK and state.joined_as and not _users_group():
        raise OmnidistError("This rank has called shutdown(). Call init() on every rank to go on.")
    init()
    return current_group()


def _users_group() -> bool:
    return dist.is_initialized() and dist.group.WORLD is not state.parents_group


def _adopted_placement() -> Placement:
    rank, size = dist.get_rank(), dist.get_world_size()
    described = cluster.detect(os.environ)
    if (described.rank, described.size) == (rank, size) and not described.problem:
        return described
    return Placement("torch.distributed", rank, size, None, None, None)


def _implied_device(backend: str | None) -> torch.device:
    if state.device.type == "cpu" and backend and "nccl" in backend.lower():
        return check_device("cuda")
    return state.wanted_device


def _seconds(timeout: object) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be seconds or a timedelta, not {timeout!r}")
    if not timeout > 0:
        raise ValueError(f"timeout must be above 0, not {timeout!r}")
    return timeout


def _leave(event: str, how: str, clean: bool) -> None:
    if state.tell_parent:
        state.tell_parent(event)
    group, state.group, state.lone = state.group, None, None
    if not group:
        return
    group.watch.leave(f"rank {group.placement.rank} {how}")
    if not dist.is_initialized():
        return
    if not clean or (group.nccl and group.watch.failure):
        leak(dist.group.WORLD, group.nccl)  # Destroying waits for pending work; NCCL's, for peers.
    elif group.made_default_group:
        dist.destroy_process_group()
    elif group.nccl:
        dist.destroy_process_group(group.nccl.group)


def _at_exit() -> None:
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    how = f"has failed with {type(error).__name__}" if error else FINISHED
    _leave("exiting", how, clean=not error)
    if state.serving:
        state.serving.linger()


def _after_fork_in_child() -> None:
    # The threads behind these did not come along, and their destructors would wait for them.
    leak(state.group, state.store, state.parents_group)
    if dist.is_initialized():
        leak(*dist.distributed_c10d._world.pg_map)
        state.parents_group = dist.group.WORLD
    state.parents_placement = state.joined_as or state.parents_placement
    state.group = state.lone = state.joined_as = state.tell_parent = None
    state.store = state.serving = None
    state.busy, state.no_collectives, state.observers = threading.Lock(), None, []


# At import, so that subprocesses started before `fork` know that they are not the rank, and so
# that the user's own exit handlers, which run earlier, still have their group.
lineage.identify()
atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
