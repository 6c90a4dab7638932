"""Runs a whole collective in the C extension (the fast path), or falls back to the Python path."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from omnidist.arrays.dtypes import USUAL_TYPES, read_value
from omnidist.arrays.modules import TargetItem, target_items
from omnidist.arrays.pairing import label_synced, labels
from omnidist.calls.call import Call, Stopwatch, read_argument
from omnidist.calls.modes import mode_guard
from omnidist.native import load_extension
from omnidist.runtime.group import current_communicator
from omnidist.runtime.process import process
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


@dataclass(frozen=True)  # Without slots: under torch 2.4, dynamo takes a weak reference.
class FastCollective(Generic[T]):
    """A collective that has both a fast path and a Python path.

    The two paths give the same bits, so each rank takes whichever one it can.
    """

    name: str
    kind: TargetKind
    op: Op | None  # None for a broadcast
    python_path: Callable[[Call, Any, Any, Any], T]  # given the call, target, op and argument
    tag: int | None = None  # If set, the ranks compare it instead of the labels of pairing.py.

    def run(
        self, target: object, argument: object, original: object = None, is_guarded: bool = False
    ) -> T:
        """Run the collective. `argument` is the source rank of a broadcast, or else a weight.

        If `_fall_back` retries with a converted `target`, `original` is kept for the Python path.
        This method does `Call`'s bookkeeping itself, since a `Call` costs more than the C code.
        """
        if not is_guarded and (guard := mode_guard()):
            return guard(self.run, target, argument, original, is_guarded=True)  # type: ignore[no-any-return]
        group, outcome = current_communicator(), NotImplemented
        settings = group.settings
        if try_collective and not (
            process.no_collectives_scopes or group.failure or settings.strict or settings.trace
        ):
            try:
                group.busy_lock.pop()
            except IndexError:  # The group is busy, and `Call` raises the error for that.
                return self._fall_back(target, argument, original, tried_fast_path=False)
            group.call = self.name
            group.calls += 1
            stopwatch = Stopwatch(group) if process.call_observers else None
            try:
                outcome = try_collective(
                    group.transport.channel or group.transport,
                    group.size,
                    group.rejected_calls,
                    self.name,
                    self.kind,
                    self.op,
                    target,
                    argument,
                    self.tag,
                )
                if outcome is not NotImplemented:
                    group.exchanges += 1
            except BaseException as error:
                group.abandon_exchange(error)
                raise
            finally:
                group.busy_lock.append(True)
                if group.failure:
                    group.free_resources()
            if outcome is not None and outcome is not NotImplemented:
                if stopwatch:
                    stopwatch.report(self.name, getattr(outcome, "nbytes", outcome))
                return outcome  # type: ignore[no-any-return]
            group.calls -= 1
        return self._fall_back(target, argument, original, tried_fast_path=outcome is None)

    def _fall_back(
        self, target: object, argument: object, original: object, tried_fast_path: bool
    ) -> T:
        # The C extension reads neither arrays nor iterators, so convert those and try it once more.
        # Anything else, such as a mapping, takes the Python path.
        may_retry = try_collective and original is None and not tried_fast_path
        if may_retry and not isinstance(target, TargetItem):
            if self.kind is TargetKind.VALUE:
                if type(target) in USUAL_TYPES or not isinstance(target, Mapping):
                    return self.run(read_argument(read_value, target)[0], argument, original=target)
            elif self.kind is not TargetKind.TENSOR:
                items = read_argument(target_items, target)
                return self.run(items, argument, original=items)
        with Call(self.name, tried_fast_path) as call:
            given = target if original is None else original
            return self.python_path(call, given, self.op, argument)


def _load_fast_path() -> Callable[..., Any] | None:
    """Return the C function, or None if the extension or torch's DLPack C table is missing."""
    try:
        extension = load_extension()
    except OSError:
        return None
    table = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    classes = Tensor, torch.nn.Parameter, torch.nn.Module, torch.optim.Optimizer, torch.ScriptObject
    clone = partial(torch.clone, memory_format=torch.contiguous_format)
    functions = Tensor.detach, clone, increment_version, labels, label_synced
    return (
        extension.try_collective if extension.register_torch(table, *classes, *functions) else None
    )


try_collective = _load_fast_path()
