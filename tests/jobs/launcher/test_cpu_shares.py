"""The cores and the number of threads that the ranks of a real job get."""

import os
import sys

import pytest
import torch

import omnidist
from omnidist.runtime.lifecycle import joined_world
from omnidist.system import cpus
from support.launchers import MPICH, needs_mpich


def test_setup_distributed_lowers_the_thread_count_and_never_raises_it(pools):
    def threads():
        world = joined_world()
        share, world.threads = world.threads, 2
        counts = []
        for start in 4, 1:
            torch.set_num_threads(start)
            omnidist.setup_distributed()
            counts.append(torch.get_num_threads())
        world.threads = share
        return counts

    assert pools(2, "shm").run(threads) == [[2, 1]] * 2


needs_cores = pytest.mark.skipif(
    sys.platform != "linux" or cpus.count_usable() < 2, reason="needs Linux, and two cores"
)


@needs_cores
def test_ranks_get_the_jobs_cores_though_openmp_has_pinned_their_parent(jobs):
    body = """
        import torch
        if world_size() == 1:
            report([omnidist.system.cpus.count_usable(), len(os.sched_getaffinity(0))])
        if fork(2):
            sys.exit()
        report(sorted(os.sched_getaffinity(0)))
    """
    (usable, pinned), first, second = jobs.run(body, env={"OMP_PLACES": "cores"}).succeeded()
    assert usable == cpus.count_usable() and pinned < len(os.sched_getaffinity(0))
    assert set(first).isdisjoint(second)


@needs_cores
@needs_mpich
def test_ranks_of_another_launcher_that_openmp_pins_to_one_core_are_warned(jobs):
    command = [MPICH, "-n", 2, sys.executable, jobs.write("fork(2)")]
    result = jobs.start(command, {"OMP_PROC_BIND": "true"}).finish()
    (warning,) = result.stderr.splitlines()
    assert result.status == 0 and "all 2 ranks" in warning and "OMP_PROC_BIND=true" in warning
