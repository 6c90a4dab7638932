"""The paths that other systems and other builds of Python take, with calls taken away here."""

import sys

import pytest

from jobs import SITE
from test_launchers import MPICH, needs_mpich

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


def customize(jobs, code):
    """Returns the variable that has every Python run `code` first, beside the tests' own."""
    (jobs.folder / "sitecustomize.py").write_text((SITE / "sitecustomize.py").read_text() + code)
    return {"PYTHONPATH": str(jobs.folder)}


@pytest.fixture
def elsewhere(jobs):
    if sys.platform != "linux":
        return {}
    return {"_OMNIDIST_NOT_LINUX": "1", **customize(jobs, ELSEWHERE)}


TRAIN = """
    if fork(2, bind_to_core=True):
        sys.exit()
    model = torch.nn.Linear(1, 1)
    model(torch.tensor([get_rank() + 1.0])).backward()
    avg_grads(model)
    report([omnidist.world.group.current_communicator().transport.name, model.weight.grad.item()])
"""


def check_ran_on_gloo(result):
    assert (result.status, result.reports) == (0, [["gloo", 1.5]] * 2), result
    (notice,) = result.stderr.splitlines()
    assert "using gloo" in notice and "needs Linux" in notice


def test_fork_runs_on_gloo_and_says_so_once(jobs, elsewhere):
    check_ran_on_gloo(jobs.run(TRAIN, env=elsewhere))


@needs_mpich
def test_mpirun_needs_no_address(jobs, elsewhere):
    job = jobs.start([MPICH, "-n", 2, sys.executable, jobs.write(TRAIN)], elsewhere)
    check_ran_on_gloo(job.finish())


@needs_mpich
def test_a_python_built_for_an_old_c_library_has_shared_memory_too(jobs):
    """conda's is. Under mpirun the store, the segment and the stack dumps are all memfds."""
    env = customize(
        jobs,
        "import fcntl, os\n"
        "for names in vars(os), vars(fcntl):\n"
        "    for name in [n for n in names if 'memfd' in n or 'MFD_' in n or 'SEAL' in n]:\n"
        "        del names[name]\n",
    )
    script = jobs.write(TRAIN + "    assert omnidist.system.host.expose_process(os.getpid())")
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
