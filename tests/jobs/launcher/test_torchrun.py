"""`fork(..., torchrun=...)`, with the real torchrun."""

import signal
import sys

import pytest

import omnidist
from omnidist.cluster.placement import Placement
from omnidist.launcher.rank_processes import Job
from omnidist.launcher.torchrun import under_torchrun
from support.hosts import ADDRESSES
from support.jobs import AWKWARD


def test_ranks_run_under_torchrun_with_their_arguments_and_a_loop_runs_once(jobs):
    script = jobs.write(
        """
        for config in "ab":
            if fork(2, torchrun=True):
                continue
            import psutil
            agent = "--nproc-per-node=2" in psutil.Process().parent().cmdline()
            report([config, sys.argv[1:], sys.flags.optimize, agent, restart_count(), world_size()])
        """
    )
    reports = jobs.start([sys.executable, "-OO", script, *AWKWARD]).finish().succeeded()
    assert reports == [[config, AWKWARD, 2, True, 0, 2] for config in "ab"] * 2


def test_torchrun_restarts_and_a_failure_gives_a_failing_status_and_leaves_nothing(jobs):
    body = """
        if fork(2, torchrun=True, max_restarts=1):
            sys.exit()
        import subprocess
        queue = Queue()
        if get_rank() == 1:
            subprocess.Popen(["sleep", "300"])  # torchrun itself would leave this running.
            sys.exit(7)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            list(queue)
        except PeerLostError as error:
            report([restart_count(), str(error).partition(",")[0]])
    """
    result = jobs.run(body)
    assert result.reports == [[n, "rank 1 has finished with sys.exit(7)"] for n in range(2)]
    assert result.status == 1
    assert result.stderr.endswith("omnidist: torchrun exited with status 1.\n")


def test_ctrl_c_reaches_the_ranks_and_they_can_save(jobs):
    body = """
        if fork(2, torchrun=True):
            sys.exit()
        try:
            report("training")
            time.sleep(300)
        finally:
            time.sleep(2)  # longer than a rank gets without a grace period
            save_checkpoint("last.pt", "whole")
    """
    job = jobs.start_script(body)
    job.wait_for_reports(2)
    job.process.send_signal(signal.SIGINT)
    assert job.finish().status == 130 and (jobs.folder / "last.pt").exists()


def test_sigusr1_asks_the_ranks_to_stop_and_their_subprocesses_end_with_the_job(jobs):
    body = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # "auto" is then 1.
        for trial in "first", "never run":
            if fork("auto", torchrun=["--nproc-per-node=2"]):
                continue
            import subprocess
            del os.environ["RANK"]  # as scripts do, to hide the job from other libraries
            subprocess.Popen(["sleep", "300"])
            report(omnidist.should_stop())
            while not omnidist.should_stop():
                time.sleep(0.01)
            time.sleep(2)
            report("saved")
            sys.exit()
    """
    job = jobs.start_script(body)
    job.wait_for_reports(2)
    job.process.send_signal(signal.SIGUSR1)
    assert job.finish().succeeded() == [False, "saved"] * 2


def test_a_single_rank_joins_writes_whole_lines_and_fails_if_its_thread_does(jobs):
    body = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # "auto" is then 1.
        if fork("auto", torchrun=["--max-restarts=0"]):
            sys.exit()
        import threading
        print("a", end="")
        os.write(1, b"another process's line\\n")
        print(" whole line of", world_size())
        threading.Thread(target=lambda: time.sleep(0.5) or 1 / 0).start()
    """
    result = jobs.run(body)
    assert (result.status, result.stdout) == (1, "another process's line\na whole line of 1\n")
    assert "ZeroDivisionError" in result.stderr


def test_the_same_command_on_two_hosts_makes_one_job(jobs, hosts):
    script = jobs.write(
        f"""
        options = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint={ADDRESSES[0]}"]
        if fork(2, torchrun=[*options, *os.environ["OWN"].split()]):
            sys.exit()
        report([dist_sum(1).item(), local_world_size(), sorted(all_gather_object(node_rank()))])
        """
    )
    own = [
        f"--local-addr={address} --rdzv-conf=is_host={int(not index)}"
        for index, address in enumerate(ADDRESSES)
    ]
    jobs_on_hosts = [
        host.start(script, {"OWN": each}) for host, each in zip(hosts, own, strict=True)
    ]
    results = [each.finish() for each in jobs_on_hosts]
    assert [(each.status, each.reports) for each in results] == [(0, [[2, 1, [0, 1]]])] * 2, results


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "6"),
        (["--nnodes=2"], "3"),
        (["--nnodes", "3:3", "--rdzv-backend", "c10d"], "2"),
        (["--nnodes=4", "--nproc_per_node", "3"], "3"),
    ],
)
def test_parallel_is_the_total_of_all_hosts(options, expected):
    command = under_torchrun(Job(["python", "a.py"], 6), options, False).command
    assert f"--nproc-per-node={expected}" in command
    assert any("127.0.0.1" in word for word in command) == (not options)


def test_a_launchers_nodes_become_torchruns():
    node = Placement("srun", rank=1, size=2, address="alpha", port=20001)
    words = under_torchrun(Job(["python", "a.py"], 3, node=node), [], True).command
    expected = "nproc-per-node=3 nnodes=2 node-rank=1 master-addr=alpha master-port=20001"
    assert words[3:8] == [f"--{option}" for option in expected.split()]


@pytest.mark.parametrize(
    ("torchrun", "kind", "text"),
    [
        ("--nnodes=2", TypeError, "torchrun must be a list of strings"),
        (["--nnodes", 2], TypeError, "only strings"),
        (["--nnodes=3"], ValueError, "4 ranks cannot be divided evenly among --nnodes=3"),
        (["--nnodes=1:4"], ValueError, "a job's size is fixed"),
        (["--nnodes"], ValueError, "expected one argument"),
    ],
)
def test_bad_options_start_nothing(torchrun, kind, text):
    with pytest.raises(kind, match=text):
        omnidist.fork(4, manual_args=["missing.py"], torchrun=torchrun)
