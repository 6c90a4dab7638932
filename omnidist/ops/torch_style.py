"""Provides collectives with torch.distributed's signatures, on omnidist's checked transports."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from omnidist.arrays import transfers
from omnidist.arrays.dtypes import OP_NAMES, read_op
from omnidist.arrays.fastpath import FastCollective, TargetKind
from omnidist.arrays.overlap import check_no_overlap
from omnidist.arrays.staging import overwrite_all
from omnidist.arrays.tensors import locate, locate_all
from omnidist.calls.call import Call, read_argument
from omnidist.calls.modes import eager
from omnidist.calls.signature import Spec
from omnidist.errors import OmnidistError
from omnidist.ops.values import check_tensor
from omnidist.runtime.group import Group, current_communicator, everyone, get_group
from omnidist.runtime.lifecycle import joined_world
from omnidist.transport.collective.base import Op


def all_reduce(
    tensor: Tensor,
    op: Any = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    *,
    config: Any = None,
) -> Any:
    """Combine the ranks' tensors with `op`, and write the result into `tensor` on every rank.

    Every rank must call it. In this and the other torch-style calls, passing an omnidist `Group` as
    `group=g` is the same as calling inside `with g:`. With one of torch's groups, `async_op=True`
    or `config=`, the call goes to torch.distributed, and omnidist does not check it.
    """
    if group is not None or async_op or config is not None:
        return _call_in_group_or_torch(all_reduce, (tensor, op), group, async_op, config=config)
    _ALL_REDUCE[read_argument(read_op, op)].run(tensor, None)
    return None


@eager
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
    """Like `all_reduce`, but overwrite `tensor` only on rank `dst`. Every rank must call it."""
    if group is not None or async_op or config is not None:
        return _call_in_group_or_torch(
            reduce, (tensor, dst, op), group, async_op, group_dst=group_dst, config=config
        )
    dst = _given_rank("dst", dst, group_dst)
    with Call("reduce") as call:
        check_tensor("tensor", tensor)
        operation = _set_op_option(call, read_op(op))
        transfers.reduce(call, [tensor], operation, root=call.check_rank("dst", dst))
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
    """Overwrite `tensor`, in place, with the `tensor` of rank `src`. Every rank must call it."""
    if group is not None or async_op or config is not None:
        return _call_in_group_or_torch(
            broadcast, (tensor, src), group, async_op, group_src=group_src, config=config
        )
    _BROADCAST.run(tensor, src if group_src is None else _given_rank("src", src, group_src))
    return None


def all_gather(
    tensor_list: list[Tensor],
    tensor: Tensor,
    group: Any = None,
    async_op: bool = False,
    *,
    config: Any = None,
) -> Any:
    """Copy each rank's `tensor` into `tensor_list[rank]`, on all ranks. Every rank must call it."""
    if group is not None or async_op or config is not None:
        return _call_in_group_or_torch(
            all_gather, (tensor_list, tensor), group, async_op, config=config
        )
    _ALL_GATHER.run((tensor, tensor_list), None)
    return None


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Any:
    """Copy each rank's `tensor` into `gather_list[rank]` on rank `dst`, which is 0 by default.

    Every rank must call it, but only `dst` passes a list.
    """
    if dst is None and group_dst is None:
        dst = 0
    if group is not None or async_op:
        return _call_in_group_or_torch(
            gather, (tensor, gather_list, dst), group, async_op, group_dst=group_dst
        )
    _GATHER.run((tensor, gather_list), _given_rank("dst", dst, group_dst))
    return None


def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Any:
    """Overwrite each rank's `tensor` with `scatter_list[rank]` from rank `src`, 0 by default.

    Every rank must call it, but only `src` passes a list.
    """
    if src is None and group_src is None:
        src = 0
    if group is not None or async_op:
        return _call_in_group_or_torch(
            scatter, (tensor, scatter_list, src), group, async_op, group_src=group_src
        )
    _SCATTER.run((tensor, scatter_list), _given_rank("src", src, group_src))
    return None


allreduce = all_reduce
allgather = all_gather


def require_everyone(name: str) -> None:
    """Raise inside a subgroup, for a feature that always runs on torch's default group."""
    if get_group() is not everyone():
        group = current_communicator()
        group.rejected_calls += 1
        raise OmnidistError(
            f"{name} works on torch.distributed's default group, which has all of the job's ranks, "
            f"but was used{group.in_group_phrase}. Use it outside that group, or under "
            "`with everyone():`."
        )


def _call_in_group_or_torch(
    function: Any, arguments: tuple[object, ...], group: object, async_op: bool, **newer: object
) -> Any:
    """Call `function` inside an omnidist `Group`, or else call torch's function of that name."""
    if isinstance(group, Group):
        with group:
            return function(*arguments, None, async_op, **newer)
    if group is None:
        require_everyone("async_op" if async_op else "config")
        current_communicator()  # for its error in a thread that has entered no group
    joined_world()
    # Older releases of torch lack the keywords in `newer`, so pass only those that are set.
    given = {key: item for key, item in newer.items() if item is not None}
    return getattr(dist, function.__name__)(*arguments, group, async_op, **given)


def _all_reduce(call: Call, tensor: object, op: Op, weight: None) -> None:
    transfers.reduce(call, [check_tensor("tensor", tensor)], _set_op_option(call, op))


def _broadcast(call: Call, tensor: object, op: None, src: object) -> None:
    transfers.broadcast(call, [check_tensor("tensor", tensor)], call.check_rank("src", src))


def _all_gather(call: Call, target: tuple[Tensor, object], op: None, root: None) -> None:
    tensor, items = target[0], _check_list(call, "tensor_list", *target, wanted=True)
    check_no_overlap(locate_all(items))
    parts = call.require_match(transfers.try_gather_rows(call, tensor.detach()[None]))
    overwrite_all(items, [part[0] for part in parts])


def _gather_scatter(
    to_root: bool, call: Call, target: tuple[Tensor, object], op: None, given: object
) -> None:
    root_name, list_name = ("dst", "gather_list") if to_root else ("src", "scatter_list")
    tensor, root = target[0], call.check_rank(root_name, given)
    items = _check_list(call, list_name, *target, wanted=call.rank == root)
    check_no_overlap(locate_all(items if to_root else [tensor]))
    lengths = [tensor.nbytes] * call.size
    if call.rank != root:
        transfers.gather_scatter(call, [tensor], lengths, root, to_root)
        return
    source, result = (tensor, items[root]) if to_root else (items[root], tensor)
    own = source.detach().clone()  # The source may be a view of a tensor that is written.
    transfers.gather_scatter(call, [*items[:root], *items[root + 1 :]], lengths, root, to_root)
    overwrite_all([result], [own])


def _set_op_option(call: Call, op: Op) -> Op:
    call.options = f"op={OP_NAMES[op]}"
    return op


def _given_rank(name: str, rank: int | None, group_rank: int | None) -> int | None:
    """Return the root, which the caller gives either as `name` or as `group_<name>`."""
    if rank is not None and group_rank is not None:
        current_communicator().rejected_calls += 1
        raise ValueError(f"give {name} or group_{name}, not both")
    return rank if group_rank is None else group_rank


def _check_list(
    call: Call, name: str, like: object, tensors: object, wanted: bool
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
    locate(tensor := check_tensor(name, value))
    return tensor.dtype, tuple(tensor.shape)


_ALL_REDUCE = {
    op: FastCollective("all_reduce", TargetKind.TENSOR, op, _all_reduce) for op in OP_NAMES
}
_ALL_GATHER = FastCollective("all_gather", TargetKind.ALL_GATHERED, None, _all_gather)
_GATHER = FastCollective("gather", TargetKind.GATHERED, None, partial(_gather_scatter, True))
_SCATTER = FastCollective("scatter", TargetKind.SCATTERED, None, partial(_gather_scatter, False))
_BROADCAST = FastCollective("broadcast", TargetKind.TENSOR, None, _broadcast)
