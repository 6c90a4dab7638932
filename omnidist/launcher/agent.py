"""torchrun's agent, in this process: it monitors a crew, and starts a new one after a failure.

It is extended at the points that torch documents. The stock way of starting workers would rewrite
`$` in their arguments, wait 30 s for one that ignores SIGTERM, and keep our signal handlers.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist

from omnidist.launcher.crew import Crew, Job
from omnidist.launcher.journal import Failure
from omnidist.system.signals import STOP_SIGNALS, insists
from omnidist.world.network import LOOPBACK

# torch's agent reads LOGLEVEL, which is meant for the script: it would chatter, or fail on "info".
_level = os.environ.pop("LOGLEVEL", None)
try:
    from torch.distributed.elastic.agent.server import RunResult, WorkerSpec, WorkerState
    from torch.distributed.elastic.agent.server.api import SimpleElasticAgent
    from torch.distributed.elastic.events import Event, EventSource, record
    from torch.distributed.elastic.rendezvous import api as rendezvous

    record(Event("imported", EventSource.AGENT))  # The first event makes its logger.
finally:
    if _level is not None:
        os.environ["LOGLEVEL"] = _level

_ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class Signalled(Exception):
    """The parent got a signal, and has ended the ranks."""

    def __init__(self, number: int):
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextlib.contextmanager
def run_job(
    job: Job, prepare: Callable[[Crew], object] = lambda crew: None
) -> Iterator[tuple[Crew, Failure | None]]:
    """Run the job to its end. Yields its last crew, whose folder still exists, and its failure."""
    agent = _Agent(job, prepare)
    try:
        with _handling_signals(agent):
            agent.run()
        assert agent.crew
        yield agent.crew, agent.failure
    finally:
        if agent.crew:
            agent.crew.close()


class _Agent(SimpleElasticAgent):
    def __init__(self, job: Job, prepare: Callable[[Crew], object]):
        spec = WorkerSpec(
            role="default",
            local_world_size=job.size,
            rdzv_handler=_Alone(job.run_id),
            entrypoint=job.command[0],
            max_restarts=job.max_restarts,
            monitor_interval=0.05,
        )
        super().__init__(spec)
        self.crew: Crew | None = None
        self.failure: Failure | None = None
        self.signals: list[int] = []
        self._passed_on: dict[int, float] = {}  # when each signal first was
        self._job, self._prepare = job, prepare

    def _start_workers(self, worker_group: object) -> dict[int, Any]:
        attempt = self._job.max_restarts - self._remaining_restarts
        if self.crew and self.failure:
            restart = f"omnidist: starting all ranks again ({attempt} of {self._job.max_restarts})."
            print(self.failure.report, restart, sep="\n", file=sys.stderr, flush=True)
            self.crew.close()
            self.failure = None
        self.crew = Crew(self._job, attempt)
        self._prepare(self.crew)
        self.crew.start()
        return {index: process.pid for index, process in enumerate(self.crew.processes.values())}

    def _monitor_workers(self, worker_group: object) -> RunResult:
        assert self.crew
        if not self.signals:
            self.failure = self.crew.poll()
        while self.signals:  # also one that came while a failed crew was being stopped
            self._answer(self.signals.pop(0), self.crew)
        if self.failure:
            if self._passed_on:
                self._remaining_restarts = 0  # A new crew would not know of the request to stop.
            return RunResult(WorkerState.FAILED)
        if self.crew.succeeded():
            return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(range(self._job.size)))
        return RunResult(WorkerState.HEALTHY)

    def _answer(self, number: int, crew: Crew) -> None:
        insistent = insists(number, self._passed_on)
        if number in STOP_SIGNALS and not (insistent or self.failure) and crew.ask_to_stop(number):
            self._passed_on.setdefault(number, time.monotonic())
            return
        crew.stop(number if number == signal.SIGINT else signal.SIGTERM)
        raise Signalled(number)

    def _stop_workers(self, *_: object, **__: object) -> None:
        if self.crew:
            self.crew.stop()

    _shutdown = _stop_workers

    def _construct_event(self, state: str, source: EventSource, *_: Any, **__: Any) -> Event:
        # The stock one looks up the host's name each time, which can take a DNS time-out.
        return Event(state, source)


class _Alone(rendezvous.RendezvousHandler):
    """The agent meets no other agent, so it needs no store that listens."""

    def __init__(self, run_id: str):
        self._run_id = run_id

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        nowhere = rendezvous.RendezvousStoreInfo(LOOPBACK, 0)
        return rendezvous.RendezvousInfo(dist.HashStore(), 0, 1, nowhere)

    def get_backend(self) -> str:
        return "omnidist"

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


@contextlib.contextmanager
def _handling_signals(agent: _Agent) -> Iterator[None]:
    """The ranks have sessions of their own, so the terminal's signals reach only the parent."""

    def end(number: int, frame: FrameType | None) -> None:
        agent.signals.append(number)

    def suspend(number: int, frame: FrameType | None) -> None:
        if crew := agent.crew:
            crew.signal_all(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        if crew:
            crew.signal_all(signal.SIGCONT)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for name, handler in {**dict.fromkeys(_ENDING_SIGNALS, end), "SIGTSTP": suspend}.items():
            number = getattr(signal, name, None)
            # What is ignored, as under nohup, stays ignored.
            if number and signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
