"""Where a tensor's elements lie, and copies of them for when that will not do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omnidist.transport.spans import Span, array_at

Tensors = Sequence[Tensor | None]

_NO_VALUES = (
    "the tensor has no values in memory: it is fake, its storage has been freed, or it is inside a "
    "torch.func transform such as vmap or functionalize. Make the call outside, on a real tensor."
)


def is_dense(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.layout is torch.strided


def extent_of(tensor: Tensor) -> int:
    """In bytes, from a dense tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((n - 1) * step for n, step in axes)) * tensor.itemsize


def start_of(tensor: Tensor) -> int:
    """The first element's address on its device. Raises unless the tensor is dense and has values.

    It is 0 if there is no element, or if only torch knows how to get at them.
    """
    if not is_dense(tensor):
        raise TypeError(f"this needs a dense tensor, not {tensor.layout}; use .to_dense()")
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no values to exchange")
    if tensor.is_nested or tensor.is_quantized:
        raise TypeError("quantized and nested tensors cannot be exchanged")
    if not (tensor.numel() and (tensor.is_cpu or tensor.is_cuda or tensor.is_mps)):
        return 0
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:
        raise TypeError(_NO_VALUES) from None
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # as of a DTensor
        if storage.device.type == "meta":
            raise TypeError(_NO_VALUES)
        return 0
    offset = int(tensor.storage_offset()) * tensor.itemsize
    start = tensor.data_ptr()
    if start > offset and offset + extent_of(tensor) <= storage.nbytes():
        return start
    if tensor._is_zerotensor():
        return 0
    raise TypeError(_NO_VALUES)


def address_of(tensor: Tensor) -> int:
    """As `start_of`, but 0 unless the values lie there in logical order, on the CPU."""
    start = start_of(tensor)
    is_plain = start and tensor.is_cpu and tensor.is_contiguous()
    return start if is_plain and not (tensor.is_neg() or tensor.is_conj()) else 0


def in_host_memory(tensor: Tensor, with_values: bool = True) -> Tensor:
    """The tensor itself if it has an address, and else one like it that has."""
    if address_of(tensor):
        return tensor
    like = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return like.copy_(tensor.detach()) if with_values else like


def host_span(tensor: Tensor) -> Span:
    """Of a tensor from `in_host_memory`."""
    return start_of(tensor), tensor.nbytes


def to_bytes(tensor: Tensor) -> bytes:
    """The elements in logical order."""
    return array_at(host_span(tensor := in_host_memory(tensor))).tobytes()


def from_bytes(data: bytearray, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A CPU tensor over `data`."""
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


def note_written(tensors: Tensors) -> None:
    """Writing by pointer goes unseen by autograd, which could then use a stale saved tensor."""
    for tensor in tensors:
        if tensor is not None and not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
