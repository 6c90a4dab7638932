"""Collectives in a thread that is compiling, tracing, capturing a graph or flushing denormals."""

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

(_DENORMAL,) = struct.unpack("<d", b"\1".ljust(8, b"\0"))  # Arithmetic might flush it.
# fx replaces this while it traces. Its own flag is private, and differs between releases.
_GETATTR = Module.__getattr__
_HAS_CUDA = torch.backends.cuda.is_built()


def mode_guard(is_collective: bool = True) -> Callable[..., Any] | None:
    """In such a mode, a function through which to make the call. Every call asks: keep it quick."""
    if is_dynamo_compiling():  # A graph break. Disabling it outright would import dynamo.
        return torch.compiler.disable(_GUARDS[is_collective])  # type: ignore[no-untyped-call,no-any-return]
    is_usual = Module.__getattr__ is _GETATTR and _DENORMAL and not is_jit_tracing()
    return None if is_usual and not (_HAS_CUDA and is_capturing()) else _GUARDS[is_collective]


def eager(collective: Callable[P, T]) -> Callable[P, T]:
    """Make it take the `detour`."""

    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        if guard := mode_guard():
            return guard(collective, *args, **kwargs)  # type: ignore[no-any-return]
        return collective(*args, **kwargs)

    # dynamo warns if it meets one code object with many kinds of arguments.
    guarded.__code__ = guarded.__code__.replace(co_name=collective.__name__)
    return functools.wraps(collective)(guarded)


def _guard_collective(collective: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    if _is_tracing() or is_capturing():  # The peers do not see this call.
        current_communicator().rejected_calls += 1
    return _guard_call(collective, *args, **kwargs)


def _guard_call(collective: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call it with the arithmetic that the other ranks have, unless a trace would lose it."""
    if _is_tracing():  # also in a lone process, whose trace may later run in a job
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


def _is_tracing() -> bool:
    return is_jit_tracing() or (Module.__getattr__ is not _GETATTR and _is_fx_recording())


def _is_fx_recording() -> bool:
    """The trace may be another thread's. And make_fx keeps a custom operator's call whole."""
    from torch.fx.experimental import proxy_tensor  # slow in older releases, unless it is in use

    trace = inspect.unwrap(Tracer.trace).__code__  # The first torch.compile wraps it.
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not trace:
        frame = frame.f_back
    if frame and not isinstance(frame.f_locals["self"], proxy_tensor.PythonKeyTracer):
        return True  # A symbolic trace has no mode to ask for.
    key = torch._C._TorchDispatchModeKey.PROXY
    return bool(torch._C._get_dispatch_mode(key) or torch._ops._get_dispatch_mode_pre_dispatch(key))  # type: ignore[no-untyped-call]
