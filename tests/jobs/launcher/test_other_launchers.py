"""The same script under the real launchers, and under the variables that others would set."""

import json
import os
import shutil
import signal
import socket
import sys

import psutil
import pytest
import yaml

from support.jobs import REPOSITORY, free_port, wait_until
from support.launchers import MPICH, needs_mpich, rank_variables

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
OPEN_MPI = shutil.which("mpirun.openmpi")

DESCRIBE = """
    if fork({parallel}):
        sys.exit()
    transport = omnidist.runtime.group.current_communicator().transport.name
    own = torch.ones(1)
    torch.distributed.all_reduce(own)
    assert own.item() == world_size()
    report([dist_cat([get_rank()]).tolist(), node_rank(), local_rank(), transport])
"""
ONE_HOST = [[[0, 1], 0, 0, "shm"], [[0, 1], 0, 1, "shm"]]

WAIT_FOR = """
    def wait_for(name):
        while not os.path.exists(name):
            time.sleep(0.01)
"""


def reports_of(*running):
    """Return the jobs' reports. Standard error is not checked, since some launchers write to it."""
    results = [each.finish() for each in running]
    assert all(result.status == 0 for result in results), results
    return [report for result in results for report in result.reports]


def torchrun(port, per_node=2):
    meeting_place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [*TORCHRUN, f"--nproc-per-node={per_node}", *meeting_place]


def pod(index, port, per_node):
    """Return the variables that Kubeflow's training operator sets in one of two pods."""
    return rank_variables(index, port, 2 * per_node) | {
        "PET_NNODES": "2",
        "PET_NODE_RANK": str(index),
        "PET_NPROC_PER_NODE": str(per_node),
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(port),
    }


def test_torchrun_restarts_and_its_size_wins_with_one_warning(jobs):
    script = jobs.write(
        """
        fork(3)
        fork(3)
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        barrier()
        if attempt == 0 and get_rank() == 1:
            os._exit(7)
        report([attempt, dist_cat([get_rank()]).tolist(), local_rank()])
        """
    )
    job = jobs.start([*torchrun(free_port()), "--max-restarts=1", script])
    assert reports_of(job) == [[1, [0, 1], 0], [1, [0, 1], 1]]
    warning = "UserWarning: fork(3) was called, but torchrun started 2 ranks"
    assert job.so_far().stderr.count(warning) == 2  # once an attempt


def test_two_torchrun_agents_are_two_nodes(jobs):
    script, port = jobs.write(DESCRIBE.format(parallel=3)), free_port()
    agents = [
        jobs.start([*torchrun(port, per_node), "--nnodes=2", f"--node-rank={node}", script])
        for node, per_node in enumerate([1, 2])
    ]
    places = [(0, 0), (1, 0), (1, 1)]
    assert reports_of(*agents) == [[[0, 1, 2], *place, "shm+gloo"] for place in places]


@needs_mpich
def test_two_mpich_jobs_at_once_one_through_a_wrapper(jobs):
    script = jobs.write(
        DESCRIBE.format(parallel=2) + "    assert all_gather_object(sys.argv) == [sys.argv] * 2"
    )
    (jobs.folder / "wrapper.sh").write_text('"$@"\nexit $?\n')
    direct = jobs.start([MPICH, "-n", 2, sys.executable, script, "a"])
    wrapped = jobs.start([MPICH, "-n", 2, "sh", "wrapper.sh", sys.executable, script, "b"])
    assert direct.finish().succeeded() == wrapped.finish().succeeded() == ONE_HOST


@needs_mpich
def test_a_dead_peer_is_noticed_under_mpich(jobs):
    script = jobs.write(
        """
        barrier()
        if get_rank() == 1:
            os._exit(0)
        barrier()
        """
    )
    result = jobs.start([MPICH, "-n", 2, sys.executable, script]).finish()
    assert result.status != 0
    assert "PeerLostError: rank 1 has exited or died" in result.stderr


@needs_mpich
def test_a_rank_that_fails_before_its_first_import_ends_the_job_but_a_slow_one_does_not(jobs):
    script = jobs.write("fork(2)\nreport(dist_sum(1).item())")

    def start(before):
        late = ["sh", "-c", before + ' && exec "$@"', "sh", sys.executable, script]
        command = [MPICH, "-n", 1, sys.executable, script, ":", "-n", 1, *late]
        return jobs.start(command, {"OMNIDIST_TIMEOUT": "60"})

    slow, failing = start("until [ -e go ]; do sleep 0.1; done"), start("false")
    result = failing.finish()
    (jobs.folder / "go").touch()
    assert result.status and "PeerLostError: rank 1 ended without joining" in result.stderr
    assert slow.finish().succeeded() == [2, 2]


@needs_mpich
def test_mpich_within_torchrun(jobs):
    outer = rank_variables(2, free_port(), 3) | {"TORCHELASTIC_RUN_ID": "none", "LOCAL_RANK": "2"}
    script = jobs.write(
        DESCRIBE.format(parallel=2) + '    assert os.environ["LOCAL_RANK"] == str(local_rank())'
    )
    job = jobs.start([MPICH, "-n", 2, sys.executable, script], outer | {"OMNIDIST_TIMEOUT": "60"})
    assert job.finish().succeeded() == ONE_HOST


@pytest.mark.skipif(not OPEN_MPI, reason="needs Open MPI")
def test_open_mpi(jobs):
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    script = jobs.write(
        DESCRIBE.format(parallel=2)
        + '    assert os.environ["MASTER_ADDR"] and os.environ["LOCAL_RANK"] == str(local_rank())'
    )  # OmniSafe reads both.
    assert reports_of(jobs.start([OPEN_MPI, *options, "-n", 2, sys.executable, script])) == ONE_HOST


def test_rank_0_may_come_last_and_leave_first_and_listens_on_loopback(jobs):
    script = jobs.write(
        WAIT_FOR
        + """
    import psutil, torch
    fork(2, bind_to_core=True)
    sockets = psutil.Process().net_connections()
    report(sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"}))
    report([local_rank(), local_world_size(), dist_sum(get_rank() + 1).item()])
    report(sorted(os.sched_getaffinity(0)))
    if get_rank() == 1:
        wait_for("rank 0 is gone")
    """
    )
    address, port = "localhost", free_port()
    env = rank_variables(1, port, address=address) | {"OMNIDIST_STALL_WARNING": "0.2"}
    early = jobs.start([sys.executable, script], env)
    wait_until(lambda: f"for rank 0 at {address}:{port}" in early.so_far().stderr, 90)
    late = jobs.start([sys.executable, script], rank_variables(0, port, address=address))
    first = late.finish().succeeded()
    (jobs.folder / "rank 0 is gone").touch()
    result = early.finish()
    assert result.status == 0
    assert all("has waited" in line for line in result.stderr.splitlines()), result.stderr
    assert first[:2] == [["127.0.0.1"], [0, 2, 3]]
    assert result.reports[:2] == [["127.0.0.1"], [1, 2, 3]]
    assert first[2] != result.reports[2] or len(os.sched_getaffinity(0)) == 1


def test_variables_that_form_no_group_are_explained(jobs):
    body = """
        for case, env in enumerate(json.loads(sys.argv[1])):
            os.environ.update(env)
            assert get_rank() in (0, 1)
            try:
                fork(2)
            except OmnidistError as error:
                report([case, f"{type(error).__name__}: {error}"])
    """
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        taken, unused = stranger.getsockname()[1], free_port()
        cases = [
            (rank_variables(2, unused), "LaunchError: RANK=2 does not fit WORLD_SIZE=2"),
            (rank_variables(0, "", address=""), "Set MASTER_ADDR to rank 0's host and MASTER_PORT"),
            (rank_variables(0, taken), f"LaunchError: Rank 0 cannot listen at 127.0.0.1:{taken}"),
            (rank_variables(1, taken), "what listens there does not answer as a store"),
            (rank_variables(1, unused), f"for rank 0 at 127.0.0.1:{unused} (Connection refused)"),
            (rank_variables(0, unused), "for rank 1 to join the group"),
        ]
        envs = json.dumps([env for env, _ in cases])
        result = jobs.run(body, envs, env={"OMNIDIST_TIMEOUT": "0.5"})
    assert result.status == 0, result
    for (_, message), (_, expected) in zip(sorted(result.reports), cases, strict=True):
        assert expected in message


def test_ranks_that_disagree_on_the_size_or_share_a_rank_are_told(jobs):
    script = jobs.write(
        WAIT_FOR
        + """
    if sys.argv[1:]:
        os.environ["WORLD_SIZE"] = "3"
        try:
            init()
        except LaunchError as error:
            report(str(error))
        os.environ["WORLD_SIZE"] = "2"
    report(dist_sum(1).item())
    wait_for("end")
    """
    )
    port = free_port()
    first = jobs.start([sys.executable, script], rank_variables(0, port))
    second = jobs.start([sys.executable, script, "wrong"], rank_variables(1, port))
    error, total = second.wait_for_reports(2)
    assert "rank 1 was told of 3 ranks, but rank 0 of 2" in error and total == 2
    twin = jobs.start(
        [sys.executable, script], rank_variables(1, port) | {"OMNIDIST_STALL_WARNING": "1"}
    )
    wait_until(lambda: "do two processes both have rank 1?" in twin.so_far().stderr, 90)
    twin.process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in twin.finish().stderr
    (jobs.folder / "end").touch()
    first.finish().succeeded()
    second.finish().succeeded()


OWN_GROUP = {
    "before": """
        dist.init_process_group("gloo")
        assert not fork(2)
        report(dist_sum(get_rank() + 1).item())
        shutdown()
        assert dist.is_initialized()
    """,
    "after": """
        assert not fork(2) and dist.is_initialized()
        report(dist_sum(get_rank() + 1).item())
        shutdown()
        dist.init_process_group("gloo")
    """,
}


@pytest.mark.parametrize("order", OWN_GROUP)
def test_a_script_with_its_own_init_process_group(jobs, order):
    body = f"""
        import torch.distributed as dist
        {OWN_GROUP[order]}
        own = torch.ones(1)
        dist.all_reduce(own)
        report([own.item(), dist_max(get_rank()).item()])
        dist.barrier()
        dist.destroy_process_group()
    """
    script, port = jobs.write(body), free_port()
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        jobs.start([sys.executable, script], rank_variables(rank, port) | env) for rank in range(2)
    ]
    assert reports_of(*ranks) == [3, [2, 1]] * 2


def test_kubeflow_pods_that_are_ranks(jobs):
    script, port = jobs.write(DESCRIBE.format(parallel="'auto'")), free_port()
    pods = [jobs.start([sys.executable, script], pod(index, port, 1)) for index in range(2)]
    reports = [each.finish().succeeded()[0] for each in pods]
    assert reports == [[[0, 1], node, 0, "gloo"] for node in range(2)]


def test_kubeflow_pods_start_their_ranks_and_new_ones_pass_over_the_old_store(jobs):
    script = jobs.write(
        WAIT_FOR
        + """
    if fork("auto", max_restarts=1):
        sys.exit()
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    barrier()
    if attempt == 0 and get_rank() == 3:
        raise RuntimeError("the first attempt fails")
    if attempt == 0:
        wait_for("the rollout ends")
    report([attempt, dist_cat([get_rank()]).tolist(), node_rank(), local_rank()])
    """
    )
    port, env = free_port(), {"OMNIDIST_STALL_WARNING": "1"}
    pods = [jobs.start([sys.executable, script], pod(index, port, 2) | env) for index in range(2)]
    wait_until(lambda: "the group there is complete" in pods[1].so_far().stderr, 120)
    (jobs.folder / "the rollout ends").touch()
    assert reports_of(*pods) == [[1, [0, 1, 2, 3], *divmod(rank, 2)] for rank in range(4)]


def test_a_rank_that_is_replaced_while_it_waits_does_not_spoil_the_group(jobs):
    script, port = jobs.write("report(dist_sum(get_rank()).item())"), free_port()

    def start(rank):
        env = rank_variables(rank, port, 3) | {"OMNIDIST_STALL_WARNING": "0.5"}
        return jobs.start([sys.executable, script], env)

    def is_connected(rank):
        sockets = psutil.Process(rank.process.pid).net_connections()
        return [each.raddr.port for each in sockets if each.raddr] == [port]

    doomed = start(1)
    wait_until(lambda: "has waited" in doomed.so_far().stderr, 90)
    first = start(0)
    wait_until(lambda: "has waited" in first.so_far().stderr and is_connected(doomed), 90)
    doomed.process.kill()
    doomed.finish()
    assert reports_of(first, start(2), start(1)) == [3] * 3


def test_the_example_manifest_asks_for_as_many_ranks_as_its_pods_start():
    spec = yaml.safe_load((REPOSITORY / "examples/pytorchjob.yaml").read_text())["spec"]
    replicas = spec["pytorchReplicaSpecs"].values()
    size = sum(replica["replicas"] for replica in replicas) * int(spec["nprocPerNode"])
    for replica in replicas:
        (container,) = replica["template"]["spec"]["containers"]
        _, script, *arguments = container["command"]
        assert container["name"] == "pytorch"  # The operator insists.
        assert (REPOSITORY / script).exists() and arguments == ["--parallel", str(size)]


def test_the_kubeflow_trainer_manifest_asks_for_as_many_ranks_as_its_pods_start():
    trainer = yaml.safe_load((REPOSITORY / "examples/trainjob.yaml").read_text())["spec"]["trainer"]
    _, script, *arguments = trainer["command"]
    assert (REPOSITORY / script).exists()
    assert arguments == ["--parallel", str(trainer["numNodes"] * trainer["numProcPerNode"])]
