"""Connects this rank's message router at bootstrap, and closes it without losing messages."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace

from omnidist.control import network
from omnidist.control.failure_detector import FailureDetector
from omnidist.control.rendezvous import Rendezvous
from omnidist.control.waiter import Waiter
from omnidist.errors import CollectiveTimeout, LaunchError, name_ranks, warn
from omnidist.native import load_extension
from omnidist.runtime.transport_choice import TransportOptions
from omnidist.system.settings import Settings
from omnidist.system.shared_files import SharedFile
from omnidist.transport.p2p.router import Router

_DELIVERY_SECONDS_ON_FAILURE = 1  # how long a failing rank waits for its messages to arrive


def connect_router(
    router: Router,
    rendezvous: Rendezvous,
    hosts: Sequence[Sequence[int]],
    options: TransportOptions,
    timeout: float,
) -> None:
    """Link the router to every rank: by shared memory where possible, else ZeroMQ. Collective."""
    here = next(tuple(ranks) for ranks in hosts if router.rank in ranks)
    if not options.gloo_reason:
        is_mapped, problem = rendezvous.share_file(
            here[0],
            lambda: SharedFile.create("omnidist-rings", load_extension().rings_bytes(len(here))),
            lambda file: router.map_rings(file, here, options.spin),
        )
        if not is_mapped:
            router.close()  # The file may have failed on another rank only.
        if not is_mapped and options.shm_required:
            raise LaunchError(
                f"OMNIDIST_TRANSPORT=shm, but messages cannot have shared memory: {problem}."
            )
        if not is_mapped and router.rank == 0:
            warn(f"messages use ZeroMQ, which is slower than shared memory: {problem}.")
    if len(router.local_ranks) == len(rendezvous.ranks):
        return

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
    if not clean:
        settings = replace(settings, timeout=_DELIVERY_SECONDS_ON_FAILURE)
    try:
        _wait_for_delivery(detector, settings)
    finally:
        detector.router.close()


def warn_of_unread(routers: Sequence[Router]) -> None:
    if count := sum(router.dropped for router in routers):
        senders = {rank for router in routers for rank in router.dropped_from}
        warn(
            f"rank {routers[0].rank} leaves {count} message{'s' * (count > 1)} unread, from "
            f"{name_ranks(senders)}."
        )


def _wait_for_delivery(detector: FailureDetector, settings: Settings) -> None:
    """Wait until peers have this rank's ZeroMQ messages, which would be lost if it exited first."""
    if not (link := detector.router.zmq_link):
        return
    waiter = Waiter(detector, settings, "at its exit", " to take its messages")
    with contextlib.suppress(CollectiveTimeout):
        while ranks := link.unacked_ranks():
            ranks = sorted(set(ranks) - detector.ended_ranks(ranks))
            if all(map(link.sockets.is_unreachable, ranks)):
                break
            waiter.pause(ranks)
    if ranks:
        warn(f"rank {detector.rank} leaves before its messages have reached {name_ranks(ranks)}.")
