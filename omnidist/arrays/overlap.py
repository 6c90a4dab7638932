"""Finds tensors that share memory, which an in-place collective would write twice.

Only addresses and strides are read. Sorting separates the tensors that cannot overlap, and
`np.shares_memory` decides the remaining cases exactly.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omnidist.arrays.tensors import Locations


class _Region(NamedTuple):
    """The range of addresses that a tensor spans."""

    start: int
    end: int
    position: int  # the tensor's index in the caller's list
    tensor: Tensor

    def axes(self) -> list[tuple[int, int]]:
        """Return (stride in bytes, length) for each axis longer than 1, sorted by stride."""
        tensor = self.tensor
        strides = (stride * tensor.itemsize for stride in tensor.stride())
        return sorted((stride, n) for stride, n in zip(strides, tensor.shape, strict=True) if n > 1)

    def footprint(self) -> NDArray[Any]:
        """Return an array at the tensor's addresses. Never read it: the memory may be a GPU's."""
        axes = self.axes()[::-1]
        interface = {
            "version": 3,
            "data": (self.start, True),
            "typestr": f"|V{self.tensor.itemsize}",
            "shape": tuple(n for _, n in axes),
            "strides": tuple(stride for stride, _ in axes),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def check_no_overlap(locations: Locations) -> None:
    if found := find_overlapping(locations):
        raise ValueError(
            "cannot write in place: tensors overlap in memory (at index "
            f"{', '.join(map(str, found))}), as an expanded view or two views of the same elements "
            "do. Pass each element once, or a clone."
        )


def find_overlapping(locations: Locations) -> list[int]:
    """Return the indices of the tensors that share an element with another, or with themselves.

    The answer is exact. For example, the columns of one matrix interleave, but do not overlap.
    """
    found: set[int] = set()
    by_device: dict[object, list[_Region]] = {}
    for index, location in enumerate(locations):
        if location and location.start:
            region = _Region(location.start, location.end, index, location.tensor)
            device = None if location.tensor.is_cpu else location.tensor.device
            by_device.setdefault(device, []).append(region)
            if not location.tensor.is_contiguous() and _overlaps_itself(region):
                found.add(index)
        elif location and location.tensor._is_zerotensor():  # Its elements share a single zero.
            found.add(index)
    pending = list(by_device.values())
    while pending:
        if len(regions := pending.pop()) < 2:
            continue
        if parts := next((parts for parts in _partitions(regions) if len(parts) > 1), None):
            pending += parts
            continue
        # No partition was found. A few regions with unusual strides, such as a diagonal, may be the
        # cause, so partition those separately, and compare each of them with all the rest.
        rows = set(_commonest_strides(regions)[:1])
        usual = [region for region in regions if rows & dict(region.axes()).keys()]
        others = [region for region in regions if not rows & dict(region.axes()).keys()]
        if usual and others:
            pending += [usual, others]
            for pair in product(usual, others):
                found |= _compare_exactly(pair)
        else:
            found |= _compare_exactly(regions)
    return sorted(found)


def _commonest_strides(regions: list[_Region]) -> list[int]:
    strides = Counter(stride for region in regions for stride, _ in region.axes() if stride)
    return [stride for stride, _ in strides.most_common(4)]


def _partitions(regions: list[_Region]) -> Iterator[list[list[_Region]]]:
    """Yield ways to split regions into parts that cannot overlap: by address, then by column."""
    yield _split_at_gaps([(region.start, region.end) for region in regions], regions)
    origin = min(region.start for region in regions)
    for row in _commonest_strides(regions):
        intervals = []
        for region in regions:
            start = (region.start - origin) % row
            reach = sum(stride % row * (n - 1) for stride, n in region.axes())
            intervals.append((start, start + reach + region.tensor.itemsize))
        parts = _split_at_gaps(intervals, regions)
        # A region that runs past the end of a row may overlap the first ones of the next row.
        spill = max(end for _, end in intervals) - row
        while len(parts) > 1 and min((each.start - origin) % row for each in parts[0]) < spill:
            parts[-1] += parts.pop(0)
        yield parts


def _split_at_gaps(intervals: list[tuple[int, int]], regions: list[_Region]) -> list[list[_Region]]:
    """Sort the regions by their intervals, and split them at each gap that no interval covers."""
    runs: list[list[_Region]] = []
    reach = -1
    for (start, end), region in sorted(zip(intervals, regions, strict=True)):
        if start >= reach:
            runs.append([])
        runs[-1].append(region)
        reach = max(reach, end)
    return runs


def _compare_exactly(regions: Sequence[_Region]) -> set[int]:
    """Return the positions of the regions that overlap another one, comparing them in pairs."""
    clear: dict[int, NDArray[Any]] = {}
    overlapping: dict[int, NDArray[Any]] = {}
    # Start with the largest. Two regions that are both known to overlap others are not compared.
    for region in sorted(regions, key=lambda region: -region.tensor.numel()):
        own = region.footprint()
        hits = [index for index, other in clear.items() if np.shares_memory(own, other)]
        overlapping |= {index: clear.pop(index) for index in hits}
        overlaps = hits or any(np.shares_memory(own, other) for other in overlapping.values())
        (overlapping if overlaps else clear)[region.position] = own
    return set(overlapping)


def _overlaps_itself(region: _Region) -> bool:
    if region.tensor.nbytes > region.end - region.start:
        return True
    # If two elements share an address, take the first axis on which their indices differ. Both can
    # be shifted until one has index 0 there, so it is enough to compare slice 0 with the rest.
    array = region.footprint()
    while array.ndim:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False
