"""Combines the ranks' episode results and normalisation statistics after each rollout."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd

from omnidist.calls.call import Call
from omnidist.compat.sb3.envs import has_gymnasium_normalizers, innermost, normalizers
from omnidist.compat.sb3.settings import require_equal
from omnidist.ops.mean_var import NO_SAMPLES, MeanVar
from omnidist.ops.values import broadcast_object
from omnidist.runtime.identity import get_rank, world_size

_WINDOWS = "ep_info_buffer", "ep_success_buffer"  # the model's deques of recent episodes

Entries = list[tuple[int, Any]]  # for each episode, the step at which it ended and its entry


class Episodes:
    """Merges other ranks' episodes into the model's `_WINDOWS`. This rank's own enter at once."""

    def __init__(self, model: BaseAlgorithm):
        self._model = model
        self._pending: dict[str, Entries] = {name: [] for name in _WINDOWS}

    def record(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Call `update`, which is SB3's `_update_info_buffer`, and record the episodes it adds."""
        attributes = vars(self._model)
        windows = {name: attributes[name] for name in _WINDOWS}
        for name in _WINDOWS:
            attributes[name] = deque()
        try:
            update(*args, **kwargs)
        finally:
            for name, window in windows.items():
                added, attributes[name] = attributes[name], window
                if added:
                    window.extend(added)
                    self._pending[name] += [(self._model.num_timesteps, entry) for entry in added]

    def take_pending(self) -> dict[str, Entries]:
        """Take this rank's new episodes out of the windows. `pool` then adds those of all ranks."""
        pending = {}
        for name, entries in self._pending.items():
            window = getattr(self._model, name)
            pending[name] = entries[len(entries) - min(len(entries), len(window)) :]
            for _ in pending[name]:
                window.pop()
            entries.clear()
        return pending

    def pool(self, pending: Sequence[dict[str, Entries]]) -> None:
        for name in _WINDOWS:
            entries = sorted((entry for each in pending for entry in each[name]), key=itemgetter(0))
            getattr(self._model, name).extend(map(itemgetter(1), entries))


class Statistics:
    """Merges the ranks' `VecNormalize` statistics, in place, in SB3's own objects.

    A merge takes rank 0's statistics as they are, and adds the samples of the other ranks'
    rollouts. So whatever a callback loads into the statistics, or adds by evaluating, counts once.
    """

    def __init__(self, model: BaseAlgorithm):
        """Give all ranks rank 0's statistics, so that loaded samples count once. Collective."""
        self._model, self._rank = model, get_rank()
        self.pool([broadcast_object({key: MeanVar.read(each) for key, each in self._trackers()})])

    def run_uncounted(self, event: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a callback's event. Except on rank 0, the samples that it adds are not merged."""
        if self._rank == 0:
            return event(*args, **kwargs)
        before = {key: MeanVar(each.count, each.mean, each.var) for key, each in self._trackers()}
        try:
            return event(*args, **kwargs)
        finally:
            for key, each in self._trackers():
                then = before.get(key, NO_SAMPLES)
                if each.count != then.samples or each.mean is not then.mean:
                    self._set_aside[key] = self._new_samples(key, then)
                    self._base[key] = MeanVar.read(each)

    def take_pending(self) -> dict[object, MeanVar]:
        """Return the whole statistics on rank 0, and only the new samples on other ranks."""
        current = {key: MeanVar.read(each) for key, each in self._trackers()}
        if self._rank == 0:
            return current
        return {key: self._new_samples(key, now) for key, now in current.items()}

    def pool(self, pending: Sequence[dict[object, MeanVar]]) -> None:
        self._base: dict[object, MeanVar] = {}  # the statistics from which new samples are counted
        self._set_aside: dict[object, MeanVar] = {}  # new samples from before a callback's change
        for key, each in self._trackers():
            parts = [part.get(key, NO_SAMPLES) for part in pending]
            pooled = functools.reduce(MeanVar.merge, parts)
            each.count, each.mean, each.var = MeanVar.of(*pooled)
            self._base[key] = pooled

    def _new_samples(self, key: object, now: MeanVar) -> MeanVar:
        """Return the samples that this rank's rollout has added, given the statistics `now`."""
        base, set_aside = self._base.get(key, NO_SAMPLES), self._set_aside.get(key, NO_SAMPLES)
        return set_aside.merge(now.since(base))

    def _trackers(self) -> Iterator[tuple[object, RunningMeanStd]]:
        for depth, wrapper in enumerate(normalizers(self._model.env)):
            yield depth, wrapper.ret_rms
            found = vars(wrapper).get("obs_rms", {})
            for key, each in found.items() if isinstance(found, dict) else [(None, found)]:
                yield (depth, key), each


class WrapperStatistics:
    """Merges the statistics of Gymnasium's normalising wrappers inside the environments, if any.

    In a lone process each environment keeps its own statistics, as it does without omnidist.
    """

    def __init__(self, name: str, model: BaseAlgorithm):
        """Give all environments the statistics of rank 0's first environment. Collective."""
        self._model, self._rank = model, get_rank()
        self._is_needed = world_size() > 1 and has_gymnasium_normalizers(model.env)
        with Call(name) as call:
            shapes = self._find_trackers().shapes if self._is_needed else {}
            require_equal(call, {f"the {kind} statistics' shape": shapes[kind] for kind in shapes})
        if self._is_needed:
            self.pool([broadcast_object(self._trackers.first())])

    def take_pending(self) -> Any:
        return self._is_needed and self._find_trackers().unsynced(with_pooled=self._rank == 0)

    def pool(self, pending: Sequence[Any]) -> None:
        if self._is_needed:
            self._trackers.pool(pending)

    def _find_trackers(self) -> Any:
        # Imported here, since SB3 itself works with an older Gymnasium.
        from omnidist.rl.gym_statistics import Trackers

        assert self._model.env is not None
        self._trackers = Trackers(innermost(self._model.env))
        return self._trackers
