"""TRPO on any number of ranks, for discrete or continuous actions.

    python examples/trpo.py --parallel 2
    python examples/trpo.py --parallel 2 --env InvertedPendulum-v5

The policy has no optimizer. Its gradient and each Fisher-vector product are averaged with
avg_tensor, and the line search uses only averages. Averages are identical on every rank, so all
ranks take the same branches and the same step, and the parameters need not be sent after a step.
"""

import argparse
import csv
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal, kl_divergence
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import omnidist
from omnidist.vector import ParallelVectorEnv

GAMMA, GAE_LAMBDA, DAMPING = 0.99, 0.95, 0.1
CG_STEPS, BACKTRACKS, CRITIC_STEPS = 10, 10, 30


def mlp(*widths: int) -> nn.Module:
    a, b, c = widths
    return nn.Sequential(nn.Linear(a, b), nn.Tanh(), nn.Linear(b, b), nn.Tanh(), nn.Linear(b, c))


class Policy(nn.Module):
    def __init__(self, inputs: int, actions: gym.Space[Any]) -> None:
        super().__init__()
        outputs = gym.spaces.flatdim(actions)
        self.net = mlp(inputs, 64, outputs)
        self.discrete = isinstance(actions, gym.spaces.Discrete)
        if not self.discrete:
            self.log_std = nn.Parameter(torch.full((outputs,), -0.5))

    def forward(self, obs: Tensor) -> Distribution:
        if self.discrete:
            return Categorical(logits=self.net(obs))
        return Independent(Normal(self.net(obs), self.log_std.exp()), 1)


@torch.no_grad()
def collect(
    policy: Policy, envs: gym.vector.VectorEnv[Any, Any, Any], obs: Any, horizon: int
) -> tuple[list[Tensor], Any, list[float]]:
    """Return transitions by time and environment, the next observations, and episode returns."""
    steps, returns = [], []
    for _ in range(horizon):
        action = policy(torch.from_numpy(obs).float()).sample().numpy()
        following, reward, terminated, truncated, info = envs.step(action)
        ended, next_obs = terminated | truncated, following.copy()
        for i in ended.nonzero()[0]:
            next_obs[i] = info["final_obs"][i]  # `following` already shows the next episode.
            returns.append(float(info["final_info"]["episode"]["r"][i]))
        steps.append((obs, action, reward, next_obs, terminated, ended))
        obs = following
    columns = (torch.from_numpy(np.array(column)) for column in zip(*steps, strict=True))
    return [c.float() if c.is_floating_point() else c for c in columns], obs, returns


def conjugate_gradient(product: Callable[[Tensor], Tensor], b: Tensor) -> Tensor:
    """Solve product(x) = b approximately."""
    x, residual, direction = torch.zeros_like(b), b, b
    for _ in range(CG_STEPS):
        error = residual @ residual
        if error < 1e-10:
            break
        image = product(direction)
        length = error / (direction @ image)
        x, residual = x + length * direction, residual - length * image
        direction = residual + (residual @ residual) / error * direction
    return x


def improve(
    policy: Policy, obs: Tensor, actions: Tensor, advantages: Tensor, max_kl: float
) -> float:
    """Take one natural gradient step on all ranks' samples, and return its KL divergence."""
    parameters, weight = list(policy.parameters()), advantages.numel()
    with torch.no_grad():
        old = policy(obs)
        old_log_probs = old.log_prob(actions)

    def gain_and_kl() -> tuple[Tensor, Tensor]:
        new = policy(obs)
        ratio = (new.log_prob(actions) - old_log_probs).exp()
        return ((ratio - 1) * advantages).mean(), kl_divergence(old, new).mean()

    def gradient(of: Tensor, create_graph: bool = False) -> Tensor:
        parts = torch.autograd.grad(of, parameters, retain_graph=True, create_graph=create_graph)
        return torch.cat([part.flatten() for part in parts])

    gain, kl = gain_and_kl()
    gain_gradient, kl_gradient = gradient(gain), gradient(kl, create_graph=True)
    omnidist.avg_tensor(gain_gradient, weight)

    def fisher_times(vector: Tensor) -> Tensor:
        product = gradient(kl_gradient @ vector)
        omnidist.avg_tensor(product, weight)
        return product + DAMPING * vector

    direction = conjugate_gradient(fisher_times, gain_gradient)
    step = direction * (2 * max_kl / (direction @ fisher_times(direction) + 1e-8)).sqrt()

    with torch.no_grad():
        start = parameters_to_vector(parameters)
        for backtracks in range(BACKTRACKS):
            vector_to_parameters(start + 0.8**backtracks * step, parameters)
            gain, kl = omnidist.dist_avg(torch.stack(gain_and_kl()), weight)
            if gain > 0 and kl <= max_kl:
                return float(kl)
        vector_to_parameters(start, parameters)
    return 0.0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parallel", type=int, default=1, help="number of ranks")
    parser.add_argument(
        "--workers", type=int, default=0, help="processes that step each rank's environments"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--env", default="CartPole-v1", help="a Gymnasium id")
    parser.add_argument("--updates", type=int, default=25)
    parser.add_argument("--num-envs", type=int, default=16, help="in the whole job")
    parser.add_argument("--horizon", type=int, default=200, help="per environment and update")
    parser.add_argument("--max-kl", type=float, default=0.01)
    parser.add_argument("--csv", type=Path, default=Path("runs/trpo.csv"))
    args = parser.parse_args()
    if omnidist.fork(args.parallel):
        sys.exit()

    def make_env() -> gym.Env[Any, Any]:
        env = gym.wrappers.RecordEpisodeStatistics(gym.make(args.env))
        return gym.wrappers.ClipAction(env) if isinstance(env.action_space, gym.spaces.Box) else env

    # With the default autoreset mode, each reset would add a step that is not a transition.
    envs = ParallelVectorEnv(
        [make_env] * max(1, omnidist.local_share(args.num_envs)),
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
        workers=args.workers,
    )
    current: Any = envs.reset(seed=omnidist.seed_all(args.seed))[0]
    Distribution.set_default_validate_args(False)  # The checks cost more than the network.
    inputs = gym.spaces.flatdim(envs.single_observation_space)
    policy, critic = Policy(inputs, envs.single_action_space), mlp(inputs, 64, 1)
    omnidist.sync_params([policy, critic])
    optimizer = torch.optim.Adam(critic.parameters(), 3e-3, fused=True)

    if omnidist.is_master():
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        file = args.csv.open("w", buffering=1, newline="")
        log = csv.writer(file)
        log.writerow(["steps", "episodes", "return", "kl"])

    steps = 0
    for update in range(1, args.updates + 1):
        transitions, current, returns = collect(policy, envs, current, args.horizon)
        obs, actions, rewards, next_obs, terminated, ended = transitions
        with torch.no_grad():
            values, next_values = critic(obs).squeeze(-1), critic(next_obs).squeeze(-1)
        # Bootstrap from the next value after a time limit, but not after a termination.
        # The factor 1 - GAMMA keeps values as small as rewards, so a new critic can fit them.
        advantages = (1 - GAMMA) * rewards + GAMMA * next_values * ~terminated - values
        for t in reversed(range(args.horizon - 1)):
            advantages[t] += GAMMA * GAE_LAMBDA * ~ended[t] * advantages[t + 1]

        mean, std = omnidist.dist_statistics_scalar(advantages)
        kl = improve(policy, obs, actions, (advantages - mean) / (std + 1e-8), args.max_kl)

        obs, targets = obs.flatten(0, 1), (values + advantages).flatten()
        for _ in range(CRITIC_STEPS):
            chosen = torch.randint(len(obs), (len(obs) // 8 + 1,))
            optimizer.zero_grad()
            (critic(obs[chosen]).squeeze(-1) - targets[chosen]).square().mean().backward()
            omnidist.avg_grads(critic, weight=len(chosen))
            optimizer.step()

        steps += int(omnidist.dist_sum(len(obs)))
        pooled = omnidist.reduce_metrics({"return": returns})["return"]
        if omnidist.is_master():
            log.writerow([steps, pooled.count, pooled.mean, kl])
            print(f"update {update:3}: {steps:7,} steps, return {pooled.mean:6.1f}, KL {kl:.4f}")

    omnidist.check_synced([policy, critic])
    envs.close()
    if omnidist.is_master():
        file.close()
        print(f"The log is {args.csv}.")


if __name__ == "__main__":
    main()
