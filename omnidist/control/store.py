"""Defines the job's key-value store, in which ranks meet and then publish their status.

As in PMIx, a rank writes only its own keys, and may read any rank's. Each rank has one record (a
dict) in each column, and rewrites it, so the store does not grow as the job runs. A record outlives
the rank that wrote it. The backend for several hosts is in `torch_store.py`.
"""

import json
import os
import struct
import threading
import time
import zlib
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any

from omnidist.system.shared_files import SharedFile

Record = dict[str, Any]

_RECORD_BYTES = 256 << 20  # far more than any record needs. Only written pages take memory.
_HEADER = struct.Struct("=II")  # the record's length and checksum
_READ_ATTEMPTS = 100  # limited, because the writer may have died halfway


class Column(IntEnum):
    GROUPS = 0  # which groups the rank has open, and why it left the others
    WAITS = 1  # what the rank waits for: a `WaitStatus`
    RENDEZVOUS = 2  # values for the other members of a group that is being created
    HEARTBEAT = 3  # a value that changes, to show that the rank is alive
    DIGESTS = 4  # digests of data that should be equal on all ranks


class Store:
    """This rank's view of the store. The base class has no backend, and serves a lone rank."""

    is_lost = False  # The store will never answer again.

    def __init__(self, rank: int):
        self.rank = rank
        self.own_records: dict[Column, Record] = {column: {} for column in Column}
        self._lock = threading.RLock()  # reentrant, since a signal handler may publish too

    def publish(self, column: Column, changes: Mapping[str, object]) -> None:
        """Update this rank's record atomically. Values must be JSON; None removes a key."""
        with self._lock:
            merged = {**self.own_records[column], **changes}
            record = {key: value for key, value in merged.items() if value is not None}
            if record != self.own_records[column]:
                self.own_records[column], written = record, None
                # If a signal handler publishes in the meantime, this write would undo that.
                while written is not self.own_records[column]:
                    written = self.own_records[column]
                    self._write(column, json.dumps(written, separators=(",", ":")))

    def read(self, column: Column, ranks: Iterable[int]) -> dict[int, Record] | None:
        """Return these ranks' records (read-only), or None if the store does not answer."""
        return {rank: self.own_records[column] if rank == self.rank else {} for rank in ranks}

    def _write(self, column: Column, text: str) -> None:
        pass


class SharedStore(Store):
    """The store of a job on one Linux host: a sparse file in memory, which needs no server."""

    def __init__(self, rank: int, file: SharedFile):
        super().__init__(rank)
        self._file = file
        self._cache: dict[int, tuple[bytes, Record]] = {}  # header and record, by offset

    @staticmethod
    def create(size: int) -> SharedFile:
        """Create the file for `size` ranks, or raise OSError."""
        return SharedFile.create("omnidist-store", _offset(Column(0), size))

    def read(self, column: Column, ranks: Iterable[int]) -> dict[int, Record] | None:
        records = {}
        for rank in ranks:
            if (record := self._read(_offset(column, rank))) is None:
                return None  # Not the cached record: keys added since would seem removed.
            records[rank] = record
        return records

    def _read(self, offset: int) -> Record | None:
        known, record = self._cache.get(offset, (bytes(_HEADER.size), {}))
        for _ in range(_READ_ATTEMPTS):
            header = os.pread(self._file.fd, _HEADER.size, offset)
            if header == known:
                return record
            length, checksum = _HEADER.unpack(header)
            data = os.pread(self._file.fd, length, offset + _HEADER.size)
            if data and zlib.crc32(data) == checksum:
                fresh: Record = json.loads(data)
                self._cache[offset] = header, fresh
                return fresh
            time.sleep(0.0001)  # The record is being written.
        return None

    def _write(self, column: Column, text: str) -> None:
        data = text.encode()
        header = _HEADER.pack(len(data), zlib.crc32(data))
        os.pwrite(self._file.fd, header + data, _offset(column, self.rank))


def _offset(column: Column, rank: int) -> int:
    return (rank * len(Column) + column) * _RECORD_BYTES
