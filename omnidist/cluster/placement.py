"""Defines `Placement`, a process's position in its job, and reads its parts from variables."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from omnidist.errors import LaunchError
from omnidist.system.arguments import MAX_RANKS


@dataclass(frozen=True)
class Placement:
    """Where a launcher put this process. A field is None if the launcher did not give it."""

    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int | None = 0
    local_size: int | None = 1
    node_rank: int | None = 0
    address: str | None = None  # of the store at which the ranks meet
    port: int | None = None
    job: str = ""  # an id that distinguishes this launch from others
    launcher_fd: int | None = None  # a socket to the launcher; identifies a launch with no `job`
    one_per_node: bool = False  # one process per node, which may `fork` that node's ranks
    wanted_per_node: str | None = None  # how many ranks Kubeflow asks for on each node
    agent_store: bool = False  # whether the launcher hosts the store; otherwise rank 0 does
    folder: str | None = None  # the job's folder, if omnidist started this process
    torchrun_folder: str | None = None  # the job's folder, if `fork` started this rank's torchrun
    restarts: int = 0  # how often the launcher has started this job's ranks again
    problem: str | None = None  # the error to raise on joining, if the variables are invalid
    variables: str = ""  # the variables that gave the rank and size, for error messages


LONE = Placement()


def read_placement(
    env: Mapping[str, str], rank: str, size: str, local_rank: str, local_size: str
) -> Placement:
    """Read a placement from the variables with these names. The two local ones may be unset."""
    index, total = read_index(env, rank, size)
    local, here = read_number(env, local_rank), read_number(env, local_size)
    if local is not None:
        read_index(env, local_rank, size if here is None else local_size)
    if here is not None and not 0 < here <= total:
        raise inconsistency_error(env, local_size, size)
    return Placement("", index, total, local, here, variables=format_variables(env, rank, size))


def read_index(env: Mapping[str, str], index_name: str, size_name: str) -> tuple[int, int]:
    """Read an index and a size, such as RANK and WORLD_SIZE, and check that index < size."""
    index, size = read_number(env, index_name), read_number(env, size_name)
    if index is None or size is None or index >= size:
        raise inconsistency_error(env, index_name, size_name)
    if size > MAX_RANKS:
        raise LaunchError(f"{size_name}={size}, but omnidist runs at most {MAX_RANKS} ranks.")
    return index, size


def read_port(env: Mapping[str, str], name: str) -> int | None:
    port = read_number(env, name)
    if port is not None and not 0 < port < 65536:
        raise LaunchError(f"{name} must be a port from 1 to 65535, not {port}.")
    return port


def derive_port(job: str) -> int:
    """Derive a port from the job's id, below the range that Linux assigns by itself."""
    return 20000 + zlib.crc32(job.encode()) % 9000


def read_number(env: Mapping[str, str], name: str) -> int | None:
    text = env.get(name, "").strip()
    if text and not is_number(text):
        raise LaunchError(f"{name} must be a whole number, not {text!r}. Correct it or unset it.")
    return int(text) if text else None


def is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 20  # `int` refuses very long ones.


def no_address_error(placement: Placement) -> LaunchError:
    return LaunchError(
        f"This process is rank {placement.rank} of {placement.size} (from "
        f"{placement.variables or placement.launcher}), but nothing says where the ranks meet. "
        "Set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there, on every rank. "
        "If it is not meant to be a rank, unset those variables, or set OMNIDIST_LAUNCHER=none."
    )


def inconsistency_error(env: Mapping[str, str], first: str, second: str) -> LaunchError:
    return LaunchError(
        f"{format_variables(env, first)} does not fit {format_variables(env, second)}. "
        "Correct them, or unset them if they are left over from another job."
    )


def format_variables(env: Mapping[str, str], *names: str) -> str:
    return " and ".join(f"{name}={env.get(name) or '(unset)'}" for name in names)
