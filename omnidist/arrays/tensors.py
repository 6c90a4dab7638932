"""Finds a tensor's elements in memory, and copies them if they are not contiguous on the CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omnidist.transport.spans import Span, array_at

Tensors = Sequence[Tensor | None]

_OWN_DISPATCH = Tensor.__torch_dispatch__
_NO_VALUES = (
    "the tensor has no values in memory: it is fake, its storage has been freed, or it is inside a "
    "torch.func transform such as vmap or functionalize. Make the call outside, on a real tensor."
)


def is_dense(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.layout is torch.strided


class Location(NamedTuple):
    """Where a dense tensor's elements are in its device's memory."""

    tensor: Tensor  # On the CPU this is an alias, which keeps the memory if `.data` is replaced.
    start: int = 0  # an address; 0 if the tensor is empty, or if only torch can reach its elements
    end: int = 0
    is_direct: bool = False  # whether the values are stored there in row-major order, on the CPU

    @property
    def span(self) -> Span:
        return self.start, self.end - self.start


Locations = Sequence[Location | None]


def locate(tensor: Tensor) -> Location:
    """Return the tensor's `Location`. Raises `TypeError` unless it is dense and has values."""
    if tensor.layout is not torch.strided:
        raise TypeError(f"this needs a dense tensor, not {tensor.layout}; use .to_dense()")
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no values to exchange")
    if tensor.is_nested or tensor.is_quantized:
        raise TypeError("quantized and nested tensors cannot be exchanged")
    is_cpu, is_wrapper = tensor.is_cpu, type(tensor).__torch_dispatch__ is not _OWN_DISPATCH
    if not (tensor.numel() and (is_cpu or tensor.is_cuda or tensor.is_mps)):
        return Location(tensor)
    if is_cpu and not is_wrapper:
        tensor = tensor.detach()
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:
        raise TypeError(_NO_VALUES) from None
    if is_wrapper and storage.device.type != "meta":  # a real wrapper such as DTensor, not a fake
        return Location(tensor)
    start = 0 if is_wrapper else tensor.data_ptr()
    offset = tensor.storage_offset() * tensor.itemsize
    if is_contiguous := tensor.is_contiguous():
        extent = tensor.nbytes
    else:
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        extent = (1 + sum((n - 1) * step for n, step in axes)) * tensor.itemsize
    if start > offset and offset + extent <= storage.nbytes():
        is_direct = is_cpu and is_contiguous and not (tensor.is_neg() or tensor.is_conj())
        return Location(tensor, start, start + extent, is_direct)
    if tensor._is_zerotensor():
        return Location(tensor)
    raise TypeError(_NO_VALUES)


def locate_all(tensors: Tensors) -> Locations:
    return [None if tensor is None else locate(tensor) for tensor in tensors]


def in_host_memory(location: Location, with_values: bool = True) -> Location:
    """Return `location` if it `is_direct`, or else that of a contiguous copy on the CPU."""
    if location.is_direct:
        return location
    like = torch.empty(location.tensor.shape, dtype=location.tensor.dtype, device="cpu")
    return locate(like.copy_(location.tensor.detach()) if with_values else like)


def to_bytes(tensor: Tensor) -> bytes:
    """Return the tensor's elements in row-major order."""
    location = in_host_memory(locate(tensor))
    return array_at(location.span).tobytes()


def from_bytes(data: bytearray, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Return a CPU tensor that shares its memory with `data`."""
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


def mark_written(tensors: Tensors) -> None:
    """Tell autograd of a write through a pointer, so that it does not use a stale saved tensor."""
    for tensor in tensors:
        if tensor is not None and not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
