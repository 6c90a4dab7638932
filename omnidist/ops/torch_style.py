"""torch.distributed's collectives, with its signatures, over omnidist's checked transports.

With an omnidist `Group`, `group=g` means `with g:`. With one of torch's groups, `async_op=True` or
`config=`, each is torch.distributed's own, and nothing is checked.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from omnidist.errors import OmnidistError
from omnidist.exchange.call import Call
from omnidist.exchange.operands import read_op
from omnidist.exchange.overlap import check_apart
from omnidist.exchange.plan import Spec
from omnidist.exchange.staging import from_bytes, to_bytes
from omnidist.ops.collectives import check_tensor
from omnidist.transport.base import Op
from omnidist.world.group import Group, current_communicator, everyone, get_group
from omnidist.world.lifecycle import joined_world


def all_reduce(
    tensor: Tensor,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    *,
    config: Any = None,
) -> Any:
    """Reduce `tensor` over the ranks, in place on all of them. Every rank must call it.

    Here and in the other torch-style calls, `group=g` with a `Group` means `with g:`.
    """
    if group is not None or async_op or config is not None:
        return _reroute(all_reduce, (tensor, op), group, async_op, config=config)
    with Call("all_reduce") as call:
        call.reduce([check_tensor("tensor", tensor)], _check_op(call, op))
    return None


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
    *,
    config: Any = None,
) -> Any:
    """Reduce `tensor` over the ranks, in place on rank `dst` alone. Every rank must call it."""
    if group is not None or async_op or config is not None:
        return _reroute(
            reduce, (tensor, dst, op), group, async_op, group_dst=group_dst, config=config
        )
    with Call("reduce") as call:
        check_tensor("tensor", tensor)
        operation = _check_op(call, op)
        receives = call.rank == _check_root(call, "dst", dst, group_dst)
        call.reduce([tensor if receives else tensor.detach().clone()], operation)
    return None


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
    *,
    config: Any = None,
) -> Any:
    """Overwrite `tensor`, in place, with rank `src`'s. Every rank must call it."""
    if group is not None or async_op or config is not None:
        return _reroute(
            broadcast, (tensor, src), group, async_op, group_src=group_src, config=config
        )
    with Call("broadcast") as call:
        call.broadcast([check_tensor("tensor", tensor)], _check_root(call, "src", src, group_src))
    return None


def all_gather(
    tensor_list: list[Tensor],
    tensor: Tensor,
    group: Any = None,
    async_op: bool = False,
    *,
    config: Any = None,
) -> Any:
    """Fill `tensor_list`, in place, with every rank's `tensor`. Every rank must call it."""
    if group is not None or async_op or config is not None:
        return _reroute(all_gather, (tensor_list, tensor), group, async_op, config=config)
    with Call("all_gather") as call:
        _check_list(call, "tensor_list", tensor_list, tensor, wanted=True)
        check_apart(tensor_list)
        _fill(tensor_list, call.all_gather(to_bytes(tensor)))
    return None


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    """Fill rank `dst`'s `gather_list`, in place, with every rank's `tensor`.

    Every rank must call it; only `dst`, by default 0, gives a list.
    """
    if dst is None and group_dst is None:
        dst = 0
    if group is not None or async_op:
        return _reroute(gather, (tensor, gather_list, dst), group, async_op, group_dst=group_dst)
    with Call("gather") as call:
        receives = call.rank == _check_root(call, "dst", dst, group_dst)
        destinations = _check_list(call, "gather_list", gather_list, tensor, wanted=receives)
        check_apart(destinations)
        _fill(destinations, call.all_gather(to_bytes(tensor)))
    return None


def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    """Overwrite `tensor`, in place, with this rank's item of rank `src`'s `scatter_list`.

    Every rank must call it; only `src`, by default 0, gives a list.
    """
    if src is None and group_src is None:
        src = 0
    if group is not None or async_op:
        return _reroute(scatter, (tensor, scatter_list, src), group, async_op, group_src=group_src)
    with Call("scatter") as call:
        src = _check_root(call, "src", src, group_src)
        items = _check_list(call, "scatter_list", scatter_list, tensor, wanted=call.rank == src)
        check_apart([tensor])
        data = call.all_gather(b"".join(map(to_bytes, items)))[src]
        _fill([tensor], [data[call.rank * tensor.nbytes : (call.rank + 1) * tensor.nbytes]])
    return None


allreduce = all_reduce
allgather = all_gather


def require_everyone(name: str) -> None:
    """For what runs on torch's default group, and so would pool the teams."""
    if get_group() is not everyone():
        group = current_communicator()
        group.rejected_calls += 1
        raise OmnidistError(
            f"{name} works on torch.distributed's default group, which has all of the job's ranks, "
            f"but was used{group.in_group}. Use it outside that group, or under `with everyone():`."
        )


def _reroute(
    function: Any, arguments: tuple[object, ...], group: object, async_op: bool, **newer: object
) -> Any:
    """Call it in the `Group`, or call torch's own. Older releases lack the keywords in `newer`."""
    if isinstance(group, Group):
        with group:
            return function(*arguments, None, async_op, **newer)
    if group is None:
        require_everyone("async_op" if async_op else "config")
        current_communicator()  # A thread that has entered no group may be refused too.
    joined_world()
    given = {key: item for key, item in newer.items() if item is not None}
    return getattr(dist, function.__name__)(*arguments, group, async_op, **given)


def _check_op(call: Call, operation: object) -> Op:
    name, op = read_op(operation)
    call.options = f"op={name}"
    return op


def _check_root(call: Call, name: str, rank: int | None, group_rank: int | None) -> int:
    if rank is not None and group_rank is not None:
        raise ValueError(f"give {name} or group_{name}, not both")
    return call.check_rank(name, group_rank if rank is None else rank)


def _check_list(
    call: Call, name: str, tensors: object, like: object, wanted: bool
) -> Sequence[Tensor]:
    call.specs = (_spec("tensor", like),)
    if not wanted:
        if tensors:
            raise ValueError(f"{name} must be None on this rank ({call.options})")
        return []
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name} must be a list of tensors, not {type(tensors).__name__}")
    if tuple(_spec(f"each item of {name}", item) for item in tensors) != call.specs * call.size:
        raise ValueError(
            f"{name} must hold {call.size} tensors, one per rank, of the tensor's dtype and "
            f"shape {call.specs[0]}. For lengths that differ, use dist_cat()."
        )
    return tensors


def _spec(name: str, value: object) -> Spec:
    tensor = check_tensor(name, value)
    return tensor.dtype, tensor.shape


@torch.inference_mode()  # the only mode in which inference tensors can be written too
def _fill(destinations: Sequence[Tensor], parts: Sequence[bytearray]) -> None:
    for destination, part in zip(destinations, parts, strict=False):
        destination.copy_(from_bytes(part, destination.dtype, destination.shape))
