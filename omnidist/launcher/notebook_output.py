"""Forwards the ranks' output to a `sys.stdout` that has no file descriptor, as in a notebook."""

import codecs
import contextlib
import sys
from pathlib import Path


class NotebookOutput:
    """Lets the ranks append their output to a file, which `forward` copies to `sys.stdout` or
    `sys.stderr`. A pipe in place of the file would block the ranks whenever the parent is busy."""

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
