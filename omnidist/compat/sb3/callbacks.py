"""Runs the callbacks that evaluate, save or draw on rank 0 only. Other ranks copy the changes."""

import contextlib
import functools
import numbers
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CheckpointCallback,
    EvalCallback,
    ProgressBarCallback,
)
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from omnidist.compat.sb3.envs import innermost, vec_wrappers
from omnidist.compat.sb3.patches import Method, patch
from omnidist.compat.sb3.settings import settings_of
from omnidist.errors import UNPICKLABLE, OmnidistError
from omnidist.rl.sub_envs import layers
from omnidist.runtime.group import alone
from omnidist.runtime.identity import get_rank, world_size

_RANK_ZERO_ONLY = EvalCallback, CheckpointCallback, ProgressBarCallback
_EVENTS = "on_training_start", "on_rollout_start", "on_step", "on_rollout_end", "on_training_end"
_BRIEF = reprlib.Repr()  # By default it would show four items of a dict, and six of a list.
vars(_BRIEF).update(maxlevel=3, maxdict=64, maxlist=64, maxtuple=64, maxstring=256)


class Effects(NamedTuple):
    """The changes that rank 0's callbacks have made, and the other ranks do not have yet."""

    calls: list[bytes]  # for the other ranks to repeat: each is a pickled method name and arguments
    refused: list[str]  # descriptions of the changes that other ranks cannot repeat
    results: list[dict[str, Any]]  # attributes of each `EvalCallback`


class RankZeroCallbacks:
    """Confines callbacks to rank 0 for one `learn`. They run there under `alone()`."""

    def __init__(self, model: Any, paused: Callable[[], Any]):
        self._model, self._paused = model, paused
        self._rank, self._size, self._alone = get_rank(), world_size(), alone()
        self.evaluations: list[EvalCallback] = []
        self._is_learning = self._is_running = False
        self._calls: list[bytes] = []
        self._refused: list[str] = []
        self._envs: dict[str, Any] | None = None  # the envs' state before a callback's step

    def confine(self, callbacks: object, stack: contextlib.ExitStack) -> None:
        """Confine each `_RANK_ZERO_ONLY` callback in `callbacks`. `stack` closes when `learn` ends.

        They stay confined until they are given to another `learn`, since a script may call their
        methods afterwards, and the other ranks have never initialised them.
        """
        for callback in _find_rank_zero_callbacks(callbacks, set()):
            vars(callback).get("_omnidist_release", lambda: None)()
            self._patch(callback)
            if isinstance(callback, EvalCallback):
                self.evaluations.append(callback)
        if self._rank == 0 and self._size > 1:
            self._track_env_changes(stack)
        self._is_learning = True
        stack.callback(setattr, self, "_is_learning", False)

    def record(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """If a confined callback is calling the method `name`, have the other ranks repeat it."""
        if self._is_running and self._is_learning:
            try:
                self._calls.append(cloudpickle.dumps((name, args, kwargs)))
            except UNPICKLABLE as error:
                self._refused.append(f"called {name} with a value that cannot be pickled ({error})")

    def take_effects(self, with_history: bool = False) -> Effects:
        """Return the `Effects` since the last call of this method. Only rank 0 has any."""
        if self._rank:
            return Effects([], [], [])
        results = [
            {
                name: value
                for name, value in vars(callback).items()
                if isinstance(value, numbers.Real)
                or (with_history and name.startswith("evaluations_"))
            }
            for callback in self.evaluations
        ]
        effects, self._calls, self._refused = Effects(self._calls, self._refused, results), [], []
        return effects

    def apply(self, effects: Effects) -> None:
        """Repeat rank 0's changes on this rank. All ranks raise if one cannot be repeated."""
        if effects.refused:
            raise OmnidistError(
                f"A callback that runs on rank 0 only has {effects.refused[0]}, which would leave "
                "the other ranks behind. Change the environments with training_env.env_method or "
                "set_attr, which all ranks repeat. Or make the change in a callback beside the "
                "EvalCallback: in its _on_rollout_end, last_mean_reward is known on every rank."
            )
        if self._rank:
            for name, args, kwargs in map(cloudpickle.loads, effects.calls):
                owner = self._model if name == "save_replay_buffer" else innermost(self._model.env)
                getattr(owner, name)(*args, **kwargs)
            if len(effects.results) == len(self.evaluations):  # Ranks' callbacks may differ.
                for callback, results in zip(self.evaluations, effects.results, strict=True):
                    vars(callback).update(results)

    def _patch(self, callback: BaseCallback) -> None:
        def init_callback(init: Method, model: Any) -> None:
            if self._is_learning:
                self._run(init, model)
            else:
                release()
                init(model)

        wrappers = dict.fromkeys(_EVENTS, self._run) | {"init_callback": init_callback}
        # The lambda is needed since `release` is not defined yet.
        release: Method = patch(callback, wrappers, _omnidist_release=lambda: release())

    def _run(self, event: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._rank:
            return True
        was_running, self._is_running = self._is_running, True
        try:
            with self._alone, self._paused():
                return event(*args, **kwargs)
        finally:
            self._is_running = was_running

    def _track_env_changes(self, stack: contextlib.ExitStack) -> None:
        """Track, until `stack` closes, what the callbacks do to the training environments."""

        def record_and_allow(name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
            self.record(name, *args, **kwargs)
            return allow(method, *args, **kwargs)

        def allow(method: Method, /, *args: Any, **kwargs: Any) -> Any:
            """Call a method of the `VecEnv`, and accept the changes that this call makes."""
            self._refuse_env_changes()
            outcome = method(*args, **kwargs)
            self._envs = self._envs and _describe_envs(self._model.env)
            return outcome

        def reset(method: Method, /, *args: Any, **kwargs: Any) -> Any:
            self._envs = None  # Stop comparing: playing episodes changes the environments anyway.
            return method(*args, **kwargs)

        env = innermost(self._model.env)
        repeated = "env_method", "set_attr"
        wrappers = {name: functools.partial(record_and_allow, name) for name in repeated}
        stack.callback(patch(env, wrappers | {"reset": reset, "get_images": allow}))
        training = set(map(id, _local_envs(env)))
        for evaluation in self.evaluations:
            checked = [evaluation.callback, evaluation.callback_on_new_best]
            shares_envs = any(id(each) in training for each in _local_envs(evaluation.eval_env))
            if type(evaluation) is not EvalCallback and not shares_envs:
                checked.append(evaluation)
            for callback in filter(None, checked):
                check = functools.partial(self._checked_step, callback)
                stack.callback(patch(callback, {"_on_step": check}))

    def _checked_step(self, callback: BaseCallback, step: Method) -> Any:
        """Call `_on_step`, and refuse its direct changes to the model's settings or the envs."""
        if isinstance(callback, EvalCallback) and callback.n_calls % max(callback.eval_freq, 1):
            return step()  # Describing the environments at every step would be slow.
        self._refuse_env_changes()  # changes by this callback's parent `EvalCallback`, if any
        model, is_child = self._model, self._envs is not None
        settings, self._envs = _describe_model(model), _describe_envs(model.env)
        outcome = step()
        self._refuse_changes(settings, _describe_model(model))
        self._refuse_env_changes()
        if not is_child:
            self._envs = None
        return outcome

    def _refuse_env_changes(self) -> None:
        if self._envs:
            self._refuse_changes(self._envs, _describe_envs(self._model.env))

    def _refuse_changes(self, before: dict[str, Any], after: dict[str, Any]) -> None:
        if changed := {name for name, _ in before.items() ^ after.items()}:
            self._refused.append(f"changed {', '.join(sorted(changed))}")


def _find_rank_zero_callbacks(item: object, seen: set[int]) -> Iterator[BaseCallback]:
    """Yield the outermost callbacks to confine, searching SB3's containers and users' own."""
    if not isinstance(item, BaseCallback | list | tuple | dict) or id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, _RANK_ZERO_ONLY):
        yield item
        return
    if isinstance(item, BaseCallback):
        item = {k: v for k, v in vars(item).items() if k not in ("parent", "locals", "globals")}
    for child in item.values() if isinstance(item, dict) else item:
        yield from _find_rank_zero_callbacks(child, seen)


def _local_envs(env: Any) -> list[Any]:
    """Return the wrappers and environments that a `VecEnv` holds in this process."""
    envs = vector.envs if isinstance(vector := innermost(env), DummyVecEnv) else []
    return [each for inner in envs for each in layers(inner)]


def _describe_model(model: Any) -> dict[str, object]:
    return {"the model's env": id(model.env), **settings_of(model)}


def _describe_envs(env: Any) -> dict[str, tuple[str, ...]]:
    """Return short reprs of the local envs' and wrappers' numbers, strings and containers."""
    texts: dict[str, tuple[str, ...]] = {}
    # Skip `VecNormalize`: a callback may load its statistics. Its settings count as the model's.
    wrappers = [each for each in vec_wrappers(env) if not isinstance(each, VecNormalize)]
    for each in wrappers + _local_envs(env):
        for name, value in vars(each).items():
            if isinstance(value, numbers.Real | str | list | tuple | dict | np.ndarray | None):
                key = f"{type(each).__name__}.{name}"
                text = repr(value) if isinstance(value, np.ndarray) else _BRIEF.repr(value)
                texts[key] = (*texts.get(key, ()), text)
    return texts
