"""Provides `RankPool`, whose ranks stay up between tests, since starting ranks takes seconds."""

import itertools
import pickle
import subprocess
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from omnidist.control.status import leave_cause
from omnidist.control.supervisor_link import SupervisorLink
from omnidist.errors import CollectiveTimeout, LaunchError, name_ranks
from omnidist.launcher import tasks
from omnidist.launcher.rank_processes import Job
from omnidist.launcher.supervisor import Supervisor
from omnidist.runtime.group_stack import GroupStack
from omnidist.runtime.identity import get_rank
from omnidist.runtime.leaving import close_subgroups
from omnidist.runtime.lifecycle import init, shutdown
from omnidist.runtime.process import process
from omnidist.system.arguments import MAX_RANKS, check_int, check_seconds
from omnidist.system.devices import check_device

__all__ = ["RankPool"]

T = TypeVar("T")

_START_SECONDS = 120
_SECONDS_AFTER_FAILURE = 3


class RankPool:
    """A job of `size` ranks that stay up, and run each function that you pass to `run`.

    A failed test does not affect the next: the ranks join again, or are replaced if one has died or
    hung. Groups from `split`, queues and unread messages end with each run. Other state in the
    ranks, such as globals and seeds, carries over. A rank does not count as finished when its
    function returns, so a queue ends only when its senders close it.

    Args:
        size: The number of ranks.
        env: Environment variables for the ranks, such as `{"OMNIDIST_TRANSPORT": "gloo"}`.
        device: The ranks' device, as for `fork`.
        timeout: The seconds that each `run` may take.

    >>> with RankPool(2) as pool:
    ...     pool.run(lambda: dist_sum(get_rank()).item())
    [1, 1]
    """

    def __init__(
        self,
        size: int,
        *,
        env: Mapping[str, str] | None = None,
        device: str = "cpu",
        timeout: float = 60,
    ):
        self.size = check_int("size", size, 1, MAX_RANKS)
        self._timeout = check_seconds("timeout", timeout, allows_zero=False)
        self._device = check_device(device)
        command = tasks.command_for(_run_tasks_on_rank)
        self._supervisor = Supervisor(
            Job(command, self.size, env=dict(env or {}), stdin=subprocess.DEVNULL)
        )
        self._tasks_sent = 0  # to the present ranks
        self._must_rejoin = True

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call `fn(*args, **kwargs)` on every rank, and return the results in rank order.

        Closures and lambdas work. If a rank raises, `run` raises that error, with the rank's
        traceback as its cause. A timeout raises `CollectiveTimeout`, a dead rank `LaunchError`.
        """
        task = tasks.pack_task(fn, args, kwargs, self._device != "cpu")
        if self._must_rejoin:
            self._run_task(tasks.pack_task(_rejoin, (self._device,), {}), _START_SECONDS)
        return self._run_task(task, self._timeout)

    def close(self) -> None:
        """End the ranks. A later `run` starts new ones."""
        ranks, self._supervisor.ranks = self._supervisor.ranks, None
        self._tasks_sent, self._must_rejoin = 0, True
        if ranks:
            ranks.close()

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_task(self, task: bytes, timeout: float) -> list[Any]:
        try:
            results = self._collect_results(task, timeout)
        except BaseException:
            self.close()
            raise
        if len(results) < self.size:
            self.close()
        if failed := [(each.blame, rank) for rank, each in results.items() if each.raised]:
            rank = min(failed)[1]
            raise results[rank].error(rank)
        return [pickle.loads(results[rank].data) for rank in range(self.size)]

    def _collect_results(self, task: bytes, timeout: float) -> dict[int, tasks.Result]:
        """Run the task, and return each rank's result; fewer if one fails and others run on."""
        ranks = self._supervisor.ranks or self._supervisor.start()
        ranks.channel.answers.pop(self._tasks_sent - 1, None)
        ranks.channel.answers[self._tasks_sent] = pickle.dumps(task)
        self._tasks_sent += 1
        deadline, self._must_rejoin = time.monotonic() + timeout, False
        results: dict[int, tasks.Result] = {}

        def is_over() -> bool:
            nonlocal deadline
            for rank, state in ranks.states.items():
                if state.result:
                    (results[rank], is_reusable), state.result = state.result, None
                    self._must_rejoin |= not is_reusable
                    if results[rank].raised:
                        deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_FAILURE)
            return len(results) == self.size or bool(ranks.statuses) or time.monotonic() > deadline

        if failure := self._supervisor.supervise(ranks, is_over).failure:
            raise LaunchError(failure.report.removeprefix("omnidist: "))
        if ranks.statuses:
            raise LaunchError(f"{name_ranks(ranks.statuses)} exited in the middle of a task")
        if (missing := set(range(self.size)) - results.keys()) and not any(
            each.raised for each in results.values()
        ):
            text = f"{name_ranks(missing)} did not finish in {timeout:g} s"
            if results:
                text += f"; {name_ranks(results)} did, perhaps by skipping a collective"
            raise CollectiveTimeout(text)
        return results


def _rejoin(device: str) -> None:
    shutdown()
    init(device)


def _run_tasks_on_rank() -> None:
    """Run a rank's main loop, which asks the pool for each task by its number."""
    # Report only results: in a pool, a rank that leaves the job is not about to exit.
    link, process.supervisor_link, rank = process.supervisor_link, SupervisorLink(), get_rank()
    process.knows_exit_status = False  # A task's end is not the program's.
    for number in itertools.count():
        if not (task := link.ask(number)):
            return  # The pool has gone.
        try:
            result = tasks.Result(tasks.run_task(task))
        except BaseException as error:
            result = tasks.Result.of_error(error)
            process.failures.settle(has_recovered=False)
            shutdown()  # releases the ranks that wait for this one
        process.failures.settle_recovered()
        process.signals.clear()
        process.group_stack, process.failures.of_thread = GroupStack(), None
        close_subgroups(leave_cause(rank), "was closed when the pool's earlier task ended")
        if process.world and process.world.peers:
            process.world.peers.generation += 1
        group = process.world and process.world.communicator
        detectors = [*process.local_detectors.values(), group and group.detector]
        used_p2p = any(each and each.uses_p2p for each in detectors)
        process.local_detectors.clear()
        # The world is reusable if nothing is left in it that could affect the next test.
        is_reusable = bool(group and not (group.failure or group.rejected_calls or used_p2p))
        link.report(result=(result, is_reusable))
