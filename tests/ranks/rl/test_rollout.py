"""`Rollout`. Ranks wait on the arrival counter and not the clock, so load changes no result."""

import os
import time

import numpy as np
import pytest
import torch

import omnidist
from omnidist import MismatchError, OmnidistError, Rollout, get_rank
from omnidist.runtime.group import current_communicator
from support.jobs import wait_until


def wait_for_finishers(count):
    group = current_communicator()
    wait_until(lambda: group.transport.counter.count_arrivals(group.calls) >= count, 30)


def straggle(rollout, slow, finishers):
    """Run the rollout. The `slow` ranks stay in step 0 until `finishers` ranks have finished."""
    steps = []
    for step in rollout:
        if step == 0 and get_rank() in slow:
            wait_for_finishers(finishers)
        steps.append(step)
    assert steps == list(range(rollout.steps_done))
    return rollout.steps_done


def test_the_slow_rank_stops_at_its_minimum_and_one_object_serves_again(several):
    size = several.size

    def run():
        rollout = Rollout(10)
        return [straggle(rollout, [slow], size - 1) for slow in range(size)]

    expected = [[3 if rank == slow else 10 for slow in range(size)] for rank in range(size)]
    assert several.run(run) == expected


def test_the_quorum_is_rounded_up_and_at_most_all_but_one(trio):
    def run():
        one_is_enough = straggle(Rollout(100, quorum=0.33, min_fraction=0.07), [1, 2], 1)
        all_but_one = straggle(Rollout(8, quorum=1), [2], 2)
        rollout = Rollout(8, quorum=0.34)
        for step in rollout:  # Rank 1 continues after rank 0 has finished; then rank 2 may stop.
            if step == 0:
                wait_for_finishers(get_rank())
        whole = straggle(Rollout(8, min_fraction=1), [2], 2)
        return one_is_enough, all_but_one, rollout.steps_done, whole

    assert trio.run(run) == [(100, 8, 8, 8), (7, 8, 8, 8), (7, 2, 2, 8)]


def test_in_a_lone_process_a_rollout_is_a_range():
    for steps in (0, 1, 9):
        rollout = Rollout(steps, quorum=0.01, min_fraction=0)
        assert rollout.steps_done == 0
        assert list(rollout) == list(rollout) == list(range(steps))
        assert rollout.steps_done == steps


@pytest.mark.parametrize("way", ["break", "raise", "return", "close", "no steps"])
def test_every_way_out_counts_as_finished(pair, way):
    def leave(rollout):
        if way == "close":
            iterator = iter(rollout)
            next(iterator)
            iterator.close()
            return
        for _ in enumerate(rollout):
            if way == "raise":
                raise KeyError
            if way == "return":
                return
            break

    def run():
        rollout = Rollout(0 if way == "no steps" and get_rank() == 0 else 8)
        try:
            leave(rollout) if get_rank() == 0 else straggle(rollout, [1], 1)
        except KeyError:  # The traceback, and so the loop's frame, is still alive here.
            return omnidist.all_gather_object(rollout.steps_done)
        return omnidist.all_gather_object(rollout.steps_done)

    assert pair.run(run) == [[0 if way == "no steps" else 1, 2]] * 2


def call_inside_the_loop():
    rollout = Rollout(1)
    inside = r"was called inside the Rollout loop at .*test_rollout.py"
    for _ in rollout:
        with pytest.raises(OmnidistError, match="dist_sum " + inside):
            omnidist.dist_sum(1)
        with pytest.raises(OmnidistError, match="Rollout " + inside):
            list(rollout)
        with pytest.raises(OmnidistError, match="barrier " + inside):
            omnidist.barrier()
    kept = enumerate(rollout)
    next(kept)
    with pytest.raises(OmnidistError, match="keep its iterator"):
        omnidist.barrier()
    del kept
    unstarted = iter(rollout)
    return omnidist.dist_sum(1).item(), list(unstarted)


def test_a_collective_inside_the_loop_raises(pool):
    assert pool.run(call_inside_the_loop) == [(pool.size, [0])] * pool.size


def loop_on_rank_0():
    with pytest.raises(MismatchError, match=r"rank 0: Rollout .*test_rollout.py"):
        omnidist.barrier() if get_rank() else list(Rollout(4))
    return straggle(Rollout(4), [0], 1)


def test_a_loop_that_one_rank_skips_is_a_mismatch(pair):
    assert pair.run(loop_on_rank_0) == [1, 4]


def test_a_forked_child_that_leaves_the_loop_does_not_finish_for_its_rank(pair):
    def run():
        group, child = current_communicator(), None
        omnidist.barrier()
        for _ in Rollout(1, min_fraction=1):
            if get_rank() == 1:
                wait_for_finishers(1)
            elif child := os.fork():
                os.waitpid(child, 0)
                time.sleep(0.02)  # gloo's count may be this old.
                assert group.transport.counter.count_arrivals(group.calls) == 0
        if child == 0:
            os._exit(0)

    pair.run(run)


@pytest.mark.parametrize("min_fraction", [0, 0.25])
def test_weighted_gradients_are_those_of_all_ranks_samples(several, min_fraction):
    data = torch.from_numpy(np.random.default_rng(0).normal(size=(several.size, 16, 3)))
    last = several.size - 1

    def gradient(samples, weight=None):
        point = torch.ones(3, dtype=torch.float64, requires_grad=True)
        (samples @ point).tanh().mean().backward()
        if weight is not None:
            omnidist.avg_grads(point, weight=weight)
        return point.grad

    def run():
        rollout = Rollout(16, min_fraction=min_fraction)
        done = straggle(rollout, [last], last)
        return done, gradient(data[get_rank(), :done], rollout.steps_done)

    lengths, gradients = zip(*several.run(run), strict=True)
    assert lengths[:last] == (16,) * last and lengths[last] <= 4
    expected = gradient(torch.cat([rows[:done] for rows, done in zip(data, lengths, strict=True)]))
    for each in gradients:
        torch.testing.assert_close(each, expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    "arguments, error, name",
    [
        ((-1,), ValueError, "steps"),
        ((2.0,), TypeError, "steps"),
        ((8, 0), ValueError, "quorum"),
        ((8, 60), ValueError, "quorum"),
        ((8, "0.6"), TypeError, "quorum"),
        ((8, 0.6, float("nan")), ValueError, "min_fraction"),
    ],
)
def test_bad_arguments_are_named(arguments, error, name):
    with pytest.raises(error, match=name):
        Rollout(*arguments)
