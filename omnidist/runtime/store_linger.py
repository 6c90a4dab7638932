"""Keeps rank 0 alive after its script ends, while other ranks need the store that it hosts."""

import contextlib
import math
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from omnidist.control.failure_detector import FailureDetector
from omnidist.control.store import Column
from omnidist.control.waiter import Waiter
from omnidist.runtime.bootstrap import Peers
from omnidist.system.lazy import dist, torch
from omnidist.system.settings import Settings
from omnidist.system.threads import repeat_in_background

_SILENCE_SECONDS = 60  # A rank with no sign of life for this long counts as gone.
_HEARTBEAT_SECONDS = 1
_READ_CAUSE_SECONDS = 1.5


def linger(peers: Peers, settings: Settings, torch_groups: Iterable[Any], clean: bool) -> None:
    """Delay the exit of the rank that hosts the store, for as long as others may need it."""
    from omnidist.transport.collective.gloo import abort_gloo

    detector = peers.detector
    # On one host the ranks' status is in shared memory, and only a group's NCCL needs this store.
    if clean and (detector.store is peers.torch_store or detector.has_used_split_or_messages()):
        # Abort torch's groups, so that a peer that waits for this rank in one of them raises.
        for group in torch_groups:
            with contextlib.suppress(RuntimeError):  # The group has no CPU backend.
                backend = group._get_backend(torch.device("cpu"))
                if isinstance(backend, dist.ProcessGroupGloo):
                    abort_gloo(backend)
        _wait_for_other_ranks(detector, settings)
    elif detector.size > 2 and detector.has_lost_a_peer:
        # Let the others read in the store which rank was lost, or they would blame this one.
        time.sleep(_READ_CAUSE_SECONDS)


def start_heartbeat(peers: Peers, settings: Settings) -> None:
    """Start publishing heartbeats, if rank 0 will wait for this rank but cannot see its process."""
    detector = peers.detector

    def beat() -> bool:
        detector.store.publish(Column.HEARTBEAT, {"beat": time.monotonic()})
        return not detector.has_left_job

    if peers.rank_0_hosts_store and detector.rank != 0 and 0 not in detector.local_peers:
        repeat_in_background(beat, min(_HEARTBEAT_SECONDS, settings.timeout / 4))


def _wait_for_other_ranks(detector: FailureDetector, settings: Settings) -> None:
    """Wait until all other ranks have ended, with no deadline: other teams may run for hours."""
    last_seen = dict.fromkeys(range(1, detector.size), time.monotonic())  # of those not yet ended
    beats: dict[int, object] = {}
    silence = min(_SILENCE_SECONDS, settings.timeout)
    purpose = " to finish, since it hosts the job's store"
    waiter = Waiter(detector, replace(settings, timeout=math.inf), "at its exit", purpose)
    while last_seen:
        now, ranks = time.monotonic(), list(last_seen)
        latest = detector.store.read(Column.HEARTBEAT, ranks) or {}
        alive = [rank for rank in latest if latest[rank] != beats.get(rank)]
        alive += detector.local_peers_in_state(ranks, "running")
        beats.update(latest)
        last_seen.update(dict.fromkeys(alive, now))
        silent = {rank for rank in ranks if now - last_seen[rank] > silence}
        for rank in silent | detector.ended_ranks(ranks):
            del last_seen[rank]
        if last_seen:
            waiter.pause(list(last_seen))
