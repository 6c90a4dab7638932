"""Cuts a list of tensors into buckets, each of which is sent in one exchange.

The plan depends only on dtypes and shapes, never on strides or devices, so ranks whose signatures
agree also make the same exchanges.
"""

import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch

from omnidist.calls.signature import Spec, check_tensor_count
from omnidist.transport.collective.base import Accumulator, Op
from omnidist.transport.hashing import stable_hash

BUCKET_BYTES = 4 << 20  # the largest bucket in host memory, which bounds the staging buffers

_ACCUMULATORS = {
    torch.float32: Accumulator.FLOAT32,
    torch.complex64: Accumulator.FLOAT32,
    torch.float64: Accumulator.FLOAT64,
    torch.complex128: Accumulator.FLOAT64,
    torch.int64: Accumulator.INT64,
}
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_MEANS = (Op.MEAN, Op.IDEMPOTENT_MEAN)


@dataclass(frozen=True, slots=True, eq=False)
class Bucket:
    """The pieces of tensors that are sent in one exchange, all in the same dtype."""

    dtype: torch.dtype
    accumulator: Accumulator
    pieces: list[tuple[int, int, int]]  # (tensor index, start, stop), in row-major order
    length: int  # in bytes
    converted: bool  # whether any piece must be converted to `dtype`


@dataclass(frozen=True, slots=True)
class Plan:
    signature: int
    specs: tuple[Spec, ...]
    op: Op | None
    buckets: list[Bucket]  # at least one, so that the signature is always compared
    length: int  # of all tensors, in bytes


def specs_of(tensors: Iterable[torch.Tensor | None]) -> tuple[Spec, ...]:
    return tuple([None if each is None else (each.dtype, tuple(each.shape)) for each in tensors])


@functools.lru_cache(maxsize=256)
def make_plan(terms: Hashable, specs: tuple[Spec, ...], op: Op | None, bucket_bytes: int) -> Plan:
    """Plan a reduction, or a broadcast if `op` is None. `terms` only go into the signature."""
    check_tensor_count(len(specs))
    length = 0
    by_dtype: dict[torch.dtype, list[tuple[int, torch.dtype, int]]] = {}
    for index, spec in enumerate(specs):
        if spec:
            dtype = spec[0] if op is None else accumulation_dtype(spec[0], op)
            if count := torch.Size(spec[1]).numel():
                by_dtype.setdefault(dtype, []).append((index, spec[0], count))
                length += count * spec[0].itemsize
    buckets = [each for item in by_dtype.items() for each in _cut_into_buckets(*item, bucket_bytes)]
    accumulator = Accumulator.FLOAT32 if op in _MEANS else Accumulator.INT64
    empty = Bucket(torch.int64, accumulator, [], 0, False)
    return Plan(stable_hash(terms, specs, op), specs, op, buckets or [empty], length)


def accumulation_dtype(dtype: torch.dtype, op: Op) -> torch.dtype:
    """Return the dtype in which `op` is computed, or raise `TypeError` if `dtype` has no `op`."""
    name = "mean" if op in _MEANS else op.name.lower()
    if dtype.is_complex:
        if op is Op.SUM or op in _MEANS:
            return torch.promote_types(dtype, torch.complex64)
    elif dtype.is_floating_point:
        if op < Op.BAND:
            return dtype if dtype is torch.float64 else torch.float32
    elif op in _MEANS:
        raise TypeError(f"a mean cannot be written into a tensor of {dtype}; use dist_avg()")
    elif dtype in _INTEGERS or dtype in (torch.uint16, torch.uint32):
        return torch.int64
    raise TypeError(f"the operation {name!r} is not defined for {dtype}")


def _cut_into_buckets(
    dtype: torch.dtype, tensors: list[tuple[int, torch.dtype, int]], bucket_bytes: int
) -> list[Bucket]:
    capacity = bucket_bytes // dtype.itemsize
    converted = {index for index, own, _ in tensors if own is not dtype}
    groups: list[list[tuple[int, int, int]]] = []
    room = 0
    for index, _, count in tensors:
        start = 0
        while start < count:
            if room == 0:
                groups.append([])
                room = capacity
            stop = min(count, start + room)
            groups[-1].append((index, start, stop))
            room -= stop - start
            start = stop
    return [
        Bucket(
            dtype,
            _ACCUMULATORS.get(dtype, Accumulator.INT64),  # A broadcast ignores the accumulator.
            pieces,
            sum(stop - start for _, start, stop in pieces) * dtype.itemsize,
            any(index in converted for index, _, _ in pieces),
        )
        for pieces in groups
    ]
