"""Keeps the job's store in one of torch's stores: a TCP store, for ranks on several hosts."""

import functools
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from omnidist.control.store import Column, Record, Store
from omnidist.control.waiter import JoinWaiter
from omnidist.errors import LaunchError
from omnidist.system.lazy import dist
from omnidist.system.threads import in_background

T = TypeVar("T")
OpenStore = Callable[[], "dist.Store"]  # Opening one of torch's stores imports torch.

_REQUEST_SECONDS = 0.5
_COUNT_EVERY_SECONDS = 0.01


class TorchStore(Store):
    """A `Store` in one of torch's, under a key prefix, as that may hold keys of earlier attempts.

    Every write also changes its column's version. So reading records that have not changed costs
    one request, however many ranks there are. Requests run in a thread, in order: the server may
    be stopped or cut off, and torch's client then blocks and ignores Ctrl-C.
    """

    def __init__(self, rank: int, open_store: OpenStore, prefix: str):
        super().__init__(rank)
        self._open_store, self._prefix = open_store, f"omnidist/{prefix}"
        self._cache: dict[Column, tuple[bytes, dict[int, Record]]] = {}  # version and records
        self._requests: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._requests_lock = threading.RLock()  # reentrant, for signal handlers and finalisers
        self._thread: Future[None] | None = None
        self._is_overdue = False  # The running request has taken over `_REQUEST_SECONDS`.

    def prefixed(self, name: str = "") -> "dist.Store":
        """Return torch's own interface to the keys under `name`, such as for a process group."""
        return dist.PrefixStore(f"{self._prefix}/{name}", self._open_store())

    def request(self, call: Callable[[Any], T], may_skip: bool = False) -> T | None:
        """Return `call(torch's store)`, or None if it fails or is late. A late call still runs,
        unless `may_skip` is set and an earlier one is overdue."""
        if self.is_lost or (may_skip and self._is_overdue and self._thread):
            return None
        answer: Future[T | None] = Future()
        with self._requests_lock:
            self._requests.append((functools.partial(call, self._keys), answer))
            if not self._thread or self._thread.done():
                self._is_overdue = False
                self._thread = in_background(self._run_requests)
        if wait([answer], 0 if self._is_overdue else _REQUEST_SECONDS).done:
            return answer.result()
        self._is_overdue = True
        return None

    def flush(self, seconds: float) -> None:
        """Wait at most this long for the requests that are late."""
        if thread := self._thread:
            wait([thread], seconds)

    def read(self, column: Column, ranks: Iterable[int]) -> dict[int, Record] | None:
        def fetch(store: "dist.Store") -> dict[int, Record]:
            version = store.get(column.name)
            if column not in self._cache or self._cache[column][0] != version:
                self._cache[column] = version, {}
            records = self._cache[column][1]
            if unread := [rank for rank in wanted if rank not in records]:
                texts = store.multi_get([f"{column.name}/{rank}" for rank in unread])
                records.update(zip(unread, map(json.loads, texts), strict=True))
            return {rank: records[rank] for rank in wanted}

        wanted = list(ranks)
        return self.request(fetch, may_skip=True)

    def _write(self, column: Column, text: str) -> None:
        # Use a single request that needs no answer, which works even while the interpreter exits.
        values = {f"{column.name}/{self.rank}": text, column.name: os.urandom(8).hex()}
        self.request(lambda store: _multi_set(store, values))

    @functools.cached_property
    def _keys(self) -> "dist.Store":
        return self.prefixed()

    def _run_requests(self) -> None:
        while True:
            with self._requests_lock:
                if not self._requests:
                    self._thread = None
                    return
                call, answer = self._requests.popleft()
            try:
                result = None if self.is_lost else call()
            except RuntimeError:  # Make no more requests: torch would log each failure at length.
                result, self.is_lost = None, True
            self._is_overdue = False
            answer.set_result(result)


def has_served_a_job(store: "dist.Store") -> bool:
    """Return whether a job has met at this store. A store that rank 0 hosts serves only one."""
    return bool(store.check(["omnidist/formed"]))


def meet_at(open_store: OpenStore, rank: int, size: int, waiter: JoinWaiter) -> TorchStore:
    """Agree with the other ranks on a new key prefix, and return the store under it. Collective.

    The prefix is a nonce that rank 0 draws. (torchrun's restart count would not do, since it
    differs between hosts.) Each rank asks for the nonce under a new random token, so that it cannot
    read an answer left by the rank 0 of an earlier attempt.
    """
    store, token = dist.PrefixStore("omnidist", open_store()), os.urandom(8).hex()
    store.set(f"asks/{rank}", f"{token} {size}")
    if rank == 0:
        own = TorchStore(rank, open_store, token)
        names = [column.name for column in Column]
        names += [f"{name}/{peer}" for name in names for peer in range(size)]
        _multi_set(own.prefixed(), dict.fromkeys(names, "{}"))  # Reading a missing key would block.
        _distribute_nonce(store, token, size, waiter)
        return own
    waiter.until(
        lambda: store.check([f"answer/{token}"]) or None,
        lambda: [peer for peer in range(size) if not store.check([f"asks/{peer}"])] or [0],
    )
    nonce, expected = store.get(f"answer/{token}").decode().split()
    if int(expected) != size:
        raise LaunchError(
            f"rank {rank} was told of {size} ranks, but rank 0 of {expected}. Give all the same "
            "WORLD_SIZE or `parallel`, and each job its own MASTER_PORT."
        )
    store.set(f"{nonce}/knows/{rank}", "")
    return TorchStore(rank, open_store, nonce)


def _distribute_nonce(store: "dist.Store", nonce: str, size: int, waiter: JoinWaiter) -> None:
    answered = set()

    def has_asked(rank: int, answer: bool = False) -> bool:
        if not store.check([f"asks/{rank}"]):
            return False
        token, its_size = store.get(f"asks/{rank}").decode().split()
        # A rank that expects another size is answered at once, so that it can raise.
        if token not in answered and (answer or int(its_size) != size):
            answered.add(token)
            store.set(f"answer/{token}", f"{nonce} {size}")
        return True

    def knows(rank: int) -> bool:
        return has_asked(rank, answer=True) and store.check([f"{nonce}/knows/{rank}"])

    # Answer only when all have asked: a waiting rank may still be stopped and restarted.
    waiter.until_all(range(1, size), has_asked)
    for rank in range(1, size):
        has_asked(rank, answer=True)
    waiter.until_all(range(1, size), knows)
    store.set("formed", "")


def _multi_set(store: Any, values: Mapping[str, str]) -> None:
    store.multi_set(list(values), list(values.values()))


class StoreArrivalCounter:
    """Counts arrivals (see `ArrivalCounter`) in torch's store, for ranks that share no memory."""

    def __init__(self, store: TorchStore, name: str, size: int):
        self._store, self._prefix, self._size = store, f"arrivals/{name}/", size
        self._cached = (0, 0, 0.0)  # the round, its count, and when that count expires

    def mark_arrival(self, round: int) -> None:
        key = f"{self._prefix}{round}"
        # A rank stops reading the count once it has arrived, so the last to arrive deletes the key.
        self._store.request(lambda store: store.add(key, 1) == self._size and store.delete_key(key))

    def count_arrivals(self, round: int) -> int:
        counted, count, until = self._cached
        if counted != round or time.monotonic() > until:
            key = f"{self._prefix}{round}"
            text = self._store.request(lambda store: store.check([key]) and store.get(key), True)
            count = int(text or 0)
            self._cached = (round, count, time.monotonic() + _COUNT_EVERY_SECONDS)
        return count
