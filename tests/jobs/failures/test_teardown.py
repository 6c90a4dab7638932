"""How a job ends when a rank fails or the parent is signalled. `jobs` checks what is left."""

import os
import signal
import time

import psutil
import pytest

from support.jobs import wait_until

both = pytest.mark.parametrize("transport", ["shm", "gloo"])

# Each rank has a forked worker and a detached subprocess, and all of them ignore SIGTERM.
STUBBORN = """
        import subprocess, warnings
        if fork(2):
            sys.exit()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        subprocess.Popen(["sleep", "300"], start_new_session=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not os.fork():
                time.sleep(300)
        barrier()
        report(os.getpid())
"""


def on(transport, **env):
    return {"env": {"OMNIDIST_TRANSPORT": transport, **env}}


def assert_gone_in_time(jobs):
    """Check that the ranks end well within the grace period of 30 s.

    The bound is generous, since Python's own exit takes seconds on a busy machine.
    """
    wait_until(lambda: not any("RANK" in _environ(each) for each in jobs.processes()), 15)


def _environ(process):
    try:
        return process.environ()
    except psutil.Error:
        return {}


@both
def test_a_raise_ends_the_output_and_secondary_errors_stay_quiet(jobs, transport):
    result = jobs.run(
        """
        import atexit
        if fork(2):
            sys.exit()
        time.sleep(0.1 * get_rank())
        shutdown()  # Rank 0 leaves first but joins again, so it must not be blamed.
        init()
        if get_rank() == 1:
            atexit.register(time.sleep, 0.5)  # Rank 0 then exits before the rank that failed.
            print("last line")
            raise ValueError("boom")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        barrier()
        """,
        **on(transport),
    )
    assert (result.status, result.stdout) == (1, "last line\n")
    assert result.stderr.startswith("omnidist: rank 1 failed:\nTraceback")
    assert result.stderr.endswith("ValueError: boom\n") and result.stderr.count("Traceback") == 1


@pytest.mark.parametrize(
    ("clean_up", "waiting"),
    [
        ("dist.destroy_process_group()", "dist.all_reduce(torch.ones(1))"),
        ("shutdown(); time.sleep(300)", "barrier()"),
    ],
)
def test_the_cause_is_found_though_a_finally_lets_the_victim_raise_first(jobs, clean_up, waiting):
    result = jobs.run(
        f"""
        import torch.distributed as dist
        if fork(2):
            sys.exit()
        if is_master():
            {waiting}
        try:
            raise ValueError("boom")
        finally:
            {clean_up}
        """
    )
    killed = "omnidist: killed rank 1 after 1.5 s, with the clean-up unfinished.\n"
    start = (killed if "sleep" in clean_up else "") + "omnidist: rank 1 failed:\n"
    assert result.status == 1 and result.stderr.startswith(start)
    assert result.stderr.endswith("ValueError: boom\n") and result.stderr.count("Traceback") == 1


def test_a_raise_before_the_group_forms_is_the_only_error_shown(jobs):
    result = jobs.run("1 / (1 - get_rank())\nif fork(2): sys.exit()")
    assert result.status == 1 and result.stderr.startswith("omnidist: rank 1 failed:\n")
    assert result.stderr.endswith("division by zero\n") and result.stderr.count("Traceback") == 1


def test_a_rank_that_ends_before_the_group_forms_is_named(jobs):
    result = jobs.run("if get_rank() == 1: sys.exit()\nif fork(2): sys.exit()")
    assert result.status == 1
    assert "PeerLostError: rank 1 ended without joining the group" in result.stderr


@both
def test_an_exit_status_is_passed_on_though_the_victim_exits_first(jobs, transport):
    result = jobs.run(
        """
        class Slow:
            def __del__(self, sleep=time.sleep, write=os.write):
                sleep(2.5)  # longer than the others get
                write(1, b"finalised")
        if fork(2):
            sys.exit()
        if get_rank() == 1:
            slow = Slow()
            sys.exit(3)
        barrier()
        """,
        **on(transport),
    )
    assert (result.status, result.stderr) == (3, "omnidist: rank 1 exited with status 3.\n")
    assert result.stdout == "finalised"


@both
def test_a_killed_rank_ends_the_job_though_its_children_live(jobs, transport):
    job = jobs.start_script(
        STUBBORN + "        barrier() if is_master() else time.sleep(300)", **on(transport)
    )
    os.kill(job.wait_for_reports(2)[1], signal.SIGKILL)
    assert_gone_in_time(jobs)
    result = job.finish()
    assert result.status == 137 and result.stderr.startswith(
        "omnidist: rank 1 was killed by SIGKILL"
    )
    assert len(result.stderr.splitlines()) == 1


def test_a_native_crash_shows_the_python_stack(jobs):
    result = jobs.run(
        """
        import ctypes, resource, threading
        if fork(2):
            sys.exit()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def bystander():
            has_started.set()
            time.sleep(999)
        has_started = threading.Event()
        threading.Thread(target=bystander, daemon=True).start()
        has_started.wait()
        def step_the_simulator():
            ctypes.string_at(0)
        step_the_simulator() if get_rank() == 1 else barrier()
        """
    )
    assert result.status == 128 + signal.SIGSEGV and "in step_the_simulator" in result.stderr
    assert result.stderr.endswith("omnidist: rank 1 was killed by SIGSEGV.\n")
    assert "in bystander" not in result.stderr  # Reading another thread's stack can crash too.


@both
def test_a_rank_that_returns_while_another_starts_a_collective_is_named(jobs, transport):
    result = jobs.run("if fork(2): sys.exit()\nif is_master(): dist_sum(1)", **on(transport))
    assert result.status == 1 and result.stderr.count("Traceback") == 1
    place = jobs.line_of("dist_sum(1)")
    assert (
        f"PeerLostError: rank 1 has finished, while rank 0 waits in dist_sum at {place}"
        in result.stderr
    )


@pytest.mark.parametrize(
    ("name", "transport"),
    [("SIGINT", "shm"), ("SIGINT", "gloo"), ("SIGTERM", "shm"), ("SIGKILL", "gloo")],
)
def test_a_signal_to_the_parent_ends_everything(jobs, name, transport):
    job = jobs.start_script(
        STUBBORN
        + """
        try:
            barrier() if is_master() else time.sleep(300)
        except KeyboardInterrupt:
            print("interrupted")
            raise
        """,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it.
        **on(transport),
    )
    job.wait_for_reports(2)
    time.sleep(0.3)
    job.process.send_signal(signal.Signals[name])
    assert_gone_in_time(jobs)
    result = job.finish()
    if name == "SIGKILL":
        assert result.stderr == ""
    else:
        assert result.status == 128 + signal.Signals[name]
        assert result.stderr == f"omnidist: got {name}; all ranks have been stopped.\n"
    # A rank that loses its peer first does not get as far as the KeyboardInterrupt.
    assert ("interrupted" in result.stdout) == (name == "SIGINT")


def test_killing_the_parent_ends_ranks_that_still_import(jobs):
    job = jobs.start_script("fork(2)\ntime.sleep(300)")
    wait_until(lambda: sum("RANK" in _environ(each) for each in jobs.processes()) == 2, 60)
    job.process.kill()
    assert_gone_in_time(jobs)


@both
def test_a_restart_starts_all_ranks_afresh(jobs, transport):
    result = jobs.run(
        """
        if fork(2, max_restarts=1):
            sys.exit()
        attempt = restart_count()
        report([attempt, dist_sum(attempt + 1).item()])
        barrier()
        if (attempt, get_rank()) == (0, 1):
            raise OSError("flaky simulator")
        barrier()
        """,
        **on(transport),
    )
    assert (result.status, result.reports) == (0, [[0, 2], [1, 4]] * 2)
    assert result.stderr.endswith("flaky simulator\nomnidist: starting all ranks again (1 of 1).\n")


def test_the_parent_passes_on_suspension_and_requests_to_stop(jobs):
    job = jobs.start_script(
        """
        import subprocess
        if fork(2):
            sys.exit()
        worker = subprocess.Popen(["sleep", "300"])
        assert not should_stop()
        report(os.getpid())
        calls = 0
        while not should_stop():
            calls += 1
            time.sleep(0.01)
        time.sleep(2)  # There is no deadline.
        report([len(set(all_gather_object(calls))), should_stop(), worker.poll()])
        time.sleep(300)
        """
    )
    ranks = [psutil.Process(pid) for pid in job.wait_for_reports(2)]
    parent = psutil.Process(job.process.pid)
    parent.send_signal(signal.SIGTSTP)
    wait_until(lambda: all(each.status() == "stopped" for each in [*ranks, parent]), 10)
    parent.send_signal(signal.SIGCONT)
    parent.terminate()
    time.sleep(0.1)
    parent.terminate()  # An immediate repeat, as GNU timeout sends, is not a second request.
    assert job.wait_for_reports(4)[1::2] == [[1, True, None]] * 2
    parent.terminate()
    assert_gone_in_time(jobs)
    assert job.finish().status == 143
