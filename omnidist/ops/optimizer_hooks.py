"""Runs a replica's checks and buffer averaging around optimizer steps, via torch's global hooks.

A step normally involves no other rank, so the hook mostly just records it. Each of an optimizer's
first three steps makes the next gradient average compare the ranks' parameters. In two cases no
such average follows:

- If replicated parameters are stepped twice with no average in between, the ranks compare them in
  the step itself, which is then a collective.
- If the same happens to parameters that are in no replica, each rank publishes a digest of them for
  two other ranks to read. Nobody waits, as those parameters may be unrelated to the replica.
"""

import contextlib
import functools
import itertools
import sys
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

from omnidist.arrays.modules import TargetItem, optimizer_params
from omnidist.calls.modes import is_capturing
from omnidist.ops.drift import CHECK_EVERY, DriftCheck, replicated
from omnidist.ops.state import make_state_average
from omnidist.runtime.group import get_group
from omnidist.runtime.process import process

# Private to torch. Returns the number of the backward pass that runs in this thread, or else -1.
current_pass = torch._C._current_graph_task_id

HAS_STEPPED, WANTS_CHECK = 1, 2  # the bits of `StepTracker.flags`

_FIRST_STEPS = 3  # One is too few: Adam's first step has the same size for any gradient.

paused: "list[StepTracker]" = []  # one entry for each open `paused()` block

_HOOKED_STEP = Optimizer.profile_hook_step(lambda: None).__code__  # the code that calls the hooks
_NESTING_FRAMES = 12  # enough to see from an inner step to the outer one, past torch's decorators

_keys = itertools.count()
_trackers: "weakref.WeakValueDictionary[int, StepTracker]" = weakref.WeakValueDictionary()
# For each optimizer: its number of parameters, and the keys of the `StepTracker`s that follow it.
_trackers_of: "weakref.WeakKeyDictionary[Optimizer, tuple[int, list[int]]]" = (
    weakref.WeakKeyDictionary()
)
# By id, the optimizers that are past their first steps and hold only one replica's parameters.
# An entry's last item is a weak reference that removes the entry when the optimizer is freed.
_simple_optimizers: "dict[int, tuple[StepTracker, _OptimizerInfo, _Progress, object]]" = {}


@dataclass(slots=True)
class _Progress:
    """Tracks whether the gradients of some parameters were averaged between their steps."""

    averages: int = -1  # `StepTracker.averages` at the last step
    unaveraged: int = 0  # how many steps came with no average since the previous step


@dataclass(slots=True)
class _OptimizerInfo:
    """What a `StepTracker` knows about one optimizer."""

    size: int  # its number of parameters
    first_own: int = 0  # the id of its first parameter that belongs to the tracker's target, or 0
    has_others: bool = False  # whether any of its parameters is in no replica
    steps: int = 0


class StepTracker:
    """Follows the optimizer steps for one replica or DDP model (the target), while it lives."""

    def __init__(self, name: str, items: list[TargetItem], owner: object, drift: DriftCheck | None):
        """`owner` identifies the target in `replicated`, or is None for DistributedDataParallel."""
        self.averages = 0
        self.flags = 0  # the bits that steps have set since the last average
        self.weight: float | None = None  # of the last average
        self.drift = drift
        self._name, self._owner, self.group = f"step of {name}", owner, get_group()
        self._thread = threading.get_ident()  # the one that trains the target
        self._optimizers = weakref.WeakKeyDictionary[Optimizer, _OptimizerInfo]()
        modules = [item for item in items if isinstance(item, Module)]
        # Include submodules, since the caller may drop a container such as a ModuleList.
        self._modules = [weakref.ref(part) for module in modules for part in module.modules()]
        # Keyed by `first_own`, since a script may create a new optimizer for each step.
        self._progress: dict[int, _Progress] = {}
        self._with_buffers: list[weakref.ref[Module]] = []
        self._average_buffers = make_state_average(self._name)
        self._key = next(_keys)
        # Finalizers that do nothing (`id`) keep `self` alive for as long as any module lives.
        self._holders = [weakref.finalize(module, id, self) for module in modules]
        if self.group.size > 1:
            _trackers[self._key] = self
            _reclassify()
            _add_hook(register_optimizer_step_pre_hook, _before_step)

    def close(self) -> None:
        for holder in self._holders:
            holder.detach()
        self.drift = None
        if _trackers.pop(self._key, None):
            _reclassify()

    def _classify(self, optimizer: Optimizer) -> bool:
        """Record whose parameters the optimizer has. Return whether this tracker must follow it."""
        params, info = optimizer_params(optimizer), self._optimizers.get(optimizer)
        if not info or info.size != len(params):
            info = self._optimizers[optimizer] = _OptimizerInfo(len(params))
        modules = [module for reference in self._modules if (module := reference()) is not None]
        others = {id(param) for param in params if id(param) not in replicated}
        added = others and others & {id(p) for module in modules for p in module.parameters()}
        own = (
            k
            for k in map(id, params)
            if k in added or (k not in others and replicated[k][0] == self._owner)
        )
        first_own = next(own, 0)
        if first_own and first_own not in self._progress:
            self._progress[first_own] = _Progress()
            if self._owner:
                self._find_buffers(modules)  # not earlier: a first forward pass may add buffers
        info.first_own, info.has_others = first_own, bool(others and self._owner and self.drift)
        return bool(first_own or info.has_others)

    def _find_buffers(self, modules: list[Module]) -> None:
        parts = dict.fromkeys(part for module in modules for part in module.modules())
        self._with_buffers = [
            weakref.ref(part)
            for part in parts
            if _float_buffers(part) or any(each is None for each in part._buffers.values())
        ]
        if self._with_buffers:
            _add_hook(register_optimizer_step_post_hook, _after_step)

    def _in_group(self) -> contextlib.AbstractContextManager[object]:
        # Only the main thread may skip entering the group. In another thread the call could raise.
        is_current = get_group() is self.group and process.thread_local.thread.is_main
        return contextlib.nullcontext() if is_current else self.group

    def _before_step(self, optimizer: Optimizer) -> None:
        info, drift, group = self._optimizers[optimizer], self.drift, get_group()
        if not drift or self in paused or (group is not self.group and group.size == 1):
            return
        info.steps += 1
        if info.first_own:
            self._record_own_step(optimizer, info, drift)
        # Skip steps of other teams, and of other threads, which are not ordered with the averages.
        if (
            info.has_others
            and threading.get_ident() == self._thread
            and (group is self.group or set(self.group.ranks) <= set(group.ranks))
            and not paused
        ):
            if info.steps == _FIRST_STEPS or info.steps % CHECK_EVERY == 1:
                drift.compare_without_waiting(optimizer, info.steps, self.group)
            wants_check = info.steps <= _FIRST_STEPS or not info.steps % CHECK_EVERY
            drift.record_unreplicated(optimizer)
            self.flags |= WANTS_CHECK * wants_check

    def _record_own_step(
        self, optimizer: Optimizer, info: _OptimizerInfo, drift: DriftCheck
    ) -> None:
        wants_check = info.steps <= _FIRST_STEPS
        if current_pass() >= 0:  # The average follows, at the end of this pass.
            drift.steps_in_backward = True
        else:
            self._thread = threading.get_ident()
            progress = self._progress[info.first_own]
            is_unaveraged, progress.averages = progress.averages == self.averages, self.averages
            progress.unaveraged = count = progress.unaveraged + is_unaveraged
            is_only_tracker = _trackers_of.get(optimizer) == (info.size, [self._key])
            if not (wants_check or info.has_others) and is_only_tracker:
                forget = functools.partial(_simple_optimizers.pop, id(optimizer))
                reference = weakref.ref(optimizer, forget)
                _simple_optimizers[id(optimizer)] = self, info, progress, reference
            is_due = count <= _FIRST_STEPS or (self._owner and not count % CHECK_EVERY)
            if is_unaveraged and is_due:
                wants_check = True
                with self._in_group():
                    drift.compare(self._name, f"step number {info.steps}")
        if wants_check:
            drift.record_gradients(optimizer_params(optimizer))
        self.flags |= HAS_STEPPED | WANTS_CHECK * wants_check

    def _after_step(self, optimizer: Optimizer) -> None:
        is_local = self in paused or get_group().size == 1 or current_pass() >= 0
        if self._with_buffers and self._optimizers[optimizer].first_own and not is_local:
            parts = [part for reference in self._with_buffers if (part := reference()) is not None]
            found = {id(buffer): buffer for part in parts for buffer in _float_buffers(part)}
            # `data` hides the write from autograd: a live graph may have saved a constant buffer.
            if buffers := [buffer.data for buffer in found.values()]:
                with self._in_group():
                    self._average_buffers.run(buffers, self.weight)


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """Record a step. The usual case is inline: with cold CPU caches a call costs microseconds."""
    if not is_dynamo_compiling() and (simple := _simple_optimizers.get(id(optimizer))):
        tracker, info, progress, _ = simple
        size = 0
        for group in optimizer.param_groups:
            size += len(group["params"])
        is_local = paused or (process.group_stack.is_used and get_group() is not tracker.group)
        if size == info.size and progress.averages != tracker.averages and not is_local:
            info.steps += 1
            progress.averages, tracker._thread = tracker.averages, threading.get_ident()
            tracker.flags |= HAS_STEPPED
            return
    _notify_trackers(StepTracker._before_step, optimizer)


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    _notify_trackers(StepTracker._after_step, optimizer)


def _notify_trackers(
    method: Callable[[StepTracker, Optimizer], None], optimizer: Optimizer
) -> None:
    """Call the method on the trackers that this optimizer's steps concern."""
    if is_dynamo_compiling():  # The step is being compiled: keep dynamo out of here.
        torch.compiler.disable(_notify_trackers)(method, optimizer)  # type: ignore[no-untyped-call]
    # A forked child has no world. A CUDA graph capture runs no step, and must not read tensors.
    elif _trackers and process.world and not (is_capturing() or _is_nested()):
        size = sum([len(group["params"]) for group in optimizer.param_groups])
        known, keys = _trackers_of.get(optimizer, (-1, []))
        if known != size:
            _simple_optimizers.pop(id(optimizer), None)
            keys = [key for key, each in list(_trackers.items()) if each._classify(optimizer)]
            _trackers_of[optimizer] = size, keys
        for key in keys:
            if tracker := _trackers.get(key):
                method(tracker, optimizer)


@functools.cache
def _add_hook(register: Callable[..., Any], hook: Callable[..., None]) -> None:
    """Register the hook once and never remove it, which could break a step in another thread."""
    register(hook)


def _reclassify() -> None:
    """Make each optimizer look up its trackers again at its next step."""
    _trackers_of.clear()
    _simple_optimizers.clear()


def _is_nested() -> bool:
    """Return whether another step has called this one, as a subclass or a sharding wrapper does.

    Only the outer step counts, since the inner step and its hooks may differ between the ranks.
    """
    frame, steps = sys._getframe(2), 0
    for _ in range(_NESTING_FRAMES):
        steps += frame.f_code is _HOOKED_STEP
        if not (frame := frame.f_back):  # type: ignore[assignment]
            break
    return steps > 1


def _float_buffers(module: Module) -> list[Tensor]:
    """Return the floating-point buffers that the module itself saves in its state dict."""
    local = module._non_persistent_buffers_set
    saved = [
        each for name, each in module._buffers.items() if each is not None and name not in local
    ]
    return [buffer for buffer in saved if buffer.is_floating_point() or buffer.is_complex()]
