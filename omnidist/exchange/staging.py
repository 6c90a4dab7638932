"""Tensors that cannot go by pointer are copied, a bucket at a time, in logical order."""

import ctypes
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from omnidist.exchange.plan import Bucket, Spec

Tensors = Sequence[Tensor | None]

_STRIDED = torch.strided


def survey(tensors: Tensors) -> tuple[tuple[Spec, ...], list[int], bool]:
    """Each tensor's spec and address, and whether all of them can go by that address.

    The address of a tensor that must be staged, or is sparse, is 0.
    """
    specs: list[Spec] = []
    addresses = []
    direct = True
    for tensor in tensors:
        if tensor is None:
            specs.append(None)
            addresses.append(0)
            continue
        specs.append((tensor.dtype, tensor.shape))
        if (
            tensor.layout is _STRIDED
            and tensor.is_cpu
            and tensor.is_contiguous()
            and not tensor.is_neg()
        ):
            address = tensor.data_ptr()  # 0 if it is empty, or a subclass that only wraps tensors
        elif tensor.is_meta:
            raise TypeError("a tensor on the meta device has no values to exchange")
        else:
            address = 0
        addresses.append(address)
        if not address:
            direct = False
    return tuple(specs), addresses, direct


def is_dense(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.layout is _STRIDED


def check_dense(tensors: Tensors) -> None:
    for tensor in tensors:
        if tensor is not None and not is_dense(tensor):
            raise TypeError(f"this needs a dense tensor, not {tensor.layout}; use .to_dense()")


@torch.inference_mode()
def stage(
    bucket: Bucket, tensors: Tensors, buffer: Tensor, device: torch.device | None = None
) -> Tensor:
    """Copy the bucket's pieces into one flat tensor on `device`.

    By default that is the CPU, and the tensor is a view of `buffer`.
    """
    first = tensors[bucket.pieces[0][0]]
    assert first is not None
    flat = host = buffer[: sum(bucket.lengths)].view(bucket.dtype)
    if device or not first.is_cpu:  # Joined on their own device, the pieces cross in one copy.
        flat = torch.empty_like(host, device=device or first.device)
    for part, view in _pairs(bucket, tensors, flat):
        part.copy_(view)
    return flat if device or flat is host else host.copy_(flat)


@torch.inference_mode()  # also the only mode in which inference tensors can be written
def unstage(bucket: Bucket, tensors: Tensors, flat: Tensor) -> None:
    first = tensors[bucket.pieces[0][0]]
    assert first is not None
    for part, view in _pairs(bucket, tensors, flat.to(first.device)):
        view.copy_(part)


def to_bytes(tensor: Tensor) -> bytes:
    """The elements in logical order."""
    address = 0 if tensor.is_conj() else survey([tensor])[1][0]
    if not address:
        check_dense([tensor])
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        address = tensor.data_ptr()
    return bytes((ctypes.c_char * tensor.nbytes).from_address(address))


def from_bytes(data: bytearray, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A CPU tensor over `data`."""
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


def _pairs(bucket: Bucket, tensors: Tensors, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    at = 0
    for index, start, stop in bucket.pieces:
        tensor = tensors[index]
        assert tensor is not None
        for view in _views(tensor, start, stop):
            yield flat[at : at + view.numel()].view(view.shape), view
            at += view.numel()


def _views(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that cover elements `start` to `stop`: a part of a row, whole rows, a part of a row."""
    if stop - start == tensor.numel():
        yield tensor
        return
    width = tensor.numel() // len(tensor)
    while start < stop:
        row, column = divmod(start, width)
        rows = 0 if column else (stop - start) // width
        count = rows * width or min(stop - start, width - column)
        if rows:
            yield tensor[row : row + rows]
        else:
            yield from _views(tensor[row], column, column + count)
        start += count
