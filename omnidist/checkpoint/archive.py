"""Writes and reads the checkpoint file, and verifies its checksums both times."""

import contextlib
import errno
import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch

from omnidist.checkpoint import atomic
from omnidist.checkpoint.torch_io import read_tree, write_tree
from omnidist.errors import OmnidistError

_FORMAT = "omnidist checkpoint"
_VERSIONS = (1, 2, 3)  # Only the last is written.
_FOLDER_BIT = 0x10  # among a zip member's attributes
_FOREIGN = "was not written by save_checkpoint"
_DAMAGED = f"it is truncated or damaged, or {_FOREIGN}"
_CHANGED = (
    "what was written does not read back. If another thread or process changes a tensor during "
    "the save, save a clone of it"
)


def write(path: str, content: dict[str, Any]) -> None:
    """Write the file atomically: `path` holds either its old contents or all of `content`."""

    def fill(file: IO[bytes]) -> None:
        with _checksums_enabled():
            write_tree({"format": _FORMAT, "version": _VERSIONS[-1], **content}, file)
        # torch reads a tensor once for its checksum and again to write it, so the two can differ.
        with _errors_reported_as(_CHANGED):
            _verify(file)

    atomic.replace(path, fill)


def read(path: str) -> dict[str, Any] | None:
    """Return the `content` that was given to `write`, or None if there is no file."""
    if atomic.mode_of(real := os.path.realpath(path)) is None:
        for part in (Path(path), *Path(path).parents):
            if part.is_symlink() and not part.exists():
                raise OmnidistError(f"{part} is a link to {part.readlink()}, which does not exist")
        return None
    with open(real, "rb") as file, _errors_reported_as(_DAMAGED):
        _verify(file)
        file.seek(0)
        try:
            content = read_tree(file)
        except pickle.UnpicklingError as error:
            raise OmnidistError(
                f"it {_FOREIGN}, or needs a newer torch than {torch.__version__}"
            ) from error
    if not (isinstance(content, dict) and content.get("format") == _FORMAT):
        raise OmnidistError(f"it {_FOREIGN}")
    if content["version"] not in _VERSIONS:
        raise OmnidistError(
            f"it has format version {content['version']}, and this omnidist reads up to "
            f"version {_VERSIONS[-1]}; upgrade omnidist"
        )
    return {key: entry for key, entry in content.items() if key not in ("format", "version")}


@contextlib.contextmanager
def _checksums_enabled() -> Iterator[None]:
    """Make torch write checksums in this block. From torch 2.6 on, a script can switch them off."""
    were_off = not getattr(torch.serialization, "get_crc32_options", lambda: True)()
    try:
        if were_off:
            torch.serialization.set_crc32_options(True)
        yield
    finally:
        if were_off:
            torch.serialization.set_crc32_options(False)


@contextlib.contextmanager
def _errors_reported_as(reason: str) -> Iterator[None]:
    """Turn any error in this block, except a disk error, into an OmnidistError with `reason`."""
    try:
        yield
    except OmnidistError:
        raise
    except Exception as error:
        # A damaged offset makes a seek fail with EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise OmnidistError(f"{reason} ({error})") from error


def _verify(file: IO[bytes]) -> None:
    """Check the zip file's checksums. torch writes them, but ignores them when it loads."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
    file.read()  # Raise a disk error here: zipfile would report it as "not a zip file".
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        has_checksums = any(member.CRC for member in members)  # Format 1 may have none.
        for member in members:
            if member.file_size and member.external_attr & _FOLDER_BIT:
                # torch would read nothing, and return uninitialised memory.
                raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
            with archive.open(member) as data:
                while has_checksums and data.read(1 << 20):
                    pass
