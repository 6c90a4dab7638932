"""What Slurm's variables cannot tell, since a step or job inherits those of its submitter."""

import functools
import os
import stat
from enum import Enum

import psutil

from omnidist.system import host


class Task(Enum):
    BATCH = "a batch script"
    TERMINAL = "a task of srun --pty"
    PIPED = "a task of any other srun"
    UNKNOWN = "out of sight, as from a container"


@functools.cache
def inspect_task(pid: int) -> Task:
    """Look at the process that Slurm started: this one or an ancestor, named by SLURM_TASK_PID."""
    if not host.LINUX:
        return Task.UNKNOWN
    try:
        title = " ".join(psutil.Process(psutil.Process(pid).ppid()).cmdline())
        if not title.startswith("slurmstepd"):  # as in "slurmstepd: [7.batch]"
            return Task.UNKNOWN
        if ".batch" in title:
            return Task.BATCH
        # With --pty, the first task reads from a terminal and the others from /dev/null.
        is_device = stat.S_ISCHR(os.stat(f"/proc/{pid}/fd/0").st_mode)
    except (OSError, OverflowError, psutil.Error):
        return Task.UNKNOWN
    return Task.TERMINAL if is_device else Task.PIPED
