"""Does the checks and bookkeeping around each point-to-point call, such as `send`."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from omnidist.calls.modes import mode_guard
from omnidist.errors import OmnidistError, call_site, short_path
from omnidist.runtime.group import current_communicator
from omnidist.runtime.p2p_context import P2PContext, p2p_context_of
from omnidist.runtime.process import process
from omnidist.transport.payload import Payload, payload_length

T = TypeVar("T")


@dataclass(frozen=True)  # Without slots: under torch 2.4, dynamo takes a weak reference.
class P2PCall(Generic[T]):
    """Wraps a point-to-point function, such as `send`, with checks, tracing and profiling."""

    name: str
    # `function` takes its arguments as one tuple. Python runs signal handlers after a call with
    # `*arguments`, and an interrupt at that point would lose the message that was just received.
    function: Callable[[P2PContext, Any], T]
    traced_arguments: tuple[str, ...] = ()  # the names of the last arguments, for the trace

    def run(self, p2p: P2PContext | None, *arguments: Any, is_guarded: bool = False) -> T:
        """Call the function in the group of `p2p`, or in the current group if `p2p` is None."""
        if not is_guarded and (guard := mode_guard(False)):
            return guard(self.run, p2p, *arguments, is_guarded=True)  # type: ignore[no-any-return]
        if p2p is None:
            group = current_communicator()
            p2p = group.p2p or p2p_context_of(group)
        else:
            group = p2p.group
            if p2p.thread_local is not process.thread_local:
                raise OmnidistError(
                    f"{self.name} was called in a forked child of rank {group.world_rank}, which "
                    "is no rank. Send the value to the rank, and make the call there."
                )
            process.count_call()
        if group.failure:
            group.raise_if_unusable()
        if process.call_observers or group.settings.trace:
            return self._run_timed(p2p, arguments)
        return self.function(p2p, arguments)

    def _run_timed(self, p2p: P2PContext, arguments: tuple[Any, ...]) -> T:
        group, thread, outcome = p2p.group, process.thread_local.thread, "took"
        thread.seconds_waited, thread.bytes_sent = 0.0, 0
        start = time.perf_counter()
        try:
            return self.function(p2p, arguments)
        except BaseException as error:
            outcome = f"raised {type(error).__name__} after"
            raise
        finally:
            seconds = time.perf_counter() - start
            for observer in process.call_observers[:]:
                observer(group, self.name, thread.bytes_sent, seconds, thread.seconds_waited)
            if group.settings.trace:
                values = arguments[len(arguments) - len(self.traced_arguments) :]
                options = ", ".join(map("{}={}".format, self.traced_arguments, values))
                sys.stderr.write(
                    f"omnidist: rank {group.world_rank} {self.name}({options}) at "
                    f"{short_path(call_site())}{group.in_group_phrase} {outcome} "
                    f"{seconds * 1e6:.0f} us\n"
                )


def count_sent_bytes(payload: Payload) -> None:
    """Add a message's size to what a profile shows for this thread's call."""
    process.thread_local.thread.bytes_sent += payload_length(payload)
