"""Lets a new group's members exchange small values in the store, before it has a transport."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

from omnidist.control.store import Column, Store
from omnidist.control.waiter import Waiter
from omnidist.errors import LaunchError, PeerLostError
from omnidist.system import limits
from omnidist.system.clock import back_off
from omnidist.system.shared_files import FileRequest, FileServer, SharedFile
from omnidist.system.threads import in_background
from omnidist.transport.collective.base import POLL_SECONDS

T = TypeVar("T")

LOST_STORE_ADVICE = "Rank 0 or its launcher has exited, or is out of reach."
_PORTS_ADVICE = "gloo picks its own ports, so a firewall must pass all between the hosts"
_ADVICE_BY_ERRNO = {
    errno.EAGAIN: "gloo cannot start a thread: look at `ulimit -u`, or the container's limit",
    errno.EMFILE: "each open group holds descriptors, so close those that you no longer need",
}


class Rendezvous:
    """Exchanges values among the world `ranks`, who must all make the same calls.

    Each round goes through the first member, so its requests to the store are linear in the ranks.
    """

    def __init__(self, store: Store, id: str, ranks: Sequence[int], waiter: Waiter):
        self.ranks, self.rank = ranks, ranks.index(store.rank)  # `rank` is that in the group
        self._store, self._id, self._waiter = store, id, waiter
        self._own: dict[str, object] = {}
        self._seen: dict[str, Any] = {}  # the members' values that `get_value` has read
        self._round = 0
        self._is_closed = False

    def all_gather(self, value: object, while_waiting: Callable[[], object] = bool) -> list[Any]:
        """Return every member's `value`, which must be JSON. Calls `while_waiting` as it waits."""
        self._round += 1
        values: dict[int, Any] = {}
        self._put("value", [self._round, value])

        def has_arrived(world_rank: int) -> bool:
            while_waiting()
            values[world_rank] = self._get_current(world_rank, "value")
            return bool(values[world_rank])

        def result() -> list[Any] | None:
            while_waiting()
            return self._get_current(self.ranks[0], "result")

        if self.rank:
            found = self._waiter.until(result, self._late_ranks)
        else:
            self._waiter.until_all(self.ranks, has_arrived)
            found = [self._round, [values[rank][1] for rank in self.ranks]]
            self._put("result", found)
        return found[1]  # type: ignore[no-any-return]

    def share_file(
        self, creator: int, create: Callable[[], SharedFile], use: Callable[[SharedFile], T]
    ) -> tuple[T | None, str]:
        """Return `use(file)` and "", where `file` is made by the member `creator`.

        Each rank names a creator on its own host, so there may be several files. If any rank gets
        an OSError, all ranks return None and the reason.
        """
        result = server = name = problem = None
        source, until = self.ranks[creator], self._waiter.until
        with contextlib.ExitStack() as stack:
            try:
                if self.rank == creator:
                    file, new_name = create(), os.urandom(16).hex()
                    server = stack.enter_context(FileServer(new_name, file))
                    result, name = use(file), new_name
                elif name := until(lambda: self._get_current(source, "file"), [source])[1]:
                    with FileRequest(name, self.rank) as request:
                        result = use(until(request.poll, [source]))
            except OSError as error:
                problem = limits.explain_os_error(error)
            if self.rank == creator:
                self._put("file", [self._round, name])

            def serve() -> None:
                try:
                    if server:
                        server.serve()
                except OSError:
                    stack.close()  # Ranks that still wait for the file then report a problem.

            problems = self.all_gather(problem, serve)
        for rank, problem in zip(self.ranks, problems, strict=True):
            if problem:
                return None, f"on rank {rank}, {problem}"
        return result, ""

    def connect(self, constructor: Callable[[], T]) -> T:
        """Return `constructor()`, which makes a torch process group and waits for all members."""
        future, missing = in_background(constructor), f"its peers ({_PORTS_ADVICE})"
        try:
            self._waiter.until(lambda: future.done() or None, missing)
        except BaseException:
            # End the thread's wait in `get_value`. At exit, a thread in there aborts the process.
            self._is_closed = True
            futures.wait([future], POLL_SECONDS)
            raise
        try:
            return future.result()
        except RuntimeError as error:
            known = [text for n, text in _ADVICE_BY_ERRNO.items() if os.strerror(n) in str(error)]
            why = known[0] if known else _PORTS_ADVICE
            raise LaunchError(f"rank {self._store.rank} cannot connect ({why}): {error}") from None

    def set_value(self, key: str, value: bytes) -> None:
        """Publish a value for `get_value`. Unlike a key in torch's store, it ends with `close`."""
        self._put(f"value {key}", value.hex())

    def get_value(self, members: Sequence[int], key: str) -> bytes:
        """Wait until one of these members has set the key. Only `connect` keeps a deadline."""
        key, start = f"value {key}", time.monotonic()
        while key not in self._seen:
            if self._is_closed:
                raise RuntimeError("the group has stopped forming")
            back_off(start, POLL_SECONDS / 4)
            for values in self._read([self.ranks[member] for member in members]):
                self._seen.update(values)
        return bytes.fromhex(self._seen[key])

    def wait_until_all_have_read(self) -> None:
        """Make the first member, which may be hosting the store, wait for all to be done."""
        self._round += 1
        self._put("value", [self._round, None])
        if self.rank == 0:
            self._waiter.until_all(self.ranks, lambda rank: self._get_current(rank, "value"))

    def close(self, remove_values: bool) -> None:
        self._is_closed = True
        if remove_values:
            self._store.publish(Column.RENDEZVOUS, {self._id: None})

    def _put(self, key: str, value: object) -> None:
        self._own = {**self._own, key: value}
        if not self._is_closed:
            self._store.publish(Column.RENDEZVOUS, {self._id: self._own})

    def _read(self, ranks: Sequence[int]) -> list[dict[str, Any]]:
        """Return the values of each of these ranks, or nothing if the store does not answer."""
        records = self._store.read(Column.RENDEZVOUS, ranks) or {}
        if self._store.is_lost:
            raise PeerLostError(
                f"rank {self._store.rank} lost the store while a group formed. {LOST_STORE_ADVICE}"
            )
        return [record.get(self._id, {}) for record in records.values()]

    def _get_current(self, rank: int, key: str) -> list[Any] | None:
        """Return the rank's round and value for `key`, if they are of this round."""
        found = [values[key] for values in self._read([rank]) if key in values]
        return found[0] if found and found[0][0] == self._round else None

    def _late_ranks(self) -> Sequence[int]:
        late = [rank for rank in self.ranks[1:] if not self._get_current(rank, "value")]
        return late or self.ranks[:1]
