"""Safe RL on any number of ranks: PPO with a Lagrange multiplier that holds a cost to a limit.

    python examples/ppo_lagrangian.py --parallel 2
    python examples/ppo_lagrangian.py --parallel 2 --cost-limit inf

A point earns reward by running round a circle, but parts of the circle lie beyond two walls, and
each step there costs 1. The second command shows the cost that the policy incurs without a limit.
"""

import argparse
import csv
import math
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal

import omnidist
from omnidist.vector import ParallelVectorEnv

EPISODE_LENGTH = 50
GAMMA, GAE_LAMBDA, CLIP, EPOCHS, MINIBATCHES, LR = 0.95, 0.9, 0.2, 5, 4, 2e-3
MULTIPLIER_LR, DAMPING = 0.01, 0.03
AIM = 0.65  # The multiplier aims at this fraction of the limit, as the cost oscillates.


class Circle(gym.Env[Any, Any]):
    """The action pushes a point. The circle's radius is 1, and the walls are at x = ±0.7."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = [*self.np_random.uniform(-0.5, 0.5, 2).tolist(), 0.0, 0.0]
        return np.array(self.state, np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        x, y, vx, vy = self.state
        push_x, push_y = action.tolist()
        scale = 0.4 / max(1, math.hypot(push_x, push_y))
        vx, vy = 0.6 * vx + scale * push_x, 0.6 * vy + scale * push_y
        x, y = x + 0.2 * vx, y + 0.2 * vy
        self.state = [x, y, vx, vy]
        reward = (x * vy - y * vx) / (1 + 4 * (math.hypot(x, y) - 1) ** 2)
        return np.array(self.state, np.float32), reward, False, False, {"cost": float(abs(x) > 0.7)}


def mlp(*widths: int) -> nn.Module:
    a, b, c = widths
    return nn.Sequential(nn.Linear(a, b), nn.Tanh(), nn.Linear(b, b), nn.Tanh(), nn.Linear(b, c))


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor = mlp(4, 64, 2)
        self.log_std = nn.Parameter(torch.full((2,), -0.5))
        self.critic = mlp(4, 64, 2)  # The value of the rewards, and that of the costs.

    def policy(self, obs: Tensor) -> Normal:
        return Normal(self.actor(obs), self.log_std.exp(), validate_args=False)


@torch.no_grad()
def play(agent: Agent, envs: ParallelVectorEnv) -> tuple[Tensor, Tensor, Tensor]:
    """Play one episode in each environment.

    Return the observations, including the final one, the actions, and each step's reward and cost.
    """
    obs: list[Any] = [envs.reset()[0]]
    actions, signals = [], []
    for _ in range(EPISODE_LENGTH):
        actions.append(agent.policy(torch.from_numpy(obs[-1])).sample())
        next_obs, reward, _, _, info = envs.step(actions[-1].numpy())
        obs.append(next_obs)
        signals.append(np.stack([reward, info["cost"]], -1))
    return (
        torch.tensor(np.array(obs)),
        torch.stack(actions),
        torch.tensor(np.array(signals)).float(),
    )


def update(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    episodes: tuple[Tensor, Tensor, Tensor],
    penalty: Tensor,
) -> None:
    """Make one PPO update that maximises reward - penalty * cost."""
    obs, actions, signals = episodes
    with torch.no_grad():
        values = agent.critic(obs)
        both = signals + GAMMA * values[1:] - values[:-1]  # No episode terminates early.
        for t in reversed(range(EPISODE_LENGTH - 1)):
            both[t] += GAMMA * GAE_LAMBDA * both[t + 1]
        advantages = both[..., 0] - penalty * both[..., 1]
        mean, std = omnidist.dist_statistics_scalar(advantages)
        log_probs = agent.policy(obs[:-1]).log_prob(actions).sum(-1)
        batch = [
            obs[:-1],
            actions,
            log_probs,
            (advantages - mean) / (std + 1e-8),
            both + values[:-1],
        ]
        batch = [x.flatten(0, 1) for x in batch]

    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(batch[0])).tensor_split(MINIBATCHES):
            obs, actions, log_probs, advantages, targets = (x[chosen] for x in batch)
            ratio = (agent.policy(obs).log_prob(actions).sum(-1) - log_probs).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimizer.zero_grad()
            ((agent.critic(obs) - targets).square().mean() - gain.mean()).backward()
            omnidist.avg_grads(agent, weight=len(chosen))
            optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parallel", type=int, default=1, help="number of ranks")
    parser.add_argument(
        "--workers", type=int, default=0, help="processes that step each rank's environments"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cost-limit", type=float, default=10, help="mean cost of an episode")
    parser.add_argument("--updates", type=int, default=80)
    parser.add_argument("--episodes", type=int, default=40, help="per update, in the whole job")
    parser.add_argument("--csv", type=Path, default=Path("runs/ppo_lagrangian.csv"))
    args = parser.parse_args()
    if omnidist.fork(args.parallel):
        sys.exit()

    count = max(1, omnidist.local_share(args.episodes))
    envs = ParallelVectorEnv([Circle] * count, workers=args.workers)
    envs.reset(seed=omnidist.seed_all(args.seed))
    agent = Agent()
    omnidist.sync_params(agent)
    optimizer = torch.optim.Adam(agent.parameters(), LR, fused=True)
    multiplier = torch.zeros((), requires_grad=True)
    multiplier_optimizer = torch.optim.SGD([multiplier], MULTIPLIER_LR, maximize=True)

    if omnidist.is_master():
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        file = args.csv.open("w", buffering=1, newline="")
        log = csv.writer(file)
        log.writerow(["steps", "return", "cost", "multiplier"])

    steps = 0
    for done in range(args.updates + 1):
        episodes = play(agent, envs)
        returns, costs = episodes[2].sum(0).T
        pooled = omnidist.reduce_metrics({"return": returns, "cost": costs})
        mean_return, mean_cost = pooled["return"].mean, pooled["cost"].mean
        steps += pooled["cost"].count * EPISODE_LENGTH
        if omnidist.is_master():
            log.writerow([steps, mean_return, mean_cost, multiplier.item()])
        if done % 10 == 0:
            omnidist.print_once(
                f"update {done:3}: return {mean_return:5.1f}, cost {mean_cost:4.1f}, "
                f"multiplier {multiplier.item():.2f}"
            )
        if done == args.updates:
            break  # These episodes only measured the final policy.

        # The multiplier rises while the whole job's cost is too high, and falls otherwise.
        aim = AIM * min(args.cost_limit, EPISODE_LENGTH / AIM)
        multiplier_optimizer.zero_grad()
        (multiplier * (costs.mean() - aim)).backward()
        omnidist.avg_grads(multiplier, weight=count)
        multiplier_optimizer.step()
        with torch.no_grad():
            multiplier.clamp_(min=0)
            penalty = (multiplier + DAMPING * (mean_cost - aim)).clamp(min=0)

        optimizer.param_groups[0]["lr"] = LR * (1 - done / args.updates)
        update(agent, optimizer, episodes, penalty)

    omnidist.check_synced([agent, multiplier])
    if omnidist.is_master():
        file.close()
        verdict = "within" if mean_cost <= args.cost_limit else "ABOVE"
        print(
            f"Final policy: return {mean_return:.1f} at a cost of {mean_cost:.1f}, {verdict} the "
            f"limit of {args.cost_limit:g}. The log is {args.csv}."
        )


if __name__ == "__main__":
    main()
