"""`avg_grads`: one exchange when all ranks have the same gradients, and a second round if not."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from omnidist.exchange.call import Call
from omnidist.exchange.overlap import find_overlapping, refuse
from omnidist.exchange.plan import Spec
from omnidist.exchange.sparse import in_layout_of, sparse_mean
from omnidist.exchange.targets import Target, parameters
from omnidist.ops.collectives import weight_of
from omnidist.transport.base import Op


def avg_grads(target: Target, weight: float | None = None) -> None:
    """Replace each `.grad` in `target`, in place, by its mean over the ranks.

    Every rank must call it. A gradient that is missing on some ranks counts as zero there, and is
    created; one that is missing on all stays None. Gradients that share memory are replaced by
    copies.

    All ranks or none give a `weight`, usually the number of samples behind a loss that is a mean.
    A rank of weight 0 counts as having no gradients. On two ranks:

    >>> layer = torch.nn.Linear(1, 1)
    >>> layer(torch.tensor([1.0 + get_rank()])).backward()
    >>> avg_grads(layer)
    >>> layer.weight.grad
    tensor([[1.5000]])
    """
    with Call("avg_grads") as call:
        params = parameters(target)
        share = weight_of(call, weight)
        grads = [param.grad for param in params] if share else [None] * len(params)
        message = call.prepare(grads, Op.MEAN)
        total = call.try_reduce(message, Op.MEAN, share) if message else None
        if total is None:
            with torch.inference_mode(False):  # New gradients must serve later backward passes.
                if message or _try_sparse_or_overlapping(call, params, share) is None:
                    _average_union(call, params, share)
        elif not share:  # The signatures matched ours, so no rank has a gradient.
            for param in params:
                param.grad = None
        elif not call.length and not any(map(_can_learn, params)):
            raise TypeError(
                "avg_grads averages the .grad of parameters, but these tensors neither have one "
                "nor could get one. If they are gradients themselves, use avg_tensor() on each."
            )


def _can_learn(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (
        tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None)
    )


def _try_sparse_or_overlapping(call: Call, params: list[Tensor], weight: float) -> float | None:
    """The first round, for gradients that are sparse or share memory."""
    dense = _dense_grads(params)
    sparse = [i for i, param in enumerate(params) if param.grad is not None and dense[i] is None]
    variant = tuple((i, params[i].dtype, tuple(params[i].shape)) for i in sparse)
    message = call.prepare(dense, Op.MEAN, variant or None) or refuse(dense)
    total = call.try_reduce(message, Op.MEAN, weight)
    if total is not None:
        _average_sparse(call, [params[i] for i in sparse], weight)
    return total


def _average_union(call: Call, params: list[Tensor], weight: float) -> None:
    """The ranks differ. If only in which gradients they have, average all that any rank has."""
    call.specs = tuple(None if is_lazy(param) else (param.dtype, param.shape) for param in params)
    infos = call.compare_calls([_kind(param.grad if weight else None) for param in params])
    if len({info.specs for info in infos}) > 1:
        raise call.mismatch(infos)
    kinds = [set(each) - {None} for each in zip(*(s.offer for s in infos), strict=True)]
    if any(len({spec for spec, _ in each}) > 1 for each in kinds):
        as_gradients = [tuple(kind and kind[0] for kind in s.offer) for s in infos]
        raise call.mismatch(
            [s._replace(specs=specs) for s, specs in zip(infos, as_gradients, strict=True)]
        )

    sparse = []
    for param, each in zip(params, kinds, strict=True):
        grad = param.grad
        if not each:
            param.grad = None
        elif all(is_sparse for _, is_sparse in each):
            sparse.append(param)
        elif grad is None or not weight:
            (dtype, _), _ = next(iter(each))
            if grad is None or grad.layout is not torch.strided or grad.dtype is not dtype:
                param.grad = torch.zeros_like(param, dtype=dtype)
        elif grad.layout is not torch.strided:
            param.grad = grad.detach().to_dense()  # It is dense on another rank.
    skipped = set(map(id, sparse))
    call.reduce(_dense_grads([p for p in params if id(p) not in skipped]), Op.MEAN, weight)
    _average_sparse(call, sparse, weight)


def _kind(grad: Tensor | None) -> tuple[Spec, bool] | None:
    return None if grad is None else ((grad.dtype, grad.shape), grad.layout is not torch.strided)


def _dense_grads(params: list[Tensor]) -> list[Tensor | None]:
    """The dense gradients, after replacing those that share memory by copies."""
    grads = [param.grad for param in params]
    dense = [g if g is not None and g.layout is torch.strided else None for g in grads]
    for index in find_overlapping(dense):
        grad = dense[index]
        assert grad is not None
        params[index].grad = dense[index] = grad.detach().clone()
    return dense


def _average_sparse(call: Call, params: list[Tensor], weight: float) -> None:
    for param in params:
        call.specs = ((param.dtype, param.shape),)
        mean = sparse_mean(call, param.grad, param, weight)
        param.grad = None if mean is None else in_layout_of(param, mean)
