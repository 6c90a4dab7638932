"""Finds how many CPUs this process may use, and divides them among the ranks of a host."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from omnidist.system import processes
from omnidist.system.lazy import is_torch_imported, psutil, torch
from omnidist.system.settings import read_word

_OPENMP_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"
_ROOT = Path("/")  # The tests replace this with a folder that describes another machine.


def allowed() -> list[int]:
    """Return the CPUs in this process's affinity mask, as it was before OpenMP narrowed it."""
    if not processes.LINUX:
        return list(range(os.cpu_count() or 1))
    mask, places = os.sched_getaffinity(0), _openmp_places()
    return sorted(set().union(*places) if places and mask == places[0] else mask)


def group_by_core(cpus: Sequence[int]) -> list[list[int]]:
    by_core: dict[object, list[int]] = {}
    for cpu in cpus:
        siblings = _read(_ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings or cpu, []).append(cpu)
    return list(by_core.values())


def quota() -> float:
    """Return the tightest CPU quota of this process's cgroup and its ancestors, or inf."""
    least = math.inf
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # In a container `path` is the host's, so only some of its ancestors may exist here.
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = _ROOT / "sys/fs/cgroup" / controllers / ancestor
            limit = _read(folder / "cpu.max").split() or [
                _read(folder / "cpu.cfs_quota_us"),
                _read(folder / "cpu.cfs_period_us"),
            ]
            if len(limit) == 2 and all(part.isdigit() for part in limit):
                least = min(least, int(limit[0]) / int(limit[1]))
    return least


def count_usable(hardware_threads: bool = False) -> int:
    """Count the cores (or hardware threads) that the affinity mask and the quota allow."""
    cpus = allowed()
    units = len(cpus if hardware_threads else group_by_core(cpus))
    return max(1, int(min(units, quota())))


def thread_share(ranks: int, sharing_affinity: int | None = None) -> int:
    """Return how many threads each of a host's `ranks` should use. OMP_NUM_THREADS overrides it.

    `sharing_affinity` is how many of them share this rank's cores: fewer than all, if pinned.
    """
    own = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if own.isdigit() and int(own) > 0:
        return int(own)
    cores = len(group_by_core(allowed()))
    return max(1, int(min(cores / (sharing_affinity or ranks), quota() / ranks)))


def limit_torch_threads(count: int) -> None:
    if count < torch.get_num_threads():
        torch.set_num_threads(count)


def cpus_of_rank(units: Sequence[Sequence[int]], index: int, count: int) -> list[int]:
    """Return the CPUs of rank `index` of `count`. With too few `units` (cores), ranks share one."""
    each = len(units) // count
    mine = units[index * each : (index + 1) * each] if each else [units[index % len(units)]]
    return [cpu for unit in mine for cpu in unit]


def shares(count: int, hardware_threads: bool = False) -> list[list[int]]:
    """Divide the allowed CPUs among `count` ranks, in whole cores or in hardware threads."""
    units = group_by_core(allowed())
    if hardware_threads:
        units = [[cpu] for core in units for cpu in core]
    return [cpus_of_rank(units, index, count) for index in range(count)]


def bind(index: int, count: int, hardware_threads: bool) -> None:
    """Pin every thread of this process to its share of the allowed CPUs, on Linux."""
    if processes.LINUX:
        mine = shares(count, hardware_threads)[index]
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, mine)


@contextlib.contextmanager
def pinned_to(cpus: Sequence[int]) -> Iterator[None]:
    """Pin this thread in the block, so that a process that it starts inherits those CPUs."""
    with contextlib.ExitStack() as stack:
        if cpus and processes.LINUX:
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cpus)
        yield


def describe_openmp_pinning() -> str:
    """Name the CPU and the variable if OpenMP has pinned this thread to one core; else ""."""
    if not (variable := openmp_binding_variable()):
        return ""
    mask = sorted(os.sched_getaffinity(0))
    if len(group_by_core(mask)) > 1 or len(mask) == os.cpu_count():
        return ""
    return f"CPU {mask[0]}, where {variable}={os.environ[variable]} has pinned them"


def openmp_binding_variable() -> str | None:
    """Return the variable that makes OpenMP pin a process as it imports torch, if one is set."""
    if not processes.LINUX or read_word(os.environ, "OMP_PROC_BIND") == "false":
        return None
    return next((name for name in _OPENMP_BINDING_VARIABLES if os.environ.get(name)), None)


def load_openmp() -> ctypes.CDLL:
    """Return a library through which torch's own OpenMP can be called, if torch has one."""
    return ctypes.CDLL(torch._C.__file__)


def _openmp_places() -> list[set[int]]:
    """Return OpenMP's places (sets of CPUs). Importing torch pins its thread to the first place."""
    places = []
    if is_torch_imported() and openmp_binding_variable():
        with contextlib.suppress(OSError, AttributeError):  # a build without OpenMP
            openmp = load_openmp()
            for place in range(openmp.omp_get_num_places()):
                ids = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, ids)
                places.append(set(ids))
    return places


def _read(path: Path) -> str:
    try:
        return path.read_text().strip() if processes.LINUX else ""
    except OSError:
        return ""
