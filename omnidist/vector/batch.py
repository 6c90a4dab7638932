"""Builds, steps and rebuilds the environments of one worker."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from omnidist.rl.seeding import seed_global_generators
from omnidist.vector import infos
from omnidist.vector.arrays import Arrays, Layout, convert_part, decode_step

Command = tuple[Any, ...]  # the name of a method of `Batch`, and its arguments
Call = tuple[Any, ...]  # a function, and its arguments after the environment
Transition = tuple[Any, Any, Any, Any, dict[str, Any]]  # what `Env.step` returns

# A worker's progress is the index of the environment that it is running, or one of these.
IDLE, BUILDING = -1, -2
RESTARTED = {"restarted": True}  # the info of a step that ends a lost episode


class Failure(NamedTuple):
    indices: Sequence[int]  # the environments that have failed
    error: BaseException
    needs_restart: bool  # False if they are still sound, as after an error in a call of a method
    is_worker_lost: bool = False


class Reply(NamedTuple):
    values: dict[int, Any]  # by environment, such as the results of a call
    infos: Sequence[infos.Packed]
    objects: list[tuple[Any, ...]]  # (path, index, value), for observed parts of no fixed shape
    failures: list[Failure]
    worker: int = 0


class Restart(NamedTuple):
    """Describes how to bring an environment back after it has been built again."""

    settings: list[Call]  # such as the latest `set_attr` values
    seed: int | None = None  # None if the environment is not to be reset
    observation: Any = None  # the last good one
    has_ended: bool = False  # If so, no episode was lost.


class Replacement:
    """Stands in for a rebuilt environment until the vector resets it. It ends the lost episode."""

    def __init__(self, env: Any, ending: Transition, first: Any, on_reset: Callable[[], None]):
        """`first` is the result of the reset that `env` has already had. `on_reset` puts `env`
        in this object's place."""
        self._env, self._ending, self._first, self._on_reset = env, ending, first, on_reset

    def step(self, action: object) -> Transition:
        return self._ending

    def reset(self, **arguments: Any) -> Any:
        self._on_reset()
        is_plain = arguments.get("seed") is None and not arguments.get("options")
        return self._first if is_plain else self._env.reset(**arguments)


class Batch:
    """Holds some of a vector's environments, and runs commands on them. A subclass gives steps and
    infos the rules of one library. Environments are named by their index in the vector.

    The commands are its public methods from `attach` on. Most take one argument for each of the
    environments that they concern, and record failures in the reply instead of raising.
    """

    allows_squeezing = False  # whether an observation's shape may lack or add axes of length 1
    resets_at_once = True  # whether the step that ends an episode also starts the next

    def __init__(self, env_fns: Mapping[int, Callable[[], Any]]):
        self._env_fns, self.indices = env_fns, range(min(env_fns), max(env_fns) + 1)
        self._envs: dict[int, Any] = {}
        self._stepped: dict[int, Any] = {}  # each environment, or its `Replacement`
        self._ended: set[int] = set()  # those that the next step is to reset
        self._endings: dict[int, Transition] = {}  # last steps, while their autoreset is running
        self._start_reply()

    def connect(self, allocate: Callable[[int], Any], progress: Any, specs: dict[str, Any]) -> None:
        """Set what gives the arrays' memory, where to note progress, and the ids to register."""
        self._allocate, self._progress, self._specs = allocate, progress, specs

    def run(self, commands: Iterable[Command]) -> Reply | None:
        """Run the commands. An environment that fails in one is left out of the later ones."""
        self._start_reply()
        for name, *arguments in commands:
            getattr(self, name)(*arguments)
        return self._finish_reply()

    def step_from_arrays(self, code: int) -> Reply | None:
        """Step with the shared actions. `code` comes from `encode_step`."""
        dtype_index, buffer = decode_step(code)
        self._start_reply()
        self.use_buffer(buffer)
        self._for_each(self._step, enumerate(self._actions[dtype_index].copy(), self.indices.start))
        return self._finish_reply()

    def _start_reply(self) -> None:
        self._values: dict[int, Any] = {}
        self._infos: infos.Groups = {}
        self._objects: list[tuple[Any, ...]] = []
        self._failures: dict[int, Failure] = {}

    def _finish_reply(self) -> Reply | None:
        self._progress[0] = IDLE
        if self._values or self._infos or self._objects or self._failures:
            return Reply(
                self._values, infos.pack(self._infos), self._objects, [*self._failures.values()]
            )
        return None

    def _for_each(
        self,
        function: Callable[[int, Any], None],
        pairs: Iterable[tuple[int, Any]],
        needs_restart: bool = True,
    ) -> None:
        progress, failures = self._progress, self._failures
        for index, argument in pairs:
            if index not in failures:
                progress[0] = index
                try:
                    function(index, argument)
                except Exception as error:
                    failures[index] = Failure([index], error, needs_restart)

    def attach(self, layout: Layout) -> None:
        self._arrays = Arrays(layout, self._allocate)
        self._actions = [
            each[self.indices.start : self.indices.stop] for each in self._arrays.actions
        ]
        self._parts = [
            [(path, rows, rows.shape[1:], rows.dtype) for path, rows in buffer.parts.items()]
            for buffer in self._arrays.buffers
        ]

    def use_buffer(self, buffer: int) -> None:
        self._buffer_parts = self._parts[buffer]
        _, self._rewards, self._terminated, self._truncated = self._arrays.buffers[buffer]

    def seed_globals(self, seed: int) -> None:
        seed_global_generators([seed, self.indices.start])

    def build(self, restarts: Mapping[int, Restart | None]) -> None:
        self._for_each(self._build, restarts.items())

    def _build(self, index: int, restart: Restart | None) -> None:
        if index in self._envs:
            with contextlib.suppress(Exception):  # It has already failed, and been reported.
                self._envs.pop(index).close()
        self._progress[0] = BUILDING
        # Do this each time: importing a simulator registers its ids again, over the script's own.
        gymnasium.registry.update(self._specs)
        env = self._envs[index] = self._stepped[index] = self._make(index, bool(restart))
        self._progress[0] = index
        if not restart:
            return
        for function, *arguments in restart.settings:
            function(env, *arguments)
        if restart.seed is not None:
            first = env.reset(seed=restart.seed)
            lost = restart.observation, 0.0, False, True, RESTARTED
            on_reset = functools.partial(self._stepped.__setitem__, index, env)
            ending = self._endings.pop(index, lost)
            self._stepped[index] = Replacement(env, ending, first, on_reset)
            if restart.has_ended and not self.resets_at_once:
                self._ended.add(index)

    def _make(self, index: int, is_restart: bool) -> Any:
        return self._env_fns[index]()

    def step(self, actions: Mapping[int, Any]) -> None:
        self._for_each(self._step, actions.items())

    def reset(self, arguments: Mapping[int, dict[str, Any]]) -> None:
        self._for_each(self._reset, arguments.items())

    def _reset(self, index: int, arguments: dict[str, Any]) -> None:
        observation, info = self._stepped[index].reset(**arguments)
        self._store(index, observation, 0.0, False, False)
        self._ended.discard(index)
        self._endings.pop(index, None)
        self._add_reset_info(index, info)

    def _autoreset(self, index: int, last: Transition) -> tuple[Any, Any, dict[str, Any]]:
        """Store an episode's last step with the next one's first observation. Return the last
        observation and info, copied in case the environment reuses them, and the reset's info."""
        final, final_info = copy.deepcopy((last[0], last[4]))
        self._endings[index] = final, last[1], last[2], last[3], final_info
        observation, info = self._stepped[index].reset()
        self._store(index, observation, last[1], last[2], last[3])
        del self._endings[index]
        return final, final_info, info

    def call(self, calls: Mapping[int, Call]) -> None:
        self._for_each(self._call, calls.items(), needs_restart=False)

    def _call(self, index: int, call: Call) -> None:
        self._values[index] = call[0](self._envs[index], *call[1:])

    def close(self) -> None:
        envs = self._envs
        self._for_each(lambda index, _: envs.pop(index).close(), list(envs.items()), False)

    def _store(
        self, index: int, observation: Any, reward: Any, terminated: Any, truncated: Any
    ) -> None:
        for path, rows, shape, dtype in self._buffer_parts:
            value = observation
            for key in path:
                value = value[key]
            if type(value) is np.ndarray and value.dtype == dtype and value.shape == shape:
                rows[index] = value
            elif dtype.hasobject:
                self._objects.append((path, index, value))
            else:
                rows[index] = convert_part(value, rows, path, self.allows_squeezing)
        self._rewards[index] = reward
        self._terminated[index] = terminated
        self._truncated[index] = truncated

    def _step(self, index: int, action: Any) -> None:
        raise NotImplementedError

    def _add_reset_info(self, index: int, info: dict[str, Any]) -> None:
        raise NotImplementedError
