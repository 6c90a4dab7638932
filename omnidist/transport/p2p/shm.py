"""Letters and published versions among the ranks of one Linux host: the kernel's two files."""

from collections.abc import Callable

from omnidist.native import load_extension
from omnidist.system.shared_files import SharedFile
from omnidist.transport.p2p.envelope import (
    BACKLOG_BYTES,
    BUFFER_OVERHEAD,
    ENVELOPE_OVERHEAD,
    Envelope,
)
from omnidist.transport.spans import Spans


class Rings:
    """Its methods are the kernel's own. All ranks are the job's."""

    # To a rank: the box, the tag, whether it is counted, and the parts. False if that must wait.
    send: Callable[[int, int, int, bool, bytes, Spans], bool]
    deliver_next: Callable[[], bool]  # delivers the oldest letter that is whole, if there is one
    add_credit: Callable[[int, int], None]  # a sender, with the cost of a letter that has been read
    doorbell_sequence: Callable[[], int]  # how often this rank's bell has rung
    ring_doorbell: Callable[[int], None]
    wait_for_doorbell: Callable[
        [int, float, bool], None
    ]  # until it has rung more often; whether to spin first
    announce_change: Callable[[], None]  # changes the `news` of all, and rings their bells
    change_count: Callable[[], int]
    close: Callable[[], None]

    def __init__(
        self,
        file: SharedFile,
        ranks: tuple[int, ...],
        rank: int,
        spin: bool,
        deliver: Callable[[Envelope], object],
    ):
        """Raises OSError."""
        self.ranks = ranks
        backlog = BACKLOG_BYTES, ENVELOPE_OVERHEAD, BUFFER_OVERHEAD
        arguments = file, file.fd, ranks, rank, spin, backlog, deliver
        for name, method in load_extension().open_rings(*arguments).items():
            setattr(self, name, method)

    @staticmethod
    def create(size: int) -> SharedFile:
        """Raises OSError."""
        return SharedFile.create("omnidist-mail", load_extension().rings_bytes(size))


class Slots:
    """Holds the newest of one rank's versions, each of the same length and with any extra bytes."""

    write: Callable[[Spans, int, bytes], list[int]]  # gives the readers that asked to be woken
    read: Callable[[Spans], tuple[int, bytes]]  # gives the count of the version, and its extra
    newest_version: Callable[[], int]
    request_wakeup: Callable[[], None]

    def __init__(self, file: SharedFile, rank: int, size: int, length: int):
        """Raises OSError."""
        for name, method in load_extension().open_slots(file, file.fd, rank, size, length).items():
            setattr(self, name, method)

    @staticmethod
    def create(size: int) -> SharedFile:
        """Raises OSError."""
        return SharedFile.create("omnidist-params", load_extension().slots_bytes(size))
