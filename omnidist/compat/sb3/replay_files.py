"""Saves and loads replay buffers so that none is lost when all ranks give the same file name.

Saving is not collective, so a rank cannot ask which name the others use. Instead a saved buffer
carries a label with its run and rank. Among the ranks that save under one name, the lowest gets
that name. Each other rank's file goes next to it, as `buffer.rank1.pkl`.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from omnidist.compat.sb3.saving import save_atomically
from omnidist.errors import warn_at_call_site

_LABEL = "_saved_as"  # This attribute is set last, so it lies at the end of the pickle.
# The first hex number is random for each save, so a label identifies the contents of a file.
_LABEL_PATTERN = rb"replay buffer \w{16} of run (?P<run>\w{16}), rank (?P<rank>\d+) in (?P<path>.*)"
_TAIL_BYTES = 8192
_LOCK_SECONDS = 10  # A rank that holds the lock for longer has died.


def save_buffer(save: Callable[..., None], buffer: Any, run: str, rank: int, path: Any) -> None:
    """Call `save_replay_buffer`, without replacing a file of another rank."""
    path = _file_written(path)
    label = f"replay buffer {os.urandom(8).hex()} of run {run}, rank {rank} in {path}"
    vars(buffer)[_LABEL] = os.fsencode(label)
    try:
        save_atomically(save, _file_of_rank(path, rank))
    finally:
        del vars(buffer)[_LABEL]
    with _locked(path):
        match = re.search(_LABEL_PATTERN, _read_tail(path))
        owner = int(match["rank"]) if match else None
        if owner is None or rank <= owner:
            if owner is not None and owner != rank and not _file_of_rank(path, owner).exists():
                path.replace(_file_of_rank(path, owner))
            _file_of_rank(path, rank).replace(path)


def load_own_buffer(model: Any, rank: int, path: Any = None, *args: Any, **kwargs: Any) -> None:
    """If `model` has loaded another rank's buffer from `path`, load this rank's from beside it.

    Without `path`, look where the buffer was saved. The other arguments are `load_replay_buffer`'s.
    """
    label = getattr(getattr(model, "replay_buffer", None), "__dict__", {}).pop(_LABEL, b"")
    if not (match := re.match(_LABEL_PATTERN, label)) or (owner := int(match["rank"])) == rank:
        return
    loaded = _file_read(path or os.fsdecode(match["path"]))
    own = _file_of_rank(loaded, rank)
    # Check that `own` is not left from an earlier run, and that `loaded` is the save in the model.
    # If the model loaded a copy of the file, the original's folder may hold a later save.
    if match["run"] in _read_tail(own) and label in _read_tail(loaded):
        type(model).load_replay_buffer(model, own, *args, **kwargs)
        vars(model.replay_buffer).pop(_LABEL, None)
    else:
        warn_at_call_site(
            f"rank {rank} goes on with a copy of rank {owner}'s replay buffer, since there "
            f"is no {own} of the same save. If the files were moved or copied, call "
            "load_replay_buffer after distribute."
        )


def _file_written(path: str | os.PathLike[str]) -> Path:
    """Return the file that SB3 would write for `path`."""
    path = Path(path)
    return (path if path.suffix else path.with_suffix(".pkl")).resolve()


def _file_read(path: str | os.PathLike[str]) -> Path:
    """Return the file that SB3 would read for `path`."""
    return Path(path if os.path.isfile(path) else f"{path}.pkl").resolve()


def _file_of_rank(path: Path, rank: int) -> Path:
    return path.with_suffix(f".rank{rank}{path.suffix or '.pkl'}")


def _read_tail(path: Path) -> bytes:
    """Return the end of a file, which holds the label, or no bytes if the file does not exist."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return file.read()
    return b""


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock other ranks out by making a folder, which is atomic between hosts, unlike `flock`."""
    lock, deadline = path.with_name(f".{path.name}.lock"), time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(FileExistsError):
            lock.mkdir()
            break
        time.sleep(0.01)
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            lock.rmdir()
