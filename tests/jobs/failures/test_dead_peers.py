"""Whole jobs in which a rank dies while the others connect to it or wait for it."""

import re
import sys

import pytest

from support.jobs import free_port


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_without_our_parent_a_rank_notices_a_dead_peer_whose_child_lives(jobs, transport):
    script = """
        init()
        if get_rank() == 1:
            if not os.fork():  # It holds the sockets open.
                while not os.path.exists("over"):
                    time.sleep(0.05)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        barrier()
    """
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env["OMNIDIST_TRANSPORT"] = transport
    command = [sys.executable, jobs.write(script)]
    ranks = [jobs.start(command, env | {"RANK": str(rank)}) for rank in range(2)]
    results = [rank.finish() for rank in ranks]
    (jobs.folder / "over").touch()
    assert [result.status for result in results] == [1, -9]
    assert "PeerLostError: rank 1 has exited or died" in results[0].stderr


@pytest.mark.parametrize("function", ["torch.distributed.init_process_group", "gloo.connect_gloo"])
def test_a_peer_that_dies_while_gloo_connects_is_named(jobs, function):
    script = jobs.write(
        f"""
        import torch
        from omnidist.transport.collective import gloo
        os.environ["OMNIDIST_TRANSPORT"] = "gloo"
        if get_rank() == 1:
            {function} = lambda *_, **__: os._exit(9)
        init()
        """
    )
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [jobs.start([sys.executable, script], env | {"RANK": str(rank)}) for rank in range(2)]
    results = [rank.finish() for rank in ranks]
    assert [result.status for result in results] == [1, 9]
    assert "PeerLostError: rank 1 ended without joining the group" in results[0].stderr


def test_a_job_warns_once_of_a_misspelt_variable_and_with_no_grace_ends_at_once(jobs):
    script = """
        if fork(2):
            sys.exit()
        signal.signal(signal.SIGTERM, lambda *_: time.sleep(300))
        barrier()
        time.sleep(300) if get_rank() else os._exit(3)
    """
    env = {"OMNIDIST_TIMOUT": "5", "omnidist_trace": "1", "OMNIDIST_GRACE": "0"}
    result = jobs.run(script, env=env)
    assert result.status == 3 and "killed rank 1 after 0 s" in result.stderr
    warned = re.findall(r"variable (\w+) is unknown.* (\w+)\.", result.stderr)
    assert warned == [("OMNIDIST_TIMOUT", "OMNIDIST_TIMEOUT"), ("omnidist_trace", "OMNIDIST_TRACE")]
