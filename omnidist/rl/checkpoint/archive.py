"""The checkpoint's file: replaced in one step, and checked when it is read."""

import contextlib
import glob
import hashlib
import os
import stat
import zipfile
from typing import IO, Any

import torch

from omnidist.errors import OmnidistError

_FORMAT = "omnidist checkpoint"
_VERSION = 1


def write(path: str, content: dict[str, Any]) -> None:
    """Whatever happens, `path` holds either what it held before or all of `content`."""
    path = os.path.realpath(path)  # A link stays a link.
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    mode = _mode_of(path)
    # Drafts have unique names, so that two jobs cannot write into one. Those of killed writers go.
    stem = os.path.join(folder, f".omnidist-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}")
    for stale in glob.glob(f"{glob.escape(stem)}-*.partial"):
        with contextlib.suppress(OSError):
            os.unlink(stale)
    draft = f"{stem}-{os.urandom(8).hex()}.partial"
    try:
        with open(draft, "xb") as file:
            if mode is not None:
                with contextlib.suppress(OSError):  # Not every file system has permissions.
                    os.chmod(draft, mode)
            sink: Any = _Sink(file)
            torch.save({"format": _FORMAT, "version": _VERSION, **content}, sink)
            if sink.error:
                raise sink.error
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    _flush_folder(folder)


def read(path: str) -> dict[str, Any] | None:
    """What `write` was given, or None if there is no file."""
    if _mode_of(path) is None:
        if os.path.islink(path):
            raise OmnidistError(f"it is a link to {os.readlink(path)}, which does not exist")
        return None
    with open(path, "rb") as file:
        _verify(file)
        file.seek(0)
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            raise OmnidistError("it was not written by save_checkpoint") from error
    if not (isinstance(content, dict) and content.get("format") == _FORMAT):
        raise OmnidistError("it was not written by save_checkpoint")
    if content["version"] != _VERSION:
        raise OmnidistError(
            f"it has format version {content['version']}, and this omnidist reads version "
            f"{_VERSION}; upgrade omnidist"
        )
    return content


class _Sink:
    """Holds back a failed write's error, which torch would replace by one that names no cause."""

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


def _mode_of(path: str) -> int | None:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        raise OmnidistError("it is a folder" if stat.S_ISDIR(mode) else "it is not a regular file")
    return stat.S_IMODE(mode)


def _verify(file: IO[bytes]) -> None:
    """torch writes a zip file with checksums, but does not look at them when it loads."""
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if member.CRC:  # torch can be told to write none
                    with archive.open(member) as data:
                        while data.read(1 << 20):
                            pass
    except Exception as error:
        raise OmnidistError(
            f"it is truncated or damaged, or was not written by save_checkpoint ({error})"
        ) from error


def _flush_folder(folder: str) -> None:
    """Make the new name survive a power cut, where the system has a way."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
