"""Joins the job (`init`), and leaves it (`shutdown`, and the handlers that run at exit)."""

import math
import os
import sys
import threading
import time
from concurrent.futures import wait
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from omnidist.cluster import detect, roles
from omnidist.cluster.placement import Placement
from omnidist.cluster.roles import Role
from omnidist.control import stores
from omnidist.control.exception_chain import exit_status_of, uncaught_error
from omnidist.control.failure_detector import FailureDetector
from omnidist.control.status import SAME_CALLS_ADVICE, SCRIPT_ENDED, SEE_ITS_ERROR_ADVICE, Cause
from omnidist.errors import LaunchError, OmnidistError, PeerLostError
from omnidist.runtime import p2p_setup, store_linger
from omnidist.runtime.bootstrap import World, bootstrap_world, lone_world, use_device
from omnidist.runtime.process import process
from omnidist.system import cpus
from omnidist.system.devices import check_device
from omnidist.system.settings import Settings, read_settings, warn_of_unknown_variables
from omnidist.transport.collective.gloo import leak

_DISCONNECT_SECONDS = 10  # for NCCL groups that are being destroyed in the background
_DAEMON_EXIT_SECONDS = 1  # for daemon threads to leave their calls
_TOGETHER_SECONDS = 2  # Ranks that leave within this time count as leaving together.
# For gloo's threads to drop their tensors. Doing so as the interpreter ends aborts the process.
_RELEASE_SECONDS = 0.05


def init(
    device: str | torch.device | None = None,
    *,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
) -> torch.device:
    """Join the job that a launcher described, or adopt torch.distributed's default group.

    Every rank must call it, though `fork` and the first collective do so themselves. It returns
    this rank's device. A later call changes only the `device`, if one is given. In the parent of
    `fork`, whose rank is -1 once the ranks have run, it makes that process rank 0 again.

    `backend` is the backend of torch.distributed's default group. `timeout`, in seconds, overrides
    OMNIDIST_TIMEOUT.
    """
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a string such as 'gloo', not {backend!r}")
    if backend and "nccl" in backend.lower() and not dist.is_nccl_available():
        raise ValueError(f"backend={backend!r}, but this build of torch has no NCCL; use 'gloo'")
    wanted = None if device is None else check_device(device)
    settings = read_settings(os.environ)
    if timeout is not None:
        settings = replace(settings, timeout=_check_timeout(timeout), is_timeout_set=True)
    _init(wanted, settings, backend, with_default_group=True)
    process.is_parent = False
    if (world := process.world) and world.make_default_group and not dist.is_initialized():
        make, world.make_default_group = world.make_default_group, None
        world.made_default_group = True
        make()
    return process.device


def _init(
    wanted: torch.device | None, settings: Settings, backend: str | None, with_default_group: bool
) -> None:
    # Detect the placement again: the script may have set a launcher's variables itself.
    earlier, process.lone_world = process.lone_world, None
    role, placement = process.identify()
    if placement.problem:
        raise LaunchError(placement.problem)
    if placement.rank == 0 and not placement.folder:  # Our own launcher has already warned.
        warn_of_unknown_variables(os.environ)
    if role is Role.RANK and not process.world:
        if wanted is None:
            wanted = _implied_device(dist.get_backend() if process.has_default_group() else backend)
        _join(placement, settings, wanted, backend, with_default_group)
    elif wanted and wanted != process.wanted_device:  # Else keep a GPU that the script has set.
        process.device = use_device(wanted, placement)
    process.wanted_device = wanted or process.wanted_device
    if role is Role.LONE:
        process.lone_world = lone_world(placement, settings, process.device)
        if earlier:  # Keep its communicator, which holds its messages and queues.
            earlier.communicator.settings = settings
            process.lone_world.communicator = earlier.communicator


def shutdown() -> None:
    """Leave the job and close all groups, without waiting for the other ranks. Also runs at exit.

    Destroys torch.distributed's default group only if omnidist made it. Calling it again does
    nothing. To join the job again, call `init` on every rank.
    """
    # If an exception is propagating, this rank may be killed before it prints the traceback.
    process.supervisor_link.report_exception(sys.exc_info()[1])
    _leave("leaving")


def setup_distributed() -> None:
    """Lower torch's thread count to this rank's fair share of the CPUs; never raise it.

    It is local, so the other ranks need not call it. In a rank, `init` already calls it.
    """
    local_size = process.identify()[1].local_size or 1
    share = (process.world and process.world.threads) or cpus.thread_share(local_size)
    if share < torch.get_num_threads():
        torch.set_num_threads(share)


def joined_world(with_default_group: bool = True) -> World:
    """Return the world, joining the job first if necessary.

    The mpi4py shim passes False, since its program may create torch's default group itself.
    """
    if process.world:
        return process.world
    if process.lone_world and not process.has_default_group():
        return process.lone_world
    raise_if_in_worker()
    if process.identify()[0] is Role.RANK and process.joined_as and not process.has_default_group():
        raise OmnidistError("This rank has called shutdown(). Call init() on every rank to go on.")
    if not process.join_lock.acquire(False):
        raise OmnidistError(
            "A collective was called while another joins the job. Call fork() or init() first."
        )
    try:
        settings = read_settings(os.environ)
        if not (with_default_group or settings.is_timeout_set):  # MPI has no deadline for joining.
            settings = replace(settings, timeout=math.inf)
        _init(None, settings, None, with_default_group)
    finally:
        process.join_lock.release()
    return joined_world()


def raise_if_in_worker() -> None:
    role, placement = process.identify()
    if role is Role.WORKER:
        raise OmnidistError(
            f"This process is a multiprocessing child of rank {placement.rank}, not a rank, and "
            "cannot take part in collectives or groups. Send the value to the rank, and make the "
            "call there. If the child is importing your script, put the training under "
            "`if __name__ == '__main__':`."
        )


def close_subgroups(cause: Cause, how: str, clean: bool = True) -> None:
    """Close all groups from `split`. Afterwards any thread may use the world again."""
    groups, process.subgroups, process.last_split_id = process.subgroups, {}, 0
    for group in list(groups):
        group.close(cause, how, clean)


def finished_cause(rank: int) -> Cause:
    advice = f"{SAME_CALLS_ADVICE}; decide when to stop with dist_any()."
    return Cause(f"rank {rank} has finished", advice, is_clean=True)


def at_script_end() -> None:
    """Tell the peers that the script has ended, since the process itself may end much later."""
    process.script_has_ended = True
    if peers := process.world and process.world.peers:
        peers.detector.script_has_ended = True
        error, threads = uncaught_error(), threading.enumerate()
        has_threads = sum(not each.daemon for each in threads) > 1
        if error or has_threads or not process.leaves_after_exit_handlers:
            peers.detector.set_away(SCRIPT_ENDED, _leave_cause(peers.detector.rank, error))


def at_exit() -> None:
    """Leave the job, and wait until this process can end without harming itself or its peers."""
    error = uncaught_error()
    groups = [*process.subgroups, *([process.world.communicator] if process.world else [])]
    for group in groups:
        group.is_exiting = True
    _leave("exiting", error)
    # A daemon thread that is still inside gloo when the interpreter ends aborts the process.
    deadline = time.monotonic() + _DAEMON_EXIT_SECONDS
    while not all(group.is_freed() for group in groups) and time.monotonic() < deadline:
        time.sleep(0.01)
    if process.hosted_world:
        store_linger.linger(process.hosted_world, list(process.torch_groups), clean=not error)
    if process.torch_groups:  # A group that is still referenced, as by a model, keeps its threads.
        time.sleep(_RELEASE_SECONDS)


def _join(
    placement: Placement,
    settings: Settings,
    wanted: torch.device,
    backend: str | None,
    with_default_group: bool,
) -> None:
    process.supervisor_link.report("joining")
    if adopting := process.has_default_group():
        roles.claim_rank(detect.detect(os.environ))
    try:
        if not adopting and not process.store:
            process.store = stores.open_store(placement, settings)
        store = dist.distributed_c10d._get_default_store() if adopting else process.store
        assert store
        world = bootstrap_world(
            store, placement, settings, wanted, backend, process.count_threads, with_default_group
        )
    except (dist.DistNetworkError, dist.DistStoreError) as error:
        raise PeerLostError(
            f"rank {placement.rank} lost the store while the group was forming. Rank 0 or its "
            f"launcher has exited, or is out of reach. torch reported: {error}"
        ) from None
    process.world, process.joined_as, process.device = world, world.placement, world.device
    if world.peers:
        world.peers.detector.on_failure = process.supervisor_link.report_failed_call
    process.hosted_world = world if stores.store_lives_here(store, placement) else None
    process.record_torch_groups()
    setup_distributed()


def _implied_device(backend: str | None) -> torch.device:
    """Return the device to use when the caller named none: a GPU if the backend is NCCL."""
    if process.device.type == "cpu" and backend and "nccl" in backend.lower():
        return check_device("cuda")
    return process.wanted_device


def _check_timeout(timeout: object) -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be seconds or a timedelta, not {timeout!r}")
    if not timeout > 0:
        raise ValueError(f"timeout must be above 0, not {timeout!r}")
    return timeout


def _leave_cause(rank: int, error: BaseException | None) -> Cause:
    if not error:
        return finished_cause(rank)
    return Cause(f"rank {rank} has failed with {type(error).__name__}", SEE_ITS_ERROR_ADVICE)


def _leave(event: str, error: BaseException | None = None) -> None:
    """Leave the job and close every group. `event` is "leaving", or "exiting" at exit."""
    process.supervisor_link.report(event)
    process.record_torch_groups()
    world, process.world, process.lone_world = process.world, None, None
    cause = _leave_cause(world.placement.rank if world else 0, error)
    how = f"was closed {'at exit' if event == 'exiting' else 'by shutdown()'}"
    clean = not error
    if world and world.peers:  # Tell the peers in one write, before anything that might take long.
        detector = world.peers.detector
        detector.leave(list(detector.groups.values()), cause, leaves_job=True)
        if clean and _uses_nccl(world):
            clean = _all_will_disconnect(detector, is_exiting=event == "exiting")
    close_subgroups(cause, how, clean)
    routers = [each.router for each in process.local_detectors.values() if event == "exiting"]
    if world:
        world.communicator.close(cause, how, clean)
    if world and world.peers:
        p2p_setup.close_router(world.peers.detector, world.communicator.settings, clean=not error)
        routers.insert(0, world.peers.detector.router)
    if not error:
        p2p_setup.warn_of_unread(routers)
    if not world:
        return
    group = world.communicator
    if world.peers:  # A thread still inside torch when the interpreter ends aborts the process.
        wait(world.peers.nccl_disconnects, _DISCONNECT_SECONDS)
    if not dist.is_initialized():
        return
    if not clean or (group.nccl and group.is_broken):
        leak(dist.group.WORLD)  # Destroying it waits for pending work, and on NCCL for peers.
    elif world.made_default_group:
        dist.destroy_process_group()


def _uses_nccl(world: World) -> bool:
    in_default = world.made_default_group and dist.is_initialized() and "nccl" in dist.get_backend()
    return in_default or any(group.nccl for group in (world.communicator, *process.subgroups))


def _all_will_disconnect(detector: FailureDetector, is_exiting: bool) -> bool:
    """Return whether every rank is leaving cleanly, so that NCCL groups can be destroyed.

    Destroying a group is collective, and hangs if a peer is still in a call there. An exit handler
    cannot tell `sys.exit(1)` from a clean exit, so it trusts only ranks that all leave together.
    """
    if not is_exiting:
        handled = sys.exc_info()[1]
        return not (handled and exit_status_of(handled))
    deadline = time.monotonic() + _TOGETHER_SECONDS + 1  # 1 s more, to see the last rank leave
    while len(times := detector.ranks_that_left().values()) < detector.size:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return max(times) - min(times) < _TOGETHER_SECONDS
