"""Evolution strategies (Salimans et al., 2017): rank 0 gives work to whichever rank is free.

    python examples/es.py --parallel 3

A `Job` holds a seed. From it a rank draws noise for the policy's parameters, plays one episode with
the noise added and one with it subtracted, and sends back both returns. Episodes differ in length,
so equal shares of the jobs would leave ranks idle. The result is the same, bit for bit, on any
number of ranks. A lone process does all jobs itself.
"""

import argparse
import csv
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

import omnidist

HIDDEN, WEIGHT_DECAY = 32, 0.005


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--parallel", type=int, default=1, help="number of ranks; rank 0 gives out the jobs")
    add("--seed", type=int, default=1)
    add("--env", default="Acrobot-v1", help="a Gymnasium id")
    add("--csv", type=Path, default=Path("runs/es.csv"))
    add("--checkpoint", type=Path, help="save here, and resume from here if the file exists")
    add("--job-restarts", type=int, default=0, help="how often to start again after a failure")
    add("--generations", type=int, default=30)
    add("--pairs", type=int, default=24, help="jobs in a generation, of two episodes each")
    add("--sigma", type=float, default=0.1, help="the noise's standard deviation")
    add("--lr", type=float, default=0.03)
    add("--eval-episodes", type=int, default=100, help="for the final policy, without noise")
    args = parser.parse_args()
    if min(args.generations, args.pairs, args.sigma, args.eval_episodes) <= 0:
        parser.error("--generations, --pairs, --sigma and --eval-episodes must be above 0")
    with gym.make(args.env) as env:
        if not isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.Box):
            parser.error(f"needs choices or boxes as actions; {args.env} has {env.action_space}")
    return args


def play(env: gym.Env[Any, Any], theta: Tensor, seed: int) -> tuple[float, int]:
    """Play one episode, and return its total reward and its length.

    `theta` is the flattened parameters of a network with one hidden layer.
    """
    space: Any = env.action_space
    obs, _ = env.reset(seed=seed)
    first, second = np.split(theta.numpy(), [(len(obs) + 1) * HIDDEN])
    first, second = first.reshape(-1, HIDDEN), second.reshape(HIDDEN + 1, -1)  # Last rows: biases.
    total, steps, ended = 0.0, 0, False
    while not ended:
        out = np.tanh(obs @ first[:-1] + first[-1]) @ second[:-1] + second[-1]
        if isinstance(space, gym.spaces.Discrete):
            action = space.start + out.argmax()
        else:
            action = out.reshape(space.shape).clip(space.low, space.high).astype(space.dtype)
        obs, reward, terminated, truncated, _ = env.step(action)
        total, steps, ended = total + float(reward), steps + 1, terminated or truncated
    return total, steps


def noise(seed: int, size: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng([seed, 1]).standard_normal(size, np.float32))


class Job(NamedTuple):
    version: int  # The version of the parameters to perturb.
    seed: int


class Result(NamedTuple):
    returns: tuple[float, float]  # With the noise added, and with it subtracted.
    steps: int


def hand_out(jobs: list[Job], work: Callable[[Job], Result]) -> list[Result]:
    """Give each job to the next free rank, and return the results in the order of the jobs."""
    free = list(range(1, omnidist.world_size()))
    if not free:
        return [work(job) for job in jobs]
    waiting = list(enumerate(jobs))
    busy: dict[int, int] = {}  # For each busy rank, the index of its job.
    results: dict[int, Result] = {}
    while waiting or busy:
        while waiting and free:
            worker = free.pop()
            busy[worker], job = waiting.pop()
            omnidist.send(job, worker)
        result, worker, _ = omnidist.recv()
        results[busy.pop(worker)] = result
        free.append(worker)
    return [results[number] for number in range(len(jobs))]


def estimate_gradient(jobs: list[Job], returns: Tensor, size: int, sigma: float) -> Tensor:
    """Estimate the gradient from the ranking of the returns, so no lucky episode dominates it."""
    # From -0.5 to 0.5. Equal returns get equal ranks.
    ranks = (returns[..., None] - returns.flatten()).sign().mean(-1) / 2
    gradient = torch.zeros(size)
    for job, (added, subtracted) in zip(jobs, ranks.tolist(), strict=True):
        gradient += (added - subtracted) * noise(job.seed, size)
    return gradient / (returns.numel() * sigma)


def evolve(
    theta: Tensor,
    params: omnidist.PublishedParams,
    work: Callable[[Job], Result],
    args: argparse.Namespace,
) -> None:
    optimizer = torch.optim.Adam([theta], args.lr, weight_decay=WEIGHT_DECAY, maximize=True)
    rows: list[tuple[int, int, float, float]] = []
    generations: Iterable[int] = range(1, args.generations + 1)
    if args.checkpoint:
        state = {"theta": theta, "optimizer": optimizer, "rows": rows}
        with omnidist.alone():  # The other ranks take no part in the checkpoints.
            generations = omnidist.resumable(args.checkpoint, generations, state)
    steps = rows[-1][1] if rows else 0
    args.csv.parent.mkdir(parents=True, exist_ok=True)
    with args.csv.open("w", buffering=1, newline="") as file:
        log = csv.writer(file)
        log.writerows([("generation", "steps", "return", "best_return"), *rows])
        for generation in generations:
            version = params.publish()
            seeds = torch.randint(2**62, (args.pairs,)).tolist()
            jobs = [Job(version, seed) for seed in seeds]
            results = hand_out(jobs, work)
            returns = torch.tensor([result.returns for result in results], dtype=torch.float64)
            theta.grad = estimate_gradient(jobs, returns, len(theta), args.sigma)
            optimizer.step()

            steps += sum(result.steps for result in results)
            mean, best = returns.mean().item(), returns.max().item()
            rows.append((generation, steps, mean, best))
            log.writerow(rows[-1])
            print(
                f"generation {generation:3}: {steps:9,} steps, return {mean:.1f}, best {best:.1f}"
            )


def main() -> None:
    args = parse_arguments()
    if omnidist.fork(args.parallel, max_restarts=args.job_restarts):
        sys.exit()

    torch.manual_seed(args.seed)  # Only rank 0's random numbers affect the result.
    env: gym.Env[Any, Any] = gym.wrappers.FlattenObservation(gym.make(args.env))
    inputs, outputs = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
    theta = 0.1 * torch.randn((inputs + 1) * HIDDEN + (HIDDEN + 1) * outputs)
    params = omnidist.PublishedParams(theta, src=0)
    if args.checkpoint:
        omnidist.should_stop()  # After this call SIGTERM kills no rank, so rank 0 can save.

    def work(job: Job) -> Result:
        # This is exactly the job's version: rank 0 publishes only after it has all results.
        params.refresh(at_least=job.version)
        step = args.sigma * noise(job.seed, len(theta))
        added, first_steps = play(env, theta + step, job.seed)
        subtracted, second_steps = play(env, theta - step, job.seed)
        return Result((added, subtracted), first_steps + second_steps)

    with params:
        if omnidist.is_master():
            evolve(theta, params, work, args)
            for worker in range(1, omnidist.world_size()):
                omnidist.send(None, worker)
        else:
            while job := omnidist.recv(0).value:
                omnidist.send(work(job), 0)

    if omnidist.is_master():
        score = fmean(play(env, theta, seed)[0] for seed in range(args.eval_episodes))
        print(
            f"The final policy on {args.env}: mean return {score:.1f} over "
            f"{args.eval_episodes} episodes. The log is {args.csv}."
        )
    env.close()


if __name__ == "__main__":
    main()
