"""Runs the parent's loop, which polls the ranks, handles signals, and restarts after a failure."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import NamedTuple

from omnidist.errors import print_to_stderr
from omnidist.launcher import reaper
from omnidist.launcher.rank_processes import Job, RankProcesses
from omnidist.launcher.root_cause import (
    Failure,
    cleanup_report,
    closing_log_lines,
    find_root_cause,
    stop_signal_of,
)
from omnidist.launcher.silent_ranks import SilentRanks
from omnidist.launcher.teardown import Teardown
from omnidist.runtime.process import process
from omnidist.system import signals
from omnidist.system.lazy import psutil
from omnidist.system.limits import explain_lack_of_threads
from omnidist.system.settings import read_settings, warn_of_unknown_variables

_POLL_SECONDS = 0.02  # at most, between looks at the ranks' exit statuses
_SETTLE_SECONDS = 0.1  # the wait for a signal's copies, sent to the ranks or again to the parent


class Outcome(NamedTuple):
    ranks: RankProcesses  # of the last attempt
    failure: Failure | None
    signal: int  # the signal that ended the job, or 0
    has_signal_reached_parent: bool = False  # A scheduler may have signalled only the ranks.

    def status_and_report(self) -> tuple[int, str]:
        """Return the status for the parent to exit with, and the last lines for it to print."""
        if self.signal:
            name = signals.name_signal(self.signal)
            return 128 + self.signal, f"omnidist: got {name}; all ranks have been stopped."
        return (self.failure.status, self.failure.report) if self.failure else (0, "")


def run_job(job: Job, on_start: Callable[[], None] = lambda: None) -> Outcome:
    """Run the job to its end. `on_start` is called in each attempt, once the ranks have started."""
    supervisor = Supervisor(job)
    try:
        # The ranks have sessions of their own, so the terminal's signals reach only the parent.
        with (
            signals.temporary_handler(signals.JOB_SIGNALS, supervisor.queue_signal),
            signals.temporary_handler(signals.SUSPEND_SIGNALS, supervisor.suspend),
        ):
            return supervisor.run(on_start)
    finally:
        if supervisor.ranks:
            supervisor.ranks.close()


class Supervisor:
    """Runs a job: it supervises the ranks, and starts them again after a failure."""

    def __init__(self, job: Job):
        self.ranks: RankProcesses | None = None
        warn_of_unknown_variables(env := {**os.environ, **job.env})
        self._job, self._settings = job, read_settings(env)
        self._pending: list[int] = []
        self._stop_signal = process.signals.stop_signal()  # A stop of an earlier job still applies.
        self._first_seen: dict[int, float] = {}  # when each signal first came
        if self._stop_signal:
            self._first_seen[self._stop_signal] = process.signals.received()[self._stop_signal]
        self._signalled_directly: set[int] = set()  # ranks that got a stop signal from a scheduler

    def queue_signal(self, number: int, frame: FrameType | None) -> None:
        self._pending.append(number)

    def suspend(self, number: int, frame: FrameType | None) -> None:
        if ranks := self.ranks:
            ranks.signal_all(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        if ranks:
            ranks.signal_all(signal.SIGCONT)

    def start(self, attempt: int = 0) -> RankProcesses:
        ranks = self.ranks = RankProcesses(self._job, attempt)
        ranks.channel.answers["stop signal"] = self._stop_signal
        ranks.start()
        return ranks

    def run(self, on_start: Callable[[], None]) -> Outcome:
        sources, attempt = _source_mtimes(self._job) if self._job.max_restarts else {}, 0
        while True:
            ranks = self.start(attempt)
            on_start()
            outcome = self.supervise(ranks)
            attempt += 1
            is_over = outcome.signal or self._stop_signal or attempt > self._job.max_restarts
            if is_over or not outcome.failure:
                return outcome
            ranks.close()
            self.ranks = None
            print_to_stderr(outcome.failure.report)
            if edited := [path for path, mtime in sources.items() if _mtime(path) != mtime]:
                print_to_stderr(
                    f"omnidist: {', '.join(edited)} changed while the job ran; the new code runs."
                )
            message = f"omnidist: starting all ranks again ({attempt} of {self._job.max_restarts})."
            print_to_stderr(message)
            for rank in ranks.processes:
                ranks.add_to_log(rank, message)

    def supervise(self, ranks: RankProcesses, until: Callable[[], bool] = lambda: False) -> Outcome:
        """Poll one attempt until all ranks have exited, or `until` returns True.

        A failure or a signal starts a teardown.
        """
        failure = teardown = None
        silent_ranks = SilentRanks(ranks, self._settings)
        while True:
            is_ending = all(ranks.states[rank].is_exiting for rank in ranks.running())
            ranks.update(_POLL_SECONDS / 5 if is_ending else _POLL_SECONDS)
            if until():
                return Outcome(ranks, find_root_cause(ranks), 0)
            if arrived := self._take_signals():
                ranks.update()
            ranks.kill_if_aborted()
            for number in arrived:
                # A terminal that closes sends SIGHUP twice, and systemd sends it after SIGTERM.
                is_second = signals.is_second_sigterm(number, self._first_seen)
                is_urgent = number in signals.KEYBOARD_SIGNALS or is_second
                if self._handle_signal(number, ranks, is_failing=bool(failure)):
                    teardown = teardown or Teardown(ranks, self._settings.grace)
                    if is_urgent or not teardown.signal_number:
                        teardown.interrupt(number)
            is_signalled = bool(teardown and teardown.signal_number)
            if not (is_signalled or (failure and not failure.is_secondary)):
                failure = find_root_cause(ranks) or silent_ranks.check()
            if failure and not (failure.is_secondary and _are_ranks_still_stopping(ranks)):
                teardown = teardown or Teardown(
                    ranks, self._settings.grace, self._signalled_directly
                )
            if not ranks.running():
                ranks.terminate_all()
                if not self._pending:
                    return self._conclude(ranks, failure, teardown.signal_number if teardown else 0)
            if teardown:
                teardown.step(cause_is_known=is_signalled or not (failure and failure.is_secondary))

    def _take_signals(self) -> list[int]:
        if self._pending:
            time.sleep(_SETTLE_SECONDS)
        arrived, self._pending = self._pending, []
        return list(dict.fromkeys(arrived))

    def _handle_signal(self, number: int, ranks: RankProcesses, is_failing: bool) -> bool:
        """Return whether the signal ends the job; if it does not, forward it (SIGTERM once)."""
        if number == signal.SIGTERM and number in self._first_seen:
            return signals.is_second_sigterm(number, self._first_seen)
        self._first_seen.setdefault(number, time.monotonic())
        if self._job.is_torchrun and number in signals.USER_SIGNALS:  # They would kill torchrun.
            with contextlib.suppress(psutil.Error):
                workers = psutil.Process(ranks.processes[0].pid).children()
                reaper.send_signal([each.pid for each in workers], number)
            return False
        running, states = ranks.running(), ranks.states
        # SIGTERM ends torchrun's job.
        if number in signals.STOP_SIGNALS and not self._job.is_torchrun:
            ranks.channel.answers["stop signal"] = number
            if any(state.uses_should_stop for state in states.values()):
                self._signalled_directly |= ranks.recently_signalled(number)
                if not is_failing:
                    # Skip ranks with no handler, which would die. Their `should_stop` will ask.
                    handling = [
                        rank
                        for rank in running
                        if states[rank].uses_should_stop or ranks.has_handler(rank, number)
                    ]
                    ranks.forward_signal(number, handling)
                    return False
        if number not in signals.USER_SIGNALS:
            return True
        ranks.forward_signal(number, running)
        return False

    def _conclude(self, ranks: RankProcesses, failure: Failure | None, number: int) -> Outcome:
        if any(state.uses_should_stop for state in ranks.states.values()):
            for stop_signal in self._first_seen.keys() & signals.STOP_SIGNALS:
                self._stop_signal = stop_signal
                process.signals.record(stop_signal)
        if signal_of_ranks := self._signal_that_ended(ranks, failure):
            failure, number = None, number or signal_of_ranks
        if failure or number:
            for rank in ranks.processes:
                for line in closing_log_lines(ranks, rank, failure, number):
                    ranks.add_to_log(rank, line)
            for line in cleanup_report(ranks, failure):
                print_to_stderr(line)
        if failure and number:
            print_to_stderr(failure.report)
        elif failure:
            hint = explain_lack_of_threads(self._job.size)
            if self._stop_signal:
                name = signals.name_signal(self._stop_signal)
                hint = f"\nomnidist: this came after {name} asked the job to stop."
            failure = replace(failure, report=failure.report + hint)
        return Outcome(ranks, failure, number, number in self._first_seen)

    def _signal_that_ended(self, ranks: RankProcesses, failure: Failure | None) -> int:
        """Return the signal that ended the ranks, or 0 if they finished or really failed."""
        if failure and failure.status - 128 in self._first_seen:
            return failure.status - 128  # The rank has died of a signal that the parent got too.
        if failure and not failure.is_secondary:
            return 0
        # If `resumable` has stopped a learner, for example, its actors get secondary errors.
        return max(stop_signal_of(ranks, rank) for rank in ranks.processes)


def _are_ranks_still_stopping(ranks: RankProcesses) -> bool:
    """Return whether `resumable` has stopped some ranks, while others may yet reach their save."""
    running = [ranks.states[rank] for rank in ranks.running()]
    return any(state.stopped_by for state in ranks.states.values()) and any(
        state.uses_should_stop and not state.is_about_to_exit for state in running
    )


def _source_mtimes(job: Job) -> dict[str, object]:
    """Return the modification time of each of the job's source files that the parent knows of."""
    files = [
        getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.copy().values()
    ]
    files += [os.path.join(job.directory or "", part) for part in job.command]
    paths = [os.path.normpath(file) for file in files if isinstance(file, str)]
    return {path: _mtime(path) for path in paths if path.endswith(".py")}


def _mtime(path: str) -> object:
    with contextlib.suppress(OSError, ValueError):
        return os.stat(path).st_mtime_ns
    return None
