"""Provides Lightning's cluster environment and NCCL helpers. Only the former needs Lightning."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import omnidist
from omnidist.cluster.placement import Placement, no_address_error
from omnidist.runtime.process import process
from omnidist.system import processes

__all__ = ["SimpleCluster", "auto_configure_nccl", "debug_nccl", "itrace"]

P = ParamSpec("P")
T = TypeVar("T")

_ROUTES = Path("/proc/net/route")
_ROUTE_IS_UP, _ROUTE_REJECTS = 0x1, 0x200


def _cluster_environments() -> list[type]:
    """Return each Lightning package's `ClusterEnvironment`, since each accepts only its own."""
    found = []
    for package in ("lightning.fabric", "lightning_fabric"):
        with contextlib.suppress(ImportError):
            module = importlib.import_module(f"{package}.plugins.environments")
            found.append(module.ClusterEnvironment)
    return list(dict.fromkeys(found))


_BASES = _cluster_environments()


class SimpleCluster(*_BASES):  # type: ignore[misc]
    """Tells Lightning about the ranks that `fork` or a launcher has started.

    Pass it as `plugins=[SimpleCluster()]`. It starts no process and does not join the job. If
    omnidist has already created torch's default process group, Lightning uses that group. Otherwise
    Lightning creates the group, and omnidist uses it too.
    """

    def __init__(self) -> None:
        if not _BASES:
            raise ImportError("SimpleCluster needs `lightning` or `lightning-fabric`; install one")
        # Read once, so that Lightning gets the same answers after omnidist has joined the job.
        self._placement = process.identify()[1]
        if self._placement.problem:
            raise omnidist.LaunchError(self._placement.problem)
        self._ranks_per_node = self._placement.local_size or 1

    def __getstate__(self) -> dict[str, Any]:
        """Store the placement as a dict, so that a pickle does not name the private `Placement`."""
        return {**vars(self), "_placement": vars(self._placement)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["_placement"], dict):  # An older pickle holds the object itself.
            self._placement = Placement(**state["_placement"])

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        if self._placement.address:
            return self._placement.address
        if self._placement.local_size != self._placement.size:
            raise no_address_error(self._placement)
        return processes.LOOPBACK

    @functools.cached_property
    def main_port(self) -> int:
        if self._placement.size > 1 and not self._placement.port:
            raise no_address_error(self._placement)
        return self._placement.port or processes.free_port()

    @staticmethod
    def detect() -> bool:
        return omnidist.everyone().size > 1

    def world_size(self) -> int:
        return self._placement.size

    def global_rank(self) -> int:
        return self._placement.rank

    def local_rank(self) -> int:
        given = self._placement.local_rank
        return self.global_rank() % self._ranks_per_node if given is None else given

    def node_rank(self) -> int:
        given = self._placement.node_rank
        return self.global_rank() // self._ranks_per_node if given is None else given

    def set_world_size(self, size: int) -> None:
        """Do nothing, since the launcher decides the world size."""

    def set_global_rank(self, rank: int) -> None:
        """Do nothing, since the launcher decides the rank."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Raise ValueError unless the numbers match the job. Lightning divides data by them."""
        size, here = self._placement.size, self._placement.local_size
        if num_devices * num_nodes != size or (here or 0) > num_devices:
            raise ValueError(
                f"Lightning was given devices={num_devices} and num_nodes={num_nodes}, but the job "
                f"has {size} rank(s){f', {here} of them on this host' if here else ''}. Set "
                "devices to the ranks per host and num_nodes to the hosts, and start the ranks "
                "with omnidist.fork() or a launcher."
            )
        self._ranks_per_node = num_devices


def debug_nccl() -> None:
    """Set NCCL's variables to log each collective. Call it before the process group is created."""
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="COLL")


def auto_configure_nccl() -> None:
    """Turn off NCCL's InfiniBand, and make NCCL use the network interface of the default route.

    Call it before the process group is created. It sets NCCL_IB_DISABLE and NCCL_SOCKET_IFNAME,
    unless they are set already.
    """
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if interface := _default_interface():
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def itrace(f: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function to print each call's rank, arguments, and result or error."""
    name = getattr(f, "__name__", repr(f))

    @functools.wraps(f)
    def traced(*args: P.args, **kwargs: P.kwargs) -> T:
        # Format the arguments first, since the call may change them.
        arguments = [*map(repr, args), *(f"{key}={item!r}" for key, item in kwargs.items())]
        call = f"rank {omnidist.everyone().rank}: {name}({', '.join(arguments)})"
        try:
            result = f(*args, **kwargs)
        except BaseException as error:
            print(f"{call} raised {error!r}\n", end="", flush=True)
            raise
        print(f"{call} -> {result!r}\n", end="", flush=True)  # one write, so that lines stay whole
        return result

    return traced


def _default_interface() -> str | None:
    """Return the interface of the IPv4 default route that has the lowest metric."""
    try:
        rows = _ROUTES.read_text().splitlines()[1:] if processes.LINUX else []
    except OSError:
        return None
    defaults = [
        (int(metric), interface)
        for interface, _, _, flags, _, _, metric, mask, *_ in map(str.split, rows)
        if not int(mask, 16) and int(flags, 16) & (_ROUTE_IS_UP | _ROUTE_REJECTS) == _ROUTE_IS_UP
    ]
    return min(defaults)[1] if defaults else None
