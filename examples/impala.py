"""IMPALA: actors feed one learner, which corrects for their stale policies with V-trace.

    python examples/impala.py --parallel 3

Rank 0 learns and all other ranks act, each at its own pace. A lone process alternates between the
two. Training ends when the last 100 episodes reach the target return, or after --steps.
A simulator that raises, crashes or hangs is restarted, and costs only the episodes in its worker.
"""

import argparse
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
from omnidist.vector import ParallelVectorEnv

GAMMA, ENTROPY_BONUS = 0.99, 0.01


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parallel", type=int, default=1, help="number of ranks: the learner and its actors")
    add("--seed", type=int, default=1)
    add("--env", default="CartPole-v1", help="a Gymnasium id; discrete actions")
    add("--steps", type=int, default=1_000_000, help="the most environment steps to learn from")
    add("--target-return", type=float, help="default: the environment's own threshold; inf: none")
    add("--csv", type=Path, default=Path("runs/impala.csv"))
    add("--checkpoint", type=Path, help="save here, and resume from here if the file exists")
    add("--job-restarts", type=int, default=0, help="how often to start again after a failure")
    add("--num-envs", type=int, default=16, help="environments of each actor")
    add("--workers", type=int, help="processes that step each actor's environments; default: cores")
    add("--max-restarts", type=int, default=100, help="simulator failures that an actor survives")
    add("--timeout", type=float, default=60, help="seconds after which a step counts as hung")
    add("--horizon", type=int, default=20, help="steps of each environment in a rollout")
    add("--depth", type=int, default=2, help="rollouts that each actor may have in the queue")
    add("--lr", type=float, default=5e-4, help="falls to 0 over --steps")
    add("--critic-lr", type=float, default=2e-3, help="also falls to 0")
    add("--reward-scale", type=float, default=0.1)
    args = parser.parse_args()
    if min(args.num_envs, args.horizon, args.depth) < 1:
        parser.error("--num-envs, --horizon and --depth must be at least 1")
    if args.steps < args.num_envs * args.horizon:
        parser.error("--steps must be at least --num-envs times --horizon")
    with gym.make(args.env) as env:
        if not isinstance(env.action_space, gym.spaces.Discrete):
            parser.error(f"needs discrete actions, and {args.env} has {env.action_space}")
        threshold = env.spec and env.spec.reward_threshold
    if args.target_return is None:
        args.target_return = math.inf if threshold is None else threshold
    return args


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Experience(NamedTuple):
    """Tensors whose first dimensions are time and environment."""

    obs: Tensor
    actions: Tensor
    log_probs: Tensor  # Under the policy that acted.
    rewards: Tensor
    next_obs: Tensor
    terminated: Tensor
    ended: Tensor


class Rollout(NamedTuple):
    seen: Experience
    returns: list[float]  # The returns of the episodes that ended in this rollout.
    version: int  # The version of the policy that acted.


@torch.no_grad()
def act(
    policy: nn.Module,
    params: omnidist.PublishedParams,
    envs: Any,
    seed: int,
    args: argparse.Namespace,
) -> Iterator[Rollout]:
    """Yield rollouts forever, each from the newest policy. Episodes continue across rollouts."""
    obs, running = envs.reset(seed=seed)[0], np.zeros(args.num_envs)
    while True:
        version = params.refresh(at_least=1)
        steps, returns = [], []
        for _ in range(args.horizon):
            log_probs = policy(torch.from_numpy(obs).float()).log_softmax(-1)
            chosen = torch.multinomial(log_probs.exp(), 1)
            action, log_prob = chosen.numpy()[:, 0], log_probs.gather(1, chosen).numpy()[:, 0]
            after, reward, terminated, truncated, info = envs.step(
                action + envs.single_action_space.start
            )
            ended, next_obs = terminated | truncated, after.copy()
            running += reward
            for i in ended.nonzero()[0]:
                next_obs[i] = info["final_obs"][i]  # `after` already shows the next episode.
                if not ("restarted" in info and info["restarted"][i]):  # not a whole episode
                    returns.append(float(running[i]))
                running[i] = 0
            reward = np.float32(args.reward_scale * reward)
            steps.append((obs, action, log_prob, reward, next_obs, terminated, ended))
            obs = after
        columns = (torch.from_numpy(np.array(column)) for column in zip(*steps, strict=True))
        yield Rollout(Experience(*columns), returns, version)


@torch.no_grad()
def vtrace(
    seen: Experience, log_probs: Tensor, values: Tensor, next_values: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the value targets and the policy's advantages (Espeholt et al., 2018, section 4).

    `log_probs` come from the learner's policy. Both of the paper's truncation levels are 1, so rho
    equals c, and the paper's advantage, rho * (reward + gamma * next target - value), equals
    target - value.
    """
    rho = (log_probs - seen.log_probs).exp().clamp(max=1)
    # Bootstrap from the next value after a time limit, but not after a termination.
    errors = seen.rewards + GAMMA * next_values * ~seen.terminated - values
    advantages = rho * errors
    carry = GAMMA * rho * ~seen.ended
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += carry[t] * advantages[t + 1]
    return values + advantages, advantages


def update(
    policy: nn.Module, critic: nn.Module, optimizer: torch.optim.Optimizer, seen: Experience
) -> None:
    distribution = torch.distributions.Categorical(logits=policy(seen.obs.float()))
    log_probs = distribution.log_prob(seen.actions)
    values = critic(seen.obs.float()).squeeze(-1)
    next_values = critic(seen.next_obs.float()).squeeze(-1)
    targets, advantages = vtrace(seen, log_probs, values, next_values)
    gain = log_probs * advantages + ENTROPY_BONUS * distribution.entropy()
    optimizer.zero_grad()
    (0.5 * (values - targets).square() - gain).mean().backward()
    for network in (policy, critic):
        nn.utils.clip_grad_norm_(network.parameters(), 0.5, foreach=True)
    optimizer.step()


def learn(
    policy: nn.Module,
    critic: nn.Module,
    params: omnidist.PublishedParams,
    rollouts: Iterable[Rollout],
    args: argparse.Namespace,
) -> None:
    # No momentum: the data already lag behind the policy, and more lag would make it overshoot.
    groups = [{"params": network.parameters()} for network in (policy, critic)]
    optimizer = torch.optim.Adam(groups, betas=(0.0, 0.999), fused=True)
    batch_size = args.num_envs * args.horizon
    recent: deque[float] = deque(maxlen=100)
    rows: list[tuple[int, float, int]] = []
    steps = 0

    def is_solved() -> bool:
        return len(recent) == 100 and fmean(recent) >= args.target_return

    def goes_on(update: int) -> bool:
        return steps + batch_size <= args.steps and not is_solved()

    updates: Iterator[int] = takewhile(goes_on, count())  # After a `break`, nothing would be saved.
    if args.checkpoint:
        state: dict[str, Any] = {"policy": policy, "critic": critic, "optimizer": optimizer}
        state |= {"rows": rows, "recent": recent}
        updates = omnidist.resumable(args.checkpoint, updates, state)
    params.publish()  # The actors wait for this version, which may come from the checkpoint.
    steps = rows[-1][0] if rows else 0

    args.csv.parent.mkdir(parents=True, exist_ok=True)
    with args.csv.open("w", buffering=1, newline="") as file:
        log = csv.writer(file)
        log.writerows([("steps", "return_100", "staleness"), *rows])
        for _, rollout in zip(updates, rollouts, strict=False):
            staleness = params.version - rollout.version  # the updates that its policy had missed
            for group, lr in zip(optimizer.param_groups, (args.lr, args.critic_lr), strict=True):
                group["lr"] = lr * (1 - steps / args.steps)
            update(policy, critic, optimizer, rollout.seen)
            params.publish()

            steps += batch_size
            recent.extend(rollout.returns)
            rows.append((steps, fmean(recent) if recent else math.nan, staleness))
            log.writerow(rows[-1])
            if len(rows) % 100 == 0:
                print("{:9,} steps: return {:5.1f}, staleness {}".format(*rows[-1]))
    outcome = f"Reached {args.target_return:g}" if is_solved() else "Finished"
    _, scores, ages = zip(*rows, strict=True)
    print(
        f"{outcome} on {args.env}: mean return {scores[-1]:.1f} over the last {len(recent)} "
        f"episodes, after {steps:,} steps. The log is {args.csv}.\n"
        f"Staleness in updates: mean {fmean(ages):.2f}, most {max(ages)}."
    )


def main() -> None:
    args = parse_arguments()
    if omnidist.fork(args.parallel, max_restarts=args.job_restarts):
        sys.exit()

    env_seed = omnidist.seed_all(args.seed)
    is_actor = omnidist.world_size() == 1 or not omnidist.is_master()
    workers = args.workers if is_actor else 0  # The learner needs only the spaces.
    # With the default autoreset mode, each reset would add a step that is not a transition.
    envs: Any = ParallelVectorEnv(
        [lambda: gym.wrappers.FlattenObservation(gym.make(args.env))] * args.num_envs,
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
        workers=workers,
        max_restarts=args.max_restarts,
        timeout=None if workers == 0 else args.timeout,
    )
    inputs, choices = envs.single_observation_space.shape[0], envs.single_action_space.n
    policy, critic = mlp(inputs, choices), mlp(inputs, 1)
    params = omnidist.PublishedParams(policy, src=0)  # The actors have no use for the critic.
    queue = omnidist.Queue(dst=0, depth=args.depth)
    own_rollouts = act(policy, params, envs, env_seed, args)
    if args.checkpoint:
        omnidist.should_stop()  # After this call SIGTERM kills no actor, so the learner can save.

    with params, queue:
        if omnidist.is_master():
            rollouts = queue if omnidist.world_size() > 1 else own_rollouts
            with omnidist.alone():  # The actors take no part in the checkpoints.
                learn(policy, critic, params, rollouts, args)
        else:
            while queue.put(next(own_rollouts)):  # False once the learner has closed the queue.
                pass
    envs.close()


if __name__ == "__main__":
    main()
