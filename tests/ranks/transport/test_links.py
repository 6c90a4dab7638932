"""Messages over connections that are cut, broken, refused or crowded."""

import contextlib
import os
import random
import socket
import time

import psutil
import pytest
import torch

import omnidist as od
from omnidist import PeerLostError, PublishedParams, Queue, get_rank, recv, send
from omnidist.control.status import Cause
from omnidist.runtime.group import current_communicator
from support.hosts import start_ranks
from support.ranks import error_of, linux

pytestmark = [linux, pytest.mark.timeout(240)]


def own_sockets():
    return current_communicator().detector.router.zmq_link.sockets


def refresh_for(params, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        params.refresh()
        time.sleep(0.01)


def test_a_cut_link_loses_nothing_and_a_host_that_stays_away_is_noticed(jobs, hosts):
    body = """
        import psutil, subprocess
        def wait_until(condition):
            while not condition():
                time.sleep(0.01)
        def meet(name):
            open(f"{name}-{rank}", "w").close()
            wait_until(lambda: os.path.exists(f"{name}-{1 - rank}"))
        def set_cable(state):
            meet(f"before-{state}-{phase}")
            if rank == 0:
                subprocess.run(["ip", "link", "set", "dev", "cable", state], check=True)
            meet(f"after-{state}-{phase}")
        def connections():
            sockets = psutil.Process().net_connections()
            return {each.laddr for each in sockets if each.status == "ESTABLISHED"}

        rank, tensor = get_rank(), torch.zeros(100_000)
        meet("imported")
        init(timeout=19)  # Under 20, a connection breaks after three seconds without an answer.
        params, others = PublishedParams(tensor), connections()
        for phase in 1, 2:  # first before the connections for messages are made, and then after
            set_cable("down")
            if rank == 0:
                tensor.fill_(phase)
                params.publish()
            for index in range(3):
                send([phase, index], 1 - rank)
            time.sleep(0.5)
            wait_until(lambda: connections() <= others)
            set_cable("up")
            wait_until(lambda: params.refresh() == phase)
            report([tensor.unique().tolist(), *(recv().value for _ in range(3))])
        barrier()
        shutdown()

        init(timeout=4)
        phase, params = 3, PublishedParams(tensor)
        params.refresh(1) if rank else params.publish()
        time.sleep(0.3)  # Now the link is idle.
        set_cable("down")
        try:
            wait_until(lambda: not params.refresh()) if rank else recv(timeout=60)
        except PeerLostError as error:
            report(str(error).partition(",")[0])
        set_cable("up")
    """
    for rank, job in enumerate(start_ranks(jobs, hosts, [0, 1], body)):
        result = job.finish()
        delivered = [[[phase], [phase, 0], [phase, 1], [phase, 2]] for phase in (1, 2)]
        lost = f"the connection to rank {1 - rank} was lost"
        assert (result.status, result.reports) == (0, [*delivered, lost]), result


def connections_to(rank):
    """Return this process's descriptors of the connections that carry messages to `rank`."""
    port = int(own_sockets()._addresses[rank].rpartition(":")[2])
    open_ones = [c for c in psutil.Process().net_connections() if c.status == "ESTABLISHED"]
    return [each.fd for each in open_ones if port in (each.laddr.port, each.raddr.port)]


def break_connections(descriptors):
    """Shut down the connections, losing the data in flight. Return how many there were."""
    for descriptor in descriptors:
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
            link.shutdown(socket.SHUT_RDWR)
    return len(descriptors)


@pytest.mark.slow
def test_connections_that_break_in_mid_stream_lose_double_and_reorder_nothing(pools):
    def run():
        rank, tensor, breaks = get_rank(), torch.zeros(50_000), 0
        queue, params = Queue(dst=1, depth=40), PublishedParams(tensor)
        lengths = random.Random(0).choices([1, 1000, 100_000], k=600)
        for index, length in enumerate(lengths if rank < 2 else ()):
            if index % 150 == 70:
                breaks += break_connections(connections_to(rank))
            if rank == 0:
                tensor.fill_(index + 1)
                params.publish()
                send(torch.full((length,), index), 1)
                queue.put(index)
            else:
                assert torch.equal(recv(0).value, torch.full((length,), index))
                assert queue.get() == index
                version = params.refresh(index + 1)
                assert version > index and tensor.min() == tensor.max() == version
        od.barrier()
        return breaks, recv(timeout=0)

    (_, first), (breaks, second), _ = pools(3, "shm+gloo").run(run)
    assert breaks > 0 and first is second is None


@pytest.mark.slow
def test_a_version_that_a_broken_connection_cuts_short_still_arrives(pools):
    def run():
        tensor, breaks = torch.zeros(5_000_000), 0
        params = PublishedParams(tensor)
        for version in range(1, 6):
            if get_rank() == 0:
                descriptors = connections_to(1)
                tensor.fill_(version)
                params.publish()
                breaks += break_connections(descriptors)
            elif get_rank() == 1:
                deadline = time.monotonic() + 20
                while params.refresh() < version and time.monotonic() < deadline:
                    time.sleep(0.01)
                assert tensor.min() == tensor.max() == version
            od.barrier()
        return breaks

    assert pools(3, "shm+gloo").run(run)[0] > 0


@pytest.mark.slow
@pytest.mark.parametrize("publisher", ["goes on", "finishes"])
def test_a_reader_that_its_publisher_cannot_reach_raises(pools, publisher):
    def run():
        params = PublishedParams(torch.zeros(1))
        if get_rank() == 1:
            error = error_of(PeerLostError, refresh_for, params, 60)
            if publisher == "goes on":
                od.barrier()
            return error
        if get_rank() == 0:
            with socket.socket() as closed:  # It refuses, as a firewall may in one direction.
                closed.bind(("127.0.0.1", 0))
                own_sockets()._addresses[1] = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
                for _ in range(50):
                    params.publish()
                    time.sleep(0.02)
        return od.barrier() if publisher == "goes on" else od.shutdown()

    assert pools(3, "shm+gloo").run(run)[1].startswith("the connection to rank 0 was lost")


def test_a_reader_gets_the_last_version_of_a_failed_publisher_and_then_raises(pair):
    def run():
        with (team := od.split(0)):
            params = PublishedParams(torch.zeros(1))
        if get_rank() == 0:
            params.publish()
            failed = Cause("rank 0 has failed", "")
            team._communicator().close(failed, "has failed")  # as the end of its script would
            return od.barrier()
        od.barrier()
        error = error_of(PeerLostError, refresh_for, params, 60)
        params.close()
        return error.partition(" at ")[0], params.refresh()

    assert pair.run(run)[1] == ("rank 0 has failed, while rank 1 is in refresh", 1)


@pytest.mark.slow
@pytest.mark.parametrize("reader", [1, 2])  # on another host than the publisher, and on the same
def test_a_slow_store_does_not_make_a_finished_rank_look_dead(pools, reader):
    def run():
        params = PublishedParams(torch.zeros(1))
        params.refresh(1) if get_rank() else params.publish()
        od.barrier()
        if get_rank() == 0:
            time.sleep(1)
            od.shutdown()
        elif get_rank() == reader:
            client = current_communicator().detector.store
            client.request(lambda store: time.sleep(4))  # It holds up all later requests.
            refresh_for(params, 5)
            return params.refresh(at_least=2)

    assert pools(3, "shm+gloo").run(run)[reader] == 1


def test_150_senders_reach_a_receiver_that_was_stopped_while_they_connected(jobs):
    body = """
        import multiprocessing, queue
        from omnidist.transport.p2p.zmq_sockets import ZmqSockets
        def receive(host, pipe):
            sockets, frames = ZmqSockets("token", host, 60), queue.Queue()
            sockets.start([], lambda frame: frames.put(frame[0]), bool)
            pipe.send(sockets.address)
            os.kill(os.getpid(), signal.SIGSTOP)
            pipe.send(sorted(frames.get(timeout=20) for _ in range(150)))
        for host in None, "127.0.0.1":
            near, far = multiprocessing.Pipe()
            child = multiprocessing.get_context("fork").Process(target=receive, args=(host, far))
            child.start()
            far.close()
            senders = ZmqSockets("token", host, 60)
            senders.start([near.recv()] * 150, bool, bool)
            os.waitpid(child.pid, os.WUNTRACED)
            for sender in range(150):
                senders.send_frame(sender, bytearray([sender]))
            time.sleep(0.3)
            os.kill(child.pid, signal.SIGCONT)
            report(near.recv())
            child.join()
            senders.disconnect()
            senders.stop()
    """
    result = jobs.run(body)
    assert result.reports == [list(range(150))] * 2, result
