"""What ranks tell each other outside the collectives: that they wait, or that they have left."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch.distributed as dist

T = TypeVar("T")

_REQUEST_SECONDS = 0.5
_COUNT_EVERY_SECONDS = 0.01


class Departure(NamedTuple):
    rank: int
    exchanges: int  # that it had completed
    reason: str  # a clause, such as "rank 1 has finished"
    overdue: list[int]  # if it timed out: the ranks that it waited for


class Board:
    """Notices in the store. They decide no result, so a store that fails is no error.

    The store's server may be stopped or cut off, and torch's client then blocks and ignores
    Ctrl-C. So each request runs in a thread, and is given up on if it takes long.
    """

    def __init__(self, store: dist.Store):
        self.store = store
        self._request: threading.Thread | None = None
        self._failed = False
        self._counted = (0, 0, 0.0)  # the round, its count, and until when that will do

    def announce(self, departure: Departure) -> None:
        line = json.dumps(departure) + "\n"
        self._ask(lambda: self.store.append("departures", line))  # type: ignore[attr-defined]

    def departures(self) -> list[Departure]:
        """In the order of leaving."""
        text = self._ask(lambda: self._read("departures")) or ""
        return [Departure(*json.loads(line)) for line in text.splitlines()]

    def mark_waiting(self, rank: int, exchange: int) -> None:
        self._ask(lambda: self.store.set(f"waiting/{rank}", str(exchange)))

    def absent(self, ranks: Iterable[int], exchange: int) -> list[int] | None:
        """Those of `ranks` that are not waiting in this exchange; None if the store is silent."""
        return self._ask(lambda: [r for r in ranks if self._read(f"waiting/{r}") != str(exchange)])

    def mark(self, round: int) -> None:
        """With `count`, the `Tally` of ranks that share no memory."""
        self._ask(lambda: self.store.add(f"tally/{round}", 1))

    def count(self, round: int) -> int:
        counted, count, until = self._counted
        if counted != round or time.monotonic() > until:
            count = int(self._ask(lambda: self._read(f"tally/{round}")) or 0)
            self._counted = (round, count, time.monotonic() + _COUNT_EVERY_SECONDS)
        return count

    def _read(self, key: str) -> str:
        return self.store.get(key).decode() if self.store.check([key]) else ""

    def _ask(self, request: Callable[[], T]) -> T | None:
        if self._failed or (self._request and self._request.is_alive()):
            return None
        answers: list[T] = []

        def run() -> None:
            try:
                answers.append(request())
            except RuntimeError:
                self._failed = True  # torch would log each further failure at length

        self._request = threading.Thread(target=run, name="omnidist-board", daemon=True)
        try:
            self._request.start()
        except RuntimeError:  # Python 3.12 starts no thread at exit.
            run()
        else:
            self._request.join(_REQUEST_SECONDS)
        return answers[0] if answers else None
