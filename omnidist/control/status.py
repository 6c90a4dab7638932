"""Defines the status table, in which ranks publish why they left and what they wait for.

Reading and writing it needs no collective. Each rank has one record (a dict) in each column, and
rewrites it, so the table does not grow as the job runs. A record outlives the rank that wrote it.
"""

import json
import os
import struct
import threading
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch.distributed as dist

from omnidist.control.store_client import StoreClient
from omnidist.errors import name_ranks
from omnidist.system.shared_files import SharedFile

Record = dict[str, Any]

_RECORD_BYTES = 256 << 20  # far more than any record needs. Only written pages take memory.
_HEADER = struct.Struct("=II")  # the record's length and checksum
_READ_ATTEMPTS = 100  # limited, because the writer may have died halfway

SAME_CALLS_ADVICE = "Every rank must make the same calls in the same order"
SEE_ITS_ERROR_ADVICE = "Look for that rank's own error, above or in its log."

# A rank is away if it still has its groups open but makes no collectives. There are two kinds:
IN_EMERGENCY_GROUP = "emergency"  # The rank waits for the others to join an emergency group.
SCRIPT_ENDED = "script ended"  # The rank's script has ended, though its process may live on.

WaitId = tuple[str, int]  # the `group` and `exchange` of a `WaitEntry`


class Column(IntEnum):
    GROUPS = 0  # which groups the rank has open, and why it left the others
    WAITS = 1  # what the rank waits for: a `WaitStatus`
    RENDEZVOUS = 2  # values for the other members of a group that is being created
    HEARTBEAT = 3  # a counter that shows that the rank is alive
    DIGESTS = 4  # digests of data that should be equal on all ranks


class StatusTable(ABC):
    """This rank's view of the table: it writes its own records, and reads any rank's."""

    def __init__(self, rank: int):
        self._rank = rank
        self._own_records: dict[Column, Record] = {column: {} for column in Column}
        self._lock = threading.RLock()  # reentrant, since a signal handler may publish too

    def publish(self, column: Column, changes: Mapping[str, object]) -> None:
        """Update this rank's record atomically. Values must be JSON; None removes a key."""
        with self._lock:
            merged = {**self._own_records[column], **changes}
            record = {key: value for key, value in merged.items() if value is not None}
            if record != self._own_records[column]:
                self._own_records[column] = record
                self._write(column, json.dumps(record, separators=(",", ":")))

    @abstractmethod
    def read(self, column: Column, ranks: Iterable[int]) -> dict[int, Record] | None:
        """Return these ranks' records (read-only), or None if the table does not answer."""

    def is_lost(self) -> bool:
        """Return whether the table will never answer again."""
        return False

    @abstractmethod
    def _write(self, column: Column, text: str) -> None: ...


class SharedStatusTable(StatusTable):
    """The status table of a job on one host: a sparse file in memory, which needs no server."""

    def __init__(self, rank: int, file: SharedFile):
        super().__init__(rank)
        self._file = file
        self._cache: dict[int, tuple[bytes, Record]] = {}  # header and record, by offset

    @staticmethod
    def create(size: int) -> SharedFile:
        """Create the table's file for `size` ranks, or raise OSError."""
        return SharedFile.create("omnidist-status", _offset(Column(0), size))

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
        os.pwrite(self._file.fd, header + data, _offset(column, self._rank))


class LocalStatusTable(StatusTable):
    """The status table of a rank that has no peers."""

    def read(self, column: Column, ranks: Iterable[int]) -> dict[int, Record]:
        return {rank: self._own_records[column] if rank == self._rank else {} for rank in ranks}

    def _write(self, column: Column, text: str) -> None:
        pass


class StoreStatusTable(StatusTable):
    """A status table in the job's key-value store, which works across hosts.

    Every write also changes its column's version. So reading records that have not changed costs
    one request, however many ranks there are.
    """

    def __init__(self, rank: int, client: StoreClient):
        """Create this rank's keys. Every rank must have done so before any rank reads."""
        super().__init__(rank)
        self._client = client
        self._cache: dict[Column, tuple[bytes, dict[int, Record]]] = {}  # version and records
        keys = [key for column in Column for key in _store_keys(column, rank)]
        _multi_set(client.store, dict.fromkeys(keys, "{}"))  # Reading a missing key would block.

    def read(self, column: Column, ranks: Iterable[int]) -> dict[int, Record] | None:
        def request(store: dist.Store) -> dict[int, Record]:
            version = store.get(_store_keys(column, self._rank)[1])
            if column not in self._cache or self._cache[column][0] != version:
                self._cache[column] = version, {}
            records = self._cache[column][1]
            if unread := [rank for rank in wanted if rank not in records]:
                texts = store.multi_get([_store_keys(column, rank)[0] for rank in unread])
                records.update(zip(unread, map(json.loads, texts), strict=True))
            return {rank: records[rank] for rank in wanted}

        wanted = list(ranks)
        return self._client.read(request)

    def is_lost(self) -> bool:
        return self._client.is_lost

    def _write(self, column: Column, text: str) -> None:
        # Use a single request that needs no answer, which works even while the interpreter exits.
        key, version = _store_keys(column, self._rank)
        self._client.write(
            lambda store: _multi_set(store, {key: text, version: os.urandom(8).hex()})
        )


def _offset(column: Column, rank: int) -> int:
    return (rank * len(Column) + column) * _RECORD_BYTES


def _store_keys(column: Column, rank: int) -> list[str]:
    """Return two keys: that of the rank's record, and that of the column's version."""
    return [f"status/{column.name}/{rank}", f"status/{column.name}"]


def _multi_set(store: Any, values: Mapping[str, str]) -> None:
    store.multi_set(list(values), list(values.values()))


class Cause(NamedTuple):
    """Says why a rank leaves a group. Ranks that leave as a result pass the same cause on."""

    reason: str  # a clause, such as "rank 1 has finished"
    advice: str
    overdue: Sequence[int] = ()  # after a timeout: the ranks that had not arrived
    deadlocked_groups: Sequence[str] = ()  # after a deadlock: the groups in which ranks waited
    signal: int = 0  # the signal that made the rank leave, or 0
    is_clean: bool = False  # The rank has finished, as opposed to having failed.


def cause_for_dead_ranks(ranks: Sequence[int]) -> Cause:
    return Cause(
        f"{name_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} exited or died",
        "Look for its error above, or for a kill by the system, such as for memory.",
    )


class LeaveRecord(NamedTuple):
    """Says when and why a rank left a group or the job."""

    time: float
    rank: int
    exchanges: int  # how many the rank had completed in the group
    cause: Cause


class AwayStatus(NamedTuple):
    """Says why a rank will enter no further exchange for now, though its groups are still open."""

    cause: Cause
    progress: dict[str, int]  # how many exchanges the rank has completed in each group
    for_ranks: Sequence[int]  # the ranks that should stop waiting for it; empty means all ranks


class WaitEntry(NamedTuple):
    """Describes one long wait: for a message if `wait_for` is set, and otherwise in an exchange."""

    group: str
    exchange: int  # the exchange's number; for a message, a unique negative number
    where: str  # the call, its line and its group
    wait_for: tuple[int, ...] = ()  # for a message: the ranks that could each end the wait
    checks: int = 0  # for a message: the deadlock checks made while a cycle was suspected

    @property
    def id(self) -> WaitId:
        return self.group, self.exchange


class WaitStatus(NamedTuple):
    """What a rank published while it waited. The rank may have moved on since."""

    waits: list[WaitEntry]
    progress: dict[str, int]  # how many exchanges the rank had completed in each group
    has_threads: bool  # whether more than one of its threads has used omnidist
    frames: Mapping[str, Sequence[int]] = {}  # by peer: ZeroMQ frames received and sent
