"""Implements `replicate`, which averages gradients at the end of each backward pass."""

import _thread
import contextlib
import functools
import signal
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_dynamo_compiling

from omnidist.arrays.modules import Target, TargetItem, named_parameters, target_items
from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.calls.serialize import gather_small
from omnidist.control.group_waiters import acts_for_main_thread
from omnidist.errors import OmnidistError
from omnidist.ops.drift import (
    CHECK_EVERY,
    DriftCheck,
    compare_first_gradients,
    fingerprint_gradients,
    replicated,
)
from omnidist.ops.gradients import can_learn, make_gradient_average
from omnidist.ops.optimizer_hooks import HAS_STEPPED, WANTS_CHECK, StepTracker, current_pass, paused
from omnidist.ops.state import copy_state
from omnidist.runtime.group import get_group
from omnidist.runtime.process import process

# Both are private to torch, though DistributedDataParallel uses the second too. torch's public
# `register_multi_grad_hook` cannot replace them: it fires before the last gradient is accumulated.
_current_node = torch._C._current_autograd_node
_at_end_of_pass = torch.autograd.Variable._execution_engine.queue_callback

_COMPILED = (
    "replicate() cannot work with %s, under which nothing marks the end of a backward pass. "
    "Switch that off, or use sync_params() and avg_grads()."
)

# For each backward pass, the replicas that it has reached, by number. A failed pass stays in here.
_reached: "dict[int, dict[int, Replica]]" = {}
_last_number = 0  # of the latest replica that this process has made


@eager
def replicate(target: Target, src: int = 0, *, check: bool = True) -> "Replica":
    """Keep `target` equal on all ranks, by averaging its gradients after every `backward()`.

    `target` is a module, an optimizer, a tensor, or an iterable of those. Its parameters and
    buffers are first overwritten with rank `src`'s. Every rank must call it, and from then on all
    must make the same `backward()` calls through `target`. Clipping, a `GradScaler` and the
    optimizer see the averaged gradients. After each optimizer step, the floating-point buffers of
    `target` are averaged in place too. `target` is not wrapped, and its copies and pickles are not
    replicated. If you later replace a parameter, call `replicate` again. Returns a `Replica`.

    Unless `check=False`, every parameter that an optimizer updates must stay equal on all ranks,
    even if it is not in `target`. A difference raises `DesyncError` within the first three steps,
    or within 100 steps if it begins later. Steps under `alone()` or `paused()` are not checked.
    Rank 0 also warns if several ranks have identical first gradients. On two ranks:

    >>> layer = torch.nn.Linear(1, 1)
    >>> replica = replicate(layer)
    >>> layer(torch.tensor([1.0 + get_rank()])).backward()
    >>> layer.weight.grad
    tensor([[1.5000]])
    """
    global _last_number
    with Call("replicate") as call:
        items = target_items(target)
        names, params = named_parameters(items)
        for name, param in zip(names, params, strict=True):
            if id(param) in replicated:
                raise ValueError(
                    f"{name} is replicated already. Give networks that share parameters to one "
                    "call, as in replicate([actor, critic]), or first remove() the earlier Replica."
                )
            if not param.is_leaf:
                raise TypeError(f"{name} is computed from other tensors, and so gets no .grad")
        if not any(map(can_learn, params)):
            raise TypeError(
                "None of these tensors can get a gradient, so there would be nothing to average. "
                "The values of a state dict are detached; pass the module itself."
            )
        if getattr(sys.modules.get("torch._dynamo.config"), "trace_autograd_ops", False):
            raise OmnidistError(_COMPILED % "trace_autograd_ops")
        call.options = "" if check else "check=False"
        copy_state(call, items, call.check_rank("src", src))
        # Ranks may have made different numbers of replicas, in other groups.
        number = _last_number = 1 + max(gather_small(call, _last_number))
    return Replica(number, items, names, params, check)


class Replica:
    """Controls the gradient averaging that `replicate` has started.

    The averaging lasts as long as the parameters do, whether or not you keep this object. It always
    runs in the group in which you called `replicate`. A copied or pickled `Replica` becomes `None`.

    Attributes:
        weight: This rank's weight in each average, as in `avg_grads`. The default is `None`.
    """

    def __init__(
        self,
        _number: int,
        _items: list[TargetItem],
        _names: list[str],
        _params: list[Tensor],
        _check: bool,
    ):
        self.weight: float | None = None
        self._number, name = _number, f"replica {_number}"
        self._name = f"backward of {name}"
        # One average for each value of `StepTracker.flags`, so that ranks notice if theirs differ.
        self._collectives = [make_gradient_average(self._name, flags) for flags in range(4)]
        self._group, self._local = get_group(), process.thread_local  # `_local` reveals `os.fork`.
        self._latest_pass = -1
        self._params = []  # Weak references, since the parameters' hooks hold this object.
        for param in _params:
            reference = weakref.ref(param, functools.partial(replicated.pop, id(param)))
            replicated[id(param)] = name, reference
            self._params.append(reference)
        self._handles = [self._hook(param) for param in _params if _can_have_gradient(param)]
        drift = DriftCheck(name, _items, _names, _params) if _check else None
        self._tracker = StepTracker(name, _items, name, drift)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pause the averaging on this rank, for all its threads, inside `with replica.paused():`.

        In the block, gradients only accumulate, and optimizer steps involve no other rank. The next
        `backward()` after the block averages the accumulated gradients.
        """
        paused.append(self._tracker)
        try:
            yield
        finally:
            paused.remove(self._tracker)

    def remove(self) -> None:
        """Stop the averaging for good. Every rank must call it, but none waits for the others.

        Calling it again does nothing.
        """
        for handle in self._handles:
            handle.remove()
        for reference in self._params:
            replicated.pop(id(reference()), None)
        self._handles, self._params = [], []
        self._tracker.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def _hook(self, param: Tensor) -> Any:
        # torch cannot hook a frozen parameter, but one may be unfrozen later.
        was_trainable = param.requires_grad
        handle = param.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
        param.requires_grad_(was_trainable)
        return handle

    def _on_gradient(self, param: object) -> None:
        if is_dynamo_compiling():  # Compiled code has called backward(): keep dynamo out of here.
            torch.compiler.disable(Replica._on_gradient)(self, param)  # type: ignore[no-untyped-call]
        # Queue once per pass. Compare pass numbers, since a flag would stay set if a pass failed.
        elif (number := current_pass()) != self._latest_pass and self._tracker not in paused:
            compiler = sys.modules.get("torch._dynamo.compiled_autograd")
            if getattr(compiler, "in_compiled_autograd_region", False):
                raise OmnidistError(_COMPILED % "compiled autograd")
            self._latest_pass = number
            _reached.setdefault(number, {})[self._number] = self
            _at_end_of_pass(_finish_pass)

    def _average(self, is_in_group: bool) -> None:
        """Average the gradients, and run the checks that are due."""
        # Avoid further function calls here: with cold CPU caches, each costs a µs.
        if not is_in_group:
            with self._group:
                return self._average(is_in_group=True)
        params = [param for reference in self._params if (param := reference()) is not None]
        if not params:
            return
        tracker = self._tracker
        drift, flags, tracker.flags, tracker.weight = tracker.drift, tracker.flags, 0, self.weight
        checks_first = drift and not tracker.averages
        first = fingerprint_gradients(params, self.weight) if checks_first else b""
        have_differed = not self._collectives[flags].run(params, self.weight)
        tracker.averages = count = tracker.averages + 1
        if drift and count == 1:
            compare_first_gradients(self._name, first)
        if drift and (flags & WANTS_CHECK or have_differed or not count % CHECK_EVERY):
            drift.compare(self._name, f"average number {count}", bool(flags & HAS_STEPPED))


def _finish_pass() -> None:
    """Average the replicas that this pass reached. Later calls for the same pass do nothing."""
    if is_dynamo_compiling():  # as in `_on_gradient`
        return torch.compiler.disable(_finish_pass)()  # type: ignore[no-untyped-call,no-any-return]
    reached = _reached.pop(current_pass(), {})
    if not reached or ((node := _current_node()) and _defer_to_outer_pass(node, reached)):
        return
    local = process.thread_local
    thread = local.thread
    if not thread.is_main and not sys._getframe().f_back:
        process.thread_states.discard(thread)  # torch's GPU thread acts for another thread.
    current = get_group() if thread.is_main else None
    try:
        for number in sorted(reached):  # Ranks may have reached them in different orders.
            replica = reached[number]
            if replica._local is local:  # After `os.fork`, the child averages nothing.
                replica._average(replica._group is current)
    except KeyboardInterrupt:
        is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if thread.is_main or not (is_usual and acts_for_main_thread()):
            raise
        # The main thread has yet to handle this Ctrl-C. Raising too would interrupt its clean-up.
        _thread.interrupt_main()


def _defer_to_outer_pass(node: Any, reached: dict[int, Replica]) -> bool:
    """If this pass is nested in a function's `backward`, defer the average and return True.

    Reentrant checkpointing runs such a pass for each segment, and ranks may run different numbers
    of them. No callback can be queued on the outer pass from here, so a hook on its next node does.
    """
    inputs = node.next_functions if isinstance(node, BackwardCFunction) else ()
    following = next((function for function, _ in inputs if function), None)

    def in_outer_pass(gradients: object) -> None:
        handle.remove()
        for replica in reached.values():
            replica._on_gradient(None)

    if following:
        handle = following.register_prehook(in_outer_pass)
    return bool(following)


def _can_have_gradient(param: Tensor) -> bool:
    return (param.is_floating_point() or param.is_complex()) and not param.is_inference()
