"""Population-based training of actor-critic agents, each trained by a team of ranks.

    python examples/pbt.py --parallel 4
    python examples/pbt.py --parallel 8 --teams 4

The teams begin with learning rates that span a factor of a thousand. After each round, each of the
weakest teams copies the parameters, optimizer state and settings of one of the strongest, and
perturbs the settings. A lone process is a single team, and copies nothing.
"""

import argparse
import csv
import math
import random
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import omnidist
from omnidist.vector import ParallelVectorEnv

GAMMA, GAE_LAMBDA, HORIZON, REWARD_SCALE = 0.99, 0.95, 16, 0.1
FACTORS = (0.8, 1.25)  # A copied setting is multiplied by one of these.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parallel", type=int, default=1, help="number of ranks, in all teams together")
    add("--teams", type=int, default=4, help="reduced to the number of ranks if above it")
    add("--workers", type=int, default=0, help="processes that step each rank's environments")
    add("--seed", type=int, default=1)
    add("--env", default="CartPole-v1", help="a Gymnasium id; discrete actions")
    add("--csv", type=Path, default=Path("runs/pbt.csv"))
    add("--rounds", type=int, default=12)
    add("--updates", type=int, default=40, help="updates of each team in one round")
    add("--num-envs", type=int, default=16, help="per team; each rank gets at least one")
    add("--replace", type=float, default=0.25, help="the share of teams that count as weak")
    args = parser.parse_args()
    if min(args.teams, args.rounds, args.updates, args.num_envs) < 1:
        parser.error("--teams, --rounds, --updates and --num-envs must be at least 1")
    if not 0 <= args.replace <= 0.5:
        parser.error("--replace must be between 0 and 0.5")
    with gym.make(args.env) as env:
        if not isinstance(env.action_space, gym.spaces.Discrete):
            parser.error(f"needs discrete actions, and {args.env} has {env.action_space}")
    return args


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Member:
    """One agent of the population: A2C with GAE. All ranks of its team call these methods."""

    def __init__(self, args: argparse.Namespace, settings: dict[str, float], seed: int) -> None:
        count = omnidist.local_share(max(args.num_envs, omnidist.world_size()))
        # With the default autoreset mode, each reset would add a step that is not a transition.
        self.envs: Any = ParallelVectorEnv(
            [lambda: gym.wrappers.FlattenObservation(gym.make(args.env))] * count,
            autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
            workers=args.workers,
        )
        self.envs.reset(seed=seed)
        inputs = gym.spaces.flatdim(self.envs.single_observation_space)
        choices = gym.spaces.flatdim(self.envs.single_action_space)
        self.networks = nn.ModuleList([mlp(inputs, choices), mlp(inputs, 1)])
        self.policy, self.critic = self.networks
        omnidist.sync_params(self.networks)
        parameters = self.networks.parameters()
        self.optimizer = torch.optim.Adam(parameters, betas=(0.0, 0.999), fused=True)
        self.settings = settings

    @torch.no_grad()
    def step(self, obs: Any) -> tuple[Any, ...]:
        """Sample actions and step the environments. Return the actions and the step's results."""
        probs = self.policy(torch.from_numpy(obs).float()).softmax(-1)
        action = torch.multinomial(probs, 1).numpy()[:, 0]
        return action, *self.envs.step(action + self.envs.single_action_space.start)

    def train(self, updates: int) -> None:
        self.optimizer.param_groups[0]["lr"] = self.settings["lr"]
        obs, _ = self.envs.reset()
        for _ in range(updates):
            steps = []
            for _ in range(HORIZON):
                action, after, reward, terminated, truncated, info = self.step(obs)
                ended, next_obs = terminated | truncated, after.copy()
                for i in ended.nonzero()[0]:
                    next_obs[i] = info["final_obs"][i]  # `after` already shows the next episode.
                steps.append((obs, action, REWARD_SCALE * reward, next_obs, terminated, ended))
                obs = after
            self.update([torch.from_numpy(np.array(x)) for x in zip(*steps, strict=True)])

    def update(self, batch: list[Tensor]) -> None:
        obs, actions, rewards, next_obs, terminated, ended = batch
        values = self.critic(obs.float()).squeeze(-1)
        with torch.no_grad():
            # Bootstrap from the next value after a time limit, but not after a termination.
            future = self.critic(next_obs.float()).squeeze(-1) * ~terminated
            advantages = rewards.float() + GAMMA * future - values
            for t in reversed(range(HORIZON - 1)):
                advantages[t] += GAMMA * GAE_LAMBDA * ~ended[t] * advantages[t + 1]
            targets = values + advantages
        distribution = torch.distributions.Categorical(logits=self.policy(obs.float()))
        gain = distribution.log_prob(actions) * advantages
        gain = gain + self.settings["entropy_bonus"] * distribution.entropy()
        self.optimizer.zero_grad()
        (0.5 * (values - targets).square() - gain).mean().backward()
        omnidist.avg_grads(self.networks, weight=self.envs.num_envs)
        for network in self.networks:
            nn.utils.clip_grad_norm_(network.parameters(), 0.5, foreach=True)
        self.optimizer.step()

    def evaluate(self) -> float:
        """Play one new episode in each of the team's environments, and return the mean return."""
        obs, _ = self.envs.reset()
        returns, running = np.zeros(len(obs)), np.ones(len(obs), bool)
        while running.any():
            _, obs, reward, terminated, truncated, _ = self.step(obs)
            returns += reward * running
            running &= ~(terminated | truncated)
        return omnidist.dist_cat(returns).mean().item()


class Standing(NamedTuple):
    team: int
    leader: int  # The world rank of the team's rank 0.
    score: float
    settings: dict[str, float]


def select(
    standings: list[Standing], share: float, rng: random.Random
) -> list[tuple[Standing, Standing]]:
    """Return pairs of a weak team and the stronger team that it should copy."""
    ranked = sorted(standings, key=lambda standing: standing.score)
    count = min(math.ceil(share * len(ranked)), len(ranked) // 2)
    pairs = [(weak, rng.choice(ranked[-count:])) for weak in ranked[:count]]
    return [(weak, strong) for weak, strong in pairs if weak.score < strong.score]


def take_over(member: Member, team: omnidist.Group, weak: Standing, strong: Standing) -> None:
    """Copy the strong team's networks and optimizer to the weak team. No other team waits.

    The strong team's leader sends them to the weak team's leader, which then broadcasts them.
    """
    if omnidist.get_rank() == strong.leader:
        omnidist.send((member.networks.state_dict(), member.optimizer.state_dict()), weak.leader)
    if omnidist.get_rank() == weak.leader:
        networks_state, optimizer_state = omnidist.recv(strong.leader).value
        member.networks.load_state_dict(networks_state)
        member.optimizer.load_state_dict(optimizer_state)
    if weak.leader in team.ranks:
        with team:
            omnidist.sync_params(member.networks)
            omnidist.sync_optimizer(member.optimizer)


def main() -> None:
    args = parse_arguments()
    if omnidist.fork(args.parallel):
        sys.exit()

    env_seed = omnidist.seed_all(args.seed)
    rng = random.Random(args.seed)  # The same on all ranks, so all make the same choices.
    teams = min(args.teams, omnidist.world_size())
    number = omnidist.get_rank() * teams // omnidist.world_size()
    starts = [
        {"lr": 10 ** (-5 + 4 * (i + 0.5) / teams), "entropy_bonus": 10 ** rng.uniform(-3, -2)}
        for i in range(teams)
    ]
    with omnidist.split(number) as team:
        member = Member(args, starts[number], env_seed)

    if omnidist.is_master():
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        file = args.csv.open("w", buffering=1, newline="")
        log = csv.writer(file)
        log.writerow(["round", "team", "return", *member.settings, "copies"])

    for done in range(1, args.rounds + 1):
        with team:
            member.train(args.updates)
            own = Standing(number, team.ranks[0], member.evaluate(), member.settings)
        standings = [
            x for rank, x in enumerate(omnidist.all_gather_object(own)) if rank == x.leader
        ]

        pairs = select(standings, args.replace, rng) if done < args.rounds else []
        for weak, strong in pairs:
            take_over(member, team, weak, strong)
            perturbed = {key: value * rng.choice(FACTORS) for key, value in strong.settings.items()}
            if weak.team == number:
                member.settings = perturbed

        if omnidist.is_master():
            copies = {weak.team: strong.team for weak, strong in pairs}
            for x in standings:
                log.writerow(
                    [done, x.team, x.score, *x.settings.values(), copies.get(x.team, x.team)]
                )
            scores = " ".join(f"{x.score:6.1f}" for x in standings)
            moves = "".join(f"; team {a} copies team {b}" for a, b in copies.items())
            print(f"round {done:3}: returns {scores}{moves}")

    with team:
        omnidist.check_synced(member.networks)
    member.envs.close()
    if omnidist.is_master():
        file.close()
        best = max(standings, key=lambda standing: standing.score)
        settings = ", ".join(f"{key} {value:.2g}" for key, value in best.settings.items())
        print(
            f"Team {best.team} is best: return {best.score:.1f}, {settings}. The log is {args.csv}."
        )


if __name__ == "__main__":
    main()
