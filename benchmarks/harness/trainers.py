"""The PPO example's training loop, with its three collectives taken from a chosen backend."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import omnidist
from harness import alternatives

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import ppo

CEILING = "no communication"
BACKENDS = ["omnidist", "MPI", "DistributedDataParallel", "gloo per parameter", CEILING]
ENVIRONMENTS = {"cheap": "CartPole-v1", "slow": "SlowCartPole-v1"}
NUM_ENVS, HORIZON = 8, 128
# Every update does the same work. The normalisers are off, since the alternatives have none.
SETTINGS = ["--minibatches", "4", "--epochs", "4", "--max-kl", "inf", "--no-normalize"]


class SlowCartPole(CartPoleEnv):
    """Burns CPU as a simulator does. A sleep or a timed loop would not slow on a shared core."""

    def step(self, action: Any) -> Any:
        sum(range(40_000))
        return super().step(action)


gym.register("SlowCartPole-v1", f"{__name__}:SlowCartPole", max_episode_steps=500)


class Trainer:
    """PPO on one backend. Every rank must create the same trainers, and call them in one order."""

    def __init__(self, backend: str, env: str, num_envs: int):
        self.backend = backend
        self.in_collectives = 0.0  # seconds, including the wait for other ranks
        self._args = ppo.parse_arguments(SETTINGS)
        self._collector = ppo.Collector(ENVIRONMENTS[env], max(1, num_envs), self._args.gamma)
        self._collector.reset(omnidist.seed_all(1))
        envs = self._collector.envs
        inputs = gym.spaces.flatdim(envs.single_observation_space)
        self._agent = agent = ppo.Agent(inputs, envs.single_action_space)
        omnidist.sync_params(agent)
        self._optimizer = torch.optim.Adam(agent.parameters(), self._args.lr, eps=1e-5, fused=True)
        names = "avg_grads", "dist_statistics_scalar", "dist_avg"
        timed = map(self._timed, self._collectives())
        self._library = SimpleNamespace(**dict(zip(names, timed, strict=True)))

    def update(self) -> int:
        """Collect a batch and train on it. Return this rank's steps."""
        seen, _ = self._collector.collect(self._agent, HORIZON)
        batch = ppo.make_batch(self._agent, seen, self._args)
        vars(ppo)["omnidist"] = self._library
        try:
            ppo.update(self._agent, self._optimizer, batch, self._args)
        finally:
            vars(ppo)["omnidist"] = omnidist
        return len(batch[0])

    def state(self) -> dict[str, Any]:
        return {"agent": self._agent, "optimizer": self._optimizer}

    def check(self) -> None:
        """Check that the ranks' parameters are equal, which shows that the backend did average."""
        if self.backend != CEILING:
            flat = nn.utils.parameters_to_vector(self._agent.parameters())
            torch.testing.assert_close(omnidist.dist_min(flat), omnidist.dist_max(flat))

    def _collectives(self) -> list[Callable[..., object]]:
        if self.backend == "omnidist":
            return [omnidist.avg_grads, omnidist.dist_statistics_scalar, omnidist.dist_avg]
        if self.backend == CEILING or omnidist.world_size() == 1:  # as a careful user would
            return [lambda *_, weight: None, lambda x: (x.mean(), x.std()), lambda x, weight: x]
        mean, statistics = alternatives.gloo_mean, alternatives.gloo_statistics
        if self.backend == "MPI":
            mean, statistics = alternatives.mpi_mean, alternatives.mpi_statistics
            average = alternatives.fused(self._agent, "mpi")
        elif self.backend == "DistributedDataParallel":
            average = self._wrap_in_ddp()
        else:
            average = alternatives.gloo_per_parameter(self._agent)
        return [
            lambda parameters, weight: average(),
            lambda x: statistics(x.numpy(), with_min_and_max=False),
            lambda x, weight: mean(x.item()),
        ]

    def _wrap_in_ddp(self) -> Callable[[], None]:
        """Wrap the agent in DDP, and return a function that adds its time to `in_collectives`.

        DDP averages inside `backward`, so that time is counted from the last gradient.
        """
        agent, attributes = self._agent, vars(self._agent)
        attributes["forward"] = unwrapped = agent.log_prob_and_entropy
        del agent.obs_stats, agent.return_stats  # Unused, but DDP would broadcast their buffers.
        attributes["normalize"] = lambda obs: obs
        wrapped = DistributedDataParallel(agent)
        attributes["log_prob_and_entropy"] = lambda *inputs: (
            wrapped(*inputs) if torch.is_grad_enabled() else unwrapped(*inputs)
        )
        last_gradient = 0.0

        def record_time(_: Tensor) -> None:
            nonlocal last_gradient
            last_gradient = time.perf_counter()

        def count() -> None:
            self.in_collectives += time.perf_counter() - last_gradient

        for network in agent.actor, agent.critic:
            next(network.parameters()).register_post_accumulate_grad_hook(record_time)
        return count

    def _timed(self, function: Callable[..., object]) -> Callable[..., object]:
        def timed(*args: object, **kwargs: object) -> object:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.in_collectives += time.perf_counter() - start
            return result

        return timed
