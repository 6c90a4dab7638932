"""Keeps rank 0 alive after its script ends, while other ranks need the store that it hosts."""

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

_SILENCE_SECONDS = 60  # A rank with no sign of life for this long counts as gone.
_HEARTBEAT_SECONDS = 2
_READ_CAUSE_SECONDS = 1.5


def linger(world: World, torch_groups: Iterable[Any], clean: bool) -> None:
    """Delay the exit of the rank that hosts the store, for as long as others may need it."""
    if not world.peers:
        return
    detector = world.peers.detector
    if clean and detector.can_deadlock():  # With `split` or messages, others can go on without us.
        # Abort torch's groups, so that a peer that waits for this rank in one of them raises.
        for group in torch_groups:
            with contextlib.suppress(RuntimeError):  # The group has no CPU backend.
                backend = group._get_backend(torch.device("cpu"))
                if isinstance(backend, dist.ProcessGroupGloo):
                    abort_gloo(backend)
        _wait_for_other_ranks(detector, world.communicator.settings)
    elif detector.size > 2 and detector.has_lost_a_peer:
        # Let the others read in the store which rank was lost, or they would blame this one.
        time.sleep(_READ_CAUSE_SECONDS)


def start_heartbeat(peers: Peers, settings: Settings) -> None:
    """Start publishing heartbeats, if rank 0 will wait for this rank but cannot see its process."""
    detector = peers.detector

    def beat() -> None:
        for count in itertools.count():
            if detector.has_left_job:
                return
            detector.status_table.publish(Column.HEARTBEAT, {"beat": count})
            time.sleep(min(_HEARTBEAT_SECONDS, settings.timeout / 4))

    is_unseen = detector.rank != 0 and 0 not in detector.local_peers
    if peers.rank_0_hosts_store and is_unseen and not detector.sends_heartbeats:
        detector.sends_heartbeats = True
        threading.Thread(target=beat, name="omnidist-heartbeat", daemon=True).start()


def _wait_for_other_ranks(detector: FailureDetector, settings: Settings) -> None:
    """Wait until all other ranks have ended, with no deadline: other teams may run for hours."""
    start = time.monotonic()
    silence = min(_SILENCE_SECONDS, settings.timeout)
    last_seen = dict.fromkeys(range(1, detector.size), start)  # the ranks that have not ended
    beats: dict[int, object] = {}
    warned = False
    while True:
        now = time.monotonic()
        earlier = beats
        beats = dict(detector.status_table.read(Column.HEARTBEAT, last_seen) or beats)
        beating = [rank for rank in beats if beats[rank] != earlier.get(rank)]
        running = detector.local_peers_in_state(last_seen, "running")
        last_seen |= {r: now for r in beating + running if r in last_seen}
        ended = {*detector.ranks_that_left(), *detector.local_peers_in_state(last_seen, "gone")}
        last_seen = {r: at for r, at in last_seen.items() if r not in ended and now - at < silence}
        if not last_seen:
            return
        if not warned and now - start >= settings.stall_warning:
            warned = True
            warn(f"rank 0 has finished, but stays to serve the store for {name_ranks(last_seen)}.")
        time.sleep(min(0.005 + (now - start) / 10, 0.5))
