"""`send` and `recv`: matching, order, the backlog, threads, memory, and the tools that see them."""

import contextlib
import io
import math
import os
import re
import signal
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import omnidist as od
from omnidist import Message, OmnidistError, get_rank, recv, send, split
from omnidist.runtime.group import current_communicator
from support.ranks import MIB, linux, mlp, noise, shared_mib


def test_a_sender_may_change_the_value_as_soon_as_send_returns(pool):
    def run():
        rank, size = get_rank(), od.world_size()
        x = torch.full((50_000,), float(rank))
        assert send(x, (rank + 1) % size, tag=3) is None
        x.zero_()
        od.barrier()
        message = recv(tag=None)
        assert type(message) is Message and recv(tag=None, timeout=0) is None
        return message.value.unique().tolist(), message.src, message.tag

    senders = [(rank - 1) % pool.size for rank in range(pool.size)]
    assert pool.run(run) == [([src], src, 3) for src in senders]


SENDS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), max_size=12)
ANY = st.none() | st.integers(0, 2)


@pytest.mark.slow
@given(sends=SENDS, asks=st.lists(st.tuples(ANY, ANY), max_size=12))
def test_the_oldest_message_that_matches_comes_first(pools, sends, asks):
    def run():
        with split(0):
            for index, (src, tag) in enumerate(sends):
                if get_rank() == src:
                    send(index, 0, tag)
                od.barrier()
            everything = asks + [(None, None)] * len(sends)
            found = [recv(*ask, timeout=0) for ask in everything] if get_rank() == 0 else None
            od.barrier()
        return found

    waiting, expected = [Message(index, *each) for index, each in enumerate(sends)], []
    for src, tag in asks + [(None, None)] * len(sends):
        match = next((m for m in waiting if src in (None, m.src) and tag in (None, m.tag)), None)
        expected.append(match)
        waiting = [each for each in waiting if each != match]
    assert pools(3, "shm").run(run)[0] == expected


def test_many_messages_keep_their_order_whichever_way_they_are_taken(trio):
    def run():
        if get_rank():
            for index in range(3000):  # far more than the buffer pool holds
                send(np.full(index % 7 * (300 if index % 50 else 9000) + 1, index), 0, index % 1000)
            return od.barrier()
        od.barrier()
        backwards = [recv(1, tag).value[-1] for tag in reversed(range(1000)) for _ in range(3)]
        assert backwards == [tag + n for tag in reversed(range(1000)) for n in (0, 1000, 2000)]
        assert [set(recv(None, None).value) for _ in range(3000)] == [{n} for n in range(3000)]

    trio.run(run)


@pytest.mark.slow
def test_both_ranks_send_200_mb_before_they_receive(pair):
    def run():
        pattern = torch.arange(50_000_000, dtype=torch.int32)
        send(pattern + get_rank(), 1 - get_rank())
        return torch.equal(recv().value.sub_(1 - get_rank()), pattern)

    assert pair.run(run) == [True, True]


def test_a_send_waits_while_65_mib_are_unread(any_pair):
    def run():
        sent = od.Queue(depth=9)
        if get_rank():
            for _ in range(5):
                send(torch.zeros(65 * MIB // 4, dtype=torch.uint8), 0)
                sent.put(time.monotonic())
            return None
        for _ in range(4):
            sent.get()
        recv(tag=1, timeout=0.3)  # Passing over a message does not count as reading it.
        read_at = time.monotonic()
        recv()
        last = sent.get()  # with three unread
        for _ in range(4):
            recv()
        for _ in range(6):
            send(torch.zeros(16 * MIB, dtype=torch.uint8), 0)  # A send to oneself never waits.
        return last > read_at, len([recv() for _ in range(6)])

    assert any_pair.run(run)[0] == (True, 6)


def test_a_send_never_waits_while_less_than_64_mib_are_unread(any_pair):
    """The receiver takes too little to report it unasked, and then waits for the last message."""

    def run():
        data = np.zeros(300_000, np.uint8)
        count = 64 * MIB // (data.nbytes + 2200) + 2
        if get_rank():
            for _ in range(count):
                send(data, 0)
            return send("last", 0, tag=1)
        for _ in range(3):
            recv()
        last = recv(tag=1).value
        for _ in range(count - 3):
            recv()
        return last

    assert any_pair.run(run)[0] == "last"


@pytest.mark.parametrize("uses_queue", [False, True])
def test_a_signal_handlers_receive_goes_before_the_one_that_it_interrupts(any_pair, uses_queue):
    def run():
        queue, got = od.Queue(), []
        give = queue.put if uses_queue else lambda value: send(value, 0)
        take = queue.get if uses_queue else lambda: recv(1).value
        if get_rank():
            return [give(recv(0).value) for _ in range(2)]

        def handler(*_):
            if current_communicator().p2p.router.is_reentered():
                return signal.setitimer(signal.ITIMER_REAL, 0.01)
            send("first", 1)
            got.append(take())
            return send("second", 1)

        earlier = signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            got.append(take())
        finally:
            signal.signal(signal.SIGALRM, earlier)
        return got

    assert any_pair.run(run)[0] == ["first", "second"]


def test_messages_pair_with_nothing_else(four):
    def run():
        rank = get_rank()
        team, twin = (split(rank % 2, key=-rank) for _ in range(2))
        with team:
            queue = od.Queue(dst=1)
            queue.put("item")
            send("team", 1 - get_rank())
        send("world", (rank + 2) % 4)
        assert od.dist_sum(1).item() == 4
        with twin:
            assert recv(None, None, timeout=0.02) is None
        with od.alone():
            send("alone", 0)
            results = [recv()]
        results.append(recv())
        with team:
            results.append(recv())
            assert recv(None, None, timeout=0) is None
        od.barrier()
        return results

    for rank, results in enumerate(four.run(run)):
        assert results == [("alone", 0, 0), ("world", (rank + 2) % 4, 0), ("team", rank // 2, 0)]


def test_threads_send_and_receive_beside_collectives_and_inside_a_rollout(any_pair):
    def run():
        peer, got = 1 - get_rank(), {}

        def talk(tag):
            for index in range(150):
                send(np.full(1 + index % 3 * 20_000, index), peer, tag)
                got.setdefault(tag, []).append(set(recv(peer, tag).value[::999]))

        threads = [threading.Thread(target=talk, args=(tag,)) for tag in (1, 2, 3)]
        for thread in threads:
            thread.start()
        for _ in range(50):
            od.barrier()
        for _ in od.Rollout(1, min_fraction=1):
            talk(0)
        for thread in threads:
            thread.join()
        return got

    assert any_pair.run(run) == [{tag: [{index} for index in range(150)] for tag in range(4)}] * 2


def test_a_timeout_gives_none_no_sooner_than_asked(pair):
    def run():
        start = time.monotonic()
        assert recv(timeout=0.15) is None and time.monotonic() - start >= 0.15
        od.barrier()
        send("late", 1 - get_rank(), np.int64(2**63 - 1))
        return recv(torch.tensor(1 - get_rank()), None, timeout=math.inf)

    assert pair.run(run) == [("late", 1, 2**63 - 1), ("late", 0, 2**63 - 1)]


def test_wrong_arguments_are_refused_and_shift_no_collective(pools):
    def run():
        for kind, text, call in [
            (ValueError, "dst must be a rank from 0 to 1, not -1", lambda: send(1, -1)),
            (ValueError, "dst must be a rank from 0 to 1, not 2", lambda: send(1, 2)),
            (TypeError, "dst must be a rank", lambda: send(1, True)),
            (TypeError, "dst must be a rank", lambda: send(1, None)),
            (ValueError, "tag must be an int from 0", lambda: send(1, 0, -1)),
            (ValueError, "tag must be an int from 0", lambda: send(1, 0, 2**63)),
            (TypeError, "tag must be an int", lambda: send(1, 0, "loss")),
            (ValueError, "src must be a rank", lambda: recv(-1)),
            (ValueError, "or None, not -1", lambda: recv(0, -1)),
            (ValueError, "timeout must be 0 or more", lambda: recv(timeout=-1)),
            (ValueError, "timeout must be 0 or more", lambda: recv(timeout=math.nan)),
            (TypeError, "timeout must be a number", lambda: recv(timeout="1")),
        ][:: 1 + get_rank()]:
            with pytest.raises(kind, match=text):
                call()
        return od.dist_sum(1).item(), recv(None, None, timeout=0)

    assert pools(2, "shm").run(run) == [(2, None)] * 2


@pytest.mark.slow
@linux
def test_shared_memory_follows_what_is_unread(pools):
    def run():
        rank, kept = get_rank(), None
        sources = [0, 1] if rank > 1 else []  # A rank that sends would take in some meanwhile.
        for peer in () if sources else (2, 3):
            send("never read until the end", peer, tag=1)
            send(torch.full((15 * MIB,), rank, dtype=torch.int32), peer)
        od.barrier()
        full = shared_mib()
        od.barrier()
        for peer in sources:
            assert (kept := recv(peer).value).unique().tolist() == [peer]
        descriptors = len(os.listdir("/proc/self/fd"))
        for _ in range(2000):
            send(noise(0, 3000), (rank + 1) % 4)
            recv((rank - 1) % 4)
        od.barrier()
        assert not sources or kept.unique().tolist() == [1]
        assert len(os.listdir("/proc/self/fd")) == descriptors
        drained = shared_mib()
        return full, drained, len([recv(tag=1) for _ in sources])

    for full, drained, _ in pools(4, "shm").run(run):  # A sender's pool has 4 + 2 MiB for two.
        assert 240 <= full < 241 and drained < 2 * 6 + 0.5


@linux
def test_a_send_that_finds_no_memory_sends_nothing(pools):
    def run():
        import resource

        if get_rank() == 0:
            od.barrier()  # A reader that keeps up would need no fresh memory.
            return [recv().value for _ in range(2)]
        send("before", 0)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))  # fails as full memory does
        try:
            for _ in range(2):  # The first send fails partway, and the second before it begins.
                with pytest.raises(OSError):
                    send(torch.ones(2 * MIB), 0)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        od.barrier()
        return send("after", 0)

    assert pools(2, "shm").run(run)[0] == ["before", "after"]


def use_every_call():
    model, queue = mlp(0), od.Queue()
    params = od.PublishedParams(model)
    if get_rank():
        time.sleep(0.2)
        send(torch.zeros(1000), 0, tag=5)
        queue.put(np.zeros(1000))
        params.refresh(1)
    else:
        recv(1, 5)
        queue.get()
        params.publish()


def test_the_profile_has_rows_for_point_to_point_calls(pair):
    def run():
        with od.profile() as result:
            use_every_call()
        return {(row.rank, row.name): row for row in result.rows}

    rows = pair.run(run)[0]
    sizes = {(1, "send"): 4000, (1, "put"): 8000, (0, "publish"): 58 * 4}
    for key in *sizes, (0, "recv"), (0, "get"), (1, "refresh"):
        assert rows[key].calls == 1 and 0 <= rows[key].bytes - sizes.get(key, 0) < 200
    assert rows[0, "recv"].waiting > 0 and rows[1, "send"].waiting == 0


def test_the_trace_has_lines_for_point_to_point_calls(pools):
    def run():
        group = current_communicator()
        group.settings = replace(group.settings, trace=True)  # The pool then forms a new group.
        with contextlib.redirect_stderr(io.StringIO()) as trace, pytest.raises(ValueError):
            use_every_call()
            send(1, 9)
        return re.findall(r"rank \d (\w+\(.*\)) at \S*test_messages.py:\d+ (\w+)", trace.getvalue())

    failed = ("send(dst=9, tag=0)", "raised")
    first = ["recv(src=1, tag=5, timeout=None)", "get(timeout=None)", "publish()"]
    second = ["send(dst=0, tag=5)", "put()", "refresh(at_least=1)"]
    expected = [[*((call, "took") for call in calls), failed] for calls in (first, second)]
    assert pools(2, "shm").run(run) == expected


@pytest.mark.slow
def test_send_and_recv_are_graph_breaks_under_compile_and_errors_under_a_trace():
    def echo(x):
        send(x * 2, 0)
        return recv().value + 1

    compiled = torch.compile(echo, backend="eager")
    assert [compiled(torch.tensor(n)).item() for n in (1.0, 2.0)] == [3, 5]
    rejected = current_communicator().rejected_calls
    with pytest.raises(OmnidistError, match="while torch traces"):
        torch.fx.symbolic_trace(echo)
    assert current_communicator().rejected_calls == rejected


def test_a_pool_leaves_no_message_for_the_next_test(pools):
    for pool in pools(1, "shm"), pools(2, "shm"):
        pool.run(lambda: send("stale", 0))
        assert pool.run(lambda: recv(timeout=0)) == [None] * pool.size
