"""`python -m omnidist mpirun`, and programs that import mpi4py under it."""

import os
import signal
import socket
import sys
import textwrap

import pytest

from omnidist.__main__ import main
from omnidist.launcher.mpirun import SHIM, Options, parse
from omnidist.system import cpus
from support.jobs import Result
from support.launchers import MPIRUN

PYTHON = sys.executable

# Unlike the other tests' scripts, these know nothing of omnidist.
PRELUDE = """\
import atexit, json, os, subprocess, sys, threading, time
def report(value):
    os.write(1, ("@" + json.dumps([int(os.environ["PMI_RANK"]), value]) + "\\n").encode())
"""


def write(jobs, body, name="train.py"):
    (jobs.folder / name).write_text(PRELUDE + textwrap.dedent(body))
    return name


@pytest.fixture
def mpirun(jobs, monkeypatch, capfd):
    """Run mpirun with this process as the parent."""

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.chdir(jobs.folder)
            patch.setattr("tempfile.tempdir", str(jobs.temporary))
            for name in [name for name in os.environ if name.startswith(("OMNIDIST_", "OMP_"))]:
                patch.delenv(name)
            own = {"TMPDIR": str(jobs.temporary), "TEST_JOB": str(jobs.folder)}
            for name, value in own.items():
                patch.setenv(name, value)
            status = main(["mpirun", *map(str, arguments)])
        return Result(status, *capfd.readouterr())

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a.out", {}),
        ("-n 3 a.out", {"size": 3}),
        ("--np=3 -- a.out", {"size": 3}),
        ("-oversubscribe --allow-run-as-root -np 2 a.out", {"size": 2}),
        ("-bind-to core a.out", {"bind_to": "core"}),
        ("--bind-to=core:overload-allowed --bind-to none a.out", {}),
        ("-x A=b=c -x=D= --x HOME a.out", {"env": {"A": "b=c", "D": ""}}),
        (f"-H localhost:4 --host 127.0.0.1,{socket.gethostname()}:2 a.out", {}),
    ],
)
def test_flags(line, expected):
    own = ["-n", "9", "--help", "--map-by", "--", ""]
    assert parse([*line.split(), *own]) == Options(["a.out", *own], **expected)


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("--help", 0, "-x NAME[=value]"),
        ("", 2, "no command"),
        ("-np", 2, "-np needs a value"),
        ("-n 0 true", 2, "-n must be a number from 1 to 1024, not '0'"),
        ("-n true", 2, "not 'true'"),
        ("--hostfile hosts true", 2, "--hostfile is not supported"),
        ("--over true", 2, "--over is not supported"),
        ("-H localhost,other:2 true", 2, "-H other:2 is not supported"),
        ("-bind-to cor true", 2, "not 'cor'"),
        ("-x =1 true", 2, "NAME=value"),
        ("-n 1 true : -n 2 false", 2, "':'"),
        ("python3 -uI train.py", 2, "python -uI is not supported"),
        ("no-such-program", 127, "cannot run 'no-such-program': it is not on PATH"),
        (__file__, 127, "with its interpreter"),
    ],
)
def test_help_and_bad_command_lines_start_nothing(capsys, line, status, text):
    assert main(["mpirun", *line.split()]) == status
    assert text in capsys.readouterr()[bool(status)]


def test_any_command_runs(mpirun):
    line = "echo $PMI_RANK $PMI_SIZE $MPI_LOCALRANKID $MPI_LOCALNRANKS"
    line += ' "$A" $PYTHONPATH $(command -v mpiexec)'
    result = mpirun("-np", 2, "-x", "A=a 'b", "-x", "PYTHONPATH=mine", "sh", "-c", line)
    result.succeeded()
    assert sorted(result.stdout.splitlines()) == [
        f"{rank} 2 {rank} 2 a 'b {SHIM}:mine {SHIM}/mpiexec" for rank in (0, 1)
    ]


def test_a_rank_that_fails_before_the_import_ends_the_job(mpirun):
    code = "import os, time; print('begun'); time.sleep(0.3 / int(os.environ['PMI_RANK']) + 60)"
    result = mpirun("-n", 2, PYTHON, "-um", "mpi4py", "-c", code)
    assert result.status == 1 and "begun" in result.stdout
    assert result.stderr.endswith("by zero\nomnidist: rank 0 exited with status 1.\n")


def test_ranks_and_their_children_see_the_right_rank_size_input_and_arguments(jobs):
    """mpirun starts a shell script, and the Python processes in that script are the ranks."""
    script = """
        import multiprocessing
        atexit.register(lambda: __name__ == "__main__" and report(comm.allreduce(1)))
        # This child imports MPI first.
        if __name__ == "__main__" and os.environ["PMI_RANK"] == "1":
            code = "from mpi4py import MPI; assert MPI.COMM_WORLD.rank == 1"
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply(exec, [code])
        import mpi4py.rc
        mpi4py.rc(threads=False)
        from mpi4py import MPI
        comm = MPI.COMM_WORLD

        def where():
            try:
                total = comm.allreduce(5)
            except RuntimeError as error:
                total = str(error).partition(",")[0]
            return [comm.rank, comm.size, total, MPI.COMM_SELF.allreduce(3)]

        def error_of(code):
            try:
                exec(code)
            except Exception as error:
                return type(error).__name__, "omnidist" in str(error)

        if __name__ == "__main__":
            import omnidist.compat.mpi
            from omnidist.self_check import _which_mpi4py
            from omnidist.runtime.process import process
            assert process.world, "the import joins"
            assert MPI is mpi4py.MPI is sys.modules["mpi4py.MPI"] is omnidist.compat.mpi.MPI
            assert mpi4py.rc is omnidist.compat.mpi.rc and mpi4py.__version__.startswith("4.")
            assert _which_mpi4py() == "omnidist's shim"
            for code in "import mpi4py.typing", "from mpi4py.util import dtlib":
                assert error_of(code) == ("ImportError", True)
            from mpi4py.util import pkl5
            wrapped = pkl5.Intracomm(comm)
            request = wrapped.isend(bytearray(1 << 20), comm.rank)
            assert len(wrapped.recv()) == 1 << 20 and pkl5.Request.waitall([request]) == [None]
            assert error_of("mpi4py.get_config") == ("AttributeError", True)

            import torch.distributed as dist
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", None, 2, comm.rank)
            dist.barrier()
            dist.destroy_process_group()
            assert omnidist.init().type == "cpu" and dist.get_world_size() == 2

            if comm.rank == 1:
                report(sys.stdin.read())
            comm.barrier()
            with multiprocessing.get_context(["fork", "spawn"][comm.rank]).Pool(1) as pool:
                report(pool.apply(where))
            if comm.rank == 1:  # as Baselines starts its environments
                hidden = {name: os.environ.pop(name) for name in ("PMI_RANK", "PMI_SIZE")}
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    os.environ.update(hidden)
                    report(pool.apply(where))
                if not os.fork():
                    report(where())
                    os._exit(0)
                os.wait()
            if comm.rank == 0:
                code = "from train import *; print(where())"
                report(json.loads(subprocess.check_output([sys.executable, "-c", code])))
                report(sys.stdin.read())
            report([where(), sys.argv[1:]])
            if comm.rank == 0:  # The other rank's script waits for a slow exit handler.
                atexit.register(lambda: (time.sleep(0.6), comm.barrier()))
            else:
                comm.barrier()
    """
    (jobs.folder / "run.sh").write_text(f'"$PYTHON" -m mpi4py {write(jobs, script)} "$@"\nexit $?')
    (jobs.folder / "input").write_text("for rank 0")
    with open(jobs.folder / "input") as stdin:
        command = [*MPIRUN, "-np", 2, "sh", "run.sh", "-n", "3"]
        # From 3.12 on, Python warns of a fork beside gloo's threads.
        env = {"PYTHON": PYTHON, "PYTHONWARNINGS": "ignore:This process:DeprecationWarning"}
        result = jobs.start(command, env, stdin=stdin).finish()
    lone = [0, 1, 5, 3]
    children = [[rank, 2, f"This process is a child of rank {rank}", 3] for rank in (0, 1)]
    assert result.succeeded() == [
        *[children[0], lone, "for rank 0", [[0, 2, 10, 3], ["-n", "3"]], 2],
        *["", children[1], lone, children[1], [[1, 2, 10, 3], ["-n", "3"]], 2],
    ]


@pytest.mark.parametrize("module", ["mpi4py.futures", "mpi4py.bench"])
def test_a_command_that_the_shim_lacks_says_so(mpirun, module):
    result = mpirun(PYTHON, "-m", module, "helloworld")
    assert result.status == 1 and f"mpi4py shim has no {module}." in result.stderr


def test_ranks_that_have_lost_the_shim_do_not_run_as_if_each_were_alone(mpirun):
    pytest.importorskip("mpi4py")
    result = mpirun("-n", 2, "env", "PYTHONPATH=.", PYTHON, "-c", "from mpi4py import MPI")
    assert result.status == 1 and "must add to PYTHONPATH" in result.stderr


def test_finalize_waits_for_a_rank_that_never_calls_it(jobs, mpirun):
    script = """
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            time.sleep(0.3)
            open("late", "w").close()
        else:
            MPI.Finalize()
            report(os.path.exists("late"))
    """
    assert mpirun("-n", 2, PYTHON, write(jobs, script)).succeeded() == [True]


def test_emcee_on_schwimmbads_pool(jobs, mpirun):
    script = """
        import emcee, numpy as np
        from schwimmbad import MPIPool

        def log_prob(x):
            return -0.5 * float(x @ x)

        def sample(pool):
            np.random.seed(0)
            sampler = emcee.EnsembleSampler(8, 2, log_prob, pool=pool)
            sampler.run_mcmc(np.random.randn(8, 2), 20)
            return sampler.get_chain()

        with MPIPool() as pool:
            chain = sample(pool)
        time.sleep(0.5)  # The pool's exit handler then sends to a rank that has finished.
        report([pool.size, np.array_equal(chain, sample(None)), len(np.unique(chain)) > 50])
    """
    assert mpirun("-n", 2, PYTHON, write(jobs, script)).succeeded() == [[1, True, True]]


FAILING = """
    from mpi4py import MPI
    comm = MPI.COMM_WORLD
    atexit.register(print, "exit handler")
    try:
        print("begun")
        comm.barrier()
        if comm.rank == 0:
            comm.recv(source=1)
        {}
    finally:
        print("finally")
        MPI.Finalize()
"""


def test_a_rank_raises_while_the_other_waits(jobs, mpirun):
    script = write(jobs, FAILING.format("raise KeyError('lost')"))
    result = mpirun("-n", 2, PYTHON, "-m", "mpi4py.run", script)
    assert result.status == 1
    assert result.stderr.startswith("omnidist: rank 1 failed:\nTraceback")
    assert result.stderr.endswith("KeyError: 'lost'\n")


@pytest.mark.parametrize("failure", ["raise KeyError('lost')", "sys.exit(1)"])
def test_finalize_in_an_exit_handler_does_not_hold_up_a_failure(jobs, mpirun, failure):
    script = f"""
        from mpi4py import MPI
        atexit.register(lambda: MPI.Finalize() or report("finalized"))
        MPI.COMM_WORLD.barrier()
        if MPI.COMM_WORLD.rank == 1:
            {failure}
        time.sleep(60)
    """
    result = mpirun("-n", 2, PYTHON, write(jobs, script))
    assert (result.status, result.reports) == (1, ["finalized"]), result
    assert "PeerLostError" not in result.stderr


def test_abort_from_a_thread_ends_ranks_in_shells_with_no_clean_up(jobs, mpirun):
    failure = "threading.Thread(target=lambda: comm.Abort(7)).start(); time.sleep(60)"
    script = write(jobs, FAILING.format(failure))
    result = mpirun("-n", 2, "sh", "-c", '"$@"; echo next line', "sh", PYTHON, script)
    assert (result.status, result.stdout) == (7, "begun\n" * 2)
    [line] = result.stderr.splitlines()
    assert line.startswith("omnidist: rank 1 called Abort(7) at ")
    assert line.endswith(jobs.line_of("Abort"))


def test_an_earlier_failure_stays_the_cause_of_an_abort(jobs, mpirun):
    script = """
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            sys.exit(3)
        try:
            MPI.COMM_WORLD.recv(source=1)
        except Exception:
            MPI.COMM_WORLD.Abort(7)
    """
    result = mpirun("-n", 2, PYTHON, write(jobs, script))
    assert (result.status, result.stderr) == (3, "omnidist: rank 1 exited with status 3.\n")


def test_abort_without_a_parent(jobs):
    script = """
        from omnidist.compat.mpi import MPI
        from omnidist.compat.spinup import mpi_op
        print(mpi_op(2, MPI.MAX), "mpi4py" in sys.modules, end="")
        try:
            raise KeyError("handled")
        except KeyError:
            MPI.COMM_WORLD.Abort()
        finally:
            print("finally")
    """
    result = jobs.run(script)
    assert (result.status, result.stdout) == (1, "2.0 False")
    assert result.stderr.splitlines()[-2] == "KeyError: 'handled'"
    assert result.stderr.endswith(jobs.line_of("Abort") + "\n")


RELAUNCHING = """
    from mpi4py import MPI
    if not os.getenv("INSIDE"):
        command = ["mpirun", "-np", "2", "-bind-to", "core", sys.executable] + sys.argv
        subprocess.check_call(command, env=os.environ | {"INSIDE": "1"})
        sys.exit()
    comm = MPI.COMM_WORLD
    try:
        cores = sorted(os.sched_getaffinity(0))
        report([comm.allreduce(1), cores, int(os.environ["OMP_NUM_THREADS"])])
        comm.barrier()
        if sys.argv[1] == "abort" and comm.rank == 1:
            comm.Abort(7)
        time.sleep(60)
    except KeyboardInterrupt:
        time.sleep(0.5)  # longer than check_call would wait
        report("cleaned up")
        raise
"""


@pytest.mark.skipif(sys.platform != "linux", reason="binds to cores")
def test_a_script_relaunches_itself(jobs, mpirun):
    result = mpirun(PYTHON, write(jobs, RELAUNCHING), "abort")
    cores = cpus.group_by_core(cpus.allowed())
    threads = max(1, cpus.count_usable() // 2)
    assert result.reports == [[2, sorted(cpus.cpus_of_rank(cores, r, 2)), threads] for r in (0, 1)]
    assert result.status == 7
    [line] = result.stderr.splitlines()
    assert "rank 1 called Abort(7)" in line


@pytest.mark.parametrize("call", ["subprocess.check_call(", "os.execvp('mpiexec', "])
def test_a_relaunch_before_the_import_decides_the_status(jobs, mpirun, call):
    result = mpirun(PYTHON, write(jobs, call + "['mpiexec', 'sh', '-c', 'exit 5'])"))
    assert result.status == 5
    assert result.stderr.endswith("omnidist: rank 0 exited with status 5.\n")
    assert "subprocess" in call or len(result.stderr.splitlines()) == 1


def test_a_sweep_outlives_a_trial_and_shows_the_failure_that_it_has_hidden(jobs, mpirun):
    script = """
        trial = "from mpi4py import MPI; raise KeyError(MPI.COMM_WORLD.allreduce(7))"
        print(subprocess.run([sys.executable, "-c", trial], capture_output=True).stderr[-12:])
        sys.exit(subprocess.call(["mpirun", "sh", "-c", "exit 5"], stderr=subprocess.DEVNULL))
    """
    result = mpirun(PYTHON, write(jobs, script))
    assert (result.status, result.stdout) == (5, "b'KeyError: 7\\n'\n")
    assert result.stderr == "omnidist: rank 0 exited with status 5.\n"


@pytest.mark.skipif(sys.platform != "linux", reason="binds to cores")
def test_ctrl_c_reaches_the_ranks_of_a_relaunch(jobs):
    job = jobs.start([*MPIRUN, PYTHON, write(jobs, RELAUNCHING), "wait"])
    job.wait_for_reports(2)
    job.process.send_signal(signal.SIGINT)
    result = job.finish()
    assert result.reports.count("cleaned up") == 2
    assert result.status == 130
    assert result.stderr.count("got SIGINT") == 1 and "Traceback" not in result.stderr
