"""Helpers for tests on pools of ranks, used both inside the ranks and in pytest's process."""

import contextlib
import ctypes
import itertools
import os
import re
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import omnidist as od
from omnidist import get_rank
from omnidist.arrays import fastpath
from omnidist.runtime.process import process

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def this_process():
    """Return the `process` object of the calling rank.

    A function that runs on ranks cannot refer to `process` directly, because pickling the function
    would then include the object of pytest's process.
    """
    return process


@contextlib.contextmanager
def python_path():
    """Disable the C extension's fast path on this rank, so that calls take the Python path."""
    with mock.patch.object(fastpath, "try_collective", None):
        yield


@contextlib.contextmanager
def interrupt_at(number, handler=signal.default_int_handler):
    """Call `handler` at the signal check numbered `number` inside the package.

    Python checks for signals as a call begins, and as a C function returns.
    """
    count = itertools.count()

    def hook(frame, event, _):
        is_ours = "omnidist" + os.sep in frame.f_code.co_filename
        if is_ours and event in ("call", "c_return") and next(count) == number:
            handler(signal.SIGINT, frame)

    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(None)


def peak_growth_mib(call):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # Reusing freed memory could hide growth.
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    call()
    return peak() - before


def own(*values):
    """Return `values[rank]`, or the last value if there are more ranks than values."""
    return values[min(get_rank(), len(values) - 1)]


def bits(value):
    """Return a key that is equal only for equal types, dtypes, shapes and bits (even of NaN)."""
    if isinstance(value, list | tuple):
        return [bits(item) for item in value]
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
        flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).view(-1)
        data = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
        return value.layout, value.dtype, tuple(value.shape), data
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    return type(value), repr(value)


def agreed(pool, fn, *args):
    """Run `fn` on the pool, check that all ranks get the same bits, and return that result."""
    first, *others = pool.run(fn, *args)
    for rank, other in enumerate(others, 1):
        same = bits(other) == bits(first)
        assert same, f"rank {rank} has {other}, but rank 0 has {first}"
    return first


def assert_same(actual, expected):
    """Check that values, dtypes and shapes are exactly equal. NaN counts as equal to NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def noise(seed, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype)


def mlp(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def scripted(seed):
    """Return a traced and a scripted MLP, or nothing if this torch has no TorchScript."""
    if not hasattr(torch.jit, "script"):
        return []
    return [torch.jit.trace(mlp(seed), torch.ones(4)), torch.jit.script(mlp(seed))]


def grads(model):
    return [param.grad for param in model.parameters()]


@contextlib.contextmanager
def defaults(dtype, device):
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


class Wrapper(torch.Tensor):
    """A tensor with no memory of its own, as DTensor is."""

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*(a.inner if isinstance(a, cls) else a for a in args), **(kwargs or {}))
        if func is torch.ops.aten.detach.default:
            return cls(result)
        return args[0] if func is torch.ops.aten.copy_.default else result

    __torch_function__ = torch._C._disabled_torch_function_impl


def laid_out(tensor, layout):
    """Return a copy of `tensor` with the given memory layout. "plain" gives an ordinary clone."""
    if layout == "reversed":
        axes = list(reversed(range(tensor.ndim)))
        return tensor.new_empty(tensor.shape[::-1]).permute(axes).copy_(tensor)
    if layout == "stepped":
        return tensor.new_empty((*tensor.shape, 2))[..., 1].copy_(tensor)
    if layout == "offset":
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    return tensor.clone()


def wait_in(group):
    with group:
        od.barrier()


def error_of(kind, call, *arguments):
    with pytest.raises(kind) as caught:
        call(*arguments)
    return str(caught.value)


MIB = 1 << 20


def shared_mib(name="omnidist-rings"):
    """Return the MiB allocated to this process's open files whose names contain `name`."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            total += link.stat().st_blocks * 512 if name in os.readlink(link) else 0
    return total / MIB
