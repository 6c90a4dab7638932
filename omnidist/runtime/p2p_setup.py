"""Opening this process's post as the job forms, and closing it so that no letter is lost."""

import contextlib
import os
from collections.abc import Sequence
from functools import partial

from omnidist.control import network
from omnidist.control.failure_detector import Watch
from omnidist.control.rendezvous import StoreRendezvous, share_file
from omnidist.control.waiter import show_ranks
from omnidist.errors import LaunchError, name_ranks, warn
from omnidist.runtime.transport_choice import Options
from omnidist.system.clock import RunningTime
from omnidist.system.settings import Settings
from omnidist.transport.p2p.router import Post
from omnidist.transport.p2p.shm import Lanes

_FAILING_SECONDS = 1  # for the letters of a rank that fails


def open_post(
    post: Post,
    rendezvous: StoreRendezvous,
    hosts: Sequence[Sequence[int]],
    options: Options,
    timeout: float,
) -> None:
    """Collective."""
    here = next(tuple(ranks) for ranks in hosts if post.rank in ranks)
    if not options.why_gloo:
        lanes, obstacle = share_file(
            rendezvous,
            here[0],
            partial(Lanes.create, len(here)),
            lambda file: Lanes(file, here, post.rank, options.spin, post.arrivals.append),
        )
        if lanes:
            post.use_lanes(lanes)
        elif options.shm_required:
            raise LaunchError(
                f"OMNIDIST_TRANSPORT=shm, but messages cannot have shared memory: {obstacle}."
            )
        elif post.rank == 0:
            warn(f"messages use ZeroMQ, which is slower than shared memory: {obstacle}.")
    if len(post.routes) == rendezvous.size:
        return

    if not post.lanes:
        with contextlib.suppress(OSError):  # only for their bell, which is the quicker
            alone = (post.rank,)
            post.use_lanes(Lanes(Lanes.create(1), alone, post.rank, False, post.arrivals.append))

    # Most jobs are spared importing ZeroMQ.
    from omnidist.transport.p2p.zmq import Courier
    from omnidist.transport.p2p.zmq_sockets import Sockets

    token = rendezvous.all_gather(os.urandom(16).hex())[0]
    try:
        sockets = Sockets(token, network.own_address(options.interface, len(hosts) == 1), timeout)
    except OSError as error:
        raise LaunchError(f"rank {post.rank} cannot listen for messages: {error}") from None
    post.use_courier(Courier(post.rank, sockets), rendezvous.all_gather(sockets.address))


def close_post(watch: Watch, settings: Settings, clean: bool) -> None:
    """After this rank has said that it leaves."""
    try:
        _see_letters_off(watch, settings, settings.timeout if clean else _FAILING_SECONDS)
    finally:
        watch.post.close()


def report_unread(posts: Sequence[Post]) -> None:
    if senders := [rank for post in posts for rank in +post.unread]:
        count = sum((+post.unread).total() for post in posts)
        warn(
            f"rank {posts[0].rank} leaves {count} message{'s' * (count > 1)} unread, from "
            f"{name_ranks(set(senders))}."
        )


def _see_letters_off(watch: Watch, settings: Settings, limit: float) -> None:
    """Those in shared memory outlive their sender. Those on the network would not."""
    courier, bell = watch.post.courier, watch.post.bell
    time, warned = RunningTime(), False
    while courier:
        rung, waited = bell.rung(), time.seconds()
        ranks = set(courier.unconfirmed())
        if ranks and waited > 0.05:
            ranks -= {*watch.ended(), *watch.in_state(ranks, "gone")}
        if not ranks:
            return
        if waited >= limit or all(map(courier.sockets.is_unreachable, ranks)):
            warn(f"rank {watch.rank} leaves before its messages have reached {name_ranks(ranks)}.")
            return
        if not warned and waited >= settings.stall_warning:
            warned = True
            head = f"rank {watch.rank} has finished, but has waited {waited:.0f} s for its messages"
            lines = [f"{head} to reach {name_ranks(ranks)}.", *show_ranks(sorted(ranks), watch)]
            warn("\n".join(lines))
        bell.sleep(rung, 0.1, False)
