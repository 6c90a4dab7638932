"""`split`, `alone` and `everyone`: who is in a group, and that calls use the current group."""

import asyncio
import contextlib
import copy
import enum
import io
import multiprocessing
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import omnidist as od
from omnidist import OmnidistError, alone, everyone, get_group, get_rank, split, world_size
from omnidist.compat import ddp, spinup
from omnidist.runtime.group import current_communicator
from support.jobs import wait_until
from support.ranks import agreed, bits, grads, mlp, noise, own


def members():
    """Return the world ranks that a collective really reaches, in the group's order."""
    return tuple(od.dist_cat([everyone().rank]).tolist())


def in_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result(30)


def test_members_are_ordered_by_key_and_ranks_in_arguments_are_the_groups(four):
    def run():
        rank = get_rank()
        with split(rank % 2, key=-rank) as team:
            assert (get_rank(), world_size(), get_group()) == (team.rank, team.size, team)
            assert members() == team.ranks and od.is_master() == (team.rank == 0)
            return team.ranks, team.rank, od.broadcast_object(rank, src=0)

    assert four.run(run) == [((2, 0), 1, 2), ((3, 1), 1, 3), ((2, 0), 0, 2), ((3, 1), 0, 3)]


def test_a_team_uses_the_transport_that_suits_its_hosts(four):
    def run():
        names = [current_communicator().transport.name]
        for color in (get_rank() % 2, get_rank() // 2, get_rank() == 3):
            with split(color):
                names.append(current_communicator().transport.name)
                assert od.dist_sum(torch.ones(300_000)).unique().tolist() == [world_size()]
        return names

    world, *teams = four.run(run)[0]
    assert teams == (["shm", "gloo", "shm+gloo"] if world == "shm+gloo" else [world] * 3)


def test_colors_and_keys(trio):
    @trio.run
    def _():
        rank = get_rank()
        role = enum.Enum("Role", {"actor": "a"}, type=str).actor
        assert split(own(1, "1", 1)).ranks == own((0, 2), (1,), (0, 2))
        assert split(own(np.int8(1), 1, True)).ranks == (0, 1, 2)
        assert split(own(role, np.str_("a"), "\udcff")).ranks == own((0, 1), (0, 1), (2,))
        assert split(-(2**80), key=own(0.5, None, np.float32(-1))).ranks == (2, 1, 0)
        assert split(0, key=2**60 - rank).ranks == (2, 1, 0)
        assert split(0, key=own(1, 0, 0)).ranks == (1, 2, 0)


def test_bad_colors_and_keys_are_refused(pool):
    @pool.run
    def _():
        for color in (1.0, torch.tensor(1), None, (0, 1), b"a"):
            with pytest.raises(TypeError, match="color must be an int or a str"):
                split(color)
        with pytest.raises(TypeError, match="key must be a number"):
            split(0, key="a")
        with pytest.raises(ValueError, match="NaN"):
            split(0, key=float("nan"))
        assert split(0).size == world_size()


def test_a_split_that_one_rank_skips_is_a_mismatch(pair):
    @pair.run
    def _():
        with pytest.raises(od.MismatchError, match="rank 0: split"):
            od.barrier() if get_rank() else split(0)


def test_groups_nest_and_overlap_and_keep_their_own_counts(four):
    def run():
        rank = get_rank()
        rows, columns = split(rank // 2), split(rank % 2)
        with rows:
            for _ in range(300 if rank < 2 else 3):
                assert members() == rows.ranks
            with columns:
                assert members() == columns.ranks
                with rows, everyone():
                    assert members() == (0, 1, 2, 3)
        od.barrier()
        with split(rank > 0, key=-rank), split(get_rank() < 2, key=-get_rank()):
            return members()

    assert four.run(run) == [(0,), (1,), (2, 3), (2, 3)]


def test_groups_behave_the_same_in_a_job_of_any_size(pool):
    def run():
        size, rank = world_size(), get_rank()
        with split("all") as group:
            assert members() == group.ranks == everyone().ranks == tuple(range(size))
        with alone() as one:
            assert members() == one.ranks == (rank,) and get_group() is one
            assert (get_rank(), world_size(), one.rank, one.size) == (0, 1, 0, 1)
            assert split(0).ranks == (rank,)
        assert get_group() is everyone() and (everyone().rank, everyone().size) == (rank, size)
        assert all(isinstance(each, od.Group) for each in (group, one, everyone()))
        assert repr(one) == f"<omnidist.Group: rank 0 in the group of rank {rank} alone>"

    pool.run(run)


def train(path):
    """Use most of the library, as a script would that knows nothing of teams."""
    od.fork(world_size())
    env_seed = od.seed_all(7)
    model = torch.nn.Sequential(torch.nn.Linear(4, 300), torch.nn.Linear(300, 2)).half().float()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    od.sync_params(model, src=1)
    stats = od.RunningMeanStd((4,))
    with od.profile() as profile:
        for _ in range(2):
            rows = torch.stack([torch.randn(4) for _ in od.Rollout(3, min_fraction=1)])
            stats.update(rows[: od.local_share(5)])
            stats.sync()
            optimizer.zero_grad()
            model(stats(rows)).square().mean().backward()
            od.avg_grads(model, weight=1 + get_rank())
            optimizer.step()
    od.avg_params(model)
    od.sync_optimizer(optimizer)
    od.check_synced([model, optimizer])
    od.save_checkpoint(path, model.state_dict(), local=get_rank())
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        od.print_once("once")
    return [
        env_seed,
        od.load_checkpoint(path),
        od.dist_statistics_scalar(np.random.rand(5), True),
        od.dist_avg(noise(get_rank(), 9, 7).half().t()),
        od.reduce_metrics({"x": rows})["x"].mean,
        spinup.mpi_avg(spinup.proc_id()),
        [(row.rank, row.name, row.calls) for row in profile.rows],
        printed.getvalue(),
    ]


def test_a_team_gets_the_bits_of_a_job_of_its_own(four, pools, tmp_path):
    def teams():
        color = get_rank() % 2
        with split(color, key=-get_rank()):
            return get_rank(), train(tmp_path / f"team-{color}.pt")

    expected = pools(2, "shm").run(train, tmp_path / "job.pt")
    for rank, results in four.run(teams):
        assert bits(results) == bits(expected[rank])


def test_local_rank_node_and_device_do_not_depend_on_the_group(trio):
    def facts():
        return od.local_rank(), od.local_world_size(), od.node_rank(), od.get_device()

    @trio.run
    def _():
        outside = facts()
        for group in (split(0, key=-get_rank()), alone()):
            with group:
                assert facts() == outside


def test_one_rank_evaluates_alone_while_the_others_wait(trio):
    def run():
        seen = None
        if get_rank() == 1:
            with alone():
                seen = od.dist_avg(5.0).item(), od.reduce_metrics({"r": [1, 3]})["r"].mean
        return seen, od.dist_sum(1).item()

    assert trio.run(run) == [(None, 3), ((5, 2), 3), (None, 3)]


def test_leaving_a_group_in_any_way_removes_its_own_entry_from_the_stack():
    first, second = split("first"), split("second")

    def holding(group):
        with group:
            yield

    with first:
        with pytest.raises(KeyError), second:
            raise KeyError
        assert get_group() is first

    next(generator := holding(first))
    with second:
        with first:
            generator.close()
            assert get_group() is first
        assert get_group() is second
    assert get_group() is everyone()

    next(generator := holding(first))
    in_thread(generator.close)
    assert get_group() is everyone()

    with contextlib.ExitStack() as stack:
        for group in (first, second, first):
            stack.enter_context(group)
    assert get_group() is everyone()


def test_a_thread_does_not_fall_back_on_the_world(trio):
    @trio.run
    def _():
        assert in_thread(members) == (0, 1, 2)  # as long as there has been no split
        with split(get_rank() == 0) as team:
            for call in (members, lambda: od.all_reduce(torch.ones(1), async_op=True)):
                with pytest.raises(OmnidistError, match="has entered no group"):
                    in_thread(call)

            def inside():
                with team:
                    return members()

            assert in_thread(inside) == team.ranks and in_thread(get_group) is everyone()


ASKS = [
    get_rank,
    world_size,
    od.is_master,
    od.print_once,
    od.master_only(list),
    lambda: od.local_share(7),
    lambda: od.seed_all(0),
    lambda: od.dist_avg(100.0),
    lambda: od.send(1, 0),
]


def test_a_helper_thread_of_a_rank_alone_does_not_pair_with_the_training(pair):
    def run():
        if get_rank() == 0:
            with alone():
                for ask in ASKS:
                    with pytest.raises(OmnidistError, match=r"no group.* rank 0 alone"):
                        in_thread(ask)
        with everyone():  # Inside this block, the thread's group is not ambiguous.
            assert in_thread(lambda: (get_rank(), world_size())) == (get_rank(), 2)
        return [od.dist_avg(float(step)).item() for step in range(3)]

    assert agreed(pair, run) == [0, 1, 2]


def test_a_helper_thread_of_a_team_does_not_take_the_jobs_numbers(pools):
    def run():
        rank = get_rank()
        with split(rank // 2) as team:
            for ask in ASKS:
                with pytest.raises(OmnidistError, match=r"no group.* inside group"):
                    in_thread(ask)
            assert in_thread(lambda: everyone().rank) == rank
        assert in_thread(get_rank) == rank  # No thread is in a team now.
        return in_thread(lambda: in_group(team, lambda: (od.local_share(7), od.is_master())))

    assert pools(3, "shm").run(run) == [(4, True), (3, False), (7, True)]


def in_group(group, call):
    with group:
        return call()


def test_the_main_thread_trains_on_while_another_evaluates_alone(pair):
    def run():
        both = threading.Barrier(2)
        with ThreadPoolExecutor(1) as executor:
            inside = executor.submit(
                in_group, alone(), lambda: [both.wait(30), both.wait(30), od.dist_sum(1).item()]
            )
            both.wait(30)
            total = od.dist_sum(1).item()
            both.wait(30)
            return total, inside.result(30)[-1]

    assert agreed(pair, run) == (2, 1)


def test_each_asyncio_task_has_its_own_group(pair):
    async def total(after):
        await after.wait()
        if world_size() == 1:
            assert await asyncio.to_thread(world_size) == 1
        return od.dist_sum(1).item()

    async def evaluate(entered, done):
        with alone():
            entered.set()
            child = asyncio.create_task(total(after=(left := asyncio.Event())))
            found = [await total(after=done), await asyncio.to_thread(world_size)]
        left.set()
        return [*found, await child, world_size()]

    async def main():
        entered, done = asyncio.Event(), asyncio.Event()
        evaluation = asyncio.create_task(evaluate(entered, done))
        training = await total(after=entered)
        done.set()
        return training, await evaluation

    assert agreed(pair, lambda: asyncio.run(main())) == (2, [1, 1, 1, 2])


def test_a_block_that_another_task_closes_leaves_no_group_behind():
    async def holding():
        with alone():
            yield

    async def main():
        await anext(generator := holding())
        assert get_group() is not everyone()
        await asyncio.ensure_future(generator.aclose())
        assert get_group() is everyone()

    asyncio.run(main())


def test_a_split_under_alone_waits_for_nobody_before_the_job_is_joined(jobs):
    script = """
        if os.environ.get("RANK") == "1":
            with alone(), split("own") as group:
                report([group.ranks, dist_sum(1).item(), omnidist.runtime.process.process.world])
        if fork(2):
            sys.exit()
        with split("both"):
            report(dist_sum(1).item())
    """
    assert jobs.run(script).succeeded() == [[[1], 1, None], 2, 2]


def test_two_threads_are_in_different_groups_at_once(trio):
    def work(group, scale, both):
        with group:
            both.wait(30)
            for step in range(40):
                # Half precision is copied to a staging buffer, which the threads must not share.
                mine = torch.full((50_000,), scale * (step + get_rank()), dtype=torch.half)
                od.avg_tensor(mine)
                assert mine.unique().tolist() == [scale * (step + 1)]

    @trio.run
    def _():
        both = threading.Barrier(2)
        with ThreadPoolExecutor(2) as executor:
            futures = [executor.submit(work, split(name), name, both) for name in (1, -2)]
            for future in futures:
                future.result(60)


def test_threads_may_split_their_groups_at_once(trio):
    def work(group):
        with group:
            for _ in range(5):
                with split(0, key=-get_rank()):
                    assert members() == group.ranks[::-1]

    @trio.run
    def _():
        with ThreadPoolExecutor(2) as executor:
            list(executor.map(work, [split(0), split(0, key=-get_rank())], timeout=60))


def test_torch_style_calls_take_a_group(four):
    def run():
        rank = get_rank()
        team = split(rank % 2, key=-rank)
        results = [torch.tensor(rank) for _ in range(5)]
        lists = [[torch.tensor(-1) for _ in range(2)] for _ in range(2)]
        root = team.rank == 0
        od.all_reduce(results[0], group=team)
        od.broadcast(results[1], 0, team)
        od.broadcast(results[2], group=team, group_src=1)
        od.reduce(results[3], 0, group=team)
        od.scatter(results[4], [torch.tensor(10), torch.tensor(11)] if root else None, group=team)
        od.all_gather(lists[0], torch.tensor(rank), group=team)
        od.gather(torch.tensor(rank), lists[1] if root else None, group=team)
        assert get_group() is everyone()
        return torch.stack([*results, *lists[0], *lists[1]]).tolist()

    assert four.run(run)[1::2] == [[4, 3, 1, 1, 11, 3, 1, -1, -1], [4, 3, 1, 4, 10, 3, 1, 3, 1]]


def test_what_runs_on_torchs_default_group_is_refused_in_a_team(pair):
    @pair.run
    def _():
        x, handler = torch.ones(1), ddp.DDPHandler()
        with split(get_rank()) as team:
            for name, call in [
                ("async_op", lambda: od.all_reduce(x, async_op=True)),
                ("config", lambda: od.broadcast(x, 0, config=object())),
                ("DDPHandler", ddp.DDPHandler),
                ("wrap_model", lambda: handler.wrap_model(mlp(0))),
            ]:
                with pytest.raises(OmnidistError, match=f"^{name} works on .* used in group"):
                    call()
            od.all_reduce(x, group=dist.group.WORLD)
            od.all_reduce(x, group=everyone(), async_op=True).wait()
        with pytest.raises(OmnidistError, match="async_op"):
            od.all_reduce(x, group=team, async_op=True)
        assert x.item() == 4


def test_the_ddp_hook_averages_over_everyone_even_in_a_team(pair):
    def run():
        model = ddp.DDPHandler().wrap_model(mlp(0))
        with alone():
            model(noise(everyone().rank, 3, 4)).mean().backward()
        return grads(model)

    whole = mlp(0)
    whole(torch.cat([noise(rank, 3, 4) for rank in range(2)])).mean().backward()
    torch.testing.assert_close(agreed(pair, run), grads(whole))


def test_errors_give_the_jobs_ranks_and_the_group(four):
    def text_of(kind, call, *arguments):
        with pytest.raises(kind) as caught:
            call(*arguments)
        return str(caught.value)

    def run():
        with split("odd" if get_rank() % 2 else "even", key=-get_rank()):
            group = current_communicator()
            group.settings = replace(group.settings, trace=True)
            with contextlib.redirect_stderr(io.StringIO()) as trace:
                return [
                    text_of(od.MismatchError, own(od.barrier, lambda: od.dist_sum(1))),
                    text_of(od.DesyncError, od.check_synced, mlp(get_rank())),
                    text_of(ValueError, od.broadcast_object, None, 3),
                    text_of(TypeError, od.save_checkpoint, "unused", {}, own(object(), None)),
                    trace.getvalue(),
                ]

    texts = four.run(run)[3]
    assert all("in group 'odd' of split 1 (ranks 1, 3)" in text for text in texts), texts
    mismatch, desync, argument, checkpoint, trace = texts
    assert re.search(r"rank 3: barrier .*\n  rank 1: dist_sum", mismatch)
    assert "between rank 3 and rank 1" in desync and "from 0 to 1" in argument
    assert "on rank 3" in checkpoint and trace.startswith("omnidist: rank 3 #1 barrier")


def test_a_closed_group_raises_at_once(pool):
    @pool.run
    def _():
        with split("a") as group:
            group.close()
            group.close()
            with pytest.raises(OmnidistError, match=r"'a' .* was closed at .*test_groups.py:\d+"):
                od.barrier()
        with alone():
            alone().close()
            od.barrier()
        with pytest.raises(OmnidistError, match="shutdown"):
            everyone().close()
        od.barrier()


def test_shutdown_closes_all_groups_and_everyone_stays_valid(pair):
    @pair.run
    def _():
        group, all_of_us = split(0), everyone()
        od.shutdown()
        od.init()
        with group, pytest.raises(OmnidistError, match="closed by shutdown"):
            od.barrier()
        with all_of_us:
            assert members() == (0, 1)
        with split(0):
            assert members() == (0, 1)


def test_a_pool_closes_the_groups_of_each_task(pair):
    @pair.run
    def _():
        od.kept_by_a_test = split(get_rank()).__enter__()

    @pair.run
    def _():
        assert in_thread(members) == members() == (0, 1)
        with vars(od).pop("kept_by_a_test"), pytest.raises(OmnidistError, match="was closed"):
            od.barrier()


def test_too_many_open_groups_are_refused_on_all_ranks(pair):
    @pair.run
    def _():
        with mock.patch("omnidist.ops.split.MAX_OPEN_GROUPS", 3):
            for _ in range(5):
                split(0)
            kept = [split(0) for _ in range(3)]
            if get_rank() == 0:
                kept[0].close()
            with pytest.raises(OmnidistError, match=r"3 groups open.* on rank 1"):
                split(0)
            del kept[1]
            assert split(0).size == 2


def test_a_group_cannot_be_pickled_but_its_holder_can_be_copied():
    for group in (split(0), alone(), everyone()):
        with pytest.raises(TypeError, match="Group cannot be pickled"):
            pickle.dumps(group)
        assert copy.deepcopy({"group": group})["group"] is group


def in_forked_worker(function):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def work():
        try:
            results.put(function())
        except OmnidistError as error:
            results.put(str(error))

    worker = context.Process(target=work)
    worker.start()
    worker.join(30)
    assert worker.exitcode == 0
    return results.get()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_environments_worker_has_the_jobs_rank_and_no_group(pair):
    @pair.run
    def _():
        rank = get_rank()
        with split(0, key=-rank) as team:
            assert in_forked_worker(lambda: (get_rank(), od.is_master())) == (rank, False)
            for use in (team.__enter__, alone().__enter__, od.barrier):
                assert f"child of rank {rank}" in in_forked_worker(use)
            assert in_forked_worker(lambda: ddp.DDPHandler().world_size) == 2
            in_forked_worker(team.close)
            assert members() == (1, 0)

    assert "the process that forked this one" in in_forked_worker(split(0).__enter__)


def test_a_rollout_counts_its_own_team(four):
    def run():
        rank, rollout = get_rank(), od.Rollout(8, min_fraction=0.5)
        team = split(rank // 2)
        if rank > 1:
            od.barrier()  # The first team has finished, which must not cut this team short.
        with team:
            group = current_communicator()
            for step in rollout:
                if step == 0 and team.rank == 1:
                    wait_until(lambda: group.transport.counter.count_arrivals(group.calls), 30)
        if rank < 2:
            od.barrier()
        return rollout.steps_done

    assert four.run(run) == [8, 4, 8, 4]


def test_inside_a_rollout_only_other_threads_and_a_rank_alone_may_make_calls(pair):
    @pair.run
    def _():
        other = split(0)

        def call_in(group):
            with group:
                return members()

        for _ in od.Rollout(1, min_fraction=1):
            assert call_in(alone()) == (get_rank(),)
            assert in_thread(lambda: call_in(other)) == (0, 1)
            for call in (lambda: call_in(other), lambda: in_thread(lambda: call_in(everyone()))):
                with pytest.raises(OmnidistError, match="inside the Rollout loop"):
                    call()
        with alone():
            for _ in od.Rollout(1):
                assert call_in(other) == (0, 1) and call_in(alone()) == (everyone().rank,)


def test_a_profile_keeps_the_group_that_it_began_in(trio):
    def run():
        with contextlib.ExitStack() as stack:
            with split(get_rank() > 0):
                profile = stack.enter_context(od.profile())
                od.barrier()
            split(0)  # This would close the team if the profile had dropped it.
            od.dist_sum(1)
        return [(row.rank, row.name) for row in profile.rows]

    both = [(0, "barrier"), (1, "barrier")]
    assert trio.run(run) == [both[:1], both, both]


def test_writers_on_two_hosts_cannot_share_a_path(pools, tmp_path):
    def run():
        error = None
        for turn in range(2):
            if get_rank() == turn:
                with alone(), mock.patch("socket.gethostname", lambda: f"node{everyone().rank}"):
                    try:
                        od.save_checkpoint(tmp_path / "a.pt", turn)
                    except OmnidistError as caught:
                        error = str(caught)
            od.barrier()
        return error

    first, second, _ = pools(3, "shm+gloo").run(run)
    assert first is None and "rank 0 writes the same file as rank 1" in second
    assert od.load_checkpoint(tmp_path / "a.pt")[0] == 0


def test_two_teams_cannot_write_one_checkpoint(four, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)

    def run():
        color = get_rank() // 2
        team, error = split(color), None
        for turn, path in enumerate([tmp_path / "a.pt", tmp_path / "link" / "a.pt"]):
            if color == turn:
                with team:
                    try:
                        for _ in range(2):
                            od.save_checkpoint(path, color)
                    except OmnidistError as caught:
                        error = str(caught)
            od.barrier()
        return error, od.load_checkpoint(tmp_path / "a.pt")[0]

    def save_on(rank):
        with alone():
            return everyone().rank == rank and od.save_checkpoint(tmp_path / "a.pt", rank)

    errors, saved = zip(*four.run(run), strict=True)
    assert errors[:2] == (None, None) and saved == (0,) * 4
    assert all("rank 0 writes the same file as rank 2" in error for error in errors[2:])
    four.run(save_on, 2)  # A pool's next task is a job of its own.
