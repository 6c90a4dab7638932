"""The job's store, for what decides no result: a store that fails or falls silent is no error."""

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
    """The store's server may be stopped or cut off, and torch's client then blocks and ignores
    Ctrl-C. So requests run in another thread, in order, and no caller waits long for one."""

    def __init__(self, store: dist.Store):
        self.store = store
        self.lost = False  # A request has failed. torch would log each further one at length.
        self._silent = False  # The request in flight is overdue.
        self._requests: deque[tuple[Callable[[dist.Store], Any], Future[Any]]] = deque()
        self._worker: Future[None] | None = None
        self._lock = threading.RLock()  # A signal handler or a finaliser may come in between.

    def write(self, request: Callable[[dist.Store], T]) -> T | None:
        """Run the request, however late. Its result, if that comes in time."""
        if self.lost:
            return None
        answer: Future[T | None] = Future()
        with self._lock:
            self._requests.append((request, answer))
            if not self._worker or self._worker.done():
                self._silent = False
                self._worker = in_background(self._work)
        if wait([answer], 0 if self._silent else _REQUEST_SECONDS).done:
            return answer.result()
        self._silent = True
        return None

    def read(self, request: Callable[[dist.Store], T]) -> T | None:
        """The same, but it does not queue up behind a request that is overdue."""
        return None if self._silent and self._worker else self.write(request)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._requests:
                    self._worker = None
                    return
                request, answer = self._requests.popleft()
            try:
                result = None if self.lost else request(self.store)
            except RuntimeError:
                result, self.lost = None, True
            self._silent = False
            answer.set_result(result)


class StoreTally:
    """The `Tally` of ranks that share no memory."""

    def __init__(self, client: StoreClient, name: str, size: int):
        self._client, self._prefix, self._size = client, f"tally/{name}/", size
        self._counted = (0, 0, 0.0)  # the round, its count, and until when that will do

    def mark(self, round: int) -> None:
        key = f"{self._prefix}{round}"
        # A rank counts only until it has marked, so the last one tidies up.
        self._client.write(lambda store: store.add(key, 1) == self._size and store.delete_key(key))

    def count(self, round: int) -> int:
        counted, count, until = self._counted
        if counted != round or time.monotonic() > until:
            key = f"{self._prefix}{round}"
            count = int(self._client.read(lambda store: store.check([key]) and store.get(key)) or 0)
            self._counted = (round, count, time.monotonic() + _COUNT_EVERY_SECONDS)
        return count
