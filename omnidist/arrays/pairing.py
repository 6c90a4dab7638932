"""Labels parameters, so that two networks of the same shape can be told apart.

The first `sync_params` of a parameter gives it a label, the same on all ranks. Later calls put the
labels into their signatures, so one rank's first critic is never averaged with another's second.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnidist.calls.call import Call
from omnidist.calls.mismatch import name_differing_ranks
from omnidist.calls.serialize import gather_small
from omnidist.calls.signature import signature_of
from omnidist.errors import MismatchError, call_site, short_path
from omnidist.runtime.group import current_communicator

_UNLABELLED = 0
_PAIRS_WITH_ANY = 1  # a label that may pair with any other: see `reconcile_labels`


class _Label(NamedTuple):
    number: int  # The C extension reads this field, and expects it first.
    ranks: tuple[int, ...]  # the world ranks that were given the same number
    reference: "weakref.ref[Tensor]"  # Its callback removes the label when the tensor is freed.


labels: dict[int, _Label] = {}  # by the tensor's id


def labels_of(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([label[0] if (label := labels.get(id(each))) else _UNLABELLED for each in tensors])


def digest_labels(tensors: Sequence[Tensor]) -> bytes:
    """Return 8 bytes that are equal on all ranks if the tensors' labels are."""
    return hash(labels_of(tensors)).to_bytes(8, "little", signed=True)


def find_labelled(numbers: Sequence[int]) -> list[Tensor]:
    """Return this rank's tensors that have these labels, skipping labels that match no tensor."""
    by_number = {label.number: label.reference() for label in list(labels.values())}
    found = [by_number.get(number) for number in numbers if number > _PAIRS_WITH_ANY]
    return [tensor for tensor in found if tensor is not None]


def label_synced(tensors: Sequence[Tensor]) -> None:
    """Label the parameters that have no label yet. Call it after the current group synced them."""
    group = current_communicator()
    for index, tensor in enumerate(tensors if group.size > 1 else ()):
        can_learn = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        if can_learn and id(tensor) not in labels:
            first = _PAIRS_WITH_ANY + 1 + signature_of(group.id, group.exchanges) // 2
            _set_label(tensor, first + index, group.ranks)


def reconcile_labels(
    call: Call, names: Sequence[str], tensors: Sequence[Tensor], is_average: bool
) -> None:
    """Compare the ranks' labels after their digests differed. Raise if an average mixes networks.

    Labels may differ harmlessly: one rank has replaced a tensor, teams have synced it separately,
    or this call copies one network into another. Such a tensor then pairs with any other.
    """
    members = set(call.group.ranks)
    own = [
        (label.number, members <= set(label.ranks)) if label else (_UNLABELLED, False)
        for label in map(labels.get, map(id, tensors))
    ]
    for name, tensor, *found in zip(names, tensors, *gather_small(call, own), strict=True):
        numbers = [number for number, _ in found]
        if is_average and len({number for number, is_shared in found if is_shared}) > 1:
            raise MismatchError(
                f"{call.name} at {short_path(call_site())} was given different networks of the "
                f"same shape: {name} is not the tensor that "
                f"{name_differing_ranks(numbers, call.group)} have synced with each other. "
                "Average the networks in the same order on all ranks."
            )
        if len(set(numbers)) > 1:
            _set_label(tensor, _PAIRS_WITH_ANY, ())


def _set_label(tensor: Tensor, number: int, ranks: tuple[int, ...]) -> None:
    # Under this torch setting, `Module.to` swaps tensors, which a weak reference would prevent.
    if not torch.__future__.get_swap_module_params_on_conversion():
        reference = weakref.ref(tensor, functools.partial(labels.pop, id(tensor)))
        labels[id(tensor)] = _Label(number, ranks, reference)
