"""`replicate`: gradients that average themselves at the end of each backward pass."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from omnidist.errors import OmnidistError
from omnidist.exchange.call import Call
from omnidist.exchange.targets import Target, leaves, parameters
from omnidist.exchange.tracing import eager
from omnidist.ops.drift import DriftCheck, compare_first_gradients, describe_gradients
from omnidist.ops.gradients import gradient_average
from omnidist.ops.replicas import copy_state
from omnidist.world.group import get_group
from omnidist.world.process import process

# Both are private. DistributedDataParallel rests on the second; the public hook for several
# gradients fires before the last of them has been accumulated.
_current_pass = torch._C._current_graph_task_id
_at_end_of_pass = torch.autograd.Variable._execution_engine.queue_callback

_CHECK_EVERY = 100  # averages
_COMPILED = (
    "replicate() cannot work with %s, under which nothing marks the end of a backward pass. "
    "Switch that off, or use sync_params() and avg_grads()."
)

_replicated: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()  # by id
# By pass, the replicas that it has reached, by their numbers. One that fails leaves its few bytes.
_reached: "dict[int, dict[int, Replica]]" = {}


@eager
def replicate(target: Target, src: int = 0, *, check: bool = True) -> "Replica":
    """`sync_params` now, and `avg_grads` at the end of every `backward()` that reaches `target`.

    Every rank must call it, and from then on must make the same such `backward()` calls. Clipping,
    a `GradScaler` and the optimizer then see the average. Nothing is wrapped, and copies and
    pickles of `target` are plain. Parameters that are replaced later need a new `replicate`.

    With `check`, rank 0 warns if several ranks have the same first gradients, and parameters that
    have drifted apart raise `DesyncError` within 100 averages. On two ranks:

    >>> layer = torch.nn.Linear(1, 1)
    >>> replica = replicate(layer)
    >>> layer(torch.tensor([1.0 + get_rank()])).backward()
    >>> layer.weight.grad
    tensor([[1.5000]])
    """
    with Call("replicate") as call:
        items = leaves(target)
        names, params = parameters(items)
        for name, param in zip(names, params, strict=True):
            if id(param) in _replicated:
                raise ValueError(
                    f"{name} is replicated already. Give networks that share parameters to one "
                    "call, as in replicate([actor, critic]), or first remove() the earlier Replica."
                )
            if not param.is_leaf:
                raise TypeError(f"{name} is computed from other tensors, and so gets no .grad")
        if getattr(sys.modules.get("torch._dynamo.config"), "trace_autograd_ops", False):
            raise OmnidistError(_COMPILED % "trace_autograd_ops")
        call.options = "" if check else "check=False"
        copy_state(call, items, call.check_rank("src", src))
        # Ranks may have made different numbers of replicas, in other groups.
        number = process.replicas = 1 + max(map(int, call.all_gather(b"%d" % process.replicas)))
    return Replica(number, params, DriftCheck(items, names, params, _replicated) if check else None)


class Replica:
    """What `replicate` returns. It lasts as long as the parameters, whether or not you keep it.

    It keeps the group in which it was made. In a copy or a pickle it becomes `None`.

    Attributes:
        weight: Is passed to each average, as in `avg_grads`. At first `None`.
    """

    def __init__(self, _number: int, _params: list[Tensor], _checks: DriftCheck | None):
        self.weight: float | None = None
        self._number, self._checks = _number, _checks
        self._collective = gradient_average(f"backward of replica {_number}")
        self._group, self._local = get_group(), process.local  # A fork makes that anew.
        self._params = [weakref.ref(param) for param in _params]  # Their hooks hold this object.
        self._averages, self._pauses, self._latest_pass = 0, 0, -1
        self._handles = [self._hook(param) for param in _params if _can_have_gradient(param)]
        _replicated.update({id(param): param for param in _params})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside `with replica.paused():`, gradients only accumulate on this rank. Local.

        The next `backward()` outside averages the sums. It holds for all threads.
        """
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def remove(self) -> None:
        """End the averaging. Local, but every rank must do it. Calling it again does nothing."""
        for handle in self._handles:
            handle.remove()
        for reference in self._params:
            _replicated.pop(id(reference()), None)
        self._handles, self._params, self._checks = [], [], None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def _hook(self, param: Tensor) -> Any:
        was_trainable = param.requires_grad  # A frozen one may thaw, but torch would not hook it.
        handle = param.requires_grad_().register_post_accumulate_grad_hook(self._on_gradient)
        param.requires_grad_(was_trainable)
        return handle

    def _on_gradient(self, param: Tensor) -> None:
        if is_dynamo_compiling():  # Compiled code has called backward(): keep dynamo out of here.
            torch.compiler.disable(Replica._on_gradient)(self, param)  # type: ignore[no-untyped-call]
        # By the pass's number: a flag would stay set after a pass that fails.
        elif (number := _current_pass()) != self._latest_pass and not self._pauses:
            compiler = sys.modules.get("torch._dynamo.compiled_autograd")
            if getattr(compiler, "in_compiled_autograd_region", False):
                raise OmnidistError(_COMPILED % "compiled autograd")
            self._latest_pass = number
            _reached.setdefault(number, {})[self._number] = self
            _at_end_of_pass(_finish_pass)

    def _average(self, is_in_group: bool) -> None:
        """This runs between passes of a network, with cold caches, where each call costs a µs."""
        if not is_in_group:
            with self._group:
                return self._average(is_in_group=True)
        params = [param for reference in self._params if (param := reference()) is not None]
        if not params:
            return
        checks = self._checks
        first = describe_gradients(params, self.weight) if checks and not self._averages else b""
        self._collective.run(params, self.weight)
        self._averages = count = self._averages + 1
        if checks and count == 1:
            compare_first_gradients(self._collective.name, first)
        elif checks and not count % _CHECK_EVERY:
            checks.compare_parameters(self._collective.name, count)


def _finish_pass() -> None:
    """Each replica has asked for this. The first call serves them all."""
    if is_dynamo_compiling():  # as in `_on_gradient`
        return torch.compiler.disable(_finish_pass)()  # type: ignore[no-untyped-call,no-any-return]
    local = process.local
    thread = local.thread
    if not thread.is_main and not sys._getframe().f_back:
        process.users.discard(thread)  # A GPU's thread only stands in for the caller's.
    current = get_group() if thread.is_main else None
    reached = _reached.pop(_current_pass(), {})
    for number in sorted(reached):  # The order of the graph may differ between ranks.
        replica = reached[number]
        if replica._local is local:  # A forked child has a copy, which is plain.
            replica._average(replica._group is current)


def _can_have_gradient(param: Tensor) -> bool:
    return (param.is_floating_point() or param.is_complex()) and not param.is_inference()
