"""Runs whole training commands in turns, suspending all but one at a time.

A machine's speed drifts within minutes. With turns of one second, the drift affects all commands
equally.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence

import psutil

TURN_SECONDS = 1.0


class Run:
    """A command that prints a CSV with the columns `steps` and `return_100`."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]):
        self.command, self._env = list(command), env
        self.seconds = 0.0  # the time that it has run, summed over its turns
        self.curve: list[tuple[float, int, float]] = []  # seconds, steps and return, row by row
        self.has_ended = False
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped: list[psutil.Process] = []
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._header: list[str] = []
        self._unfinished = b""

    def progress(self) -> tuple[int, float]:
        return self.curve[-1][1] if self.curve else 0, self.seconds

    def take_turn(self) -> None:
        start = time.perf_counter()
        if not self._process:
            self._process = subprocess.Popen(
                self.command, env=self._env, stdout=subprocess.PIPE, stderr=self._errors
            )
        self._send(signal.SIGCONT, self._stopped)
        pipe = self._process.stdout
        assert pipe
        while not self.has_ended and (left := start + TURN_SECONDS - time.perf_counter()) > 0:
            if select.select([pipe], [], [], left)[0]:
                data = os.read(pipe.fileno(), 1 << 16)
                self._read(data, self.seconds + time.perf_counter() - start)
                self.has_ended = not data
        if not self.has_ended:
            self._stop()
        self.seconds += time.perf_counter() - start
        if self.has_ended and self._process.wait():
            self._errors.seek(0)
            sys.exit(f"{' '.join(self.command)} failed:\n{self._errors.read()[-4000:].decode()}")

    def close(self) -> None:
        if self._process and self._process.poll() is None:
            self._send(signal.SIGKILL, self._family())
            self._process.wait()
        self._errors.close()

    def _stop(self) -> None:
        self._stopped = []
        while new := [each for each in self._family() if each not in self._stopped]:
            self._send(signal.SIGSTOP, new)  # One of them may just have started a child, so repeat.
            self._stopped += new

    def _family(self) -> list[psutil.Process]:
        assert self._process
        parent = psutil.Process(self._process.pid)
        return [parent, *parent.children(recursive=True)]

    def _send(self, number: int, processes: list[psutil.Process]) -> None:
        for each in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(number)

    def _read(self, data: bytes, seconds: float) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        for line in lines:
            cells = line.decode().strip().split(",")
            if not self._header:
                self._header = cells
            elif cells[0].isdecimal():
                row = dict(zip(self._header, cells, strict=True))
                self.curve.append((seconds, int(row["steps"]), float(row["return_100"])))


def run_in_turns(runs: Sequence[Run]) -> None:
    """Run all to their end. The one with the fewest steps goes next, which keeps them level."""
    with contextlib.ExitStack() as stack:
        for run in runs:
            stack.callback(run.close)
        while waiting := [run for run in runs if not run.has_ended]:
            min(waiting, key=Run.progress).take_turn()
