"""PPO on any number of ranks, for discrete or continuous actions.

    python examples/ppo.py --parallel 2
    python examples/ppo.py --workers 8 --device cuda --env Humanoid-v5
    python examples/ppo.py --parallel 2 --env InvertedPendulum-v5 --checkpoint runs/pendulum.pt

--num-envs, --batch and --steps are totals over all ranks, so more ranks share the same work.
Training ends when the last 100 episodes reach the target return, or after --steps.
"""

import argparse
import csv
import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import omnidist
from omnidist.vector import ParallelVectorEnv

COLUMNS = ["steps", "seconds", "episodes", "return", "return_100", "value_loss", "kl", "epochs"]


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parallel", type=int, default=1, help="number of ranks")
    add("--seed", type=int, default=1)
    add("--env", default="CartPole-v1", help="a Gymnasium id")
    add("--steps", type=int, default=500_000, help="the most environment steps")
    add("--target-return", type=float, help="default: the environment's own threshold; inf: none")
    add("--csv", type=Path, default=Path("runs/ppo.csv"))
    add("--checkpoint", type=Path, help="save here, and resume from here if the file exists")
    add("--job-restarts", type=int, default=0, help="how often to start again after a failure")
    add("--num-envs", type=int, default=32, help="in total; each rank gets at least one")
    add("--workers", type=int, default=0, help="processes that step each rank's environments")
    add("--max-restarts", type=int, default=0, help="simulator failures to survive, in a rank")
    add("--timeout", type=float, help="seconds after which a worker's step counts as hung")
    add("--async-envs", action="store_true", help="use Gymnasium's AsyncVectorEnv, to compare")
    add("--device", default="cpu", help="where the networks run, such as cuda")
    add("--batch", type=int, default=4096, help="environment steps per update")
    add("--minibatches", type=int, default=8)
    add("--epochs", type=int, default=10)
    add("--lr", type=float, default=3e-4, help="falls to 0 over --steps")
    add("--gamma", type=float, default=0.99)
    add("--gae-lambda", type=float, default=0.98)
    add("--clip", type=float, default=0.2)
    add("--entropy-bonus", type=float, default=0.0)
    add("--max-kl", type=float, default=0.02, help="ends an update early; inf: never")
    add("--normalize", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args(argv)
    args.num_envs = max(args.num_envs, args.parallel)
    if min(args.minibatches, args.epochs) < 1:
        parser.error("--minibatches and --epochs must be at least 1")
    if args.async_envs and (args.workers or args.max_restarts or args.timeout):
        parser.error("--async-envs excludes --workers, --max-restarts and --timeout")
    if not args.num_envs * args.minibatches <= args.batch <= args.steps:
        parser.error("--batch must be between --num-envs times --minibatches, and --steps")
    with gym.make(args.env) as env:
        obs, actions = env.observation_space, env.action_space
        threshold = env.spec and env.spec.reward_threshold
    if not is_vector(obs) or not (is_vector(actions) or isinstance(actions, gym.spaces.Discrete)):
        parser.error(f"needs vectors in, and vectors or choices out; {args.env}: {obs}, {actions}")
    if args.target_return is None:
        args.target_return = math.inf if threshold is None else threshold
    return args


def is_vector(space: gym.Space[Any]) -> bool:
    return isinstance(space, gym.spaces.Box) and len(space.shape) == 1


def mlp(inputs: int, outputs: int, last_gain: float) -> nn.Module:
    layers = [nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, last_gain], strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self, inputs: int, actions: gym.Space[Any]) -> None:
        super().__init__()
        outputs = gym.spaces.flatdim(actions)
        self.discrete = isinstance(actions, gym.spaces.Discrete)
        self.actor = mlp(inputs, outputs, 0.01)
        self.critic = mlp(inputs, 1, 1.0)
        if not self.discrete:
            self.log_std = nn.Parameter(torch.zeros(outputs))
        # These statistics change only in their sync(), so they are the same on every rank.
        self.obs_stats = omnidist.RunningMeanStd((inputs,))
        self.return_stats = omnidist.RunningMeanStd()

    def normalize(self, obs: Tensor) -> Tensor:
        return self.obs_stats(obs).clamp(-10, 10) if self.obs_stats.count else obs

    def act(self, obs: Tensor) -> Tensor:
        """Sample actions directly: building a Distribution costs more than running the network."""
        out: Tensor = self.actor(obs)
        if self.discrete:
            return (out - torch.empty_like(out).exponential_().log()).argmax(-1)  # Gumbel-max
        return out + self.log_std.exp() * torch.randn_like(out)

    def log_prob_and_entropy(self, obs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return each action's log-probability and the mean entropy, both up to a constant."""
        out: Tensor = self.actor(obs)
        if self.discrete:
            log_probs = out.log_softmax(-1)
            entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
            return log_probs.gather(-1, actions[..., None]).squeeze(-1), entropy
        entropy = self.log_std.sum()
        return -0.5 * ((actions - out) / self.log_std.exp()).square().sum(-1) - entropy, entropy


class Experience(NamedTuple):
    """Tensors whose first dimensions are time and environment."""

    obs: Tensor
    actions: Tensor
    rewards: Tensor
    next_obs: Tensor
    terminated: Tensor
    ended: Tensor
    # The episode's discounted return so far. Rewards are divided by its standard deviation.
    discounted: Tensor


def choose_vector(args: argparse.Namespace) -> Any:
    options = {"workers": args.workers, "max_restarts": args.max_restarts, "timeout": args.timeout}
    if any(options.values()):
        return partial(ParallelVectorEnv, **options)
    return gym.vector.AsyncVectorEnv if args.async_envs else gym.vector.SyncVectorEnv


class Collector:
    """This rank's environments. Their episodes carry on from one batch to the next."""

    def __init__(
        self, name: str, size: int, gamma: float, vector: Any = gym.vector.SyncVectorEnv
    ) -> None:
        # With the default autoreset mode, each reset would add a step that is not a transition.
        self.envs: Any = vector(
            [lambda: gym.make(name)] * size, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP
        )
        self.gamma = gamma

    def reset(self, seed: int) -> None:
        self.obs: Any = self.envs.reset(seed=seed)[0]
        self.returns, self.discounted = np.zeros((2, self.envs.num_envs))

    @torch.no_grad()
    def collect(self, agent: Agent, horizon: int) -> tuple[Experience, list[float]]:
        """Return `horizon` steps of each environment, and the returns of episodes that ended."""
        space: Any = self.envs.single_action_space
        steps, finished, device = [], [], next(agent.parameters()).device
        for _ in range(horizon):
            obs = self.obs
            inputs = agent.normalize(torch.from_numpy(obs).to(device, torch.float32))
            action = agent.act(inputs).cpu().numpy()
            allowed = action + space.start if agent.discrete else action.clip(space.low, space.high)
            self.obs, reward, terminated, truncated, info = self.envs.step(allowed)
            ended, next_obs = terminated | truncated, self.obs.copy()
            self.returns += reward
            discounted = self.gamma * self.discounted + reward
            self.discounted = discounted * ~ended
            for i in ended.nonzero()[0]:
                next_obs[i] = info["final_obs"][i]  # self.obs already shows the next episode.
                if not ("restarted" in info and info["restarted"][i]):  # not a whole episode
                    finished.append(float(self.returns[i]))
                self.returns[i] = 0
            steps.append((obs, action, reward, next_obs, terminated, ended, discounted))
        columns = (torch.from_numpy(np.array(column)) for column in zip(*steps, strict=True))
        columns = (column.float() if column.is_floating_point() else column for column in columns)
        return Experience(*(column.to(device) for column in columns)), finished


@torch.no_grad()
def make_batch(agent: Agent, seen: Experience, args: argparse.Namespace) -> list[Tensor]:
    """Return flattened observations, actions, log-probabilities, values and advantages (GAE)."""
    rewards = seen.rewards
    if args.normalize:
        agent.return_stats.update(seen.discounted.flatten())
        agent.return_stats.sync()
        rewards = (rewards / (agent.return_stats.var.float() + 1e-8).sqrt()).clamp(-10, 10)
    obs = agent.normalize(seen.obs)
    values = agent.critic(obs).squeeze(-1)
    next_values = agent.critic(agent.normalize(seen.next_obs)).squeeze(-1)
    # Bootstrap from the next value after a time limit, but not after a termination.
    advantages = rewards + args.gamma * next_values * ~seen.terminated - values
    carry = args.gamma * args.gae_lambda * ~seen.ended
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += carry[t] * advantages[t + 1]
    log_probs, _ = agent.log_prob_and_entropy(obs, seen.actions)
    return [x.flatten(0, 1) for x in (obs, seen.actions, log_probs, values, advantages)]


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: list[Tensor], args: argparse.Namespace
) -> dict[str, Any]:
    """Train on all ranks' batches together, and return this rank's metrics."""
    parameters = list(agent.parameters())
    size, epochs = len(batch[0]), 0
    while epochs < args.epochs:
        epochs += 1
        order = torch.randperm(size)
        minibatches = zip(*(x[order].tensor_split(args.minibatches) for x in batch), strict=True)
        log_ratios, value_losses = [], []
        for obs, actions, old_log_probs, old_values, advantages in minibatches:
            targets = old_values + advantages
            mean, std = omnidist.dist_statistics_scalar(advantages)
            advantages = (advantages - mean) / (std + 1e-8)

            log_probs, entropy = agent.log_prob_and_entropy(obs, actions)
            log_ratio = log_probs - old_log_probs
            ratio = log_ratio.exp()
            clipped_ratio = ratio.clamp(1 - args.clip, 1 + args.clip)
            gain = torch.min(ratio * advantages, clipped_ratio * advantages).mean()
            values = agent.critic(obs).squeeze(-1)
            clipped_values = values.clamp(old_values - args.clip, old_values + args.clip)
            errors = torch.max((values - targets).square(), (clipped_values - targets).square())
            value_loss = errors.mean()

            optimizer.zero_grad()
            (0.25 * value_loss - gain - args.entropy_bonus * entropy).backward()
            omnidist.avg_grads(parameters, weight=len(obs))
            nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True)  # Clip the averaged gradient.
            optimizer.step()
            log_ratios.append(log_ratio.detach())
            value_losses.append(value_loss.item())

        log_ratio = torch.cat(log_ratios)
        kl = (log_ratio.expm1() - log_ratio).mean()
        # Decide on the mean KL. If each rank used its own, one could leave this loop while the
        # others wait in avg_grads.
        if omnidist.dist_avg(kl, weight=size) > args.max_kl:
            break
    return {"value_loss": value_losses, "kl": kl, "epochs": epochs}


def is_solved(recent: deque[float], target: float) -> bool:
    return len(recent) == recent.maxlen and fmean(recent) >= target


def print_outcome(recent: deque[float], progress: str, args: argparse.Namespace) -> None:
    solved, score = is_solved(recent, args.target_return), fmean(recent) if recent else math.nan
    outcome = f"Reached {args.target_return:g}" if solved else "Finished"
    print(
        f"{outcome} on {args.env}: mean return {score:.1f} over the last {len(recent)} episodes, "
        f"after {progress}. The log is {args.csv}."
    )


def main() -> None:
    args = parse_arguments()
    if omnidist.fork(args.parallel, device=args.device, max_restarts=args.job_restarts):
        sys.exit()

    env_seed = omnidist.seed_all(args.seed)
    num_envs = max(args.num_envs, omnidist.world_size())
    horizon = args.batch // num_envs
    batch_size = horizon * num_envs
    collector = Collector(args.env, omnidist.local_share(num_envs), args.gamma, choose_vector(args))
    envs = collector.envs

    agent = Agent(gym.spaces.flatdim(envs.single_observation_space), envs.single_action_space)
    omnidist.sync_params(agent.to(omnidist.get_device()))
    optimizer = torch.optim.Adam(agent.parameters(), args.lr, eps=1e-5, fused=True)

    rows: list[dict[str, float]] = []
    recent: deque[float] = deque(maxlen=100)  # The latest returns, from all ranks.
    steps = 0

    def goes_on(update: int) -> bool:
        return steps + batch_size <= args.steps and not is_solved(recent, args.target_return)

    updates: Iterator[int] = takewhile(goes_on, count())  # After a `break`, nothing would be saved.
    if args.checkpoint:
        state = {"agent": agent, "optimizer": optimizer, "rows": rows, "recent": recent}
        updates = omnidist.resumable(args.checkpoint, updates, state)
    steps, seconds = (int(rows[-1]["steps"]), rows[-1]["seconds"]) if rows else (0, 0)
    started = time.monotonic() - seconds
    collector.reset(env_seed + steps)

    if omnidist.is_master():
        args.csv.parent.mkdir(parents=True, exist_ok=True)
        file = args.csv.open("w", buffering=1, newline="")
        log = csv.DictWriter(file, COLUMNS)
        log.writeheader()
        log.writerows(rows)
    hide = not omnidist.is_master()
    bar = tqdm(total=args.steps, initial=steps, unit="step", unit_scale=True, disable=hide)

    for _ in updates:
        optimizer.param_groups[0]["lr"] = args.lr * (1 - steps / args.steps)
        seen, returns = collector.collect(agent, horizon)
        metrics = update(agent, optimizer, make_batch(agent, seen, args), args)
        if args.normalize:  # After the update, which must normalise as the acting policy did.
            agent.obs_stats.update(seen.obs.flatten(0, 1))
            agent.obs_stats.sync()

        steps += batch_size
        recent.extend(omnidist.dist_cat(returns).tolist())
        pooled = omnidist.reduce_metrics({"return": returns, **metrics})
        row = {key: summary.mean for key, summary in pooled.items()} | {
            "steps": steps,
            "seconds": round(time.monotonic() - started, 2),
            "episodes": pooled["return"].count,
            "return_100": fmean(recent) if recent else math.nan,
        }
        rows.append(row)
        if omnidist.is_master():
            log.writerow(row)
        bar.set_postfix_str(f"return {row['return_100']:.1f}", refresh=False)
        bar.update(batch_size)

    omnidist.check_synced(agent)
    bar.close()
    envs.close()
    if omnidist.is_master():
        file.close()
        print_outcome(recent, f"{steps:,} steps and {rows[-1]['seconds']:.0f} s", args)


if __name__ == "__main__":
    main()
