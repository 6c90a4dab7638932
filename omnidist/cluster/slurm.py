"""Works out a `Placement` from Slurm's variables, some of them inherited from the submitter."""

import functools
import itertools
import os
import re
import stat
from collections.abc import Iterator, Mapping
from enum import Enum

from omnidist.cluster.placement import (
    Placement,
    derive_port,
    format_variables,
    inconsistency_error,
    is_number,
    read_index,
    read_number,
    read_port,
)
from omnidist.errors import LaunchError
from omnidist.system import processes
from omnidist.system.arguments import MAX_RANKS
from omnidist.system.lazy import psutil

_TASKS_PER_NODE = "SLURM_STEP_TASKS_PER_NODE"


class TaskKind(Enum):
    BATCH = "a batch script"
    TERMINAL = "a task of srun --pty"
    PIPED = "a task of any other srun"
    UNKNOWN = "not visible, as from inside a container"


@functools.cache
def inspect_task(pid: int) -> TaskKind:
    """Classify the process that Slurm started (SLURM_TASK_PID): this one or an ancestor."""
    if not processes.LINUX:
        return TaskKind.UNKNOWN
    try:
        title = " ".join(psutil.Process(psutil.Process(pid).ppid()).cmdline())
        if not title.startswith("slurmstepd"):  # as in "slurmstepd: [7.batch]"
            return TaskKind.UNKNOWN
        if ".batch" in title:
            return TaskKind.BATCH
        # With --pty, the first task reads from a terminal and the others from /dev/null.
        is_device = stat.S_ISCHR(os.stat(f"/proc/{pid}/fd/0").st_mode)
    except (OSError, OverflowError, psutil.Error):
        return TaskKind.UNKNOWN
    return TaskKind.TERMINAL if is_device else TaskKind.PIPED


def from_srun(env: Mapping[str, str], trust_terminal: bool) -> Placement | None:
    """Return the placement of a task of srun, or None if this process is not one.

    SLURM_PROCID does not prove that it is one: batch scripts and salloc's shell have it too.
    """
    step = env.get("SLURM_STEP_ID", "")
    if not (env.get("SLURM_STEP_NUM_TASKS") and is_number(step) and int(step) < 0xFFFFFFF0):
        return None
    pid = read_number(env, "SLURM_TASK_PID")
    task = inspect_task(pid) if pid else TaskKind.UNKNOWN
    if task is TaskKind.BATCH:
        return None  # A batch script inherits the variables of the step that submitted it.
    if env.get("SLURM_PTY_PORT") and task is not TaskKind.PIPED and not trust_terminal:
        return None  # `srun -n8 --pty bash` is a step of eight tasks, but only one has a shell.
    rank, size = read_index(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    counts = tasks_per_node(env.get(_TASKS_PER_NODE) or str(size))
    node = read_number(env, "SLURM_NODEID") or 0
    if sum(counts) != size or node >= len(counts):
        raise LaunchError(
            f"{format_variables(env, _TASKS_PER_NODE)} does not fit "
            f"SLURM_STEP_NUM_TASKS={size} and SLURM_NODEID={node}. Are they left over?"
        )
    # In a heterogeneous step the nodes' ids do not follow the order of the counts.
    here = env["SLURM_GTIDS"].split(",") if env.get("SLURM_GTIDS") else []
    is_step = 1 in counts and env.get("SLURM_TASKS_PER_NODE") == env.get(_TASKS_PER_NODE)
    if here == ["0"] and counts[node] > 1 and not is_step:
        return None  # A batch script too: it is its node's only task, yet `counts` says more.
    local_rank, local_size = read_number(env, "SLURM_LOCALID"), len(here) or counts[node]
    if (local_rank or 0) >= local_size or local_size > size:
        raise inconsistency_error(env, "SLURM_LOCALID", "SLURM_GTIDS" if here else _TASKS_PER_NODE)
    job = f"{env.get('SLURM_JOB_ID')}.{step}.{env.get('SLURM_RESTART_COUNT', 0)}"
    return Placement(
        "srun",
        rank,
        size,
        local_rank,
        local_size,
        node,
        address=env.get("MASTER_ADDR") or _node_of_rank_0(env, here),
        port=read_port(env, "MASTER_PORT") or derive_port(job),
        job=job,
        one_per_node=len(counts) == size,
        variables=format_variables(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    )


def _node_of_rank_0(env: Mapping[str, str], here: list[str]) -> str | None:
    """Return the name of the step's first node, and raise if rank 0 is evidently elsewhere."""
    nodes = list(host_names(env.get("SLURM_STEP_NODELIST", "")))
    # The step's list is sorted, but a heterogeneous job numbers its ranks component by component.
    parts = [
        env.get(f"SLURM_JOB_NODELIST_{kind}_GROUP_{index}", "")
        for index in range(min(read_number(env, "SLURM_HET_SIZE") or 0, MAX_RANKS))
        for kind in ("HET", "PACK")
    ]
    ordered = itertools.chain(*map(host_names, parts), nodes)
    first, own = next(filter(set(nodes).__contains__, ordered), None), env.get("SLURMD_NODENAME")
    # Two components may share a node, and each knows only of its own tasks there.
    is_wrong = own != first if "0" in here else own == first and not parts
    if here and own in nodes and is_wrong:
        raise LaunchError(
            f"Rank 0 of this step is not on {first}, where the ranks would meet "
            f"({format_variables(env, 'SLURM_GTIDS', 'SLURMD_NODENAME')}). Set MASTER_ADDR to "
            f"{own if '0' in here else 'the node of rank 0'} for all tasks."
        )
    return first


def host_names(node_list: str) -> Iterator[str]:
    """Expand one of Slurm's lists, such as "rack[0-3]_blade[07,09],login"."""

    def numbers(ranges: str) -> Iterator[str]:
        for low, high in re.findall(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", ranges):
            yield from (str(n).zfill(len(low)) for n in range(int(low), int(high or low) + 1))

    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", node_list):
        parts = enumerate(re.split(r"[\[\]]", entry))
        choices = [numbers(part) if index % 2 else [part] for index, part in parts]
        yield from map("".join, itertools.product(*choices))


def tasks_per_node(counts: str) -> list[int]:
    """Expand Slurm's task counts: "2(x3),1" gives [2, 2, 2, 1]."""
    runs = [re.fullmatch(r"(\d{1,4})(?:\(x(\d{1,4})\))?", run) for run in counts.split(",")]
    if not all(runs):
        raise LaunchError(f"{_TASKS_PER_NODE}={counts!r} is no list of task counts.")
    return [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]
