"""Holds the package's global state, in the single object `process`."""

import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from omnidist.cluster import detect, roles
from omnidist.cluster.placement import Placement
from omnidist.cluster.roles import Role
from omnidist.cluster.run_id import new_run_id
from omnidist.control.exception_chain import walk_chain
from omnidist.control.supervisor_link import SupervisorLink
from omnidist.errors import call_site, short_path, warn
from omnidist.native import extension
from omnidist.runtime.failures import Failures
from omnidist.runtime.group_stack import GroupStack
from omnidist.system.lazy import dist, is_dist_initialized
from omnidist.system.signals import Signals
from omnidist.system.threads import leak

if TYPE_CHECKING:  # Until a process joins a job, it needs none of these.
    from omnidist.control.failure_detector import FailureDetector
    from omnidist.control.torch_store import OpenStore
    from omnidist.runtime.bootstrap import World
    from omnidist.runtime.communicator import Communicator

VECTOR_STEP = "vector step"  # the name under which `call_observers` get a wait for a vector


@dataclass(eq=False)
class ThreadState:
    is_main: bool
    ident: int
    # Figures of the thread's current point-to-point call, for `Process.call_observers`:
    seconds_waited: float = 0.0
    bytes_sent: int = 0


class _ThreadLocal(threading.local):
    def __init__(self, thread_states: "weakref.WeakSet[ThreadState]"):
        """Register a thread when it first communicates. Its state ends with the thread."""
        ident = threading.get_ident()
        self.thread = ThreadState(ident == threading.main_thread().ident, ident)
        thread_states.add(self.thread)


class NoCollectivesScope(NamedTuple):
    """A block of code that ranks do not run alike, and in which collectives are thus refused."""

    group: "Communicator"
    thread: ThreadState
    where: str


class Process:
    def __init__(self) -> None:
        self.device = "cpu"
        self.wanted_device = "cpu"  # as the user gave it, before a GPU was assigned
        self.signals = Signals()
        self.knows_exit_status = "_omnidist_rank_main" in sys.modules  # See launcher/rank_main.py.
        self.leaves_after_exit_handlers = False  # If so, exit handlers may still communicate.
        # After `os.fork`: the parent's default group (torch still reports it) and its placement.
        self.inherited_torch_group: object = None
        self.inherited_placement: Placement | None = None
        # True in the parent of `fork`, from the start of its ranks until it calls `init`. A child
        # from `os.fork` keeps the flag, since it has the parent's untrained model too.
        self.is_parent = False
        self._has_advised_init = False
        self._reset()

    def _reset(self) -> None:
        """Initialise the state that a child from `os.fork` must not inherit."""
        self.world: World | None = None  # once joined
        self.lone_world: World | None = None  # used in place of `world` outside a job
        self.join_lock = threading.Lock()
        self.joined_as: Placement | None = None  # kept after `shutdown`
        self.open_torch_store: OpenStore | None = None  # kept after `shutdown`: rank 0 may host it
        self.hosted_world: World | None = None  # the latest world, if this process hosts its store
        self.torch_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()  # seen so far
        self.supervisor_link = SupervisorLink()  # unconnected at first: a child reports nothing
        self.link_past_torchrun: SupervisorLink | None = None  # if `fork` started our torchrun
        self.run_id = new_run_id()
        self.script_has_ended = False
        self._calls = 0
        self.failures = Failures(lambda: self.calls)
        # The open groups from `split`, each with a weak reference to the user's `Group`.
        self.subgroups: dict[Communicator, Callable[[], object]] = {}
        self.last_split_id = 0
        self.thread_states: weakref.WeakSet[ThreadState] = weakref.WeakSet()
        self.thread_local = _ThreadLocal(self.thread_states)
        self.group_stack = GroupStack()
        self.local_detectors: dict[int, FailureDetector] = {}  # for groups of one, by world rank
        self.no_collectives_scopes: list[NoCollectivesScope] = []
        self.call_observers: list[Callable[..., None]] = []  # told of each call as it finishes
        if extension:  # It counts the calls of the main thread, which is registered by now.
            thread = self.thread_local.thread
            lists = self.failures.pending, self.no_collectives_scopes, self.call_observers
            extension.register_process(self, *lists, thread.ident * thread.is_main)

    @property
    def calls(self) -> int:
        """The number of collectives and messages so far, which shows that the rank is active."""
        return self._calls + (extension.calls_counted() if extension else 0)

    def identify(self) -> tuple[Role, Placement]:
        """Return this process's role and placement. It never joins, waits or raises."""
        if self.world:
            return Role.RANK, self.world.placement
        if self.has_default_group():
            return Role.RANK, _adopted_placement()
        if self.lone_world:
            return Role.LONE, self.lone_world.placement
        role, placement = roles.identify()
        if role is Role.WORKER:
            return role, self.inherited_placement or placement
        if role is Role.RANK:
            return role, self.joined_as or placement
        return role, placement

    def link_to_parent(self) -> SupervisorLink:
        """Return the link to the parent, even if the parent has had torchrun start this rank."""
        return self.link_past_torchrun or self.supervisor_link

    def count_call(self) -> ThreadState:
        """Record that this thread communicates, and return its state. Every call starts here."""
        self._calls += 1
        if self.failures.pending:
            self.failures.settle_recovered()
        return self.thread_local.thread  # The first reading registers the thread.

    def count_threads(self) -> int:
        """Count the threads that have communicated, and may do so again while this one waits."""
        this = threading.current_thread()
        # Once the script has ended, omit the main thread: it only waits for non-daemon threads.
        is_awaited = self.script_has_ended and not (this.daemon or this is threading.main_thread())
        return sum(not (is_awaited and each.is_main) for each in list(self.thread_states))

    def advise_init(self) -> None:
        """Warn the parent of `fork` once that it is not rank 0, unless it is already exiting."""
        is_exiting = any(isinstance(error, SystemExit) for error in walk_chain(sys.exc_info()[1]))
        if not (self._has_advised_init or self.script_has_ended or is_exiting):
            self._has_advised_init = True
            warn(
                f"at {short_path(call_site())} this is the parent of fork(), which has trained "
                "nothing, so it is not rank 0 and saves nothing. To go on as rank 0, call init()."
            )

    def has_default_group(self) -> bool:
        """Return whether torch.distributed has a default group, other than an inherited one."""
        return is_dist_initialized() and dist.group.WORLD is not self.inherited_torch_group

    def record_torch_groups(self) -> None:
        """Remember torch's groups, since a model can keep even a destroyed group connected."""
        if self.has_default_group():
            self.torch_groups.update(dist.distributed_c10d._world.pg_map)

    def after_fork_in_child(self) -> None:
        # Never free these: their destructors wait for threads, which `os.fork` does not copy.
        leak(self.world, self.subgroups, self.hosted_world)
        leak(self.open_torch_store, self.inherited_torch_group)
        if link := self.world and self.world.peers and self.world.peers.detector.router.zmq_link:
            link.sockets.close_in_forked_child()
        if is_dist_initialized():
            leak(*dist.distributed_c10d._world.pg_map)
            self.inherited_torch_group = dist.group.WORLD
        if self.joined_as:
            gc.freeze()  # Collect no inherited garbage: an old traceback or model may hold a group.
        self.inherited_placement = self.joined_as or self.inherited_placement
        self._reset()
        self.signals.restore_in_child()


def _adopted_placement() -> Placement:
    """Return the placement in the user's default group, with the launcher's details if they fit."""
    rank, size = dist.get_rank(), dist.get_world_size()
    described = detect.detect(os.environ)
    if (described.rank, described.size) == (rank, size) and not described.problem:
        return described
    return Placement("torch.distributed", rank, size, None, None, None)


process = Process()
