"""Finding tensors that share memory, which an in-place collective would write twice."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnidist.exchange.staging import Tensors, check_dense, survey


def are_apart(addresses: Sequence[int], sizes: Sequence[int]) -> bool:
    """The quick test, for contiguous CPU tensors. One without an address fails it."""
    if len(sizes) == 1:
        return addresses[0] > 0
    end = 1
    for start, size in sorted(zip(addresses, sizes)):  # noqa: B905 (`strict` costs 0.3 us)
        if size:
            if start < end:
                return False
            end = start + size
    return True


def check_apart(tensors: Tensors) -> None:
    """The quick test where it applies, and else the exact one. Raises as `refuse` does."""
    _, addresses, direct = survey(tensors)
    if not (direct and are_apart(addresses, [0 if t is None else t.nbytes for t in tensors])):
        check_dense(tensors)
        if find_overlapping(tensors):
            refuse(tensors)


def refuse(tensors: Tensors) -> NoReturn:
    """Say why these tensors cannot be written in place: some are sparse, or overlap."""
    check_dense(tensors)
    which = ", ".join(map(str, find_overlapping(tensors)))
    raise ValueError(
        f"cannot write in place: tensors overlap in memory (at index {which}), as an expanded "
        "view or two views of the same elements do. Pass each element once, or a clone."
    )


def find_overlapping(tensors: Tensors) -> list[int]:
    """The indices of the tensors that share an element with another, or with themselves.

    Exact: the columns of one matrix interleave, but do not overlap.
    """
    found = set()
    extents = []
    for index, tensor in enumerate(tensors):
        if tensor is None or not tensor.numel() or not tensor.data_ptr():
            continue
        if _overlaps_itself(tensor):
            found.add(index)
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        start = tensor.data_ptr()
        extents.append((str(tensor.device), start, start + (last + 1) * tensor.itemsize, index))
    reaching: list[tuple[str, int, int]] = []
    for device, start, end, index in sorted(extents):
        reaching = [other for other in reaching if other[0] == device and other[1] > start]
        for _, _, other in reaching:
            if np.shares_memory(_footprint(tensors[index]), _footprint(tensors[other])):
                found |= {index, other}
        reaching.append((device, end, index))
    return sorted(found)


def _overlaps_itself(tensor: Tensor) -> bool:
    axes = sorted((step, n) for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    reach = 0
    for step, n in axes:
        if step == 0:
            return True
        if step <= reach:  # Axes interleave, which only `as_strided` and `unfold` bring about.
            offsets = sum(np.ix_(*(np.arange(n) * step for step, n in axes)), np.zeros((), int))
            return len(np.unique(offsets)) < tensor.numel()
        reach += (n - 1) * step
    return False


def _footprint(tensor: Tensor | None) -> NDArray[Any]:
    """An array at the tensor's addresses, to be compared and never read: it may be on a GPU."""
    assert isinstance(tensor, torch.Tensor)
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
