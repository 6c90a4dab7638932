"""Lets ranks exchange small values through a key-value store, before they have a transport."""

import contextlib
import errno
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from omnidist.errors import (
    CollectiveTimeout,
    LaunchError,
    PeerLostError,
    call_site,
    name_ranks,
    short_path,
    warn,
)
from omnidist.system import limits
from omnidist.system.clock import RunningTime
from omnidist.system.processes import LocalPeer
from omnidist.system.settings import Settings
from omnidist.system.shared_files import FileRequest, FileServer, SharedFile
from omnidist.system.threads import in_background

T = TypeVar("T")

_PORTS_ADVICE = "gloo picks its own ports, so a firewall must pass all between the hosts"
_THREADS_ADVICE = (
    "gloo cannot start a thread: look at `ulimit -u`, or the container's limit on processes"
)


def has_served_a_job(store: dist.Store) -> bool:
    """Return whether a job has met at this store. A store that rank 0 hosts serves only one."""
    return bool(dist.PrefixStore("omnidist", store).check(["formed"]))


def never_joined_error(gone: Iterable[int], rank: int) -> PeerLostError:
    return PeerLostError(
        f"{name_ranks(gone)} ended without joining the group, while rank {rank} "
        f"waits at {short_path(call_site())}. Every rank must reach fork() or init()."
    )


class JoinDeadline:
    """The deadline of one wait to join. Unlike torch's waits, it warns and responds to Ctrl-C."""

    def __init__(self, settings: Settings, rank: int):
        self._settings, self._rank = settings, rank
        self._time = RunningTime()
        self._warned = False

    def sleep_or_raise(self, missing: str, may_warn: bool = True) -> None:
        """Sleep briefly, or raise at the deadline. Call it in a loop while somebody is missing."""
        waited = self._time.seconds()
        overdue = waited >= self._settings.timeout
        if overdue or (may_warn and waited >= self._settings.stall_warning and not self._warned):
            text = (
                f"rank {self._rank} has waited {waited:.0f} s at {short_path(call_site())} "
                f"for {missing} to join the group. Every rank must reach fork() or init()."
            )
            if overdue:
                raise CollectiveTimeout(f"{text} OMNIDIST_TIMEOUT sets this deadline.")
            warn(text)
            self._warned = True
        time.sleep(min(0.001 + waited / 20, 0.1))


class Rendezvous(Protocol):
    """The operations that ranks need in order to connect a transport."""

    rank: int
    ranks: Sequence[int]  # the members' world ranks, for error messages
    store: dist.Store  # the store that gloo uses to connect

    def all_gather(self, value: object, while_waiting: Callable[[], object] = bool) -> list[Any]:
        """Return every rank's `value`, which must be JSON. Calls `while_waiting` as it waits."""

    def wait_for(self, rank: int, check: Callable[[], T | None]) -> T:
        """Call `check` until it returns a result, and return that. `rank` is the awaited rank."""

    def connect(self, constructor: Callable[[], T]) -> T:
        """Return `constructor()`, which makes a torch process group and waits for all members."""


def share_file(
    rendezvous: Rendezvous,
    creator: int,
    create: Callable[[], SharedFile],
    use: Callable[[SharedFile], T],
) -> tuple[T | None, str]:
    """Return `use(file)` and "", where `file` is made by `creator`. Every rank must call it.

    Each rank names a creator on its own host, so there may be several files. If any rank gets an
    OSError, all ranks return None and the reason.
    """
    result = server = name = problem = None
    with contextlib.ExitStack() as stack:
        try:
            if rendezvous.rank == creator:
                file, new_name = create(), os.urandom(16).hex()
                server = stack.enter_context(FileServer(new_name, file))
                result, name = use(file), new_name
        except OSError as error:
            problem = limits.explain_os_error(error)
        if (name := rendezvous.all_gather(name)[creator]) and not server:
            try:
                with FileRequest(name, rendezvous.rank) as request:
                    result = use(rendezvous.wait_for(creator, request.poll))
            except OSError as error:
                problem = limits.explain_os_error(error)

        def serve() -> None:
            try:
                if server:
                    server.serve()
            except OSError:
                stack.close()  # Ranks that still wait for the file then report a problem.

        problems = rendezvous.all_gather(problem, serve)
    for rank, problem in zip(rendezvous.ranks, problems, strict=True):
        if problem:
            return None, f"on rank {rank}, {problem}"
    return result, ""


class StoreRendezvous:
    """A `Rendezvous` under a random key prefix, as the store may hold keys of earlier attempts."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        settings: Settings,
        has_exited: Callable[[int], bool],
    ):
        self.rank, self.size = rank, size
        self.ranks: Sequence[int] = range(size)
        self._settings, self._has_exited = settings, has_exited
        self.local_peers: dict[int, LocalPeer] = {}  # filled in later in the bootstrap
        self._rounds = 0
        shared = dist.PrefixStore("omnidist", store)
        nonce = self._distribute_nonce(shared) if rank == 0 else self._request_nonce(shared)
        self.store: dist.Store = dist.PrefixStore(nonce, shared)

    def all_gather(self, value: object, while_waiting: Callable[[], object] = bool) -> list[Any]:
        self._rounds += 1
        keys = [f"round/{self._rounds}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], json.dumps(value))
        self._wait(range(self.size), lambda rank: self.store.check([keys[rank]]), while_waiting)
        return [json.loads(self.store.get(key)) for key in keys]

    def wait_for(self, rank: int, check: Callable[[], T | None]) -> T:
        deadline = JoinDeadline(self._settings, self.rank)
        while (found := check()) is None:
            self._raise_if_gone([rank], lambda _: False)
            deadline.sleep_or_raise(name_ranks([rank]))
        return found

    def connect(self, constructor: Callable[[], T]) -> T:
        future = in_background(constructor)
        deadline = JoinDeadline(self._settings, self.rank)
        while not future.done():
            self._raise_if_gone(range(self.size), lambda _: False)
            stopped = [r for r, each in self.local_peers.items() if each.state() == "stopped"]
            deadline.sleep_or_raise(
                name_ranks(stopped) if stopped else f"its peers ({_PORTS_ADVICE})"
            )
        try:
            return future.result()
        except RuntimeError as error:
            why = _THREADS_ADVICE if os.strerror(errno.EAGAIN) in str(error) else _PORTS_ADVICE
            raise LaunchError(f"rank {self.rank} cannot connect ({why}): {error}") from None

    def close(self) -> None:
        """Make rank 0, which may be hosting the store, wait until all ranks are done with it."""
        self.store.set(f"done/{self.rank}", "")
        if self.rank == 0:
            self._wait(range(self.size), lambda rank: self.store.check([f"done/{rank}"]))

    # The key prefix is a nonce that rank 0 draws. (torchrun's restart count cannot be the prefix,
    # since it differs between hosts.) Each rank asks for the nonce under a new random token, so
    # that it cannot read an answer left by the rank 0 of an earlier attempt.

    def _request_nonce(self, store: dist.Store) -> str:
        token = os.urandom(8).hex()
        store.set(f"asks/{self.rank}", f"{token} {self.size}")

        def answered(_: int = 0) -> bool:
            return bool(store.check([f"answer/{token}"]))

        # Rank 0 answers only when all have asked. Wait for that first, so errors name late ranks.
        self._wait(range(self.size), lambda rank: store.check([f"asks/{rank}"]) or answered())
        self._wait([0], answered)
        nonce, size = store.get(f"answer/{token}").decode().split()
        if int(size) != self.size:
            raise LaunchError(
                f"rank {self.rank} was told of {self.size} ranks, but rank 0 of {size}. Give "
                "all the same WORLD_SIZE or `parallel`, and each job its own MASTER_PORT."
            )
        store.set(f"{nonce}/knows/{self.rank}", "")
        return nonce

    def _distribute_nonce(self, store: dist.Store) -> str:
        nonce = os.urandom(8).hex()
        answered = set()

        def has_asked(rank: int, answer: bool = False) -> bool:
            if not store.check([f"asks/{rank}"]):
                return False
            token, size = store.get(f"asks/{rank}").decode().split()
            if token not in answered and (answer or int(size) != self.size):
                answered.add(token)
                store.set(f"answer/{token}", f"{nonce} {self.size}")
            return True

        def knows(rank: int) -> bool:
            return has_asked(rank, answer=True) and store.check([f"{nonce}/knows/{rank}"])

        # Answer only when all have asked: a waiting rank may still be stopped and restarted.
        store.set("asks/0", "")
        self._wait(range(1, self.size), has_asked)
        self._wait(range(1, self.size), knows)
        store.set("formed", "")
        return nonce

    def _wait(
        self,
        ranks: Iterable[int],
        arrived: Callable[[int], bool],
        while_waiting: Callable[[], object] = bool,
    ) -> None:
        deadline = JoinDeadline(self._settings, self.rank)
        missing = list(ranks)
        while missing := [rank for rank in missing if not arrived(rank)]:
            while_waiting()
            self._raise_if_gone(missing, arrived)
            deadline.sleep_or_raise(name_ranks(missing), may_warn=self.rank == 0 or 0 in missing)

    def _raise_if_gone(self, ranks: Iterable[int], arrived: Callable[[int], bool]) -> None:
        def is_gone(rank: int) -> bool:
            process = self.local_peers.get(rank)
            return self._has_exited(rank) or bool(process and process.state() == "gone")

        if gone := [rank for rank in ranks if is_gone(rank) and not arrived(rank)]:
            raise never_joined_error(gone, self.rank)
