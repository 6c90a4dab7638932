"""Joins the job (`init`), and leaves it (`shutdown`).

`joining.py` and `leaving.py` do the work. They are imported on demand, as they take a while.
"""

from __future__ import annotations

import math
import os
import sys
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING

from omnidist.cluster.roles import Role
from omnidist.errors import OmnidistError
from omnidist.runtime.process import process
from omnidist.system import cpus
from omnidist.system.arguments import check_seconds
from omnidist.system.devices import check_device
from omnidist.system.lazy import dist, import_torch, torch
from omnidist.system.settings import Settings, read_settings

if TYPE_CHECKING:
    from omnidist.runtime.bootstrap import World


def init(
    device: str | torch.device | None = None,
    *,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
) -> torch.device:
    """Join the job that a launcher described, or adopt torch.distributed's default group.

    Every rank must call it, though `fork` and the first collective do so themselves. It returns
    this rank's device. A later call changes only the `device`, if one is given. In the parent of
    `fork`, whose rank is -1 once the ranks have run, it makes that process rank 0 again.

    `backend` is the backend of torch.distributed's default group. `timeout`, in seconds, overrides
    OMNIDIST_TIMEOUT.
    """
    import_torch()  # now, so that it counts against no deadline
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend must be a string such as 'gloo', not {backend!r}")
    if backend and "nccl" in backend.lower() and not dist.is_nccl_available():
        raise ValueError(f"backend={backend!r}, but this build of torch has no NCCL; use 'gloo'")
    wanted = None if device is None else check_device(device)
    settings = read_settings(os.environ)
    if timeout is not None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        seconds = check_seconds("timeout", seconds, allows_zero=False)
        settings = replace(settings, timeout=seconds, is_timeout_set=True)
    _join(wanted, settings, backend, with_default_group=True)
    process.is_parent = False
    if (world := process.world) and world.make_default_group and not dist.is_initialized():
        make, world.make_default_group = world.make_default_group, None
        world.made_default_group = True
        make()
    return torch.device(process.device)


def shutdown() -> None:
    """Leave the job and close all groups, without waiting for the other ranks. Also runs at exit.

    Destroys torch.distributed's default group only if omnidist made it. Calling it again does
    nothing. To join the job again, call `init` on every rank.
    """
    from omnidist.runtime import leaving

    # If an exception is propagating, this rank may be killed before it prints the traceback.
    process.supervisor_link.report_exception(sys.exc_info()[1])
    process.supervisor_link.report(is_leaving=True, feeds={})
    leaving.leave("was closed by shutdown()")


def setup_distributed() -> None:
    """Lower torch's thread count to this rank's fair share of the CPUs; never raise it.

    It is local, so the other ranks need not call it. In a rank, `init` already calls it.
    """
    local_size = process.identify()[1].local_size or 1
    cpus.limit_torch_threads(
        (process.world and process.world.threads) or cpus.thread_share(local_size)
    )


def joined_world(with_default_group: bool = True) -> World:
    """Return the world, joining the job first if necessary.

    The mpi4py shim passes False, since its program may create torch's default group itself.
    """
    if process.world:
        return process.world
    if process.lone_world and not process.has_default_group():
        return process.lone_world
    raise_if_in_worker()
    if process.identify()[0] is Role.RANK and process.joined_as and not process.has_default_group():
        raise OmnidistError("This rank has called shutdown(). Call init() on every rank to go on.")
    if not process.join_lock.acquire(False):
        raise OmnidistError(
            "A collective was called while another joins the job. Call fork() or init() first."
        )
    try:
        settings = read_settings(os.environ)
        if not (with_default_group or settings.is_timeout_set):  # MPI has no deadline for joining.
            settings = replace(settings, timeout=math.inf)
        _join(None, settings, None, with_default_group)
    finally:
        process.join_lock.release()
    return joined_world()


def raise_if_in_worker() -> None:
    role, placement = process.identify()
    if role is Role.WORKER:
        raise OmnidistError(
            f"This process is a multiprocessing child of rank {placement.rank}, or a worker of its "
            "vector. It is not a rank, and cannot take part in collectives or groups. Send the "
            "value to the rank, and make the call there. If the child is importing your script, "
            "put the training under `if __name__ == '__main__':`."
        )


def _join(
    wanted: str | None, settings: Settings, backend: str | None, with_default_group: bool
) -> None:
    # Import `leaving` now too, since at exit the process may be out of descriptors.
    from omnidist.runtime import joining, leaving  # noqa: F401

    joining.join(wanted, settings, backend, with_default_group)
