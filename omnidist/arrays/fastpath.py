"""Runs a whole collective in the C extension (the fast path), or falls back to the Python path."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from omnidist.arrays.dtypes import is_mapping, read_value
from omnidist.arrays.modules import TargetItem, target_items
from omnidist.arrays.pairing import label_synced, labels
from omnidist.calls.call import Call, read_argument
from omnidist.calls.modes import MODE_CHECKS, MODULE_GETATTR, mode_guard
from omnidist.native import extension
from omnidist.transport.collective.base import Op

T = TypeVar("T")

# torch's public function only wraps this private one, and takes three times as long.
increment_version = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)


class TargetKind(IntEnum):
    """Which tensors a collective exchanges. Numbered as in native/bind/torch_targets.h."""

    GRADIENTS = 0
    STATE = 1  # parameters and buffers
    TENSOR = 2
    VALUE = 3  # a copy of the argument, which the call returns
    ROWS = 4  # the argument, whose rows the call joins with the other ranks'
    # In these the target is a pair: a tensor, and a list of tensors or None.
    ALL_GATHERED = 5
    GATHERED = 6
    SCATTERED = 7


@dataclass(frozen=True)  # Without slots: under torch 2.4, dynamo takes a weak reference.
class FastCollective(Generic[T]):
    """A collective that has both a fast path and a Python path.

    The two paths give the same bits, so each rank takes whichever one it can.
    """

    name: str
    kind: TargetKind
    op: Op | None  # None if the data is only copied
    python_path: Callable[[Call, Any, Any, Any], T]  # given the call, target, op and argument
    tag: int | None = None  # If set, the ranks compare it instead of the labels of pairing.py.

    def run(self, target: object, argument: object) -> T:
        """Run the collective. `argument` is a weight, or the root's rank if `op` is None.

        Returns True if the fast path has made a call that has no result.
        """
        outcome = NotImplemented
        if try_collective and not is_dynamo_compiling():
            outcome = try_collective(self.name, self.kind, self.op, self.tag, target, argument)
            if outcome is not None and outcome is not NotImplemented:
                return outcome  # type: ignore[no-any-return]
        if guard := mode_guard():
            return guard(self._run_again, target, argument, outcome, True)  # type: ignore[no-any-return]
        return self._run_again(target, argument, outcome, False)

    def _run_again(self, target: object, argument: object, outcome: Any, was_guarded: bool) -> T:
        """Try the fast path once more if that may help, and otherwise take the Python path.

        C declines in the modes that need a guard. It also reads neither arrays nor iterators.
        """
        if try_collective and outcome is NotImplemented:
            readable = read_argument(self._convert, target)
            if was_guarded or readable is not target:
                outcome = try_collective(
                    self.name, self.kind, self.op, self.tag, readable, argument
                )
            if self.kind <= TargetKind.STATE:
                target = readable  # The conversion may have used up a generator.
        if outcome is not None and outcome is not NotImplemented:
            return outcome  # type: ignore[no-any-return]
        with Call(self.name, tried_fast_path=outcome is None) as call:
            return self.python_path(call, target, self.op, argument)

    def _convert(self, target: object) -> object:
        """Return the target in a form that C can read: a list for an iterator, or a tensor."""
        if isinstance(target, TargetItem):
            return target
        if self.kind <= TargetKind.STATE:
            return target_items(target)
        is_value = self.kind in (TargetKind.VALUE, TargetKind.ROWS) and not is_mapping(target)
        return read_value(target)[0] if is_value else target


def _load_fast_path() -> Callable[..., Any] | None:
    """Return the C function, or None if the extension or torch's DLPack C table is missing."""
    table = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    classes = Tensor, torch.nn.Parameter, torch.nn.Module, torch.optim.Optimizer, torch.ScriptObject
    clone = partial(torch.clone, memory_format=torch.contiguous_format)
    functions = Tensor.detach, clone, increment_version, MODULE_GETATTR, MODE_CHECKS
    is_usable = extension and extension.register_torch(
        table, *classes, torch.UntypedStorage, *functions, labels, label_synced
    )
    return extension.try_collective if is_usable else None


try_collective = _load_fast_path()
