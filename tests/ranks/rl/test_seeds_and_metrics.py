"""Seeds, shares, printing, metrics and the profile."""

import contextlib
import dataclasses
import io
import math
import random
import time
from collections import deque

import numpy as np
import pytest
import torch

import omnidist
from omnidist import (
    MismatchError,
    Summary,
    get_rank,
    local_share,
    print_once,
    profile,
    reduce_metrics,
    seed_all,
)
from omnidist.rl import seeding
from omnidist.runtime.group import current_communicator
from support.ranks import this_process


def test_seeds_repeat_and_differ_by_rank_and_by_seed(pool):
    def draw(seed):
        return seed_all(seed), random.random(), np.random.random(), torch.rand(2).sum().item()

    first, again, other = (pool.run(draw, seed) for seed in (0, 0, 1))
    assert first == again
    numbers = [number for rank in first + other for number in rank]
    assert len(set(numbers)) == len(numbers)
    assert all(type(rank[0]) is int for rank in first)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, np.int64(7), 2**200])
def test_environment_seeds_of_the_largest_job_are_far_apart(seed, monkeypatch):
    seeds = []
    for rank in range(1024):
        monkeypatch.setattr(seeding, "get_rank", lambda rank=rank: rank)
        seeds.append(seed_all(seed))
    assert np.diff(sorted(seeds)).min() > 100_000
    assert min(seeds) >= 0 and max(seeds) < 2**30


@pytest.mark.parametrize("function, name", [(seed_all, "seed"), (local_share, "total")])
def test_only_whole_numbers_from_0_are_taken(function, name):
    for value, error in [(-1, ValueError), (1.0, TypeError), (None, TypeError), (True, TypeError)]:
        with pytest.raises(error, match=name):
            function(value)


def test_shares_add_up(pool):
    totals = [0, 1, 2, 7, 4000, 10**30 + 1]
    by_rank = pool.run(lambda: [local_share(total) for total in totals])
    for total, shares in zip(totals, zip(*by_rank, strict=True), strict=True):
        assert sum(shares) == total and max(shares) - min(shares) <= 1


def test_only_rank_0_prints(pool):
    def printed():
        with contextlib.redirect_stdout(io.StringIO()) as out:
            print_once("a", 1, sep="-", end="!")
        return out.getvalue()

    assert pool.run(printed) == ["a-1!"] + [""] * (pool.size - 1)


def summary_of(values):
    values = np.array(values, np.float64)
    return values.mean(), values.std(), values.min(), values.max(), values.sum(), values.size


def test_each_key_is_combined_over_the_ranks_that_have_it(pool):
    metrics = [
        {"return": [1.0, 5.0, 3.0], "cost": 2, "回报": np.ones((2, 2)), "far": [1e6 + 0.02]},
        {"success": True, "return": torch.tensor([4.0, 2.0]), "far": deque([1e6 + 0.04])},
        {"عائد 🎲": [torch.tensor(0.5), 1], "return": [], "cost": np.float32(7)},
    ][: pool.size]
    results = pool.run(lambda: reduce_metrics(metrics[get_rank()]))
    assert all(list(result.items()) == list(results[0].items()) for result in results)
    assert list(results[0]) == list({key: 0 for each in metrics for key in each})
    for key, summary in results[0].items():
        values = np.concatenate([np.ravel(each.get(key, [])) for each in metrics])
        fields = dataclasses.astuple(summary)
        assert fields == pytest.approx(summary_of(values), rel=1e-7)
        assert [type(field) for field in fields] == [float] * 5 + [int]


def test_empty_and_odd_metrics(pool):
    def run():
        last = get_rank() == omnidist.world_size() - 1
        metrics = {"none": [], "nan": math.nan if last else 1, "steps": [16_777_217, 0, 0]}
        return reduce_metrics({}), reduce_metrics(metrics)

    for nothing, result in pool.run(run):
        assert nothing == {}
        assert repr(result["none"]) == repr(Summary(*[math.nan] * 4, 0.0, 0))
        assert repr(result["nan"]) == repr(Summary(*[math.nan] * 5, pool.size))
        assert result["steps"].sum == 16_777_217 * pool.size


def test_metrics_take_one_exchange_however_many_keys(pool):
    def exchanges(keys):
        group = current_communicator()
        before = group.exchanges
        result = reduce_metrics({f"{get_rank()}/{key}": [key, 1] for key in range(keys)})
        return group.exchanges - before, len(result)

    for keys in (1, 50, 1000):
        assert set(pool.run(exchanges, keys)) == {(1, keys * pool.size)}


@pytest.mark.parametrize(
    "metrics, error, text",
    [
        ({"ok": 1, "phase": "train"}, TypeError, "'phase'"),
        ({"loss": None}, TypeError, "'loss'"),
        ({"info": {"a": 1}}, TypeError, "'info'"),
        ({"names": np.array(["a"])}, TypeError, "'names'"),
        ({"wave": 1j}, TypeError, "'wave'"),
        ({"huge": [[1], [1, 2**64]]}, ValueError, "'huge'"),
        ({3: 1.0}, TypeError, "strings, not 3"),
        ([1.0], TypeError, "mapping"),
    ],
)
def test_a_bad_metric_is_named(metrics, error, text):
    with pytest.raises(error, match=text):
        reduce_metrics(metrics)


def test_profile_counts_the_calls_in_its_block_only(pool):
    def run():
        omnidist.barrier()
        with profile() as result:
            assert "empty" in str(result)
            for _ in range(3):
                omnidist.dist_sum(torch.zeros(1000))
            omnidist.barrier()
        omnidist.barrier()
        assert this_process().call_observers == []
        return result.rows, str(result)

    results = pool.run(run)
    assert all(result == results[0] for result in results)
    rows, text = results[0]
    assert [(row.rank, row.name, row.calls, row.bytes) for row in rows] == [
        (rank, *rest)
        for rank in range(pool.size)
        for rest in [("dist_sum", 3, 12_000), ("barrier", 1, 0)]
    ]
    assert all(row.moving + row.waiting > 0 for row in rows)
    assert text.splitlines()[1].split()[:4] == ["0", "dist_sum", "3", "12,000"]


def test_profile_names_the_rank_that_the_others_wait_for(several):
    slow = several.size - 1

    def run():
        with profile() as result:
            time.sleep(1.0 * (get_rank() == slow))
            omnidist.barrier()
        return result.rows, str(result)

    rows, text = several.run(run)[0]
    assert f"The others wait for rank {slow}:" in text
    assert all(row.waiting > max(0.5, row.moving) for row in rows if row.rank != slow)


def test_an_exception_ends_the_profile_without_waiting_for_other_ranks(pair):
    def run():
        with pytest.raises(KeyError), profile() as result:
            omnidist.barrier()
            before = current_communicator().exchanges
            raise KeyError
        assert this_process().call_observers == [] and current_communicator().exchanges == before
        return [(row.rank, row.calls) for row in result.rows]

    assert pair.run(run) == [[(0, 1)], [(1, 1)]]


def profile_on_rank_0():
    with pytest.raises(
        MismatchError, match=r"rank 0: profile\(start\) .*test_seeds_and_metrics.py"
    ):
        if get_rank() == 0:
            with profile():
                pass
        omnidist.barrier()


def test_a_profile_on_one_rank_is_a_mismatch_at_the_users_line(pair):
    pair.run(profile_on_rank_0)


def test_metrics_may_be_lists_of_arrays_of_any_lengths():
    summary = omnidist.reduce_metrics({"return": [np.ones(2), torch.zeros(3)]})["return"]
    assert (summary.count, summary.sum) == (5, 2)
