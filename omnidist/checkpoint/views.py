"""Finds the tensors and arrays that overlap in memory, so that they can be saved as views."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # the size of the widest dtype
_SMALL_BYTES = 1 << 16


class Extent(NamedTuple):
    """The range of bytes from the lowest element of a tensor or array to its highest."""

    space: str  # the address space: "" for the CPU; on a device, each storage has its own
    start: int
    end: int
    address: int  # of the element whose indices are all 0
    strides: Sequence[int]  # in bytes
    value: Any
    storage: Any = None  # Keeps a tensor's memory alive if another thread assigns its `.data`.


def copy_overlapping(values: Iterable[Any]) -> Iterator[tuple[Tensor, list[tuple[Any, int]]]]:
    """Copy each block of memory that several values share. Yield it with the values' offsets."""
    groups: list[list[Extent]] = []
    space, end = "", 0
    for extent in sorted(filter(None, map(_extent, values)), key=lambda each: each[:2]):
        if extent.space != space or extent.start >= end:
            groups.append([])
            space, end = extent.space, extent.end
        groups[-1].append(extent)
        end = max(end, extent.end)
    # Each copy becomes a member of the zip file, and thousands are slow, so small arrays share a
    # copy. Tensors do not, since a later `torch.save` of one loaded tensor would write all of it.
    small = []
    for group in groups:
        if len(group) > 1 and not _only_interleave(group):
            start = group[0].start
            if all(each.storage is None and each.end - start <= _SMALL_BYTES for each in group):
                small.append(group)
            else:
                yield _copy([group])
    if small:
        yield _copy(small)


def is_dense(tensor: Tensor) -> bool:
    """Return whether the tensor's shape and strides say where its elements are."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def required_storage_bytes(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.itemsize if tensor.numel() else 0


def fills_its_storage(tensor: Tensor) -> bool:
    """Return whether a tensor uses all of its storage, so that saving it all wastes nothing."""
    extent = _extent(tensor)
    return bool(extent and extent.end - extent.start == extent.storage.nbytes() <= tensor.nbytes)


def _extent(value: Any) -> Extent | None:
    """Return a value's extent, or None if it is empty or its bytes cannot be copied as they are."""
    if isinstance(value, np.ndarray):
        address = value.ctypes.data
        steps = [(size - 1) * step for size, step in zip(value.shape, value.strides, strict=True)]
        start = address + sum(step for step in steps if step < 0)
        end = start + sum(map(abs, steps)) + value.itemsize
        return Extent("", start, end, address, value.strides, value) if value.nbytes else None
    if not (is_dense(value) and value.numel()) or value.is_neg():
        return None
    storage = value.untyped_storage()
    pointer = storage.data_ptr()
    space, base = ("", pointer) if value.is_cpu else (f"{value.device} {pointer}", 0)
    if not pointer or base % value.itemsize:
        return None
    start = base + value.storage_offset() * value.itemsize
    strides = [step * value.itemsize for step in value.stride()]
    end = base + required_storage_bytes(value)
    return Extent(space, start, end, start, strides, value, storage)


def _only_interleave(group: list[Extent]) -> bool:
    """Return whether the values share no byte and leave gaps, as two columns of a table do."""
    start, end = group[0].start, max(each.end for each in group)
    if sum(each.value.nbytes for each in group) >= end - start:
        return False
    is_used = np.zeros(end - start, bool)
    for each in group:
        shape, strides = (*each.value.shape, each.value.itemsize), (*each.strides, 1)
        own: Any = np.ndarray(shape, bool, is_used, each.address - start, strides)
        if own.any():
            return False
        own[...] = True
    return True


def _copy(groups: list[list[Extent]]) -> tuple[Tensor, list[tuple[Any, int]]]:
    """Copy the groups' bytes to the CPU, each padded at both ends so that any dtype can view it."""
    sources, members, size = [], [], 0
    for group in groups:
        first, end = group[0], max(each.end for each in group)
        if first.space:
            source = first.value.new_empty(0, dtype=torch.uint8).set_(first.storage)
            source = source[first.start : end]
        else:
            buffer = (ctypes.c_uint8 * (end - first.start)).from_address(first.start)
            source = torch.frombuffer(buffer, dtype=torch.uint8)
        offset = size + first.start % _ALIGNMENT
        sources.append((offset, source))
        members += [(each.value, offset + each.address - first.start) for each in group]
        size = offset + end - first.start + -end % _ALIGNMENT
    memory = torch.zeros(size, dtype=torch.uint8, device="cpu")
    for offset, source in sources:
        memory[offset : offset + source.numel()] = source
    return memory, members
