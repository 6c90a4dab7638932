"""What a rank does while it waits for another that is slow, stopped or gone."""

import contextlib
import ctypes
import io
import logging.config
import os
import re
import signal
import threading
import time
from dataclasses import replace

import psutil
import pytest
import torch

import omnidist
from omnidist.runtime.group import current_communicator
from support.jobs import wait_until


@contextlib.contextmanager
def regrouped(**env):
    """On a pool's rank, join the job again with these variables. The pool rejoins afterwards."""
    omnidist.shutdown()
    os.environ.update(env)
    try:
        omnidist.init()
        yield
    finally:
        for name in env:
            del os.environ[name]
        omnidist.shutdown()


@contextlib.contextmanager
def short_deadlines(**settings):
    """Shorten the current group's deadlines, and yield the captured stderr.

    Setting them before `init` would also limit the time for bootstrap.
    """
    group = current_communicator()
    group.settings = replace(group.settings, **settings)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            yield stderr
    finally:
        omnidist.shutdown()


def error_of(call):
    try:
        call()
    except omnidist.OmnidistError as error:
        return f"{type(error).__name__}: {error}"
    return None


@contextlib.contextmanager
def loggers_disabled():
    """Disable the existing loggers as `logging.config` does, and enable them for later tests."""
    logger = logging.getLogger("omnidist")
    logging.config.dictConfig({"version": 1})
    assert logger.disabled
    try:
        yield
    finally:
        logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})
        assert not logger.disabled


@pytest.mark.slow
def test_a_stall_gives_one_warning_that_shows_where_the_rank_is(trio):
    def busy_with_a_rollout():
        time.sleep(3)

    def stall():
        omnidist.barrier()
        with loggers_disabled(), short_deadlines(stall_warning=1.5) as stderr:
            if omnidist.get_rank() == 1:
                busy_with_a_rollout()
            return omnidist.dist_sum(1).item(), stderr.getvalue()

    (total, warning), *others = trio.run(stall)
    assert total == 3 and others == [(3, "")] * 2
    assert warning.count("omnidist:") == 1
    assert re.search(
        r"rank 0 has waited \d s in dist_sum at .*test_waiting.py:\d+ .* for rank 1\.", warning
    )
    assert "in busy_with_a_rollout" in warning


@pytest.mark.slow
@pytest.mark.parametrize("library", ["CDLL", "PyDLL"])  # PyDLL holds the GIL.
def test_a_late_rank_in_a_native_call_is_shown_and_not_disturbed(pools, library):
    def in_the_simulator():
        return getattr(ctypes, library)(None).poll(None, 0, 1500)

    def stall():
        omnidist.barrier()
        with short_deadlines(stall_warning=0.3) as stderr:
            result = in_the_simulator() if omnidist.get_rank() else None
            omnidist.barrier()
            return result, stderr.getvalue()

    (_, warning), (result, _) = pools(2, "shm").run(stall)
    assert result == 0  # If a signal had interrupted `poll`, it would be -1 (EINTR).
    assert re.search(r"innermost call first:\n.* in in_the_simulator\n.* in stall\n", warning)


@pytest.mark.slow
def test_time_spent_stopped_during_bootstrap_does_not_count_as_waiting(pools):
    def join():
        rank, pids = omnidist.get_rank(), omnidist.all_gather_object(os.getpid())
        omnidist.shutdown()
        if rank == 1:
            time.sleep(0.2)
            os.kill(pids[0], signal.SIGSTOP)
            time.sleep(2.5)
            os.kill(pids[0], signal.SIGCONT)
            time.sleep(0.2)
        with regrouped(OMNIDIST_TIMEOUT="2"):
            return omnidist.dist_sum(1).item()

    assert pools(2, "shm").run(join) == [2, 2]


@pytest.mark.slow
def test_a_stopped_rank_is_named_at_the_deadline_and_the_group_stays_broken(trio):
    def stall():
        rank, pids = omnidist.get_rank(), omnidist.all_gather_object(os.getpid())
        with short_deadlines(timeout=2):
            if rank == 2:
                os.kill(os.getpid(), signal.SIGSTOP)
            errors = [error_of(omnidist.barrier), error_of(omnidist.barrier)]
            if rank == 0:
                time.sleep(1)
                os.kill(pids[2], signal.SIGCONT)
            return errors

    *waiting, stopped = trio.run(stall)
    for first, later in waiting:
        assert first.startswith("CollectiveTimeout") and "for rank 2." in first
        assert re.search(r"rank 2 \(pid \d+\) is stopped", first)
        assert later.startswith("CollectiveTimeout: the group is unusable")
    assert re.match(r"PeerLostError: .*gave up waiting for rank 2", stopped[1])


def test_a_rank_that_has_left_is_named_by_all(trio):
    def leave():
        if omnidist.get_rank() == 2:
            return omnidist.shutdown()
        return error_of(lambda: omnidist.avg_tensor(torch.ones(100_000)))

    for rank, error in enumerate(trio.run(leave)[:2]):
        assert error.startswith(
            f"PeerLostError: rank 2 has finished, while rank {rank} waits in avg_tensor"
        )


def test_leaving_right_after_a_collective_troubles_nobody(trio):
    def last_statement():
        time.sleep(0.35 * (omnidist.get_rank() == 1))
        total = omnidist.dist_sum(torch.ones(2_000_000))
        omnidist.shutdown()
        return total.unique().tolist(), error_of(omnidist.barrier)

    for total, error in trio.run(last_statement):
        assert total == [3] and "has called shutdown()" in error


def test_a_waiting_rank_sleeps_lets_threads_run_and_answers_ctrl_c(pair, tmp_path):
    def wait():
        omnidist.barrier()
        if omnidist.get_rank() == 1:
            wait_until((tmp_path / "interrupted").exists, 50)
            return error_of(omnidist.barrier), error_of(omnidist.barrier)
        states = []

        def has_slept_a_while():  # A thread that spins or yields is always "running".
            states.append(psutil.Process().status())
            return states[-4:] == ["sleeping"] * 4

        def watch_then_interrupt():
            with contextlib.suppress(AssertionError):
                wait_until(lambda: group.is_busy and has_slept_a_while(), 30)
            os.kill(os.getpid(), signal.SIGINT)

        group = current_communicator()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=watch_then_interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            omnidist.barrier()
        (tmp_path / "interrupted").touch()
        return states[-4:], error_of(omnidist.barrier)

    (states, later), (_, peers) = pair.run(wait)
    assert states == ["sleeping"] * 4
    assert "unusable" in later and "interrupted by KeyboardInterrupt" in later
    assert peers.startswith("PeerLostError") and "rank 0 was interrupted" in peers


def test_strict_tells_call_sites_apart(pair):
    def two_critics():
        if omnidist.get_rank() == 0:
            return error_of(lambda: omnidist.dist_avg(1.0))
        return error_of(lambda: omnidist.dist_avg(2.0))

    def strictly():
        # Setting it on one rank is enough.
        with regrouped(OMNIDIST_STRICT=str(omnidist.get_rank())):
            return two_critics(), omnidist.dist_sum(1).item()

    assert pair.run(two_critics) == [None, None]
    for error, total in pair.run(strictly):
        assert error.startswith("MismatchError") and total == 2
        assert len(set(re.findall(r"test_waiting.py:\d+", error))) == 2


def test_trace_logs_every_collective(pair):
    def traced():
        with regrouped(OMNIDIST_TRACE="1"), contextlib.redirect_stderr(io.StringIO()) as stderr:
            omnidist.broadcast(torch.ones(3), 1)
            omnidist.barrier()
        return stderr.getvalue()

    site = r"at \S*test_waiting.py:\d+ took \d+ us\n"
    for rank, text in enumerate(pair.run(traced)):
        assert re.fullmatch(
            rf"omnidist: rank {rank} #1 broadcast\(float32, shape \(3,\), src=1\) {site}"
            rf"omnidist: rank {rank} #2 barrier {site}",
            text,
        )
