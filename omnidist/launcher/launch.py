"""Implements `launch`, which runs a function on new ranks and returns their results."""

import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch

from omnidist.control.exception_chain import first_failure
from omnidist.errors import LaunchError
from omnidist.launcher import logs, tasks
from omnidist.launcher.rank_processes import Job
from omnidist.launcher.supervisor import run_job
from omnidist.runtime.identity import get_rank
from omnidist.runtime.lifecycle import init
from omnidist.system.arguments import check_int, count_ranks
from omnidist.system.devices import check_device
from omnidist.system.settings import read_settings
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
    if callable(parallel) and not callable(fn):
        raise TypeError(f"launch takes the function first: write launch(fn, {fn!r})")
    wanted = check_device(device)
    size = count_ranks(parallel, wanted)
    max_restarts = check_int("max_restarts", max_restarts, 0)
    log_dir = logs.check_log_dir(log_dir)
    read_settings(os.environ)
    packed = tasks.pack_task(fn, args, {} if kwargs is None else kwargs, wanted.type != "cpu")
    task = pickle.dumps((wanted, log_dir, list(map(str, sys.argv)), packed))
    program = tasks.command_for(_run_task_on_rank)
    job = Job(program, size, max_restarts=max_restarts, notebook_output=True, log_dir=log_dir)
    with run_job(job, lambda ranks: tasks.write_atomically(ranks.folder / "task", task)) as outcome:
        folder, failure = outcome.ranks.folder, outcome.failure
        if not outcome.signal:
            if failure and (error := folder / f"error-{failure.rank}").exists():
                raise tasks.unpack_error(error.read_bytes(), failure.rank)
            if failure:
                raise LaunchError(failure.report.replace("omnidist: ", ""))
            results = [folder / f"result-{rank}" for rank in range(size)]
            if missing := [rank for rank, path in enumerate(results) if not path.exists()]:
                raise LaunchError(f"rank {missing[0]} exited without returning from the function")
            return [pickle.loads(path.read_bytes()) for path in results]
    # The ranks are gone, so let the signal have its usual effect, such as a KeyboardInterrupt.
    signal.raise_signal(outcome.signal)
    raise LaunchError(f"the ranks were stopped by {name_signal(outcome.signal)}")


def _run_task_on_rank() -> None:
    folder, rank = tasks.job_folder(), get_rank()
    device, log_dir, sys.argv[:], task = pickle.loads((folder / "task").read_bytes())
    if log_dir:  # so that a fork(log_dir=...) in the function moves the log
        logs.log_this_process(log_dir, rank)
    try:
        init(device)
        tasks.write_atomically(folder / f"result-{rank}", tasks.run_task(task))
    except Exception as error:
        with contextlib.suppress(OSError):
            tasks.write_atomically(folder / f"error-{rank}", tasks.pack_error(first_failure(error)))
        raise
