"""Messages when ranks leave, fail, wait for each other or are interrupted, and stray messages."""

import contextlib
import io
import itertools
import logging
import os
import pickle
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import zmq

import omnidist as od
from omnidist import DeadlockError, PeerLostError, PublishedParams, Queue, get_rank, recv, send
from omnidist.control import deadlock
from omnidist.control.status import Cause, WaitEntry, WaitStatus
from omnidist.runtime.group import current_communicator
from omnidist.transport.p2p.zmq import ZmqLink
from omnidist.transport.p2p.zmq_sockets import ZmqSockets
from support.ranks import error_of, interrupt_at, linux, own, this_process, wait_in


@contextlib.contextmanager
def warnings_and(**settings):
    """Apply `settings` to the current group, and yield a stream that receives omnidist's log.

    The settings need no undoing, because the pool creates a new group after a run with messages.
    """
    group, logger = current_communicator(), logging.getLogger("omnidist")
    group.settings = replace(group.settings, **settings)
    logger.addHandler(handler := logging.StreamHandler(io.StringIO()))
    try:
        yield handler.stream
    finally:
        logger.removeHandler(handler)


def receive_in(group):
    with group:
        return recv()


def receive_from(src):
    return recv(src)


@pytest.mark.parametrize("how", ["closed the group", "finished"])
def test_a_departed_ranks_messages_arrive_and_then_waits_for_it_end(trio, how):
    def run():
        rank, team, tensor = get_rank(), od.split(0), torch.zeros(300_000)
        with team:
            inward, outward, params = Queue(0), Queue(1, depth=1), PublishedParams(tensor, src=1)
            if rank:
                send(torch.ones(2_000_000), 0)
                inward.put(rank)
                for _ in range(3 * (rank == 1)):
                    tensor += 1
                    params.publish()
                return od.shutdown() if how == "finished" else team.close()
            assert (params.refresh(at_least=99), tensor.unique().tolist()) == (3, [3])
            assert recv(1).value.sum() == 2_000_000
            assert f"rank 1 has {how}, while rank 0 is in recv at" in error_of(
                PeerLostError, recv, 1
            )
            assert f"rank 1 has {how}" in error_of(PeerLostError, send, "late", 1)
            assert outward.put(1) is False and sorted(inward) == [1, 2] and recv().src == 2
            with ThreadPoolExecutor() as threads:
                listener = threads.submit(error_of, PeerLostError, receive_in, team)
            assert "no other rank is left" in listener.result()
            assert "no other rank is left" in error_of(PeerLostError, lambda: recv(timeout=0))
            send("still usable", 0)
            return recv().value

    assert trio.run(run)[0] == "still usable"


def test_a_finished_rank_is_skipped_and_releases_those_that_wait_to_send(trio):
    def run():
        rank, queue = get_rank(), Queue(dst=1, depth=1)
        if rank == 1:
            while queue.get() != "sent":
                pass
            time.sleep(0.1)
            with warnings_and() as said:
                od.shutdown()
                od.shutdown()
            return said.getvalue()
        if rank == 0:
            while queue.put("never reported"):
                pass
            return recv()
        send(torch.zeros(65 << 20, dtype=torch.uint8), 1)
        queue.put("sent")
        assert "rank 1 has finished" in error_of(PeerLostError, send, "waits", 1)
        time.sleep(0.3)
        return send("last", 0)

    message, said, _ = trio.run(run)
    assert message == ("last", 2, 0)
    assert said == "omnidist: rank 1 leaves 1 message unread, from rank 2.\n"


@pytest.mark.parametrize("is_caught", [True, False])
def test_an_exception_in_an_actors_with_block_is_a_failure_unless_it_is_caught(pair, is_caught):
    def run():
        team = od.split(0)
        with team, contextlib.suppress(ZeroDivisionError), Queue() as queue:
            if get_rank() == 0:
                assert queue.get() == "item"
                return error_of(EOFError if is_caught else PeerLostError, queue.get)
            queue.put("item")
            raise ZeroDivisionError
        if not is_caught:  # as the end of its script would
            team._communicator().close(Cause("rank 1 has failed", ""), "has failed")

    assert pair.run(run)[0].startswith("the queue is empty" if is_caught else "rank 1 has failed")


def test_a_thread_that_has_only_refreshed_counts_as_using_omnidist():
    params, counts = PublishedParams(torch.zeros(1)), [this_process().count_threads()]
    thread = threading.Thread(
        target=lambda: counts.append(params.refresh() + this_process().count_threads())
    )
    thread.start()
    thread.join()
    assert counts[1] == counts[0] + 1


@pytest.mark.slow
def test_a_receiving_thread_that_fails_ends_the_waits(pools):
    def run():
        if get_rank():
            od.barrier()
            return send("too long for its memory", 0)
        with (
            mock.patch("omnidist.transport.p2p.zmq.split_payload", side_effect=MemoryError),
            mock.patch.object(threading, "excepthook", lambda _: None),
        ):
            od.barrier()
            return error_of(PeerLostError, recv)

    assert pools(2, "gloo").run(run)[0].startswith("the connection to rank 1 was lost")


def test_a_job_of_one_never_waits_for_others(pools):
    def run():
        assert "no other rank is left" in error_of(PeerLostError, recv)
        error_of(EOFError, Queue().get, 10_000)
        return error_of(DeadlockError, recv, 0)

    assert pools(1, "shm").run(run)[0].startswith("rank 0 waits for itself:\n  rank 0: recv at")


def test_two_ranks_that_both_receive_first_are_named_and_go_on(any_pair):
    def run():
        peer = 1 - get_rank()
        error = error_of(DeadlockError, receive_from, own(peer, None))
        send("now", peer)  # The other rank must still raise.
        return error, recv().value, od.dist_sum(1).item()

    first, second = any_pair.run(run)
    assert first == second and first[1:] == ("now", 2)
    line = rf"recv at \S*test_message_faults.py:{receive_from.__code__.co_firstlineno + 1}"
    assert re.match(
        rf"ranks 0-1 wait for each other:\n  rank 0: {line}\n  rank 1: {line}", first[0]
    )


@pytest.mark.slow
def test_a_cycle_through_a_collective_and_every_kind_of_wait_is_named(pools):
    def run():
        rank, team = get_rank(), od.split(get_rank() // 2)
        queue, params = Queue(dst=2, depth=1), PublishedParams(torch.zeros(1), src=3)
        if rank == 1:
            queue.put("fills it")
        if rank == 3:
            send(torch.zeros(65 << 20, dtype=torch.uint8), 0)
        waits = (wait_in, team), (queue.put, 2), (params.refresh, 1), (send, "too much", 0)
        return error_of(DeadlockError, *waits[rank]), od.dist_sum(1).item()

    [(error, total)] = set(pools(4, "shm+gloo").run(run))
    calls = re.findall(r"rank (\d): (\w+) at", error)
    assert total == 4 and calls == [("0", "barrier"), ("1", "put"), ("2", "refresh"), ("3", "send")]


def test_a_learner_that_goes_to_a_barrier_with_its_queue_open_is_named(pools):
    def run():
        queue = Queue(depth=1)
        return error_of(DeadlockError, own(od.barrier, lambda: [queue.put(n) for n in (1, 2)]))

    for error in pools(3, "shm").run(run):
        assert re.findall(r"rank \d: (\w+)", error) == ["barrier", "put", "put"]


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["a slow third rank", "a timeout", "a thread"])
def test_a_wait_that_may_still_end_is_no_deadlock(pools, cause):
    def run():
        rank = get_rank()
        with warnings_and() as said:
            if rank == 0:
                send(recv().value, 1)
                send(None, 2)
            elif rank == 1:
                return recv(0).value
            elif cause == "a thread":

                def unblock():
                    recv(0, timeout=0)  # Only a thread that has communicated counts.
                    while not said.getvalue():
                        time.sleep(0.05)
                    send("unblocked", 0)

                (thread := threading.Thread(target=unblock)).start()
                recv(0)
                thread.join()
            else:
                time.sleep(1.5) if cause == "a slow third rank" else recv(0, timeout=1.5)
                send("unblocked", 0)
                recv(0)
        return said.getvalue()

    _, value, said = pools(3, "shm").run(run)
    assert value == "unblocked"
    assert ("Another thread on rank 2 has used omnidist" in said) == (cause == "a thread")


def test_a_frame_in_flight_or_a_sender_outside_the_cycle_rules_out_a_deadlock():
    def status(rank, wait_for, **frames):
        frames = {name[1:]: counts for name, counts in frames.items()}
        return WaitStatus([WaitEntry("world", -1 - rank, "", wait_for)], {}, False, frames)

    def cycle(*statuses):
        return sorted(deadlock.find_cycle(("world", -1), dict(enumerate(statuses))).values())

    assert cycle(status(0, (1,), _1=(4, 2)), status(1, (0,), _0=(2, 4))) == [[0], [1]]
    assert cycle(status(0, (1,), _1=(3, 2)), status(1, (0,), _0=(2, 4))) == []
    assert cycle(status(0, (1,), _1=(4, 3)), status(1, (0,), _0=(2, 4))) == []
    assert cycle(status(0, (1, 2)), status(1, (0,)), status(2, (3,)), status(3, (2,))) == []
    assert cycle(status(0, (1, 2)), status(1, (0,)), status(2, (1,))) == [[0], [1], [2]]


@pytest.mark.slow
def test_a_long_wait_warns_once_and_ends_at_the_deadline(pools):
    def run():
        queue = Queue(depth=1)
        with warnings_and(stall_warning=0.9, timeout=1.6) as said:
            if get_rank() == 0:
                errors = [recv(rank, timeout=60).value for rank in (1, 2)]  # longer than both
                return errors, said.getvalue(), od.dist_sum(1).item()
            queue.put(1)
            send(error_of(od.CollectiveTimeout, queue.put, 2), 0)
            return said.getvalue(), od.dist_sum(1).item()

    (errors, quiet, total), (warning, _), (second, _) = pools(3, "shm").run(run)
    assert (quiet, second, total) == ("", "", 3)
    assert re.match(r"omnidist: rank 1 has waited \d s in put at \S+py:\d+ for rank 0.\n", warning)
    assert "innermost call first" in warning and warning.count("has waited") == 1
    assert all("for rank 0" in error and "raise OMNIDIST_TIMEOUT" in error for error in errors)


@pytest.mark.parametrize("way", ["recv", "enqueued recv", "get"])
def test_an_interrupt_anywhere_loses_nothing_and_doubles_nothing(any_pair, way):
    def run():
        queue, count = Queue(depth=1), 70
        if get_rank():
            for index in range(count):
                value = [index, torch.ones(3)]
                queue.put(value) if way == "get" else send(value, 0)
            return od.barrier()
        if way == "enqueued recv":
            recv(tag=1, timeout=0.2)
        take = queue.get if way == "get" else lambda: recv(1).value
        got, interrupts = [], 0
        for index in range(count):
            try:
                with interrupt_at(index):
                    got.append(take()[0])
            except KeyboardInterrupt:
                interrupts += 1
                got.append(take()[0])
        od.barrier()
        return got == list(range(count)), interrupts > 10, recv(timeout=0)

    assert any_pair.run(run)[0] == (True, True, None)


@pytest.mark.parametrize("act", ["raise", "poll", "wait", "close"])
def test_a_signal_handler_may_come_in_anywhere(any_pair, act):
    def run():
        queue, count, got = Queue(depth=1), 90, []
        others = [Queue() for _ in range(count if act == "close" else 0)]
        if get_rank():
            for index in range(count):
                queue.put([index, np.ones(1)])
            return od.barrier()

        def handler(*_):
            if act == "raise":
                raise TimeoutError
            send("to itself", 0, tag=9)
            if act == "close":
                return others[index].close()
            return recv(0, 9, timeout=0 if act == "poll" else 30)

        for index in range(count):
            if others:
                others[index].put("taken or dropped")
                with interrupt_at(index, handler):
                    assert list(itertools.islice(others[index], 1)) in ([], ["taken or dropped"])
            try:
                with interrupt_at(index, handler):
                    got.append(queue.get()[0])
            except (TimeoutError, od.OmnidistError) as error:
                assert act == "raise" or (act == "wait" and "signal handler" in str(error))
                got.append(queue.get()[0])
        while recv(0, 9, timeout=0):
            pass
        od.barrier()
        return got == list(range(count))

    assert any_pair.run(run)[0]


def test_an_interrupted_send_put_or_publish_is_whole_or_absent(any_pair):
    def run():
        tensor = torch.zeros(3)
        queue, params = Queue(depth=1), PublishedParams(tensor)
        if get_rank():
            with queue:
                for index, call in itertools.product(range(60), (queue.put, lambda x: send(x, 0))):
                    with contextlib.suppress(KeyboardInterrupt), interrupt_at(index):
                        call([torch.full((3,), index)])
                    call([torch.full((3,), index)])
            send(None, 0)
            for index in range(60):
                od.barrier()
                params.refresh()
                od.barrier()
                params.refresh(recv().value)
                assert tensor.tolist() == [index] * 3
                od.barrier()
            return
        with params:
            for items in list(queue), iter(lambda: recv(1).value, None):
                numbers = [item[0].tolist() for item in items]
                assert [key for key, _ in itertools.groupby(numbers)] == [
                    [n] * 3 for n in range(60)
                ]
            for index in range(60):
                tensor.fill_(-1)
                with contextlib.suppress(KeyboardInterrupt), interrupt_at(index):
                    params.publish()
                od.barrier()
                od.barrier()
                tensor.fill_(index)
                send(params.publish(), 1)
                od.barrier()

    any_pair.run(run)


@linux
def test_ctrl_c_ends_a_wait_and_a_forked_child_is_no_rank(pair):
    def run():
        queue = Queue()
        handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        error_of(KeyboardInterrupt, lambda: recv(timeout=60))
        signal.signal(signal.SIGALRM, handler)
        if not (child := os.fork()):
            try:
                with queue:
                    assert "forked child" in error_of(od.OmnidistError, queue.put, 1)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        od.barrier()
        assert queue.put(get_rank())
        return None if get_rank() else sorted([queue.get(), queue.get()])

    assert pair.run(run)[0] == [0, 1]


class Bomb:
    def __reduce__(self):
        return os._exit, (9,)


def test_connections_without_the_token_deliver_nothing_and_disturb_nobody(pools):
    def run():
        if get_rank() == 0:
            router = current_communicator().detector.router
            address, number = router.zmq_link.sockets.address, current_communicator().mailbox.id
            stray = ZmqLink(1, ZmqSockets("a wrong token", "127.0.0.1", 60))
            stray.start([address], print, print, print)
            stray.send(0, number, 0, 0, 0, [pickle.dumps(Bomb())])
            host, port = address.removeprefix("tcp://").split(":")
            with zmq.Context() as context, context.socket(zmq.PUSH) as plain:
                plain.linger = 0
                plain.connect(address)
                plain.send(pickle.dumps(Bomb()))
                for junk in b"", b"GET / HTTP/1.0\r\n\r\n", b"\x01\x00\x05\x00junk", b"\xff" * 999:
                    with socket.create_connection((host, int(port)), timeout=10) as raw:
                        raw.sendall(junk)
                while not stray.lost_peers([0]):
                    time.sleep(0.01)
                assert (
                    recv(None, None, timeout=0.2) is None
                    and not router.zmq_link.frame_counts().get(1, (0,))[0]
                )
            stray.close()
        od.barrier()
        send(get_rank(), (get_rank() + 1) % 3)
        return recv().value

    assert pools(3, "shm+gloo").run(run) == [2, 0, 1]
