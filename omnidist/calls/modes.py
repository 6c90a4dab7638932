"""Guards calls made while torch compiles, traces, captures a CUDA graph or flushes denormals."""

import functools
import inspect
import struct
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C import _is_tracing as is_jit_tracing
from torch.compiler import is_dynamo_compiling
from torch.fx import Tracer
from torch.nn import Module

from omnidist.errors import OmnidistError
from omnidist.runtime.group import current_communicator

T = TypeVar("T")
P = ParamSpec("P")

# A denormal, which is false while this thread flushes denormals. Arithmetic could give 0 instead.
(_DENORMAL,) = struct.unpack("<d", b"\1".ljust(8, b"\0"))
# fx replaces this method while it traces. fx's own flag is private, and differs between releases.
MODULE_GETATTR = inspect.unwrap(Module.__getattr__)  # This import may come during a trace.
_HAS_CUDA = torch.backends.cuda.is_built()


def mode_guard(is_collective: bool = True) -> Callable[..., Any] | None:
    """Return None in normal execution, or else a guard to call as `guard(function, *arguments)`."""
    # Every collective and message call begins with this check, so it must stay quick.
    if is_dynamo_compiling():  # Break the graph. `disable` as a decorator would import dynamo.
        return torch.compiler.disable(_GUARDS[is_collective])  # type: ignore[no-untyped-call,no-any-return]
    is_usual = Module.__getattr__ is MODULE_GETATTR and _DENORMAL and not is_jit_tracing()
    return None if is_usual and not (_HAS_CUDA and is_capturing()) else _GUARDS[is_collective]


def eager(collective: Callable[P, T]) -> Callable[P, T]:
    """Decorate a collective so that it runs through `mode_guard`, outside any compiled graph."""

    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        if guard := mode_guard():
            return guard(collective, *args, **kwargs)  # type: ignore[no-any-return]
        return collective(*args, **kwargs)

    # Copy the code object: dynamo warns if it meets the same one with many kinds of arguments.
    guarded.__code__ = guarded.__code__.replace(co_name=collective.__name__)
    return functools.wraps(collective)(guarded)


def _guard_collective(collective: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    if _is_tracing() or is_capturing():  # The call will raise, unseen by the other ranks.
        current_communicator().rejected_calls += 1
    return _guard_call(collective, *args, **kwargs)


def _guard_call(collective: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Raise if the call is being traced or captured. Otherwise make it with denormals enabled."""
    if _is_tracing():  # even in a lone process, because its trace may later run in a job
        raise OmnidistError(
            "omnidist was called while torch traces the code, as torch.jit.trace, torch.fx, "
            "make_fx and torch.export do. The trace would leave it out, or keep today's result as "
            "a constant. Call it outside the traced code, or use torch.compile."
        )
    if is_capturing():
        raise OmnidistError(
            "omnidist was called during the capture of a CUDA graph, whose replays would leave it "
            "out. Make the call outside the graph. Under replicate(), capture backward() inside "
            "replica.paused(), and call avg_grads() after each replay."
        )
    if _DENORMAL:
        return collective(*args, **kwargs)
    torch.set_flush_denormal(False)
    try:
        return collective(*args, **kwargs)
    finally:
        torch.set_flush_denormal(True)


_GUARDS = _guard_call, _guard_collective


def is_capturing() -> bool:
    """Return whether this thread is capturing a CUDA graph."""
    return _HAS_CUDA and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


# The C extension makes `mode_guard`'s checks with these.
MODE_CHECKS = [is_jit_tracing, is_capturing] if _HAS_CUDA else [is_jit_tracing]


def _is_tracing() -> bool:
    return is_jit_tracing() or (Module.__getattr__ is not MODULE_GETATTR and _is_fx_recording())


def _is_fx_recording() -> bool:
    """Return whether fx would record a call that this thread makes here.

    Even while fx traces, it may not: the trace may be another thread's, and make_fx does not look
    inside a custom operator.
    """
    from torch.fx.experimental import proxy_tensor  # not at the top: slow in older releases

    trace = inspect.unwrap(Tracer.trace).__code__  # The first torch.compile wraps `trace`.
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not trace:
        frame = frame.f_back
    if frame and not isinstance(frame.f_locals["self"], proxy_tensor.PythonKeyTracer):
        return True  # It is a symbolic trace, which sets no dispatch mode.
    key = torch._C._TorchDispatchModeKey.PROXY
    return bool(torch._C._get_dispatch_mode(key) or torch._ops._get_dispatch_mode_pre_dispatch(key))  # type: ignore[no-untyped-call]
