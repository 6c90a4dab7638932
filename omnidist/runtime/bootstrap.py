"""Creates the world group: the ranks meet, and agree on hosts, devices and a transport."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from omnidist.cluster import detect
from omnidist.cluster.placement import Placement
from omnidist.control import network, store_setup
from omnidist.control.failure_detector import FailureDetector
from omnidist.control.group_state import WORLD
from omnidist.control.rendezvous import Rendezvous
from omnidist.control.store import SharedStore
from omnidist.control.torch_store import OpenStore, StoreArrivalCounter, TorchStore, meet_at
from omnidist.control.waiter import JoinWaiter
from omnidist.errors import name_ranks, ranks_by_value, warn
from omnidist.runtime import p2p_setup
from omnidist.runtime.communicator import Communicator
from omnidist.runtime.transport_choice import TransportOptions, connect_nccl, connect_transport
from omnidist.system import cpus, devices, processes
from omnidist.system.lazy import dist, is_dist_initialized, torch
from omnidist.system.settings import Settings
from omnidist.system.shared_files import SharedFile
from omnidist.transport.collective.base import INTERFACE_VARIABLE


@dataclass
class Peers:
    """What a rank knows of the other ranks, and how it reaches them. Lists are by world rank."""

    detector: FailureDetector
    torch_store: TorchStore  # also the detector's store, unless the ranks share memory
    hosts: list[int]  # the index of each rank's host
    gpus: list[str | None]  # each rank's `gpu_identity`, or None if it is not to use NCCL
    transport_options: TransportOptions  # for connecting a new group
    rank_0_hosts_store: bool
    # Counts a `RankPool`'s tasks, so that one task's checkpoint paths are free in the next.
    generation: int = 0
    nccl_disconnects: list[Future[Any]] = field(default_factory=list)  # running in the background


@dataclass
class World:
    """This process's membership of the job: its placement, device and world communicator."""

    placement: Placement  # with the local rank, local size and node rank filled in
    communicator: Communicator
    device: str
    transport_reason: str = "there is one process"
    threads: int | None = None  # this rank's fair share of the CPUs
    # This rank's index among the ranks that may run on its CPUs, and their number.
    cpu_sharing: tuple[int, int] = 0, 1
    made_default_group: bool = False  # omnidist, not the user, initialised torch.distributed
    make_default_group: Callable[[], object] | None = None  # set if `init` is still to make it
    peers: Peers | None = None  # None in a job of one rank


def lone_world(placement: Placement, settings: Settings, device: str) -> World:
    return World(placement, Communicator(WORLD, "", (0,), 0, settings), device)


def bootstrap_world(
    detector: FailureDetector,
    shared_store: SharedStore | None,
    open_torch_store: OpenStore,
    placement: Placement,
    settings: Settings,
    wanted: str,
    backend: str | None,
    with_default_group: bool = True,
) -> World:
    """Meet the other ranks in `shared_store` or else torch's, and connect to them. Collective.

    It also creates torch.distributed's default group, unless the user has. If
    `with_default_group` is False, that is postponed until `init`, except when the ranks use NCCL.
    """
    rank, size, waiter = placement.rank, placement.size, JoinWaiter(detector, settings)
    if not is_dist_initialized():
        detect.unset_stale_variables(os.environ)
    store = detector.store = shared_store or meet_at(open_torch_store, rank, size, waiter)
    rendezvous = Rendezvous(store, WORLD, range(size), waiter)
    tcp_address = None if shared_store else store_setup.tcp_address(open_torch_store())
    own = {
        "machine": processes.machine_identity(),
        "node": placement.node_rank,
        "process": processes.expose_process(os.getpid()),
        "cpus": cpus.allowed(),
        "pinned": cpus.describe_openmp_pinning(),
        "own_gpu": _users_gpu(wanted),
        "visible_gpus": torch.cuda.device_count() if devices.is_gpu(wanted) else 0,
        "transport": settings.transport,
        "strict": settings.strict,
        "hosts_store": tcp_address is not None and store_setup.runs_tcp_server(placement),
        "nonce": os.urandom(8).hex(),
    }
    facts = rendezvous.all_gather(own)
    torch_store = store
    if not isinstance(torch_store, TorchStore):
        torch_store = TorchStore(rank, open_torch_store, facts[0]["nonce"])
    settings = replace(settings, strict=any(each["strict"] for each in facts))
    # Two of the launcher's nodes on one machine count as two hosts, but they share its CPUs.
    hosts = ranks_by_value((each["machine"], each["node"]) for each in facts)
    placement = _complete_placement(placement, hosts)
    here = {r: each for r, each in enumerate(facts) if each["machine"] == own["machine"]}
    masks = [set(each["cpus"]) for each in here.values()]
    own_mask = set(facts[rank]["cpus"])
    sharing = [r for r, mask in zip(here, masks, strict=True) if mask & own_mask]
    threads = cpus.thread_share(len(here), len(sharing))
    spin = len(here) <= min(len(set().union(*masks)), cpus.quota())
    detector.local_peers = _find_local_peers(rendezvous, here)
    if len(hosts) == 1 and not shared_store:  # Shared memory is quicker, and outlives rank 0.
        create = partial(SharedStore.create, size)
        detector.store = rendezvous.share_file(0, create, partial(SharedStore, rank))[0] or store

    # Keep the GPU that the script chose. If all ranks here are on GPU 0, assume it chose none.
    if own["own_gpu"] is not None and any(each["own_gpu"] for each in here.values()):
        device = f"cuda:{own['own_gpu']}"
    else:
        device = devices.use_device(wanted, placement.local_rank)
    gpu = devices.gpu_identity(device, facts[rank]["machine"])
    gpus = rendezvous.all_gather(None if (backend or "").lower() == "gloo" else gpu)
    has_nccl = devices.can_use_nccl(gpus)
    if len(here) > 1 and rank == min(here):
        _warn_of_bindings(list(here.values()), has_nccl and placement.launcher == "srun")
    if len(here) == size:
        interface = processes.loopback_interface()
    else:
        interface = network.choose_interface(rendezvous, tcp_address or placement.address)

    group = Communicator(WORLD, "", tuple(range(size)), rank, settings, detector)
    world = World(placement, group, device, threads=threads)
    world.cpu_sharing = sharing.index(rank), len(sharing)
    if size > 1:
        options = _transport_options([each["transport"] for each in facts], spin, interface)
        counter = StoreArrivalCounter(torch_store, WORLD, size)
        group.transport, world.transport_reason = connect_transport(
            rendezvous, hosts, options, group, counter
        )
        gloo_reason = world.transport_reason if group.transport.name == "gloo" else ""
        host_of = {peer: index for index, ranks in enumerate(hosts) for peer in ranks}
        options = replace(options, gloo_reason=gloo_reason)
        p2p_setup.connect_router(detector.router, rendezvous, hosts, options, settings.timeout)
        by_rank = [host_of[peer] for peer in range(size)]
        world.peers = Peers(detector, torch_store, by_rank, gpus, options, facts[0]["hosts_store"])
        if has_nccl:
            group.nccl = connect_nccl(group, torch_store, device, world.peers.nccl_disconnects)
    if not is_dist_initialized():
        backend = backend or ("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
        if interface:  # as a variable, so that torch's later groups use it too
            detect.export(os.environ, {INTERFACE_VARIABLE: interface})
        initialise = partial(_make_default_group, backend, torch_store, size, settings)
        if with_default_group or has_nccl:
            world.made_default_group = True
            rendezvous.connect(initialise)
        else:
            world.make_default_group = initialise
    rendezvous.all_gather(None)  # No rank may leave, and close its sockets, while others connect.
    if not shared_store:
        rendezvous.wait_until_all_have_read()
    if size > 1:
        _export_torchrun_variables(placement, facts[rank]["visible_gpus"])
    return world


def _make_default_group(backend: str, store: TorchStore, size: int, settings: Settings) -> None:
    # Keep torch's default timeout: nothing else ends the script's own NCCL call if a peer dies.
    use_torch_timeout = "nccl" in backend.lower() and not settings.is_timeout_set
    timeout = None if use_torch_timeout else store_setup.torch_timeout(settings)
    keys = store.prefixed("default")
    dist.init_process_group(backend, store=keys, rank=store.rank, world_size=size, timeout=timeout)


def _users_gpu(wanted: str) -> int | None:
    """Return the GPU of the script's own NCCL group, if it has one and `wanted` has no index."""
    if wanted != "cuda" or not is_dist_initialized():
        return None
    if "nccl" not in dist.get_backend_config().lower():
        return None
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    return int(bound.index) if bound else torch.cuda.current_device()


def _warn_of_bindings(here: list[dict[str, Any]], on_slurms_gpus: bool) -> None:
    """Warn if this machine's ranks are all pinned to one core, or cannot see each other's GPUs."""
    if (pinned := here[0]["pinned"]) and all(each["pinned"] == pinned for each in here):
        warn(
            f"all {len(here)} ranks of this host run on {pinned}. Unset that variable, or have the "
            "launcher give each rank its own cores."
        )
    if on_slurms_gpus and any(each["visible_gpus"] < len(here) for each in here):
        warn(
            "the ranks of this node cannot see each other's GPUs, as under srun --gpus-per-task. "
            "If NCCL fails with 'invalid device ordinal', ask for them with --gpus-per-node, or "
            "add --gpu-bind=none."
        )


def _export_torchrun_variables(placement: Placement, gpus: int) -> None:
    """Set LOCAL_RANK and MASTER_ADDR. OmniSafe needs both, and uses LOCAL_RANK as a GPU index."""
    local_rank = placement.local_rank or 0
    values = {"LOCAL_RANK": str(local_rank % gpus if gpus else local_rank)}
    if placement.address or placement.local_size == placement.size:
        values["MASTER_ADDR"] = placement.address or processes.LOOPBACK
    detect.export(os.environ, values)


def _complete_placement(placement: Placement, hosts: list[list[int]]) -> Placement:
    """Fill in the fields that the launcher did not give, from the ranks on each host."""
    node = next(index for index, ranks in enumerate(hosts) if placement.rank in ranks)
    found = {
        "node_rank": node,
        "local_rank": hosts[node].index(placement.rank),
        "local_size": len(hosts[node]),
    }
    missing = {name: value for name, value in found.items() if getattr(placement, name) is None}
    return replace(placement, **missing)  # type: ignore[arg-type]


def _transport_options(requests: list[str], spin: bool, interface: str | None) -> TransportOptions:
    """Combine `requests`, each rank's OMNIDIST_TRANSPORT, into the job's transport options."""
    for_gloo = [rank for rank, name in enumerate(requests) if name == "gloo"]
    gloo_reason = f"OMNIDIST_TRANSPORT is gloo on {name_ranks(for_gloo)}" if for_gloo else ""
    return TransportOptions(spin, interface, gloo_reason, shm_required="shm" in requests)


def _find_local_peers(
    rendezvous: Rendezvous, here: dict[int, Any]
) -> dict[int, processes.LocalPeer]:
    """Return the other ranks of this machine that can be monitored, given their facts. Collective.

    Each rank locks one byte of a shared file for as long as it lives, so its death can be seen.
    """
    rank, create = rendezvous.rank, partial(SharedFile.create, "omnidist-locks", 0)
    locks, _ = rendezvous.share_file(min(here), create, lambda file: file.lock_byte(rank))
    found = {
        peer: processes.LocalPeer(
            facts["process"], partial(locks.is_byte_locked, peer) if locks else None
        )
        for peer, facts in here.items()
        if peer != rank
    }
    return {peer: each for peer, each in found.items() if each.can_be_monitored}
