"""Recognising tensors that are laid out like those of an earlier call, so as to reuse its plan.

Reading each tensor's dtype, shape, strides and device in Python costs as much as a small exchange.
The guards of torch.compile compare all that in one call. They hold no tensors and no addresses, so
fresh gradients pass, and a model that has changed does not. But they are private to torch: where
they do not behave as expected, nothing is ever familiar.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from omnidist.exchange.plan import Plan

_MOST_KEYS = 256
_MOST_PLANS = 8  # for one key, such as an actor's and several critics'

_address_of: Callable[[Any], int] = Tensor.data_ptr
_is_nested = attrgetter("is_nested")
# The values are never changed, only replaced, since another thread may be reading one.
_known: dict[Hashable, tuple[tuple[Callable[..., bool], Plan], ...]] = {}


def recall(key: Hashable, tensors: Sequence[Tensor | None]) -> tuple[Plan, list[int]] | None:
    """The plan for such tensors, and their addresses. The key must include their number."""
    if not (candidates := _known.get(key)):
        return None
    # A guard aborts the process on a tensor without strides. That is nested, or has no address.
    try:
        addresses = list(map(_address_of, tensors))
    except (RuntimeError, TypeError):
        return None
    if not any(map(_is_nested, tensors)):
        for is_alike, plan in candidates:
            if is_alike(*tensors):
                return plan, addresses
    return None


def remember(key: Hashable, tensors: Sequence[Tensor | None], plan: Plan) -> None:
    # A subclass may answer for its shape or its address in any way it likes.
    if _GUARDS_WORK and set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}:
        if len(_known) >= _MOST_KEYS:
            _known.clear()
        _known[key] = ((_guard(tensors), plan), *_known.get(key, ()))[:_MOST_PLANS]


def _guard(tensors: Sequence[Tensor | None]) -> Callable[..., bool]:
    guards: Any = torch._C._dynamo.guards
    made = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = made.check
    return check


def _guards_work() -> bool:
    square = torch.empty(2, 2, dtype=torch.float32, device="cpu")
    try:
        is_alike = _guard([square])
        unlike = [square[:1], square.t(), square.view(torch.int32), square._neg_view()]
        return is_alike(square.clone()) and not any(map(is_alike, unlike))
    except (AttributeError, TypeError):
        return False


_GUARDS_WORK = _guards_work()
