"""Chooses and connects a group's transport for collectives, the same one on every member."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist

from omnidist.control.rendezvous import Rendezvous, share_file
from omnidist.errors import LaunchError, warn
from omnidist.transport.collective import shm
from omnidist.transport.collective.base import ArrivalCounter, Transport, WaitHandler
from omnidist.transport.collective.gloo import GlooTransport, connect_gloo
from omnidist.transport.collective.hierarchical import Hierarchical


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

    def gloo(index: int, count: int) -> GlooTransport:
        store = dist.PrefixStore("gloo", rendezvous.store)
        group = rendezvous.connect(lambda: connect_gloo(store, index, count, options.interface))
        return GlooTransport(group, waiter, counter)

    if options.gloo_reason:
        reason = options.gloo_reason
    elif len(hosts) == size:
        reason = "each rank is alone on its host"
    else:
        index, count = here.index(rank), len(here)
        local, reason = share_file(
            rendezvous,
            here[0],
            partial(shm.create_segment, count),
            lambda segment: shm.SharedMemoryTransport(
                segment, index, count, options.spin, waiter.poll
            ),
        )
        if local and len(hosts) == 1:
            return local, "all ranks are on one host"
        if local:
            leaders = gloo(hosts.index(here), len(hosts)) if rank == here[0] else None
            why = f"the ranks are on {len(hosts)} hosts"
            return Hierarchical(rank, hosts, local, leaders, counter), why
        if rank == 0 and not options.shm_required:
            warn(f"using gloo, which is slower than shared memory: {reason}.")
    if options.shm_required:
        raise LaunchError(f"OMNIDIST_TRANSPORT=shm, but shared memory cannot be had: {reason}.")
    return gloo(rank, size), reason
