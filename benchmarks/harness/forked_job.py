"""Starts ranks with `os.fork`, so that they inherit the queues of `multiprocessing`."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import wait

import torch

import omnidist
from harness.report import Row
from omnidist.system import processes

CONTEXT = multiprocessing.get_context("fork")


def run(size: int, work: Callable[[], list[Row]], hosts: int = 1) -> list[Row]:
    """Call `work` on each rank, and return rank 0's rows. `hosts` is as for `mpi_job.run_rank`."""
    job = {"MASTER_ADDR": processes.LOOPBACK, "MASTER_PORT": str(processes.free_port())}
    results, sender = CONTEXT.Pipe(duplex=False)

    def be_rank(rank: int) -> None:
        os.environ.update(job, RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(NODE_RANK=str(rank * hosts // size), OMP_NUM_THREADS="1")
        torch.set_num_threads(1)
        omnidist.init()
        rows = work()
        omnidist.barrier()
        omnidist.shutdown()  # A forked process does not run `atexit` handlers.
        if rank == 0:
            sender.send(rows)

    ranks = [CONTEXT.Process(target=be_rank, args=[rank], daemon=True) for rank in range(size)]
    for each in ranks:
        each.start()
    rows: list[Row] = []
    running = {each.sentinel: each for each in ranks}
    while running or results.poll():
        for ready in wait([results, *running]):
            if not isinstance(ready, int):
                rows = results.recv()
                continue
            (ended := running.pop(ready)).join()
            if ended.exitcode:  # Exiting ends the other ranks, which may be blocked.
                sys.exit(f"Rank {ranks.index(ended)} failed, with status {ended.exitcode}.")
    return rows
