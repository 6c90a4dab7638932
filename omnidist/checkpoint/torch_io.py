"""Converts the output of `codec.encode` to and from bytes, by `torch.save` and a safe load."""

import io
import pickle
import sys
from typing import IO, Any

import torch
from torch import Tensor


def tree_to_bytes(tree: Any) -> Tensor:
    file = io.BytesIO()
    write_tree(tree, file)
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def tree_from_bytes(data: Tensor) -> Any:
    return read_tree(io.BytesIO(data.numpy().data))


def write_tree(tree: Any, file: IO[bytes]) -> None:
    """Call `torch.save`. If a write fails, raise its error, since torch's error names no cause."""
    writer: Any = _DeferredErrorWriter(file)
    handled = sys.exc_info()[1]
    try:
        torch.save(tree, writer)
    except RuntimeError as error:
        # A signal handler can raise on entry to the writer's `write`, before its `try` begins.
        if error.__context__ is None or error.__context__ is handled:
            raise
        writer.error = error.__context__
    if writer.error:
        raise writer.error


def read_tree(file: IO[bytes]) -> Any:
    try:  # A script can make `mmap` the default, and torch then refuses an open file.
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        # torch 2.4 turns any error, even a lack of memory, into a refusal to load a type.
        if isinstance(error.__context__, RuntimeError):
            raise error.__context__ from None
        raise


class _DeferredErrorWriter:
    """Stores a failed write's error. Raising it in torch's destructor would end the process."""

    def __init__(self, file: IO[bytes]):
        self._file = file
        self.error: BaseException | None = None

    def write(self, data: Any) -> None:
        try:
            if not self.error:
                self._file.write(data)
        except BaseException as error:
            self.error = error

    def flush(self) -> None:
        """Do nothing: the file is flushed once, when it is complete."""
