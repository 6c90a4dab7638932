"""Implements `run_dir`, to make a run's folder, and `master_only`, to run code on rank 0 only."""

import functools
import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, ParamSpec, TypeVar, cast

from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.calls.serialize import gather_small
from omnidist.cluster.run_id import job_run_id
from omnidist.runtime.identity import is_master
from omnidist.runtime.process import process
from omnidist.system.arguments import check_path

T = TypeVar("T")
P = ParamSpec("P")

# Counts the calls of `run_dir` without a name, by process id, run id and the group's ranks.
_call_numbers: dict[object, Iterator[int]] = defaultdict(lambda: itertools.count(1))


@eager
def run_dir(
    base: str | os.PathLike[str] = "runs", name: str | os.PathLike[str] | None = None
) -> Path:
    """Make a folder for this run, and return its absolute path, which is the same on every rank.

    Every rank must call it. With a `name`, the folder is `base/name`, which may exist already.
    Without one, it is a new folder in `base`, named after the job's start time, and different for
    each call, group of ranks and job. After a restart under `max_restarts`, each call gets the
    folder that it got before.

    The folder is made on every host. If any rank cannot make it, all ranks raise that `OSError`.
    """
    with Call("run_dir") as call:
        base = Path(check_path("base", base))
        name = None if name is None else _check_name(name)
        call.options = f"base={str(base)!r}, name={name and str(name)!r}"
        ranks = tuple(sorted(call.group.ranks))

        def on_every_rank(step: Callable[[], T], what: str) -> list[T]:
            try:
                own: T | OSError = step()
            except OSError as error:
                own = error
            results = gather_small(call, own)
            if failed := [rank for rank, each in enumerate(results) if isinstance(each, OSError)]:
                first, who = results[failed[0]], call.group.name_members(failed)
                text = f"run_dir cannot {what} on {who}: {first.strerror}"
                raise OSError(first.errno, text, first.filename)
            return results

        proposals = on_every_rank(
            lambda: _propose_folder(base, name, ranks), "find the working directory"
        )
        if name is None:
            # Take the earliest: a host that joined at a restart knows only its own start time.
            run_id = min(run_id for _, run_id, _ in proposals)
            # Use the lowest world rank's count, whatever the group's order, so no number repeats.
            number = proposals[call.group.ranks.index(ranks[0])][2]
            name = run_id + _team_suffix(ranks) + (f"_{number}" if number > 1 else "")
        folder = proposals[0][0] / name
        on_every_rank(lambda: folder.mkdir(parents=True, exist_ok=True), "make the folder")
        return folder


def _check_name(name: object) -> Path:
    path = Path(check_path("name", name))
    if path.anchor or not path.parts or ".." in path.parts:
        raise ValueError(f"name must be that of a folder inside base, not {name!r}")
    return path


def _propose_folder(base: Path, name: object, ranks: tuple[int, ...]) -> tuple[Path, str, int]:
    """Return the absolute base, the run id and this call's number; a restart gets the same."""
    base = Path(os.path.expanduser(base)).absolute()
    if name:
        return base, "", 0
    run_id = job_run_id(process.identify()[1], process.run_id)
    return base, run_id, next(_call_numbers[os.getpid(), run_id, ranks])


def _team_suffix(ranks: tuple[int, ...]) -> str:
    if len(ranks) == process.identify()[1].size:
        return ""
    if len(ranks) == 1:
        return f"_rank{ranks[0]}"
    if ranks[-1] - ranks[0] == len(ranks) - 1:
        return f"_ranks{ranks[0]}-{ranks[-1]}"
    listed = "+".join(map(str, ranks[:4]))
    digest = hashlib.blake2b(repr(ranks).encode(), digest_size=4).hexdigest()
    return f"_ranks{listed}" if len(ranks) <= 4 else f"_ranks{listed}+more-{digest}"


def master_only(factory: Callable[P, T]) -> Callable[P, T]:
    """Wrap a class or function so that only rank 0 calls it: `master_only(SummaryWriter)(path)`.

    It does not wait for other ranks. The wrapper asks `is_master()` at each call, so it can also
    decorate a function that is defined before `fork`. On the other ranks the wrapper returns a
    falsy placeholder, which accepts and ignores any call, attribute, item or `with`, but raises
    `TypeError` if you iterate over it.

    >>> notes = master_only(list)()
    >>> _ = notes.append("kept on rank 0")
    >>> all_gather_object(bool(notes))
    [True, False]
    """
    if not callable(factory):
        raise TypeError(
            "master_only takes the class or function, as in master_only(SummaryWriter)(path), "
            f"not {factory!r}"
        )
    name = getattr(factory, "__name__", type(factory).__name__)

    @functools.wraps(factory, updated=())  # Do not copy a class's methods onto the wrapper.
    def on_master(*args: P.args, **kwargs: P.kwargs) -> T:
        return factory(*args, **kwargs) if is_master() else cast(T, _Inert(name))

    return on_master


class _Inert:
    """The placeholder that other ranks get for an object that only rank 0 has."""

    __slots__ = ("__name",)
    __name: str

    def __init__(self, name: str):
        object.__setattr__(self, "_Inert__name", name)

    def _itself(self, /, *args: object, **kwargs: object) -> "_Inert":
        return self

    def _nothing(self, /, *args: object) -> None:
        pass

    __call__ = __getitem__ = __enter__ = _itself
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ior__ = _itself  # as in `writer.step += 1`
    __setattr__ = __delattr__ = __setitem__ = __delitem__ = __exit__ = _nothing

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):  # Libraries probe for protocols.
            raise AttributeError(name)
        return self

    def __bool__(self) -> bool:
        return False

    def _refuse(self, /, *args: object) -> NoReturn:
        # An empty loop would silently skip its body, such as the training under a progress bar.
        raise TypeError(
            f"master_only({self.__name}) made nothing on this rank, so there is nothing to iterate "
            "over. Put the loop under `if is_master():`; or, if every rank must run it, loop over "
            "the data itself."
        )

    __iter__ = __next__ = __reversed__ = __contains__ = _refuse

    def __reduce__(self) -> tuple[type["_Inert"], tuple[str]]:
        return _Inert, (self.__name,)

    def __repr__(self) -> str:
        return f"<inert placeholder from master_only({self.__name})>"
