"""The notice board: what ranks tell each other outside the collectives.

Each rank has one notice on each topic, which it rewrites. So the board does not grow with the
life of the job, and a notice outlives the rank that wrote it.

What ranks tell each other on the board: why they leave, and what they wait for.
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

_RECORD_BYTES = 256 << 20  # far more than any notice. Only what is written takes memory.
_HEADER = struct.Struct("=II")  # the notice's length and checksum
_READ_ATTEMPTS = 100  # The writer may have died halfway.


SAME_CALLS_ADVICE = "Every rank must make the same calls in the same order"
SEE_ITS_ERROR_ADVICE = "Look for that rank's own error, above or in its log."

IN_EMERGENCY_GROUP = "saving"  # an `Excuse`: it waits for the others to save with it
SCRIPT_ENDED = "finished"  # an `Excuse`: its script has ended, though its process may live on

WaitId = tuple[str, int]  # of a wait: its group, and its `exchange`


class Column(IntEnum):
    GROUPS = 0  # which groups the rank has open, and how it left the others
    WAITS = 1  # what it waits for
    RENDEZVOUS = 2  # what it tells the members of a new group
    HEARTBEAT = 3  # its heartbeat
    DIGESTS = 4  # digests of parameters that it has trained without a collective


class StatusTable(ABC):
    def __init__(self, rank: int):
        self._rank = rank
        self._own_records: dict[Column, Record] = {column: {} for column in Column}
        self._lock = threading.RLock()  # A signal handler may come in between.

    def publish(self, column: Column, changes: Mapping[str, object]) -> None:
        """Change entries of this rank's notice, all at once. Values are JSON; None removes one."""
        with self._lock:
            merged = {**self._own_records[column], **changes}
            record = {key: value for key, value in merged.items() if value is not None}
            if record != self._own_records[column]:
                self._own_records[column] = record
                self._write(column, json.dumps(record, separators=(",", ":")))

    @abstractmethod
    def read(self, column: Column, ranks: Iterable[int]) -> dict[int, Record] | None:
        """These ranks' notices, not to be changed. None if the board does not answer."""

    def is_lost(self) -> bool:
        """Whether it will never answer again."""
        return False

    @abstractmethod
    def _write(self, column: Column, text: str) -> None: ...


class SharedStatusTable(StatusTable):
    """For a job on one host: a sparse file in memory, which needs no server."""

    def __init__(self, rank: int, file: SharedFile):
        super().__init__(rank)
        self._file = file
        self._cache: dict[int, tuple[bytes, Record]] = {}  # by offset: the header, and its notice

    @staticmethod
    def create(size: int) -> SharedFile:
        """Raises OSError."""
        return SharedFile.create("omnidist-board", _offset(Column(0), size))

    def read(self, column: Column, ranks: Iterable[int]) -> dict[int, Record] | None:
        records = {}
        for rank in ranks:
            if (record := self._read(_offset(column, rank))) is None:
                return None  # An older notice will not do: what it lacks would count as gone.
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
            time.sleep(0.0001)  # It is being written just now.
        return None

    def _write(self, column: Column, text: str) -> None:
        data = text.encode()
        header = _HEADER.pack(len(data), zlib.crc32(data))
        os.pwrite(self._file.fd, header + data, _offset(column, self._rank))


class LocalStatusTable(StatusTable):
    """For a rank that is alone."""

    def read(self, column: Column, ranks: Iterable[int]) -> dict[int, Record]:
        return {rank: self._own_records[column] if rank == self._rank else {} for rank in ranks}

    def _write(self, column: Column, text: str) -> None:
        pass


class StoreStatusTable(StatusTable):
    """For any job. Every write also changes its topic's version, so that a look at notices that
    have not changed costs one request, however many ranks there are."""

    def __init__(self, rank: int, client: StoreClient):
        """Every rank must have made its own before any reads."""
        super().__init__(rank)
        self._client = client
        self._cache: dict[
            Column, tuple[bytes, dict[int, Record]]
        ] = {}  # a version, and its notices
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
        # One request that needs no answer, so that it also works while the interpreter exits.
        record, version = _store_keys(column, self._rank)
        self._client.write(
            lambda store: _multi_set(store, {record: text, version: os.urandom(8).hex()})
        )


def _offset(column: Column, rank: int) -> int:
    return (rank * len(Column) + column) * _RECORD_BYTES


def _store_keys(column: Column, rank: int) -> list[str]:
    """Those of the rank's notice, and of the topic's version."""
    return [f"board/{column.name}/{rank}", f"board/{column.name}"]


def _multi_set(store: Any, values: Mapping[str, str]) -> None:
    store.multi_set(list(values), list(values.values()))


class Cause(NamedTuple):
    """Why a rank leaves a group. Those that leave because of it pass it on."""

    reason: str  # a clause, such as "rank 1 has finished"
    advice: str
    overdue: Sequence[int] = ()  # if it timed out: the ranks that it waited for
    deadlocked_groups: Sequence[str] = ()  # if it was deadlocked: the groups in which ranks waited
    signal: int = 0  # if one led to it
    is_clean: bool = False  # It has finished, as opposed to having failed.


def cause_for_dead_ranks(ranks: Sequence[int]) -> Cause:
    return Cause(
        f"{name_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} exited or died",
        "Look for its error above, or for a kill by the system, such as for memory.",
    )


class LeaveRecord(NamedTuple):
    time: float
    rank: int
    exchanges: int  # that it had completed
    cause: Cause


class AwayStatus(NamedTuple):
    """Why a rank will enter no further exchange for now. It has not left its groups."""

    cause: Cause
    progress: dict[str, int]  # the exchanges that it has completed in each of them
    for_ranks: Sequence[int]  # the ranks that should not wait for it


class WaitEntry(NamedTuple):
    group: str
    exchange: int  # For a letter it is negative.
    where: str  # the call, its line and its group
    wait_for: tuple[int, ...] = ()  # for a letter: the ranks of which any could end the wait
    checks: int = 0  # for a letter: in vain, since it saw a circle

    @property
    def id(self) -> WaitId:
        return self.group, self.exchange


class WaitStatus(NamedTuple):
    """What a rank said while it waited. It may have gone on since."""

    waits: list[WaitEntry]
    progress: dict[str, int]  # the exchanges that it had completed in each of its groups
    has_threads: bool  # others that have used omnidist
    frames: Mapping[str, Sequence[int]] = {}  # by rank: those that have arrived and been sent
