"""Finds the original failure in a chain of exceptions, and whether another rank may be to blame."""

import sys
from collections.abc import Iterator

from omnidist.errors import DeadlockError, MismatchError, PeerLostError, is_omnidist_file
from omnidist.system.lazy import dist, is_torch_imported

_LOST_CONNECTION = ("Connection closed by peer", "Connection reset by peer", "gloo/transport")


def first_failure(error: BaseException) -> BaseException:
    """Return the exception in the chain of `error` that started this rank's failure.

    It skips what a `finally` or `except` block raised afterwards: a `SystemExit`, or a secondary
    error (see `is_secondary_error`) from a collective that the other ranks did not make.
    """
    errors = [error, *filter(_is_failure_caught_by_script, list(walk_chain(error))[1:])]
    oldest_secondary = max((i for i, e in enumerate(errors) if is_secondary_error(e)), default=-1)
    errors = errors[oldest_secondary + 1 :] or [errors[oldest_secondary]]
    return next((each for each in errors if not isinstance(each, SystemExit)), errors[0])


def uncaught_error() -> BaseException | None:
    """Return the exception that is ending the script, if there is one."""
    # Consoles and GUI libraries also set `sys.last_value`, so check that it reached the top frame.
    tb = None if hasattr(sys, "ps1") else getattr(sys, "last_traceback", None)
    frame = tb and tb.tb_frame
    if frame and not frame.f_back and frame.f_code.co_name in ("<module>", "_run_module_as_main"):
        return getattr(sys, "last_value", None)
    return None


def hide_internal_context(error: BaseException) -> None:
    """Set the error's context to what the script was handling, skipping omnidist's inner errors."""
    earlier = walk_chain(error.__context__)
    error.__context__ = next(filter(_is_failure_caught_by_script, earlier), None)


def walk_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the exception, then the one that was being handled when it was raised, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__


def is_secondary_error(error: BaseException) -> bool:
    """Return whether the error is secondary: one that another rank's failure may have caused."""
    if isinstance(error, PeerLostError | MismatchError | DeadlockError):
        return True
    if is_torch_imported() and isinstance(error, dist.DistError):
        return True
    # When the script's own torch.distributed call loses a peer, only gloo's message shows that.
    return type(error) is RuntimeError and any(text in str(error) for text in _LOST_CONNECTION)


def exit_status_of(error: BaseException) -> int:
    """Return the status, as a shell reports it, with which this exception would end a process."""
    if isinstance(error, SystemExit):
        # A plain int, since the parent may be unable to unpickle the script's own IntEnum.
        return int(error.code if isinstance(error.code, int) else error.code is not None)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


def describe_failure(error: BaseException | None) -> str:
    """Return how a rank that ends with this exception has failed, or "" if it has not."""
    if error is None or isinstance(error, GeneratorExit) or not exit_status_of(error):
        return ""
    if isinstance(first := first_failure(error), SystemExit):
        return f"has finished with sys.exit({exit_status_of(first)})"
    return f"has failed with {type(first).__name__}"


def _is_failure_caught_by_script(error: BaseException) -> bool:
    """Return whether the exception is a failure, and was caught outside omnidist."""
    caught_in = error.__traceback__
    if not caught_in or isinstance(error, GeneratorExit) or not exit_status_of(error):
        return False
    return not is_omnidist_file(caught_in.tb_frame.f_code.co_filename)
