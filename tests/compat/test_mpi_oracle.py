"""The mpi4py shim against the real mpi4py on MPICH: both run support/mpi_programs.py."""

import fcntl
import functools
import importlib.util
import os
import pickle
import sys
from pathlib import Path

import pytest

from omnidist.compat.mpi import MPI
from support import mpi_programs
from support.jobs import TESTS, WITHOUT_EXTENSION, Running, customize
from support.mpi_programs import PROGRAMS, SWEEPS, describe, run_all
from support.pools import pool_fixture

MPIEXEC = Path(sys.prefix, "bin/mpiexec")
ON_EVERY_TRANSPORT = [name for name in PROGRAMS if name not in SWEEPS]
CLASSES = ["Comm", "Intracomm", "Datatype", "Exception", "Group", "Op", "Request", "Status", "Win"]
HAS_MPI = MPIEXEC.exists() and importlib.util.find_spec("mpi4py")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_MPI, reason="needs mpi4py and mpich")]

# gloo is left out, since its Python path is slow. The last test runs it on two ranks.
pool = pool_fixture(
    (1, "lone"), (1, "shm"), (2, "shm"), (3, "shm"), (3, "shm+gloo"), (4, "shm"), (5, "shm")
)


def public_names():
    paths = dir(MPI) + [
        f"{name}.{each}"
        for name in CLASSES
        for each in vars(getattr(MPI, name))
        if hasattr(getattr(MPI, name), each)
    ]
    paths += ["pickle.dumps", "pickle.loads"]
    return [path for path in paths if not path.rpartition(".")[2].startswith("_")]


def run_under_mpich(size, folder):
    command = [MPIEXEC, "-n", str(size), sys.executable, mpi_programs.__file__, folder]
    # Without the first variable, a waiting rank spins on a core that the other ranks need.
    env = {"MPIR_CVAR_POLLS_BEFORE_YIELD": "1", "MPIEXEC_TIMEOUT": "90"}
    env["LD_PRELOAD"] = ""  # `make sanitize` is not meant for MPICH.
    result = Running(command + public_names(), folder, env=os.environ | env).finish()
    assert result.status == 0, result


def read_results(folder, size):
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]


@pytest.fixture(scope="session")
def oracle(tmp_path_factory):
    """`oracle(size)`: each rank's results under the real mpi4py."""

    base = tmp_path_factory.getbasetemp()
    # Xdist's workers share the results.
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    @functools.cache
    def results(size):
        folder = base / f"mpich-{size}"
        with (base / f"mpich-{size}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                folder.mkdir()
                run_under_mpich(size, folder)
        return read_results(folder, size)

    return results


@pytest.fixture(scope="session")
def shim():
    """Return a function that gives each rank's results under the shim.

    One task runs all programs, since a pool creates a new group after each task with messages.
    """
    known = {}

    def results(pool, size, transport):
        if (size, transport) not in known:
            known[size, transport] = None
            known[size, transport] = pool.run(run_all, MPI, with_sweeps=transport == "shm")
        assert known[size, transport], "the programs did not finish: see the first failure"
        return known[size, transport]

    return results


def assert_agree(name, actual, expected):
    for rank, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        for seen in theirs[name], ours[name]:
            assert seen[-1][0] != "failed", seen[-1][1]
        differences = [
            f"rank {rank}, at mpi_programs.py:{line}\n  shim:     {one}\n  mpi4py:   {other}"
            for (line, one), (_, other) in zip(ours[name], theirs[name], strict=True)
            if one != other
        ]
        if differences:
            pytest.fail("\n".join(differences), pytrace=False)


@pytest.mark.parametrize("name", ON_EVERY_TRANSPORT)
def test_a_program_sees_what_it_does_under_mpich(pool, name, shim, oracle, request):
    assert_agree(name, shim(pool, *request.node.callspec.params["pool"]), oracle(pool.size))


@pytest.mark.parametrize("name", SWEEPS)
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5], ids="shm-{}".format)
def test_a_sweep_sees_what_it_does_under_mpich(pools, size, name, shim, oracle):
    assert_agree(name, shim(pools(size, "shm"), size, "shm"), oracle(size))


def test_arguments_defaults_and_numbers_are_mpi4pys(oracle):
    ours, theirs = describe(MPI, public_names()), oracle(1)[0]["names"]
    assert ours["Comm.Split"] and ours["ANY_SOURCE"] and ours["DOUBLE"]
    assert ours == theirs


def test_without_the_c_extension_the_programs_see_the_same_and_finalize_ends_mpi(jobs, oracle):
    script = jobs.write(
        """
        import pickle
        from omnidist.compat import mpi
        mpi.rc.initialize = False
        if fork(2):
            sys.exit()
        from support.mpi_programs import outcome, run_all
        from omnidist.compat.mpi import MPI
        assert not MPI.Is_initialized()
        MPI.Init()
        with open(str(get_rank()), "wb") as file:
            pickle.dump(run_all(MPI, with_sweeps=False), file)
        comm, copy = MPI.COMM_WORLD, MPI.COMM_WORLD.Dup()
        if comm.rank == 1:
            time.sleep(0.3)
            open("late", "w").close()
        MPI.Finalize()
        assert os.path.exists("late"), "Finalize waits for all ranks, as in MPICH"
        calls = comm.Barrier, copy.Barrier, comm.iprobe, MPI.Finalize
        errors = {outcome(MPI, call)[:2] for call in calls}
        report([MPI.Is_initialized(), MPI.Is_finalized(), *errors, dist_sum(1).item()])
        """
    )
    env = customize(jobs, WITHOUT_EXTENSION)
    env["PYTHONPATH"] += os.pathsep + str(TESTS)
    result = jobs.start([sys.executable, script], env).finish()
    assert result.status == 0 and "using gloo" in result.stderr, result
    assert result.reports == [[True, True, ["MPI.Exception", MPI.ERR_OTHER], 2]] * 2
    actual = read_results(jobs.folder, 2)
    for name in ON_EVERY_TRANSPORT:
        assert_agree(name, actual, oracle(2))
