"""Stopping loses nothing: clean-up gets its time, and saving works while the job ends."""

import signal
import time

import psutil
import pytest
import torch

from omnidist.system.clock import RunningTime
from support.jobs import wait_until

FORK = """
        if fork(2):
            sys.exit()
"""
# This save takes longer than a rank gets without a grace period. The rank's subprocess must stay
# alive until the save ends.
SLOW_SAVE = """
        import subprocess
        worker = subprocess.Popen(["sleep", "300"])
        def save(*_):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # as careful handlers do
            time.sleep(2.2)
            report(["saved", worker.poll()])
            sys.exit()
"""
SAVED = ["saved", None]


def signal_all(jobs, job, number):
    """Signal the parent first and then every other process, as Slurm does."""
    job.process.send_signal(number)
    for each in jobs.processes():
        if each.pid != job.process.pid:
            each.send_signal(number)


def shared(jobs, name):
    return torch.load(jobs.folder / name, weights_only=True)["shared"]


def test_after_ctrl_c_a_rank_gets_the_grace_and_no_more(jobs):
    job = jobs.start_script(
        FORK
        + SLOW_SAVE
        + """
        try:
            report("training")
            time.sleep(300)
        except KeyboardInterrupt:
            save() if is_master() else time.sleep(300)
        """,
        env={"OMNIDIST_GRACE": "4"},
    )
    job.wait_for_reports(2)
    job.process.send_signal(signal.SIGINT)
    result = job.finish()
    assert (result.status, result.reports) == (130, ["training", SAVED, "training"])
    waiting, *last = result.stderr.splitlines()
    assert waiting.startswith("omnidist: waiting up to 4 s (OMNIDIST_GRACE) for rank")
    assert last == [
        "omnidist: killed rank 1 after 4 s (OMNIDIST_GRACE), with the clean-up unfinished.",
        "omnidist: got SIGINT; all ranks have been stopped.",
    ]


def test_a_rank_that_waits_for_its_subprocess_still_saves_despite_other_signals(jobs):
    job = jobs.start_script(
        FORK
        + """
        import atexit, subprocess
        atexit.register(save_checkpoint, "c.pt", "whole")
        worker = subprocess.Popen(["sleep", "300"])
        try:
            report("training")
            time.sleep(300)
        finally:
            report("waiting")
            worker.wait()
        """,
        env={"OMNIDIST_GRACE": "1.5"},
    )
    job.wait_for_reports(2)
    job.process.send_signal(signal.SIGINT)
    job.wait_for_reports(4)
    for number in signal.SIGHUP, signal.SIGTERM:
        job.process.send_signal(number)
    result = job.finish()
    assert shared(jobs, "c.pt") == "whole" and result.status == 130


def test_a_second_ctrl_c_ends_all_and_failed_clean_ups_are_reported(jobs):
    job = jobs.start_script(
        FORK
        + """
        try:
            report("training")
            time.sleep(300)
        finally:
            if get_rank() == 1:
                open("no/such/folder", "w")
            try:
                save_checkpoint("c.pt", 1)
            except PeerLostError:
                report("stuck")
                time.sleep(300)
        """,
        env={"OMNIDIST_GRACE": "300"},
    )
    job.wait_for_reports(2)
    job.process.send_signal(signal.SIGINT)
    job.wait_for_reports(3)
    job.process.send_signal(signal.SIGINT)
    result = job.finish(60)
    assert result.status == 130
    for part in (
        "at the second signal",
        "the clean-up failed on rank 1:",
        "No such file or directory: 'no/such/folder'",
        "save_checkpoint('c.pt') did not finish on rank 0: omnidist.PeerLostError: rank 1",
    ):
        assert part in result.stderr


def test_sigusr1_arrives_as_itself_and_a_sigterm_handler_runs_once_and_to_its_end(jobs):
    job = jobs.start_script(
        """
        signal.signal(signal.SIGUSR1, lambda number, _: report(signal.Signals(number).name))
        """
        + FORK
        + SLOW_SAVE
        + """
        signal.signal(signal.SIGTERM, save)
        report("training")
        time.sleep(300)
        """
    )
    job.wait_for_reports(2)
    for count in 4, 6:
        job.process.send_signal(signal.SIGUSR1)
        job.wait_for_reports(count)
    # Signal all at once, as a scheduler would, except the ranks' subprocesses.
    for each in jobs.processes():
        if each.pid != job.process.pid and "train.py" in each.cmdline():
            each.terminate()
    job.process.terminate()
    result = job.finish()
    assert (result.status, result.reports) == (143, ["training", "SIGUSR1", "SIGUSR1", SAVED] * 2)
    assert result.stderr.endswith("omnidist: got SIGTERM; all ranks have been stopped.\n")


def test_a_rank_that_went_on_after_losing_a_peer_still_gets_its_signal(jobs):
    job = jobs.start_script(
        """
        signal.signal(signal.SIGQUIT, lambda number, _: sys.exit(report(number)))
        """
        + FORK
        + """
        if is_master():
            try:
                barrier()
            except PeerLostError:
                report("alone")
            time.sleep(300)
        """
    )
    job.wait_for_reports(1)
    job.process.send_signal(signal.SIGQUIT)
    result = job.finish()
    assert result.status == 131 and result.reports[:2] == ["alone", signal.SIGQUIT]


def test_a_second_sigterm_ends_a_later_job_once_its_save_is_done(jobs):
    job = jobs.start_script(
        """
        def train():
            os.fsync = lambda file: report("saving") or time.sleep(1.2)  # a slow disk
            assert should_stop()
            save_checkpoint("c.pt", "whole")
            time.sleep(300)
        omnidist.runtime.process.process.signals.record(signal.SIGTERM)  # as an earlier job does
        time.sleep(1)
        launch(train, 2)
        """
    )
    job.wait_for_reports(1)
    job.process.terminate()
    assert job.finish().status == -signal.SIGTERM and shared(jobs, "c.pt") == "whole"


def test_after_a_failure_those_that_clean_up_get_their_time_and_no_others(jobs):
    result = jobs.run(
        """
        if fork(4):
            sys.exit()
        """
        + SLOW_SAVE
        + """
        import atexit, threading
        if get_rank() < 3:
            with alone():
                should_stop()  # Its SIGTERM handler earns no grace period.
        if get_rank() >= 2:
            signal.signal(signal.SIGTERM, save)
            # An error in another thread does not cost the grace period.
            threading.Thread(target=lambda: 1 / 0).start()
        barrier()
        if get_rank() == 3:
            atexit.register(lambda: time.sleep(2.2) or report(["saved", worker.poll()]))
            time.sleep(1)  # After a long wait, rank 0 checks its peers less often.
            raise ValueError("boom")
        try:
            barrier() if is_master() else time.sleep(300)
        except PeerLostError:
            save()
        """,
        env={"OMNIDIST_GRACE": "300"},
    )
    assert (result.status, result.reports) == (1, [SAVED] * 3)
    assert result.stderr.endswith("ValueError: boom\n") and "killed" not in result.stderr


def test_should_stop_and_the_scripts_handlers_both_work(jobs):
    result = jobs.run(
        """
        def handler(number, frame):
            report(number)
            sys.exit(1)  # as submitit's does
        signal.signal(signal.SIGUSR1, handler)
        report(should_stop())
        signal.raise_signal(signal.SIGUSR1)
        report(should_stop())

        omnidist.runtime.process.process.signals.clear()
        signal.signal(signal.SIGTERM, lambda number, _: report(number))
        signal.raise_signal(signal.SIGTERM)  # before should_stop can know of that handler
        report(should_stop())
        signal.signal(signal.SIGUSR1, handler)
        should_stop()
        signal.raise_signal(signal.SIGUSR1)
        """
    )
    assert result.succeeded() == [False, signal.SIGUSR1, True, signal.SIGTERM, True, signal.SIGUSR1]


def test_a_request_reaches_every_group_a_late_rank_and_the_next_job(jobs):
    job = jobs.start_script(
        """
        def first():
            with alone():
                if everyone().rank == 0:
                    report(should_stop())
                    while not should_stop():
                        time.sleep(0.01)
            barrier()
            with alone():
                return should_stop()
        report([launch(first, 2), launch(should_stop, 1), should_stop()])
        """
    )
    job.wait_for_reports(1)
    job.process.terminate()
    assert job.finish().succeeded() == [False, [[True, True], [True], True]]


def test_a_request_to_one_rank_reaches_the_other_teams(jobs):
    result = jobs.run(
        FORK
        + """
        first = should_stop()
        barrier()
        if get_rank() == 1:
            signal.raise_signal(signal.SIGUSR1)
        barrier()
        with split(get_rank()):
            report([first, should_stop()])
        """
    )
    assert result.succeeded() == [[False, True]] * 2


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_save_in_finally_after_sigterm_has_killed_the_environments(jobs, transport):
    job = jobs.start_script(
        FORK
        + """
        import gymnasium, multiprocessing
        multiprocessing.set_start_method("fork")  # The script has no `__main__` guard.
        envs = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="async")
        envs.reset()
        should_stop()
        try:
            report("training")
            while is_master():  # Its peer waits for it, and notices nothing.
                envs.step(envs.action_space.sample())
            barrier()
        finally:
            save_checkpoint("last.pt", "whole", get_rank())
        """,
        env={"OMNIDIST_TRANSPORT": transport},
    )
    job.wait_for_reports(2)
    signal_all(jobs, job, signal.SIGTERM)
    result = job.finish()
    assert shared(jobs, "last.pt") == "whole" and result.status == 1
    assert "did not finish" not in result.stderr
    assert result.stderr.endswith("this came after SIGTERM asked the job to stop.\n")


def test_a_data_loader_whose_workers_die_does_not_interrupt_the_save(jobs):
    script = """
        import multiprocessing
        multiprocessing.set_start_method("fork")  # so that the worker is this process's child
        loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
        (worker,) = multiprocessing.active_children()
        should_stop()
        signal.raise_signal(signal.SIGTERM)
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        save_checkpoint("c.pt", "whole")
        try:
            torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1
            list(loader)
        except RuntimeError as error:
            report(str(error))
    """
    (error,) = jobs.run(script).succeeded()
    assert shared(jobs, "c.pt") == "whole" and "DataLoader worker" in error


def test_ctrl_z_uses_up_no_deadline(jobs):
    job = jobs.start_script(
        FORK
        + """
        report(os.getpid())
        while get_rank() and not os.path.exists("go"):
            time.sleep(0.01)
        barrier()
        """,
        env={"OMNIDIST_TIMEOUT": "3"},
    )
    first = psutil.Process(job.wait_for_reports(2)[0])
    time.sleep(0.2)
    job.process.send_signal(signal.SIGTSTP)
    wait_until(lambda: first.status() == "stopped", 10)
    time.sleep(3.2)
    job.process.send_signal(signal.SIGCONT)
    time.sleep(0.3)
    (jobs.folder / "go").touch()
    job.finish().succeeded()


def test_running_time_counts_short_steps_whole(monkeypatch):
    times = iter([0, 0.5, 1.25, 1000, 1000.5])
    monkeypatch.setattr(time, "monotonic", lambda: next(times))
    clock = RunningTime()
    seconds = [clock.seconds() for _ in range(4)]
    monkeypatch.undo()
    assert seconds == pytest.approx([0.5, 1.25, 1.35, 1.85])
