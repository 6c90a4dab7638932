"""Inspects this process's ancestors and siblings, for what a launcher's variables do not say."""

import contextlib
import functools
import os
import socket
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from omnidist.system import processes
from omnidist.system.lazy import psutil
from omnidist.system.shared_files import credentials

# Each launcher is identified by one of its variables, and by the programs that start its tasks.
SRUN, OPEN_MPI, HYDRA = "SLURM_TASK_PID", "OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"
_LAUNCHER_PROGRAMS = {OPEN_MPI: ("mpirun", "mpiexec", "orte", "prte"), HYDRA: ("hydra_pmi_proxy",)}

# A rank counts as exited once missing this long: it may be starting, or Linux's list may skip it.
_MISSING_SECONDS = 2


@functools.cache
def innermost_task(slurm_task: str) -> tuple[str, Mapping[str, str]]:
    """Find the nearest srun or mpirun above this process, given SLURM_TASK_PID.

    Return the variable that identifies the launcher, and the initial environment of the task that
    it started: this process or an ancestor. Both are empty if no such launcher is visible.
    """
    with contextlib.suppress(OSError, psutil.Error):
        process = psutil.Process()
        while str(process.pid) != slurm_task:
            if not (parent := process.parent()):
                return "", {}
            for launcher, programs in _LAUNCHER_PROGRAMS.items():
                if parent.name().startswith(programs) and launcher in process.environ():
                    return launcher, process.environ()
            process = parent
        return SRUN, process.environ()
    return "", {}


def pid_at_socket(fd: int | None) -> int:
    """Return the id of the process at the other end of an inherited socket, or 0."""
    if fd is not None and processes.LINUX:
        with contextlib.suppress(OSError, OverflowError):
            sock = socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_STREAM)
            with sock:
                return credentials(sock)[0]
    return 0


class SiblingProcesses:
    """Notices when another task of MPICH or Slurm on this host ends. Neither launcher tells us."""

    def __init__(self, rank: int, launcher_fd: int | None):
        self._rank, self._variable = rank, "SLURM_PROCID" if launcher_fd is None else "PMI_RANK"
        self._launcher = pid_at_socket(launcher_fd)
        if launcher_fd is None:
            with contextlib.suppress(KeyError, ValueError, OverflowError, psutil.Error):
                self._launcher = psutil.Process(int(os.environ[SRUN])).ppid()
        self._last_unsure = time.monotonic()
        self._last_seen: dict[str, float] = {}

    def exited_ranks(self, ranks: Iterable[int]) -> list[int]:
        """Return those of this host's `ranks` that have exited, leaving out any in doubt."""
        now, living = time.monotonic(), self._living_ranks()
        if str(self._rank) in living:
            self._last_seen |= dict.fromkeys(living, now)
        else:
            self._last_unsure = now
        seen = {r: max(self._last_unsure, self._last_seen.get(str(r), 0)) for r in ranks}
        return [rank for rank in seen if now - seen[rank] > _MISSING_SECONDS]

    def _living_ranks(self) -> list[str]:
        """Return the ranks of the launcher's living children, or [] if any cannot be read."""
        try:  # not psutil's `children`, which would silently omit hidden processes
            lists = (
                Path(f"/proc/{self._launcher}/task").glob("*/children") if processes.LINUX else []
            )
            tasks = [psutil.Process(int(pid)) for each in lists for pid in each.read_text().split()]
            living = [task for task in tasks if task.status() != psutil.STATUS_ZOMBIE]
            return [task.environ()[self._variable] for task in living]
        except (OSError, KeyError, psutil.Error):
            return []
