"""Detects that a module has replaced a tensor while a `target` argument holds the old one.

A target such as `model.parameters()` has no reference to its module, so torch's global hooks report
the assignments instead.
"""

import functools
import weakref

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules import module as modules
from torch.optim import Optimizer

from omnidist.arrays.modules import TargetItem, optimizer_params
from omnidist.errors import MismatchError


class ReplacementDetector:
    """Records replacements of the tensors that a target holds directly or through an optimizer."""

    def __init__(self, items: list[TargetItem]):
        self._items: list[TargetItem] = []
        self._replaced: dict[tuple[Module, str], set[int]] = {}  # old addresses, by attribute
        self.check(items)

    def check(self, items: list[TargetItem]) -> None:
        """Raise if the target's current `items` hold a tensor that its module has replaced."""
        had_any, self._items = self._items, [each for each in items if not isinstance(each, Module)]
        if self._items and not had_any:
            _detectors().add(weakref.ref(self, _detectors().discard))
        for (module, name), old in list(self._replaced.items()):
            if (old - _addresses(module)) & _addresses(*self._items):
                raise MismatchError(
                    f"{name!r} of a {type(module).__name__} has been replaced, but target still "
                    "holds the old tensor. Give PublishedParams the module itself, whose tensors "
                    "it looks up anew at each copy."
                )
            del self._replaced[module, name]

    def record(self, module: Module, name: str, old: set[int]) -> None:
        if held := old & _addresses(*self._items):
            self._replaced.setdefault((module, name), set()).update(held)


@functools.cache
def _detectors() -> set[weakref.ref[ReplacementDetector]]:
    """Return the live detectors. The first call installs the hooks that report to them."""
    modules.register_module_parameter_registration_hook(_on_assignment)
    modules.register_module_buffer_registration_hook(_on_assignment)
    modules.register_module_module_registration_hook(_on_assignment)
    return set()


def _on_assignment(module: Module, name: str, new: object) -> None:
    if torch.compiler.is_compiling():
        return
    # Avoid `getattr`: a wrapper may forward it to an inner module that is not assigned yet.
    tables = module._parameters, module._buffers, module._modules
    old = [table[name] for table in tables if name in table]
    for reference in list(_detectors()) if old else ():
        if detector := reference():
            detector.record(module, name, _addresses(*old))


def _addresses(*holders: object) -> set[int]:
    """Return the addresses of the tensors in these modules, optimizers and tensors. Unlike ids,
    addresses also match the detached tensors of a `state_dict`."""
    tensors: list[Tensor] = []
    for holder in holders:
        if isinstance(holder, Module):
            tensors += [*holder.parameters(), *holder.buffers()]
        elif isinstance(holder, Optimizer):
            tensors += optimizer_params(holder)
        elif isinstance(holder, Tensor):
            tensors.append(holder)
    return {_address(tensor) for tensor in tensors}


def _address(tensor: Tensor) -> int:
    has_memory = type(tensor) in (Tensor, Parameter) and torch._C._has_storage(tensor)
    return (has_memory and tensor.data_ptr()) or id(tensor)
