"""Raises an error on all ranks if a step of saving or loading has failed on any of them."""

import re
from typing import Any

from omnidist.calls.call import Call
from omnidist.calls.serialize import gather_small
from omnidist.errors import OmnidistError

# When torch's C++ code runs out of memory, it raises a plain RuntimeError with such a text.
_NO_MEMORY = re.compile("DefaultCPUAllocator|Could not allocate|allocation failed|bad_alloc")


class SharedFailure:
    """Makes all ranks raise the same error if its `with` block raises on any of them.

    The error's text starts with `prefix`. Its type is OmnidistError, unless it is one of
    `kept_types`. Each rank's block gets a list, which afterwards holds what all ranks appended.
    """

    def __init__(self, call: Call, prefix: str, kept_types: tuple[type[Exception], ...] = ()):
        self._call, self._prefix, self._kept_types = call, prefix, kept_types
        self._results: list[Any] = []

    def __enter__(self) -> list[Any]:
        return self._results

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and not isinstance(error, Exception):
            return
        own = self._error_for_all_ranks(error) if error else None
        reports = gather_small(self._call, (own, self._results))
        for rank, (problem, _) in enumerate(reports):
            if problem:
                raise problem from (error if rank == self._call.rank else None)
        self._results[:] = [result for _, results in reports for result in results]

    def _error_for_all_ranks(self, error: BaseException) -> Exception:
        where = f"on rank {rank}, " if (rank := self._call.group.world_rank) else ""
        if _is_out_of_memory(error):
            return OmnidistError(f"{self._prefix}: {where}memory ran out")
        kind = next((kind for kind in self._kept_types if isinstance(error, kind)), OmnidistError)
        has_clear_message = isinstance(error, (OmnidistError, OSError, *self._kept_types))
        return kind(f"{self._prefix}: {where}{error if has_clear_message else repr(error)}")


def _is_out_of_memory(error: BaseException) -> bool:
    if error.__cause__:
        return _is_out_of_memory(error.__cause__)
    from_torch = type(error) is RuntimeError and _NO_MEMORY.search(str(error))
    return bool(from_torch) or isinstance(error, MemoryError)
