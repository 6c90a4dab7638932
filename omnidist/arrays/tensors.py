"""Where a tensor's elements lie, and copies of them for when that will not do."""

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
    """Where a dense tensor's elements are, on its device."""

    tensor: Tensor  # On the CPU an alias, which keeps its memory whatever other threads assign.
    start: int = 0  # stays 0 if there is no element, or if only torch knows how to get at them
    end: int = 0
    is_direct: bool = False  # The values lie there in logical order, on the CPU.

    @property
    def span(self) -> Span:
        return self.start, self.end - self.start


Locations = Sequence[Location | None]


def locate(tensor: Tensor) -> Location:
    """Raises unless the tensor is dense and has values."""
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
    if is_wrapper and storage.device.type != "meta":  # such as a DTensor, but not a fake one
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
    """The same place if it is direct, and else that of a new tensor like it."""
    if location.is_direct:
        return location
    like = torch.empty(location.tensor.shape, dtype=location.tensor.dtype, device="cpu")
    return locate(like.copy_(location.tensor.detach()) if with_values else like)


def to_bytes(tensor: Tensor) -> bytes:
    """The elements in logical order."""
    place = in_host_memory(locate(tensor))
    return array_at(place.span).tobytes()


def from_bytes(data: bytearray, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A CPU tensor over `data`."""
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


def mark_written(tensors: Tensors) -> None:
    """Writing by pointer goes unseen by autograd, which could then use a stale saved tensor."""
    for tensor in tensors:
        if tensor is not None and not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
