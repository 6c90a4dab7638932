"""Implements `fork(..., torchrun=...)`, which has torchrun itself start the ranks."""

import argparse
import os
import sys
from collections.abc import Sequence

from omnidist.launcher import logs
from omnidist.launcher.rank_processes import Job
from omnidist.system import cpus, processes


def under_torchrun(job: Job, options: Sequence[str], is_per_host: bool) -> Job:
    """Return a job of one process: the torchrun that runs the ranks of `job`.

    It stays under our supervisor, which ends the processes that torchrun would leave behind.
    `job.size` is the total number of ranks, unless `is_per_host`.
    """
    given, node = _parse(options), job.node
    if given.ranks_per_host.isdecimal():  # The hosts may differ.
        ranks = int(given.ranks_per_host)
    elif job.size % given.hosts and not is_per_host:
        raise ValueError(f"{job.size} ranks cannot be divided evenly among --nnodes={given.hosts}")
    else:
        ranks = job.size if is_per_host else job.size // given.hosts
    ours = [f"--nproc-per-node={ranks}"]  # The user's options follow, and so override these.
    if job.max_restarts:
        ours += [f"--max-restarts={job.max_restarts}"]
    if node.size > 1:  # A launcher has started this process once on each node.
        ours += [f"--nnodes={node.size}", f"--node-rank={node.rank}"]
        ours += [f"--master-addr={node.address}", f"--master-port={node.port}"]
    elif given.hosts == 1 and not given.endpoint:
        # torchrun's default port may be taken, and the host's name may not resolve.
        ours += [f"--master-addr={processes.LOOPBACK}", f"--master-port={processes.free_port()}"]
    # torchrun would expand "$" in the script's arguments, and without "--" take some for its own.
    program = [job.command[0], *(argument.replace("$", "$$") for argument in job.command[1:])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *ours, *options, "--no-python", "--"]
    threads = os.environ.get("OMP_NUM_THREADS") or str(cpus.thread_share(ranks or 1))
    env = {**logs.UNBUFFERED, "OMP_NUM_THREADS": threads}
    if given.redirects:  # torchrun's files then hold output, so keep them out of the job's folder.
        env["PET_LOG_DIR"] = os.environ.get("PET_LOG_DIR", "")
    return Job([*torchrun, *program], 1, env=env, is_torchrun=True)


def _parse(options: Sequence[str]) -> argparse.Namespace:
    """Read the options that bear on ours. Importing torchrun's own parser would import torch."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--nnodes", default=os.environ.get("PET_NNODES", "1"))
    parser.add_argument("--nproc-per-node", "--nproc_per_node", dest="ranks_per_host", default="")
    parser.add_argument("--rdzv-endpoint", "--rdzv_endpoint", dest="endpoint")
    parser.add_argument("--redirects", "-r", "--tee", "-t")
    try:
        given = parser.parse_known_args(options)[0]
    except argparse.ArgumentError as error:
        raise ValueError(f"torchrun={list(options)}: {error}") from None
    least, _, most = given.nnodes.partition(":")
    if not (least.isdecimal() and int(least) and most in ("", least)):
        raise ValueError(
            f"--nnodes must be one number from 1 up, not {given.nnodes!r}: a job's size is fixed"
        )
    given.hosts = int(least)
    return given
