"""The frame of a call that is no collective: what `Call` does for tracing and profiles."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from omnidist.errors import OmnidistError, call_site, short_path
from omnidist.exchange.tracing import detour
from omnidist.transport.spans import length_of
from omnidist.world.group import current_communicator
from omnidist.world.mail import Mail, mail_of
from omnidist.world.process import process

T = TypeVar("T")


@dataclass(frozen=True)  # Without slots: under torch 2.4, dynamo takes a weak reference.
class Errand(Generic[T]):
    name: str
    # Python would look for signals after a call with `*`, and an interrupt there loses a message.
    work: Callable[[Mail, Any], T]  # is given the arguments as a tuple
    shown: tuple[str, ...] = ()  # the names of the last arguments, for the trace

    def run(self, mail: Mail | None, *arguments: Any, is_safe: bool = False) -> T:
        """With None, in the current group."""
        if not is_safe and (through := detour(False)):
            return through(self.run, mail, *arguments, is_safe=True)  # type: ignore[no-any-return]
        if mail is None:
            group = current_communicator()
            mail = group.mail or mail_of(group)
        else:
            group = mail.group
            if mail.local is not process.local:
                raise OmnidistError(
                    f"{self.name} was called in a forked child of rank {group.job_rank}, which is "
                    "no rank. Send the value to the rank, and make the call there."
                )
            process.local.thread  # noqa: B018 (Now this thread has used omnidist.)
        if group.failure:
            group.raise_if_unusable()
        if process.observers or group.settings.trace:
            return self._run_timed(mail, arguments)
        return self.work(mail, arguments)

    def _run_timed(self, mail: Mail, arguments: tuple[Any, ...]) -> T:
        group, thread, outcome = mail.group, process.local.thread, "took"
        thread.waited, thread.put_in = 0.0, 0
        start = time.perf_counter()
        try:
            return self.work(mail, arguments)
        except BaseException as error:
            outcome = f"raised {type(error).__name__} after"
            raise
        finally:
            seconds = time.perf_counter() - start
            for observer in process.observers[:]:
                observer(group, self.name, thread.put_in, seconds, thread.waited)
            if group.settings.trace:
                values = arguments[len(arguments) - len(self.shown) :]
                options = ", ".join(map("{}={}".format, self.shown, values))
                sys.stderr.write(
                    f"omnidist: rank {group.job_rank} {self.name}({options}) at "
                    f"{short_path(call_site())}{group.in_group} {outcome} {seconds * 1e6:.0f} us\n"
                )


def count_bytes(outline: bytes, spans: list[tuple[int, int]]) -> None:
    """For a profile."""
    process.local.thread.put_in += len(outline) + length_of(spans)


def check_timeout(timeout: Any) -> float:
    if isinstance(timeout, bool | str | bytes) or not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more, not {timeout}")
    return float(timeout)
