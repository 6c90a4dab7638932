"""What each rank learns in a rollout besides its samples: episodes' results, and statistics."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from omnidist.ops.collectives import broadcast_object
from omnidist.ops.moments import Spread

_WINDOWS = "ep_info_buffer", "ep_success_buffer"

Entries = list[tuple[int, Any]]  # each with the step at which its episode ended


class Episodes:
    """The model's windows of the latest episodes. A rank's own enter at once, and others' later."""

    def __init__(self, model: BaseAlgorithm):
        self._model = model
        self._news: dict[str, Entries] = {name: [] for name in _WINDOWS}

    def note(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Call `_update_info_buffer`, and see what it adds."""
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
                    self._news[name] += [(self._model.num_timesteps, entry) for entry in added]

    def take_news(self) -> dict[str, Entries]:
        """Out of the windows too, until `pool` puts them back among the other ranks'."""
        news = {}
        for name, entries in self._news.items():
            window = getattr(self._model, name)
            news[name] = entries[len(entries) - min(len(entries), len(window)) :]
            for _ in news[name]:
                window.pop()
            entries.clear()
        return news

    def pool(self, news: Sequence[dict[str, Entries]]) -> None:
        for name in _WINDOWS:
            entries = sorted((entry for each in news for entry in each[name]), key=itemgetter(0))
            getattr(self._model, name).extend(map(itemgetter(1), entries))


class Statistics:
    """Those of the model's `VecNormalize`, which stay SB3's own objects, and so pickle as ever."""

    def __init__(self, model: BaseAlgorithm):
        """Collective. All ranks take rank 0's, so that loaded statistics count once."""
        self._model = model
        self._assign(broadcast_object({key: _read(each) for key, each in self._trackers()}))

    def take_news(self) -> dict[object, tuple[Spread, bool]]:
        """Those that have changed, with the pooled samples still in them; and whether replaced."""
        news = {}
        for key, each in self._trackers():
            before, known = self._pooled.get(key), self._known.get(key)
            is_replaced = not before or each is not known or each.count < before.samples
            if not before or is_replaced or each.count != before.samples:
                news[key] = _read(each), is_replaced
        return news

    def pool(self, news: Sequence[dict[object, tuple[Spread, bool]]]) -> None:
        pooled = self._pooled.copy()
        for key in {key for each in news for key in each}:
            spreads, replaced = zip(*(each[key] for each in news if key in each), strict=True)
            if any(replaced):  # by a callback; they count once
                pooled[key] = spreads[replaced.index(True)]
            else:
                repeats = pooled[key]._replace(samples=(1 - len(spreads)) * pooled[key].samples)
                total = functools.reduce(Spread.merge, [*spreads, repeats])
                pooled[key] = total._replace(var=np.maximum(total.var, 0))
        self._assign(pooled)

    def _assign(self, pooled: dict[object, Spread]) -> None:
        self._pooled, self._known = pooled, dict(self._trackers())
        for key, each in self._known.items():
            if spread := pooled.get(key):
                each.count, each.mean, each.var = Spread.of(*spread)

    def _trackers(self) -> Iterator[tuple[object, RunningMeanStd]]:
        for depth, wrapper in enumerate(normalizers(self._model)):
            yield depth, wrapper.ret_rms
            found = vars(wrapper).get("obs_rms", {})
            for key, each in found.items() if isinstance(found, dict) else [(None, found)]:
                yield (depth, key), each


def normalizers(model: BaseAlgorithm) -> Iterator[VecNormalize]:
    env = model.env
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecNormalize):
            yield env
        env = env.venv


def _read(tracker: RunningMeanStd) -> Spread:
    return Spread.of(tracker.count, tracker.mean, tracker.var)
