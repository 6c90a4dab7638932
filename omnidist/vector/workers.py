"""Sends requests to a vector's workers, waits for their replies, and notices deaths and hangs."""

import contextlib
import functools
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from omnidist.errors import OmnidistError, WorkerLostError, name_ranks, warn
from omnidist.launcher import reaper
from omnidist.launcher.children import Reaper, reap
from omnidist.system import cpus, processes
from omnidist.system.clock import RunningTime, back_off
from omnidist.system.limits import explain_os_error
from omnidist.system.settings import read_settings
from omnidist.system.signals import ctrl_c_deferred
from omnidist.vector import channel, codec, context
from omnidist.vector.batch import BUILDING, IDLE, Batch, Command, Failure, Reply
from omnidist.vector.cores import CoreShare
from omnidist.vector.idle_threads import pause_idle_threads
from omnidist.vector.worker_main import Address
from omnidist.vector.worker_process import Launch, WorkerProcess

_VECTOR_VARIABLE = "_OMNIDIST_VECTOR"  # marks all the processes of one vector
_SECONDS_TO_FINISH = 1  # how long `close` waits for an operation that is still running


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

    def __init__(self, batches: list[Batch], cores: CoreShare, timeout: float | None):
        self._indices = [batch.indices for batch in batches]
        self._cores, self._timeout, self._settings = cores, timeout, read_settings(os.environ)
        self._close_timeout = timeout or self._settings.grace  # Unlike a step, `close` must end.
        self._yields = cores.allows_yielding(len(batches))
        token = os.urandom(8).hex()
        self._marker = f"{_VECTOR_VARIABLE}={token}" if processes.LINUX else None
        threads = str(min(cpus.thread_share(1), max(1, cores.count // len(batches))))
        self._launch = Launch.of_caller({_VECTOR_VARIABLE: token, "OMP_NUM_THREADS": threads})
        self._setups = context.dump_batches(batches)
        self._processes: dict[int, WorkerProcess] = {}
        self._resources = contextlib.ExitStack()

    @_explaining_os_errors()
    def open(self) -> None:
        """Create the shared files, and start the reaper."""
        count, folder = len(self._setups), None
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
        self.post_step = self._all.post  # It takes the result of `encode_step`.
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

    @ctrl_c_deferred()  # Otherwise the worker could be left running, but not recorded.
    @_explaining_os_errors()
    def start(self, number: int, commands: list[Command]) -> None:
        """Start a worker, or start a lost one again, with these commands."""
        self._requests[number] = self._replies[number] = 0
        self._replies[number, channel.PROGRESS] = BUILDING
        self.post({number: pickle.dumps((self._setups[number], self.pack(commands)))})
        count, log = len(self._setups), self._logs[number]
        address = Address(
            caller=os.getpid(),
            number=number,
            workers=count,
            yields=self._yields,
            token=os.urandom(8).hex(),
            counters=self._counters.name,
            arrays=self._arrays.name,
            mailbox=self._mailboxes[number].file.name,
            log=log.name,
        )
        own_cpus = self._cores.cpus_of(number, count)
        self._processes[number] = WorkerProcess(self._launch, address, log, own_cpus)
        self._reaper.watch(self._leaders())

    def _leaders(self) -> list[int]:
        """Return the pids that are still ours. That of a killed worker may be reused."""
        return [each.pid for each in self._processes.values() if not each.is_killed]

    def pack(self, commands: list[Command]) -> bytes:
        return codec.dump_request(commands)

    def post(self, messages: dict[int, bytes]) -> None:
        """Send each of these workers its packed commands."""
        for number, message in messages.items():
            self._each[number].post(self._mailboxes[number].write(message))

    def prepare_step(self, expected_seconds: float) -> None:
        """Free the workers' cores for a step that is about to be posted."""
        pause_idle_threads(expected_seconds)

    def receive(self) -> list[Reply]:
        """Wait for all workers, and return their replies. If any is lost, return only that."""
        values = self._all.wait(self._yields)
        if values is None and (lost := self._wait_and_monitor()):
            return lost
        return [] if values == 0 else self._read_replies(self._processes)

    def _read_replies(self, numbers: Iterable[int]) -> list[Reply]:
        lengths = self._lengths.tolist()
        self._lengths.fill(0)
        return [
            codec.load_reply(self._mailboxes[number].read(lengths[number]), number)
            for number in numbers
            if lengths[number]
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
        """Have the workers close their environments, and return any errors. A worker that stays
        busy with an earlier operation is left to `end`."""
        self._wait_for(list(self._processes), _SECONDS_TO_FINISH)
        idle = [number for number in self._processes if not self._each[number].is_waiting()]
        self.post(dict.fromkeys(idle, self.pack([("close",)])))
        limit = self._close_timeout
        if late := self._wait_for(idle, limit):
            who = self._name(late[0], int(self._replies[late[0], channel.PROGRESS]))
            warn(f"{who} has not closed its environments within {limit:g} s, and is killed.")
        return self._read_replies([n for n in idle if not self._each[n].is_waiting()])

    def _wait_for(self, numbers: list[int], seconds: float) -> list[int]:
        """Wait at most this long for these workers to reply or exit. Return those that have not."""
        stopwatch, start = RunningTime(), time.monotonic()
        while True:
            late = [
                n for n in numbers if self._each[n].is_waiting() and self._processes[n].is_alive()
            ]
            if not late or stopwatch.seconds() > seconds:
                return late
            back_off(start, 0.05, shortest=0.001)

    def end(self) -> None:
        """End the workers and their descendants. Each has a second to close its environments."""
        with self._resources as stack:
            if workers := list(self._processes.values()):
                for each in workers:
                    stack.callback(reap, each.popen)
                find_all = functools.partial(reaper.survivors, self._leaders(), self._marker)
                stack.callback(lambda: reaper.kill(find_all()))  # in case of Ctrl-C
                self._requests[:, channel.HAS_ENDED] = 1
                reaper.terminate(lambda: [each.pid for each in workers if each.is_alive()])
                reaper.terminate(find_all)
