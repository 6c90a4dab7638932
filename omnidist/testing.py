"""Provides `RankPool`, whose ranks stay up between tests, since starting ranks takes seconds."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from omnidist.control.exception_chain import first_failure, is_secondary_error
from omnidist.control.supervisor_link import SupervisorLink
from omnidist.errors import CollectiveTimeout, LaunchError, name_ranks
from omnidist.launcher import tasks
from omnidist.launcher.rank_processes import Job, RankProcesses
from omnidist.launcher.root_cause import find_root_cause
from omnidist.runtime.group_stack import GroupStack
from omnidist.runtime.identity import get_rank
from omnidist.runtime.lifecycle import close_subgroups, finished_cause, init, shutdown
from omnidist.runtime.process import process
from omnidist.system.arguments import MAX_RANKS, check_int
from omnidist.system.devices import check_device
from omnidist.system.settings import read_settings, warn_of_unknown_variables

__all__ = ["RankPool"]

T = TypeVar("T")

_START_SECONDS = 120
_SECONDS_AFTER_FAILURE = 3


class _Outcome(NamedTuple):
    data: bytes  # the pickled result or error
    failed: tuple[bool, float] | None  # whether another rank may be to blame, and when it failed
    world_is_reusable: bool  # nothing is left in the world that could affect the next test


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
        if not timeout > 0:
            raise ValueError(f"timeout must be above 0, not {timeout!r}")
        self._timeout = timeout
        self._device = check_device(device)
        self._env = dict(env or {})
        read_settings({**os.environ, **self._env})
        warn_of_unknown_variables({**os.environ, **self._env})
        self._rank_processes: RankProcesses | None = None
        self._must_rejoin = True

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> list[T]:
        """Call `fn(*args, **kwargs)` on every rank, and return the results in rank order.

        Closures and lambdas work. If a rank raises, `run` raises that error, with the rank's
        traceback as its cause. A timeout raises `CollectiveTimeout`, a dead rank `LaunchError`.
        """
        task = tasks.pack_task(fn, args, kwargs, self._device.type != "cpu")
        if self._must_rejoin:
            self._run_task(tasks.pack_task(_rejoin, (self._device,), {}), _START_SECONDS)
        return self._run_task(task, self._timeout)

    def close(self) -> None:
        """End the ranks. A later `run` starts new ones."""
        ranks, self._rank_processes, self._must_rejoin = self._rank_processes, None, True
        if ranks:
            ranks.close()

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_task(self, task: bytes, timeout: float) -> list[Any]:
        try:
            outcomes = self._collect_outcomes(self._send_task(task), timeout)
        except BaseException:
            self.close()
            raise
        self._must_rejoin = not all(outcome.world_is_reusable for outcome in outcomes.values())
        if len(outcomes) < self.size:
            self.close()
        if failed := [(each.failed, rank) for rank, each in outcomes.items() if each.failed]:
            rank = min(failed)[1]
            raise tasks.unpack_error(outcomes[rank].data, rank)
        return [pickle.loads(outcomes[rank].data) for rank in range(self.size)]

    def _send_task(self, task: bytes) -> RankProcesses:
        if not self._rank_processes:
            command = tasks.command_for(_run_tasks_in_rank)
            job = Job(command, self.size, env=self._env, stdin=subprocess.PIPE)
            self._rank_processes = RankProcesses(job)
            self._rank_processes.start()
        tasks.write_atomically(self._rank_processes.folder / "task", task)
        for child in self._rank_processes.processes.values():
            assert child.stdin
            with contextlib.suppress(BrokenPipeError):  # `_collect_outcomes` reports a dead rank.
                os.write(child.stdin.fileno(), b"\n")
        return self._rank_processes

    def _collect_outcomes(self, ranks: RankProcesses, timeout: float) -> dict[int, _Outcome]:
        """Wait for every rank's outcome. Return fewer if one fails and others keep running."""
        start = time.monotonic()
        deadline = start + timeout
        outcomes: dict[int, _Outcome] = {}
        while missing := [rank for rank in range(self.size) if rank not in outcomes]:
            ranks.update()
            if failure := find_root_cause(ranks):
                raise LaunchError(failure.report.removeprefix("omnidist: "))
            if exited := ranks.statuses:
                raise LaunchError(f"{name_ranks(exited)} exited in the middle of a task")
            if time.monotonic() > deadline:
                if any(outcome.failed for outcome in outcomes.values()):
                    break
                text = f"{name_ranks(missing)} did not finish in {timeout:g} s"
                if outcomes:
                    text += f"; {name_ranks(outcomes)} did, perhaps by skipping a collective"
                raise CollectiveTimeout(text)
            time.sleep(min(0.001 + (time.monotonic() - start) / 20, 0.05))
            for rank in missing:
                if (path := ranks.folder / f"outcome-{rank}").exists():
                    outcomes[rank] = pickle.loads(path.read_bytes())
                    path.unlink()
                    if outcomes[rank].failed:
                        deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_FAILURE)
        return outcomes


def _rejoin(device: Any) -> None:
    shutdown()
    init(device)


def _run_tasks_in_rank() -> None:
    """Run a rank's main loop: each line that the pool writes to stdin starts the next task."""
    folder, rank = tasks.job_folder(), get_rank()
    # Report nothing to the supervisor: in a pool, a rank that leaves the job is not about to exit.
    process.supervisor_link = SupervisorLink()
    while sys.stdin.buffer.readline():
        try:
            data, failed = tasks.run_task((folder / "task").read_bytes()), None
        except BaseException as error:
            first = first_failure(error)
            failed = is_secondary_error(first), time.monotonic()
            data = tasks.pack_error(first)
        if failed:
            shutdown()  # releases the ranks that wait for this one
        process.signals.clear()
        process.group_stack = GroupStack()
        close_subgroups(finished_cause(rank), "was closed when the pool's earlier task ended")
        if process.world and process.world.peers:
            process.world.peers.generation += 1
        group = process.world and process.world.communicator
        detectors = [*process.local_detectors.values(), group and group.detector]
        used_p2p = any(each and each.uses_p2p for each in detectors)
        process.local_detectors.clear()
        is_reusable = bool(group and not (group.failure or group.rejected_calls or used_p2p))
        outcome = _Outcome(data, failed, is_reusable)
        tasks.write_atomically(folder / f"outcome-{rank}", pickle.dumps(outcome))
