"""Choosing a transport, so that all ranks choose the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist

from omnidist.control.rendezvous import Rendezvous, share_file
from omnidist.errors import LaunchError, warn
from omnidist.transport.collective import shm
from omnidist.transport.collective.base import Tally, Transport, Waiter
from omnidist.transport.collective.gloo import Gloo, connect_gloo
from omnidist.transport.collective.hierarchical import TwoLevel


@dataclass(frozen=True)
class Options:
    spin: bool  # every rank of this machine has a core
    interface: str | None  # for gloo
    why_gloo: str = ""  # if shared memory is not to be tried
    shm_required: bool = False


def connect(
    rendezvous: Rendezvous,
    hosts: Sequence[Sequence[int]],
    options: Options,
    waiter: Waiter,
    tally: Tally,
) -> tuple[Transport, str]:
    """Return the transport, and why it was chosen.

    `hosts` lists the ranks of each host. `tally` serves those that share no memory.
    """
    rank, size = rendezvous.rank, len(rendezvous.ranks)
    neighbours = next(ranks for ranks in hosts if rank in ranks)

    def gloo(index: int, count: int) -> Gloo:
        store = dist.PrefixStore("gloo", rendezvous.store)
        group = rendezvous.connect(lambda: connect_gloo(store, index, count, options.interface))
        return Gloo(group, waiter, tally)

    if options.why_gloo:
        obstacle = options.why_gloo
    elif len(hosts) == size:
        obstacle = "each rank is alone on its host"
    else:
        index, count = neighbours.index(rank), len(neighbours)
        local, obstacle = share_file(
            rendezvous,
            neighbours[0],
            partial(shm.create_segment, count),
            lambda segment: shm.SharedMemory(segment, index, count, options.spin, waiter.poll),
        )
        if local and len(hosts) == 1:
            return local, "all ranks are on one host"
        if local:
            leaders = gloo(hosts.index(neighbours), len(hosts)) if rank == neighbours[0] else None
            why = f"the ranks are on {len(hosts)} hosts"
            return TwoLevel(rank, hosts, local, leaders, tally), why
        if rank == 0 and not options.shm_required:
            warn(f"using gloo, which is slower than shared memory: {obstacle}.")
    if options.shm_required:
        raise LaunchError(f"OMNIDIST_TRANSPORT=shm, but shared memory cannot be had: {obstacle}.")
    return gloo(rank, size), obstacle
