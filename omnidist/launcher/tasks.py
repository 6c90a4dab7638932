"""Pickles a function for ranks to run, and its result or error for the parent. Both go in files."""

import contextlib
import io
import json
import marshal
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
import torch

from omnidist.calls.serialize import UNPICKLABLE, reduce_storage
from omnidist.errors import LaunchError
from omnidist.launcher import command
from omnidist.runtime.process import process

# sys.path is set first: omnidist, or the function's module, may not be importable without it.
_BOOTSTRAP = (
    "import importlib, json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "module, name = sys.argv.pop().split(':'); getattr(importlib.import_module(module), name)()"
)


class RemoteTraceback(Exception):
    """Carries a rank's traceback, as the cause of the error that the parent raises again."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    is_for_gpus = False  # If so, each rank loads the GPU tensors onto its own device.

    def reducer_override(self, obj: object) -> Any:
        if self.is_for_gpus and torch.is_storage(obj):
            return reduce_storage(obj)
        # cloudpickle drops a function's file name, which tracebacks and our messages need.
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def _dumps(obj: object, is_for_gpus: bool = False) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.is_for_gpus = is_for_gpus
    pickler.dump(obj)
    return file.getvalue()


def command_for(entry: Callable[[], None]) -> list[str]:
    """Return the command that calls `entry` in a new interpreter with our flags and `sys.path`."""
    path = json.dumps([entry for entry in sys.path if isinstance(entry, str)])
    name = f"{entry.__module__}:{entry.__name__}"
    return [*command.interpreter_command(), "-c", _BOOTSTRAP, name, path]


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


def pack_error(error: BaseException) -> bytes:
    payload = b""
    with contextlib.suppress(Exception):  # If the error does not pickle, the parent uses its text.
        payload = _dumps(error)
    return pickle.dumps((payload, "".join(traceback.format_exception(error)).rstrip()))


def unpack_error(packed: bytes, rank: int) -> BaseException:
    """Return the rank's exception, or a `LaunchError` if that exception does not unpickle or would
    exit the caller. The rank's traceback is set as the cause."""
    payload, text = pickle.loads(packed)
    error: Any
    try:
        error = pickle.loads(payload)
    except Exception:
        error = None
    if error is None or isinstance(error, SystemExit | KeyboardInterrupt):
        error = LaunchError(f"rank {rank} failed with {text.splitlines()[-1]}")
    error.__cause__ = RemoteTraceback(f"on rank {rank}:\n{text}")
    return error  # type: ignore[no-any-return]


def job_folder() -> Path:
    """Return the job's temporary folder. Only a rank that omnidist started has one."""
    folder = process.identify()[1].folder
    assert folder
    return Path(folder)


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_suffix(".tmp")
    temporary.write_bytes(data)
    os.replace(temporary, path)
