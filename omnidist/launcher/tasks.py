"""Pickles a function for ranks to run, and its result or error for the parent."""

import contextlib
import io
import json
import marshal
import pickle
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle

from omnidist.control.exception_chain import first_failure, is_secondary_error
from omnidist.errors import (
    UNPICKLABLE,
    LaunchError,
    OmnidistError,
    format_summary,
    format_traceback,
)
from omnidist.launcher import command
from omnidist.system.lazy import is_torch_imported, torch

# sys.path is set first: omnidist, or the function's module, may not be importable without it.
_BOOTSTRAP = (
    "import importlib, json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "module, name = sys.argv.pop().split(':'); getattr(importlib.import_module(module), name)()"
)


class RemoteTraceback(Exception):
    """Carries another process's traceback, as the cause of the error that is raised again here."""


class PackedError(NamedTuple):
    """Carries an error to another process. Its text arrives even if it cannot be pickled."""

    data: bytes  # empty if it cannot be pickled
    summary: str  # its type and message
    traceback: str

    @classmethod
    def of(cls, error: BaseException, dumps: Callable[[object], bytes]) -> "PackedError":
        data = b""
        with contextlib.suppress(Exception):
            data = dumps(error)
        return cls(data, format_summary(error), format_traceback(error).rstrip())

    def unpack(self, who: str, heading: str, substitute: type[OmnidistError]) -> BaseException:
        """Return the error, whose cause is the `heading` and its traceback. If it does not
        unpickle, or would exit the caller, return a `substitute` that says that `who` failed."""
        error = None
        with contextlib.suppress(Exception):
            error = pickle.loads(self.data)
        if error is None or isinstance(error, SystemExit | KeyboardInterrupt):
            error = substitute(f"{who} failed with {self.summary}")
        error.__cause__ = RemoteTraceback(f"{heading}:\n{self.traceback}")
        return error


class Result(NamedTuple):
    """Holds what a task has returned or raised on one rank."""

    data: bytes  # the pickled value
    raised: PackedError | None = None
    blame: tuple[bool, float] = False, 0  # whether another rank may be to blame, and when it raised

    @classmethod
    def of_error(cls, error: BaseException) -> "Result":
        first = first_failure(error)
        blame = is_secondary_error(first), time.monotonic()
        return cls(b"", PackedError.of(first, _dumps), blame)

    def error(self, rank: int) -> BaseException:
        """Return the exception to raise in the parent, for a task that has raised."""
        assert self.raised
        return self.raised.unpack(f"rank {rank}", f"on rank {rank}", LaunchError)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles by value, as cloudpickle does, what another interpreter could not import."""

    is_for_gpus = False  # If so, each rank loads the GPU tensors onto its own device.

    def reducer_override(self, obj: object) -> Any:
        if self.is_for_gpus and is_torch_imported() and torch.is_storage(obj):
            from omnidist.calls.serialize import reduce_storage

            return reduce_storage(obj)
        # cloudpickle drops a function's file name, which tracebacks and our messages need.
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def _dumps(obj: object, is_for_gpus: bool = False) -> bytes:
    pickler = Pickler(file := io.BytesIO())
    pickler.is_for_gpus = is_for_gpus
    pickler.dump(obj)
    return file.getvalue()


def command_for(entry: Callable[[], None]) -> list[str]:
    """Return the command that calls `entry` in a new interpreter with our flags and `sys.path`."""
    path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
    name = f"{entry.__module__}:{entry.__name__}"
    return command.with_top_frame([*command.interpreter_command(), "-c", _BOOTSTRAP, name, path])


def pack_task(fn: object, args: object, kwargs: object, is_for_gpus: bool = False) -> bytes:
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {fn!r}")
    if isinstance(args, str | bytes) or not isinstance(args, Sequence):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}")
    if not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    try:
        return _dumps((fn, args, dict(kwargs)), is_for_gpus)
    except UNPICKLABLE as error:
        raise TypeError(
            f"fn, its arguments or a variable that it uses cannot be pickled: {error}"
        ) from error


def run_task(task: bytes) -> bytes:
    fn, args, kwargs = pickle.loads(task)
    result = fn(*args, **kwargs)
    try:
        return _dumps(result)
    except UNPICKLABLE as error:
        raise TypeError(f"the function's result cannot be pickled: {error}") from error
