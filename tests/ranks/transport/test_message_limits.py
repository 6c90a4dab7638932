"""Messages under the system's limits, and the memory that unread ones take."""

import contextlib
import gc
import os
import subprocess

import pytest
import torch

import omnidist as od
from omnidist import OmnidistError, PublishedParams, get_rank, recv, send
from support.ranks import linux, peak_growth_mib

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
