"""Carries collectives among the ranks of one Linux host, in shared memory, by the C extension."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from omnidist.native import load_extension
from omnidist.system.shared_files import SharedFile
from omnidist.transport.collective.base import ArrivalCounter

# Measured with benchmarks/shm_tuning.py. Larger chunks fall out of the cache, and smaller ones
# cost more steps. From a few KiB on, it is quicker for each rank to reduce only one slice.
CHUNK_BYTES = 256 << 10
SLICED_FROM_BYTES = 4 << 10


def create_segment(size: int) -> SharedFile:
    """Create the shared memory for `size` ranks, or raise OSError."""
    return SharedFile.create("omnidist", load_extension().segment_bytes(size))


class SharedMemoryTransport:
    """A `Transport` whose methods are the C extension's, with no Python frame in between."""

    name = "shm"

    def __init__(
        self, segment: SharedFile, rank: int, size: int, spin: bool, poll: Callable[[], None]
    ):
        """Map the segment, or raise OSError. `spin` says that every rank has a core to spin on."""
        extension = load_extension()
        tuning = CHUNK_BYTES, SLICED_FROM_BYTES
        channel = extension.attach(segment.fd, rank, size, spin, *tuning, poll)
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
