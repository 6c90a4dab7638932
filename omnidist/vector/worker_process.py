"""Starts one worker's process, describes what has become of it, and kills it."""

import json
import os
import subprocess
from collections.abc import Sequence
from typing import IO, NamedTuple

from omnidist.cluster.roles import VECTOR_WORKER_VARIABLE
from omnidist.launcher import reaper, tasks
from omnidist.launcher.children import reap
from omnidist.system import cpus, processes, signals
from omnidist.vector import worker_main


class Launch(NamedTuple):
    """Holds what the caller was like when it made the vector, so that every restart is alike."""

    command: list[str]
    directory: str
    env: dict[str, str]

    @classmethod
    def of_caller(cls, variables: dict[str, str]) -> "Launch":
        return cls(tasks.command_for(worker_main.main), os.getcwd(), {**os.environ, **variables})


class WorkerProcess:
    """Holds a worker's process. A restart makes a new one."""

    def __init__(
        self, launch: Launch, address: worker_main.Address, log: IO[bytes], own_cpus: Sequence[int]
    ):
        """Start the worker, pinned to `own_cpus`. Raises OSError."""
        self._log, self.is_killed = log, False
        log.truncate(log.seek(0))
        env = launch.env | {VECTOR_WORKER_VARIABLE: json.dumps(address)}
        self._marker = f"{VECTOR_WORKER_VARIABLE}={env[VECTOR_WORKER_VARIABLE]}"
        with cpus.pinned_to(own_cpus), signals.blocked(signals.JOB_SIGNALS):
            self.popen = subprocess.Popen(
                launch.command,
                stdin=subprocess.DEVNULL,
                cwd=launch.directory,
                env=env,
                pass_fds=address.descriptors(),
            )
        self.pid = self.popen.pid

    def is_alive(self) -> bool:
        return self.popen.poll() is None

    def describe_exit(self) -> str:
        """Say how the process has ended, with the Python stack if it has crashed."""
        dump = self._read_log()[1].partition("Extension modules:")[0]
        status, stack = self.popen.returncode, dump.replace("\n\n", "\n").rstrip()
        how = signals.describe_killing(-status) if status < 0 else f"exited with status {status}."
        return f"{how}\n{stack}" if stack else how

    def describe_state(self) -> str:
        """Return a sentence to append, which shows the stack of a running process, or ""."""
        if not (exposed := self._read_log()[0]):
            return ""
        peer = processes.LocalPeer(json.loads(exposed))
        if peer.state() == "stopped":
            return " The worker is stopped."
        frames = peer.frames()
        return "\n".join([" It is here, innermost call first:", *frames]) if frames else ""

    def kill(self) -> None:
        """Kill the process and its descendants."""
        if self.is_killed:
            return
        marker = self._marker if processes.LINUX else None
        reaper.kill(reaper.survivors([self.pid], marker))
        reap(self.popen)
        reaper.wait_or_kill(lambda: reaper.survivors([self.pid], marker))
        self.is_killed = True

    def _read_log(self) -> tuple[str, str]:
        self._log.seek(0)
        first, newline, rest = self._log.read().decode(errors="replace").partition("\n")
        return (first, rest) if newline else ("", "")
