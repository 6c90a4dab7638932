"""Starts the reaper for a set of child processes, and reaps a child."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from omnidist.cluster.detect import JOB_VARIABLE
from omnidist.launcher import reaper


class Reaper:
    """Runs `reaper.py`, which ends the watched processes and removes `folders` if we are killed."""

    def __init__(self, marker: str | None, folders: Sequence[Path], pass_fds: Sequence[int] = ()):
        """`marker` is as for `reaper.survivors`. Raises OSError."""
        arguments = str(os.getpid()), marker or "", *map(str, folders)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, *arguments],  # none of the user's code
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=pass_fds,
            start_new_session=True,
            # If we are a rank's subprocess, the outer job's reaper must not kill our reaper.
            env={name: value for name, value in os.environ.items() if name != JOB_VARIABLE},
        )

    def watch(self, leaders: Sequence[int]) -> None:
        """Name, by their leaders, the sessions or process groups that the reaper is to end."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # A signal killed the reaper as it started.
            self._process.stdin.write(" ".join(map(str, leaders)).encode() + b"\n")

    def close(self) -> None:
        reap(self._process)


def reap(process: "subprocess.Popen[bytes]") -> None:
    """Kill the process if it is still running, and collect its status."""
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)
    if process.stdin:
        with contextlib.suppress(OSError):
            process.stdin.close()
