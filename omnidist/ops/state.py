"""Copies, averages and compares the ranks' parameters, buffers and optimizer state."""

import io
import pickle
import warnings
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from omnidist.arrays.digests import digest, digest_tensor
from omnidist.arrays.fastpath import FastCollective, TargetKind
from omnidist.arrays.modules import (
    Target,
    TargetItem,
    digest_order,
    extra_state,
    named_state,
    optimizer_param_names,
    optimizer_params,
    target_items,
)
from omnidist.arrays.overlap import check_no_overlap
from omnidist.arrays.pairing import digest_labels, label_synced, reconcile_labels
from omnidist.arrays.plan import specs_of
from omnidist.arrays.sparse import overwrite_sparse, sparse_broadcast, sparse_mean
from omnidist.arrays.tensors import is_dense, locate
from omnidist.arrays.transfers import broadcast, reduce
from omnidist.calls.call import Call
from omnidist.calls.mismatch import check_order, name_differing_ranks
from omnidist.calls.modes import eager
from omnidist.calls.serialize import gather_small
from omnidist.calls.signature import check_tensor_count
from omnidist.errors import UNPICKLABLE, DesyncError
from omnidist.ops.values import check_weight
from omnidist.transport.collective.base import Op

_KEEP_EQUAL = (
    "Call %s() at the start, and avg_grads() before every optimizer step. Buffers that follow "
    "local data, as in BatchNorm, need avg_params()."
)
_COPY_EXTRA = (
    "It is neither a parameter nor a buffer, so sync_params() leaves it alone. Copy it with "
    "model.load_state_dict(broadcast_object(model.state_dict()))."
)


def sync_params(target: Target, src: int = 0) -> None:
    """Overwrite the parameters and buffers of `target`, in place, with those of rank `src`.

    Every rank must call it. `target` is a module, an optimizer, a tensor, or an iterable of those.
    A module's extra state is not copied, and quantized layers raise `TypeError`.

    It also remembers which parameters it has paired. If one rank later averages `target` while
    another rank passes a different synced network, they get a `MismatchError`.
    """
    _SYNC_PARAMS.run(target, src)


def avg_params(target: Target, weight: float | None = None) -> None:
    """Average the parameters and floating-point buffers of `target` over the ranks, in place.

    Every rank must call it. Other buffers, such as counters, are copied from rank 0. A value that
    is already equal on all ranks stays exactly as it is. For a weighted mean, every rank passes a
    `weight`. If all weights are 0, nothing changes.
    """
    _AVG_PARAMS.run(target, weight)


@eager
def sync_optimizer(optimizer: Optimizer, src: int = 0) -> None:
    """Replace the optimizer's state and hyper-parameters, in place, with those of rank `src`.

    Every rank must call it, even if its optimizer has no state yet. Parameters are not changed.
    """
    with Call("sync_optimizer") as call:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an Optimizer, not {type(optimizer).__name__}")
        groups = optimizer.param_groups
        call.options = f"{type(optimizer).__name__}, groups of {[len(g['params']) for g in groups]}"
        src = call.check_rank("src", src)
        if call.size == 1:
            return
        params = optimizer_params(optimizer)
        call.specs = specs_of(params)

        # Avoid load_state_dict, which would round the state to the parameters' dtype.
        # The state's structure is pickled, and its tensors, which may be large, are broadcast.
        header = io.BytesIO()
        tensors: list[Tensor] = []
        if call.rank == src:
            settings = [{k: v for k, v in group.items() if k != "params"} for group in groups]
            try:
                _StatePickler(header, params, tensors).dump(
                    (settings, optimizer.defaults, dict(optimizer.state))
                )
            except UNPICKLABLE as error:
                raise TypeError(f"the optimizer's state cannot be pickled: {error}") from error
        own = digest_order(optimizer_param_names(optimizer)), header.getvalue()
        orders, headers = zip(*gather_small(call, own), strict=True)
        check_order(orders, call.group)
        if call.rank != src:
            unpickler = _StateUnpickler(io.BytesIO(headers[src]), params, tensors)
            # Later steps must be able to write the state. Unpickling uses torch's default device.
            with torch.inference_mode(False), torch.device("cpu"):
                settings, defaults, states = unpickler.load()
        broadcast(call, tensors, src)
        if call.rank != src:
            optimizer.defaults.update(defaults)  # for groups that are added later
            optimizer.state.clear()
            optimizer.state.update(states)
            for group, values in zip(groups, settings, strict=True):
                for key in group.keys() - values.keys() - {"params"}:
                    del group[key]
                group.update(values)


@eager
def check_synced(target: Target) -> None:
    """Raise `DesyncError` on every rank unless `target` is bit for bit the same on all ranks.

    Every rank must call it, and nothing is changed. For a module, it compares digests of the
    parameters, buffers and extra state. For an optimizer, it compares the parameters, class and
    state. If only an optimizer's hyper-parameters differ, rank 0 warns and no rank raises.
    """
    with Call("check_synced") as call:
        items = target_items(target)
        names, tensors = named_state(items)
        _check_tensors_match(call, names, tensors)
        if call.size == 1:
            return
        others = _other_state(items)
        own = [digest_tensor(tensor) for tensor in tensors], others
        tensor_digests, states = zip(*gather_small(call, own), strict=True)
    for index, name in enumerate(names):
        _require_equal(
            call, name, [each[index] for each in tensor_digests], _KEEP_EQUAL % "sync_params"
        )
    settings = []
    for key, (name, _) in {key: entry for each in states for key, entry in each.items()}.items():
        advice = _COPY_EXTRA if key[0] == "module" else _KEEP_EQUAL % "sync_optimizer"
        digests = [each.get(key, ("", b""))[1] for each in states]
        if key[0] != "setting":
            _require_equal(call, name, digests, advice)
        elif len(set(digests)) > 1:
            settings.append(f"{name} differs between {name_differing_ranks(digests, call.group)}.")
    if settings and call.rank == 0:
        warnings.warn(f"{settings[0]} The ranks will drift apart.", stacklevel=3)


def _other_state(
    items: list[TargetItem],
) -> dict[tuple[str, int, object], tuple[str, bytes | None]]:
    """Return the names and digests of extra state and optimizer state, keyed alike on all ranks."""
    found: dict[tuple[str, int, object], tuple[str, bytes | None]] = {}
    for item, leaf in enumerate(items):
        if isinstance(leaf, Module):
            for index, (name, value) in enumerate(extra_state(leaf).items()):
                if (own := digest(value)) is None:
                    raise TypeError(f"{name!r} cannot be compared: it does not pickle as a tree")
                found["module", item, index] = repr(name), own  # by index: wrappers change names
        elif isinstance(leaf, Optimizer):
            for kind, name, value in _optimizer_entries(leaf):
                found[kind, item, name] = f"the optimizer's {name}", digest(value)
    return found


def _optimizer_entries(optimizer: Optimizer) -> Iterator[tuple[str, str, object]]:
    yield "state", "class", type(optimizer).__name__
    for index, group in enumerate(optimizer.param_groups):
        yield "setting", f"size of group {index}", len(group["params"])
        for key, value in group.items():
            if key not in ("params", "param_names"):
                yield "setting", f"{key!r} of group {index}", value
    for index, param in enumerate(optimizer_params(optimizer)):
        for key, value in optimizer.state.get(param, {}).items():
            yield "state", f"{key!r} of parameter {index}", value


def _sync_params(call: Call, target: Target, op: None, src: object) -> None:
    copy_state(call, target, call.check_rank("src", src))


def copy_state(call: Call, target: Target, src: int) -> None:
    """Do the work of `sync_params` inside another collective's `call`."""
    tensors = _writable_state(call, target, is_average=False)
    _broadcast_tensors(call, tensors, src)
    label_synced(tensors)


def _avg_params(call: Call, target: Target, op: Op, weight: object) -> None:
    own_weight = check_weight(call, weight)
    tensors = _writable_state(call, target, is_average=True)
    averaged = list(filter(_has_mean, tensors))
    if not reduce(call, list(filter(is_dense, averaged)), op, own_weight):
        return
    for tensor in filterfalse(is_dense, averaged):
        if (mean := sparse_mean(call, tensor, tensor, op, own_weight)) is not None:
            overwrite_sparse(tensor, mean)
    if others := list(filterfalse(_has_mean, tensors)):
        _broadcast_tensors(call, others, 0)


def _require_equal(call: Call, name: str, digests: list[bytes | None], advice: str) -> None:
    if len(set(digests)) > 1:
        raise DesyncError(
            f"{name} differs between {name_differing_ranks(digests, call.group)}.\n{advice}"
        )


def _has_mean(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _writable_state(call: Call, target: Target, is_average: bool) -> list[Tensor]:
    names, tensors = named_state(target_items(target))
    check_no_overlap([locate(tensor) for tensor in tensors if is_dense(tensor)])
    if not _check_tensors_match(call, names, tensors):
        reconcile_labels(call, names, tensors, is_average)
    return tensors


def _check_tensors_match(call: Call, names: list[str], tensors: list[Tensor]) -> bool:
    """Check that the ranks' tensors pair up, and return whether their labels are equal too."""
    check_tensor_count(len(tensors))
    call.specs = specs_of(tensors)
    parts = list(map(bytes, call.all_gather(digest_labels(tensors) + digest_order(names))))
    check_order([part[8:] for part in parts], call.group)
    return len({part[:8] for part in parts}) == 1


def _broadcast_tensors(call: Call, tensors: list[Tensor], src: int) -> None:
    broadcast(call, list(filter(is_dense, tensors)), src)
    for tensor in filterfalse(is_dense, tensors):
        sparse_broadcast(call, tensor, src)


class _StatePickler(pickle.Pickler):
    """Pickles a parameter as its index, and any other dense tensor as its dtype and shape."""

    def __init__(self, file: io.BytesIO, params: list[Tensor], tensors: list[Tensor]):
        super().__init__(file)
        self._indices = {id(param): index for index, param in enumerate(params)}
        self._tensors = tensors
        self._owner = 0

    def persistent_id(self, obj: object) -> object:
        if id(obj) in self._indices:
            self._owner = self._indices[id(obj)]  # This parameter's state tensors come next.
            return self._owner
        if not isinstance(obj, Tensor) or obj.layout is not torch.strided:
            return None
        # A copy, since LBFGS, for one, keeps the same tensor in two places.
        self._tensors.append(obj.detach().clone())
        return obj.dtype, tuple(obj.shape), self._owner, obj.is_cpu


class _StateUnpickler(pickle.Unpickler):
    """Rebuilds the state around this rank's parameters, with empty tensors to broadcast into."""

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


def make_state_average(name: str) -> FastCollective[None]:
    """Return an `avg_params` with its own name, so that it matches only calls of that name."""
    return FastCollective(name, TargetKind.STATE, Op.IDEMPOTENT_MEAN, _avg_params)


_SYNC_PARAMS = FastCollective("sync_params", TargetKind.STATE, None, _sync_params)
_AVG_PARAMS = make_state_average("avg_params")
