"""Environment variables -> a frozen Placement. Pure, but for the functions that it is given."""

import itertools
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace

from omnidist.errors import LaunchError
from omnidist.system.arguments import MAX_RANKS
from omnidist.world.relatives import HYDRA, OPEN_MPI, SRUN, innermost_task
from omnidist.world.slurm import Task, inspect_task

# Set by `fork`: the folder that holds the job's rendezvous and its record of failures.
JOB_VARIABLE = "_OMNIDIST_JOB"
# What `export` has set, as "NAME=value" for each.
_EXPORTED_VARIABLE = "_OMNIDIST_EXPORTED"
_COUNTS = "SLURM_STEP_TASKS_PER_NODE"
_TORCHRUN = "TORCHELASTIC_RUN_ID"
_WORKER = _TORCHRUN, "TORCHELASTIC_ERROR_FILE", "RANK", "WORLD_SIZE"  # tell its workers apart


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
    variables: str = ""  # those that gave the rank and size, for messages


LONE = Placement()


def detect(
    env: Mapping[str, str],
    inspect: Callable[[int], Task] = inspect_task,
    innermost: Callable[[str], tuple[str, Mapping[str, str]]] = innermost_task,
) -> Placement:
    """Never raises, since asking for the rank is always safe: joining reports a `problem`."""
    if stale := _exported(env) + _inherited(env, innermost):
        env = {name: value for name, value in env.items() if name not in stale}
    try:
        if _job_folder(env) and (ours := _torchrun(env)):
            return ours
        choice = env.get("OMNIDIST_LAUNCHER") or "auto"
        if choice not in ("auto", "slurm", "none"):
            raise LaunchError(f"OMNIDIST_LAUNCHER must be auto, slurm or none, not {choice!r}.")
        if choice == "none":
            return LONE
        placement = _torchrun(env) or _outer_launcher(env, inspect, choice == "slurm")
    except LaunchError as error:
        return Placement(problem=str(error))
    return placement if placement and placement.size > 1 else LONE


def export(env: MutableMapping[str, str], values: Mapping[str, str]) -> None:
    """Set those that are unset, for other libraries. They are marked as ours, so that they cannot
    mislead a job that this one starts or submits."""
    for name, text in values.items():
        if not env.get(name):
            env[name] = text
            env[_EXPORTED_VARIABLE] = f"{env.get(_EXPORTED_VARIABLE, '')} {name}={text}"


def withdraw(env: MutableMapping[str, str]) -> None:
    """Unset what `detect` passes over: an outer launcher's variables, and what was exported."""
    for name in *_exported(env), *_inherited(env, innermost_task), _EXPORTED_VARIABLE:
        env.pop(name, None)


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
    """Expand Slurm's "2(x3),1"."""
    runs = [re.fullmatch(r"(\d{1,4})(?:\(x(\d{1,4})\))?", run) for run in counts.split(",")]
    if not all(runs):
        raise LaunchError(f"{_COUNTS}={counts!r} is no list of task counts.")
    return [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]


def _exported(env: Mapping[str, str]) -> list[str]:
    pairs = (pair.partition("=") for pair in env.get(_EXPORTED_VARIABLE, "").split())
    anew = ("MASTER_ADDR", "LOCAL_RANK") if "RANK" in env else ()  # perhaps to the same values
    return [name for name, _, text in pairs if env.get(name) == text and name not in anew]


def _inherited(
    env: Mapping[str, str], innermost: Callable[[str], tuple[str, Mapping[str, str]]]
) -> list[str]:
    """The variables of outer launchers, which srun and mpirun pass on to their own tasks."""
    if sum(name in env for name in (_TORCHRUN, OPEN_MPI, HYDRA, SRUN)) < 2:
        return []
    launcher, at_birth = innermost(env.get(SRUN, ""))
    stale = [name for name in (OPEN_MPI, HYDRA) if name != launcher and name in at_birth]
    if _TORCHRUN in at_birth and all(env.get(name) == at_birth.get(name) for name in _WORKER):
        names = [*_WORKER, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"]
        names += ["MASTER_ADDR"] if launcher == SRUN else []  # mpirun's tasks have no other.
        stale += [name for name in names if env.get(name) == at_birth.get(name)]
    return stale


def _outer_launcher(
    env: Mapping[str, str], inspect: Callable[[int], Task], trust_terminal: bool
) -> Placement | None:
    """Launchers nest, as mpirun does within sbatch, and the innermost counts."""
    outer = _mpi(env) or _kubeflow(env) or _slurm(env, inspect, trust_terminal)
    # A single pod has WORLD_SIZE too, which counts ranks that nobody has started yet.
    if not outer or (outer.size == 1 and outer.launcher != "Kubeflow"):
        return _plain(env) or (None if outer else _pals(env))
    # Some tool between the launcher and us has started several ranks for each of its tasks.
    if env.get("LOCAL_RANK") and (plain := _plain(env)) and plain.size > outer.size:
        return plain
    return outer


def _job_folder(env: Mapping[str, str]) -> str | None:
    """A torchrun that one of our ranks started inherits the folder, but has its own run id."""
    job, folder = env.get(_TORCHRUN, ""), env.get(JOB_VARIABLE, "")
    return folder if job.startswith("omnidist-") and job in folder else None


def _torchrun(env: Mapping[str, str]) -> Placement | None:
    job, folder = env.get(_TORCHRUN), _job_folder(env)
    if not job or not env.get("RANK") or not env.get("WORLD_SIZE"):
        return None
    return replace(
        _place(env, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        launcher="omnidist" if folder else "torchrun",
        node_rank=_number(env, "GROUP_RANK"),
        address=env.get("MASTER_ADDR"),
        port=_port(env, "MASTER_PORT"),
        job=job,
        agent_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        folder=folder,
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
        address=_address(env, "PET_MASTER_ADDR") or _address(env, "MASTER_ADDR"),
        port=_port(env, "PET_MASTER_PORT") or _port(env, "MASTER_PORT"),
        one_per_node=True,
        wanted_per_node=env.get("PET_NPROC_PER_NODE") or "auto",
        variables=_show(env, node_rank, "PET_NNODES"),
    )


def _mpi(env: Mapping[str, str]) -> Placement | None:
    if env.get(OPEN_MPI):
        names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
        job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid") or ""
        return _mpi_task(env, names, job)
    if env.get("PMI_SIZE") and env.get(HYDRA):  # srun sets PMI_SIZE too
        return _mpi_task(env, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", HYDRA], "")
    return None


def _pals(env: Mapping[str, str]) -> Placement | None:
    """The mpiexec of HPE Cray machines. Slurm imitates it there, also in a step that is no job."""
    if env.get("SLURM_STEP_NUM_TASKS"):
        return None
    if env.get("PMI_SIZE") and env.get("PMI_LOCAL_RANK"):
        names = ["PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"]
        return _mpi_task(env, names, env.get("PALS_APID", ""))
    if env.get("PALS_RANKID") and env.get("WORLD_SIZE"):
        names = ["PALS_RANKID", "WORLD_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"]
        return _mpi_task(env, names, env.get("PALS_APID", ""))
    if _number(env, "PALS_RANKID") or (_number(env, "PALS_LOCAL_SIZE") or 0) > 1:
        raise LaunchError(
            f"{_show(env, 'PALS_RANKID')}, but PALS does not say how many ranks there are. Set "
            "WORLD_SIZE to that number; or, for independent runs, OMNIDIST_LAUNCHER=none."
        )
    return None


def _mpi_task(env: Mapping[str, str], names: list[str], job: str) -> Placement:
    place = _place(env, *names)
    return replace(
        place,
        launcher="mpirun",
        node_rank=0 if place.local_size == place.size else None,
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
    counts = tasks_per_node(env.get(_COUNTS) or str(size))
    node = _number(env, "SLURM_NODEID") or 0
    if sum(counts) != size or node >= len(counts):
        raise LaunchError(
            f"{_show(env, _COUNTS)} does not fit "
            f"SLURM_STEP_NUM_TASKS={size} and SLURM_NODEID={node}. Are they left over?"
        )
    # In a heterogeneous step the nodes' ids do not follow the order of the counts.
    here = env["SLURM_GTIDS"].split(",") if env.get("SLURM_GTIDS") else []
    is_step = 1 in counts and env.get("SLURM_TASKS_PER_NODE") == env.get(_COUNTS)
    if here == ["0"] and counts[node] > 1 and not is_step:
        return None  # Such a batch script again: it is the only task of its node.
    local_rank, local_size = _number(env, "SLURM_LOCALID"), len(here) or counts[node]
    if (local_rank or 0) >= local_size or local_size > size:
        raise _misfit(env, "SLURM_LOCALID", "SLURM_GTIDS" if here else _COUNTS)
    job = f"{env.get('SLURM_JOB_ID')}.{step}.{env.get('SLURM_RESTART_COUNT', 0)}"
    return Placement(
        "srun",
        rank,
        size,
        local_rank,
        local_size,
        node,
        address=env.get("MASTER_ADDR") or _node_of_rank_0(env, here),
        port=_port(env, "MASTER_PORT") or _derive_port(job),
        job=job,
        one_per_node=len(counts) == size,
        variables=_show(env, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    )


def _node_of_rank_0(env: Mapping[str, str], here: list[str]) -> str | None:
    """The step's first; but its list is sorted, while a heterogeneous job goes by components."""
    nodes = list(host_names(env.get("SLURM_STEP_NODELIST", "")))
    parts = [
        env.get(f"SLURM_JOB_NODELIST_{kind}_GROUP_{index}", "")
        for index in range(min(_number(env, "SLURM_HET_SIZE") or 0, MAX_RANKS))
        for kind in ("HET", "PACK")
    ]
    ordered = itertools.chain(*map(host_names, parts), nodes)
    first, own = next(filter(set(nodes).__contains__, ordered), None), env.get("SLURMD_NODENAME")
    # Two components may share a node, and each knows only of its own tasks there.
    is_wrong = own != first if "0" in here else own == first and not parts
    if here and own in nodes and is_wrong:
        raise LaunchError(
            f"Rank 0 of this step is not on {first}, where the ranks would meet "
            f"({_show(env, 'SLURM_GTIDS', 'SLURMD_NODENAME')}). Set MASTER_ADDR to "
            f"{own if '0' in here else 'the node of rank 0'} for all tasks."
        )
    return first


def _derive_port(job: str) -> int:
    """The same on every rank of a job, and below the ports that Linux hands out by itself."""
    return 20000 + zlib.crc32(job.encode()) % 9000


def _plain(env: Mapping[str, str]) -> Placement | None:
    if not env.get("RANK") or not env.get("WORLD_SIZE"):
        return None
    return replace(
        _place(env, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        launcher="RANK and WORLD_SIZE",
        node_rank=_number(env, "NODE_RANK"),
        address=_address(env, "MASTER_ADDR"),
        port=_port(env, "MASTER_PORT"),
    )


def _address(env: Mapping[str, str], name: str) -> str | None:
    """Older Kubeflow operators give the master pod localhost, and the others that pod's name."""
    pod = env.get("HOSTNAME", "") if env.get("KUBERNETES_SERVICE_HOST") else ""
    is_master_pod = env.get(name) == "localhost" and pod.endswith("-master-0")
    return pod if is_master_pod else env.get(name) or None


def _place(
    env: Mapping[str, str], rank: str, size: str, local_rank: str, local_size: str
) -> Placement:
    """From the variables of these names. The local ones may be unset."""
    index, total = _index(env, rank, size)
    local, here = _number(env, local_rank), _number(env, local_size)
    if local is not None:
        _index(env, local_rank, size if here is None else local_size)
    if here is not None and not 0 < here <= total:
        raise _misfit(env, local_size, size)
    return Placement("", index, total, local, here, variables=_show(env, rank, size))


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


def _misfit(env: Mapping[str, str], first: str, second: str) -> LaunchError:
    return LaunchError(
        f"{_show(env, first)} does not fit {_show(env, second)}. "
        "Correct them, or unset them if they are left over from another job."
    )


def _show(env: Mapping[str, str], *names: str) -> str:
    return " and ".join(f"{name}={env.get(name) or '(unset)'}" for name in names)
