"""Shared memory among the ranks of one Linux host: the segment, and the C kernel over it."""

import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

from omnidist.system import host
from omnidist.transport.base import Tally

# Measured with benchmarks/kernel_tuning.py. Larger chunks fall out of the cache, and smaller ones
# cost more steps. Slices beat the single step from a few KiB on.
CHUNK_BYTES = 256 << 10
SLICED_FROM_BYTES = 4 << 10


class SegmentHandle(NamedTuple):
    """What a rank needs to map the segment that its host's first rank made."""

    pid: int
    fd: int
    nonce: str
    spin: bool  # whether every rank has a core


def create_segment(size: int, spin: bool) -> SegmentHandle:
    """The caller closes the descriptor once the ranks have attached. Raises OSError."""
    fd = host.memory_file("omnidist", load_kernel().segment_bytes(size))
    nonce = os.urandom(16).hex()
    try:
        os.pwrite(fd, nonce.encode(), 0)
    except OSError:
        os.close(fd)
        raise
    return SegmentHandle(os.getpid(), fd, nonce, spin)


class SharedMemory:
    """A `Transport` whose methods are the kernel's own, with no Python frame in between."""

    name = "shm"

    def __init__(self, handle: SegmentHandle, rank: int, size: int, poll: Callable[[], None]):
        """Raises OSError if the segment cannot be had."""
        kernel = load_kernel()
        # Linux lets only the owner's own user open this path.
        with open(f"/proc/{handle.pid}/fd/{handle.fd}", "r+b", buffering=0) as segment:
            if segment.read(len(handle.nonce)) != handle.nonce.encode():
                raise OSError("the segment belongs to another job")
            channel = kernel.attach(
                segment.fileno(), rank, size, handle.spin, CHUNK_BYTES, SLICED_FROM_BYTES, poll
            )
        self.reduce = partial(kernel.reduce, channel)
        self.broadcast = partial(kernel.broadcast, channel)
        self.all_gather = partial(kernel.all_gather, channel)
        self.waited = partial(kernel.waited, channel)
        self.mark = partial(kernel.mark, channel)
        self.count = partial(kernel.count, channel)
        self.tally: Tally = self


def load_kernel() -> ModuleType:
    """Raises OSError if there is none."""
    if not host.LINUX:
        raise OSError("it needs Linux")
    try:
        from omnidist.transport import _kernel
    except ImportError as error:
        raise OSError("the C kernel is not built; install again with a C compiler") from error
    return _kernel
