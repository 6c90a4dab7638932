"""Environment variables -> a frozen Placement. Pure, but for the `inspect` it is given."""

import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from omnidist.errors import LaunchError
from omnidist.system.arguments import MAX_RANKS
from omnidist.world.slurm import Task, inspect_task

# Set by `fork`: the folder that holds the job's rendezvous and its record of failures.
JOB_VARIABLE = "_OMNIDIST_JOB"


@dataclass(frozen=True)
class Placement:
    """Where a launcher put this process. What the launcher did not say is None."""

    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int | None = 0
    local_size: int | None = 1
    node_rank: int | None = 0
    address: str | None = None  # of the store at which the ranks meet
    port: int | None = None
    job: str = ""  # tells this launch from others
    launcher_fd: int | None = None  # a socket to the launcher, which does so where `job` cannot
    one_per_node: bool = False  # so `fork` may start each node's share of the ranks
    wanted_per_node: str | None = None  # Kubeflow's wish for that share
    agent_store: bool = False  # the launcher serves the store; otherwise rank 0 does
    folder: str | None = None  # the job's, if omnidist started this process
    problem: str | None = None  # why the variables describe no group that could form


LONE = Placement()


def detect(env: Mapping[str, str], inspect: Callable[[int], Task] = inspect_task) -> Placement:
    """Never raises, since asking for the rank is always safe: joining reports a `problem`."""
    try:
        torchrun = _torchrun(env)
        if torchrun and torchrun.folder:
            return torchrun
        choice = env.get("OMNIDIST_LAUNCHER") or "auto"
        if choice not in ("auto", "slurm", "none"):
            raise LaunchError(f"OMNIDIST_LAUNCHER must be auto, slurm or none, not {choice!r}.")
        if choice == "none":
            return LONE
        placement = torchrun or _outer_launcher(env, inspect, trust_terminal=choice == "slurm")
    except LaunchError as error:
        return Placement(problem=str(error))
    return placement if placement and placement.size > 1 else LONE


def first_host(node_list: str) -> str:
    """The first name in one of Slurm's lists, such as "rack[0-3]_blade[07,09],login"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def tasks_per_node(counts: str) -> list[int]:
    """Expand Slurm's "2(x3),1"."""
    runs = [re.fullmatch(r"(\d{1,4})(?:\(x(\d{1,4})\))?", run) for run in counts.split(",")]
    if not all(runs):
        raise LaunchError(f"SLURM_STEP_TASKS_PER_NODE={counts!r} is no list of task counts.")
    return [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]


def _outer_launcher(
    env: Mapping[str, str], inspect: Callable[[int], Task], trust_terminal: bool
) -> Placement | None:
    """Launchers nest, as mpirun does within sbatch, and the innermost counts."""
    outer = _mpi(env) or _kubeflow(env) or _slurm(env, inspect, trust_terminal)
    # A single pod has WORLD_SIZE too, which counts ranks that nobody has started yet.
    if not outer or (outer.size == 1 and outer.launcher != "Kubeflow"):
        return _plain(env)
    # Some tool between the launcher and us has started several ranks for each of its tasks.
    if env.get("LOCAL_RANK") and (plain := _plain(env)) and plain.size > outer.size:
        return plain
    return outer


def _torchrun(env: Mapping[str, str]) -> Placement | None:
    job = env.get("TORCHELASTIC_RUN_ID")
    if not job or not env.get("RANK") or not env.get("WORLD_SIZE"):
        return None
    # A torchrun that one of our ranks started inherits the folder, but has its own run id.
    folder = env.get(JOB_VARIABLE, "")
    ours = job.startswith("omnidist-") and job in folder
    return Placement(
        "omnidist" if ours else "torchrun",
        *_index(env, "RANK", "WORLD_SIZE"),
        *_local_index(env, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE"),
        node_rank=_number(env, "GROUP_RANK"),
        address=env.get("MASTER_ADDR"),
        port=_port(env, "MASTER_PORT"),
        job=job,
        agent_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        folder=folder if ours else None,
    )


def _kubeflow(env: Mapping[str, str]) -> Placement | None:
    """A pod of a PyTorchJob. Its RANK and WORLD_SIZE may count different things, pods and ranks."""
    nodes = env.get("PET_NNODES")
    if not nodes:
        return None
    if nodes in ("1", "1:1"):
        return Placement("Kubeflow")
    node_rank = "PET_NODE_RANK" if env.get("PET_NODE_RANK") else "RANK"
    if ":" in nodes or not env.get(node_rank):
        raise LaunchError(
            f"PET_NNODES={nodes} describes a job whose nodes have no fixed rank. Start the script "
            "with torchrun, which reads the PET_* variables, or give each node a PET_NODE_RANK "
            "and a single number of nodes."
        )
    rank, size = _index(env, node_rank, "PET_NNODES")
    return Placement(
        "Kubeflow",
        rank,
        size,
        node_rank=rank,
        address=env.get("PET_MASTER_ADDR") or env.get("MASTER_ADDR") or None,
        port=_port(env, "PET_MASTER_PORT") or _port(env, "MASTER_PORT"),
        one_per_node=True,
        wanted_per_node=env.get("PET_NPROC_PER_NODE") or "auto",
    )


def _mpi(env: Mapping[str, str]) -> Placement | None:
    if env.get("OMPI_COMM_WORLD_SIZE"):
        names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    elif env.get("PMI_SIZE") and env.get("MPI_LOCALNRANKS"):  # srun sets PMI_SIZE too
        names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    else:
        return None
    rank, size = _index(env, *names[:2])
    local_rank, local_size = _local_index(env, names[2], names[3], names[1])
    job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid") or ""
    return Placement(
        "mpirun",
        rank,
        size,
        local_rank,
        local_size,
        node_rank=0 if local_size == size else None,
        address=env.get("MASTER_ADDR") or None,
        port=_port(env, "MASTER_PORT") or _derive_port(job),
        job=job,
        launcher_fd=None if job else _number(env, "PMI_FD"),
    )


def _slurm(
    env: Mapping[str, str], inspect: Callable[[int], Task], trust_terminal: bool
) -> Placement | None:
    """A task of srun. A batch script and an allocation's shell have SLURM_PROCID too."""
    step = env.get("SLURM_STEP_ID", "")
    if not (env.get("SLURM_STEP_NUM_TASKS") and _is_number(step) and int(step) < 0xFFFFFFF0):
        return None
    pid = _number(env, "SLURM_TASK_PID")
    task = inspect(pid) if pid else Task.UNKNOWN
    if task is Task.BATCH:
        return None  # It has the variables of the step from which it was submitted.
    if env.get("SLURM_PTY_PORT") and task is not Task.PIPED and not trust_terminal:
        return None  # `srun -n8 --pty bash` is a step of eight tasks, but only one has a shell.
    rank, size = _index(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    counts = tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE") or str(size))
    node = _number(env, "SLURM_NODEID") or 0
    if sum(counts) != size or node >= len(counts):
        raise LaunchError(
            f"SLURM_STEP_TASKS_PER_NODE={env.get('SLURM_STEP_TASKS_PER_NODE')} does not fit "
            f"SLURM_STEP_NUM_TASKS={size} and SLURM_NODEID={node}. Are they left over?"
        )
    if env.get("SLURM_GTIDS") == "0" and counts[node] > 1:
        return None  # Such a batch script again: it is the only task of its node.
    local_rank = _number(env, "SLURM_LOCALID")
    if (local_rank or 0) >= counts[node]:
        raise _misfit(env, "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE")
    job = f"{env.get('SLURM_JOB_ID')}.{step}.{env.get('SLURM_RESTART_COUNT', 0)}"
    return Placement(
        "srun",
        rank,
        size,
        local_rank,
        counts[node],
        node,
        address=env.get("MASTER_ADDR") or first_host(env.get("SLURM_STEP_NODELIST", "")) or None,
        port=_port(env, "MASTER_PORT") or _derive_port(job),
        job=job,
        one_per_node=len(counts) == size,
    )


def _derive_port(job: str) -> int:
    """The same on every rank of a job, and below the ports that Linux hands out by itself."""
    return 20000 + zlib.crc32(job.encode()) % 9000


def _plain(env: Mapping[str, str]) -> Placement | None:
    if not env.get("RANK") or not env.get("WORLD_SIZE"):
        return None
    rank, size = _index(env, "RANK", "WORLD_SIZE")
    local_rank, local_size = _number(env, "LOCAL_RANK"), _number(env, "LOCAL_WORLD_SIZE")
    if local_rank is not None:
        _index(env, "LOCAL_RANK", "WORLD_SIZE" if local_size is None else "LOCAL_WORLD_SIZE")
    if local_size is not None and not 0 < local_size <= size:
        raise _misfit(env, "LOCAL_WORLD_SIZE", "WORLD_SIZE")
    return Placement(
        "RANK and WORLD_SIZE",
        rank,
        size,
        local_rank,
        local_size,
        node_rank=_number(env, "NODE_RANK"),
        address=env.get("MASTER_ADDR") or None,
        port=_port(env, "MASTER_PORT"),
    )


def _number(env: Mapping[str, str], name: str) -> int | None:
    text = env.get(name, "").strip()
    if text and not _is_number(text):
        raise LaunchError(f"{name} must be a whole number, not {text!r}. Correct it or unset it.")
    return int(text) if text else None


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 20  # `int` refuses very long ones.


def _port(env: Mapping[str, str], name: str) -> int | None:
    port = _number(env, name)
    if port is not None and not 0 < port < 65536:
        raise LaunchError(f"{name} must be a port from 1 to 65535, not {port}.")
    return port


def _index(env: Mapping[str, str], index_name: str, size_name: str) -> tuple[int, int]:
    index, size = _number(env, index_name), _number(env, size_name)
    if index is None or size is None or index >= size:
        raise _misfit(env, index_name, size_name)
    if size > MAX_RANKS:
        raise LaunchError(f"{size_name}={size}, but omnidist runs at most {MAX_RANKS} ranks.")
    return index, size


def _local_index(
    env: Mapping[str, str], index_name: str, size_name: str, total_name: str
) -> tuple[int, int]:
    index, size = _index(env, index_name, size_name)
    if size > (_number(env, total_name) or 0):
        raise _misfit(env, size_name, total_name)
    return index, size


def _misfit(env: Mapping[str, str], *names: str) -> LaunchError:
    first, second = (f"{name}={env.get(name) or '(unset)'}" for name in names)
    return LaunchError(
        f"{first} does not fit {second}. "
        "Correct them, or unset them if they are left over from another job."
    )
