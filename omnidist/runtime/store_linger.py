"""A store that lives in rank 0's process ends with it. So that rank may have to stay a while."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from omnidist.control.failure_detector import Watch
from omnidist.control.status import Topic
from omnidist.errors import name_ranks, warn
from omnidist.runtime.bootstrap import Peers, World
from omnidist.system.settings import Settings
from omnidist.transport.collective.gloo import sever

_SILENCE_SECONDS = 60  # after which a rank that gives no sign of life counts as gone
_BEAT_SECONDS = 2
_READING_SECONDS = 1.5


def stay(world: World, torch_groups: Iterable[Any], clean: bool) -> None:
    """At the exit of the rank that serves the store."""
    if not world.peers:
        return
    watch = world.peers.watch
    if clean and watch.is_out_of_step():
        # A peer that waits for this rank in one of torch's own calls must see it go.
        for group in torch_groups:
            with contextlib.suppress(RuntimeError):  # It has nothing for the CPU.
                backend = group._get_backend(torch.device("cpu"))
                if isinstance(backend, dist.ProcessGroupGloo):
                    sever(backend)
        _outlive_the_others(watch, world.communicator.settings)
    elif watch.size > 2 and watch.has_lost_a_peer:
        # The rest need time to read the cause, or they would blame this rank.
        time.sleep(_READING_SECONDS)


def show_signs_of_life(peers: Peers, settings: Settings) -> None:
    """From now on, if rank 0 will wait for this rank and cannot see its process."""
    watch = peers.watch

    def beat() -> None:
        for count in itertools.count():
            if watch.has_ended:
                return
            watch.board.post(Topic.ALIVE, {"beat": count})
            time.sleep(min(_BEAT_SECONDS, settings.timeout / 4))

    if peers.rank_0_serves and watch.rank and 0 not in watch.neighbours and not watch.is_beating:
        watch.is_beating = True
        threading.Thread(target=beat, name="omnidist-heartbeat", daemon=True).start()


def _outlive_the_others(watch: Watch, settings: Settings) -> None:
    """Other teams may go on for hours, so there is no deadline for ranks that live."""
    start = time.monotonic()
    silence = min(_SILENCE_SECONDS, settings.timeout)
    heard = dict.fromkeys(range(1, watch.size), start)  # of those that are still to end
    beats: dict[int, object] = {}
    warned = False
    while True:
        now = time.monotonic()
        earlier, beats = beats, dict(watch.board.read(Topic.ALIVE, heard) or beats)
        beating = [rank for rank in beats if beats[rank] != earlier.get(rank)]
        heard |= {r: now for r in beating + watch.in_state(heard, "running") if r in heard}
        over = {*watch.ended(), *watch.in_state(heard, "gone")}
        heard = {r: at for r, at in heard.items() if r not in over and now - at < silence}
        if not heard:
            return
        if not warned and now - start >= settings.stall_warning:
            warned = True
            warn(f"rank 0 has finished, but stays to serve the store for {name_ranks(heard)}.")
        time.sleep(min(0.005 + (now - start) / 10, 0.5))
