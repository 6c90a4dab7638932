"""omnidist's collectives done with gloo or MPI, each written as a careful user would write it."""

import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.timing import Step


@functools.cache
def mpi() -> Any:
    from mpi4py import MPI  # Importing it initialises MPI, which the parent must not do.

    return MPI


def gradients(model: nn.Module) -> list[Tensor]:
    return [param.grad for param in model.parameters() if param.grad is not None]


def gloo_per_parameter(model: nn.Module) -> Step:
    """Average with one gloo call for each gradient, as OmniSafe does."""
    size = dist.get_world_size()

    def step() -> None:
        for grad in gradients(model):
            dist.all_reduce(grad)
            grad.div_(size)

    return step


def mpi_per_parameter(model: nn.Module) -> Step:
    """Average with one MPI call for each gradient, into a new array, as Spinning Up does."""
    world = mpi().COMM_WORLD

    def step() -> None:
        for grad in gradients(model):
            array = grad.numpy()
            total = np.zeros_like(array)
            world.Allreduce(array, total)
            array[:] = total / world.size

    return step


def in_place_mean(tensor: Tensor, library: str) -> Step:
    """Sum with one call of "gloo" or "mpi". Then multiply by 1/size, which beats dividing."""
    array, share = tensor.numpy(), np.array(1 / dist.get_world_size(), np.float32)
    if library == "mpi":
        add_up = functools.partial(mpi().COMM_WORLD.Allreduce, mpi().IN_PLACE, array)
    else:
        add_up = functools.partial(dist.all_reduce, tensor)
    multiply = np.multiply

    def step() -> None:
        add_up()
        multiply(array, share, array)

    return step


def mpi_mean_by_second_buffer(tensor: Tensor) -> Step:
    """Sum into a second, preallocated buffer, and write the mean back into `tensor`."""
    array, share = tensor.numpy(), np.array(1 / dist.get_world_size(), np.float32)
    total, add_up, multiply = np.zeros_like(array), mpi().COMM_WORLD.Allreduce, np.multiply

    def step() -> None:
        add_up(array, total)
        multiply(total, share, array)

    return step


def fused(model: nn.Module, library: str) -> Step:
    """Average all gradients in one call. The flat buffer and the parameter list are made once."""
    params = list(model.parameters())
    flat = torch.empty(sum(param.numel() for param in params))
    views = [
        v.view_as(p) for v, p in zip(flat.split([p.numel() for p in params]), params, strict=True)
    ]
    average = in_place_mean(flat, library)

    def step() -> None:
        grads: Any = [param.grad for param in params]
        torch._foreach_copy_(views, grads)
        average()
        torch._foreach_copy_(grads, views)

    return step


def mpi_reduce(library: Any, value: Any, op: Any) -> Any:
    """Reduce a number or a list through a float32 array, as Spinning Up does."""
    scalar = np.isscalar(value)
    array = np.asarray([value] if scalar else value, dtype=np.float32)
    result = np.zeros_like(array)
    library.COMM_WORLD.Allreduce(array, result, op)
    return result[0] if scalar else result


def mpi_mean(value: float) -> Any:
    library = mpi()
    return mpi_reduce(library, value, library.SUM) / library.COMM_WORLD.Get_size()


def mpi_statistics(values: Any, with_min_and_max: bool = True) -> tuple[Any, ...]:
    """Reduce as Spinning Up does: the sum and count, then the squares, the min and the max."""
    library, x = mpi(), np.array(values, dtype=np.float32)
    total, count = mpi_reduce(library, [np.sum(x), len(x)], library.SUM)
    mean = total / count
    std = np.sqrt(mpi_reduce(library, np.sum((x - mean) ** 2), library.SUM) / count)
    if not with_min_and_max:
        return mean, std
    low = mpi_reduce(library, np.min(x), library.MIN)
    return mean, std, low, mpi_reduce(library, np.max(x), library.MAX)


def gloo_reduce(value: Any, op: Any = dist.ReduceOp.SUM) -> Tensor:
    tensor = torch.tensor(value, dtype=torch.float32)
    dist.all_reduce(tensor, op)
    return tensor


def gloo_mean(value: float) -> Tensor:
    return gloo_reduce(value) / dist.get_world_size()


def gloo_statistics(values: Any, with_min_and_max: bool = True) -> tuple[Any, ...]:
    total, count = gloo_reduce([values.sum(), len(values)]).tolist()
    mean = total / count
    std = (gloo_reduce(((values - mean) ** 2).sum()) / count).sqrt()
    if not with_min_and_max:
        return mean, std
    low = gloo_reduce(values.min(), dist.ReduceOp.MIN)
    return mean, std, low, gloo_reduce(values.max(), dist.ReduceOp.MAX)
