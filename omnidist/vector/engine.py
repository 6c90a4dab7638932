"""Runs steps, resets and calls on a vector's workers, and repeats them on what it has restarted."""

import copy
import numbers
import os
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from omnidist.errors import OmnidistError, WorkerLostError
from omnidist.runtime.process import VECTOR_STEP, process
from omnidist.system.arguments import check_int, check_seconds
from omnidist.system.signals import ctrl_c_deferred
from omnidist.vector import options
from omnidist.vector.arrays import Arrays, Layout, encode_step
from omnidist.vector.batch import Batch, Call, Command, Failure, Reply, Restart
from omnidist.vector.cores import CoreShare
from omnidist.vector.no_workers import NoWorkers
from omnidist.vector.restarts import Restarts
from omnidist.vector.workers import Workers

Operation = tuple[str, Mapping[int, Any]]  # a method of `Batch`, and its argument by environment

_engines_with_workers: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Description(NamedTuple):
    """Holds the attributes of an environment that a vector needs."""

    observation_space: Any
    action_space: Any
    metadata: dict[str, Any]
    render_mode: str | None

    @classmethod
    def of(cls, env: Any) -> "Description":
        return cls(env.observation_space, env.action_space, env.metadata, env.render_mode)

    def close(self) -> None:
        """Do nothing. With this method, a description can stand in for its environment."""


class Engine:
    """Holds the state of one vector in its caller. At most one operation is running at a time.

    An operation whose wait was interrupted, as by Ctrl-C, is finished before the next one starts.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        make_batch: Callable[[dict[int, Any]], Batch],
        lay_out: Callable[[list[Description]], Layout],
        workers: int | None,
        max_restarts: int,
        timeout: float | None,
    ):
        """Start the workers and build the environments, whose descriptions `lay_out` is given."""
        factories = options.check_factories(env_fns)
        timeout = None if timeout is None else check_seconds("timeout", timeout, allows_zero=False)
        self.indices, cores = range(len(factories)), CoreShare()
        self.restarts = Restarts(check_int("max_restarts", max_restarts, 0))
        wanted = options.count_workers(workers, cores.count, max_restarts, timeout)
        count = min(wanted, len(factories))
        shares = [share.tolist() for share in np.array_split(self.indices, count or 1)]
        batches = [make_batch({index: factories[index] for index in share}) for share in shares]
        self._worker_of = [number for number, share in enumerate(shares) for _ in share]
        self._workers = Workers(batches, cores, timeout) if count else NoWorkers(batches[0])
        self.has_workers = count > 0
        self._step_start = self._post_seconds = self._step_seconds = 0.0  # of the latest step
        self._end = weakref.finalize(self, self._workers.end)
        self._layout: Layout | None = None
        self.buffer = 0  # which of the arrays' two buffers has the latest results
        self._operation: Operation | None = None
        self._replies: list[Reply] = []  # of that operation, so far
        # The same list for the latest step, until that is waited for. Calls may come in between.
        self._step_replies: list[Reply] | None = None
        self._has_begun = False  # whether there are episodes that a restart must replace
        self._fatal: BaseException | None = None  # why the vector can only be closed
        if self.has_workers:
            _engines_with_workers.add(self)
        try:
            self._start(shares, lay_out)
        except BaseException:
            self._end()
            raise

    def _start(self, shares: list[list[int]], lay_out: Callable[[Any], Layout]) -> None:
        self._workers.open()
        self._operation = "call", dict.fromkeys(self.indices, (Description.of,))
        for number, share in enumerate(shares):
            commands = [("build", dict.fromkeys(share)), self._own_part(share)]
            self._workers.start(number, [self._seed_globals(), *commands])
        # Keep a copy, since wrappers such as SB3's `VecNormalize` change the vector's spaces.
        layout = copy.deepcopy(lay_out(_values_of(self._finish(), self.indices)))
        self.arrays, self._layout = Arrays(layout, self._workers.allocate), layout
        self._shared_actions = {
            (view.dtype, view.shape): (view, [encode_step(at, buffer) for buffer in (0, 1)])
            for at, view in enumerate(self.arrays.actions)
        }
        self._step: Operation = "step", dict.fromkeys(self.indices)  # A retry needs no action.
        # Calling `id` does nothing, but makes every worker take part.
        self._run(("call", dict.fromkeys(self.indices, (id,))), ("attach", layout))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a parallel vector cannot be copied or pickled; make another from env_fns")

    def disown(self) -> None:
        """Leave the workers to the parent. A child from `os.fork` calls this on its copy."""
        self._end.detach()
        self._fatal = OmnidistError("it belongs to the process from which this one was forked")

    @property
    def has_step(self) -> bool:
        return self._step_replies is not None

    @property
    def pids(self) -> list[int]:
        return self._workers.pids if self._end.alive else []

    def start_step(self, actions: Any, split: Callable[[Any], Sequence[Any]]) -> None:
        """Start a step, in place of any that has not been waited for. If the actions fit no shared
        array, `split` gives each environment's."""
        if self._operation or self._fatal:
            self._settle()
        post: Callable[[Any], None]
        request: Any
        buffer, is_array = 1 - self.buffer, type(actions) is np.ndarray
        if shared := is_array and self._shared_actions.get((actions.dtype, actions.shape)):
            shared[0][...] = actions
            post, request = self._workers.post_step, shared[1][buffer]
        elif len(each := split(actions)) == len(self.indices):
            post = self._workers.post
            request = self._pack(("step", dict(enumerate(each))), ("use_buffer", buffer))
        else:
            raise ValueError(f"there are {len(each)} actions for {len(self.indices)} environments")
        self._workers.prepare_step(self._step_seconds)
        self._step_start = time.perf_counter()
        # Record the step before it is sent, so that Ctrl-C cannot leave a worker busy unnoticed.
        self._replies = self._step_replies = []
        self._operation, self._has_begun = self._step, True
        post(request)
        # This counts as waiting, since a worker on this core may do its step before `post` returns.
        self._post_seconds = time.perf_counter() - self._step_start

    def finish_step(self) -> list[Reply]:
        """Wait for the step, and return its replies. The other results are in the arrays."""
        replies, self._step_replies = self._step_replies, None
        if self._fatal:
            self._settle()
        if replies is None:
            raise OmnidistError("step_wait was called with no step_async before it")
        start = time.perf_counter()
        if self._operation:
            self._finish()
        end = time.perf_counter()
        self._step_seconds = end - self._step_start
        for observer in process.call_observers:
            waited = self._post_seconds + end - start
            observer(None, VECTOR_STEP, 0, waited, waited)
        return replies

    def reset(self, arguments: Mapping[int, dict[str, Any]]) -> list[Reply]:
        """Reset some environments, each with its keyword arguments. A started step is dropped."""
        self._settle()
        self._step_replies, self._has_begun = None, True
        first: list[Command] = [("use_buffer", self.buffer)]
        seeds = [each["seed"] for each in arguments.values()]
        if seeds := [int(seed) for seed in seeds if isinstance(seed, numbers.Integral)]:
            self.restarts.follow_seeds(seeds)
            first.append(self._seed_globals())
        return self._run(("reset", arguments), *first)

    def call(self, indices: Sequence[int], function: Callable[..., Any], *args: Any) -> list[Any]:
        """Return `function(env, *args)` for each of these environments."""
        return _values_of(self._run(("call", dict.fromkeys(indices, (function, *args)))), indices)

    def set(self, key: Hashable, calls: Mapping[int, Call]) -> list[Any]:
        """Make a call on each of these environments, and return the results. When an environment
        is rebuilt, its latest call with each key is made again."""
        results = _values_of(self._run(("call", calls)), calls)
        self.restarts.remember(key, calls)
        return results

    def close(self) -> None:
        if self._end.alive:
            self._fatal = OmnidistError("it has been closed")
            try:
                replies = self._workers.close_envs()
            finally:
                self._end()
            _raise_first([failure for reply in replies for failure in reply.failures])

    def _run(self, operation: Operation, *first: Command) -> list[Reply]:
        """Run the operation, with the `first` commands before it, and return its replies."""
        self._settle()
        messages = self._pack(operation, *first)
        self._operation, self._replies = operation, []
        self._workers.post(messages)
        return self._finish()

    def _pack(self, operation: Operation, *first: Command) -> dict[int, Any]:
        """Return the message for each worker that has a part in the operation."""
        name, arguments = operation
        by_worker: defaultdict[int, dict[int, Any]] = defaultdict(dict)
        for index, argument in arguments.items():
            by_worker[self._worker_of[index]][index] = argument
        return {n: self._workers.pack([*first, (name, own)]) for n, own in by_worker.items()}

    def _settle(self) -> None:
        """Finish any operation that is still running. Raise if the vector is no longer usable."""
        if self._fatal:
            kind = WorkerLostError if isinstance(self._fatal, WorkerLostError) else OmnidistError
            raise kind(f"the vector cannot be used any more: {self._fatal}")
        if self._operation:
            self._finish()

    def _finish(self) -> list[Reply]:
        """Wait for the operation, restarting what fails, and return its replies."""
        assert self._operation
        replies, buffer = self._replies, self.buffer ^ (self._operation[0] == "step")
        unrecovered: list[Failure] = []
        while new := self._workers.receive():
            replies += new
            for reply in new:
                for path, index, value in reply.objects:
                    self.arrays.buffers[buffer].parts[path][index] = value
            failures = [each for reply in new for each in reply.failures if each.needs_restart]
            if not (failures and self._restart(failures, buffer)):
                unrecovered = failures
                break
        self._operation, self.buffer = None, buffer
        if replies:
            self._raise_any(replies, unrecovered)
        return replies

    def _raise_any(self, replies: list[Reply], unrecovered: list[Failure]) -> None:
        """Raise the first failure that got no restart, or else the first error of a call."""
        count, limit = self.restarts.count, self.restarts.limit
        if unrecovered and (limit or unrecovered[0].is_worker_lost):
            self._fatal = unrecovered[0].error
            if limit:
                total = count + len(unrecovered)
                _add_note(self._fatal, f"{total} failures in all exceed max_restarts={limit}.")
        others = [each for reply in replies for each in reply.failures if not each.needs_restart]
        if unrecovered or others:
            if replies is self._step_replies:
                self._step_replies = None
            _raise_first(unrecovered or others)

    @ctrl_c_deferred()  # Otherwise a failure could be counted, but get no restart.
    def _restart(self, failures: list[Failure], buffer: int) -> bool:
        """Have the failed environments built again, and then do their part of the operation. Return
        False instead if too few restarts are left."""
        if not self.restarts.try_count(failures):
            return False
        by_worker: defaultdict[int, list[int]] = defaultdict(list)
        for failure in failures:
            by_worker[self._worker_of[failure.indices[0]]] += failure.indices
        attach = [("attach", self._layout), ("use_buffer", buffer)] if self._layout else []
        for number, indices in by_worker.items():
            commands = [*attach, *self._plan_restart(indices)]
            if failures[0].is_worker_lost:  # Losses never come together with other failures.
                self._replies[:] = [each for each in self._replies if each.worker != number]
                self._workers.start(number, [self._seed_globals(), *commands])
            else:
                self._workers.post({number: self._workers.pack(commands)})
        return True

    def _plan_restart(self, indices: list[int]) -> list[Command]:
        """Return the commands that build these environments, and repeat the operation on them."""
        (name, again), restarts = self._own_part(indices), {}
        for index in indices:
            seed, settings = self.restarts.new_seed(index), self.restarts.settings_of(index)
            restarts[index] = Restart(settings)
            if name == "reset" and index in again:
                again[index] = {**again[index], "seed": seed}
            elif self._has_begun:
                last = self.arrays.buffers[self.buffer]
                has_ended = bool(last.terminated[index] or last.truncated[index])
                observation = self.arrays.read_one(self.buffer, index)
                restarts[index] = Restart(settings, seed, observation, has_ended)
        return [("build", restarts), (name, again)]

    def _own_part(self, indices: list[int]) -> tuple[str, dict[int, Any]]:
        """Return these environments' part of the running operation."""
        assert self._operation
        name, arguments = self._operation
        return name, {index: arguments[index] for index in indices if index in arguments}

    def _seed_globals(self) -> Command:
        return "seed_globals", self.restarts.new_seed("global streams")


def _disown_all() -> None:
    for engine in _engines_with_workers:
        engine.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


def _values_of(replies: list[Reply], indices: Iterable[int]) -> list[Any]:
    values = {index: value for reply in replies for index, value in reply.values.items()}
    return [values[index] for index in indices]


def _add_note(error: BaseException, text: str) -> None:
    """Add a line to the error's traceback. Python 3.10 has no `add_note`, and does not print it."""
    vars(error).setdefault("__notes__", []).append(f"omnidist: {text}")


def _raise_first(failures: list[Failure]) -> None:
    if failures:
        indices, error, _, is_worker_lost = failures[0]
        if indices and not is_worker_lost:
            _add_note(error, f"this was raised in environment {indices[0]}.")
        raise error
