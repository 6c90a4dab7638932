"""Jobs on two hosts, which are network namespaces of this machine (see support/hosts.py)."""

import os
import re
import signal

import pytest

from omnidist.cluster import detect
from support.hosts import ADDRESSES, NAMES, reports_of, start_ranks
from support.jobs import wait_until


def test_uneven_hosts_need_only_the_address_of_rank_0(jobs, hosts):
    body = """
        import torch.distributed as dist
        fork(3)
        transport = omnidist.runtime.group.current_communicator().transport.name
        large = dist_sum(torch.arange(300_000.0) * (get_rank() + 1))
        assert torch.equal(large, torch.arange(300_000.0) * 6)
        own = torch.ones(1)
        dist.all_reduce(own, group=dist.new_group([0, 1, 2]))
        report([transport, node_rank(), local_rank(), local_world_size(), own.item()])
        barrier()
    """
    ranks = start_ranks(jobs, hosts, [0, 1, 0], body)
    assert [reports_of(rank)[0] for rank in ranks] == [
        ["shm+gloo", 0, 0, 2, 3],
        ["shm+gloo", 1, 0, 1, 3],
        ["shm+gloo", 0, 1, 2, 3],
    ]


def test_where_no_interface_can_be_derived_the_error_says_what_to_set(jobs, hosts):
    body = """
        try:
            init()
        except LaunchError as error:
            report(str(error))
        os.environ["GLOO_SOCKET_IFNAME"] = "cable"
        report(dist_sum(get_rank() + 1).item())
    """
    for rank in start_ranks(jobs, hosts, [0, 1], body, _OMNIDIST_NOT_LINUX="1"):
        advice, total = reports_of(rank)
        assert "ranks 0-1" in advice and "set GLOO_SOCKET_IFNAME" in advice
        assert total == 3


# The deadline also covers joining, so the ranks first wait until all have done their imports.
ENDLESS = """
    if "SLURM_PROCID" in os.environ and "RANK" not in os.environ:
        fork(4)
    open(f"up-{get_rank()}", "w").close()
    while not all(os.path.exists(f"up-{rank}") for rank in range(world_size())):
        time.sleep(0.01)
    barrier()
    report("training")
    while True:
        dist_avg(1.0)
        time.sleep(0.01)
"""


def start_training(jobs, hosts, layout, **env):
    ranks = start_ranks(jobs, hosts, layout, ENDLESS, **env)
    for rank in ranks:
        rank.wait_for_reports(1)
    return ranks


def error_of(rank):
    result = rank.finish(60)
    assert result.status == 1, result
    return re.split(r"omnidist\.(?=[A-Z])", result.stderr)[-1]


@pytest.mark.parametrize(("victims", "named"), [([2], "rank 2"), ([0, 1], "ranks 0-1")])
def test_the_ranks_of_one_host_are_killed(jobs, hosts, victims, named):
    ranks = start_training(jobs, hosts, [0, 0, 1])
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none sees another die
        for victim in victims:
            os.kill(ranks[victim].process.pid, number)
    for index, rank in enumerate(ranks):
        if index in victims:
            rank.finish()
        else:
            error = error_of(rank)
            assert error.startswith("PeerLostError") and named in error, error
            assert jobs.line_of("dist_avg") in error


def test_a_rank_that_is_late_to_a_lost_host_is_not_blamed_and_does_not_blame_rank_0(jobs, hosts):
    body = """
        barrier()
        report("training")
        while not os.path.exists(f"go-{get_rank()}"):
            time.sleep(0.01)
        time.sleep(0.5 * get_rank())  # enough for rank 0 to exit, and the store with it
        try:
            dist_avg(1.0)
        finally:
            open("go-1", "w").close()
            shutdown()
    """
    *living, victim = ranks = start_ranks(jobs, hosts, [0, 0, 1], body, OMNIDIST_TRANSPORT="gloo")
    for rank in ranks:
        rank.wait_for_reports(1)
    victim.process.kill()
    victim.finish()
    (jobs.folder / "go-0").touch()
    for rank in living:
        error = error_of(rank)
        assert error.startswith("PeerLostError: the connection to rank 2 was lost"), error
        assert "dist_any" not in error


def test_a_cut_link_ends_both_nodes_of_a_slurm_step_that_started_their_own_ranks(jobs, hosts):
    step = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
        "SLURM_STEP_NODELIST": "alpha,beta",
        "SLURM_LOCALID": "0",
        "OMNIDIST_TIMEOUT": "6",
    }
    script = jobs.write(ENDLESS)
    nodes = [
        host.start(script, step | dict.fromkeys(["SLURM_PROCID", "SLURM_NODEID"], str(index)))
        for index, host in enumerate(hosts)
    ]
    for node in nodes:
        node.wait_for_reports(2)
    hosts[1].unplug()
    for node, named in zip(nodes, ["ranks 2-3", "ranks 0-1"], strict=True):
        error = error_of(node)
        assert error.startswith(("CollectiveTimeout", "PeerLostError")) and named in error, error


def test_a_host_that_loses_power_is_named_and_the_wait_can_be_interrupted(jobs, hosts):
    first, second = start_training(jobs, hosts, [0, 1], OMNIDIST_STALL_WARNING="1")
    hosts[0].unplug()  # so that the other host sees no connection close
    first.process.kill()
    first.finish()
    wait_until(lambda: "for rank 0" in second.so_far().stderr, 60)
    second.process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in second.finish(30).stderr


def test_teams_span_the_hosts_and_rank_0_outlives_them_but_not_a_silent_rank(jobs, hosts):
    body = """
        from dataclasses import replace
        init()
        world = omnidist.runtime.group.current_communicator()
        rank = get_rank()
        across, far = split(rank < 2, key=-rank), split(rank > 0)
        with across:
            report(dist_cat([rank]).tolist())
        if rank == 0:
            world.settings = replace(world.settings, timeout=4)
        else:
            time.sleep(5)  # longer than rank 0 waits for a rank that gives no sign of life
            with far, split(0):
                report(dist_sum(torch.ones(300_000)).unique().tolist())
                barrier()
        if rank == 2:
            os._exit(0)
    """
    first, *others = start_ranks(jobs, hosts, [0, 1, 1], body)
    assert [reports_of(rank) for rank in others] == [[[1, 0], [2]], [[2], [2]]]
    assert reports_of(first) == [[1, 0]]


def test_pods_of_an_old_kubeflow_operator_in_a_job_submitted_by_a_rank(jobs, hosts):
    """The master pod gets localhost as its address. The submitting rank had chosen loopback."""
    env = {"KUBERNETES_SERVICE_HOST": "unused", "WORLD_SIZE": "2", "MASTER_PORT": "29500"}
    detect.export(env, {"GLOO_SOCKET_IFNAME": "lo"})
    for name in NAMES:
        with (jobs.folder / name).open("a") as names:
            names.write(f"{ADDRESSES[0]} ppo-master-0\n")
    script = jobs.write("init(timeout=60)\nreport(dist_sum(1).item())")
    pods = [
        {"RANK": "0", "HOSTNAME": "ppo-master-0", "MASTER_ADDR": "localhost"},
        {"RANK": "1", "HOSTNAME": "ppo-worker-0", "MASTER_ADDR": "ppo-master-0"},
    ]
    ranks = [host.start(script, env | pod) for host, pod in zip(hosts, pods, strict=True)]
    assert [reports_of(rank) for rank in ranks] == [[2], [2]]
