"""Wraps the C extension's shared-memory rings, for envelopes, and its slots, for versioned data."""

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
    """The `Link` among one Linux host's ranks, in C. A rank's doorbell is its wake-up counter."""

    send: Callable[[int, int, int, bool, bytes, Spans], bool]  # as in `Link`
    add_credit: Callable[[int, int], None]  # as in `Link`
    deliver_next: Callable[[], bool]  # calls `deliver` with the oldest whole envelope, if any
    doorbell_sequence: Callable[[], int]  # returns how often this rank's doorbell has rung
    ring_doorbell: Callable[[int], None]  # wakes that rank
    # (sequence, seconds, spin_first): sleeps until this rank's doorbell has passed the sequence.
    wait_for_doorbell: Callable[[int, float, bool], None]
    announce_change: Callable[[], None]  # increments the shared `change_count`, and wakes all ranks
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
        """Map the file, or raise OSError. `spin` says that every rank has a core to spin on."""
        self.ranks = ranks
        backlog = BACKLOG_BYTES, ENVELOPE_OVERHEAD, BUFFER_OVERHEAD
        arguments = file, file.fd, ranks, rank, spin, backlog, deliver
        for name, method in load_extension().open_rings(*arguments).items():
            setattr(self, name, method)

    @staticmethod
    def create(size: int) -> SharedFile:
        """Create the file for `size` ranks, or raise OSError."""
        return SharedFile.create("omnidist-rings", load_extension().rings_bytes(size))


class Slots:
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
        for name, method in load_extension().open_slots(file, file.fd, rank, size, length).items():
            setattr(self, name, method)

    @staticmethod
    def create(size: int) -> SharedFile:
        """Create the file for `size` ranks, or raise OSError."""
        return SharedFile.create("omnidist-params", load_extension().slots_bytes(size))
