"""The code for other systems and other builds of Python, run here by removing system calls."""

import sys

import pytest

from support.jobs import customize, free_port
from support.launchers import MPICH, needs_mpich, rank_variables

# Runs before anything else in each process, the parent and the ranks.
ELSEWHERE = """
import os, signal, socket, sys

def forbid(module, name):
    real = getattr(module, name)
    def guard(*args, **kwargs):
        caller = sys._getframe(1).f_globals["__name__"]
        assert not caller.startswith("omnidist"), f"{caller} calls {name}, which needs Linux"
        return real(*args, **kwargs)
    setattr(module, name, guard)

for name in ("sched_getaffinity", "sched_setaffinity", "waitid"):
    forbid(os, name)
del signal.SIGRTMAX, socket.SO_PEERCRED
"""


@pytest.fixture
def elsewhere(jobs):
    if sys.platform != "linux":
        return {}
    return {"_OMNIDIST_NOT_LINUX": "1", **customize(jobs, ELSEWHERE)}


TRAIN = """
    del torch.distributed.HashStore  # Windows has none.
    if fork(2, bind_to_core=True):
        sys.exit()
    model = torch.nn.Linear(1, 1)
    model(torch.tensor([get_rank() + 1.0])).backward()
    avg_grads(model)
    send({"grad": model.weight.grad}, 1 - get_rank())
    with PublishedParams(model) as params:
        assert (params.refresh(1) if get_rank() else params.publish()) == 1
    transport = omnidist.runtime.group.current_communicator().transport.name
    report([transport, recv().value["grad"].item()])
"""


def check_ran_on_gloo(result):
    assert (result.status, result.reports) == (0, [["gloo", 1.5]] * 2), result
    (warning,) = result.stderr.splitlines()
    assert "using gloo" in warning and "needs Linux" in warning


def test_fork_runs_on_gloo_and_says_so_once(jobs, elsewhere):
    check_ran_on_gloo(jobs.run(TRAIN, env=elsewhere))


@needs_mpich
def test_mpirun_needs_no_address(jobs, elsewhere):
    job = jobs.start([MPICH, "-n", 2, sys.executable, jobs.write(TRAIN)], elsewhere)
    check_ran_on_gloo(job.finish())


@needs_mpich
def test_a_python_built_for_an_old_c_library_has_shared_memory_too(jobs):
    """conda's Python has no memfd. Under mpirun the store, segment and stack dumps need one."""
    env = customize(
        jobs,
        "import fcntl, os\n"
        "for names in vars(os), vars(fcntl):\n"
        "    for name in [n for n in names if 'memfd' in n or 'MFD_' in n or 'SEAL' in n]:\n"
        "        del names[name]\n",
    )
    script = jobs.write(
        TRAIN + "    assert omnidist.system.processes.expose_process(os.getpid())[2]"
    )
    job = jobs.start([MPICH, "-n", 2, sys.executable, script], env)
    assert job.finish().succeeded() == [["shm", 1.5]] * 2


def test_a_failing_job_leaves_nothing(jobs, elsewhere):
    body = """
        import subprocess
        if fork(2):
            sys.exit()
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(1000)"])
        barrier()
        if get_rank() == 1:
            raise ValueError("a bad reward")
        barrier()
    """
    result = jobs.run(body, env=elsewhere)
    assert result.status == 1
    assert "rank 1 failed" in result.stderr and "PeerLostError" not in result.stderr
    assert result.stderr.rstrip().endswith("ValueError: a bad reward")


def test_a_killed_peer_is_noticed_though_gloo_says_nothing(jobs, elsewhere):
    """On macOS and Windows, gloo never reports a dead peer. Here a child keeps the sockets open."""
    script = jobs.write(
        """
        init()
        if get_rank() == 1:
            if not os.fork():
                while not os.path.exists("over"):
                    time.sleep(0.05)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        barrier()
        """
    )
    port, env = free_port(), elsewhere | {"OMNIDIST_TIMEOUT": "30"}
    ranks = [
        jobs.start([sys.executable, script], env | rank_variables(rank, port)) for rank in range(2)
    ]
    results = [rank.finish() for rank in ranks]
    (jobs.folder / "over").touch()
    assert [result.status for result in results] == [1, -9]
    assert "PeerLostError: rank 1 has exited or died" in results[0].stderr
