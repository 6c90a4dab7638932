"""The processes of one attempt at a job: their start, their end, and the cause of a failure."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from omnidist.errors import LaunchError
from omnidist.launcher import janitor
from omnidist.launcher.journal import Failure, Journal
from omnidist.launcher.relay import Relay
from omnidist.system import cpus, host
from omnidist.world import network, stores
from omnidist.world.cluster import JOB_VARIABLE, LONE, Placement
from omnidist.world.lineage import OWNER_VARIABLE

_CAUSE_SECONDS = 0.5
_EXIT_SECONDS = 10


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    size: int  # on this host
    directory: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)  # on top of this process's
    max_restarts: int = 0
    stdin: int | None = None  # as for Popen; by default the ranks share ours
    relay_output: bool = False  # to sys.stdout and sys.stderr, if those have been replaced
    node: Placement = LONE  # of a launcher that started this process as one of several nodes
    run_id: str = field(default_factory=lambda: f"omnidist-{os.urandom(6).hex()}")


class Crew:
    """Call `stop` to end the processes, and `close` to remove their folder as well."""

    def __init__(self, job: Job, attempt: int = 0):
        self.job = job
        self.folder = Path(tempfile.mkdtemp(prefix=f"{job.run_id}-")).absolute()  # mode 0700
        self.journal = Journal(self.folder)
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self._attempt = attempt
        self._statuses: dict[int, int] = {}
        self._marker = f"{JOB_VARIABLE}={self.folder}" if host.LINUX else None
        self._stopped = False
        self._first_loss = 0.0
        self._relays = {
            stream: Relay(self.folder, stream)
            for stream in ("stdout", "stderr")
            if job.relay_output and Relay.is_needed(stream)
        }
        arguments = [str(os.getpid()), str(self.folder), *filter(None, [self._marker])]
        self._janitor = subprocess.Popen(
            janitor.command(*arguments),
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            # If we are a rank's subprocess, that job's janitor must leave ours to do its work.
            env={name: value for name, value in os.environ.items() if name != JOB_VARIABLE},
        )

    def start(self) -> None:
        assert self._janitor.stdin
        shared = self._environment()
        files = {stream: relay.file for stream, relay in self._relays.items()}
        for local_rank in range(self.job.size):
            rank = self.job.node.rank * self.job.size + local_rank
            own = {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local_rank)}
            try:
                self.processes[rank] = subprocess.Popen(
                    self.job.command,
                    stdin=self.job.stdin,
                    stdout=files.get("stdout"),
                    stderr=files.get("stderr"),
                    cwd=self.job.directory,
                    env=shared | own,
                    start_new_session=True,  # Ctrl-C reaches the parent alone.
                )
            except OSError as error:
                raise LaunchError(f"rank {rank} cannot start: {error}") from None
            self._janitor.stdin.write(b"%d\n" % self.processes[rank].pid)

    def poll(self) -> Failure | None:
        """If a rank has failed, stop the others and return the failure that came first."""
        self._update()
        # A rank that died without a word gave no warning, so what others recorded is its effect.
        silent = [r for r, code in self._statuses.items() if code and r not in self.journal.leaving]
        suspects = silent + self.journal.leaving
        if cause := self._first_cause(suspects):
            self.stop()
            return cause
        if not self.journal.victims:
            return None
        # Some rank has lost a peer. If that peer failed, its error may still be on its way.
        self._first_loss = self._first_loss or time.monotonic()
        if time.monotonic() < self._first_loss + _CAUSE_SECONDS:
            return None
        victim = next(iter(self.journal.victims.values()))
        killed = self.stop(spared=self.journal.exiting)
        return self._first_cause(suspects, killed) or victim

    def exited(self) -> list[int]:
        """As of the last `poll`."""
        return sorted(self._statuses)

    def succeeded(self) -> bool:
        """As of the last `poll`."""
        return len(self._statuses) == len(self.processes) and not any(self._statuses.values())

    def ask_to_stop(self, number: int) -> bool:
        """Pass a signal on to the ranks alone, if they will answer it in `should_stop`."""
        self._update()
        # One rank that hears is enough. The others would die of it until they reach that call.
        listening = self.journal.deferring - set(self._statuses)
        janitor.send([self.processes[rank].pid for rank in listening], number)
        return bool(self.journal.deferring)

    def signal_all(self, number: int) -> None:
        """Signal the ranks and their subprocesses."""
        janitor.send(self._survivors(), number)

    def stop(self, number: int = signal.SIGTERM, spared: Collection[int] = ()) -> set[int]:
        """End the ranks, by this signal at first, and their subprocesses.

        The `spared` ranks are exiting already, and get longer: their statuses may be the cause.
        Returns the ranks that had to be killed.
        """
        if self._stopped:
            return set()
        self._update()
        # After a success, a process that made its own session is meant to stay, as a server might.
        if self.succeeded() and self._marker:
            self._marker = ""
        running = {r: p.pid for r, p in self.processes.items() if r not in self._statuses}
        for rank, pid in running.items():
            if first := self._first_signal(rank, number):
                janitor.send([pid], first)
        others = [pid for pid in self._survivors() if abs(pid) not in running.values()]
        janitor.send(others, signal.SIGTERM)
        slow = {pid for rank, pid in running.items() if rank in spared}
        stubborn = janitor.finish(lambda: [p for p in self._survivors() if abs(p) not in slow])
        if slow:
            stubborn += janitor.finish(self._survivors, _EXIT_SECONDS)
        killed = set()
        for rank, process in self.processes.items():
            if process.poll() is None:
                process.kill()
            self._statuses[rank] = process.wait()
            if process.pid in map(abs, stubborn) and self._statuses[rank] == -9:
                killed.add(rank)
            if process.stdin:
                with contextlib.suppress(OSError):
                    process.stdin.close()
        self._update()
        self._stopped = True
        return killed

    def close(self) -> None:
        self.stop()
        for relay in self._relays.values():
            relay.close()
        shutil.rmtree(self.folder, ignore_errors=True)
        self._janitor.kill()
        self._janitor.wait()
        assert self._janitor.stdin
        self._janitor.stdin.close()

    def _first_signal(self, rank: int, wanted: int) -> int | None:
        if rank not in self.journal.ready or os.name != "posix":
            return signal.SIGTERM  # While it imports, it would answer Ctrl-C with a traceback.
        if wanted != signal.SIGTERM:
            return wanted
        if rank in self.journal.leaving:
            return None  # It may run its exit handlers, and its status may be the cause.
        return signal.SIGKILL if rank in self.journal.deferring else signal.SIGTERM

    def _update(self) -> None:
        for rank, process in self.processes.items():
            if rank not in self._statuses and (code := _peek(process)) is not None:
                self._statuses[rank] = code
                if code == 0:
                    with contextlib.suppress(OSError):
                        Path(stores.exit_marker(str(self.folder), rank)).touch()
        self.journal.read()  # second, since a rank writes before it exits
        for relay in self._relays.values():
            relay.pump()

    def _survivors(self) -> list[int]:
        if self._marker is None:
            self._update()  # A group with a zombie in it would count as alive.
        return janitor.survivors([process.pid for process in self.processes.values()], self._marker)

    def _first_cause(self, suspects: list[int], killed: Collection[int] = ()) -> Failure | None:
        for rank in suspects:
            if rank in self.journal.raised:
                return self.journal.raised[rank]
            if rank in killed:
                if rank in self.journal.unwinding:
                    return self.journal.unwinding[rank]
            elif rank not in self.journal.victims and (code := self._statuses.get(rank)):
                return self.journal.describe_exit(rank, code)
        return None

    def _environment(self) -> dict[str, str]:
        """The variables that torchrun gives its workers, so that other libraries find them."""
        job, node = self.job, self.job.node
        env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **os.environ}
        env.pop(OWNER_VARIABLE, None)
        env["OMP_NUM_THREADS"] = env.get("OMP_NUM_THREADS") or str(cpus.thread_share(job.size))
        return env | {
            **job.env,
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(job.size * node.size)),
            "LOCAL_WORLD_SIZE": str(job.size),
            "GROUP_RANK": str(node.rank),
            "GROUP_WORLD_SIZE": str(node.size),
            "ROLE_NAME": "default",
            "MASTER_ADDR": node.address or network.LOOPBACK,
            "MASTER_PORT": str(node.port or network.free_port()),  # One host meets in a file.
            "TORCHELASTIC_RUN_ID": job.run_id,
            "TORCHELASTIC_RESTART_COUNT": str(self._attempt),
            "TORCHELASTIC_MAX_RESTARTS": str(job.max_restarts),
            "TORCHELASTIC_USE_AGENT_STORE": "False",
            JOB_VARIABLE: str(self.folder),
        }


def _peek(process: "subprocess.Popen[bytes]") -> int | None:
    """The exit code, if any. On Linux the process stays a zombie, so that its id, by which we
    find its session, cannot pass to a stranger."""
    if not host.LINUX:
        return process.poll()
    try:
        result = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        raise LaunchError(
            "the ranks' exit statuses are lost: this process ignores SIGCHLD, or reaps children "
            "that are not its own"
        ) from None
    if result is None:
        return None
    return result.si_status if result.si_code == os.CLD_EXITED else -result.si_status
