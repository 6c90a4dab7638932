"""Creates a group from a list of its members. The job's other ranks take no part."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from omnidist.control.rendezvous import Rendezvous
from omnidist.control.torch_store import StoreArrivalCounter
from omnidist.errors import ranks_by_value
from omnidist.runtime.bootstrap import World
from omnidist.runtime.communicator import Communicator
from omnidist.runtime.transport_choice import connect_nccl, connect_transport
from omnidist.system import devices
from omnidist.transport.collective.base import barrier

MAX_OPEN_GROUPS = 4096


def create_group(
    world: World, id: str, label: str, ranks: tuple[int, ...], call: str
) -> Communicator:
    """Connect a new group. All `ranks` must call it, with one `id` that is unique in the job."""
    peers, settings = world.peers, world.communicator.settings
    if peers:
        peers.detector.has_subgroups = True
    detector = peers.detector if peers else None
    group = Communicator(id, label, ranks, world.placement.rank, settings, detector)
    if not peers or group.size == 1:
        return group
    try:
        group.call, group.is_busy = call, True
        hosts = ranks_by_value(peers.hosts[rank] for rank in ranks)
        counter = StoreArrivalCounter(peers.torch_store, id, group.size)
        options, could_share = peers.transport_options, len(hosts) < group.size
        options = replace(options, shm_required=options.shm_required and could_share)
        with rendezvous_in(group) as rendezvous:
            group.transport, _ = connect_transport(rendezvous, hosts, options, group, counter)
    except BaseException as error:
        group.abandon_exchange(error)
        raise
    finally:
        group.is_busy = False
        if group.failure:
            group.free_resources()
    if devices.can_use_nccl([peers.gpus[rank] for rank in ranks]):
        group.nccl = connect_nccl(group, peers.torch_store, world.device, peers.nccl_disconnects)
    return group


@contextlib.contextmanager
def rendezvous_in(group: Communicator) -> Iterator[Rendezvous]:
    """Let the members meet in the store. The block counts as one of the group's exchanges."""
    assert group.detector
    id = f"{group.id} {group.exchanges}"
    rendezvous = Rendezvous(group.detector.store, id, group.ranks, group.waiter(0))
    is_done = False  # Until then, a member may still need to read this rank's values.
    try:
        yield rendezvous
        barrier(group.transport, 0)
        group.exchanges += 1
        is_done = True
    finally:
        rendezvous.close(remove_values=is_done)
