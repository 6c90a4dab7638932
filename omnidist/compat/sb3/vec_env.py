"""Implements `ParallelVecEnv`, the Stable-Baselines3 interface of the vector's engine."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from omnidist.compat import sb3_batch
from omnidist.vector.arrays import Layout
from omnidist.vector.base import HasEngine
from omnidist.vector.batch import Reply
from omnidist.vector.engine import Description, Engine
from omnidist.vector.infos import to_dicts


class ParallelVecEnv(HasEngine, VecEnv):
    """Steps environments in worker processes, with the results of SB3's `DummyVecEnv`.

    It is local: it needs no `fork`, and no other rank takes part. Pass it to `make_vec_env` as
    `vec_env_cls`. The arguments, `restarts` and `worker_pids` are as for
    `omnidist.vector.ParallelVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gymnasium.Env[Any, Any]]],
        *,
        workers: int | None = None,
        max_restarts: int = 0,
        timeout: float | None = None,
    ):
        described: list[Description] = []

        def lay_out(envs: list[Description]) -> Layout:
            described.append(envs[0])
            return Layout(len(envs), envs[0].observation_space, envs[0].action_space, np.float32)

        self._engine = Engine(env_fns, sb3_batch.SB3Batch, lay_out, workers, max_restarts, timeout)
        self.num_envs, first = len(self._engine.indices), described[0]
        super().__init__(self.num_envs, first.observation_space, first.action_space)
        self.metadata = first.metadata

    def reset(self) -> Any:
        arguments = {
            index: {"seed": seed, "options": options} if options else {"seed": seed}
            for index, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True))
        }
        replies = self._engine.reset(arguments)
        self._reset_seeds()
        self._reset_options()
        return self._observe(replies)

    def step_async(self, actions: Any) -> None:
        self._engine.start_step(actions, list)

    def step_wait(self) -> VecEnvStepReturn:
        engine = self._engine
        replies = engine.finish_step()
        _, rewards, terminated, truncated = engine.arrays.buffers[engine.buffer]
        groups = [group for reply in replies for group in reply.infos]
        # `DummyVecEnv` copies the infos. With workers, pickling has done that.
        sent = to_dicts(groups if engine.has_workers else copy.deepcopy(groups))
        infos = [
            sent.get(index) or {"TimeLimit.truncated": False} for index in range(self.num_envs)
        ]
        return self._observe(replies), rewards.copy(), terminated | truncated, infos

    def _observe(self, replies: list[Reply]) -> Any:
        """Store the infos of any resets, and return the observations."""
        for reply in replies:
            for index, info in reply.values.items():
                self.reset_infos[index] = info
        return self._engine.arrays.read_all(self._engine.buffer, True, OrderedDict)

    def close(self) -> None:
        self._engine.close()

    def get_images(self) -> Sequence[Any]:
        if self.render_mode == "rgb_array":
            return self.env_method("render")
        text = (
            f"images need render_mode='rgb_array', but the environments have {self.render_mode!r}"
        )
        warnings.warn(text, stacklevel=2)
        return [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        has = methodcaller("has_wrapper_attr", attr_name)
        return all(self._engine.call(self._engine.indices, has))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        get = methodcaller("get_wrapper_attr", attr_name)
        return self._engine.call(self._resolve(indices), get)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        calls = dict.fromkeys(self._resolve(indices), (setattr, attr_name, value))
        self._engine.set(attr_name, calls)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        call = sb3_batch.call_method, method_name, method_args, method_kwargs
        chosen = self._resolve(indices)
        if method_name == "set_wrapper_attr":  # SB3's way to set an attribute through wrappers
            key = method_name, method_args[0] if method_args else method_kwargs.get("name")
            return self._engine.set(key, dict.fromkeys(chosen, call))
        return self._engine.call(chosen, *call)

    def env_is_wrapped(
        self,
        wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]],
        indices: VecEnvIndices = None,
    ) -> list[bool]:
        return self._engine.call(self._resolve(indices), sb3_batch.is_wrapped, wrapper_class)

    def _resolve(self, indices: VecEnvIndices) -> list[int]:
        """Return the indices as a list, in which none is negative."""
        return [range(self.num_envs)[index] for index in self._get_indices(indices)]
