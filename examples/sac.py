"""Soft actor-critic: actors fill the learner's replay buffer, at a set ratio of updates to steps.

    python examples/sac.py --parallel 3

Rank 0 learns and all other ranks act. A lone process alternates between the two. The learner reads
new steps from the queue only after it has made the updates for the earlier ones, and an actor waits
while its part of the queue is full. So --ratio holds for any number and speed of actors.
"""

import argparse
import copy
import csv
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import omnidist

GAMMA, TARGET_RATE = 0.99, 0.01


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parallel", type=int, default=1, help="number of ranks: the learner and its actors")
    add("--seed", type=int, default=1)
    add("--env", default="Pendulum-v1", help="a Gymnasium id; bounded continuous actions")
    add("--steps", type=int, default=20_000, help="environment steps, of all actors together")
    add("--csv", type=Path, default=Path("runs/sac.csv"))
    add("--checkpoint", type=Path, help="save here, and resume from here if the file exists")
    add("--job-restarts", type=int, default=0, help="how often to start again after a failure")
    add("--ratio", type=float, default=0.5, help="updates for each step after the warm-up")
    add("--warm-up", type=int, default=1000, help="steps before the first update")
    add("--chunk", type=int, default=50, help="steps that an actor sends at a time")
    add("--capacity", type=int, default=100_000, help="steps in the replay buffer")
    add("--batch", type=int, default=128)
    add("--hidden", type=int, default=128, help="the width of the networks")
    add("--lr", type=float, default=1e-3)
    add("--eval-episodes", type=int, default=100, help="for the final policy, without noise")
    args = parser.parse_args()
    if min(args.steps, args.ratio, args.chunk, args.batch, args.hidden, args.eval_episodes) <= 0:
        parser.error("--steps, --ratio, --chunk, --batch, --hidden and --eval-episodes must be > 0")
    if args.capacity < args.chunk:
        parser.error("--capacity must be at least --chunk")
    with gym.make(args.env) as env:
        space = env.action_space
    if not (isinstance(space, gym.spaces.Box) and len(space.shape) == 1 and space.is_bounded()):
        parser.error(f"needs a bounded vector of actions, and {args.env} has {space}")
    return args


def make_env(name: str) -> gym.Env[Any, Any]:
    """Make an environment with flat observations, and actions from -1 to 1."""
    env: gym.Env[Any, Any] = gym.wrappers.FlattenObservation(gym.make(name))
    env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    return gym.wrappers.RecordEpisodeStatistics(env)


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


class Policy(nn.Module):
    """A Gaussian policy, squashed by tanh."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.network = mlp(inputs, hidden, 2 * outputs)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Return sampled actions and their log-probabilities, both differentiable."""
        mean, log_std = self.network(obs).chunk(2, -1)
        log_std, noise = log_std.clamp(-20, 2), torch.randn_like(mean)
        raw = mean + log_std.exp() * noise
        log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        log_slope = 2 * (math.log(2) - raw - nn.functional.softplus(-2 * raw))  # log tanh'(raw)
        return raw.tanh(), (log_density - log_slope).sum(-1, keepdim=True)


class Chunk(NamedTuple):
    rows: Tensor  # For each step: observation, action, reward, next observation, discount.
    returns: list[float]  # The returns of the episodes that ended in this chunk.


@torch.no_grad()
def act(
    policy: Policy, params: omnidist.PublishedParams, env: gym.Env[Any, Any], seed: int, size: int
) -> Iterator[Chunk]:
    """Yield chunks forever, each from the newest policy. Act randomly until it has been trained."""
    obs, _ = env.reset(seed=seed)
    while True:
        params.refresh(at_least=1)
        rows, returns = [], []
        for _ in range(size):
            if params.extra:  # The learner's number of updates.
                action = policy(torch.from_numpy(obs).float())[0].numpy()
            else:
                action = (2 * torch.rand(policy.outputs) - 1).numpy()
            next_obs, reward, terminated, truncated, info = env.step(action)
            # Bootstrap from the next value after a time limit, but not after a termination.
            rows.append([*obs, *action, reward, *next_obs, 0 if terminated else GAMMA])
            obs = next_obs
            if terminated or truncated:
                returns.append(float(info["episode"]["r"]))
                obs, _ = env.reset()
        yield Chunk(torch.tensor(rows, dtype=torch.float32), returns)


class Learner:
    """The state that only rank 0 has: the replay buffer, twin critics and the temperature."""

    def __init__(self, policy: Policy, args: argparse.Namespace) -> None:
        self.policy, self.batch = policy, args.batch
        self.widths = [policy.inputs, policy.outputs, 1, policy.inputs, 1]
        self.buffer = torch.zeros(args.capacity, sum(self.widths))
        self.steps = self.updates = 0
        inputs = policy.inputs + policy.outputs
        self.critics = nn.ModuleList(mlp(inputs, args.hidden, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.tuned = [*policy.parameters(), self.log_alpha]
        self.policy_optimizer = torch.optim.Adam(self.tuned, args.lr, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.lr, fused=True)

    def add(self, rows: Tensor) -> None:
        self.buffer[(self.steps + torch.arange(len(rows))) % len(self.buffer)] = rows
        self.steps += len(rows)

    def update(self) -> None:
        def values(critics: nn.ModuleList, obs: Tensor, actions: Tensor) -> Tensor:
            both = torch.cat([obs, actions], 1)
            return torch.cat([critic(both) for critic in critics], 1)

        chosen = torch.randint(min(self.steps, len(self.buffer)), (self.batch,))
        obs, actions, rewards, next_obs, discounts = self.buffer[chosen].split(self.widths, 1)
        with torch.no_grad():
            alpha = self.log_alpha.exp()
            next_actions, log_probs = self.policy(next_obs)
            future = values(self.targets, next_obs, next_actions).amin(1, keepdim=True)
            wanted = rewards + discounts * (future - alpha * log_probs)
        self.critic_optimizer.zero_grad()
        (values(self.critics, obs, actions) - wanted).square().mean().backward()
        self.critic_optimizer.step()

        actions, log_probs = self.policy(obs)
        loss = alpha * log_probs - values(self.critics, obs, actions).amin(1, keepdim=True)
        # The temperature steers the entropy towards -1 for each dimension of the action.
        loss = loss - self.log_alpha * (log_probs.detach() - self.policy.outputs)
        self.policy_optimizer.zero_grad()
        loss.mean().backward(inputs=self.tuned)
        self.policy_optimizer.step()

        with torch.no_grad():
            for slow, fast in zip(
                self.targets.parameters(), self.critics.parameters(), strict=True
            ):
                slow.lerp_(fast, TARGET_RATE)
        self.updates += 1


def learn(
    policy: Policy,
    params: omnidist.PublishedParams,
    chunks: Iterable[Chunk],
    args: argparse.Namespace,
) -> None:
    learner = Learner(policy, args)
    recent: deque[float] = deque(maxlen=10)
    rows: list[tuple[int, int, float, float]] = []
    rounds: Iterable[int] = takewhile(lambda _: learner.steps < args.steps, count(1))
    if args.checkpoint:
        state = {
            "policy": policy,
            "critics": [learner.critics, learner.targets],
            "optimizers": [learner.policy_optimizer, learner.critic_optimizer],
            "log_alpha": learner.log_alpha,
            "buffer": learner.buffer,
            "logs": [rows, recent],
        }
        rounds = omnidist.resumable(args.checkpoint, rounds, state)
    learner.steps, learner.updates = rows[-1][:2] if rows else (0, 0)
    params.publish(learner.updates)  # The actors wait for this, which may come from the checkpoint.

    args.csv.parent.mkdir(parents=True, exist_ok=True)
    with args.csv.open("w", buffering=1, newline="") as file:
        log = csv.writer(file)
        log.writerows([("steps", "updates", "return_10", "temperature"), *rows])
        for number, chunk in zip(rounds, chunks, strict=False):
            learner.add(chunk.rows[: args.steps - learner.steps])
            while learner.updates + 1 <= args.ratio * (learner.steps - args.warm_up):
                learner.update()
            params.publish(learner.updates)

            recent.extend(chunk.returns)
            score = fmean(recent) if recent else math.nan
            rows.append((learner.steps, learner.updates, score, learner.log_alpha.exp().item()))
            log.writerow(rows[-1])
            if number % 20 == 0:
                print(f"{learner.steps:7,} steps, {learner.updates:7,} updates: return {score:.1f}")


@torch.no_grad()
def evaluate(policy: Policy, env: gym.Env[Any, Any], seed: int) -> float:
    """Play one episode with the policy's mean actions, and return its total reward."""
    obs, info = env.reset(seed=seed)
    while "episode" not in info:
        mean, _ = policy.network(torch.from_numpy(obs).float()).chunk(2)
        obs, _, _, _, info = env.step(mean.tanh().numpy())
    return float(info["episode"]["r"])


def main() -> None:
    args = parse_arguments()
    if omnidist.fork(args.parallel, max_restarts=args.job_restarts):
        sys.exit()

    env_seed = omnidist.seed_all(args.seed)
    env = make_env(args.env)
    inputs, outputs = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
    policy = Policy(inputs, args.hidden, outputs)
    params = omnidist.PublishedParams(policy, src=0)
    queue = omnidist.Queue(dst=0, depth=2)
    own_chunks = act(policy, params, env, env_seed, args.chunk)
    if args.checkpoint:
        omnidist.should_stop()  # After this call SIGTERM kills no actor, so the learner can save.

    with params, queue:
        if omnidist.is_master():
            chunks = queue if omnidist.world_size() > 1 else own_chunks
            with omnidist.alone():  # The actors take no part in the checkpoints.
                learn(policy, params, chunks, args)
        else:
            while queue.put(next(own_chunks)):  # False once the learner has closed the queue.
                pass

    if omnidist.is_master():
        score = fmean(evaluate(policy, env, seed) for seed in range(args.eval_episodes))
        print(
            f"The final policy on {args.env}: mean return {score:.1f} over "
            f"{args.eval_episodes} episodes. The log is {args.csv}."
        )
    env.close()


if __name__ == "__main__":
    main()
