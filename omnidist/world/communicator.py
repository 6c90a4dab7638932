"""What a group needs for its calls: its own transport, lock and buffers."""

import signal
from collections.abc import Hashable
from typing import Any, NoReturn

from omnidist.errors import OmnidistError, call_site, short_path
from omnidist.system.settings import Settings
from omnidist.transport.base import Lone, Transport
from omnidist.transport.nccl import Nccl
from omnidist.world.membership import Membership
from omnidist.world.unwinding import hide_our_context
from omnidist.world.waiting import Wait
from omnidist.world.watch import SEE_ITS_ERROR, Cause, Watch


class Communicator(Membership):
    """It is also its transport's `Waiter`."""

    def __init__(
        self,
        id: str,
        label: str,
        ranks: tuple[int, ...],
        job_rank: int,
        settings: Settings,
        watch: Watch | None = None,
    ):
        """With several ranks, whoever makes it must give the watch, and connect a transport."""
        super().__init__(id, label, ranks, job_rank, settings)
        self.transport: Transport = Lone()
        self.nccl: Nccl | None = None
        # A call takes this, and puts it back: a lock that never waits, at a third of the cost.
        self.baton = [True]
        self.staging: dict[Hashable, Any] = {}  # its buffers, once they have been needed
        self.rejected_calls = 0  # since the last mismatch
        self.is_exiting = False
        self._watch = watch if self.size > 1 else None
        self._wait: Wait | None = None
        if self._watch:
            self._watch.open(self)

    def poll(self) -> None:
        if self.is_exiting:
            raise SystemExit  # This is a daemon thread, which ends without a word.
        self.raise_if_failed()  # Another thread may have closed the group.
        self.wait().poll()

    def lose_connection(self, detail: str) -> NoReturn:
        self.wait().explain_lost_connection(detail)

    def wait(self) -> Wait:
        """That of the present exchange."""
        assert self._watch
        if not self._wait or self._wait.exchange != self.exchanges:
            self._wait = Wait(self, self._watch)
        return self._wait

    def fail(self, kind: type[OmnidistError], cause: str) -> None:
        super().fail(kind, cause)
        self.free()

    def abandon(self, error: BaseException) -> None:
        """An exchange was left halfway, so this rank can take part in no other."""
        hide_our_context(error)
        if self._watch:
            reason = (
                f"rank {self.job_rank} was interrupted by {type(error).__name__} in {self.call}"
            )
            self.fail(OmnidistError, f"{reason} at {short_path(call_site())}")
            number = int(signal.SIGINT) if isinstance(error, KeyboardInterrupt) else 0
            self._watch.leave([self], Cause(reason, SEE_ITS_ERROR, signal=number))
            self._watch.on_failure(error)

    def close(self, cause: Cause, how: str, clean: bool = True) -> None:
        """Leave the group. The members hear the `cause`, and later calls here say `how`."""
        self.is_broken |= not clean
        self.failure = self.failure or (OmnidistError, f"{self.label or 'the group'} {how}")
        if self._watch:
            self._watch.leave([self], cause)
        self.free()

    def free(self) -> None:
        """Once it has failed or is closed. If a call is running, that does it as it ends."""
        try:
            self.baton.pop()
        except IndexError:
            return
        try:
            transport, self.transport = self.transport, Lone()
            self.staging, self._wait = {}, None
            transport.close()
            if self.nccl:
                self.nccl.close(clean=not self.is_broken)
        finally:
            self.baton.append(True)

    def is_free(self) -> bool:
        return isinstance(self.transport, Lone) and bool(self.baton)
