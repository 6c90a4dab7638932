"""A store that lives in rank 0's process ends with it. So that rank may have to stay a while."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from omnidist.control.failure_detector import FailureDetector
from omnidist.control.status import Column
from omnidist.errors import name_ranks, warn
from omnidist.runtime.bootstrap import Peers, World
from omnidist.system.settings import Settings
from omnidist.transport.collective.gloo import abort_gloo

_SILENCE_SECONDS = 60  # after which a rank that gives no sign of life counts as gone
_HEARTBEAT_SECONDS = 2
_READ_CAUSE_SECONDS = 1.5


def linger(world: World, torch_groups: Iterable[Any], clean: bool) -> None:
    """At the exit of the rank that serves the store."""
    if not world.peers:
        return
    detector = world.peers.detector
    if clean and detector.can_deadlock():
        # A peer that waits for this rank in one of torch's own calls must see it go.
        for group in torch_groups:
            with contextlib.suppress(RuntimeError):  # It has nothing for the CPU.
                backend = group._get_backend(torch.device("cpu"))
                if isinstance(backend, dist.ProcessGroupGloo):
                    abort_gloo(backend)
        _wait_for_other_ranks(detector, world.communicator.settings)
    elif detector.size > 2 and detector.has_lost_a_peer:
        # The rest need time to read the cause, or they would blame this rank.
        time.sleep(_READ_CAUSE_SECONDS)


def start_heartbeat(peers: Peers, settings: Settings) -> None:
    """From now on, if rank 0 will wait for this rank and cannot see its process."""
    detector = peers.detector

    def beat() -> None:
        for count in itertools.count():
            if detector.has_left_job:
                return
            detector.status_table.publish(Column.HEARTBEAT, {"beat": count})
            time.sleep(min(_HEARTBEAT_SECONDS, settings.timeout / 4))

    if (
        peers.rank_0_hosts_store
        and detector.rank
        and 0 not in detector.local_peers
        and not detector.sends_heartbeats
    ):
        detector.sends_heartbeats = True
        threading.Thread(target=beat, name="omnidist-heartbeat", daemon=True).start()


def _wait_for_other_ranks(detector: FailureDetector, settings: Settings) -> None:
    """Other teams may go on for hours, so there is no deadline for ranks that live."""
    start = time.monotonic()
    silence = min(_SILENCE_SECONDS, settings.timeout)
    last_seen = dict.fromkeys(range(1, detector.size), start)  # of those that are still to end
    beats: dict[int, object] = {}
    warned = False
    while True:
        now = time.monotonic()
        earlier, beats = (
            beats,
            dict(detector.status_table.read(Column.HEARTBEAT, last_seen) or beats),
        )
        beating = [rank for rank in beats if beats[rank] != earlier.get(rank)]
        last_seen |= {
            r: now
            for r in beating + detector.local_peers_in_state(last_seen, "running")
            if r in last_seen
        }
        ended = {*detector.ranks_that_left(), *detector.local_peers_in_state(last_seen, "gone")}
        last_seen = {r: at for r, at in last_seen.items() if r not in ended and now - at < silence}
        if not last_seen:
            return
        if not warned and now - start >= settings.stall_warning:
            warned = True
            warn(f"rank 0 has finished, but stays to serve the store for {name_ranks(last_seen)}.")
        time.sleep(min(0.005 + (now - start) / 10, 0.5))
