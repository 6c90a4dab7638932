"""Implements `profile`, which times collectives and messages and finds the slowest rank."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.calls.serialize import gather_small
from omnidist.control.group_state import GroupState
from omnidist.runtime.group import get_group
from omnidist.runtime.process import VECTOR_STEP, process


@dataclass
class Row:
    """Holds the totals for one rank's calls of one function, in a `Profile`. Times are seconds."""

    rank: int
    name: str
    calls: int = 0
    bytes: int = 0  # the bytes that this rank sent
    moving: float = 0.0  # all time in the calls, except waiting
    waiting: float = 0.0


@dataclass(repr=False)
class Profile:
    """Holds the result of `profile()`, once its `with` block has ended. It prints as a table."""

    rows: list[Row] = field(default_factory=list)
    _seconds: dict[int, float] = field(default_factory=dict)  # each rank's time in the block

    def __repr__(self) -> str:
        if not self._seconds:
            return "The profile is empty until its block ends."
        table = [("rank", "collective", "calls", "bytes", "moving ms", "waiting ms")]
        for row in self.rows:
            times = f"{row.moving * 1e3:,.1f}", f"{row.waiting * 1e3:,.1f}"
            table.append((str(row.rank), row.name, f"{row.calls:,}", f"{row.bytes:,}", *times))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        pattern = "  ".join(f"{{:{a}{width}}}" for a, width in zip("><>>>>", widths, strict=True))
        return "\n".join([*(pattern.format(*cells) for cells in table), *self._conclusions()])

    def _conclusions(self) -> Iterator[str]:
        moving, waiting = dict.fromkeys(self._seconds, 0.0), dict.fromkeys(self._seconds, 0.0)
        calls = [row for row in self.rows if row.name != VECTOR_STEP]
        for row in calls:
            moving[row.rank] += row.moving
            waiting[row.rank] += row.waiting
        total = sum(self._seconds.values())
        yield (
            f"Of {max(self._seconds.values()):.3f} s, the average rank spent "
            f"{sum(moving.values()) / total:.0%} moving data and "
            f"{sum(waiting.values()) / total:.0%} waiting."
        )
        if stepping := sum(row.waiting for row in self.rows if row.name == VECTOR_STEP):
            yield f"It also waited for its vector environments, for {stepping / total:.0%}."
        if len(waiting) < 2 or not calls:
            return
        last = min(waiting, key=lambda rank: waiting[rank])  # The last to arrive waits least.
        least = waiting.pop(last)
        others = sum(waiting.values()) / len(waiting)
        if others > 1.5 * least:
            yield (
                f"The others wait for rank {last}: they waited {others:.3f} s on average, "
                f"and it {least:.3f} s."
            )
        else:
            yield "The ranks wait about equally: no single one holds up the others."


def profile() -> AbstractContextManager[Profile]:
    """Time the current group's collectives and messages: `with profile() as result: ...`.

    Every rank must enter and leave the block. Afterwards, `print(result)` shows a table.
    `result.rows` is the same on all ranks, with a row for each rank and each function that it
    called. A row has `rank`, `name`, `calls`, `bytes`, and the seconds spent `moving` data and
    `waiting` for other ranks. If an exception ends the block, the result has only this rank's rows.
    Waits for a parallel vector environment have a row too, named "vector step".
    """
    return _Recorder()


class _Recorder:
    # Not a contextlib generator: error messages would name contextlib's line, not the user's.

    @eager
    def __enter__(self) -> Profile:
        with Call("profile") as call:
            call.options = "start"
            call.barrier()
        self._rank, self._result = call.rank, Profile()
        self._rows: dict[str, Row] = {}
        self._group, self._id = get_group(), call.group.id
        self._observers = process.call_observers
        self._observers.append(self._observe)
        self._start = time.perf_counter()
        return self._result

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._observers.remove(self._observe)
        result = self._result
        result.rows = list(self._rows.values())
        result._seconds = {self._rank: time.perf_counter() - self._start}
        if kind:
            return
        with self._group, Call("profile") as call:
            call.options = "end"
            parts: list[Profile] = gather_small(call, result)
        result.rows = [row for part in parts for row in part.rows]
        result._seconds = {rank: part._seconds[rank] for rank, part in enumerate(parts)}

    def _observe(
        self, group: GroupState | None, name: str, length: int, seconds: float, waited: float
    ) -> None:
        if group and group.id != self._id:
            return
        if name not in self._rows:
            self._rows[name] = Row(self._rank, name)
        row = self._rows[name]
        row.calls += 1
        row.bytes += length
        row.moving += max(seconds - waited, 0.0)
        row.waiting += waited
