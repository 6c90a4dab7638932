"""Implements `resumable`, a loop that saves checkpoints and goes on from the latest one."""

import contextlib
import copy
import itertools
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from omnidist.calls.call import Call
from omnidist.checkpoint.api import load_checkpoint, save_checkpoint
from omnidist.checkpoint.random_states import get_random_states, reseed, set_random_states
from omnidist.checkpoint.shared_failure import SharedFailure
from omnidist.checkpoint.training_state import DETAILS, TrainingState
from omnidist.cluster.run_id import job_run_id
from omnidist.errors import OmnidistError, print_to_stderr
from omnidist.ops.values import broadcast_object
from omnidist.rl.stopping import agree_on_stop
from omnidist.runtime.group import Group, get_group
from omnidist.runtime.identity import is_master, restart_count
from omnidist.runtime.process import process
from omnidist.system.arguments import check_seconds
from omnidist.system.signals import name_signal

T = TypeVar("T")

# The time between two saves, over the time of one. The rest of the 2% is for the first save, the
# last, the check after each round, and the cold caches after a save.
_INTERVAL_RATIO = 80

# The attempts of this job, by `restart_count()`, that are known to have made progress in any loop.
_successful_attempts = {0}


def resumable(
    path: str | os.PathLike[str],
    rounds: Iterable[T],
    shared: Mapping[str, Any],
    local: Mapping[str, Any] | None = None,
    *,
    every: float | None = None,
    allow_pickle: bool = False,
) -> Iterator[T]:
    """Iterate over `rounds`, save between them, and after a failure go on from the latest save.

    Every rank must call it, and loop over the same number of rounds. If `path` exists, the call
    restores the objects in `shared` and `local` in place, and skips the rounds that are done. The
    global random states are restored as the loop begins. If the file has other names or shapes,
    every rank raises `OmnidistError`, and the objects are left as they were. The loop always uses
    the group in which it was created, so a learner with actors creates it under `alone()`.

    After SIGTERM or SIGUSR1 it finishes the round, saves, and raises `SystemExit` with 128 plus the
    signal. An exception or a `break` saves nothing. If a restart under `max_restarts` fails before
    its next regular save, the next restart draws new random streams, to avoid the same crash.

    Args:
        path: The checkpoint's file.
        rounds: What to iterate over, such as `range(epochs)`.
        shared: Names, and the objects that are equal on all ranks: anything with `state_dict` and
            `load_state_dict`, tensors, arrays, NumPy generators, and lists, dicts and deques.
        local: The same for objects that differ between ranks.
        every: The seconds between saves, or 0 to save after every round. By default, saving takes
            at most 2% of the time. It also saves after the first round and the last.
        allow_pickle: Pickle other classes that are inside the objects, as `save_checkpoint` does.
    """
    if not isinstance(rounds, Iterable):
        raise TypeError(f"rounds must be an iterable such as range(10), not {rounds!r}")
    every = None if every is None else check_seconds("every", every)
    parts = TrainingState("shared", shared), TrainingState("local", {} if local is None else local)
    loop = _Loop(path, iter(rounds), parts, every, allow_pickle)
    loop.load()
    return _advanced_in(get_group(), loop.run())


def _advanced_in(group: Group, items: Iterator[T]) -> Iterator[T]:
    """Yield the items, with `group` as the current group while each one is made."""
    while True:
        # Enter a group only if need be: once a process has done so, all its calls cost more.
        with contextlib.nullcontext() if group is get_group() else group:
            try:
                item = next(items)
            except StopIteration:
                return
        yield item


class _Loop:
    """Runs one `resumable` loop. Call `load`, and then iterate over `run`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        rounds: Iterator[Any],
        parts: tuple[TrainingState, TrainingState],
        every: float | None,
        allow_pickle: bool,
    ):
        self._path, self._rounds, self._parts = path, rounds, parts
        self._every, self._allow_pickle = every, allow_pickle
        self._run_id = job_run_id(process.identify()[1], process.run_id)
        self._interval = math.inf if every is None else every  # the seconds between two saves
        self._rounds_done = self._rounds_saved = 0
        self._saved_at = 0.0  # the time of the latest save, or else of the loop's start
        self._loaded_random_states: dict[str, Any] = {}

    def load(self) -> None:
        """If the file exists, skip the rounds that are done, and restore the objects."""
        random_states = get_random_states()
        saved = load_checkpoint(self._path, allow_pickle=self._allow_pickle)
        if not saved:
            return
        self._loaded_random_states = get_random_states()
        set_random_states(random_states)  # They stay as they are if the file does not fit.
        if type(saved[0]) is not dict or DETAILS not in saved[0]:
            raise OmnidistError(f"cannot resume from {self._path}: resumable did not write it")
        details = saved[0][DETAILS]
        self._rounds_done = self._rounds_saved = details["rounds"]
        if self._every is None:
            self._interval = details["interval"]
        if details["run id"] == self._run_id:
            _successful_attempts.add(details["attempt"])
        # Skip first, since making a round may change the objects, as by drawing a random number.
        next(itertools.islice(self._rounds, self._rounds_done, self._rounds_done), None)
        # `local` is None if another number of ranks has saved the file.
        self._restore([pair for pair in zip(self._parts, saved, strict=True) if pair[1]])

    def run(self) -> Iterator[Any]:
        if self._loaded_random_states:
            set_random_states(self._loaded_random_states)
        stop_signal, _ = agree_on_stop("resumable")
        rounds_loaded, self._saved_at = self._rounds_done, time.monotonic()
        for item in self._rounds:
            if is_first := self._rounds_done == rounds_loaded:
                self._exit_on(stop_signal)
                self._begin()
            yield item
            self._rounds_done += 1
            is_due = time.monotonic() - self._saved_at >= self._interval
            stop_signal, is_due = agree_on_stop("resumable", is_due)
            if is_due or is_first or stop_signal:
                # Until a save is due, a restart may not have got past the crash that caused it.
                self._save(is_progress=is_due or not rounds_loaded)
            self._exit_on(stop_signal)
        if self._rounds_done > self._rounds_saved:
            self._save(is_progress=True)
        elif self._rounds_done == rounds_loaded > 0:
            _say(f"{self._path} is finished: its {rounds_loaded} rounds are done.")

    def _restore(self, snapshots: list[tuple[TrainingState, dict[str, Any]]]) -> None:
        """Restore each part from its snapshot on all ranks, or else on none."""
        with self._failing_together():
            for part, snapshot in snapshots:
                part.check(snapshot)
        # Only an object itself can tell whether a state dict fits, so keep a way back.
        before = [(part, copy.deepcopy(part.state_dicts())) for part, _ in snapshots]
        try:
            with self._failing_together():
                for part, snapshot in snapshots:
                    part.load_state_dicts(part.saved_state_dicts(snapshot))
        except OmnidistError:
            for part, states in before:
                part.load_state_dicts(states)
            raise
        for part, snapshot in snapshots:
            part.restore_data(snapshot)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Raise on all ranks if the block raises OmnidistError on any. The block runs outside the
        `Call`, since an object's `load_state_dict` may make collectives of its own."""
        own = None
        try:
            yield
        except OmnidistError as error:
            own = error
        with Call("resumable") as call, SharedFailure(call, f"cannot resume from {self._path}"):
            if own:
                raise own

    def _begin(self) -> None:
        """Say where the loop goes on, and change the random streams if a crash has repeated."""
        if self._rounds_done:
            _say(f"resuming from {self._path} at round {self._rounds_done}, counted from 0.")
        # Use rank 0's figures, since each host counts its own restarts.
        attempt, last_success = broadcast_object((restart_count(), max(_successful_attempts)))
        if attempt - last_success >= 2:
            reseed([each for part in self._parts for each in part.generators], attempt)
            _say(
                "the last restart failed again before its next save, so this one draws new random "
                "streams. From here on, the run differs from an undisturbed one."
            )

    def _save(self, is_progress: bool) -> None:
        start = time.monotonic()
        if is_progress:
            _successful_attempts.add(restart_count())
        shared, local = (part.snapshot() for part in self._parts)
        shared[DETAILS] |= {
            "rounds": self._rounds_done,
            "interval": self._interval,
            "run id": self._run_id,
            "attempt": max(_successful_attempts),
        }
        save_checkpoint(self._path, shared, local, allow_pickle=self._allow_pickle)
        self._rounds_saved, self._saved_at = self._rounds_done, time.monotonic()
        if self._every is None:
            self._interval = _INTERVAL_RATIO * (self._saved_at - start)

    def _exit_on(self, stop_signal: int) -> None:
        if stop_signal:
            name = name_signal(stop_signal)
            _say(f"stopping on {name}, with {self._rounds_done} rounds saved in {self._path}.")
            process.supervisor_link.report(stopped_by=stop_signal)
            raise SystemExit(128 + stop_signal)


def _say(text: str) -> None:
    if is_master():
        print_to_stderr(f"omnidist: {text}")
