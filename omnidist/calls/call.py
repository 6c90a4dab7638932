"""Does the checks and bookkeeping around each collective on the Python path."""

import contextlib
import pickle
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NoReturn, TypeVar

from omnidist.calls.mismatch import CallInfo, describe_call, mismatch_error
from omnidist.calls.signature import Spec, signature_of
from omnidist.errors import MismatchError, OmnidistError, call_site, short_path
from omnidist.native import extension, prefer_native
from omnidist.runtime.communicator import Communicator
from omnidist.runtime.group import current_communicator
from omnidist.runtime.process import process
from omnidist.transport.collective import base
from omnidist.transport.payload import Buffers, Payload

T = TypeVar("T")
F = TypeVar("F", bound="Frame")

_COMPARE_SIGNATURE = signature_of("infos")
_SIGNATURE_STEP = 0x9E3779B97F4A7C15  # odd, so each exchange of a call has its own signature
_64_BITS = (1 << 64) - 1


def read_argument(read: Callable[[Any], T], argument: object) -> T:
    """Return `read(argument)`, before a `Call` begins. An error rejects the call (see `Call`)."""
    try:
        return read(argument)
    except BaseException:
        current_communicator().rejected_calls += 1
        raise


class Stopwatch:
    """Times a collective for `process.call_observers`, such as an open profile."""

    def __init__(self, group: Communicator):
        self._group, self._waited = group, group.transport.seconds_waited()
        self._start = time.perf_counter()

    def report(self, name: str, length: int) -> float:
        """Report the call, which sent `length` bytes, to the observers. Return its duration."""
        seconds = time.perf_counter() - self._start
        waited = self._group.transport.seconds_waited() - self._waited
        for observer in process.call_observers[:]:
            observer(self._group, name, length, seconds, waited)
        return seconds


if extension:
    extension.register_frame(current_communicator, Stopwatch)


@prefer_native
class Frame:
    """Keeps the group's busy flag and counters around a `with` block, and calls the hooks below.

    The C extension's class shares its code with the fast paths, and no interrupt can come between
    its steps. It skips hooks that have nothing to do. This one is for platforms without the
    extension.
    """

    group: Communicator
    name: str
    _raise_busy: Callable[[], NoReturn]
    _begin: Callable[[], None]
    _end: Callable[[BaseException | None, bool], None]  # given the error, and `is_rejected`

    def __enter__(self: F) -> F:
        if (group := self.group).is_busy:
            self._raise_busy()
        group.is_busy, group.call, self._exchanges_at_entry = True, self.name, group.exchanges
        group.calls += 1
        try:
            self._begin()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        group = self.group
        is_rejected = error is not None and group.exchanges == self._exchanges_at_entry
        try:
            self._end(error, is_rejected)
        finally:
            group.is_busy = False
            group.calls -= is_rejected
            group.rejected_calls += is_rejected
            if group.failure:
                group.free_resources()


class Call(Frame):
    """Wraps one collective on the Python path: `with Call("dist_sum") as call: ...`.

    In the block, check the arguments, and set `options` to whatever all ranks must agree on besides
    the name and the tensors. Then make the exchanges, which are the rounds of communication.

    A call that raises before its first exchange is *rejected*. The number of rejected calls goes
    into the signature, so this rank's next call cannot pair with the one that the others are in.

    `exchange` and the `try_` methods return None if the ranks' signatures differ. The caller must
    then call `compare_calls`, and either resolve the difference or raise `mismatch_error`. A call's
    first exchange is tried twice before that, since some ranks may have made it on the fast path,
    which computes other signatures.
    """

    exchanges_finished = False  # Once the caller sets this, an interrupt leaves the group usable.
    _stopwatch: Stopwatch | None = None

    def __init__(self, name: str, tried_fast_path: bool = False, group: Communicator | None = None):
        group = self.group = group or current_communicator()
        self.name, self.rank, self.size = name, group.rank, group.size
        # Most calls read these, and Python reads an instance's attributes faster than a class's.
        self.options = ""
        self.specs: tuple[Spec, ...] = ()  # the call's tensors, as errors and traces show them
        self.length = 0  # the bytes that this rank has contributed, for a profile
        self._exchanges = self._salt = 0
        self._may_retry = not tried_fast_path

    def _begin(self) -> None:
        group, settings = self.group, self.group.settings
        if group.failure or process.no_collectives_scopes:
            self._check_allowed()
        if group.rejected_calls or settings.strict:
            self._salt = signature_of(group.rejected_calls, settings.strict and call_site())
        if process.call_observers or settings.trace:
            self._stopwatch = Stopwatch(group)

    def _end(self, error: BaseException | None, is_rejected: bool) -> None:
        if isinstance(error, MismatchError) and not is_rejected:
            process.supervisor_link.report_failed_call(error)
        elif error and not (is_rejected or isinstance(error, Exception) or self.exchanges_finished):
            self.group.abandon_exchange(error)  # An interrupt came between two exchanges.
        if self._stopwatch:
            self._write_trace(self._stopwatch.report(self.name, self.length), error)

    def signature(self, variant: Hashable = None) -> int:
        """Hash the call's name and options, and `variant`: what else must be equal on all ranks."""
        return signature_of(self.name, self.options, variant)

    def exchange(self, method: Callable[..., T], signature: int, *arguments: object) -> T:
        """Make one exchange by calling `method`, which works on the group's transport."""
        signature = (signature + self._salt + self._exchanges * _SIGNATURE_STEP) & _64_BITS
        self._exchanges += 1
        try:
            result = method(signature, *arguments)
            self.group.exchanges += 1
            if self._may_retry and result is None:
                result = method(signature, *arguments)
                self.group.exchanges += 1
        except BaseException as error:
            self.group.abandon_exchange(error)
            raise
        self._may_retry = False
        return result

    @contextlib.contextmanager
    def abandon_on_error(self) -> Iterator[None]:
        """Wrap work that the ranks must finish together. If it raises, the group is unusable."""
        try:
            yield
        except BaseException as error:
            self.group.abandon_exchange(error)
            raise

    def require_match(self, outcome: T | None) -> T:
        """Return an exchange's outcome, or raise `MismatchError` if the signatures differed."""
        if outcome is None:
            raise self.mismatch_error(self.compare_calls())
        return outcome

    def try_alltoallv(
        self, sent: list[Payload], received: list[Payload] | None = None, variant: Hashable = None
    ) -> Any:
        """Make a `Transport.alltoallv`. `variant` is added to the signature."""
        method = self.group.transport.alltoallv
        return self.exchange(method, self.signature(variant), sent, received)

    def alltoallv(self, sent: list[Payload]) -> list[Buffers]:
        """Return the buffers that each rank has sent here. Raises if the ranks' calls differ."""
        return self.require_match(self.try_alltoallv(sent))  # type: ignore[no-any-return]

    def barrier(self) -> None:
        """Wait for every rank. Raises `MismatchError` if the calls differ."""
        barrier = partial(base.barrier, self.group.transport)
        self.require_match(self.exchange(barrier, self.signature()))

    def all_gather(self, data: bytes) -> Buffers:
        """Return every rank's data. Raises `MismatchError` if the calls or `specs` differ."""
        specs = self.specs and tuple([spec and (spec[0], tuple(spec[1])) for spec in self.specs])
        self.length += len(data)
        payloads = self.exchange(self.group.transport.alltoallv, self.signature(specs), [[data]])
        return [buffers[0] for buffers in self.require_match(payloads)]

    def compare_calls(self, proposal: object = None) -> list[CallInfo]:
        """Return every rank's `CallInfo`, with its `proposal`, after their signatures differed.

        Raises `MismatchError` unless all ranks are in the same call, with the same options.
        """
        group = self.group
        own = CallInfo(
            self.name,
            self.options,
            self.specs,
            call_site(),
            group.rejected_calls,
            self._exchanges,
            proposal,
        )
        self._salt = group.rejected_calls = 0
        parts = None
        while parts is None:  # A rank that is retrying, or was interrupted, arrives later.
            self._exchanges = 0
            sent = [[pickle.dumps(own)]]
            parts = self.exchange(group.transport.alltoallv, _COMPARE_SIGNATURE, sent)
        infos: list[CallInfo] = [pickle.loads(buffers[0]) for buffers in parts]
        strict = group.settings.strict
        distinct_calls = {
            (each.name, each.options, each.rejected_calls, each.exchanges, strict and each.site)
            for each in infos
        }
        if len(distinct_calls) > 1:
            raise self.mismatch_error(infos)
        return infos

    def mismatch_error(self, infos: list[CallInfo]) -> MismatchError:
        return mismatch_error(infos, self.group)

    def check_rank(self, name: str, rank: Any) -> int:
        """Check a rank argument such as `src`, and add it to the call's options."""
        index = self.group.check_rank(name, rank)
        self.options += f"{', ' if self.options else ''}{name}={index}"
        return index

    def _raise_busy(self) -> NoReturn:
        self.group.raise_if_failed()
        self.group.rejected_calls += 1
        raise OmnidistError(
            f"{self.name} was called while another collective runs{self.group.in_group_phrase}. "
            "Make a group's collectives from one thread at a time, and none from a signal handler."
        )

    def _check_allowed(self) -> None:
        """Raise if the group has failed, or if collectives are forbidden here."""
        self.group.raise_if_failed()
        for scope in process.no_collectives_scopes[:]:
            with_others = self.size > 1 and scope.group.size > 1
            in_this_thread = with_others and scope.thread is process.thread_local.thread
            if scope.group is self.group or in_this_thread:
                raise OmnidistError(f"{self.name} was called {scope.where}")

    def _write_trace(self, seconds: float, error: object) -> None:
        group = self.group
        if group.settings.trace:
            outcome = f"raised {type(error).__name__} after" if error else "took"
            sys.stderr.write(
                f"omnidist: rank {group.world_rank} #{group.calls} "
                f"{describe_call(self.name, self.options, self.specs)} at {short_path(call_site())}"
                f"{group.in_group_phrase} {outcome} {seconds * 1e6:.0f} us\n"
            )
