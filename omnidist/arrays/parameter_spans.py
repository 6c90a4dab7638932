"""Finds the memory of a target's parameters and buffers, for `PublishedParams` to copy."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from omnidist.arrays import fastpath
from omnidist.arrays.modules import TargetItem, named_state, target_items
from omnidist.arrays.plan import specs_of
from omnidist.arrays.replacements import ReplacementDetector
from omnidist.arrays.staging import overwrite_all
from omnidist.arrays.tensors import in_host_memory, locate
from omnidist.calls.mismatch import describe_spec
from omnidist.errors import MismatchError
from omnidist.native import extension
from omnidist.transport.spans import Spans

T = TypeVar("T")


class ParameterSpans:
    """Looks up a target's tensors again at each copy. Their dtypes and shapes must not change."""

    def __init__(self, target: object, items: list[TargetItem]):
        """Keep `target`. If it can be read only once, like a generator, keep its `items`."""
        is_rereadable = list(map(id, target_items(target))) == list(map(id, items))
        self._target = target if is_rereadable else items
        tensors = named_state(items)[1]
        self._replacements = ReplacementDetector(items)
        self._specs = specs_of([locate(tensor).tensor for tensor in tensors])
        self.length = sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        self._signature = None  # the C extension's signature of the tensors at their last check

    def read(self, copy: Callable[..., T], *arguments: object) -> T:
        """Return `copy(spans, *arguments)`, where the spans hold the tensors' values."""
        if found := self._try_fast_path():
            return copy(found[1], *arguments)
        locations = [in_host_memory(locate(tensor)) for tensor in self._checked_tensors()]
        return copy([location.span for location in locations], *arguments)

    def overwrite(self, fill: Callable[[Spans], T]) -> T:
        """Overwrite the tensors with what `fill(spans)` writes, and return `fill`'s result."""
        if found := self._try_fast_path():
            result = fill(found[1])
            fastpath.increment_version(found[2])
            return result
        locations = [locate(tensor) for tensor in self._checked_tensors()]
        staged = [in_host_memory(location, with_values=False) for location in locations]
        result = fill([location.span for location in staged])
        overwrite_all([each.tensor for each in locations], [each.tensor for each in staged])
        return result

    def _try_fast_path(self) -> Any:
        """Return (signature, spans, tensors, storages), or None if C cannot read the tensors."""
        self._replacements.check(items := target_items(self._target))
        found = extension.read_state(items) if fastpath.try_collective else NotImplemented
        if found is NotImplemented:
            return None
        if found[0] != self._signature:
            self._checked_tensors()
            self._signature = found[0]
        return found

    def _checked_tensors(self) -> list[torch.Tensor]:
        names, tensors = named_state(target_items(self._target))
        for name, now, then in itertools.zip_longest(names, specs_of(tensors), self._specs):
            if now != then:
                change = f"has {len(tensors)} tensors, but had {len(self._specs)}"
                if len(tensors) == len(self._specs):
                    change = f"has {describe_spec(now)} for {name}, but had {describe_spec(then)}"
                raise MismatchError(
                    f"target {change} when its PublishedParams was made. After such a change, make "
                    "a new one on every rank."
                )
        return tensors
