"""Messages under the system's limits, and the memory that unread ones take."""

import contextlib
import gc
import os
import signal
import subprocess
import threading
import time

import numpy as np
import pytest
import torch

import omnidist as od
from omnidist import OmnidistError, PublishedParams, get_rank, recv, send
from omnidist.compat.mpi import MPI
from support.ranks import MIB, error_of, linux, peak_growth_mib

pytestmark = [linux, pytest.mark.timeout(240)]


@contextlib.contextmanager
def free_descriptors(count):
    import resource

    gc.collect()  # Garbage that was collected later would free more descriptors.
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 20, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(held.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in held:
            os.close(fd)


@pytest.mark.parametrize("call", ["send", "recv"])
def test_with_few_descriptors_a_first_message_is_delivered_or_the_limit_is_named(pools, call):
    def run(free):
        if get_rank():
            od.barrier()
            if get_rank() == 1:
                send(recv(0).value if call == "send" else "first", 0)
            return od.barrier()
        steps, results = [lambda: recv(1, timeout=20).value], []
        if call == "send":
            steps.insert(0, lambda: send("first", 1))
        try:
            with free_descriptors(free):
                od.barrier()
                for step in steps:
                    results.append(step())
        except OmnidistError as error:
            assert "`ulimit -n`" in str(error)
        has_raised = len(results) < len(steps)
        results += [step() for step in steps[len(results) :]]
        od.barrier()
        return results[-1], has_raised

    outcomes = [pools(3, "shm+gloo").run(run, free)[0] for free in (0, 2, 3, 4, 8)]
    assert {value for value, _ in outcomes} == {"first"} and not outcomes[-1][1]


@pytest.mark.parametrize("short", [0, 1])
def test_published_parameters_name_the_limit_on_descriptors(pools, short):
    def run():
        kept = []
        limit = free_descriptors(9) if get_rank() == short else contextlib.nullcontext()
        with limit, pytest.raises(OmnidistError) as error:
            for _ in range(10):
                kept.append(PublishedParams(torch.zeros(1)))
        return str(error.value), len(kept) > 0, od.dist_sum(1).item()

    for text, has_some, total in pools(2, "shm").run(run):
        assert f"on rank {short}, " in text and "`ulimit -n`" in text and has_some and total == 2


def test_a_limit_on_file_sizes_is_named_and_is_an_error_if_shared_memory_is_required(jobs):
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, 1 << 30))
        if fork(2):
            sys.exit()
        send(get_rank(), 1 - get_rank())
        report(recv().value)
        barrier()
        shutdown()
        os.environ["OMNIDIST_TRANSPORT"] = "shm"
        try:
            init()
        except LaunchError as error:
            report("OMNIDIST_TRANSPORT=shm" in str(error) and "`ulimit -f" in str(error))
    """
    result = jobs.run(body)
    assert (result.status, result.reports) == (0, [1, True, 0, True]), result
    [warning] = result.stderr.splitlines()
    assert warning.startswith("omnidist: messages use ZeroMQ") and "`ulimit -f" in warning


def test_a_queue_stays_bounded_where_holes_cannot_be_punched(jobs):
    (jobs.folder / "sandbox.c").write_text(
        "#include <errno.h>\n"
        "int fallocate(void) { return errno = ENOTSUP, -1; }\n"
        "int fallocate64(void) { return errno = ENOTSUP, -1; }\n"
    )
    command = ["cc", "-shared", "-fPIC", "sandbox.c", "-o", "sandbox.so"]
    subprocess.run(command, cwd=jobs.folder, check=True, timeout=60)
    body = """
        from pathlib import Path
        if fork(2):
            sys.exit()
        with Queue(depth=2) as queue:
            for index in range(60):
                if get_rank():
                    queue.put(torch.full((1 << 20,), index))  # 8 MiB
                else:
                    time.sleep(0.01)  # so that the queue is never empty
                    item = queue.get()
                    assert item.min() == item.max() == index
        barrier()
        files = [fd for fd in list(Path("/proc/self/fd").iterdir()) if fd.exists()]
        report(sum(fd.stat().st_blocks for fd in files if "-rings" in os.readlink(fd)) / 2048)
    """
    preload = f"{os.environ.get('LD_PRELOAD', '')} {jobs.folder / 'sandbox.so'}".strip()
    for held_mib in jobs.run(body, env={"LD_PRELOAD": preload}).succeeded():
        assert 8 < held_mib < 4 + 2 * 3 * 8  # Under 8, the memory would have been given back.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "kind"), [("shm", "floats"), ("shm", "a tag each"), ("gloo", "small tensors")]
)
def test_the_limit_on_unread_messages_counts_the_memory_that_they_take(pools, transport, kind):
    def run():
        def look_until_the_sender_waits():
            with pytest.raises(od.DeadlockError):
                recv(1, 1)

        if get_rank() == 0:
            growth, count = peak_growth_mib(look_until_the_sender_waits), 0
            while recv(1, None, timeout=0):
                count += 1
            od.barrier()
            return growth, count
        value = [torch.ones(1) for _ in range(30)] if kind == "small tensors" else 1.5
        with pytest.raises(od.DeadlockError):
            for count in range(1_000_000):
                send(value, 0, 2 + count * (kind == "a tag each"))
        od.barrier()
        return count

    (growth, received), sent = pools(2, transport).run(run)
    assert growth < 64 and received == sent > 5000


@contextlib.contextmanager
def no_overflow():
    """Make every write to a ring's overflow area fail."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("unread", [[20 * MIB], [200] * 300], ids=["long", "many"])
def test_a_reader_that_never_reads_leaves_buffers_for_the_others(pools, unread):
    def run():
        if get_rank() == 0:
            for length in unread:
                send(np.zeros(length, "B"), 2)
            with no_overflow():
                send(np.ones(3 * MIB // 2, "B"), 1)
        od.barrier()
        return [len(recv().value) for _ in ([], [0], unread)[get_rank()]]

    assert pools(3, "shm").run(run) == [[], [3 * MIB // 2], unread]


def test_a_receive_that_is_waiting_needs_no_memory_of_its_own(pools):
    def run():
        world, data = MPI.COMM_WORLD, np.full(64 * MIB, get_rank(), "B")
        if get_rank():
            return world.Barrier() or world.Send(data, 0)
        request = world.Irecv(data)
        return peak_growth_mib(lambda: world.Barrier() or request.Wait()), data.all()

    growth, has_arrived = pools(2, "shm").run(run)[0]
    assert growth < 16 and has_arrived


def test_a_receive_whose_message_is_cut_short_gets_the_next_one(pools):
    def run():
        world, data = MPI.COMM_WORLD, np.arange(2 * MIB)
        room = np.zeros_like(data)
        if get_rank():
            with no_overflow():
                error_of(OSError, world.Send, -data, 0)
            od.barrier()
            return world.Send(data, 0)
        od.barrier()
        world.Recv(room, 1)
        return (room == data).all()

    assert pools(2, "shm").run(run)[0]


def test_a_receive_that_is_interrupted_halfway_leaves_its_message_and_its_buffer_alone(pools):
    def run():
        world, data = MPI.COMM_WORLD, np.arange(32 * MIB)
        sender, room = world.bcast(os.getpid(), 1), np.zeros_like(data)
        if get_rank():
            return world.Send(data, 0)

        def stop_the_sender():
            while not room[1]:
                time.sleep(0.0001)
            os.kill(sender, signal.SIGSTOP)
            time.sleep(0.3)
            signal.raise_signal(signal.SIGINT)

        (thread := threading.Thread(target=stop_the_sender)).start()
        try:
            error_of(KeyboardInterrupt, world.Recv, room)
        finally:
            thread.join()
            os.kill(sender, signal.SIGCONT)
        was_halfway = not room[-1]
        room[:] = -1
        world.Recv(again := np.zeros_like(data))
        return was_halfway, (room == -1).all(), (again == data).all()

    assert pools(2, "shm").run(run)[0] == (True, True, True)
