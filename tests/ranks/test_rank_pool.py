"""`omnidist.testing.RankPool`: a test that fails must not spoil the next."""

import os
import time

import pytest

import omnidist
from omnidist.testing import RankPool


def total():
    return omnidist.dist_sum(omnidist.get_rank() + 1).item()


def test_an_error_comes_back_with_its_traceback_and_the_ranks_stay(pair):
    def fail_while_the_other_waits():
        if omnidist.get_rank() == 1:
            raise KeyError("lost")
        omnidist.barrier()

    pids = pair.run(os.getpid)
    with pytest.raises(KeyError, match="lost") as caught:
        pair.run(fail_while_the_other_waits)
    assert "on rank 1" in str(caught.value.__cause__)
    assert "in fail_while_the_other_waits" in str(caught.value.__cause__)
    assert pair.run(total) == [3, 3] and pair.run(os.getpid) == pids


def test_the_earliest_error_comes_back_whatever_follows_it(pair):
    def fail_in_turn():
        if omnidist.get_rank() == 1:
            raise KeyError("first")
        with pytest.raises(omnidist.PeerLostError):
            omnidist.barrier()
        raise ValueError("later")

    with pytest.raises(KeyError, match="first"):
        pair.run(fail_in_turn)

    def fail_with_a_call_in_finally():
        try:
            {0: omnidist.barrier}[omnidist.get_rank()]()
        finally:
            total()

    with pytest.raises(KeyError, match="1"):
        pair.run(fail_with_a_call_in_finally)


def test_a_call_that_one_rank_rejected_does_not_reach_the_next_test(pair):
    def reject():
        if omnidist.get_rank() == 0:
            with pytest.raises(TypeError):
                omnidist.dist_sum("one")

    pair.run(reject)
    assert pair.run(total) == [3, 3]


@pytest.mark.slow
def test_a_hang_and_a_death_are_reported_and_the_pool_recovers():
    with RankPool(1, env={"GREETING": "hello"}, timeout=3) as pool:
        with pytest.raises(omnidist.CollectiveTimeout, match="rank 0 did not finish in 3 s"):
            pool.run(time.sleep, 300)
        assert pool.run(os.getenv, key="GREETING") == ["hello"]
        with pytest.raises(omnidist.LaunchError, match="rank 0 exited with status 7"):
            pool.run(os._exit, 7)
