"""Finds, reads and sets the running statistics in a Gymnasium environment's wrappers.

A "tracker" is the `RunningMeanStd` object of one wrapper. Importing this module needs Gymnasium.
"""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import gymnasium
import numpy as np

from omnidist.ops.mean_var import NO_SAMPLES, MeanVar
from omnidist.rl.sub_envs import WORKER_REDUCERS, call_on_each, set_on_each

try:
    from gymnasium.wrappers.utils import RunningMeanStd
except ImportError as error:
    raise ImportError(
        "pooling the statistics of Gymnasium's wrappers needs Gymnasium 1.1 or later, but this is "
        f"{gymnasium.__version__}"
    ) from error

Statistics = dict[str, tuple[MeanVar, str]]  # by name, with the dtype in which Gymnasium keeps them

_KINDS = {"obs_rms": "observation", "return_rms": "reward"}  # by the wrapper's attribute


class SharedTracker(RunningMeanStd):
    """A tracker that keeps the result of the last sync (`pooled`) apart from the samples since
    (`pending`). Finding those samples by subtraction would lose them in float32's rounding."""

    pooled: MeanVar
    pending: MeanVar

    def is_intact(self) -> bool:
        return math.isclose(self.count, self.pooled.samples + self.pending.samples, rel_tol=1e-6)

    def update_from_moments(self, batch_mean: Any, batch_var: Any, batch_count: Any) -> None:
        super().update_from_moments(batch_mean, batch_var, batch_count)
        self.pending = self.pending.merge(MeanVar.of(batch_count, batch_mean, batch_var))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy as Gymnasium's own class, which loads without omnidist."""
        plain = {"pooled": tuple(self.pooled), "pending": tuple(self.pending)}
        return RunningMeanStd, (), vars(self) | plain


# Unlike other pickles, one that a vector's worker process sends to its rank keeps the class.
WORKER_REDUCERS[SharedTracker] = lambda tracker: (SharedTracker, (), vars(tracker))
ForkingPickler.register(SharedTracker, WORKER_REDUCERS[SharedTracker])


def _restore_shared_tracker(tracker: Any) -> None:
    """Turn a copy of a synced tracker back into a `SharedTracker`. The copy has not recorded its
    new samples separately, so they are found by subtraction."""
    tracker.__class__ = SharedTracker
    tracker.pooled, tracker.pending = MeanVar(*tracker.pooled), MeanVar(*tracker.pending)
    at_copy = tracker.pooled.merge(tracker.pending)
    tracker.pending = tracker.pending.merge(MeanVar.read(tracker).since(at_copy))


class Trackers:
    """Holds all the wrappers' `RunningMeanStd` objects, by a name such as "reward", for merging."""

    def __init__(self, env: Any):
        self._env = env
        self._by_name: dict[str, list[Any]] = {}
        for name, each in _visit(env, Counter(), {}):
            known = self._by_name.setdefault(name, [])
            if type(each) not in (RunningMeanStd, SharedTracker):
                raise TypeError(
                    f"the {name} statistics are a {type(each).__module__}.{type(each).__name__}; "
                    "only Gymnasium's own RunningMeanStd can be pooled"
                )
            if known and np.shape(each.mean) != np.shape(known[0].mean):
                raise ValueError(f"the environments' {name} statistics differ in shape")
            if type(each) is RunningMeanStd and hasattr(each, "pooled"):
                _restore_shared_tracker(each)
            if each not in known:
                known.append(each)
        self.shapes = {name: np.shape(each[0].mean) for name, each in self._by_name.items()}

    def first(self) -> Statistics:
        """Return the current statistics of the first tracker of each name, without merging any."""
        firsts = {name: trackers[0] for name, trackers in self._by_name.items()}
        return {name: (MeanVar.read(each), _dtype(each)) for name, each in firsts.items()}

    def unsynced(self, with_pooled: bool) -> Statistics:
        """Return the statistics since the last sync; if `with_pooled`, add the earlier ones."""
        statistics = {}
        for name, trackers in self._by_name.items():
            shared = [each for each in trackers if isinstance(each, SharedTracker)]
            if not all(each.is_intact() for each in shared):
                raise ValueError(
                    f"the {name} statistics were set by hand since the last sync, and pooling "
                    "would undo that. Restore statistics with sync_normalizers(env, state); under "
                    "distribute, set them before learn()."
                )
            total = shared[0].pooled if shared and with_pooled else NO_SAMPLES
            for each in trackers:
                new = each.pending if isinstance(each, SharedTracker) else MeanVar.read(each)
                total = total.merge(new)
            statistics[name] = total, _dtype(trackers[0])
        return statistics

    def pool(self, ranks: Sequence[Statistics]) -> Statistics:
        """Merge the ranks' statistics, give the result to every tracker, and return it."""
        pooled = {
            name: (functools.reduce(MeanVar.merge, [each[name][0] for each in ranks]), dtype)
            for name, (_, dtype) in ranks[0].items()
        }
        _visit(self._env, Counter(), pooled)
        return pooled


def _visit(env: Any, outer: Counter[str], statistics: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Set each tracker whose name is in `statistics`, and return the other trackers with their
    names. `outer` counts the wrappers of each kind that enclose `env`."""
    found, seen = [], outer.copy()
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        for attribute, kind in _KINDS.items():
            if attribute in vars(env):
                seen[kind] += 1
                name = kind if seen[kind] == 1 else f"{kind} {seen[kind]}"
                if name in statistics:
                    _assign(getattr(env, attribute), *statistics[name])
                else:
                    found.append((name, getattr(env, attribute)))
        env = env.env
    on_each = set_on_each if statistics else call_on_each
    return found + [each for inner in on_each(env, _visit, seen, statistics) for each in inner]


def _assign(tracker: Any, pooled: MeanVar, dtype: str) -> None:
    tracker.__class__ = SharedTracker  # in place: an evaluation env may hold it too
    tracker.mean, tracker.var = np.array(pooled.mean, dtype), np.array(pooled.var, dtype)
    tracker.count, tracker.pooled, tracker.pending = pooled.samples, pooled, NO_SAMPLES


def _dtype(tracker: Any) -> str:
    return "float32" if np.asarray(tracker.mean).dtype == np.float32 else "float64"
