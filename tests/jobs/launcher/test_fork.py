"""`fork` on one host: the ranks that it starts, and what they inherit."""

import contextlib
import os
import socket
import sys

import pytest

import omnidist
from support.jobs import AWKWARD, WITHOUT_EXTENSION


def test_ranks_get_the_same_flags_arguments_and_directory(jobs):
    """The test adds a decoy torchrun, leftover variables, a taken port 29500, and broken DNS."""
    (jobs.folder / "elsewhere").mkdir()
    decoy = jobs.folder / "torchrun"
    decoy.write_text("#!/bin/sh\nexit 9\n")
    decoy.chmod(0o755)
    script = jobs.write(
        """
        import socket, torch.distributed as dist
        def no_dns(*args):
            raise AssertionError("a name was looked up")
        socket.getfqdn = socket.gethostbyname = socket.gethostbyaddr = no_dns
        started_in, before = os.getcwd(), [get_rank(), world_size(), is_master()]
        os.chdir("elsewhere")
        environment, handler = dict(os.environ), signal.getsignal(signal.SIGTERM)
        if fork(2):
            unchanged = [os.environ == environment, signal.getsignal(signal.SIGTERM) == handler]
            print("parent", before, unchanged, os.path.basename(os.getcwd()))
            sys.exit()
        total = torch.ones(1)
        dist.all_reduce(total)
        report({
            "before": before,
            "after": [get_rank(), world_size(), local_rank(), local_world_size(), node_rank()],
            "shared": [sys.argv[1:], started_in, sys.executable, total.item(), fork(2)],
            "flags": [sys.flags.optimize, sys.flags.dev_mode, sys.warnoptions],
            "torchrun": [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")],
        })
        """,
        "sub/train.py",
    )
    flags = ["-O", "-W", "error::RuntimeWarning", "-X", "dev"]
    env = {"PATH": str(jobs.folder), "MASTER_ADDR": "127.0.0.1", "RANK": "0", "WORLD_SIZE": "1"}
    env["LOGLEVEL"] = "info"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # If somebody else has taken it, so much the better.
            stack.enter_context(socket.create_server(("127.0.0.1", 29500)))
        result = jobs.start([sys.executable, *flags, script, *AWKWARD], env).finish()
    assert result.succeeded() == [
        {
            "before": [rank, 2, rank == 0],
            "after": [rank, 2, rank, 2, 0],
            "shared": [AWKWARD, str(jobs.folder), sys.executable, 2, False],
            "flags": [1, True, ["default", "error::RuntimeWarning"]],
            "torchrun": [str(rank), str(rank), "2"],
        }
        for rank in range(2)
    ]
    assert result.stdout.endswith("parent [0, 1, True] [True, True] elsewhere\n")


def test_a_module_and_a_command_at_once(jobs):
    jobs.write("import torch\nANSWER = 21", "pkg/values.py")
    body = "import os; os.chdir('/')\nfrom omnidist import *\nfrom .values import ANSWER, report\n"
    body += "if fork(2): raise SystemExit\nreport(dist_sum(ANSWER).item())"
    (jobs.folder / "pkg/train.py").write_text(body)
    module = jobs.start([sys.executable, "-um", "pkg.train"])
    code = "from pkg.values import *\nif fork(2): sys.exit()\nreport(dist_sum(get_rank()).item())"
    inline = jobs.start([sys.executable, "-c", code])
    assert module.finish().succeeded() == [42, 42]
    assert inline.finish().succeeded() == [1, 1]


def test_a_job_listens_on_loopback_only_and_keeps_its_files_private(jobs):
    reports = jobs.run(
        """
        import psutil
        os.environ["OMNIDIST_TRANSPORT"] = "gloo"
        if fork(2):
            sys.exit()
        barrier()
        me = psutil.Process()
        sockets = me.net_connections() + me.parent().net_connections()
        folder = os.environ["_OMNIDIST_JOB"]
        report([
            sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"}),
            oct(os.stat(folder).st_mode & 0o777),
            input() if is_master() else None,
        ])
        barrier()
        """,
        stdin=stdin_with(jobs, "typed\n"),
    ).succeeded()
    assert reports == [[["127.0.0.1"], "0o700", "typed"], [["127.0.0.1"], "0o700", None]]


def stdin_with(jobs, text):
    (jobs.folder / "stdin").write_text(text)
    return os.open(jobs.folder / "stdin", os.O_RDONLY)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_auto_binds_each_rank_to_its_own_cpu(jobs):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    reports = jobs.run(
        f"""
        os.sched_setaffinity(0, {cpus})
        if fork("auto", bind_to_core=True, use_number_of_threads=True):
            sys.exit()
        masks = {{tuple(os.sched_getaffinity(int(t))) for t in os.listdir("/proc/self/task")}}
        maps = open("/proc/self/maps").read()
        report([*masks, torch.get_num_threads(), "/dev/shm" in maps])
        """
    ).succeeded()
    assert reports == [[[cpu], 1, False] for cpu in cpus]


def test_newer_omnisafes_arguments_and_a_fork_after_fork_1(jobs):
    jobs.write("fork(2, 'cpu')\nreport([sys.argv[1:], os.environ['OMP_NUM_THREADS']])", "other.py")
    result = jobs.run(
        """
        assert fork(1) is False and world_size() == 1
        assert fork(2, "cpu", ["other.py", "--x"]) is True
        """,
        env={"OMP_NUM_THREADS": "3"},
    )
    assert (result.status, result.reports) == (0, [[["--x"], "3"]] * 2)
    assert "every rank will repeat the work" in result.stderr


def test_without_the_c_extension_a_job_runs_on_gloo_and_says_so_once(jobs):
    name = jobs.write(
        """
        if fork(2):
            sys.exit()
        total = dist_sum(1).item()
        shutdown()
        os.environ["OMNIDIST_TRANSPORT"] = "shm"
        try:
            init()
        except LaunchError as error:
            report([total, "OMNIDIST_TRANSPORT=shm" in str(error)])
        """
    )
    script = jobs.folder / name  # Importing omnidist loads the extension, so hide it before that.
    hide = f'import os\nif os.environ.get("RANK") == "1":\n    {WITHOUT_EXTENSION}\n'
    script.write_text(hide + script.read_text())
    result = jobs.start([sys.executable, name]).finish()
    assert (result.status, result.reports) == (0, [[2, True]] * 2)
    assert result.stderr == (
        "omnidist: using gloo, which is slower than shared memory: on rank 1, the C extension is "
        "not built; install again with a C compiler.\n"
    )


@pytest.mark.parametrize(("flags", "where"), [([], "piped in"), (["-i"], "interactive")])
def test_what_cannot_be_run_again_is_refused(jobs, flags, where):
    stdin = stdin_with(jobs, "import omnidist\nomnidist.fork(2)\n")
    stderr = jobs.start([sys.executable, *flags], stdin=stdin).finish().stderr
    assert "LaunchError" in stderr and where in stderr and "omnidist.launch" in stderr


@pytest.mark.parametrize(("size", "wanted"), [(1, 2), (2, 1), (2, 3)])
def test_a_job_cannot_change_its_size(pools, size, wanted):
    with pytest.raises(omnidist.LaunchError, match=r"cannot change its size.*launch\("):
        pools(size, "shm").run(omnidist.fork, wanted)


def test_a_loop_trains_each_configuration_once(jobs):
    result = jobs.run(
        """
        for size, config in (1, "lone"), (2, "a"), (2, "b"), (2, "c"):
            if fork(size):
                init()  # The parent continues.
                assert is_master()
                continue
            report([config, world_size()])
        """
    )
    on_each = [[config, 2] for config in ("lone", "a", "b", "c")]
    assert (result.status, result.reports) == (0, [["lone", 1], *on_each, *on_each])
    assert result.stderr.count("Warning") == 1 and "since fork(1)" in result.stderr


def test_under_hydra_the_cause_comes_last(jobs):
    result = jobs.run(
        """
        import hydra
        @hydra.main(version_base=None)
        def main(config):
            if fork(2):
                return
            if get_rank() == 1:
                raise ValueError("boom")
            barrier()
        main()
        """
    )
    assert result.status == 1
    last = result.stderr.partition("omnidist: rank 1 failed:\n")[2]
    assert last.endswith("ValueError: boom\n") and "PeerLostError" not in last


def test_hydras_multirun_trains_each_configuration_once(jobs):
    result = jobs.run(
        """
        import hydra
        @hydra.main(version_base=None)
        def main(config):
            if not fork(2):
                report(config.seed)
        main()
        """,
        *("--multirun", "+seed=1,2,3"),
    )
    assert result.succeeded() == [1, 2, 3] * 2


@pytest.mark.parametrize(
    ("wrapper", "advice"),
    [("cProfile -o p", "inside the script"), ("coverage run", "coverage run -p")],
)
def test_wrappers_that_hide_a_status_or_share_a_file_are_refused(jobs, wrapper, advice):
    script = jobs.write("fork(2)\nreport('ran')")
    result = jobs.start([sys.executable, "-m", *wrapper.split(), script]).finish()
    assert (result.status, result.reports) == (1, []) and advice in result.stderr


def test_an_unbuffered_rank_prints_at_once_and_a_restart_names_what_was_edited(jobs):
    script = jobs.write(
        """
        if fork(2, max_restarts=1):
            sys.exit()
        if is_master() and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            print("x", end="")
            with open(__file__, "a") as file:
                file.write("\\nprint_once('new')")
            os.kill(os.getpid(), signal.SIGKILL)
        barrier()
        """
    )
    result = jobs.start([sys.executable, "-u", script]).finish()
    assert (result.status, result.stdout) == (0, "xnew\n")
    assert f"omnidist: {jobs.folder / script} changed while the job ran" in result.stderr
