"""The PPO of ppo.py with actors and a learner: actors collect the next batch during each update.

    python examples/ppo_actors.py --parallel 2 --num-envs 4 --batch 512 --minibatches 4 --epochs 4

Rank 0 learns, and the other ranks share the environments. The flags are those of ppo.py, except for
the device. This design helps when most of a step's time is Python's overhead, which does not shrink
when ppo.py gives each rank a smaller share of the batch.
"""

import argparse
import csv
import math
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import gymnasium as gym
import ppo
import torch
from torch import Tensor

import omnidist


class Part(NamedTuple):
    """One actor's share of a batch."""

    seen: ppo.Experience
    log_probs: Tensor  # Under the policy that acted.
    returns: list[float]
    version: int


@torch.no_grad()
def act(
    agent: ppo.Agent, params: omnidist.PublishedParams, collector: ppo.Collector, horizon: int
) -> Iterator[Part]:
    for number in count():
        # Wait if necessary, so that no batch is more than one update old.
        version = params.refresh(at_least=max(number, 1))
        seen, returns = collector.collect(agent, horizon)
        log_probs, _ = agent.log_prob_and_entropy(agent.normalize(seen.obs), seen.actions)
        yield Part(seen, log_probs, returns, version)


def learn(
    agent: ppo.Agent,
    params: omnidist.PublishedParams,
    actors: Sequence[Iterable[Part]],
    args: argparse.Namespace,
) -> None:
    optimizer = torch.optim.Adam(agent.parameters(), args.lr, eps=1e-5, fused=True)
    recent: deque[float] = deque(maxlen=100)
    rows: list[list[float]] = []
    steps = 0

    def goes_on(update: int) -> bool:
        return steps + args.batch <= args.steps and not ppo.is_solved(recent, args.target_return)

    updates: Iterator[int] = takewhile(goes_on, count())
    if args.checkpoint:
        state = {"agent": agent, "optimizer": optimizer, "rows": rows, "recent": recent}
        updates = omnidist.resumable(args.checkpoint, updates, state)
    params.publish()  # The actors wait for this version, which may come from the checkpoint.
    steps = int(rows[-1][0]) if rows else 0
    args.csv.parent.mkdir(parents=True, exist_ok=True)
    with args.csv.open("w", buffering=1, newline="") as file:
        log = csv.writer(file)
        log.writerows([["steps", "return_100", "staleness"], *rows])
        for _, *parts in zip(updates, *actors, strict=False):
            experiences, log_probs, returns, versions = zip(*parts, strict=True)
            seen = ppo.Experience(*(torch.cat(each, 1) for each in zip(*experiences, strict=True)))
            batch = ppo.make_batch(agent, seen, args)
            batch[2] = torch.cat(log_probs, 1).flatten()  # PPO's ratio then corrects for the lag.
            optimizer.param_groups[0]["lr"] = args.lr * (1 - steps / args.steps)
            ppo.update(agent, optimizer, batch, args)
            if args.normalize:
                agent.obs_stats.update(seen.obs.flatten(0, 1))
                agent.obs_stats.sync()
            staleness = params.version - min(versions)
            params.publish()

            steps += len(batch[0])
            recent.extend(each for own in returns for each in own)
            rows.append([steps, fmean(recent) if recent else math.nan, staleness])
            log.writerow(rows[-1])
    ppo.print_outcome(recent, f"{steps:,} steps", args)


def main() -> None:
    args = ppo.parse_arguments(["--csv", str(Path("runs/ppo_actors.csv")), *sys.argv[1:]])
    if args.device != "cpu":
        sys.exit("This example trains on the CPU; ppo.py takes --device.")
    if omnidist.fork(args.parallel, max_restarts=args.job_restarts):
        sys.exit()

    env_seed = omnidist.seed_all(args.seed)
    rank, size = omnidist.get_rank(), omnidist.world_size()
    actors = max(size - 1, 1)  # A lone process alternates between acting and learning.
    num_envs = max(args.num_envs, actors)
    share = len(range(max(rank - 1, 0), num_envs, actors))
    collector = ppo.Collector(
        args.env, share if rank or size == 1 else 1, args.gamma, ppo.choose_vector(args)
    )
    collector.reset(env_seed)
    envs = collector.envs
    agent = ppo.Agent(gym.spaces.flatdim(envs.single_observation_space), envs.single_action_space)
    params = omnidist.PublishedParams(agent, src=0)
    # One queue for each actor, so that every batch has one part from each.
    queues = [omnidist.Queue(dst=0) for _ in range(1, size)]
    own_parts = act(agent, params, collector, args.batch // num_envs)
    if args.checkpoint:
        omnidist.should_stop()  # After this call SIGTERM kills no actor, so the learner can save.

    if rank == 0:
        with omnidist.alone():  # Here the collectives in ppo.py involve only this rank.
            learn(agent, params, queues or [own_parts], args)
    else:
        while queues[rank - 1].put(next(own_parts)):  # False once the learner has closed it.
            pass
    for each in (params, *queues):
        each.close()
    envs.close()


if __name__ == "__main__":
    main()
