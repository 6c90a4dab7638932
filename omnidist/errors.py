"""Defines omnidist's errors, and helpers for messages: naming ranks, finding the user's line."""

import contextlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterable
from itertools import groupby
from pickle import PicklingError
from types import FrameType

UNPICKLABLE = (PicklingError, AttributeError, TypeError)  # what pickling an object may raise

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
_DYNAMO_FOLDER = os.path.join(os.sep, "torch", "_dynamo", "")  # appears between omnidist's frames
_hidden_packages = {"omnidist", "torch", "contextlib"}  # `call_site` skips their frames


class OmnidistError(RuntimeError):
    """The base of omnidist's own errors. Wrong arguments raise `TypeError` or `ValueError`."""


class MismatchError(OmnidistError):
    """The ranks made different calls. Raised on all of them; the group is still usable."""


class PeerLostError(OmnidistError):
    """A needed rank has left or died. If the call was a collective, the group is unusable."""


class CollectiveTimeout(OmnidistError):
    """A rank did not arrive in time. If the call was a collective, the group is unusable."""


class DeadlockError(CollectiveTimeout):
    """Ranks wait for each other. Each group in which they waited in a collective is unusable."""


class DesyncError(OmnidistError):
    """`check_synced`, `replicate` or `wrap_model` found state that differs between the ranks."""


class LaunchError(OmnidistError):
    """The ranks cannot be started, or cannot form a group."""


class WorkerLostError(OmnidistError):
    """A worker of a vector environment has died or timed out. The vector can only be closed."""


def warn(text: str) -> None:
    """Log a warning. Print it if the logger is disabled, as `logging.config` does by default."""
    logger = logging.getLogger("omnidist")
    if logger.disabled:
        print(f"omnidist: {text}", file=sys.stderr)
    else:
        logger.warning("omnidist: %s", text)


def print_to_stderr(*lines: str) -> None:
    with contextlib.suppress(OSError):  # After SIGHUP there may be no terminal to print to.
        print(*lines, sep="\n", file=sys.stderr, flush=True)


def format_traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


def format_summary(error: BaseException) -> str:
    """Return the end of the error's traceback: its type, its message and any notes."""
    return "".join(traceback.format_exception_only(error)).strip()


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """Name a set of ranks, or of other numbered things, briefly: "rank 2", "ranks 0-3, 7"."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{noun} {text}" if len(ordered) == 1 else f"{noun}s {text}"


def ranks_by_value(values: Iterable[object]) -> list[list[int]]:
    """Given one hashable value per rank, group the ranks that agree."""
    groups: dict[object, list[int]] = {}
    for rank, value in enumerate(values):
        groups.setdefault(value, []).append(rank)
    return list(groups.values())


def is_omnidist_file(file: str) -> bool:
    return file.startswith(_PACKAGE_FOLDER) or _DYNAMO_FOLDER in file


def call_site() -> str:
    """Return the file and line from which the user's code entered omnidist."""
    frame = _users_frame(sys._getframe())
    if not frame:  # A backward on a GPU runs in torch's thread, while the user's thread waits.
        tops = sys._current_frames().values()
        frame = _users_frame(next(filter(is_in_backward, tops), None))
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def hide_from_call_site(*packages: str) -> None:
    """Make `call_site` skip these packages' frames too, and give the line that called them."""
    _hidden_packages.update(packages)


def warn_at_call_site(text: str) -> None:
    """Issue a `UserWarning` that points at the user's line, however many frames away that is."""
    file, _, line = call_site().rpartition(":")
    warnings.warn_explicit(text, UserWarning, file or line, int(line) if file else 0)


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _hidden_packages:
        frame = frame.f_back
    return frame


def is_in_backward(frame: FrameType) -> bool:
    """Return whether a thread with this innermost frame waits for autograd's engine."""
    return frame.f_code.co_name == "_engine_run_backward"


def short_path(site: str) -> str:
    """Strip the working directory from a path. Only for display: the directory may vary by rank."""
    try:
        return site.removeprefix(os.getcwd() + os.sep)
    except OSError:
        return site
