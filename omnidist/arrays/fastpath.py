"""The native path: the kernel makes the whole call, or else hands it on to the plain path."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from omnidist.arrays.dtypes import USUAL_TYPES, read_value
from omnidist.arrays.modules import Leaf, leaves
from omnidist.arrays.pairing import label_synced, labels
from omnidist.calls.call import Call, Stopwatch, counting_errors
from omnidist.calls.modes import detour
from omnidist.native import load_kernel
from omnidist.runtime.group import current_communicator
from omnidist.runtime.process import process
from omnidist.transport.collective.base import Op

T = TypeVar("T")

# The public function only wraps the private one, and takes three times as long.
increment_version = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)


class Kind(IntEnum):
    """What a collective exchanges of its target. Numbered as in native/bind/torch_targets.h."""

    GRADIENTS = 0
    STATE = 1  # parameters and buffers
    TENSOR = 2
    VALUE = 3  # a copy, which it returns


@dataclass(frozen=True)  # Without slots: under torch 2.4, dynamo takes a weak reference.
class Collective(Generic[T]):
    """One that has both paths. They give the same bits, and each rank takes whichever it can."""

    name: str
    kind: Kind
    op: Op | None  # None for a broadcast
    plain: Callable[[Call, Any, Any, Any], T]  # is given the target, `op` and the argument
    tag: int | None = None  # goes into the native path's signature, in place of the labels

    def run(
        self, target: object, argument: object, given: object = None, is_safe: bool = False
    ) -> T:
        """The argument is a broadcast's source, or else a weight. `given` is for `_hand_on`.

        This is `Call`'s frame over again, for the usual case: that one costs more than the kernel.
        """
        if not is_safe and (through := detour()):
            return through(self.run, target, argument, given, is_safe=True)  # type: ignore[no-any-return]
        group, outcome = current_communicator(), NotImplemented
        settings = group.settings
        if attempt and not (process.bans or group.failure or settings.strict or settings.trace):
            try:
                group.baton.pop()
            except IndexError:
                return self._hand_on(target, argument, given, has_tried=False)  # `Call` says why.
            group.call = self.name
            group.calls += 1
            stopwatch = Stopwatch(group) if process.observers else None
            try:
                outcome = attempt(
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
                group.abandon(error)
                raise
            finally:
                group.baton.append(True)
                if group.failure:
                    group.free()
            if outcome is not None and outcome is not NotImplemented:
                if stopwatch:
                    stopwatch.report(self.name, getattr(outcome, "nbytes", outcome))
                return outcome  # type: ignore[no-any-return]
            group.calls -= 1
        return self._hand_on(target, argument, given, has_tried=outcome is None)

    def _hand_on(self, target: object, argument: object, given: object, has_tried: bool) -> T:
        # The kernel reads neither arrays nor iterators. It gets one more look, at what they hold.
        # A mapping has only the plain path.
        if attempt and given is None and not has_tried and not isinstance(target, Leaf):
            if self.kind is Kind.VALUE:
                if type(target) in USUAL_TYPES or not isinstance(target, Mapping):
                    return self.run(counting_errors(read_value, target)[0], argument, given=target)
            elif self.kind is not Kind.TENSOR:
                items = counting_errors(leaves, target)
                return self.run(items, argument, given=items)
        with Call(self.name, has_tried) as call:
            return self.plain(call, target if given is None else given, self.op, argument)


def _load() -> Callable[..., Any] | None:
    """None without the kernel, and with a torch that does not offer it DLPack's table."""
    try:
        kernel = load_kernel()
    except OSError:
        return None
    table = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    classes = Tensor, torch.nn.Parameter, torch.nn.Module, torch.optim.Optimizer, torch.ScriptObject
    clone = partial(torch.clone, memory_format=torch.contiguous_format)
    functions = Tensor.detach, clone, increment_version, labels, label_synced
    return kernel.attempt if kernel.know_torch(table, *classes, *functions) else None


attempt = _load()
