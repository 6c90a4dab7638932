"""Creates a group from a list of its members. The job's other ranks take no part."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from omnidist.control import stores
from omnidist.control.rendezvous import share_file
from omnidist.control.status import Column, StatusTable
from omnidist.control.store_client import StoreArrivalCounter
from omnidist.errors import LaunchError, ranks_by_value
from omnidist.runtime import store_linger
from omnidist.runtime.bootstrap import Peers, World
from omnidist.runtime.communicator import Communicator
from omnidist.runtime.transport_choice import connect_transport
from omnidist.system import devices
from omnidist.system.shared_files import SharedFile
from omnidist.system.threads import in_background
from omnidist.transport.collective import nccl
from omnidist.transport.collective.gloo import POLL_INTERVAL

T = TypeVar("T")


def create_group(
    world: World, id: str, label: str, ranks: tuple[int, ...], call: str
) -> Communicator:
    """Connect a new group. All `ranks` must call it, with one `id` that is unique in the job."""
    peers, settings = world.peers, world.communicator.settings
    if peers:
        peers.detector.has_subgroups = True
        store_linger.start_heartbeat(peers, settings)
    detector = peers.detector if peers else None
    group = Communicator(id, label, ranks, world.placement.rank, settings, detector)
    if group.size == 1:
        return group
    assert peers
    group.call = call
    rendezvous = _StatusTableRendezvous(group, peers.detector.status_table)
    group.busy_lock.pop()
    try:
        hosts = ranks_by_value(peers.hosts[rank] for rank in ranks)
        counter = StoreArrivalCounter(peers.store_client, id, group.size)
        options, could_share = peers.transport_options, len(hosts) < group.size
        options = replace(options, shm_required=options.shm_required and could_share)
        group.transport, _ = connect_transport(rendezvous, hosts, options, group, counter)
        group.transport.all_gather(0, b"")  # a barrier: all are done with the rendezvous
        group.exchanges += 1
    except BaseException as error:
        group.abandon_exchange(error)
        raise
    finally:
        rendezvous.close()
        group.busy_lock.append(True)
        if group.failure:
            group.free_resources()
    if devices.can_use_nccl([peers.gpus[rank] for rank in ranks], dist.is_nccl_available()):
        group.nccl = _create_nccl(group, peers, world.device)
    return group


def share_file_in_group(
    group: Communicator,
    maker: int,
    create: Callable[[], SharedFile],
    use: Callable[[SharedFile], T],
) -> tuple[T | None, str]:
    """Run `share_file` among the group's members, from inside one of the group's calls."""
    assert group.detector
    rendezvous = _StatusTableRendezvous(group, group.detector.status_table)
    try:
        shared = share_file(rendezvous, maker, create, use)
        group.transport.all_gather(0, b"")  # a barrier: all are done with the rendezvous
        group.exchanges += 1
        return shared
    finally:
        rendezvous.close()


def _create_nccl(group: Communicator, peers: Peers, device: torch.device) -> nccl.Nccl:
    def disconnect(backend: Any) -> None:
        """Disconnect in a thread, since NCCL may wait for peers and `Group.close` must not."""
        peers.nccl_disconnects[:] = [each for each in peers.nccl_disconnects if not each.done()]
        peers.nccl_disconnects.append(in_background(partial(nccl.disconnect, backend)))

    store = dist.PrefixStore(f"nccl/{group.id}", peers.store_client.store)
    timeout = stores.nccl_timeout(group.settings)
    connect = partial(nccl.connect, store, group.id, group.rank, group.ranks, timeout)
    return nccl.Nccl(device, connect, disconnect)


class _StatusTableRendezvous:
    """A `Rendezvous` through the status table, since keys in the job's store would pile up."""

    def __init__(self, group: Communicator, status_table: StatusTable):
        self.rank = group.rank
        self.ranks: Sequence[int] = group.ranks
        self._group = group
        self._table_store = _StatusTableStore(status_table, group.id, group.ranks)
        self.store: dist.Store = self._table_store
        self._rounds = 0

    def all_gather(self, value: object, while_waiting: Callable[[], object] = bool) -> list[Any]:
        def check() -> list[Any]:
            while_waiting()
            return self._table_store.find(key, len(self.ranks))

        self._rounds += 1
        key = f"round {self._rounds}"
        self._table_store.publish(key, value)
        return self._wait_for(check)

    def wait_for(self, rank: int, check: Callable[[], T | None]) -> T:
        return self._wait_for(check)

    def connect(self, constructor: Callable[[], T]) -> T:
        future = in_background(constructor)
        self._wait_for(future.done)
        try:
            return future.result()
        except RuntimeError as error:
            raise LaunchError(
                f"rank {self._group.world_rank} cannot connect {self._group.label}. On gloo each "
                "open group holds descriptors, so close those that you no longer need. "
                f"gloo reported: {error}"
            ) from None

    def close(self) -> None:
        self._table_store.is_closed = True
        if not self._group.failure:  # After a failure, a member may still need to read the entry.
            self._table_store.status_table.publish(Column.RENDEZVOUS, {self._group.id: None})

    def _wait_for(self, check: Callable[[], T | None]) -> T:
        start = polled = time.monotonic()
        while not (found := check()):
            if self._table_store.status_table.is_lost():
                advice = "Rank 0 or its launcher has exited, or is out of reach."
                self._group.waiter().raise_peer_lost("the job's store was lost", advice)
            if time.monotonic() - polled >= POLL_INTERVAL.total_seconds():
                self._group.poll()
                polled = time.monotonic()
            _back_off(start)
        return found


class _StatusTableStore(dist.Store):
    """A `dist.Store` on the status table, which gloo and the members use while they connect."""

    def __init__(self, status_table: StatusTable, id: str, ranks: Sequence[int]):
        super().__init__()
        self.status_table, self._id, self._ranks = status_table, id, ranks
        self._own: dict[str, object] = {}
        self.is_closed = False

    def publish(self, key: str, value: object) -> None:
        self._own = {**self._own, key: value}
        if not self.is_closed:
            self.status_table.publish(Column.RENDEZVOUS, {self._id: self._own})

    def find(self, key: str, count: int) -> list[Any]:
        """Return the members' values for `key` in order, or [] until `count` are published."""
        records = self.status_table.read(Column.RENDEZVOUS, self._ranks) or {}
        entries = [record.get(self._id, {}) for record in records.values()]
        values = [each[key] for each in entries if key in each]
        return values if len(values) >= count else []

    def set(self, key: str, value: Any) -> None:
        self.publish(key, bytes(value).hex())

    def get(self, key: str) -> bytes:
        start = time.monotonic()
        while not (values := self.find(key, 1)):
            if self.is_closed:
                raise RuntimeError("the group has stopped forming")
            _back_off(start)
        return bytes.fromhex(values[0])

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)


def _back_off(start: float) -> None:
    time.sleep(min(0.0001 + (time.monotonic() - start) / 20, POLL_INTERVAL.total_seconds()))
