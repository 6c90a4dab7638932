"""What a replica does around the steps of optimizers, through torch's global hooks.

A step is local, so it mostly just takes notes, and the next average acts on them:

    step of                  then
    replicated parameters    its first three steps ask for a comparison at the next average
    the same, if no average  the ranks compare in the step itself, since no average may ever come
      came since the last
    other parameters         its first three steps, and each 100th, ask for such a comparison; if no
                               average comes, the ranks compare on the board, and nobody waits
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from omnidist.exchange.targets import Leaf, optimized
from omnidist.exchange.tracing import is_capturing
from omnidist.ops.drift import CHECK_EVERY, DriftCheck, replicated
from omnidist.ops.replicas import state_average
from omnidist.world.group import get_group
from omnidist.world.process import process

# This is private. It gives the number of the backward pass that runs in this thread, or else -1.
current_pass = torch._C._current_graph_task_id

HAS_STEPPED, WANTS_CHECK = 1, 2  # the bits of `StepTracker.flags`

_FIRST_STEPS = 3  # Adam's first has the same size for any gradient, so one would not do.

paused: "list[StepTracker]" = []  # once for each open `paused()` block

_keys = itertools.count()
_trackers: "weakref.WeakValueDictionary[int, StepTracker]" = weakref.WeakValueDictionary()
# For each optimizer, its number of parameters and the keys of the trackers that its steps concern.
_concerned: "weakref.WeakKeyDictionary[Optimizer, tuple[int, list[int]]]" = (
    weakref.WeakKeyDictionary()
)


@dataclass(slots=True)
class _Record:
    """What a tracker knows of one optimizer."""

    size: int  # its number of parameters
    has_own: bool = False  # whether any of those belong to the tracker's target
    has_others: bool = False  # whether any are in no replica
    steps: int = 0
    averages: int = -1  # the target's, at the previous step
    unaveraged: int = 0  # steps with no average since the one before


class StepTracker:
    """Follows the steps that concern one target, for as long as the target lives."""

    def __init__(self, name: str, items: list[Leaf], owner: object, drift: DriftCheck | None):
        """`owner` is the target's value in `replicated`; None for DistributedDataParallel's."""
        self.averages = 0
        self.flags = 0  # since the last average
        self.weight: float | None = None  # of the last average
        self.drift = drift
        self._name, self._owner, self._group = f"step of {name}", owner, get_group()
        self._thread = threading.get_ident()  # the one that trains the target
        self._records = weakref.WeakKeyDictionary[Optimizer, _Record]()
        modules = [item for item in items if isinstance(item, Module)]
        self._modules = list(map(weakref.ref, modules))
        self._with_buffers: list[weakref.ref[Module]] = []
        self._average_buffers = state_average(self._name)
        self._key = next(_keys)
        # The modules keep it alive, even once their parameters have all been replaced.
        self._holders = [weakref.finalize(module, id, self) for module in modules]
        if self._group.size > 1:
            _trackers[self._key] = self
            _concerned.clear()
            _add_hook(register_optimizer_step_pre_hook, StepTracker._before_step)

    def close(self) -> None:
        for holder in self._holders:
            holder.detach()
        self.drift = None
        if _trackers.pop(self._key, None):
            _concerned.clear()

    def _is_concerned(self, optimizer: Optimizer) -> bool:
        """Sort the optimizer's parameters, and return whether its steps matter to this tracker."""
        params, record = optimized(optimizer), self._records.get(optimizer)
        if not record or record.size != len(params):
            record = self._records[optimizer] = _Record(len(params))
        modules = [module for reference in self._modules if (module := reference()) is not None]
        owners = {replicated[id(param)][0] for param in params if id(param) in replicated}
        others = {id(param) for param in params if id(param) not in replicated}
        members = (id(param) for module in modules for param in module.parameters())
        has_own = self._owner in owners or bool(others and not others.isdisjoint(members))
        if has_own and self._owner and not record.has_own:
            self._find_buffers(modules)  # only now, since a first forward pass may add some
        record.has_own, record.has_others = has_own, bool(others and self._owner and self.drift)
        return record.has_own or record.has_others

    def _find_buffers(self, modules: list[Module]) -> None:
        parts = [part for module in modules for part in module.modules() if _float_buffers(part)]
        self._with_buffers = list(map(weakref.ref, parts))
        if parts:
            _add_hook(register_optimizer_step_post_hook, StepTracker._after_step)

    def _before_step(self, optimizer: Optimizer) -> None:
        record, drift, group = self._records[optimizer], self.drift, get_group()
        if not drift or self in paused or (group is not self._group and group.size == 1):
            return
        record.steps += 1
        if record.has_own:
            self._note_own_step(optimizer, record, drift)
        # Another thread's steps are in no order with the averages, and another team's are its own.
        if (
            record.has_others
            and threading.get_ident() == self._thread
            and (group is self._group or set(self._group.ranks) <= set(group.ranks))
            and not paused
        ):
            if record.steps == _FIRST_STEPS or record.steps % CHECK_EVERY == 1:
                drift.compare_on_board(optimizer, record.steps, self._group)
            wants_check = record.steps <= _FIRST_STEPS or not record.steps % CHECK_EVERY
            drift.note_unreplicated(optimizer)
            self.flags |= WANTS_CHECK * wants_check

    def _note_own_step(self, optimizer: Optimizer, record: _Record, drift: DriftCheck) -> None:
        is_telling = record.steps <= _FIRST_STEPS
        if current_pass() >= 0:  # The average follows, at the end of this pass.
            drift.steps_in_backward = True
        else:
            self._thread = threading.get_ident()
            if record.averages == self.averages:
                record.unaveraged = count = record.unaveraged + 1
                if count <= _FIRST_STEPS or (self._owner and not count % CHECK_EVERY):
                    is_telling = True
                    with self._group:
                        drift.compare(self._name, f"step number {record.steps}")
            record.averages = self.averages
        if is_telling:
            drift.note_gradients(optimized(optimizer))
        self.flags |= HAS_STEPPED | WANTS_CHECK * is_telling

    def _after_step(self, optimizer: Optimizer) -> None:
        is_local = self in paused or get_group().size == 1 or current_pass() >= 0
        if self._with_buffers and self._records[optimizer].has_own and not is_local:
            parts = [part for reference in self._with_buffers if (part := reference()) is not None]
            found = {id(buffer): buffer for part in parts for buffer in _float_buffers(part)}
            # Through `data`, since a graph that has saved a constant buffer may still be needed.
            if buffers := [buffer.data for buffer in found.values()]:
                with self._group:
                    self._average_buffers.run(buffers, self.weight)


@functools.cache
def _add_hook(
    register: Callable[..., Any], method: Callable[[StepTracker, Optimizer], None]
) -> None:
    """Have torch call the method at every step, from now on, for the trackers that it concerns."""

    def hook(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if is_dynamo_compiling():  # The step is being compiled: keep dynamo out of here.
            torch.compiler.disable(hook)(optimizer, args, kwargs)  # type: ignore[no-untyped-call]
        # A forked child has no world. In a capture nothing is stepped, and no tensor may be read.
        elif _trackers and process.world and not is_capturing():
            size = sum([len(group["params"]) for group in optimizer.param_groups])
            known, keys = _concerned.get(optimizer, (-1, []))
            if known != size:
                keys = [
                    key for key, each in list(_trackers.items()) if each._is_concerned(optimizer)
                ]
                _concerned[optimizer] = size, keys
            for key in keys:
                if tracker := _trackers.get(key):
                    method(tracker, optimizer)

    register(hook)


def _float_buffers(module: Module) -> list[Tensor]:
    """Return the module's own floating-point buffers, without those of its submodules."""
    buffers = [buffer for buffer in module._buffers.values() if buffer is not None]
    return [buffer for buffer in buffers if buffer.is_floating_point() or buffer.is_complex()]
