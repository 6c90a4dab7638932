"""Encoded trees as bytes, through `torch.save` and a `torch.load` that runs no code."""

import io
import pickle
import sys
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor


def tree_to_bytes(tree: Any) -> Tensor:
    """A tree as bytes."""
    file = io.BytesIO()
    write_tree(tree, file)
    return as_tensor(file.getbuffer())


def tree_from_bytes(data: Tensor) -> Any:
    return read_tree(io.BytesIO(data.numpy().data))


def write_tree(tree: Any, file: IO[bytes]) -> None:
    """`torch.save`, which alone would replace a failed write's error by one that names no cause."""
    sink: Any = _DeferredErrorWriter(file)
    handled = sys.exc_info()[1]
    try:
        torch.save(tree, sink)
    except RuntimeError as error:
        # A signal's handler raises as `_Sink.write` begins, where nothing can hold it back.
        if error.__context__ is None or error.__context__ is handled:
            raise
        sink.error = error.__context__
    if sink.error:
        raise sink.error


def read_tree(file: IO[bytes]) -> Any:
    try:  # torch can be told to map files by default, and then refuses an open one.
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        # torch 2.4 reports even a lack of memory as a type that it will not load.
        if isinstance(error.__context__, RuntimeError):
            raise error.__context__ from None
        raise


class _DeferredErrorWriter:
    """Holds back a failed write's error. Raised in torch's destructor, it would end the process."""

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
        """The file is flushed once, when it is complete."""


def as_tensor(data: bytearray | memoryview) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8))
