"""Whole jobs in which a rank exits or dies while its messages are on their way."""

import signal

import pytest

from support.hosts import reports_of, start_ranks
from support.ranks import linux


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_send_as_the_last_statement_or_in_an_exit_handler_arrives(jobs, transport):
    body = """
        import atexit
        if fork(2):
            sys.exit()
        if get_rank() == 0:
            pid = recv().value
            while os.path.exists(f"/proc/{pid}/fd/0"):
                time.sleep(0.05)
            report([recv().value.sum().item(), recv(tag=2).value])
            send("to itself", 0)
            try:
                recv(1, tag=3)
            except PeerLostError:
                pass  # It is handled, so it is not why the rank exits.
            sys.exit(7)
        else:
            atexit.register(send, "from the handler", 0, 2)
            send(os.getpid(), 0)
            send("unwanted", 0, 1)
            send(torch.ones(10_000_000), 0)
    """
    result = jobs.run(body, env={"OMNIDIST_TRANSPORT": transport})
    assert (result.status, result.reports) == (7, [[10_000_000, "from the handler"]])
    assert result.stderr.splitlines() == [
        "omnidist: rank 0 leaves 2 messages unread, from ranks 0-1.",
        "omnidist: rank 0 exited with status 7.",
    ]


@linux
def test_an_actor_that_dies_in_mid_put_tears_nothing_and_is_named(jobs):
    body = """
        import mmap
        if fork(2):
            sys.exit()
        queue = Queue()
        if get_rank() == 0:
            try:
                for item in queue:
                    report(item.sum().item())
            except PeerLostError as error:
                report(str(error))
                raise
        with open("data", "w+b") as file:
            file.truncate(2 << 20)
            item = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8).fill_(1)
            queue.put(item)
            file.truncate(1 << 20)  # The copy dies halfway through.
            queue.put(item)
    """
    result = jobs.run(body)
    total, error = result.reports
    assert total == 2 << 20 and error.startswith(
        "rank 1 has exited or died, while rank 0 is in get"
    )
    assert result.status == 128 + signal.SIGBUS and "rank 1 was killed by SIGBUS" in result.stderr


def test_between_hosts_rank_0_lingers_and_failures_are_told_from_finishing(jobs, hosts):
    body = """
        init()
        rank, tensor = get_rank(), torch.zeros(3)
        with split(rank > 0):
            queue, params = Queue(), PublishedParams(tensor, src=world_size() - 1)
        if rank == 2:
            queue.put(torch.ones(3_000_000))
            recv(1)
            if not os.fork():  # A worker that outlives it must not hide its death.
                while not os.path.exists("done"):
                    time.sleep(0.05)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 3:
            params.publish("last version")
            recv(1)
            send("before it fails", 1)
            raise ZeroDivisionError
        if rank == 1:
            def error_of(call, *arguments):
                try:
                    call(*arguments)
                except PeerLostError as error:
                    return str(error).partition(",")[0]
            report([error_of(recv, 0), recv(timeout=0.3), queue.get().sum().item()])
            send(None, 2)
            report(error_of(queue.get))
            send(None, 3)
            report([error_of(params.refresh, 2), params.refresh(), params.extra, recv(3).value])
    """
    ranks = start_ranks(jobs, hosts, [0, 0, 1, 1], body, OMNIDIST_TIMEOUT="30")
    assert reports_of(ranks[1]) == [
        ["rank 0 has finished", None, 3_000_000],
        "the connection to rank 2 was lost",
        ["rank 3 has failed with ZeroDivisionError", 1, "last version", "before it fails"],
    ]
    (jobs.folder / "done").touch()
    assert [ranks[rank].finish().status for rank in (2, 3)] == [-signal.SIGKILL, 1]
    ranks[0].process.terminate()  # Rank 0 would linger, waiting for the dead rank's heartbeat.
    ranks[0].finish()
