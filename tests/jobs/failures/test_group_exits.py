"""Whole jobs in which a group deadlocks, finishes early or loses a rank."""

import signal
import sys

import pytest

from support.jobs import free_port


def test_a_deadlock_ends_a_job_with_both_lines(jobs):
    result = jobs.run(
        """
        if fork(2):
            sys.exit()
        with split("team"):
            if is_master():
                dist_avg(1.0)
        barrier()
        """
    )
    assert result.status == 1 and result.stderr.count("DeadlockError: ranks 0-1 wait") == 1
    assert jobs.line_of("dist_avg") in result.stderr and jobs.line_of("barrier") in result.stderr


FIRST_TEAM_ENDS_FIRST = """
    if fork(3):
        sys.exit()
    pids = all_gather_object(os.getpid())
    with split(get_rank() > 0):
        if everyone().rank:
            import psutil
            while not os.path.exists("exiting"):
                time.sleep(0.01)
            time.sleep(1)
            alive = psutil.pid_exists(pids[0]) and psutil.Process(pids[0]).status() != "zombie"
            with split("later"):
                report([dist_sum(len(list(Rollout(1)))).item(), alive])
        else:
            open("exiting", "w").close()
"""


def test_a_team_finishes_and_exits_while_the_other_trains(jobs):
    result = jobs.run(FIRST_TEAM_ENDS_FIRST, env={"OMNIDIST_TRANSPORT": "gloo"})
    assert [total for total, _ in result.succeeded()] == [2, 2]


def start_by_hand(jobs, body, hosts, **env):
    """Start the ranks without a launcher, so that rank 0 hosts the store."""
    env |= {"WORLD_SIZE": str(len(hosts)), "MASTER_ADDR": "127.0.0.1"}
    env["MASTER_PORT"] = str(free_port())
    command = [sys.executable, jobs.write(body)]
    return [
        jobs.start(command, env | {"RANK": str(rank), "GROUP_RANK": str(host)})
        for rank, host in enumerate(hosts)
    ]


def test_the_rank_that_hosts_the_store_lingers_for_the_other_teams(jobs):
    ranks = start_by_hand(jobs, FIRST_TEAM_ENDS_FIRST, [0, 0, 1])
    assert [rank.finish().succeeded() for rank in ranks] == [[], [[2, True]], [[2, True]]]


def test_while_rank_0_lingers_a_peer_in_torchs_own_call_sees_it_go(jobs):
    body = """
        split(0)
        kept = torch.distributed.group.WORLD  # as by a model
        if get_rank() == 1:
            try:
                torch.distributed.all_reduce(torch.ones(1))
            except RuntimeError:
                report("raised")
    """
    ranks = start_by_hand(jobs, body, [0, 0])
    assert [rank.finish(60).succeeded() for rank in ranks] == [[], ["raised"]]


@pytest.mark.parametrize("peer_closes_first", [False, True])
def test_a_daemon_thread_that_waits_at_exit_ends_in_silence(jobs, peer_closes_first):
    body = f"""
        import threading
        if fork(2):
            sys.exit()
        def wait(group, call):
            with group:
                call()
        mine = split(0)
        if get_rank() == 0:
            threading.Thread(target=wait, args=[everyone(), recv], daemon=True).start()
            (thread := threading.Thread(target=wait, args=[mine, barrier], daemon=True)).start()
            time.sleep(0.22)  # until just after the waiting thread has checked its peers
            if {peer_closes_first}:
                leaving = omnidist.runtime.leaving
                close = leaving.close_subgroups
                leaving.close_subgroups = lambda *given: (thread.join(), close(*given))
        else:
            detector = omnidist.runtime.process.process.world.peers.detector
            while not detector.ended_ranks([0]):
                time.sleep(0.01)
    """
    assert jobs.run(body, env={"OMNIDIST_TRANSPORT": "gloo"}).succeeded() == []


def test_a_killed_rank_disturbs_only_the_groups_that_wait_for_it(jobs):
    body = """
        team, other = split(get_rank() > 0), split(get_rank() < 2)
        if get_rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            with team:
                barrier()
        except PeerLostError as error:
            report(str(error))
        with other:
            report(dist_sum(1).item())
    """
    first, second, killed = (rank.finish() for rank in start_by_hand(jobs, body, [0, 0, 0]))
    error, total = sorted(second.succeeded(), key=lambda each: isinstance(each, int))
    assert error.startswith("rank 2 has exited or died, while rank 1 waits in barrier")
    assert (first.succeeded(), total, killed.status) == ([2], 2, -signal.SIGKILL)
