"""Which exception of a chain came first, and whether it is this rank's own."""

import sys
from collections.abc import Iterator

import torch.distributed as dist

from omnidist.errors import DeadlockError, MismatchError, PeerLostError, is_omnidist_file

_LOST_CONNECTION = ("Connection closed by peer", "Connection reset by peer", "gloo/transport")


def first_failure(error: BaseException) -> BaseException:
    """Look behind what a `finally` or `except` block has added: a call that fails for want of the
    other ranks, or an exit."""
    errors = [error, *filter(_is_failure_caught_by_script, list(walk_chain(error))[1:])]
    oldest_secondary = max(
        (i for i, each in enumerate(errors) if is_secondary_error(each)), default=-1
    )
    errors = errors[oldest_secondary + 1 :] or [errors[oldest_secondary]]
    return next((each for each in errors if not isinstance(each, SystemExit)), errors[0])


def uncaught_error() -> BaseException | None:
    """The one that ends the script, if any. Consoles and GUI libraries note theirs here too."""
    tb = None if hasattr(sys, "ps1") else getattr(sys, "last_traceback", None)
    frame = tb and tb.tb_frame
    if frame and not frame.f_back and frame.f_code.co_name in ("<module>", "_run_module_as_main"):
        return getattr(sys, "last_value", None)
    return None


def hide_internal_context(error: BaseException) -> None:
    """Its traceback then shows what the script was handling, and nothing that a transport was."""
    error.__context__ = next(
        filter(_is_failure_caught_by_script, walk_chain(error.__context__)), None
    )


def walk_chain(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, the one that was being handled when it was raised, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__


def is_secondary_error(error: BaseException) -> bool:
    """Whether another rank may be to blame. The script's own torch.distributed calls lose peers
    too, and gloo says so only in words."""
    if isinstance(error, PeerLostError | MismatchError | DeadlockError | dist.DistError):
        return True
    return type(error) is RuntimeError and any(text in str(error) for text in _LOST_CONNECTION)


def exit_status_of(error: BaseException) -> int:
    """That with which it would end a process, as a shell reports it."""
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def _is_failure_caught_by_script(error: BaseException) -> bool:
    """Whether it is a failure, and was caught outside this package."""
    caught_in = error.__traceback__
    if not caught_in or isinstance(error, GeneratorExit) or not exit_status_of(error):
        return False
    return not is_omnidist_file(caught_in.tb_frame.f_code.co_filename)
