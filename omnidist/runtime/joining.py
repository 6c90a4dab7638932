"""Makes this process a member of the job that its launcher described, or else a job of its own."""

import os

from omnidist.cluster import detect, process_tree, roles
from omnidist.cluster.placement import Placement
from omnidist.cluster.roles import Role
from omnidist.control import store_setup
from omnidist.control.failure_detector import FailureDetector
from omnidist.control.rendezvous import LOST_STORE_ADVICE
from omnidist.control.waiter import JoinWaiter
from omnidist.errors import LaunchError, PeerLostError
from omnidist.runtime import store_linger
from omnidist.runtime.bootstrap import World, bootstrap_world, lone_world
from omnidist.runtime.process import process
from omnidist.system import cpus, devices, processes
from omnidist.system.lazy import dist, is_torch_imported
from omnidist.system.settings import Settings, warn_of_unknown_variables


def join(
    wanted: str | None, settings: Settings, backend: str | None, with_default_group: bool
) -> None:
    """Set `process.world` or `process.lone_world`. If one is set, change only the device."""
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
        _adopt(_form_world(placement, settings, wanted, backend, with_default_group))
    elif wanted and wanted != process.wanted_device:  # Else keep a GPU that the script has set.
        process.device = devices.use_device(wanted, placement.local_rank)
    process.wanted_device = wanted or process.wanted_device
    if role is Role.LONE:
        process.lone_world = lone_world(placement, settings, process.device)
        if earlier:  # Keep its communicator, which holds its messages and queues.
            earlier.communicator.settings = settings
            process.lone_world.communicator = earlier.communicator


def _form_world(
    placement: Placement,
    settings: Settings,
    wanted: str,
    backend: str | None,
    with_default_group: bool,
) -> World:
    process.failures.settle(has_recovered=True)
    # After shutdown() and init() the rank is no longer about to exit.
    exposed = processes.expose_process(os.getpid())
    process.supervisor_link.report(
        process=exposed, is_leaving=False, propagating=None, is_cleaning_up=False
    )
    detector = FailureDetector(placement.rank, placement.size, process.count_threads)
    # MPICH and Slurm let a job go on when a rank exits, and do not tell the others.
    goes_on = placement.launcher == "srun" or placement.launcher_fd is not None
    if placement.folder:
        detector.ask_launcher = process.supervisor_link.exited_ranks
    elif goes_on and placement.local_size == placement.size:
        siblings = process_tree.SiblingProcesses(placement.rank, placement.launcher_fd)
        detector.ask_launcher = siblings.exited_ranks
    waiter = JoinWaiter(detector, settings)
    try:
        if process.has_default_group():
            roles.claim_rank(detect.detect(os.environ))
            users_store = dist.distributed_c10d._get_default_store()
            shared, open_store = None, lambda: users_store
        else:
            shared = store_setup.open_shared_store(placement, waiter)
            open_store = process.open_torch_store = (
                process.open_torch_store
                or store_setup.locate_torch_store(placement, settings, waiter)
            )
        return bootstrap_world(
            detector, shared, open_store, placement, settings, wanted, backend, with_default_group
        )
    except RuntimeError as error:
        if is_torch_imported() and isinstance(error, dist.DistNetworkError | dist.DistStoreError):
            raise PeerLostError(
                f"rank {placement.rank} lost the store while the group was forming. "
                f"{LOST_STORE_ADVICE} torch reported: {error}"
            ) from None
        raise
    finally:
        detector.ask_launcher = None


def _adopt(world: World) -> None:
    process.world, process.joined_as, process.device = world, world.placement, world.device
    process.hosted_world = None
    if peers := world.peers:
        peers.detector.on_failure = process.supervisor_link.report_failed_call
        store_linger.start_heartbeat(peers, world.communicator.settings)
        if peers.rank_0_hosts_store and world.placement.rank == 0:
            process.hosted_world = world
    process.record_torch_groups()
    if is_torch_imported():
        cpus.limit_torch_threads(world.threads or 1)
    else:  # torch reads this if the program imports it later.
        detect.export(os.environ, {"OMP_NUM_THREADS": str(world.threads)})


def _implied_device(backend: str | None) -> str:
    """Return the device to use when the caller named none: a GPU if the backend is NCCL."""
    if process.device == "cpu" and backend and "nccl" in backend.lower():
        return devices.check_device("cuda")
    return process.wanted_device
