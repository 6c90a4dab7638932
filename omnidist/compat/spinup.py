"""Provides the functions of Spinning Up's `mpi_tools` and `mpi_pytorch`, without MPI.

Results are NumPy float32: a scalar for a scalar, and otherwise an array.
"""

import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import omnidist
from omnidist.arrays.dtypes import Value, read_value
from omnidist.arrays.modules import Target
from omnidist.calls.call import Call
from omnidist.calls.modes import eager

__all__ = [
    "broadcast",
    "mpi_avg",
    "mpi_avg_grads",
    "mpi_fork",
    "mpi_op",
    "mpi_statistics_scalar",
    "mpi_sum",
    "msg",
    "num_procs",
    "proc_id",
    "setup_pytorch_for_mpi",
    "sync_params",
]

_MPI_MODULES = "mpi4py.MPI", "omnidist.compat.mpi.MPI"
_MPI_OPS = {"SUM": "sum", "MIN": "min", "MAX": "max", "PROD": "product"}

proc_id = omnidist.get_rank
num_procs = omnidist.world_size
setup_pytorch_for_mpi = omnidist.setup_distributed


def mpi_fork(n: int, bind_to_core: bool = False) -> None:
    """Run the current command again as `n` ranks, and exit when they have finished.

    In those ranks the call returns, and the script continues. If `n` is at most 1, it starts
    nothing and returns.
    """
    if omnidist.fork(1 if isinstance(n, int) and n <= 1 else n, bind_to_core):
        sys.exit()


def msg(m: object, string: str = "") -> None:
    """Print `m` with this rank's number and the label `string`. Other ranks need not call it."""
    print(f"Message from {proc_id()}: {string} \t {m!s}\n", end="", flush=True)


@eager
def broadcast(array: NDArray[Any] | Tensor, root: int = 0) -> None:
    """Overwrite `array`, in place, with rank `root`'s. Every rank must call it."""
    if isinstance(array, Tensor):
        omnidist.broadcast(array, root)
        return
    with Call("broadcast") as call:
        root = call.check_rank("root", root)
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            raise TypeError(
                "broadcast writes into a NumPy array of plain values, or a tensor; for this "
                f"{type(array).__name__}, use omnidist.broadcast_object()"
            )
        if call.rank != root and not array.flags.writeable:
            raise ValueError("broadcast writes in place, but the array is read-only")
        call.options += f", {array.dtype} {array.shape}"
        data = call.all_gather(array.tobytes() if call.rank == root else b"")[root]
    if call.rank != root:
        array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)


def mpi_op(x: Value, op: Any) -> Any:
    """Return `x` reduced over the ranks, element by element, as NumPy float32.

    Every rank must call it; `x` is not changed. `op` is a `ReduceOp`, its lower-case name, or
    mpi4py's SUM, MIN, MAX or PROD.
    """
    for mpi in map(sys.modules.get, _MPI_MODULES):  # Only an imported MPI can have made `op`.
        if mpi and isinstance(op, mpi.Op):
            op = next((ours for name, ours in _MPI_OPS.items() if op == getattr(mpi, name)), op)
    result = omnidist.dist_op(_widened(x), op)
    return result.to(torch.complex64 if result.is_complex() else torch.float32).numpy()[()]


def mpi_sum(x: Value) -> Any:
    """Return the elementwise sum over the ranks. Every rank must call it; `x` is not changed."""
    return mpi_op(x, "sum")


def mpi_avg(x: Value) -> Any:
    """Return the elementwise mean over the ranks. Every rank must call it; `x` is not changed."""
    return mpi_op(x, "avg")


def mpi_statistics_scalar(x: Value, with_min_and_max: bool = False) -> tuple[np.float32, ...]:
    """Return `(mean, std)` of the elements of all ranks' `x`. Every rank must call it.

    With `with_min_and_max`, return `(mean, std, min, max)`.
    """
    results = omnidist.dist_statistics_scalar(x, with_min_and_max)
    return tuple(np.float32(result.item()) for result in results)


def mpi_avg_grads(module: Target) -> None:
    """Average the gradients over the ranks, in place. Every rank must call it."""
    omnidist.avg_grads(module)


def sync_params(module: Target) -> None:
    """Overwrite parameters and buffers, in place, with rank 0's. Every rank must call it."""
    omnidist.sync_params(module)


def _widened(x: Value) -> Value:
    """Convert `x` to double precision. Spinning Up lets the ranks pass different dtypes."""
    try:
        tensor = read_value(x)[0]
    except (TypeError, ValueError):
        return x  # Let the collective raise, so that it records that this rank's call failed.
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)
