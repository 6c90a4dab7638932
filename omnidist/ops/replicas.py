"""Keeping the ranks' copies of a model and its optimizer equal."""

import hashlib
import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from omnidist.errors import (
    DesyncError,
    MismatchError,
    call_site,
    ranks_by_value,
    short_path,
)
from omnidist.exchange.call import Call
from omnidist.exchange.objects import UNPICKLABLE, dump
from omnidist.exchange.overlap import check_apart
from omnidist.exchange.plan import check_count
from omnidist.exchange.sparse import Entries, overwrite, sparse_broadcast, sparse_mean
from omnidist.exchange.staging import is_dense, to_bytes
from omnidist.exchange.targets import Leaf, Target, leaves, names, optimized, state
from omnidist.ops.collectives import weight_of
from omnidist.transport.base import Op


def sync_params(target: Target, src: int = 0) -> None:
    """Overwrite the parameters and buffers in `target`, in place, with rank `src`'s.

    Every rank must call it.
    """
    with Call("sync_params") as call:
        src = call.check_rank("src", src)
        _copy(call, _agree_on(call, leaves(target), in_place=True), src)


def avg_params(target: Target, weight: float | None = None) -> None:
    """Replace the parameters and floating-point buffers in `target`, in place, by their means.

    Every rank must call it. Other buffers, such as counters, are copied from rank 0. A value that
    is already equal on all ranks stays exactly as it is. `weight` is as in `avg_tensor`.
    """
    with Call("avg_params") as call:
        share = weight_of(call, weight)
        real, others = _split(_agree_on(call, leaves(target), in_place=True), _has_mean)
        dense, sparse = _split(real, is_dense)
        if not call.reduce(dense, Op.STEADY_MEAN, share):
            return
        for tensor in sparse:
            if (mean := sparse_mean(call, tensor, tensor, share)) is not None:
                overwrite(tensor, mean)
        if others:
            _copy(call, others, 0)


def sync_optimizer(optimizer: Optimizer, src: int = 0) -> None:
    """Replace the optimizer's state and hyper-parameters, in place, with rank `src`'s.

    Every rank must call it, also those that have no state yet. The parameters are not touched.
    """
    with Call("sync_optimizer") as call:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer, not {type(optimizer).__name__}")
        groups = optimizer.param_groups
        call.options = f"{type(optimizer).__name__}, groups of {[len(g['params']) for g in groups]}"
        src = call.check_rank("src", src)
        if call.size == 1:
            return
        params = optimized(optimizer)
        call.specs = tuple((param.dtype, param.shape) for param in params)

        # Not through load_state_dict, which would round the state to the parameters' dtype.
        # The outline goes by pickle, and the tensors in it, which may be large, by broadcast.
        outline = io.BytesIO()
        tensors: list[Tensor] = []
        if call.rank == src:
            settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
            try:
                _Outliner(outline, params, tensors).dump(
                    (settings, optimizer.defaults, dict(optimizer.state))
                )
            except UNPICKLABLE as error:
                raise TypeError(f"the optimizer's state cannot be pickled: {error}") from error
        received = call.all_gather(dump(outline.getvalue()))[src]
        if call.rank != src:
            filler = _Filler(io.BytesIO(pickle.loads(received)), params, tensors)
            # Later steps write to the state; and pickle heeds torch's default device.
            with torch.inference_mode(False), torch.device("cpu"):
                settings, defaults, states = filler.load()
        call.broadcast(tensors, src)
        if call.rank != src:
            optimizer.defaults.update(defaults)  # for groups that are added later
            optimizer.state.clear()
            optimizer.state.update(states)
            for group, values in zip(groups, settings, strict=True):
                for key in group.keys() - values.keys() - {"params"}:
                    del group[key]
                group.update(values)


def check_synced(target: Target) -> None:
    """Raise `DesyncError`, on every rank, unless `target` is the same on all of them, bit for bit.

    Every rank must call it; nothing is changed. It compares digests of parameters and buffers,
    and of the tensors in an optimizer's state.
    """
    with Call("check_synced") as call:
        items = leaves(target)
        tensors = _agree_on(call, items, in_place=False)
        if call.size == 1:
            return
        digests = {
            (item, index, key): _digest(value)
            for item, leaf in enumerate(items)
            if isinstance(leaf, Optimizer)
            for index, param in enumerate(optimized(leaf))
            for key, value in leaf.state.get(param, {}).items()
            if isinstance(value, Tensor)
        }
        payload = dump(([_digest(tensor) for tensor in tensors], digests))
        replicas, states = zip(*map(pickle.loads, call.all_gather(payload)), strict=True)
    for index, name in enumerate(names(items)):
        _require_equal(call, name, [each[index] for each in replicas], "sync_params")
    for key in dict.fromkeys(key for each in states for key in each):
        name = f"the optimizer's {key[2]!r} of parameter {key[1]}"
        _require_equal(call, name, [each.get(key) for each in states], "sync_optimizer")


def _require_equal(call: Call, name: str, digests: list[bytes | None], remedy: str) -> None:
    if len(set(digests)) > 1:
        raise DesyncError(
            f"{name} differs between {_name_sides(call, digests)}.\n"
            f"Call {remedy}() at the start, and avg_grads() before every optimizer step. Buffers "
            "that follow local data, as in BatchNorm, need avg_params()."
        )


def _name_sides(call: Call, values: Iterable[object]) -> str:
    """Such as "ranks 0-1 and rank 2", given each rank's value."""
    return " and ".join(map(call.group.name_members, ranks_by_value(values))) + call.group.in_group


def _digest(tensor: Tensor) -> bytes:
    data = to_bytes(tensor) if is_dense(tensor) else pickle.dumps(tuple(Entries.of(tensor)))
    return hashlib.sha256(data).digest()[:16]


def _has_mean(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _split(
    tensors: list[Tensor], test: Callable[[Tensor], bool]
) -> tuple[list[Tensor], list[Tensor]]:
    """Those that pass the test, and the rest."""
    passed: list[Tensor] = []
    rest: list[Tensor] = []
    for tensor in tensors:
        (passed if test(tensor) else rest).append(tensor)
    return passed, rest


def _agree_on(call: Call, items: list[Leaf], in_place: bool) -> list[Tensor]:
    """Check that the ranks' tensors pair up, before anything is written to any. Return them."""
    tensors = state(items)
    check_count(len(tensors))
    if call.size == 1:  # The writing looks for overlap too, and here no rank waits on the outcome.
        return tensors
    call.specs = tuple((tensor.dtype, tensor.shape) for tensor in tensors)
    if in_place:
        check_apart([tensor for tensor in tensors if is_dense(tensor)])
    # Names may differ, as under a wrapper. But the same names in another order pair up wrongly.
    order = names(items)
    digests = [hashlib.sha256(repr(each).encode()).digest()[:8] for each in (order, sorted(order))]
    parts = [bytes(part) for part in call.all_gather(b"".join(digests))]
    if len({part[8:] for part in parts}) < len(set(parts)):
        raise MismatchError(
            f"{call.name} at {short_path(call_site())} was given the same tensors in different "
            f"orders on {_name_sides(call, parts)}. Build the model in one order everywhere; the "
            "order of a set of strings differs between processes."
        )
    return tensors


def _copy(call: Call, tensors: list[Tensor], src: int) -> None:
    dense, sparse = _split(tensors, is_dense)
    call.broadcast(dense, src)
    for tensor in sparse:
        sparse_broadcast(call, tensor, src)


class _Outliner(pickle.Pickler):
    """Pickles a parameter as its index, and any other dense tensor as its dtype and shape."""

    def __init__(self, file: io.BytesIO, params: list[Tensor], tensors: list[Tensor]):
        super().__init__(file)
        self._indices = {id(param): index for index, param in enumerate(params)}
        self._tensors = tensors
        self._owner = 0

    def persistent_id(self, obj: object) -> object:
        if id(obj) in self._indices:
            self._owner = self._indices[id(obj)]  # A key of the state; its tensors come next.
            return self._owner
        if not isinstance(obj, Tensor) or obj.layout is not torch.strided:
            return None
        # A copy, since LBFGS, for one, keeps the same tensor in two places.
        self._tensors.append(obj.detach().clone())
        return obj.dtype, tuple(obj.shape), self._owner, obj.is_cpu


class _Filler(pickle.Unpickler):
    """Rebuilds an outline around this rank's parameters, with tensors that are yet to be filled."""

    def __init__(self, file: io.BytesIO, params: list[Tensor], tensors: list[Tensor]):
        super().__init__(file)
        self._params, self._tensors = params, tensors

    def persistent_load(self, pid: Any) -> Tensor:
        if isinstance(pid, int):
            return self._params[pid]
        dtype, shape, owner, on_cpu = pid
        param = self._params[owner]
        device = "cpu" if on_cpu else param.device
        if shape == param.shape and param.layout is torch.strided:
            # Fused optimizers assume that the state is laid out as its parameter is.
            tensor = torch.empty_like(param, dtype=dtype, device=device)
        else:
            tensor = torch.empty(shape, dtype=dtype, device=device)
        self._tensors.append(tensor)
        return tensor
