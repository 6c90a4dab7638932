"""A rank counts as finished only if it has succeeded, and one that never ends is named."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import Empty

import pytest

import omnidist
from support.hosts import reports_of, start_ranks
from support.jobs import free_port, wait_until
from support.launchers import MPIRUN, rank_variables
from support.ranks import linux

LEARNER = """
if fork(2):
    sys.exit()
import threading
queue = Queue()
if get_rank() == 0:
    try:
        report(["final", list(queue)])
    except PeerLostError as error:
        report(str(error).partition(",")[0])
        raise
    sys.exit()
def act():
    queue.put(1)
    raise ValueError("boom")
"""
FAILED = "rank 1 has failed with ValueError"
IN_FINALLY = "try:\n    act()\nfinally:\n    {}\n    time.sleep(1.5)"
IN_A_THREAD = "with queue:\n    (thread := threading.Thread(target=act{})).start(), thread.join()"
IN_A_GENERATOR = "def episodes():\n    with queue:\n        yield\n"
# Another thread makes calls while the main thread's exception is being printed.
BUSY_THREAD = """
with alone():
    own = Queue()
def hook(*error):
    (thread := threading.Thread(target=own.put, args=[1])).start(), thread.join(), time.sleep(1)
sys.excepthook = hook
"""
SLOW_EXIT = "import atexit\natexit.register(time.sleep, 30)\n"
ENDINGS = {
    "hydra": ("import hydra\nhydra.main(version_base=None)(lambda config: act())()", FAILED),
    "shutdown": (IN_FINALLY.format("shutdown()"), FAILED),
    "slow exit": (SLOW_EXIT + IN_FINALLY.format("shutdown()"), FAILED),
    "close": (IN_FINALLY.format("queue.close()"), FAILED),
    "generator": (IN_A_GENERATOR + "for _ in episodes():\n    act()", FAILED),
    "busy thread": (BUSY_THREAD + "with queue:\n    act()", FAILED),
    "thread": (IN_A_THREAD.format(""), f"{FAILED} in a thread"),
    "daemon": (IN_A_THREAD.format(", daemon=True"), f"{FAILED} in a thread"),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_learner_does_not_take_a_failed_actor_for_a_finished_one(jobs, name):
    ending, reason = ENDINGS[name]
    result = jobs.run(LEARNER + ending)
    assert (result.status, result.reports) == (1, [reason]), result
    assert result.stderr.endswith("ValueError: boom\n")


@pytest.mark.parametrize(
    "ending",
    [
        "queue.put(1)\nraise SystemExit(3)",  # No wrapper of sys.exit could see this.
        "try:\n    with queue:\n        act()\nexcept ValueError:\n    pass\n"
        "time.sleep(1.5)\nsys.exit(3)",
    ],
    ids=["at once", "after clean-up"],
)
def test_an_actors_failing_status_is_a_failure(jobs, ending):
    result = jobs.run(LEARNER + ending)
    assert (result.status, result.reports) == (3, ["rank 1 has finished with sys.exit(3)"])
    assert result.stderr == "omnidist: rank 1 exited with status 3.\n"


def test_a_status_may_be_an_enum_that_only_the_ranks_define(jobs):
    body = """
        if fork(2):
            sys.exit()
        import enum
        Code = enum.IntEnum("Code", {"DIVERGED": 3})
        try:
            sys.exit(Code.DIVERGED) if get_rank() else dist_sum(1)
        finally:
            barrier()
    """
    result = jobs.run(body)
    assert result.status == 3 and result.stderr.endswith("rank 1 exited with status 3.\n"), result


def test_a_rank_inside_a_shell_script_knows_its_status_too(jobs):
    script = jobs.write(LEARNER + "try:\n    act()\nexcept ValueError:\n    sys.exit(1)")
    result = jobs.start(
        [*MPIRUN, "-n", 2, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, script]
    ).finish()
    assert (result.status, result.reports) == (1, [FAILED]), result
    assert result.stderr.endswith("ValueError: boom\n")


def test_an_actor_that_recovers_has_closed_its_queue_and_may_outlive_a_thread(jobs):
    body = """
        if fork(2):
            sys.exit()
        import contextlib, threading
        first, second = Queue(), Queue()
        if get_rank() == 0:
            report(list(first))
            barrier()
            report(list(second))
        else:
            with contextlib.suppress(ValueError), first:
                first.put(1)
                raise ValueError
            barrier()
            (helper := threading.Thread(target=lambda: 1 / 0)).start(), helper.join()
            second.put(2)
    """
    result = jobs.run(body)
    assert (result.status, result.reports) == (0, [[1], [2]])


@pytest.mark.parametrize(
    ("learner", "actor"),
    [
        ("params.publish()", "while not params.refresh(): pass"),
        ("comm.Barrier()", "comm.Barrier()"),
        ("comm.allgather(0)", "comm.allgather(1)"),
        ("comm.send(1, 1)", "comm.recv(source=0)"),
        ("comm.recv(source=1)", "comm.ssend(1, 0)"),
    ],
    ids=["refresh", "MPI collective in C", "MPI collective in Python", "MPI receive", "MPI send"],
)
def test_any_call_shows_that_an_actor_has_recovered(jobs, learner, actor):
    body = f"""
        if fork(2):
            sys.exit()
        import contextlib
        from omnidist.compat.mpi import MPI
        comm, queue, params = MPI.COMM_WORLD, Queue(), PublishedParams(torch.zeros(1))
        comm.Barrier()
        if get_rank() == 0:
            report(list(queue))
            {learner}
        else:
            with contextlib.suppress(ValueError), queue:
                queue.put(1)
                raise ValueError
            {actor}
    """
    assert jobs.run(body, env={"OMNIDIST_TIMEOUT": "20"}).succeeded() == [[1]]


CAUGHT = "try:\n    act()\nexcept ValueError:\n    queue.close()\n    {}"


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_an_actor_that_leaves_while_it_handles_an_exception_has_finished_if_it_ends_well(
    jobs, transport
):
    ending = CAUGHT.format("shutdown()\ntime.sleep(1)")
    result = jobs.run(LEARNER + ending, env={"OMNIDIST_TRANSPORT": transport})
    assert result.succeeded() == [["final", [1]]]


@pytest.mark.parametrize("where", ["ended thread", "idle thread", "generator"])
def test_a_close_during_a_harmless_exception_counts_at_the_next_call(pair, where):
    def run():
        queue = omnidist.Queue()

        def feed():
            with contextlib.suppress(StopIteration), queue:
                raise StopIteration

        def episodes():
            with queue:
                yield

        with ThreadPoolExecutor(1) as executor:
            if omnidist.get_rank():
                next(episodes()) if where == "generator" else executor.submit(feed).result()
            if where == "ended thread":
                executor.shutdown()
            items = [] if omnidist.get_rank() else list(queue)
            return items, omnidist.dist_sum(1).item()

    assert pair.run(run) == [([], 2)] * 2


def test_a_close_waits_while_its_thread_still_handles_the_exception(pair):
    def run():
        queue, has_closed, may_go_on = omnidist.Queue(), threading.Event(), threading.Event()

        def feed():
            try:
                raise ValueError
            except ValueError:
                queue.close()
                has_closed.set()
                may_go_on.wait(60)

        if omnidist.get_rank():
            (thread := threading.Thread(target=feed)).start(), has_closed.wait(60)
        omnidist.barrier()
        if not omnidist.get_rank():
            with pytest.raises(Empty):
                queue.get(timeout=0.2)
        omnidist.barrier()
        if omnidist.get_rank():
            may_go_on.set(), thread.join()
        omnidist.barrier()
        return omnidist.get_rank() or list(queue)

    assert pair.run(run) == [[], 1]


@pytest.mark.parametrize("recovers", [False, True])
@pytest.mark.parametrize("actor", [1, 2])  # with shm+gloo, on another host and on the same
def test_closing_a_team_during_an_exception_is_clean_only_if_the_rank_recovers(
    pools, tmp_path, actor, recovers
):
    def run():
        rank, team = omnidist.get_rank(), omnidist.split(0)
        with team:
            queue = omnidist.Queue()
        if rank == 0:
            try:
                outcome.write_text(str(list(queue)))
            except omnidist.PeerLostError as error:
                outcome.write_text(str(error).partition(",")[0])
        try:
            if rank == actor:
                queue.put(1)
                raise ValueError
        except ValueError:
            team.close()
            time.sleep(0.5)
            if not recovers:
                raise
        team.close()

    outcome = tmp_path / "outcome"
    with contextlib.nullcontext() if recovers else pytest.raises(ValueError):
        pools(3, "shm+gloo").run(run)
    assert outcome.read_text() == (
        "[1]" if recovers else f"rank {actor} has failed with ValueError"
    )


def test_a_rank_that_finishes_while_the_store_is_slow_is_not_taken_for_dead(jobs, hosts):
    body = """
        init()
        queue = Queue()
        if get_rank() == 0:
            report(list(queue))
        else:
            store = omnidist.runtime.group.current_communicator().detector.store
            store.request(lambda _: time.sleep(4))  # It holds up all later requests.
    """
    assert [reports_of(rank) for rank in start_ranks(jobs, hosts, [0, 1], body)] == [[[]], []]


@pytest.mark.parametrize(
    "ending",
    [IN_FINALLY.format("shutdown()"), CAUGHT.format("sys.exit(1)")],
    ids=["in flight", "handled"],
)
def test_under_another_launcher_a_rank_uses_the_exception_that_it_knows_of(jobs, ending):
    script, port = jobs.write(LEARNER + ending), free_port()
    ranks = [jobs.start([sys.executable, script], rank_variables(r, port)) for r in range(2)]
    results = [rank.finish() for rank in ranks]
    assert [(each.status, each.reports) for each in results] == [(1, [FAILED]), (1, [])]


def with_parents_deadlines(seconds, body):
    """Give only the parent these deadlines, which would be too short for the ranks' imports."""
    deadlines = f"""
        for name in "OMNIDIST_TIMEOUT", "OMNIDIST_STALL_WARNING":
            os.environ[name] = "{seconds}" if world_size() == 1 else ""
    """
    return textwrap.dedent(deadlines) + textwrap.dedent(body)


@linux
def test_a_hung_actor_is_named_and_then_ends_the_job_but_a_busy_one_does_not(jobs):
    body = """
        if fork(3):
            sys.exit()
        from dataclasses import replace
        group = omnidist.runtime.group.current_communicator()
        group.settings = replace(group.settings, stall_warning=0.5, timeout=2)
        queue = Queue()
        def step_the_simulator():
            time.sleep(300)
        if get_rank() == 0:
            for _ in range(41):
                queue.get()
                time.sleep(0.05)
        elif get_rank() == 1:
            for _ in range(40):
                queue.put(1)
            with alone():  # It leaves the queue open, and goes on with other work.
                while True:
                    barrier()
                    time.sleep(0.05)
        else:
            queue.put(2)
            step_the_simulator()
    """
    result = jobs.run(with_parents_deadlines(2, body))
    from_queue, from_parent = result.stderr.split(
        "omnidist: this host's other ranks finished 2 s ago"
    )
    assert from_queue.startswith("omnidist: rank 2 put nothing in rank 0's queue for 0.5 s")
    assert from_queue.count("omnidist:") == from_queue.count("in step_the_simulator") == 1
    assert "waits for ranks 1-2" in from_parent and from_parent.count("in step_the_simulator") == 2
    last = result.stderr.splitlines()[-1]
    assert result.status == 1 and last.startswith("omnidist: rank 2 has made no call for 2 s")


@linux
def test_a_last_rank_that_feeds_no_queue_is_named_once_and_left_to_finish(jobs):
    body = """
        if fork(2):
            sys.exit()
        import psutil
        Queue().put(1)
        other = psutil.Process(all_gather_object(os.getpid())[0])
        shutdown()
        def evaluate():
            while other.status() != "zombie":
                time.sleep(0.05)
            time.sleep(2)
        get_rank() and evaluate()
    """
    result = jobs.run(with_parents_deadlines(0.5, body))
    assert result.status == 0 and result.stderr.count("omnidist:") == 1, result
    assert "the job waits for rank 1." in result.stderr and "in evaluate" in result.stderr


@linux
def test_a_hung_actor_is_named_while_a_rank_that_never_put_runs_and_neither_is_ended(jobs):
    body = """
        if fork(3):
            sys.exit()
        queue = Queue()
        def reset_the_simulator():
            while not os.path.exists("go on"):
                time.sleep(0.05)
        get_rank() == 1 and queue.put(1)
        reset_the_simulator() if get_rank() else queue.get()
    """
    job = jobs.start_script(with_parents_deadlines(0.5, body))
    wait_until(lambda: job.so_far().stderr.count("in reset_the_simulator") == 2, 90)
    time.sleep(1)  # past the deadline
    (jobs.folder / "go on").touch()
    result = job.finish()
    assert result.status == 0 and "the job waits for ranks 1-2." in result.stderr, result


def test_on_several_hosts_rank_0_may_finish_before_the_others_first_use_messages(jobs, hosts):
    body = """
        init()
        if get_rank() == 0:
            open("finished", "w").close()
            sys.exit()
        while not os.path.exists("finished"):
            time.sleep(0.05)
        time.sleep(3)  # long enough for rank 0 to exit, if it did not wait
        send("late", 1) if get_rank() == 2 else report(recv().value)
    """
    ranks = start_ranks(jobs, hosts, [0, 0, 1], body)
    assert [reports_of(rank) for rank in ranks] == [[], ["late"], []]


@linux
def test_a_killed_rank_that_cannot_exit_is_named_and_left_behind(jobs):
    """A tracer that never waits hides a process's death from its parent, as a hung disk would."""
    body = """
        from omnidist.launcher import rank_processes
        rank_processes._KILLED_SECONDS = 1
        if fork(2):
            sys.exit()
        report(os.getpid())
        while not os.path.exists("traced") or get_rank():
            time.sleep(0.05)
        os._exit(3)
    """
    job = jobs.start_script(body)
    pid, seize = job.wait_for_reports(2)[1], 0x4206
    is_traced = ctypes.CDLL(None).ptrace(seize, pid, None, None) == 0
    (jobs.folder / "traced").touch()
    result = job.finish(60)
    if not is_traced:
        pytest.skip("needs the right to trace a process")
    while not os.WIFSIGNALED(os.waitpid(pid, 0)[1]):
        pass
    assert result.status == 3 and "rank 1 cannot exit, even after SIGKILL" in result.stderr
    assert result.stderr.endswith("omnidist: rank 0 exited with status 3.\n")


@linux
def test_a_temporary_folder_that_fills_up_hides_neither_the_cause_nor_a_save(jobs):
    small = jobs.folder / "small"
    small.mkdir()
    mount = 'mount -t tmpfs -o size=1m none small && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*command, "true"], cwd=jobs.folder).returncode
    ):
        pytest.skip("needs the right to mount a file system")
    script = jobs.write(
        """
        if fork(2):
            sys.exit()
        import contextlib
        with contextlib.suppress(OSError), open(f"small/{get_rank()}", "wb", 0) as file:
            while True:
                file.write(bytes(4096))
        for number in range(100):  # Their reports would outgrow a file's last page.
            save_checkpoint(f"{number}.pt", "whole")
        if get_rank() == 1:
            raise ValueError("boom")
        barrier()
        """
    )
    result = jobs.start([*command, sys.executable, script], {"TMPDIR": str(small)}).finish()
    assert result.status == 1 and result.stderr.startswith("omnidist: rank 1 failed:\nTraceback")
    assert result.stderr.endswith("ValueError: boom\n") and result.stderr.count("Traceback") == 1
