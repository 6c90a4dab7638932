"""Chooses and connects a group's transports for collectives, the same on every member."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from omnidist.control import store_setup
from omnidist.control.group_state import GroupState
from omnidist.control.rendezvous import Rendezvous
from omnidist.control.torch_store import TorchStore
from omnidist.errors import LaunchError, warn
from omnidist.system.lazy import torch
from omnidist.system.threads import in_background
from omnidist.transport.collective import shm
from omnidist.transport.collective.base import ArrivalCounter, Transport, WaitHandler
from omnidist.transport.collective.hierarchical import Hierarchical

if TYPE_CHECKING:
    from omnidist.transport.collective.nccl import Nccl


@dataclass(frozen=True)
class TransportOptions:
    spin: bool  # whether waits may spin, as they may if each rank of this machine has a CPU
    interface: str | None  # the network interface for gloo and ZeroMQ
    gloo_reason: str = ""  # why shared memory must not be tried, or empty
    shm_required: bool = False


def connect_transport(
    rendezvous: Rendezvous,
    hosts: Sequence[Sequence[int]],
    options: TransportOptions,
    waiter: WaitHandler,
    counter: ArrivalCounter,
) -> tuple[Transport, str]:
    """Connect the group's transport, and return it with the reason for the choice. Collective.

    `hosts` lists the ranks of each host. `counter` is used if the ranks do not all share memory.
    """
    rank, size = rendezvous.rank, len(rendezvous.ranks)
    here = next(ranks for ranks in hosts if rank in ranks)

    def gloo(members: Sequence[int]) -> Transport:
        from omnidist.transport.collective import gloo  # not at the top, since it imports torch

        store = gloo.FunctionStore(rendezvous.set_value, partial(rendezvous.get_value, members))
        place = store, members.index(rank), len(members)
        group = rendezvous.connect(partial(gloo.connect_gloo, *place, options.interface))
        return gloo.GlooTransport(group, waiter, counter)

    if options.gloo_reason:
        reason = options.gloo_reason
    elif len(hosts) == size:
        reason = "each rank is alone on its host"
    else:
        index, count = here.index(rank), len(here)
        local, reason = rendezvous.share_file(
            here[0],
            partial(shm.create_segment, count),
            lambda segment: shm.SharedMemoryTransport(
                segment, index, count, options.spin, waiter.poll
            ),
        )
        if local and len(hosts) == 1:
            return local, "all ranks are on one host"
        if local:
            leaders = gloo([ranks[0] for ranks in hosts]) if rank == here[0] else None
            why = f"the ranks are on {len(hosts)} hosts"
            return Hierarchical(rank, hosts, local, leaders, counter), why
        if rank == 0 and not options.shm_required:
            warn(f"using gloo, which is slower than shared memory: {reason}.")
    if options.shm_required:
        raise LaunchError(f"OMNIDIST_TRANSPORT=shm, but shared memory cannot be had: {reason}.")
    return gloo(range(size)), reason


def connect_nccl(
    group: GroupState, store: TorchStore, device: str, disconnects: list[Future[Any]]
) -> "Nccl":
    """Return the group's NCCL transport, which connects at its first use.

    It disconnects in a thread, which it adds to `disconnects`, since NCCL may wait for peers and
    `Group.close` must not.
    """
    from omnidist.transport.collective import nccl

    def disconnect(backend: Any) -> None:
        disconnects[:] = [each for each in disconnects if not each.done()]
        disconnects.append(in_background(partial(nccl.disconnect, backend)))

    keys, timeout = store.prefixed(f"nccl/{group.id}"), store_setup.nccl_timeout(group.settings)
    connect = partial(nccl.connect, keys, group.id, group.rank, group.ranks, timeout)
    return nccl.Nccl(torch.device(device), connect, disconnect)
