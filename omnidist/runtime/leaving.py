"""Leaves the job: tells the peers why, and closes all groups without harming any rank."""

import time
from concurrent.futures import wait

from omnidist.control.exception_chain import uncaught_error
from omnidist.control.failure_detector import FailureDetector
from omnidist.control.status import LEFT, SCRIPT_ENDED, Cause, leave_cause
from omnidist.runtime import p2p_setup, store_linger
from omnidist.runtime.bootstrap import World
from omnidist.runtime.process import process
from omnidist.system.lazy import dist, is_dist_initialized
from omnidist.system.threads import leak

_DISCONNECT_SECONDS = 10  # for NCCL groups that are being destroyed in the background
_STORE_SECONDS = 10  # for a store that has stopped answering to take the last writes
_DAEMON_EXIT_SECONDS = 1  # for daemon threads to leave their calls
_TOGETHER_SECONDS = 2  # Ranks that leave within this time count as leaving together.
# For gloo's threads to drop their tensors. Doing so as the interpreter ends aborts the process.
_RELEASE_SECONDS = 0.05


def close_subgroups(cause: Cause, how: str, clean: bool = True) -> None:
    """Close all groups from `split`. Afterwards any thread may use the world again."""
    groups, process.subgroups, process.last_split_id = process.subgroups, {}, 0
    for group in list(groups):
        group.close(cause, how, clean)


def at_script_end(has_threads: bool) -> None:
    """Tell the peers that the script has ended, since the process itself may end much later."""
    if failure := process.failures.of_script:
        process.failures.settle(has_recovered=False)
    if peers := process.world and process.world.peers:
        peers.detector.script_has_ended = True
        # A thread's error is left out, as the other threads and the exit handlers may yet go on.
        if failure or has_threads or not process.leaves_after_exit_handlers:
            peers.detector.set_away(SCRIPT_ENDED, leave_cause(peers.detector.rank, failure))


def at_exit() -> None:
    """Leave the job, and wait until this process can end without harming itself or its peers."""
    groups = [*process.subgroups, *([process.world.communicator] if process.world else [])]
    for group in groups:
        group.is_exiting = True
    process.failures.settle_recovered()
    process.failures.settle(has_recovered=False)
    leave("was closed at exit", is_exiting=True)
    # A daemon thread that is still inside gloo when the interpreter ends aborts the process.
    deadline = time.monotonic() + _DAEMON_EXIT_SECONDS
    while not all(group.is_freed() for group in groups) and time.monotonic() < deadline:
        time.sleep(0.01)
    if (world := process.hosted_world) and world.peers:
        settings, clean = world.communicator.settings, not process.failures.describe()
        store_linger.linger(world.peers, settings, list(process.torch_groups), clean)
    if process.torch_groups:  # A group that is still referenced, as by a model, keeps its threads.
        time.sleep(_RELEASE_SECONDS)


def leave(how: str, is_exiting: bool = False) -> None:
    """Leave the job and close every group. `how` is for the error that later calls raise."""
    process.record_torch_groups()
    world, process.world, process.lone_world = process.world, None, None
    cause = leave_cause(world.placement.rank if world else 0, process.failures.describe())
    # `cause` is what the peers are told, and `clean` whether this rank may wait for them to close.
    clean = has_not_raised = not (is_exiting and uncaught_error())
    if world and world.peers:  # Tell the peers in one write, before anything that might take long.
        detector = world.peers.detector
        if process.knows_exit_status and not (cause.is_clean or process.script_has_ended):
            cause = process.failures.provisional_cause(detector, cause, leave_cause(detector.rank))
        detector.leave(list(detector.groups.values()), cause, leaves_job=True)
        if cause.is_clean:  # A rank that disconnects before that write arrives is taken for dead.
            world.peers.torch_store.flush(_STORE_SECONDS)
        if _uses_nccl(world):  # Destroying it is collective, and hangs if a peer is in a call.
            clean = cause.is_clean and (not is_exiting or _all_leave_together(detector))
    close_subgroups(cause, how, clean)
    routers = [each.router for each in process.local_detectors.values() if is_exiting]
    if world:
        world.communicator.close(cause, how, clean)
    if world and world.peers:
        p2p_setup.close_router(world.peers.detector, world.communicator.settings, has_not_raised)
        routers.insert(0, world.peers.detector.router)
        # A thread still inside torch when the interpreter ends aborts the process.
        wait(world.peers.nccl_disconnects, _DISCONNECT_SECONDS)
    if has_not_raised:
        p2p_setup.warn_of_unread(routers)
    if world and is_dist_initialized():
        if not clean or (world.communicator.nccl and world.communicator.is_broken):
            leak(dist.group.WORLD)  # Destroying it waits for pending work, and on NCCL for peers.
        elif world.made_default_group:
            dist.destroy_process_group()


def _uses_nccl(world: World) -> bool:
    in_default = world.made_default_group and is_dist_initialized() and "nccl" in dist.get_backend()
    return in_default or any(group.nccl for group in (world.communicator, *process.subgroups))


def _all_leave_together(detector: FailureDetector) -> bool:
    """Return whether all ranks finish at about the same time, and so will all destroy NCCL.

    Under another launcher a rank cannot tell its own `sys.exit(1)` from a clean exit, so a clean
    leave record alone proves nothing.
    """
    deadline = time.monotonic() + _TOGETHER_SECONDS + 1  # 1 s more, to see the last rank leave
    while time.monotonic() < deadline:
        left = [each for each in detector.absences(range(detector.size)) if each.kind == LEFT]
        if not all(each.cause.is_clean for each in left):
            return False
        if len(left) == detector.size:
            return left[-1].time - left[0].time < _TOGETHER_SECONDS
        time.sleep(0.01)
    return False
