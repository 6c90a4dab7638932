"""Steps a worker's environments by Gymnasium's rules."""

from collections.abc import Callable, Mapping
from typing import Any

from omnidist.vector import infos
from omnidist.vector.batch import RESTARTED, Batch, Replacement


class GymBatch(Batch):
    """Resets an environment in the step that ends its episode, or else in the next step."""

    def __init__(self, env_fns: Mapping[int, Callable[[], Any]], resets_at_once: bool):
        super().__init__(env_fns)
        self.resets_at_once = resets_at_once

    def _step(self, index: int, action: Any) -> None:
        if index in self._ended:
            self._reset(index, {})
            return
        env = self._stepped[index]
        observation, reward, terminated, truncated, info = transition = env.step(action)
        if not (terminated or truncated):
            self._store(index, observation, reward, False, False)
        elif not self.resets_at_once:
            self._store(index, observation, reward, terminated, truncated)
            self._ended.add(index)
        else:
            final, final_info, info = self._autoreset(index, transition)
            infos.add(self._infos, index, {"final_obs": final, "final_info": final_info})
            if isinstance(env, Replacement) and "restarted" in final_info:
                info = {**info, **RESTARTED}
        infos.add(self._infos, index, info)

    def _add_reset_info(self, index: int, info: dict[str, Any]) -> None:
        infos.add(self._infos, index, info)
