"""PPO for continuous actions in the style of CleanRL: one file, one process, and no omnidist.

    python examples/plain_ppo.py --env Hopper-v5

docs/tutorial.md ports it step by step. It prints one CSV row for each update.
"""

import argparse
import math
from collections import deque
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="Hopper-v5")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--updates", type=int, default=50)
parser.add_argument("--num-envs", type=int, default=16)
parser.add_argument("--horizon", type=int, default=256, help="per environment and update")
args = parser.parse_args()
GAMMA, GAE_LAMBDA, CLIP, EPOCHS, MINIBATCHES, LR = 0.99, 0.95, 0.2, 10, 8, 3e-4


def make_env() -> gym.Env[Any, Any]:
    env: gym.Env[Any, Any] = gym.wrappers.RecordEpisodeStatistics(gym.make(args.env))
    env = gym.wrappers.NormalizeObservation(gym.wrappers.ClipAction(env))
    return gym.wrappers.NormalizeReward(env, gamma=GAMMA)


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.actor, self.critic = mlp(inputs, outputs), mlp(inputs, 1)
        self.log_std = nn.Parameter(torch.zeros(outputs))

    def policy(self, obs: Tensor) -> Normal:
        return Normal(self.actor(obs), self.log_std.exp(), validate_args=False)


torch.manual_seed(args.seed)
env_seed, num_envs = args.seed, args.num_envs
mode = gym.vector.AutoresetMode.SAME_STEP
envs: Any = gym.vector.SyncVectorEnv([make_env] * num_envs, autoreset_mode=mode)
next_obs = envs.reset(seed=env_seed)[0]
agent = Agent(envs.single_observation_space.shape[0], envs.single_action_space.shape[0])
optimizer = torch.optim.Adam(agent.parameters(), LR, eps=1e-5, fused=True)
recent: deque[float] = deque(maxlen=100)
print("steps,return_100")

for update in range(args.updates):
    steps, returns = [], []
    for _ in range(args.horizon):
        obs = torch.tensor(next_obs, dtype=torch.float32)
        with torch.no_grad():
            action = agent.policy(obs).sample()
        next_obs, reward, terminated, truncated, info = envs.step(action.numpy())
        ended = terminated | truncated
        steps.append((obs, action, torch.tensor(reward).float(), torch.tensor(ended)))
        returns += [info["final_info"]["episode"]["r"][i] for i in np.flatnonzero(ended)]
    obs, actions, rewards, ends = map(torch.stack, zip(*steps, strict=True))

    with torch.no_grad():
        last_obs = torch.tensor(next_obs, dtype=torch.float32)
        values = agent.critic(torch.cat([obs, last_obs[None]])).squeeze(-1)
        advantages = rewards + GAMMA * values[1:] * ~ends - values[:-1]
        for t in reversed(range(args.horizon - 1)):
            advantages[t] += GAMMA * GAE_LAMBDA * ~ends[t] * advantages[t + 1]
        log_probs = agent.policy(obs).log_prob(actions).sum(-1)
    batch = [x.flatten(0, 1) for x in (obs, actions, log_probs, advantages, values[:-1])]

    optimizer.param_groups[0]["lr"] = LR * (1 - update / args.updates)
    for _ in range(EPOCHS):
        for chosen in torch.randperm(len(batch[0])).tensor_split(MINIBATCHES):
            obs, actions, log_probs, advantages, values = (x[chosen] for x in batch)
            value_loss = (agent.critic(obs).squeeze(-1) - (values + advantages)).square().mean()
            mean, std = advantages.mean(), advantages.std(correction=0)
            advantages = (advantages - mean) / (std + 1e-8)
            ratio = (agent.policy(obs).log_prob(actions).sum(-1) - log_probs).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            optimizer.zero_grad()
            (0.25 * value_loss - gain.mean()).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5, foreach=True)
            optimizer.step()

    recent.extend(returns)
    score = fmean(recent) if recent else math.nan
    print(f"{(update + 1) * args.horizon * args.num_envs},{score}", flush=True)

envs.close()
