"""Saves SB3's files atomically, since all ranks may save at once, or the job may be killed."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omnidist.checkpoint import atomic
from omnidist.errors import OmnidistError


def is_file_name(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).name not in ("", "..")


def save_atomically(save: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    """Call `save` in a temporary folder, and then put each file in place atomically."""
    if not is_file_name(path):
        return save(path, *args, **kwargs)
    # Pass a path, not an open file: SB3 chooses the suffix, and a subclass may write more files.
    with tempfile.TemporaryDirectory(prefix="omnidist-") as folder:
        staged = Path(folder, Path(path).name)
        save(str(staged) if isinstance(path, str) else staged, *args, **kwargs)
        for file in filter(Path.is_file, sorted(Path(folder).rglob("*"))):
            final = Path(path).parent / file.relative_to(folder)
            try:
                with file.open("rb") as source:
                    atomic.replace(final, functools.partial(shutil.copyfileobj, source))
            except OmnidistError as error:
                raise OmnidistError(f"cannot save to {final}: {error}") from None
