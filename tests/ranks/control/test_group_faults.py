"""Groups whose members leave, fail or wait for each other, and resources that groups leak."""

import contextlib
import gc
import io
import os
import re
import signal
import threading
import time
import weakref
from dataclasses import replace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import omnidist as od
from omnidist import DeadlockError, PeerLostError, everyone, get_rank, split
from omnidist.control import deadlock, store
from omnidist.control.status import WaitEntry, WaitStatus
from omnidist.control.store import Column, SharedStore
from omnidist.control.torch_store import TorchStore
from omnidist.runtime.group import current_communicator
from omnidist.transport.collective import shm
from support.jobs import wait_until
from support.ranks import error_of, own, this_process, wait_in
from support.usage import usage


def sum_in(group):
    with group:
        return od.dist_sum(1).item()


def call_site_in(function):
    code = function.__code__
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno + 2}"


def pairs_in_a_cycle():
    """On three ranks, return this rank's group with the next rank, and with the previous rank."""
    pairs = [split(get_rank() != (first + 2) % 3) for first in range(3)]
    return pairs[get_rank()], pairs[get_rank() - 1]


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_member_that_leaves_disturbs_only_that_group(trio, how):
    def run():
        rank, group, error = get_rank(), split("a"), None
        if rank != 1:
            error = error_of(PeerLostError, wait_in, group)
            assert "unusable" in error_of(PeerLostError, wait_in, group)
        elif how == "closed":
            group.close()
        else:
            del group
        return error, sum_in(split("b"))

    (first, total), _, (last, _) = trio.run(run)
    for rank, error in ((0, first), (2, last)):
        assert error.startswith(f"rank 1 has {how} the group, while rank {rank} waits in barrier")
        assert call_site_in(wait_in) in error and "in group 'a' of split 1 (ranks 0-2)" in error
    assert total == 3


def test_a_member_that_comes_much_later_still_hears_of_the_close(pair):
    @pair.run
    def _():
        groups = []
        for _ in range(30):  # Each split lets rank 0 forget the groups that all have left.
            groups.append(split(0))
            if get_rank() == 0:
                groups[-1].close()
        od.barrier()
        if get_rank() == 1:
            detector = this_process().world.peers.detector
            assert all(detector.absences([0], group._communicator().id) for group in groups)
            assert "rank 0 has closed" in error_of(PeerLostError, wait_in, groups[0])
        od.barrier()


def test_a_half_written_record_is_not_taken_for_the_previous_one():
    file = SharedStore.create(2)
    writer, reader = SharedStore(0, file), SharedStore(1, file)
    writer.publish(Column.GROUPS, {"a": 1})
    assert reader.read(Column.GROUPS, [0, 1]) == {0: {"a": 1}, 1: {}}
    writer.publish(Column.GROUPS, {"b": 2})
    os.pwrite(file.fd, b"?", store._offset(Column.GROUPS, 0) + 10)
    assert reader.read(Column.GROUPS, [0, 1]) is None
    writer.publish(Column.GROUPS, {"a": None})
    assert reader.read(Column.GROUPS, [0]) == {0: {"b": 2}}


def test_a_signal_handler_that_publishes_during_a_write_loses_nothing():
    class Interrupted(SharedStore):
        def _write(self, column, text):
            self.publish(column, {"stop": 15})
            super()._write(column, text)

    file = SharedStore.create(2)
    Interrupted(0, file).publish(Column.GROUPS, {"a": 1})
    assert SharedStore(1, file).read(Column.GROUPS, [0]) == {0: {"a": 1, "stop": 15}}


def test_a_store_that_falls_silent_loses_no_write():
    engine, stuck = torch.distributed.HashStore(), threading.Event()
    client = TorchStore(0, lambda: engine, "prefix")
    assert client.request(lambda _: stuck.wait(30)) is None
    for number in range(3):
        client.request(lambda store, number=number: store.append("log", str(number)))
    assert client.request(lambda _: "an answer", may_skip=True) is None
    stuck.set()
    wait_until(lambda: client.request(lambda store: store.get("log"), True) == b"012", 30)


def test_closing_right_after_a_call_troubles_nobody(trio):
    @trio.run
    def _():
        for delay in (0, 0, 0.35):
            with split(0) as group:
                time.sleep(delay * (get_rank() == 1))
                total = od.dist_sum(torch.ones(2_000_000))
            group.close()
            assert total.unique().tolist() == [3]


def test_closing_ends_another_threads_wait(pair):
    @pair.run
    def _():
        group = split(0)
        if get_rank() == 0:
            inner = group._communicator()
            threading.Thread(
                target=lambda: wait_until(lambda: inner.is_busy, 30) or group.close()
            ).start()
            assert "was closed" in error_of(od.OmnidistError, wait_in, group)
        od.barrier()


def test_a_member_that_fails_during_group_creation_is_named(pair):
    def fail(*_):
        raise KeyboardInterrupt

    @pair.run
    def _():
        with contextlib.ExitStack() as stack:
            if get_rank() == 1:
                stack.enter_context(pytest.MonkeyPatch.context()).setattr(
                    "omnidist.runtime.subgroups.connect_transport", fail
                )
            error = error_of(own(PeerLostError, KeyboardInterrupt), split, 0)
        assert get_rank() or "rank 1 was interrupted by KeyboardInterrupt in split" in error
        assert sum_in(split(0)) == 2


def test_a_group_without_shared_memory_goes_over_gloo_unless_that_is_ruled_out(pools):
    def refuse(size):
        raise OSError("no room")

    def run():
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            patch.setattr(shm, "create_segment", refuse)
            assert "OMNIDIST_TRANSPORT=shm" in error_of(od.LaunchError, split, 0)
            peers = this_process().world.peers
            options = replace(peers.transport_options, shm_required=False)
            patch.setattr(peers, "transport_options", options)
            with split(0, key=-get_rank()):
                return current_communicator().transport.name, od.dist_sum(1).item(), err.getvalue()

    first, (*second, warning) = pools(2, "shm").run(run)
    assert first == ("gloo", 2, "") and second == ["gloo", 2] and "on rank 1, no room" in warning


@pytest.mark.slow
def test_a_stall_and_a_time_out_name_the_jobs_rank_and_break_only_that_group(pools):
    def run():
        rank, error = get_rank(), None
        with split(rank > 0), contextlib.redirect_stderr(io.StringIO()) as stderr:
            group = current_communicator()
            group.settings = replace(group.settings, stall_warning=0.3, timeout=1)
            if rank == 1:
                error = error_of(od.CollectiveTimeout, od.barrier)
        time.sleep(2.5 * (rank == 2))  # If rank 2 waited elsewhere, that would be a deadlock.
        od.barrier()
        return error, stderr.getvalue()

    for text in pools(3, "shm").run(run)[1]:
        assert re.search(
            r"rank 1 has waited .* in group 1 of split 1 \(ranks 1-2\) for rank 2", text
        )


def test_a_time_out_names_a_stopped_rank_that_holds_up_the_missing_one(pools):
    def run():
        rank, pids = get_rank(), od.all_gather_object(os.getpid())
        first, second = split(rank < 2), split(rank > 0)
        if rank == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        if rank:
            return wait_in(second)
        wait_until(lambda: psutil.Process(pids[2]).status() == "stopped", 30)
        group = first._communicator()
        group.settings = replace(group.settings, timeout=0.5)
        try:
            return error_of(od.CollectiveTimeout, wait_in, first)
        finally:
            os.kill(pids[2], signal.SIGCONT)

    assert re.search(r"for rank 1.\n  rank 2 \(pid \d+\) is stopped", pools(3, "shm").run(run)[0])


@pytest.mark.slow
def test_a_wait_that_fails_frees_the_transport_and_holds_no_frames(trio):
    class Batch:
        pass

    def fail(group, batch):
        with contextlib.suppress(PeerLostError):
            wait_in(group)

    @trio.run
    def _():
        before, group = usage(), split(0)
        if get_rank() == 1:
            time.sleep(0.3)
            group.close()
        else:
            gc.disable()
            try:
                batch = weakref.ref(kept := Batch())
                fail(group, kept)
                del kept
                assert batch() is None
            finally:
                gc.enable()
        wait_until(lambda: usage().is_within(before), 10)


@pytest.mark.slow
def test_groups_come_and_go_and_leave_nothing(trio):
    def rounds(count):
        for round in range(count):
            with split(round % 2 and get_rank() % 2) as group:
                od.avg_tensor(torch.ones(3, dtype=torch.half))
                list(od.Rollout(1))
            if round % 3:
                group.close()
        split(0).close()
        od.barrier()

    @trio.run
    def _():
        rounds(6)
        before = usage()
        rounds(30)
        wait_until(lambda: usage().is_within(before), 10)
        od.barrier()


@pytest.mark.slow
def test_two_ranks_that_wait_in_different_groups_are_named(pair):
    def run():
        from tqdm import tqdm

        segments = usage().segments
        a, b = split("A"), split("B")
        with tqdm(total=1, file=io.StringIO()):  # Its monitor is a thread.
            assert threading.active_count() > 1
            error = error_of(DeadlockError, *own((wait_in, a), (sum_in, b)))
        assert usage().segments == segments
        for group in (a, b):
            assert "unusable" in error_of(DeadlockError, wait_in, group)
        return error, od.dist_sum(1).item()

    (error, total), second = pair.run(run)
    assert second == (error, 2) and total == 2 and issubclass(DeadlockError, od.CollectiveTimeout)
    head, *rows, _ = error.splitlines()
    assert head == "ranks 0-1 wait for each other, in different groups:"
    assert re.fullmatch(
        rf"  rank 0: barrier at \S*{call_site_in(wait_in)} .* group 'A' .*", rows[0]
    )
    assert re.fullmatch(
        rf"  rank 1: dist_sum at \S*{call_site_in(sum_in)} .* group 'B' .*", rows[1]
    )


def test_a_cycle_of_three_pairs_is_named(trio):
    errors = trio.run(lambda: error_of(DeadlockError, wait_in, pairs_in_a_cycle()[0]))
    assert len(set(errors)) == 1 and errors[0].startswith("ranks 0-2 wait for each other")
    assert re.findall(r"rank (\d): barrier .*\(ranks (.*)\)", errors[0]) == [
        ("0", "0-1"),
        ("1", "1-2"),
        ("2", "0, 2"),
    ]


def test_a_rank_that_skips_its_teams_call_and_waits_for_everyone_is_named(pools):
    def run():
        team = split(get_rank() // 2)
        return error_of(DeadlockError, wait_in, team if get_rank() == 3 else everyone())

    for error in pools(4, "shm").run(run):
        assert re.search(r"\n  ranks 0-2: barrier [^\n]*\d\)\n  rank 3: barrier .* group 1", error)


@pytest.mark.slow
def test_a_rank_of_the_cycle_that_is_only_slow_is_no_deadlock(pools):
    def run():
        rank = get_rank()
        ahead, behind = pairs_in_a_cycle()
        # Rank 2 waits long enough to publish its wait. That record is still in the store
        # while rank 2 is slow.
        time.sleep(0.7 * (rank == 0))
        if rank != 1:
            wait_in(own(behind, None, ahead))
        time.sleep(2.5 * (rank == 2))
        return [sum_in(group) for group in ([behind, ahead] if rank == 2 else [ahead, behind])]

    assert pools(3, "shm").run(run) == [[2, 2]] * 3


def test_an_idle_thread_that_has_only_asked_who_it_is_hides_no_deadlock(pools):
    def run():
        a, b = split("A"), split("B")
        both = threading.Barrier(2)

        def idle():
            with a:
                od.is_master(), od.world_size(), od.local_share(3), od.get_group()
            both.wait(30), both.wait(30)

        (thread := threading.Thread(target=idle)).start()
        both.wait(30)
        error = error_of(DeadlockError, wait_in, own(a, b))
        both.wait(30)
        thread.join()
        return error

    assert all("wait for each other" in error for error in pools(2, "shm").run(run))


@pytest.mark.slow
@pytest.mark.parametrize("breaks_cycle", [True, False])
def test_while_another_thread_might_break_the_cycle_the_ranks_only_warn(pools, breaks_cycle):
    def run():
        a, b = split("A"), split("B")

        def helper():
            with od.alone():
                od.barrier()
            started.set()
            wait_until(stderr.getvalue, 30)
            time.sleep(0.7)  # for the other rank to warn too
            if breaks_cycle:
                wait_in(b)

        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            started = threading.Event()
            if get_rank() == 0:
                (thread := threading.Thread(target=helper)).start()
                started.wait(30)
            if breaks_cycle:
                for group in own([a], [b, a]):
                    wait_in(group)
            else:  # Once the thread has ended, nobody can break the cycle.
                error_of(DeadlockError, wait_in, own(a, b))
            if get_rank() == 0:
                thread.join()
        return stderr.getvalue()

    warning = pools(2, "shm").run(run)[0]
    assert warning.count("ranks 0-1 wait for each other") == 1
    assert "Another thread on rank 0 has used omnidist" in warning


@given(st.data())
def test_a_cycle_is_found_if_and_only_if_the_ranks_are_stuck(data):
    """Compare with a simulation of four ranks, whose statuses may be from any earlier wait."""
    groups = data.draw(st.lists(st.sets(st.integers(0, 3), min_size=2), min_size=2, max_size=4))
    calls = data.draw(st.lists(st.sampled_from(range(len(groups))), max_size=8))
    todo = [[g for g in calls if rank in groups[g]] for rank in range(4)]
    shuffled = data.draw(st.sets(st.integers(0, 3)))
    todo = [
        data.draw(st.permutations(each)) if r in shuffled else each for r, each in enumerate(todo)
    ]
    done, statuses = [0] * len(groups), {}

    def announce(rank):
        progress = {str(g): done[g] for g, ranks in enumerate(groups) if rank in ranks}
        group = todo[rank][0]
        statuses[rank] = WaitStatus([WaitEntry(str(group), done[group], "")], progress, False)

    def on_a_cycle():
        waits = [wait for status in statuses.values() for wait in status.waits]
        return {wait[:2] for wait in waits if deadlock.find_cycle(wait[:2], statuses)}

    suspected = set()
    while ready := [g for g, ranks in enumerate(groups) if all(todo[r][:1] == [g] for r in ranks)]:
        for rank in data.draw(st.sets(st.sampled_from([r for r in range(4) if todo[r]]))):
            announce(rank)
        suspected |= on_a_cycle()
        for rank in groups[ready[0]]:
            todo[rank] = todo[rank][1:]
        done[ready[0]] += 1
    assert all(done[int(group)] == number for group, number in suspected)  # None of them ended.
    for rank in filter(todo.__getitem__, range(4)):
        announce(rank)
    assert bool(on_a_cycle()) == any(todo)
