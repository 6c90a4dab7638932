"""Carries collectives among the ranks of one Linux host, in shared memory, by the C extension."""

from collections.abc import Callable

from omnidist.native import extension, load_extension
from omnidist.system.shared_files import SharedFile

# Measured with benchmarks/shm_tuning.py. Larger chunks fall out of the cache, and smaller ones
# cost more steps. From a few KiB on, it is quicker for each rank to reduce only one slice.
CHUNK_BYTES = 256 << 10
SLICED_FROM_BYTES = 4 << 10


def create_segment(size: int) -> SharedFile:
    """Create the shared memory for `size` ranks, or raise OSError."""
    return SharedFile.create("omnidist", load_extension().segment_bytes(size))


class SharedMemoryTransport(extension.Channel if extension else object):  # type: ignore[misc]
    """A `Transport` and an `ArrivalCounter`, whose methods are the C extension's."""

    name = "shm"
    counter = property(lambda self: self)

    def __init__(
        self, segment: SharedFile, rank: int, size: int, spin: bool, poll: Callable[[], None]
    ):
        """Map the segment, or raise OSError. `spin` says that every rank has a core to spin on."""
        load_extension()
        super().__init__(segment.fd, rank, size, spin, CHUNK_BYTES, SLICED_FROM_BYTES, poll)
