"""Showing the ranks' output where `sys.stdout` is no file descriptor, as in a notebook's cell."""

import codecs
import contextlib
import sys
from pathlib import Path


class NotebookOutput:
    """The ranks append to a file, and `pump` copies what is new to the stream of that name.

    A file, since a pipe would block the ranks whenever the parent is busy.
    """

    def __init__(self, folder: Path, stream: str):
        self._stream = stream
        self.file = open(folder / stream, "ab")  # noqa: SIM115 (see `close`)
        self._reader = open(folder / stream, "rb")  # noqa: SIM115
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @staticmethod
    def is_needed(stream: str) -> bool:
        return getattr(sys, stream) not in (None, getattr(sys, f"__{stream}__"))

    def forward(self) -> None:
        if text := self._decoder.decode(self._reader.read()):
            with contextlib.suppress(OSError, ValueError):
                print(text, end="", file=getattr(sys, self._stream), flush=True)

    def close(self) -> None:
        self.file.close()
        self._reader.close()
