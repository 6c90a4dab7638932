"""Implements `fork`, which runs the current command again as several ranks, or joins them."""

from __future__ import annotations

import functools
import hashlib
import operator
import os
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from omnidist.cluster.placement import LONE, Placement, no_address_error
from omnidist.cluster.roles import Role
from omnidist.cluster.run_id import new_run_id
from omnidist.errors import LaunchError, call_site, print_to_stderr
from omnidist.launcher import command, logs
from omnidist.runtime.identity import local_rank, local_world_size, world_size
from omnidist.runtime.lifecycle import init
from omnidist.runtime.process import process
from omnidist.system import cpus
from omnidist.system.arguments import MAX_RANKS, check_int, count_ranks
from omnidist.system.devices import check_device
from omnidist.system.lazy import is_torch_imported, torch
from omnidist.system.settings import read_settings

if TYPE_CHECKING:
    from omnidist.launcher.rank_processes import Job

# Digests of the commands that this process's ancestors ran with `fork`, to stop an endless chain.
_ANCESTRY_VARIABLE = "_OMNIDIST_FORKED"
# How often the parent called fork(1) before it started the ranks, which repeat those calls.
_REPEATS_VARIABLE = "_OMNIDIST_REPEATS"

_happened: Counter[str] = Counter()  # how often this process has pinned, warned or called fork(1)
# Counts of `fork` calls, by command digest ("" in a rank) and call site: our own, then our ranks'.
_calls: Counter[tuple[str, str]] = Counter()
_calls_by_ranks: dict[str, Counter[str]] = {}


def fork(
    parallel: int | Literal["auto"],
    bind_to_core: bool | str = False,
    use_number_of_threads: bool | Sequence[str] | None = False,
    device: str | torch.device = "cpu",
    manual_args: Sequence[str] | None = None,
    *,
    max_restarts: int = 0,
    log_dir: str | os.PathLike[str] | None = None,
    torchrun: bool | Sequence[str] = False,
) -> bool:
    """Run the current command again as `parallel` ranks: `if fork(4): sys.exit()`.

    The process that starts the ranks is called the parent. There, `fork` waits, and returns True
    once all ranks have succeeded. If a rank fails, the parent prints why and raises `SystemExit`
    with that rank's exit status. Every rank must call `fork` too, and gets False once all ranks
    have joined the job. Under another launcher, such as torchrun, `fork` joins that launcher's
    ranks. `fork(1)` starts nothing and returns False, unless it has `max_restarts`.

    If the script calls `fork` in a loop, the ranks of the first call run the whole loop, so that
    call reports a failure in any round. When the parent goes on with its own loop, `fork` returns
    True at once in each round that those ranks had begun.

    Once its ranks have run, the parent is not rank 0, since it has trained nothing: `get_rank()` is
    -1, `is_master()` is False, and `save_checkpoint` writes nothing. Calling `init()` undoes this.

    Args:
        parallel: The total number of ranks, or "auto" for one per usable core or visible GPU.
        bind_to_core: Pin each rank to its own cores. As in newer releases of OmniSafe, a string in
            this position is taken as `device`, and the next argument as `manual_args`.
        use_number_of_threads: Count hardware threads, not cores, for "auto" and for pinning.
        device: "cuda" gives each rank a GPU by local rank; "cuda:2" starts counting at GPU 2.
        manual_args: A script and its arguments, to run in place of the current ones.
        max_restarts: How many times to start all ranks again after a failure, before giving up.
        log_dir: Also append each rank's output to `rank<N>.log` in this folder, and label its
            lines on the terminal. A later call with another folder moves the logs there.
        torchrun: Start the ranks with torchrun itself. A list gives torchrun's own options, such
            as `["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1"]`.
    """
    bind: Any = bind_to_core
    threads: Any = use_number_of_threads
    if isinstance(bind, str) or (is_torch_imported() and isinstance(bind, torch.device)):
        if device != "cpu" or (threads and manual_args is not None):
            raise TypeError("device or manual_args was given both by position and by name")
        device, manual_args = bind, manual_args if threads is False else threads
        bind = threads = False
    for name, flag in ("bind_to_core", bind), ("use_number_of_threads", threads):
        if flag not in (True, False, None):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    role, placement = process.identify()
    if role is Role.WORKER:
        return False
    wanted = check_device(device)
    size = count_ranks(parallel, wanted, threads)
    max_restarts = check_int("max_restarts", max_restarts, 0)
    arguments = None if manual_args is None else _check_strings("manual_args", manual_args)
    if arguments == []:
        raise ValueError("manual_args must start with a script, or be None")
    options = [] if isinstance(torchrun, bool) else _check_strings("torchrun", torchrun)
    log_dir = logs.check_log_dir(log_dir)
    read_settings(os.environ)  # A bad value is reported once, and before anything starts.

    share = _ranks_per_node(parallel, size, placement)
    is_in_a_job = placement.size > 1 or placement.launcher in ("omnidist", "torchrun")
    needs_parent = size > 1 or max_restarts
    joins = role is Role.RANK and (is_in_a_job or not needs_parent)
    # With torchrun's options, "auto" counts only this host's share of the ranks.
    if share or (not joins and (needs_parent or (options and parallel == "auto"))):
        if placement.problem and torchrun is False:
            raise LaunchError(placement.problem)
        # On demand, as only the parent needs these.
        from omnidist.launcher.rank_processes import Job
        from omnidist.launcher.torchrun import under_torchrun

        arguments = arguments or command.repeatable_arguments()
        program = command.with_top_frame([*command.interpreter_command(), *arguments])
        node = placement if share else LONE
        job = Job(program, share or size, max_restarts=max_restarts, node=node, log_dir=log_dir)
        if torchrun is not False:
            job = under_torchrun(job, options, is_per_host=bool(share) or parallel == "auto")
        _run_ranks(job, arguments, size)
        return True
    if log_dir:
        logs.log_this_process(log_dir, placement.rank)
    # "cpu" is the default, so it must not replace a device that an earlier call chose.
    chosen_device = None if wanted == "cpu" else wanted
    if joins:
        if parallel != "auto":
            _check_size(size, placement)
        if needs_parent or parallel == "auto":
            site = call_site()
            _calls["", site] += 1
            process.link_to_parent().report(fork_calls={site: _calls["", site]})
        if bind and "bound" not in _happened:
            _happened["bound"] += 1
            if None in (placement.local_rank, placement.local_size):
                init(chosen_device)  # Only the rendezvous tells who shares this host.
            cpus.bind(local_rank(), local_world_size(), threads)
    if size == 1:
        _happened["fork(1)"] += 1
    init(chosen_device)
    return False


def _check_strings(name: str, items: object) -> list[str]:
    if isinstance(items, str) or not isinstance(items, Sequence):
        raise TypeError(f"{name} must be a list of strings, not {items!r}")
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise TypeError(f"{name} must hold only strings and paths, not {items!r}")
    return [os.fspath(item) for item in items]


def _ranks_per_node(parallel: object, size: int, placement: Placement) -> int:
    """Return how many ranks to start here if a launcher started one process per node, else 0."""
    if not placement.one_per_node or process.world:
        return 0
    if parallel != "auto":
        share = 0 if size % placement.size else size // placement.size
    elif requested := placement.wanted_per_node:
        share = int(requested) if requested.isdecimal() else size
        check_int("parallel", share * placement.size, 1, MAX_RANKS)
    else:
        share = 0
    if share > 1 and not (placement.address and placement.port):
        raise no_address_error(placement)
    return share if share > 1 else 0


def _check_size(size: int, placement: Placement) -> None:
    """Raise or warn if a rank asks for a size other than that of the job that it is in."""
    if size in (placement.size, world_size()):  # Inside a team, the team's size is right too.
        return
    if placement.launcher == "omnidist":
        if size > 1 or _happened["fork(1)"] >= int(os.environ.get(_REPEATS_VARIABLE, 0)):
            raise LaunchError(
                f"fork({size}) was called in a job of {placement.size} ranks, which cannot change "
                "its size. For jobs of several sizes, use omnidist.launch(fn, parallel)."
            )
    elif placement.rank == 0 and "warned" not in _happened:
        _happened["warned"] += 1
        warnings.warn(
            f"fork({size}) was called, but {placement.launcher} started {placement.size} ranks; "
            f"the job runs on those {placement.size}.",
            stacklevel=3,
        )


def _run_ranks(job: Job, arguments: list[str], size: int) -> None:
    """Run the job, whose script and arguments are `arguments`. Raise `SystemExit` if it fails."""
    from omnidist.launcher.supervisor import run_job

    command.check_repeatable(arguments)
    ancestry = os.environ.get(_ANCESTRY_VARIABLE, "").split()
    digest = hashlib.blake2b(repr(arguments).encode(), digest_size=8).hexdigest()
    if digest in ancestry:
        raise LaunchError(
            "A subprocess of a rank would fork the very command that started that rank, and so on "
            "without end. Give the subprocess other arguments, or have it call fork(1)."
        )
    call = digest, call_site()
    _calls[call] += 1
    ranks_calls = _calls_by_ranks.get(digest)
    if ranks_calls is not None and (
        _calls[call] <= ranks_calls[call[1]] or process.signals.stop_signal()
    ):
        process.is_parent = True
        return  # An earlier call's ranks have run this round of the loop, or a stop was requested.
    repeats = _happened["fork(1)"]
    if repeats or (ranks_calls is not None and arguments == command.own_arguments()):
        warnings.warn(
            f"fork({size}) runs the script again from its start, so every rank will repeat the "
            f"work that was done since {'fork(1)' if repeats else 'the first fork'}.",
            stacklevel=3,
        )
    env = {_ANCESTRY_VARIABLE: " ".join([*ancestry, digest]), _REPEATS_VARIABLE: str(repeats)}
    run_id = new_run_id()
    if arguments == command.own_arguments():
        # The ranks repeat our run_dir calls and must get the same folders, so they take our run id.
        run_id, process.run_id = process.run_id, run_id
    job = replace(job, directory=command.START_DIRECTORY, env={**job.env, **env}, run_id=run_id)
    if sys.stdout:
        sys.stdout.flush()  # What the parent printed comes first.
    outcome = run_job(job, on_start=_become_parent)
    # A round has run if all ranks have begun it. torchrun's own process makes no call.
    counts = [Counter(s.fork_calls) for s in outcome.ranks.states.values() if s.fork_calls]
    _calls_by_ranks[digest] = functools.reduce(operator.and_, counts or [Counter()])
    status, report = outcome.status_and_report()
    if status:
        print_to_stderr(report)
        raise SystemExit(status)


def _become_parent() -> None:
    """Stop being rank 0 as soon as the ranks start, so that no thread here saves a checkpoint."""
    process.is_parent = True
