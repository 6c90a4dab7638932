"""Double DQN on several ranks that average their parameters periodically (local SGD).

    python examples/local_sgd.py --parallel 2

Each rank has its own environment, replay buffer and optimizer, and trains independently for
--period steps. Then avg_params averages the networks. No gradient and no transition leaves a rank,
which suits a slow connection between hosts, or environments of uneven speed.
"""

import argparse
import copy
import csv
import random
import sys
from collections import deque
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

import omnidist

GAMMA, LOOKAHEAD, LR, TARGET_RATE = 0.99, 5, 1e-3, 0.02
CAPACITY, BATCH, WARM_UP, TRAIN_EVERY = 100_000, 128, 500, 4


class ReplayBuffer:
    """Transitions that span LOOKAHEAD steps, or fewer at the end of an episode."""

    def __init__(self, width: int) -> None:
        self.widths = [width, 1, 1, width, 1]
        self.rows = torch.empty(CAPACITY, sum(self.widths))
        self.added = 0
        self.open: deque[tuple[Any, int, float]] = deque()

    def add(
        self, obs: Any, action: int, reward: float, next_obs: Any, terminated: bool, ended: bool
    ) -> None:
        self.open.append((obs, action, reward))
        while len(self.open) >= (1 if ended else LOOKAHEAD):
            gain = sum(GAMMA**i * step[2] for i, step in enumerate(self.open))
            # Bootstrap from the next value after a time limit, but not after a termination.
            discount = 0 if terminated else GAMMA ** len(self.open)
            obs, action, _ = self.open.popleft()
            self.rows.numpy()[self.added % CAPACITY] = [*obs, action, gain, *next_obs, discount]
            self.added += 1

    def sample(self) -> list[Tensor]:
        chosen = torch.randint(min(self.added, CAPACITY), (BATCH,))
        return list(self.rows[chosen].split(self.widths, 1))


def learn(
    q: nn.Module, target: nn.Module, optimizer: torch.optim.Optimizer, batch: list[Tensor]
) -> None:
    obs, actions, gains, next_obs, discounts = batch
    with torch.no_grad():
        best = q(next_obs).argmax(1, keepdim=True)
        wanted = gains + discounts * target(next_obs).gather(1, best)
    optimizer.zero_grad()
    nn.functional.mse_loss(q(obs).gather(1, actions.long()), wanted).backward()
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), q.parameters(), strict=True):
            slow.lerp_(fast, TARGET_RATE)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parallel", type=int, default=1, help="number of ranks")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--env", default="CartPole-v1", help="a Gymnasium id; discrete actions")
    parser.add_argument("--rounds", type=int, default=100, help="how often the ranks average")
    parser.add_argument("--period", type=int, default=200, help="a rank's steps in one round")
    parser.add_argument("--csv", type=Path, default=Path("runs/local_sgd.csv"))
    args = parser.parse_args()
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(args.env))
    if not isinstance(env.action_space, gym.spaces.Discrete):
        parser.error(f"DQN needs discrete actions, and {args.env} has {env.action_space}")
    if omnidist.fork(args.parallel):
        sys.exit()

    obs, _ = env.reset(seed=omnidist.seed_all(args.seed))
    choices = int(env.action_space.n)
    q = nn.Sequential(
        nn.Linear(len(obs), 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, choices)
    )
    omnidist.sync_params(q)  # An average of unrelated networks would mean nothing.
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), LR, fused=True)
    buffer = ReplayBuffer(len(obs))

    if omnidist.is_master():
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        file = args.csv.open("w", buffering=1, newline="")
        log = csv.writer(file)
        log.writerow(["steps", "episodes", "return", "return_20"])

    recent: deque[float] = deque(maxlen=20)  # The latest returns, from all ranks.
    for done in range(args.rounds):
        optimizer.param_groups[0]["lr"] = LR * (1 - done / args.rounds)
        exploration = max(0.02, 1 - 5 * done / args.rounds)
        returns = []
        for step in range(done * args.period, (done + 1) * args.period):
            if random.random() < exploration:
                action = random.randrange(choices)
            else:
                with torch.no_grad():
                    action = int(q(torch.from_numpy(obs).float()).argmax())
            next_obs, reward, terminated, truncated, info = env.step(action)
            buffer.add(obs, action, float(reward), next_obs, terminated, terminated or truncated)
            obs = next_obs
            if terminated or truncated:
                returns.append(float(info["episode"]["r"]))
                obs, _ = env.reset()
            # This loop has no collective, so it may branch on this rank's own data.
            if buffer.added >= WARM_UP and step % TRAIN_EVERY == 0:
                learn(q, target, optimizer, buffer.sample())

        omnidist.avg_params([q, target])

        pooled = omnidist.dist_cat(returns).double()
        recent.extend(pooled.tolist())
        if omnidist.is_master():
            steps = (done + 1) * args.period * omnidist.world_size()
            smooth = torch.tensor(recent).mean().item()
            log.writerow([steps, len(pooled), pooled.mean().item(), smooth])
            if (done + 1) % 10 == 0:
                print(f"round {done + 1:3}: {steps:6,} steps, return {smooth:6.1f}")

    omnidist.check_synced([q, target])
    env.close()
    if omnidist.is_master():
        file.close()
        print(f"The log is {args.csv}.")


if __name__ == "__main__":
    main()
