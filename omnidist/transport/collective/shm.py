"""Shared memory among the ranks of one Linux host: the segment, and the C kernel over it."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from omnidist.native import load_extension
from omnidist.system.shared_files import SharedFile
from omnidist.transport.collective.base import ArrivalCounter

# Measured with benchmarks/kernel_tuning.py. Larger chunks fall out of the cache, and smaller ones
# cost more steps. Slices beat the single step from a few KiB on.
CHUNK_BYTES = 256 << 10
SLICED_FROM_BYTES = 4 << 10


def create_segment(size: int) -> SharedFile:
    """Raises OSError."""
    return SharedFile.create("omnidist", load_extension().segment_bytes(size))


class SharedMemoryTransport:
    """A `Transport` whose methods are the kernel's own, with no Python frame in between."""

    name = "shm"

    def __init__(
        self, segment: SharedFile, rank: int, size: int, spin: bool, poll: Callable[[], None]
    ):
        """`spin` says that every rank has a core. Raises OSError if the segment cannot be had."""
        extension = load_extension()
        channel = extension.attach(
            segment.fd, rank, size, spin, CHUNK_BYTES, SLICED_FROM_BYTES, poll
        )
        self.channel: object = channel
        self.reduce = partial(extension.reduce, channel)
        self.broadcast = partial(extension.broadcast, channel)
        self.gather_scatter = partial(extension.gather_scatter, channel)
        self.all_gather = partial(extension.all_gather, channel)
        self.seconds_waited = partial(extension.seconds_waited, channel)
        self.close = partial(extension.close, channel)
        self.counter: ArrivalCounter = SimpleNamespace(
            mark_arrival=partial(extension.mark_arrival, channel),
            count_arrivals=partial(extension.count_arrivals, channel),
        )
