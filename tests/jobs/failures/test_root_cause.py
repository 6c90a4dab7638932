"""A job reports its first failure last, with a failing status, whatever the script does."""

import errno
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback

import pytest

import omnidist
from omnidist.control.exception_chain import first_failure

FORK = """
        if fork(2):
            sys.exit()
"""


def assert_boom_is_last(result, status=1):
    last = result.stderr.partition("omnidist: rank 1 failed")[2]
    assert result.status == status and last.endswith("ValueError: boom\n"), result
    assert "Mismatch" not in last and "PeerLost" not in last


def chained(*errors):
    """Return the last error, raised while the earlier ones were being handled."""
    try:
        raise errors[0]
    except BaseException as error:
        return chained(*errors[1:]) if errors[1:] else error


@pytest.mark.parametrize(
    ("kinds", "first"),
    [
        ([ValueError], 0),
        ([KeyError, ValueError], 1),  # Its traceback shows both.
        ([ValueError, omnidist.MismatchError, omnidist.PeerLostError], 0),
        ([KeyError, ValueError, omnidist.DeadlockError, OSError], 1),
        ([omnidist.PeerLostError, omnidist.PeerLostError, OSError], 0),
        ([ValueError, SystemExit], 0),
        ([SystemExit, omnidist.MismatchError], 0),
        ([GeneratorExit, omnidist.MismatchError], 1),
    ],
)
def test_the_first_failure_is_found_in_an_exception_chain(kinds, first):
    errors = [kind(3) for kind in kinds]
    assert first_failure(chained(*errors)) is errors[first]


def test_a_lost_peers_traceback_shows_what_the_script_was_handling(pair):
    """Under another launcher, that traceback is all there is."""

    def fail():
        if omnidist.get_rank() == 1:
            return omnidist.shutdown()
        with pytest.raises(omnidist.PeerLostError) as caught:
            try:
                raise ValueError("boom")
            finally:
                omnidist.barrier()
        return "".join(traceback.format_exception(caught.value))

    text = pair.run(fail)[0]
    assert "ValueError: boom" in text and text.count("Traceback") == 2


def test_a_collective_in_a_slow_finally_does_not_hide_the_root_cause(jobs):
    result = jobs.run(
        FORK
        + """
        try:
            try:
                if get_rank() == 1:
                    raise ValueError("boom")
                dist_sum(1)
            finally:
                save_checkpoint("c.pt", 1)
        finally:
            if get_rank() == 1:
                time.sleep(1.8)
                report("cleaned up")
        """
    )
    assert_boom_is_last(result)
    assert result.reports == ["cleaned up"]
    assert "save_checkpoint('c.pt') did not finish on rank 0" in result.stderr


def test_a_hook_that_exits_with_status_0_does_not_hide_the_root_cause(jobs):
    result = jobs.run(
        FORK
        + """
        import rich.traceback
        rich.traceback.install()
        if get_rank() == 1:
            sys.excepthook = lambda *_: sys.exit(print("something went wrong"))
            raise ValueError("boom")
        barrier()
        """
    )
    assert_boom_is_last(result)
    assert result.stdout == "something went wrong\n"


@pytest.mark.parametrize("module", ["os", "posix"])  # omnidist wraps only os._exit.
def test_an_immediate_exit_does_not_hide_the_failure(jobs, module):
    result = jobs.run(
        FORK
        + f"""
        import {module}
        try:
            if get_rank() == 1:
                raise ValueError("boom")
            barrier()
        finally:
            {module}._exit(0)
        """
    )
    if module == "os":
        assert_boom_is_last(result)
    else:
        assert result.status == 1 and "rank 1 has exited or died" in result.stderr


def test_training_in_a_thread_does_not_hide_the_root_cause(jobs):
    result = jobs.run(
        FORK
        + """
        import threading
        def train():
            time.sleep(0.7 * get_rank())  # The main thread has long ended, which is no failure.
            barrier()
            if get_rank() == 1:
                raise ValueError("boom")
            barrier()
        threading.Thread(target=train).start()
        """
    )
    assert_boom_is_last(result)


def test_an_old_error_of_a_helper_thread_is_not_the_cause(jobs):
    result = jobs.run(
        FORK
        + """
        import threading
        helper = threading.Thread(target=lambda: 1 / 0)
        helper.start(), helper.join()
        barrier()
        barrier() if is_master() else sys.exit("the loss is NaN")
        """
    )
    assert result.stderr.endswith("omnidist: rank 1 exited with status 1.\n")


def test_a_rank_may_go_on_after_losing_a_peer_and_end_with_os_exit(jobs):
    script = """
        try:
            is_master() and barrier()
        except PeerLostError:
            report("alone")
        os._exit(0)
    """
    assert jobs.run(FORK + script).succeeded() == ["alone"]


@pytest.mark.parametrize(("end", "transport"), [("sys.exit(1)", "shm"), ("pass", "gloo")])
def test_a_thread_that_outlives_the_script_keeps_nobody_waiting(jobs, end, transport):
    result = jobs.run(
        FORK
        + f"""
        import concurrent.futures, threading
        if get_rank() == 1:
            threading.Thread(target=time.sleep, args=(300,)).start()
            concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 300)
            {end}
        else:
            barrier()
        """,
        env={"OMNIDIST_TRANSPORT": transport},
    )
    assert result.status == 1 and "PeerLostError: rank 1 has finished" in result.stderr


def test_a_killed_rank_leaves_no_folder_of_multiprocessings(jobs, tmp_path_factory):
    """A fork server, as SB3's SubprocVecEnv starts, has a socket in that folder."""
    temporary = tmp_path_factory.mktemp("t") / os.fsdecode("é ".encode() + b"\xe9")  # not UTF-8
    temporary.mkdir()
    result = jobs.run(
        FORK
        + """
        import multiprocessing.connection
        listener = multiprocessing.connection.Listener()
        report(os.path.exists(listener.address))
        barrier()
        if get_rank() == 1:
            raise ValueError("boom")
        time.sleep(300)
        """,
        env={"TMPDIR": str(temporary)},
    )
    assert_boom_is_last(result)
    assert result.reports == [True, True] and not os.listdir(temporary)


@pytest.mark.parametrize("limit", [2, 7])  # too few for the processes; for their threads
def test_a_low_limit_on_processes_is_named(jobs, limit):
    """The limit does not apply to root, so the script runs as a user with no other process."""
    if os.getuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("needs root, and setpriv")
    user = str(1_000_000_000 + os.getpid())
    keep = "+dac_override"  # so that it can still read the interpreter
    command = ["setpriv", "--reuid", user, "--inh-caps", keep, "--ambient-caps", keep]
    if subprocess.run([*command, "true"], check=False).returncode:
        pytest.skip("needs the right to change users")
    command += ["prlimit", f"--nproc={limit}", sys.executable, "-B", jobs.write("fork(2)")]
    result = jobs.start(command, {"OMP_NUM_THREADS": "1"}).finish()
    assert result.status != 0
    assert f"`ulimit -u`, which allows {limit} processes" in result.stderr.splitlines()[-1]


def test_a_parent_that_cannot_listen_says_so_and_leaves_no_folder(tmp_path, monkeypatch):
    def no_descriptor(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(socket, "socket", no_descriptor)
    with pytest.raises(omnidist.LaunchError, match=r"the job cannot start.*Too many open files"):
        omnidist.launch(print, 2)
    assert not os.listdir(tmp_path)


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(omnidist.LaunchError, match=r"No space left on device.*TMPDIR"):
        omnidist.launch(print, 2)
    assert not os.listdir(tmp_path)
