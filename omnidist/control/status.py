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

Notice = dict[str, Any]

_SLOT_BYTES = 256 << 20  # far more than any notice. Only what is written takes memory.
_HEADER = struct.Struct("=II")  # the notice's length and checksum
_READ_ATTEMPTS = 100  # The writer may have died halfway.


SAME_CALLS = "Every rank must make the same calls in the same order"
SEE_ITS_ERROR = "Look for that rank's own error, above or in its log."

SAVING = "saving"  # an `Excuse`: it waits for the others to save with it
FINISHED = "finished"  # an `Excuse`: its script has ended, though its process may live on

Place = tuple[str, int]  # of a wait: its group, and its `exchange`


class Topic(IntEnum):
    GROUPS = 0  # which groups the rank has open, and how it left the others
    WAITS = 1  # what it waits for
    FORMING = 2  # what it tells the members of a new group
    ALIVE = 3  # its heartbeat
    STEPS = 4  # digests of parameters that it has trained without a collective


class Board(ABC):
    def __init__(self, rank: int):
        self._rank = rank
        self._own: dict[Topic, Notice] = {topic: {} for topic in Topic}
        self._lock = threading.RLock()  # A signal handler may come in between.

    def post(self, topic: Topic, changes: Mapping[str, object]) -> None:
        """Change entries of this rank's notice, all at once. Values are JSON; None removes one."""
        with self._lock:
            merged = {**self._own[topic], **changes}
            notice = {key: value for key, value in merged.items() if value is not None}
            if notice != self._own[topic]:
                self._own[topic] = notice
                self._write(topic, json.dumps(notice, separators=(",", ":")))

    @abstractmethod
    def read(self, topic: Topic, ranks: Iterable[int]) -> dict[int, Notice] | None:
        """These ranks' notices, not to be changed. None if the board does not answer."""

    def is_lost(self) -> bool:
        """Whether it will never answer again."""
        return False

    @abstractmethod
    def _write(self, topic: Topic, text: str) -> None: ...


class SharedBoard(Board):
    """For a job on one host: a sparse file in memory, which needs no server."""

    def __init__(self, rank: int, file: SharedFile):
        super().__init__(rank)
        self._file = file
        self._seen: dict[int, tuple[bytes, Notice]] = {}  # by offset: the header, and its notice

    @staticmethod
    def create(size: int) -> SharedFile:
        """Raises OSError."""
        return SharedFile.create("omnidist-board", _offset(Topic(0), size))

    def read(self, topic: Topic, ranks: Iterable[int]) -> dict[int, Notice] | None:
        notices = {}
        for rank in ranks:
            if (notice := self._read(_offset(topic, rank))) is None:
                return None  # An older notice will not do: what it lacks would count as gone.
            notices[rank] = notice
        return notices

    def _read(self, offset: int) -> Notice | None:
        known, notice = self._seen.get(offset, (bytes(_HEADER.size), {}))
        for _ in range(_READ_ATTEMPTS):
            header = os.pread(self._file.fd, _HEADER.size, offset)
            if header == known:
                return notice
            length, checksum = _HEADER.unpack(header)
            data = os.pread(self._file.fd, length, offset + _HEADER.size)
            if data and zlib.crc32(data) == checksum:
                fresh: Notice = json.loads(data)
                self._seen[offset] = header, fresh
                return fresh
            time.sleep(0.0001)  # It is being written just now.
        return None

    def _write(self, topic: Topic, text: str) -> None:
        data = text.encode()
        header = _HEADER.pack(len(data), zlib.crc32(data))
        os.pwrite(self._file.fd, header + data, _offset(topic, self._rank))


class PrivateBoard(Board):
    """For a rank that is alone."""

    def read(self, topic: Topic, ranks: Iterable[int]) -> dict[int, Notice]:
        return {rank: self._own[topic] if rank == self._rank else {} for rank in ranks}

    def _write(self, topic: Topic, text: str) -> None:
        pass


class StoreBoard(Board):
    """For any job. Every write also changes its topic's version, so that a look at notices that
    have not changed costs one request, however many ranks there are."""

    def __init__(self, rank: int, client: StoreClient):
        """Every rank must have made its own before any reads."""
        super().__init__(rank)
        self._client = client
        self._seen: dict[Topic, tuple[bytes, dict[int, Notice]]] = {}  # a version, and its notices
        keys = [key for topic in Topic for key in _keys(topic, rank)]
        _set(client.store, dict.fromkeys(keys, "{}"))  # Reading a missing key would block.

    def read(self, topic: Topic, ranks: Iterable[int]) -> dict[int, Notice] | None:
        def request(store: dist.Store) -> dict[int, Notice]:
            version = store.get(_keys(topic, self._rank)[1])
            if topic not in self._seen or self._seen[topic][0] != version:
                self._seen[topic] = version, {}
            notices = self._seen[topic][1]
            if unread := [rank for rank in wanted if rank not in notices]:
                texts = store.multi_get([_keys(topic, rank)[0] for rank in unread])
                notices.update(zip(unread, map(json.loads, texts), strict=True))
            return {rank: notices[rank] for rank in wanted}

        wanted = list(ranks)
        return self._client.read(request)

    def is_lost(self) -> bool:
        return self._client.lost

    def _write(self, topic: Topic, text: str) -> None:
        # One request that needs no answer, so that it also works while the interpreter exits.
        notice, version = _keys(topic, self._rank)
        self._client.write(lambda store: _set(store, {notice: text, version: os.urandom(8).hex()}))


def _offset(topic: Topic, rank: int) -> int:
    return (rank * len(Topic) + topic) * _SLOT_BYTES


def _keys(topic: Topic, rank: int) -> list[str]:
    """Those of the rank's notice, and of the topic's version."""
    return [f"board/{topic.name}/{rank}", f"board/{topic.name}"]


def _set(store: Any, values: Mapping[str, str]) -> None:
    store.multi_set(list(values), list(values.values()))


class Cause(NamedTuple):
    """Why a rank leaves a group. Those that leave because of it pass it on."""

    reason: str  # a clause, such as "rank 1 has finished"
    advice: str
    overdue: Sequence[int] = ()  # if it timed out: the ranks that it waited for
    circle: Sequence[str] = ()  # if it was deadlocked: the groups in which ranks waited
    signal: int = 0  # if one led to it
    is_clean: bool = False  # It has finished, as opposed to having failed.


def died(ranks: Sequence[int]) -> Cause:
    return Cause(
        f"{name_ranks(ranks)} {'has' if len(ranks) == 1 else 'have'} exited or died",
        "Look for its error above, or for a kill by the system, such as for memory.",
    )


class Departure(NamedTuple):
    time: float
    rank: int
    exchanges: int  # that it had completed
    cause: Cause


class Excuse(NamedTuple):
    """Why a rank will enter no further exchange for now. It has not left its groups."""

    cause: Cause
    progress: dict[str, int]  # the exchanges that it has completed in each of them
    whom: Sequence[int]  # the ranks that should not wait for it


class Waiting(NamedTuple):
    group: str
    exchange: int  # For a letter it is negative.
    where: str  # the call, its line and its group
    wakers: tuple[int, ...] = ()  # for a letter: the ranks of which any could end the wait
    looks: int = 0  # for a letter: in vain, since it saw a circle

    @property
    def place(self) -> Place:
        return self.group, self.exchange


class Status(NamedTuple):
    """What a rank said while it waited. It may have gone on since."""

    waits: list[Waiting]
    progress: dict[str, int]  # the exchanges that it had completed in each of its groups
    has_threads: bool  # others that have used omnidist
    frames: Mapping[str, Sequence[int]] = {}  # by rank: those that have arrived and been sent
