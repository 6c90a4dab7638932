"""Choosing a transport, so that all ranks choose the same."""

import os
from collections.abc import Callable, Sequence

import torch.distributed as dist

from omnidist.errors import LaunchError, name_ranks, warn
from omnidist.transport import shm
from omnidist.transport.base import Tally, Transport
from omnidist.transport.gloo import Gloo
from omnidist.transport.rendezvous import Rendezvous
from omnidist.transport.two_level import TwoLevel


def connect(
    rendezvous: Rendezvous,
    hosts: Sequence[Sequence[int]],
    requests: Sequence[str],
    spin: bool,
    poll: Callable[[], None],
    tally: Tally,
) -> tuple[Transport, str]:
    """Return the transport, and why it was chosen.

    `hosts` lists the ranks of each host, and `requests` each rank's OMNIDIST_TRANSPORT.
    """
    rank, store = rendezvous.rank, dist.PrefixStore("gloo", rendezvous.store)
    neighbours = next(ranks for ranks in hosts if rank in ranks)

    def gloo(index: int, size: int) -> Gloo:
        return rendezvous.connect(lambda: Gloo(store, index, size, poll, tally))

    if "gloo" in requests:
        obstacle = "OMNIDIST_TRANSPORT is gloo on " + name_ranks(
            peer for peer, name in enumerate(requests) if name == "gloo"
        )
    elif len(hosts) == rendezvous.size:
        obstacle = "each rank is alone on its host"
    else:
        local, obstacle = _share_memory(rendezvous, neighbours, spin, poll)
        if local and len(hosts) == 1:
            return local, "all ranks are on one host"
        if local:
            leaders = None
            if rank == neighbours[0]:
                leaders = gloo(hosts.index(neighbours), len(hosts))
            why = f"the ranks are on {len(hosts)} hosts"
            return TwoLevel(rank, hosts, local, leaders, tally), why
        if rank == 0 and "shm" not in requests:
            warn(f"using gloo, which is slower than shared memory: {obstacle}.")
    if "shm" in requests:
        raise LaunchError(f"OMNIDIST_TRANSPORT=shm, but shared memory cannot be had: {obstacle}.")
    return gloo(rank, rendezvous.size), obstacle


def _share_memory(
    rendezvous: Rendezvous, neighbours: Sequence[int], spin: bool, poll: Callable[[], None]
) -> tuple[Transport | None, str]:
    """Map one segment per host. If that fails on any rank, all get None and the reason."""
    handle = transport = problem = None
    try:
        if rendezvous.rank == neighbours[0]:
            handle = shm.create_segment(len(neighbours), spin)
    except OSError as error:
        problem = str(error)
    try:
        if received := rendezvous.all_gather(handle)[neighbours[0]]:
            try:
                transport = shm.SharedMemory(
                    shm.SegmentHandle(*received),
                    neighbours.index(rendezvous.rank),
                    len(neighbours),
                    poll,
                )
            except OSError as error:
                problem = str(error)
        problems = rendezvous.all_gather(problem)
    finally:
        if handle:
            os.close(handle.fd)
    for rank, problem in enumerate(problems):
        if problem:
            return None, f"on rank {rank}, {problem}"
    return transport, ""
