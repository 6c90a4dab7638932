"""Sends requests to a vector's workers, waits for their replies, and notices deaths and hangs."""

import contextlib
import functools
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from omnidist.errors import UNPICKLABLE, OmnidistError, WorkerLostError, name_ranks, warn
from omnidist.launcher import reaper
from omnidist.launcher.children import Reaper, reap
from omnidist.system import cpus, processes
from omnidist.system.clock import RunningTime, back_off
from omnidist.system.limits import explain_os_error
from omnidist.system.settings import read_settings
from omnidist.vector import channel, codec
from omnidist.vector.batch import BUILDING, IDLE, Batch, Command, Failure, Reply
from omnidist.vector.cores import CoreShare
from omnidist.vector.worker_main import Address, Context
from omnidist.vector.worker_process import Launch, WorkerProcess

_VECTOR_VARIABLE = "_OMNIDIST_VECTOR"  # marks all the processes of one vector


@contextlib.contextmanager
def _explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OmnidistError(
            f"the vector's workers cannot start: {explain_os_error(error)}"
        ) from None


class Workers:
    """Runs each batch in a worker process. Call `open`, `start` each worker, and always `end`."""

    def __init__(self, batches: Sequence[Batch], cores: CoreShare, timeout: float | None):
        self._indices = [batch.indices for batch in batches]
        self._cores, self._timeout, self._settings = cores, timeout, read_settings(os.environ)
        self._yields, self._owner = cores.allows_yielding(len(batches)), os.getpid()
        token = os.urandom(8).hex()
        self._marker = f"{_VECTOR_VARIABLE}={token}" if processes.LINUX else None
        threads = str(min(cpus.thread_share(1), max(1, cores.count // len(batches))))
        self._launch = Launch.of_caller({_VECTOR_VARIABLE: token, "OMP_NUM_THREADS": threads})
        self._context = Context.of_caller()
        self._batches = [_dump(batch, "env_fns, or a variable that one uses,") for batch in batches]
        self._processes: dict[int, WorkerProcess] = {}
        self._resources = contextlib.ExitStack()

    @_explaining_os_errors()
    def open(self) -> None:
        """Create the shared files, and start the reaper."""
        count, folder = len(self._batches), None
        if not processes.has_memfd():
            folder = Path(tempfile.mkdtemp(prefix="omnidist-vector-"))
            self._resources.callback(shutil.rmtree, folder, ignore_errors=True)

        def create_file() -> IO[bytes]:
            if folder:
                descriptor, path = tempfile.mkstemp(dir=folder)
                os.close(descriptor)
            name = path if folder else processes.create_memfd("omnidist-vector")
            return self._resources.enter_context(channel.open_file(name))

        self._counters, self._arrays = create_file(), create_file()
        self._requests, self._replies, short = channel.map_counters(self._counters, count)
        self._mailboxes = [channel.Mailbox(create_file(), room) for room in short]
        self._logs = [create_file() for _ in range(count)]
        self._lengths = self._replies[:, channel.VALUE]
        self._all = channel.Endpoint(self._requests, self._replies, lead=0)
        self._each = [
            channel.Endpoint(self._requests[n : n + 1], self._replies[n : n + 1], lead=0)
            for n in range(count)
        ]
        self._reaper = Reaper(self._marker, [folder] if folder else [])
        self._resources.callback(self._reaper.close)

    @property
    def pids(self) -> list[int]:
        return [each.pid for each in self._processes.values()]

    @_explaining_os_errors()
    def allocate(self, length: int) -> Any:
        return channel.map_file(self._arrays, length)

    @_explaining_os_errors()
    def start(self, number: int, commands: list[Command]) -> None:
        """Start a worker, or start a lost one again, with these commands."""
        self._requests[number] = self._replies[number] = 0
        self._replies[number, channel.PROGRESS] = BUILDING
        self.send({number: (self._context, self._batches[number], commands)})
        files = self._counters, self._arrays, self._mailboxes[number].file, self._logs[number]
        count, names = len(self._batches), [file.name for file in files]
        address = Address(self._owner, number, count, self._yields, names, os.urandom(8).hex())
        self._processes[number] = WorkerProcess(
            self._launch, address, self._logs[number], self._cores.cpus_of(number, count)
        )
        self._reaper.watch(self._leaders())

    def _leaders(self) -> list[int]:
        """Return the pids that are still ours. That of a killed worker may be reused."""
        return [each.pid for each in self._processes.values() if not each.is_killed]

    def send(self, requests: dict[int, Any]) -> None:
        """Send each of these workers its commands, or none if any of them cannot be pickled."""
        messages = {number: _dump(each, "an argument") for number, each in requests.items()}
        for number, message in messages.items():
            self._each[number].post(self._mailboxes[number].write(message))

    def send_step(self, code: int) -> None:
        self._all.post(~code)

    def receive(self) -> list[Reply]:
        """Wait for all workers, and return their replies. If any is lost, return only that."""
        values = self._all.wait(self._yields)
        if values is None:
            return self._wait_and_monitor() or self._read_replies()
        return self._read_replies() if values else []

    def _read_replies(self) -> list[Reply]:
        lengths = self._lengths.tolist()
        self._lengths.fill(0)
        return [
            codec.load_reply(self._mailboxes[number].read(length), number)
            for number, length in enumerate(lengths)
            if length
        ]

    def _wait_and_monitor(self) -> list[Reply]:
        """Wait until all workers have replied. If some are lost, return a reply that says so."""
        stopwatches: dict[tuple[int, int], RunningTime] = {}  # by worker and progress
        has_warned = False
        while True:
            lost = []
            for number, worker in self._processes.items():
                if not self._each[number].is_waiting():
                    continue
                progress = int(self._replies[number, channel.PROGRESS])
                seconds = stopwatches.setdefault((number, progress), RunningTime()).seconds()
                if not worker.is_alive():
                    lost.append(self._lose(number, progress, worker.describe_exit()))
                elif self._timeout and seconds >= self._timeout and progress != BUILDING:
                    how = f"has not answered within timeout={self._timeout:g} s."
                    lost.append(self._lose(number, progress, how + worker.describe_state()))
                elif seconds >= self._settings.stall_warning and not has_warned:
                    has_warned = True
                    who = self._name(number, progress)
                    warn(f"{who} has not answered for {seconds:.0f} s.{worker.describe_state()}")
            if lost:
                return [Reply({}, (), [], lost)]
            if self._all.wait(False) is not None:
                return []

    def _name(self, number: int, progress: int) -> str:
        doing = {IDLE: "", BUILDING: ", while it was starting,"}.get(progress)
        if doing is None:
            doing = f", while it ran environment {progress},"
        envs = name_ranks(self._indices[number], "environment")
        return f"the worker of {envs} (pid {self._processes[number].pid}){doing}"

    def _lose(self, number: int, progress: int, how: str) -> Failure:
        self._processes[number].kill()
        self._reaper.watch(self._leaders())
        error = WorkerLostError(f"{self._name(number, progress)} {how}")
        return Failure(self._indices[number], error, needs_restart=True, is_worker_lost=True)

    def close_envs(self) -> list[Reply]:
        """Have the idle workers close their environments, and wait for that. Return any errors."""
        idle = [number for number in self._processes if not self._each[number].is_waiting()]
        self.send({number: [("close",)] for number in idle})
        limit, stopwatch, start = (
            self._timeout or self._settings.grace,
            RunningTime(),
            time.monotonic(),
        )
        while late := [
            n for n in idle if self._each[n].is_waiting() and self._processes[n].is_alive()
        ]:
            if stopwatch.seconds() > limit:
                who = self._name(late[0], int(self._replies[late[0], channel.PROGRESS]))
                warn(f"{who} has not closed its environments within {limit:g} s, and is killed.")
                break
            back_off(start, 0.05, shortest=0.001)
        for number, endpoint in enumerate(self._each):
            if number not in idle or endpoint.is_waiting():
                self._lengths[number] = 0  # Any reply there is to an earlier request.
        return self._read_replies()

    def end(self) -> None:
        """End the workers and their descendants. Each has a second to close its environments."""
        if os.getpid() != self._owner:  # A forked child has only a copy of the vector.
            return
        with self._resources:
            if workers := list(self._processes.values()):
                self._requests[:, channel.PROGRESS] = 1
                _terminate(lambda: [each.pid for each in workers if each.is_alive()])
                _terminate(functools.partial(reaper.survivors, self._leaders(), self._marker))
                for each in workers:
                    reap(each.popen)


def _terminate(find: Callable[[], list[int]]) -> None:
    if reaper.send_signal(find(), signal.SIGTERM):
        reaper.wait_or_kill(find)


def _dump(request: object, what: str) -> bytes:
    try:
        return codec.dump_request(request)
    except UNPICKLABLE as error:
        raise TypeError(f"{what} cannot be pickled for the workers: {error}") from error
