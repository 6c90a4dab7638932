"""The running statistics inside a Gymnasium environment. Importing this module needs Gymnasium."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from omnidist.ops.moments import NOTHING, Spread

_KINDS = {"obs_rms": "observation", "return_rms": "reward"}  # by the wrapper's attribute


class SharedTracker(RunningMeanStd):
    """Gymnasium's tracker, which also keeps apart what it has seen since the last sync.

    Subtracting the old statistics from the new would lose the difference in float32's rounding.
    """

    pooled: Spread
    pending: Spread

    def is_intact(self) -> bool:
        return math.isclose(self.count, self.pooled.samples + self.pending.samples, rel_tol=1e-6)

    def update_from_moments(self, batch_mean: Any, batch_var: Any, batch_count: Any) -> None:
        super().update_from_moments(batch_mean, batch_var, batch_count)
        self.pending = self.pending.merge(Spread.of(batch_count, batch_mean, batch_var))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy is Gymnasium's own class, and loads without omnidist."""
        plain = {"pooled": tuple(self.pooled), "pending": tuple(self.pending)}
        return RunningMeanStd, (), vars(self) | plain


# To and from an AsyncVectorEnv's workers, it travels as itself.
ForkingPickler.register(SharedTracker, lambda tracker: (SharedTracker, (), vars(tracker)))


def _revive(tracker: Any) -> None:
    """A copy of a synced tracker has kept nothing apart since, so here subtracting must do."""
    tracker.__class__ = SharedTracker
    tracker.pooled, tracker.pending = Spread(*tracker.pooled), Spread(*tracker.pending)
    then = tracker.pooled.merge(tracker.pending)
    if tracker.count > then.samples + 0.5:  # Counts differ by whole samples, or by rounding.
        now = Spread.of(tracker.count, tracker.mean, tracker.var)
        more, mean, var = now.merge(then._replace(samples=-then.samples))
        tracker.pending = tracker.pending.merge(Spread.of(more, mean, np.maximum(var, 0)))


class Trackers:
    """All of an environment's trackers, by name. Those of one name are pooled together."""

    def __init__(self, env: Any):
        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise TypeError(f"env must be a Gymnasium Env or VectorEnv, not {type(env).__name__}")
        self._named: dict[str, list[Any]] = {}
        self._senders: list[Callable[[], None]] = []  # return copies to their worker processes
        self._search(env, Counter())
        if not self._named:
            raise ValueError(f"{env} has no NormalizeObservation or NormalizeReward wrapper")
        self.shapes = {name: np.shape(each[0].mean) for name, each in self._named.items()}

    def news(self, name: str, with_pooled: bool) -> tuple[Spread, str]:
        """What has been seen since the last sync, and the dtype in which Gymnasium keeps it."""
        trackers = self._named[name]
        shared = [each for each in trackers if isinstance(each, SharedTracker)]
        if not all(each.is_intact() for each in shared):
            raise ValueError(
                f"the {name} statistics were set by hand since the last sync, and pooling would "
                "undo that. Restore statistics with sync_normalizers(env, state)."
            )
        total = shared[0].pooled if shared and with_pooled else NOTHING
        for each in trackers:
            synced = isinstance(each, SharedTracker)
            total = total.merge(
                each.pending if synced else Spread.of(each.count, each.mean, each.var)
            )
        return total, "float32" if np.asarray(trackers[0].mean).dtype == np.float32 else "float64"

    def assign(self, statistics: dict[str, tuple[Spread, str]]) -> None:
        for name, (pooled, dtype) in statistics.items():
            for each in self._named[name]:
                each.__class__ = SharedTracker  # in place: an evaluation env may hold it too
                each.mean, each.var = np.array(pooled.mean, dtype), np.array(pooled.var, dtype)
                each.count, each.pooled, each.pending = pooled.samples, pooled, NOTHING
        for send in self._senders:
            send()

    def _search(self, env: Any, outer: Counter[str]) -> None:
        seen = outer.copy()
        while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
            for attribute in _KINDS:
                if attribute in vars(env):
                    self._add(attribute, [getattr(env, attribute)], seen)
            env = env.env
        if isinstance(env, gymnasium.vector.SyncVectorEnv):
            for inner in env.envs:
                self._search(inner, seen)
        elif isinstance(env, gymnasium.vector.AsyncVectorEnv):
            for attribute in _KINDS:
                present = env.call("has_wrapper_attr", attribute)
                if all(present):
                    copies = list(env.get_attr(attribute))
                    self._add(attribute, copies, seen)
                    self._senders.append(functools.partial(env.set_attr, attribute, copies))
                elif any(present):
                    raise ValueError(f"only some of the environments in {env} have {attribute}")

    def _add(self, attribute: str, trackers: list[Any], seen: Counter[str]) -> None:
        kind = _KINDS[attribute]
        seen[kind] += 1
        known = self._named.setdefault(kind if seen[kind] == 1 else f"{kind} {seen[kind]}", [])
        for each in trackers:
            if type(each) not in (RunningMeanStd, SharedTracker):
                raise TypeError(
                    f"a wrapper's {attribute} is a {type(each).__module__}.{type(each).__name__}; "
                    "only Gymnasium's own RunningMeanStd can be pooled"
                )
            if known and np.shape(each.mean) != np.shape(known[0].mean):
                raise ValueError(f"the environments' {kind} statistics differ in shape")
            if type(each) is RunningMeanStd and hasattr(each, "pooled"):
                _revive(each)
            if each not in known:
                known.append(each)
