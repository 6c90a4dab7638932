"""Wraps the job's store for requests that no result depends on: failed ones just return None."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch.distributed as dist

from omnidist.system.threads import in_background

T = TypeVar("T")

_REQUEST_SECONDS = 0.5
_COUNT_EVERY_SECONDS = 0.01


class StoreClient:
    """Runs requests to the store in a background thread, in order, so that no caller waits long.

    The store's server may be stopped or cut off, and torch's client then blocks and ignores Ctrl-C.
    """

    def __init__(self, store: dist.Store):
        self.store = store
        self.is_lost = False  # A request has failed. torch would log each further one at length.
        self._is_overdue = False  # The running request has taken over `_REQUEST_SECONDS`.
        self._requests: deque[tuple[Callable[[dist.Store], Any], Future[Any]]] = deque()
        self._thread: Future[None] | None = None
        self._lock = threading.RLock()  # reentrant, for signal handlers and finalisers

    def write(self, request: Callable[[dist.Store], T]) -> T | None:
        """Queue the request, which runs even if late. Return its result, or None if it is late."""
        if self.is_lost:
            return None
        answer: Future[T | None] = Future()
        with self._lock:
            self._requests.append((request, answer))
            if not self._thread or self._thread.done():
                self._is_overdue = False
                self._thread = in_background(self._run_requests)
        if wait([answer], 0 if self._is_overdue else _REQUEST_SECONDS).done:
            return answer.result()
        self._is_overdue = True
        return None

    def read(self, request: Callable[[dist.Store], T]) -> T | None:
        """Like `write`, but skip the request and return None while an earlier one is overdue."""
        return None if self._is_overdue and self._thread else self.write(request)

    def _run_requests(self) -> None:
        while True:
            with self._lock:
                if not self._requests:
                    self._thread = None
                    return
                request, answer = self._requests.popleft()
            try:
                result = None if self.is_lost else request(self.store)
            except RuntimeError:
                result, self.is_lost = None, True
            self._is_overdue = False
            answer.set_result(result)


class StoreArrivalCounter:
    """Counts arrivals (see `ArrivalCounter`) in the job's store, for ranks that share no memory."""

    def __init__(self, client: StoreClient, name: str, size: int):
        self._client, self._prefix, self._size = client, f"arrivals/{name}/", size
        self._cached = (0, 0, 0.0)  # the round, its count, and when that count expires

    def mark_arrival(self, round: int) -> None:
        key = f"{self._prefix}{round}"
        # A rank stops reading the count once it has arrived, so the last to arrive deletes the key.
        self._client.write(lambda store: store.add(key, 1) == self._size and store.delete_key(key))

    def count_arrivals(self, round: int) -> int:
        counted, count, until = self._cached
        if counted != round or time.monotonic() > until:
            key = f"{self._prefix}{round}"
            count = int(self._client.read(lambda store: store.check([key]) and store.get(key)) or 0)
            self._cached = (round, count, time.monotonic() + _COUNT_EVERY_SECONDS)
        return count
