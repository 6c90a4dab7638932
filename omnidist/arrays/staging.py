"""Copies tensors through a contiguous buffer when a transport cannot use their own memory."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from omnidist.arrays.plan import BUCKET_BYTES, Bucket
from omnidist.arrays.tensors import Locations, locate, mark_written

_MAX_CACHED_BUCKETS = 256  # the most buckets whose views of one buffer are cached
_BATCHED = {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64}
_HALVES = {torch.float16, torch.bfloat16}


class StagedBucket:
    """A bucket's pieces laid end to end, in a buffer on `device` that the group reuses.

    The buffer and its views are kept in `cache`, since an aligned allocation for each call would
    fragment the heap, and making the views again would cost one torch operation for each piece.
    """

    def __init__(
        self, cache: dict[Hashable, Any], bucket: Bucket, locations: Locations, device: torch.device
    ):
        self._pieces = [
            view
            for index, start, stop in bucket.pieces
            if (location := locations[index])
            for view in _views(location.tensor, start, stop)
        ]
        self._rounds = bucket.converted and any(p.dtype in _HALVES for p in self._pieces)
        # Each CUDA stream gets its own buffer, since work on another stream may still be running.
        key = device, device.type == "cuda" and torch.cuda.current_stream(device)
        buffer, views = cache.get(key, (None, {}))
        if buffer is None or len(buffer) < bucket.length or len(views) > _MAX_CACHED_BUCKETS:
            length = max(bucket.length, BUCKET_BYTES)
            buffer, views = torch.empty(length, dtype=torch.uint8, device=device), {}
        if bucket not in views:
            flat = buffer[: bucket.length].view(bucket.dtype)
            locate(flat)  # Raises inside a torch.func transform, whose tensors must not be cached.
            parts = flat.split([piece.numel() for piece in self._pieces])
            shaped = zip(parts, self._pieces, strict=True)
            views[bucket] = flat, [part.view(piece.shape) for part, piece in shaped]
            cache[key] = buffer, views
        self.flat: Tensor = views[bucket][0]
        self._parts: list[Tensor] = views[bucket][1]

    def copy_in(self) -> Tensor:
        _copy_all(self._parts, self._pieces)
        return self.flat

    def copy_out(self) -> None:
        _copy_all(self._pieces, self._parts)
        # Rewrite NaNs: on the CPU, rounding one to 16 bits gives bits that depend on the strides.
        if self._rounds and self.flat.is_cpu and math.isnan(self.flat.sum()):
            for piece, part in zip(self._pieces, self._parts, strict=True):
                piece.masked_fill_(part.isnan().to(piece.device), math.nan)


def overwrite_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source to its target, unless it is the target, and tell autograd of the write."""
    _copy_all(targets, sources)
    mark_written(targets)


@torch.inference_mode()  # the only mode in which inference tensors can be written too
def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source to its target. Ordinary tensors of one dtype share a GPU kernel launch."""
    batches: dict[Hashable, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target is source:
            continue
        if _is_ordinary(target) and _is_ordinary(source) and target.device == source.device:
            batch = batches.setdefault((target.dtype, source.dtype, target.device), ([], []))
            batch[0].append(target)
            batch[1].append(source)
        else:
            target.copy_(source)
    for batch in batches.values():
        torch._foreach_copy_(*batch)


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.dtype in _BATCHED
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor._is_zerotensor())
    )


def _views(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Yield views of elements `start` to `stop`: the end of a row, whole rows, a row's start."""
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
