"""Works out this process's `Placement` from the environment variables that launchers set."""

from collections.abc import Mapping, MutableMapping
from dataclasses import replace

from omnidist.cluster.placement import (
    LONE,
    Placement,
    derive_port,
    format_variables,
    read_index,
    read_number,
    read_placement,
    read_port,
)
from omnidist.cluster.process_tree import HYDRA, OPEN_MPI, SRUN, innermost_task
from omnidist.cluster.slurm import from_srun
from omnidist.errors import LaunchError
from omnidist.system.settings import read_word

# Set by `fork`: the job's temporary folder.
JOB_VARIABLE = "_OMNIDIST_JOB"
# Not empty in the ranks of a torchrun that `fork` has started.
TORCHRUN_VARIABLE = "_OMNIDIST_TORCHRUN"
# What `export` has set, as "NAME=value" for each.
_EXPORTED_VARIABLE = "_OMNIDIST_EXPORTED"
_TORCHRUN = "TORCHELASTIC_RUN_ID"
# Together these identify one rank of one torchrun.
_TORCHRUN_RANK_VARIABLES = _TORCHRUN, "TORCHELASTIC_ERROR_FILE", "RANK", "WORLD_SIZE"


def detect(env: Mapping[str, str]) -> Placement:
    """Return the placement that `env` describes.

    Asking for the rank must never raise, so an error is stored in `problem` and raised on joining.
    """
    if stale := _exported_names(env) + _inherited_names(env):
        env = {name: value for name, value in env.items() if name not in stale}
    try:
        if _job_folder(env) and (ours := _from_torchrun(env)):
            return ours
        choice = read_word(env, "OMNIDIST_LAUNCHER") or "auto"
        if choice not in ("auto", "slurm", "none"):
            raise LaunchError(f"OMNIDIST_LAUNCHER must be auto, slurm or none, not {choice!r}.")
        if choice == "none":
            return LONE
        placement = _from_torchrun(env) or _from_other_launcher(env, choice == "slurm")
    except LaunchError as error:
        return Placement(problem=str(error))
    # A single rank is a lone process, which may fork, unless `fork` has started its torchrun.
    return placement if placement and (placement.size > 1 or placement.torchrun_folder) else LONE


def export(env: MutableMapping[str, str], values: Mapping[str, str]) -> None:
    """Set those of the variables that are unset, for other libraries to read.

    They are recorded as ours, so that they cannot mislead a job that this one starts or submits.
    """
    for name, text in values.items():
        if not env.get(name):
            env[name] = text
            env[_EXPORTED_VARIABLE] = f"{env.get(_EXPORTED_VARIABLE, '')} {name}={text}"


def unset_stale_variables(env: MutableMapping[str, str]) -> None:
    """Unset the variables that `detect` ignores: an outer launcher's, and those from `export`."""
    for name in *_exported_names(env), *_inherited_names(env), _EXPORTED_VARIABLE:
        env.pop(name, None)


def _exported_names(env: Mapping[str, str]) -> list[str]:
    pairs = (pair.partition("=") for pair in env.get(_EXPORTED_VARIABLE, "").split())
    # A launcher that sets RANK has set these two again, perhaps to the values that we exported.
    set_again = ("MASTER_ADDR", "LOCAL_RANK") if "RANK" in env else ()
    return [name for name, _, text in pairs if env.get(name) == text and name not in set_again]


def _inherited_names(env: Mapping[str, str]) -> list[str]:
    """Return the outer launchers' variables that an inner srun or mpirun has passed on to us."""
    if sum(name in env for name in (_TORCHRUN, OPEN_MPI, HYDRA, SRUN)) < 2:
        return []
    launcher, initial_env = innermost_task(env.get(SRUN, ""))
    stale = [name for name in (OPEN_MPI, HYDRA) if name != launcher and name in initial_env]
    if _TORCHRUN in initial_env and all(
        env.get(name) == initial_env.get(name) for name in _TORCHRUN_RANK_VARIABLES
    ):
        names = [*_TORCHRUN_RANK_VARIABLES, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"]
        names += ["MASTER_ADDR"] if launcher == SRUN else []  # mpirun offers no other address.
        stale += [name for name in names if env.get(name) == initial_env.get(name)]
    return stale


def _from_other_launcher(env: Mapping[str, str], trust_terminal: bool) -> Placement | None:
    """Try every launcher but torchrun. Of nested ones, as mpirun in sbatch, take the innermost."""
    outer = _from_mpirun(env) or _from_kubeflow(env) or from_srun(env, trust_terminal)
    # In a Kubeflow job of one pod, ignore WORLD_SIZE: it counts ranks that are not started yet.
    if not outer or (outer.size == 1 and outer.launcher != "Kubeflow"):
        return _from_rank_and_world_size(env) or (None if outer else _from_pals(env))
    # Some tool between the launcher and us may have started several ranks for each of its tasks.
    plain = _from_rank_and_world_size(env) if env.get("LOCAL_RANK") else None
    return plain if plain and plain.size > outer.size else outer


def _job_folder(env: Mapping[str, str]) -> str | None:
    """Return the job's folder, if omnidist's own launcher started this process.

    A torchrun that one of our ranks starts inherits the folder, but sets its own job id.
    """
    job, folder = env.get(_TORCHRUN, ""), env.get(JOB_VARIABLE, "")
    return folder if job.startswith("omnidist-") and job in folder else None


def _from_torchrun(env: Mapping[str, str]) -> Placement | None:
    """Read the variables of torchrun, which omnidist's own launcher sets too."""
    job, folder = env.get(_TORCHRUN), _job_folder(env)
    if not job or not env.get("RANK") or not env.get("WORLD_SIZE"):
        return None
    return replace(
        read_placement(env, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        launcher="omnidist" if folder else "torchrun",
        node_rank=read_number(env, "GROUP_RANK"),
        address=env.get("MASTER_ADDR"),
        port=read_port(env, "MASTER_PORT"),
        job=job,
        agent_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        folder=folder,
        torchrun_folder=env.get(JOB_VARIABLE) if env.get(TORCHRUN_VARIABLE) else None,
        restarts=read_number(env, "TORCHELASTIC_RESTART_COUNT") or 0,
    )


def _from_kubeflow(env: Mapping[str, str]) -> Placement | None:
    """Read a PyTorchJob's variables. There RANK may count pods while WORLD_SIZE counts ranks."""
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
    rank, size = read_index(env, node_rank, "PET_NNODES")
    return Placement(
        "Kubeflow",
        rank,
        size,
        node_rank=rank,
        address=_read_address(env, "PET_MASTER_ADDR") or _read_address(env, "MASTER_ADDR"),
        port=read_port(env, "PET_MASTER_PORT") or read_port(env, "MASTER_PORT"),
        one_per_node=True,
        wanted_per_node=env.get("PET_NPROC_PER_NODE") or "auto",
        variables=format_variables(env, node_rank, "PET_NNODES"),
    )


def _from_mpirun(env: Mapping[str, str]) -> Placement | None:
    if env.get(OPEN_MPI):
        names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
        job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid") or ""
        return _mpi_placement(env, names, job)
    if env.get("PMI_SIZE") and env.get(HYDRA):  # srun sets PMI_SIZE too
        return _mpi_placement(env, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", HYDRA], "")
    return None


def _from_pals(env: Mapping[str, str]) -> Placement | None:
    """Read the variables of PALS, the mpiexec of HPE Cray machines."""
    if env.get("SLURM_STEP_NUM_TASKS"):  # Slurm imitates PALS there, even for `srun --pty`.
        return None
    if env.get("PMI_SIZE") and env.get("PMI_LOCAL_RANK"):
        names = ["PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"]
        return _mpi_placement(env, names, env.get("PALS_APID", ""))
    if env.get("PALS_RANKID") and env.get("WORLD_SIZE"):
        names = ["PALS_RANKID", "WORLD_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"]
        return _mpi_placement(env, names, env.get("PALS_APID", ""))
    if read_number(env, "PALS_RANKID") or (read_number(env, "PALS_LOCAL_SIZE") or 0) > 1:
        raise LaunchError(
            f"{format_variables(env, 'PALS_RANKID')}, but PALS does not say how many ranks there "
            "are. Set WORLD_SIZE to that number; or, for independent runs, OMNIDIST_LAUNCHER=none."
        )
    return None


def _mpi_placement(env: Mapping[str, str], names: list[str], job: str) -> Placement:
    placement = read_placement(env, *names)
    return replace(
        placement,
        launcher="mpirun",
        node_rank=0 if placement.local_size == placement.size else None,
        address=env.get("MASTER_ADDR") or None,
        port=read_port(env, "MASTER_PORT") or derive_port(job),
        job=job,
        launcher_fd=None if job else read_number(env, "PMI_FD"),
    )


def _from_rank_and_world_size(env: Mapping[str, str]) -> Placement | None:
    if not env.get("RANK") or not env.get("WORLD_SIZE"):
        return None
    return replace(
        read_placement(env, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        launcher="RANK and WORLD_SIZE",
        node_rank=read_number(env, "NODE_RANK"),
        address=_read_address(env, "MASTER_ADDR"),
        port=read_port(env, "MASTER_PORT"),
    )


def _read_address(env: Mapping[str, str], name: str) -> str | None:
    """Read an address. If old Kubeflow gives the master pod localhost, return the pod's name."""
    pod = env.get("HOSTNAME", "") if env.get("KUBERNETES_SERVICE_HOST") else ""
    is_master_pod = env.get(name) == "localhost" and pod.endswith("-master-0")
    return pod if is_master_pod else env.get(name) or None
