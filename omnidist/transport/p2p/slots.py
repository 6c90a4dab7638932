"""Wraps the C extension's slots, which hold versions of data in shared memory."""

from collections.abc import Callable

from omnidist.native import extension, load_extension
from omnidist.system.shared_files import SharedFile
from omnidist.transport.spans import Spans


class Slots(extension.SlotsBase if extension else object):  # type: ignore[misc]
    """Holds the newest version of the data that one rank writes, for readers on the same host.

    All versions have the same `length`, and each may come with any number of extra bytes.
    """

    # (spans, version, extra): returns the readers that have called `request_wakeup`.
    write: Callable[[Spans, int, bytes], list[int]]
    read: Callable[[Spans], tuple[int, bytes]]  # fills the spans; returns the version and its extra
    newest_version: Callable[[], int]
    request_wakeup: Callable[[], None]

    def __init__(self, file: SharedFile, rank: int, size: int, length: int):
        """Map the file, or raise OSError."""
        load_extension()
        super().__init__(file, file.fd, rank, size, length)

    @staticmethod
    def create(size: int) -> SharedFile:
        """Create the file for `size` ranks, or raise OSError."""
        return SharedFile.create("omnidist-params", load_extension().slots_bytes(size))
