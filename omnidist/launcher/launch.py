"""Implements `launch`, which runs a function on new ranks and returns their results."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from omnidist.errors import LaunchError
from omnidist.launcher import logs
from omnidist.runtime.identity import get_rank
from omnidist.runtime.lifecycle import init
from omnidist.runtime.process import process
from omnidist.system.arguments import check_int, count_ranks
from omnidist.system.devices import check_device
from omnidist.system.lazy import torch
from omnidist.system.signals import name_signal

T = TypeVar("T")


def launch(
    fn: Callable[..., T],
    parallel: int | Literal["auto"],
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    device: str | torch.device = "cpu",
    max_restarts: int = 0,
    log_dir: str | os.PathLike[str] | None = None,
) -> list[T]:
    """Run `fn(*args, **kwargs)` on `parallel` new ranks of this host, and return their results.

    Use it in notebooks, sweeps and tests. One process calls it, as often as it likes, and that
    process's own state does not change. The function, which may be a closure, and the results are
    copied with cloudpickle. The results are in rank order.

    If ranks raise, the first exception is raised again in the caller, with the rank's traceback as
    its cause. If a rank dies, `LaunchError` is raised. The other arguments are as for `fork`.
    """
    from omnidist.launcher import supervisor, tasks  # on demand, as they take a while

    if callable(parallel) and not callable(fn):
        raise TypeError(f"launch takes the function first: write launch(fn, {fn!r})")
    wanted = check_device(device)
    size = count_ranks(parallel, wanted)
    max_restarts = check_int("max_restarts", max_restarts, 0)
    log_dir = logs.check_log_dir(log_dir)
    packed = tasks.pack_task(fn, args, {} if kwargs is None else kwargs, wanted != "cpu")
    job = supervisor.Job(
        tasks.command_for(_run_task_on_rank),
        size,
        task=pickle.dumps((wanted, log_dir, list(map(str, sys.argv)), packed)),
        max_restarts=max_restarts,
        notebook_output=True,
        log_dir=log_dir,
    )
    ranks, failure, signal_number, has_signal_reached_parent = supervisor.run_job(job)
    if signal_number:
        # The ranks are gone, so let the signal have its usual effect, such as a KeyboardInterrupt.
        if has_signal_reached_parent:
            signal.raise_signal(signal_number)
        raise LaunchError(f"the ranks were stopped by {name_signal(signal_number)}")
    results = [ranks.states[rank].result for rank in range(size)]
    if failure and (result := results[failure.rank]) and result.raised:
        raise result.error(failure.rank)
    if failure:
        raise LaunchError(failure.report.replace("omnidist: ", ""))
    if None in results:
        raise LaunchError(f"rank {results.index(None)} exited without returning from the function")
    return [pickle.loads(result.data) for result in results]


def _run_task_on_rank() -> None:
    from omnidist.launcher import tasks

    link = process.supervisor_link
    device, log_dir, sys.argv[:], task = link.ask("task")
    if log_dir:  # so that a fork(log_dir=...) in the function moves the log
        logs.log_this_process(log_dir, get_rank())
    try:
        init(device)
        link.report(result=tasks.Result(tasks.run_task(task)))
    except Exception as error:
        link.report(result=tasks.Result.of_error(error))
        raise
