"""The processes that need no torch never import it, and a late import of torch works."""

import subprocess
import sys
import textwrap

import pytest
import torch

import omnidist
from support.jobs import customize
from support.launchers import MPICH, MPIRUN, needs_mpich
from support.ranks import linux


def write(jobs, body):
    (jobs.folder / "train.py").write_text(textwrap.dedent(body))
    return [sys.executable, "train.py"]


def test_importing_omnidist_and_asking_who_one_is_imports_neither_torch_nor_numpy():
    code = """
        import sys, omnidist
        from omnidist import PeerLostError, fork, get_rank, is_master, launch, restart_count
        assert (get_rank(), is_master(), restart_count()) == (0, True, 0)
        assert not hasattr(omnidist, "missing") and set(omnidist.__all__) <= set(dir(omnidist))
        print(*{"torch", "numpy"} & sys.modules.keys())
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    assert subprocess.check_output(command, text=True, timeout=60) == "\n"


def test_every_public_name_loads_and_gives_omnidist_as_its_module():
    modules = {name: getattr(omnidist, name).__module__ for name in omnidist.__all__}
    assert [name for name in modules if modules[name] != "omnidist"] == ["ReduceOp"]


def test_the_parents_of_fork_and_launch_need_no_torch_but_their_ranks_have_its_group(jobs):
    body = """
        import gc, sys
        from omnidist import fork, launch
        frozen = gc.get_freeze_count()
        def size():
            assert gc.isenabled() and (frozen or not gc.get_freeze_count())
            return sys.modules["torch.distributed"].get_world_size()
        if not fork(2, log_dir="logs"):
            sys.exit(size() != 2)
        try:
            fork("auto", device="cuda:99")
        except ValueError as error:
            print("GPUs here" in str(error), launch(size, 1), "torch" in sys.modules)
    """
    result = jobs.start(write(jobs, body)).finish()
    assert (result.status, result.stdout, result.stderr) == (0, "True [1] False\n", "")


MPI_PROGRAM = """
    import sys
    import numpy as np
    from omnidist.compat.mpi import MPI
    comm = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
    total, small = np.zeros(3), np.ones(2, np.int8)
    comm.Allreduce(np.ones(3), total)
    comm.Allreduce(MPI.IN_PLACE, small, MPI.LOR)  # The C extension lacks this one.
    got = comm.sendrecv({"rank": comm.rank}, 1 - comm.rank)
    assert (total.tolist(), small.tolist(), got) == ([2] * 3, [1] * 2, {"rank": 1 - comm.rank})
    assert comm.allgather(comm.rank) == [0, 1] and "torch" not in sys.modules
"""


@linux
@pytest.mark.parametrize(
    "launcher", [MPIRUN, pytest.param([MPICH], marks=needs_mpich)], ids=["ours", "mpich"]
)
def test_an_mpi_program_and_its_launcher_need_no_torch(jobs, launcher):
    refuse = """if True:
        import sys
        class Refuse:
            def find_spec(self, name, *_):
                assert name != "torch", "torch was imported"
        sys.meta_path.insert(0, Refuse())
    """
    command = [*launcher, "-n", 2, *write(jobs, MPI_PROGRAM)]
    jobs.start(command, customize(jobs, refuse)).finish().succeeded()


@linux
def test_an_mpi_program_may_import_torch_later_and_compile_its_calls(jobs):
    later = """
    import torch, omnidist
    @torch.compile(backend="eager")
    def step(x):
        comm.Allreduce(MPI.IN_PLACE, y := x * 2)
        return omnidist.dist_sum(y + comm.allreduce(1))  # the first use of a name that needs torch
    assert [step(torch.full([1], float(n))).item() for n in (1, 2)] == [12, 20]
    omnidist.init()
    torch.distributed.barrier()
    """
    result = jobs.start([*MPIRUN, "-n", 2, *write(jobs, MPI_PROGRAM + later)]).finish()
    assert result.status == 0, result


def test_an_exit_handler_may_be_the_first_to_need_torch(jobs):
    body = """
        import atexit, omnidist
        atexit.register(lambda: omnidist.save_checkpoint("last.pt", "whole"))
    """
    jobs.start(write(jobs, body)).finish().succeeded()
    assert (jobs.folder / "last.pt").exists()


@pytest.mark.slow
def test_the_device_compiles_without_a_graph_break():
    omnidist.init()
    step = torch.compile(lambda x: x.to(omnidist.get_device()), backend="eager", fullgraph=True)
    assert step(torch.ones(1)).item() == 1
