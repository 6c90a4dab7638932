"""Connects this rank's message router at bootstrap, and closes it without losing messages."""

import contextlib
import os
from collections.abc import Sequence
from functools import partial

from omnidist.control import network
from omnidist.control.failure_detector import FailureDetector
from omnidist.control.rendezvous import StoreRendezvous, share_file
from omnidist.control.waiter import describe_ranks
from omnidist.errors import LaunchError, name_ranks, warn
from omnidist.runtime.transport_choice import TransportOptions
from omnidist.system.clock import RunningTime
from omnidist.system.settings import Settings
from omnidist.transport.p2p.router import Router
from omnidist.transport.p2p.shm import Rings

_DELIVERY_SECONDS_ON_FAILURE = 1  # how long a failing rank waits for its messages to arrive


def connect_router(
    router: Router,
    rendezvous: StoreRendezvous,
    hosts: Sequence[Sequence[int]],
    options: TransportOptions,
    timeout: float,
) -> None:
    """Link the router to every rank: by shared memory where possible, else ZeroMQ. Collective."""
    here = next(tuple(ranks) for ranks in hosts if router.rank in ranks)
    if not options.gloo_reason:
        rings, problem = share_file(
            rendezvous,
            here[0],
            partial(Rings.create, len(here)),
            lambda file: Rings(file, here, router.rank, options.spin, router.arrivals.append),
        )
        if rings:
            router.use_rings(rings)
        elif options.shm_required:
            raise LaunchError(
                f"OMNIDIST_TRANSPORT=shm, but messages cannot have shared memory: {problem}."
            )
        elif router.rank == 0:
            warn(f"messages use ZeroMQ, which is slower than shared memory: {problem}.")
    if len(router.links) == rendezvous.size:
        return

    if not router.rings:
        with contextlib.suppress(OSError):  # A rank with rings of its own can be woken faster.
            alone, on_arrival = (router.rank,), router.arrivals.append
            router.use_rings(Rings(Rings.create(1), alone, router.rank, False, on_arrival))

    # Imported here, since most jobs never need ZeroMQ.
    from omnidist.transport.p2p.zmq import ZmqLink
    from omnidist.transport.p2p.zmq_sockets import ZmqSockets

    token = rendezvous.all_gather(os.urandom(16).hex())[0]
    try:
        address = network.listening_address(options.interface, len(hosts) == 1)
        sockets = ZmqSockets(token, address, timeout)
    except OSError as error:
        raise LaunchError(f"rank {router.rank} cannot listen for messages: {error}") from None
    router.use_zmq_link(ZmqLink(router.rank, sockets), rendezvous.all_gather(sockets.address))


def close_router(detector: FailureDetector, settings: Settings, clean: bool) -> None:
    """Deliver what was sent, and close the router. The rank must have announced that it leaves."""
    limit = settings.timeout if clean else _DELIVERY_SECONDS_ON_FAILURE
    try:
        _wait_for_delivery(detector, settings, limit)
    finally:
        detector.router.close()


def warn_of_unread(routers: Sequence[Router]) -> None:
    if senders := [rank for router in routers for rank in +router.unread]:
        count = sum((+router.unread).total() for router in routers)
        warn(
            f"rank {routers[0].rank} leaves {count} message{'s' * (count > 1)} unread, from "
            f"{name_ranks(set(senders))}."
        )


def _wait_for_delivery(detector: FailureDetector, settings: Settings, limit: float) -> None:
    """Wait until peers have this rank's ZeroMQ messages, which would be lost if it exited first."""
    zmq_link, doorbell = detector.router.zmq_link, detector.router.doorbell
    rank, clock, warned = detector.rank, RunningTime(), False
    while zmq_link:
        sequence, waited = doorbell.doorbell_sequence(), clock.seconds()
        ranks = set(zmq_link.unacked_ranks())
        if ranks and waited > 0.05:
            ranks -= {*detector.ranks_that_left(), *detector.local_peers_in_state(ranks, "gone")}
        if not ranks:
            return
        if waited >= limit or all(map(zmq_link.sockets.is_unreachable, ranks)):
            warn(f"rank {rank} leaves before its messages have reached {name_ranks(ranks)}.")
            return
        if not warned and waited >= settings.stall_warning:
            warned = True
            head = f"rank {rank} has finished, but has waited {waited:.0f} s for its messages"
            details = describe_ranks(sorted(ranks), detector)
            warn("\n".join([f"{head} to reach {name_ranks(ranks)}.", *details]))
        doorbell.wait_for_doorbell(sequence, 0.1, False)
