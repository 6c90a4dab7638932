"""Implements `avg_grads`, with an extra round if the ranks hold different sets of gradients."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from omnidist.arrays.fastpath import FastCollective, TargetKind
from omnidist.arrays.modules import Target, digest_order, named_parameters, target_items
from omnidist.arrays.overlap import find_overlapping
from omnidist.arrays.pairing import digest_labels, reconcile_labels
from omnidist.arrays.sparse import in_layout_of, sparse_mean
from omnidist.arrays.tensors import Locations, is_dense, locate, locate_all
from omnidist.arrays.transfers import try_reduce
from omnidist.calls.call import Call
from omnidist.calls.mismatch import check_order
from omnidist.calls.signature import Spec
from omnidist.ops.values import check_weight
from omnidist.transport.collective.base import Op


def avg_grads(target: Target, weight: float | None = None) -> None:
    """Average the gradients of `target` over the ranks, in place. Every rank must call it.

    Call it between `backward()` and the optimizer's step. `target` is a module, an optimizer, a
    tensor, or an iterable of those. If a parameter has no `.grad` on some ranks, it counts as zero
    there, and those ranks get the average too. A `.grad` that is None on all ranks stays None.
    Gradients that share memory are replaced by copies.

    For a weighted mean, every rank passes a `weight`: usually the number of samples that its loss
    is the mean of. A rank whose weight is 0 counts as having no gradients. On two ranks:

    >>> layer = torch.nn.Linear(1, 1)
    >>> layer(torch.tensor([1.0 + get_rank()])).backward()
    >>> avg_grads(layer)
    >>> layer.weight.grad
    tensor([[1.5000]])
    """
    _AVG_GRADS.run(target, weight)


def _avg_grads(tag: int | None, call: Call, target: Target, op: Op, weight: object) -> bool:
    names, params = named_parameters(target_items(target))
    with torch.inference_mode(False):  # Later backward passes must be able to use new gradients.
        return _average(call, names, params, check_weight(call, weight), tag)


def _average(
    call: Call, names: list[str], params: list[Tensor], weight: float, tag: int | None
) -> bool:
    """Average the gradients. Return whether the ranks' tags are equal."""
    dense = _dense_grads(params) if weight else [None] * len(params)
    sparse = [i for i, param in enumerate(params) if weight and not is_dense(param.grad)]
    terms = digest_order(names), digest_labels(params) if tag is None else b"", tag
    variant = terms, tuple((i, params[i].dtype, tuple(params[i].shape)) for i in sparse)
    if try_reduce(call, dense, Op.MEAN, weight, variant) is None:
        return _average_union(call, names, params, weight, terms)
    if not weight:  # This rank sent no gradients and the signatures matched, so no rank has any.
        for param in params:
            param.grad = None
    elif not call.length and not any(map(can_learn, params)):
        raise TypeError(
            "avg_grads averages the .grad of parameters, but these tensors neither have one "
            "nor could get one. If they are gradients themselves, use avg_tensor() on each."
        )
    else:
        _average_sparse(call, [params[i] for i in sparse], weight)
    return True


def can_learn(tensor: Tensor) -> bool:
    """Return whether the tensor has a gradient, or could get one."""
    return isinstance(tensor, torch.nn.Parameter) or (
        tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None)
    )


def _average_union(
    call: Call,
    names: list[str],
    params: list[Tensor],
    weight: float,
    terms: tuple[bytes, bytes, int | None],
) -> bool:
    """After a mismatch, average each gradient that any rank has. Raise if anything else differs."""
    call.specs = tuple(None if is_lazy(param) else (param.dtype, param.shape) for param in params)
    infos = call.compare_calls(
        (*terms, [_describe_grad(param.grad if weight else None) for param in params])
    )
    orders, labels, tags, proposals = zip(*(info.proposal for info in infos), strict=True)
    check_order(orders, call.group)
    if len({info.specs for info in infos}) > 1:
        raise call.mismatch_error(infos)
    kinds = [set(each) - {None} for each in zip(*proposals, strict=True)]
    if any(len({spec for spec, _ in each}) > 1 for each in kinds):
        as_gradients = [tuple(kind and kind[0] for kind in proposal) for proposal in proposals]
        raise call.mismatch_error(
            [s._replace(specs=specs) for s, specs in zip(infos, as_gradients, strict=True)]
        )
    if len(set(labels)) > 1:
        reconcile_labels(call, names, params, is_average=True)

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
    dense = _dense_grads([param for param in params if id(param) not in skipped])
    call.require_match(try_reduce(call, dense, Op.MEAN, weight))
    _average_sparse(call, sparse, weight)
    return len(set(tags)) == 1


def _describe_grad(grad: Tensor | None) -> tuple[Spec, bool] | None:
    return None if grad is None else ((grad.dtype, grad.shape), grad.layout is not torch.strided)


def _dense_grads(params: list[Tensor]) -> Locations:
    """Locate the dense gradients, after replacing those that share memory by copies."""
    locations = list(locate_all([grad if is_dense(grad := p.grad) else None for p in params]))
    for index in find_overlapping(locations):
        location = locations[index]
        assert location
        params[index].grad = copy = location.tensor.detach().clone()
        locations[index] = locate(copy)
    return locations


def _average_sparse(call: Call, params: list[Tensor], weight: float) -> None:
    for param in params:
        call.specs = ((param.dtype, param.shape),)
        mean = sparse_mean(call, param.grad, param, Op.MEAN, weight)
        param.grad = None if mean is None else in_layout_of(param, mean)


def make_gradient_average(name: str, tag: int | None = None) -> FastCollective[bool]:
    """Return an `avg_grads` with its own name, so that it matches only calls of that name.

    `tag` is a number for the ranks to compare, at no cost while it is equal: `run` returns whether
    it is. A tag replaces the labels of arrays/pairing.py, so `name` must identify the network.
    """
    return FastCollective(name, TargetKind.GRADIENTS, Op.MEAN, partial(_avg_grads, tag), tag)


_AVG_GRADS = make_gradient_average("avg_grads")
