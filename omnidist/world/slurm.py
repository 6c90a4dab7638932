"""What Slurm's variables cannot tell, since a step or job inherits those of its submitter."""

import functools
import os
import stat
from enum import Enum
from pathlib import Path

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
        parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        title = Path(f"/proc/{parent}/cmdline").read_bytes()  # "slurmstepd: [7.batch]"
        if not title.startswith(b"slurmstepd"):
            return Task.UNKNOWN
        if b".batch" in title:
            return Task.BATCH
        # With --pty, the first task reads from a terminal and the others from /dev/null.
        is_device = stat.S_ISCHR(os.stat(f"/proc/{pid}/fd/0").st_mode)
    except OSError:
        return Task.UNKNOWN
    return Task.TERMINAL if is_device else Task.PIPED
