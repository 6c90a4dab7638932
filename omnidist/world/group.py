"""Forming a group: the ranks introduce themselves, and agree on hosts, devices and a transport."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist

from omnidist.errors import ranks_by_value
from omnidist.system import cpus, devices, host
from omnidist.system.settings import Settings
from omnidist.transport.base import Lone, Transport
from omnidist.transport.board import Board
from omnidist.transport.connect import connect
from omnidist.transport.nccl import Nccl
from omnidist.transport.rendezvous import Rendezvous
from omnidist.transport.watch import Watch
from omnidist.world import network, stores
from omnidist.world.cluster import Placement


@dataclass(slots=True)
class Group:
    """One rank's part in a group."""

    placement: Placement  # with nothing left unknown
    settings: Settings
    transport: Transport
    why_transport: str
    watch: Watch
    device: torch.device
    threads: int | None = None  # this rank's fair share
    made_default_group: bool = False
    nccl: Nccl | None = None
    rejected_calls: int = 0  # since the last mismatch


def lone_group(placement: Placement, settings: Settings, device: torch.device) -> Group:
    return Group(placement, settings, Lone(), "there is one process", Watch(0, 1, settings), device)


def form_group(
    store: dist.Store,
    placement: Placement,
    settings: Settings,
    wanted: torch.device,
    backend: str | None,
) -> Group:
    """Collective. Also initialises torch.distributed, unless the user has."""
    rank, size = placement.rank, placement.size
    rendezvous = Rendezvous(
        store, rank, size, settings, lambda peer: stores.has_exited(placement, peer)
    )
    peers = rendezvous.all_gather(
        {
            "machine": host.identity(),
            "node": placement.node_rank,
            "process": host.expose_process(os.getpid()),
            "cpus": cpus.allowed(),
            "transport": settings.transport,
            "strict": settings.strict,
        }
    )
    settings = replace(settings, strict=any(facts["strict"] for facts in peers))
    # Two agents on one machine are two hosts, as the launcher says, but they share its CPUs.
    hosts = ranks_by_value((facts["machine"], facts["node"]) for facts in peers)
    placement = _complete(placement, hosts)
    here = {r: facts for r, facts in enumerate(peers) if facts["machine"] == peers[rank]["machine"]}
    masks = [set(facts["cpus"]) for facts in here.values()]
    threads = cpus.thread_share(len(here), sum(not m.isdisjoint(cpus.allowed()) for m in masks))
    spin = len(here) <= min(len(set().union(*masks)), cpus.quota())
    rendezvous.neighbours = {
        peer: host.Neighbour(*facts["process"])
        for peer, facts in here.items()
        if peer != rank and facts["process"]
    }
    board = Board(rendezvous.store)
    watch = Watch(rank, size, settings, board, rendezvous.neighbours)

    device = use_device(wanted, placement)
    gpus = rendezvous.all_gather(devices.gpu_identity(device, peers[rank]["machine"]))
    nccl = (backend or "").lower() != "gloo" and devices.suits_nccl(gpus, dist.is_nccl_available())
    timeout = stores.torch_timeout(settings)
    made_default_group = not dist.is_initialized()
    if len(here) == size:
        interface = host.loopback_interface()
    else:
        interface = network.choose_interface(rendezvous, stores.address_of(store, placement))
    with _gloo_on(interface, keep=made_default_group):
        if size > 1:
            requests = [facts["transport"] for facts in peers]
            transport, why = connect(rendezvous, hosts, requests, spin, watch.poll, board)
        else:
            transport, why = Lone(), "there is one process"
        if made_default_group:
            initialise = partial(
                dist.init_process_group,
                backend or ("cpu:gloo,cuda:nccl" if nccl else "gloo"),
                store=dist.PrefixStore("default", rendezvous.store),
                rank=rank,
                world_size=size,
                timeout=timeout,
            )
            rendezvous.connect(initialise)
    group = Group(placement, settings, transport, why, watch, device, threads, made_default_group)
    if nccl and size > 1:
        group.nccl = Nccl(dist.new_group(backend="nccl", timeout=timeout), device)
    rendezvous.all_gather(
        None
    )  # No rank may leave, and close its sockets, while others still connect.
    rendezvous.close()
    return group


def use_device(wanted: torch.device, placement: Placement) -> torch.device:
    """Pick this rank's device, and make it the current one."""
    gpus = torch.cuda.device_count() if wanted.type == "cuda" else 0
    device = devices.device_of_rank(wanted, placement.local_rank or 0, gpus)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _complete(placement: Placement, hosts: list[list[int]]) -> Placement:
    """Fill in what the launcher left unsaid from where the ranks turned out to be."""
    node = next(index for index, ranks in enumerate(hosts) if placement.rank in ranks)
    found = {
        "node_rank": node,
        "local_rank": hosts[node].index(placement.rank),
        "local_size": len(hosts[node]),
    }
    unsaid = {name: value for name, value in found.items() if getattr(placement, name) is None}
    return replace(placement, **unsaid)  # type: ignore[arg-type]


@contextlib.contextmanager
def _gloo_on(interface: str | None, keep: bool) -> Iterator[None]:
    """The user's own choice wins. Ours is kept for the subgroups of a default group of ours."""
    if not interface or os.environ.get(network.INTERFACE_VARIABLE):
        yield
        return
    os.environ[network.INTERFACE_VARIABLE] = interface
    try:
        yield
    finally:
        if not keep:
            del os.environ[network.INTERFACE_VARIABLE]
