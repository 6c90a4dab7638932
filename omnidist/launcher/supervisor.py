"""The parent's loop: it watches a crew, answers signals, and starts a new crew after a failure."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import NamedTuple

from omnidist.control.supervisor_link import STOP_FILE
from omnidist.launcher.rank_processes import Crew, Job
from omnidist.launcher.root_cause import Failure, find_cause, how_it_ended, what_was_lost
from omnidist.launcher.tasks import publish
from omnidist.launcher.teardown import Ending, say
from omnidist.runtime.process import process
from omnidist.system import signals
from omnidist.system.limits import explain_lack_of_threads
from omnidist.system.settings import read_settings, warn_of_unknown_variables
from omnidist.system.signals import (
    KEYBOARD_SIGNALS,
    STOP_SIGNALS,
    USER_SIGNALS,
    insists,
    name_signal,
)

_POLL_SECONDS = 0.02
_SETTLE_SECONDS = 0.1  # for a signal that goes to every process, or twice to this one, to arrive


class Outcome(NamedTuple):
    crew: Crew  # the last, whose folder still exists
    failure: Failure | None
    signal: int  # that which ended the job, or 0

    def verdict(self) -> tuple[int, str]:
        """The status for the parent to exit with, and its last lines."""
        if self.signal:
            name = name_signal(self.signal)
            return 128 + self.signal, f"omnidist: got {name}; all ranks have been stopped."
        return (self.failure.status, self.failure.report) if self.failure else (0, "")


@contextlib.contextmanager
def run_job(
    job: Job,
    prepare: Callable[[Crew], object] = lambda crew: None,
    on_start: Callable[[], None] = lambda: None,
) -> Iterator[Outcome]:
    """Run the job to its end. It is for the caller to report the failure or the signal."""
    warn_of_unknown_variables({**os.environ, **job.env})
    supervisor = _Supervisor(job, prepare)
    try:
        # The ranks have sessions of their own, so the terminal's signals reach only the parent.
        with (
            signals.handling(signals.JOB_SIGNALS, supervisor.note),
            signals.handling(signals.SUSPEND_SIGNALS, supervisor.suspend),
        ):
            outcome = supervisor.run(on_start)
        yield outcome
    finally:
        if supervisor.crew:
            supervisor.crew.close()


class _Supervisor:
    def __init__(self, job: Job, prepare: Callable[[Crew], object]):
        self.crew: Crew | None = None
        self._job, self._prepare = job, prepare
        self._grace = read_settings(os.environ).grace
        self._pending: list[int] = []
        self._request = process.signals.request_to_stop()  # An earlier job's still holds.
        self._seen: dict[int, float] = {}  # when each signal first came
        if self._request:
            self._seen[self._request] = process.signals.heard()[self._request]
        self._warned: set[int] = set()  # ranks that a scheduler has told of the end itself

    def note(self, number: int, frame: FrameType | None) -> None:
        self._pending.append(number)

    def suspend(self, number: int, frame: FrameType | None) -> None:
        if crew := self.crew:
            crew.signal_all(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        if crew:
            crew.signal_all(signal.SIGCONT)

    def run(self, on_start: Callable[[], None]) -> Outcome:
        sources, attempt = _sources(self._job) if self._job.max_restarts else {}, 0
        while True:
            crew = self.crew = Crew(self._job, attempt)
            self._prepare(crew)
            if self._request:
                _post_request(crew, self._request)
            crew.start()
            on_start()
            outcome = self._watch(crew)
            attempt += 1
            is_over = outcome.signal or self._request or attempt > self._job.max_restarts
            if is_over or not outcome.failure:
                return outcome
            crew.close()
            self.crew = None
            say(outcome.failure.report)
            if edited := [path for path, stamp in sources.items() if _stamp(path) != stamp]:
                say(f"omnidist: {', '.join(edited)} changed while the job ran; the new code runs.")
            again = f"omnidist: starting all ranks again ({attempt} of {self._job.max_restarts})."
            say(again)
            for rank in crew.processes:
                crew.add_to_log(rank, again)

    def _watch(self, crew: Crew) -> Outcome:
        failure = ending = None
        while True:
            arrived = self._take_signals()
            crew.update()
            crew.answer_abort()
            for number in arrived:
                # A terminal that closes sends SIGHUP twice, and systemd sends it after SIGTERM.
                is_urgent = number in KEYBOARD_SIGNALS or insists(number, self._seen)
                if self._ends_job(number, crew, is_failing=bool(failure)):
                    ending = ending or Ending(crew, self._grace)
                    if is_urgent or not ending.number:
                        ending.interrupt(number)
            is_signalled = bool(ending and ending.number)
            if not (is_signalled or (failure and not failure.is_knock_on)):
                failure = find_cause(crew)
            if failure:
                ending = ending or Ending(crew, self._grace, self._warned)
            if not crew.running():
                crew.sweep()
                if not self._pending:
                    return self._conclude(crew, failure, ending.number if ending else 0)
            if ending:
                ending.step(cause_is_known=is_signalled or not (failure and failure.is_knock_on))
            time.sleep(_POLL_SECONDS)

    def _take_signals(self) -> list[int]:
        if self._pending:
            time.sleep(_SETTLE_SECONDS)
        arrived, self._pending = self._pending, []
        return list(dict.fromkeys(arrived))

    def _ends_job(self, number: int, crew: Crew, is_failing: bool) -> bool:
        """If not, the signal has been passed on."""
        if number == signal.SIGTERM and number in self._seen:
            return insists(number, self._seen)
        self._seen.setdefault(number, time.monotonic())
        ranks, records = crew.running(), crew.journal.records
        if number in STOP_SIGNALS:
            _post_request(crew, number)
            crew.update()  # second: a rank says that it defers before it looks for that file
            if any(record.defers for record in records.values()):
                self._warned |= crew.have_just_got(number)
                if not is_failing:
                    # Those without a handler would die of it. They hear of it in should_stop.
                    crew.pass_on(
                        number, [r for r in ranks if records[r].defers or crew.catches(r, number)]
                    )
                    return False
        if number not in USER_SIGNALS:
            return True
        crew.pass_on(number, ranks)
        return False

    def _conclude(self, crew: Crew, failure: Failure | None, number: int) -> Outcome:
        if any(record.defers for record in crew.journal.records.values()):
            for request in self._seen.keys() & STOP_SIGNALS:
                self._request = request
                process.signals.note(request)
        if failure and (fatal := failure.status - 128) in self._seen:  # A rank had no handler.
            failure, number = None, number or fatal
        if failure or number:
            for rank in crew.processes:
                for line in how_it_ended(crew, rank, failure, number):
                    crew.add_to_log(rank, line)
            for line in what_was_lost(crew, failure):
                say(line)
        if failure and number:
            say(failure.report)
        elif failure:
            after = explain_lack_of_threads(self._job.size)
            if self._request:
                name = name_signal(self._request)
                after = f"\nomnidist: this came after {name} asked the job to stop."
            failure = replace(failure, report=failure.report + after)
        return Outcome(crew, failure, number)


def _post_request(crew: Crew, number: int) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the ranks that listen still hear of it.
        publish(crew.folder / STOP_FILE, b"%d" % number)


def _sources(job: Job) -> dict[str, object]:
    """The job's code as far as the parent knows it, with what shows a change."""
    files = [
        getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.copy().values()
    ]
    files += [os.path.join(job.directory or "", part) for part in job.command]
    paths = [os.path.normpath(file) for file in files if isinstance(file, str)]
    return {path: _stamp(path) for path in paths if path.endswith(".py")}


def _stamp(path: str) -> object:
    with contextlib.suppress(OSError, ValueError):
        return os.stat(path).st_mtime_ns
    return None
