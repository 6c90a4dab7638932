"""Runs collectives and messages of random kinds and sizes, with random delays, and checks them.

    make soak                              # a million of each, on 2, 3 and 8 ranks
    make soak FLAGS="--calls 100000"       # only collectives
    make soak FLAGS="--messages 100000"    # only messages, queues and published parameters

The calls are made in the whole job, and in overlapping groups that are created and closed along the
way. Memory, descriptors, threads, segments and the store must not grow. The suite runs a short
version.
"""

import argparse
import functools
import random

import numpy as np
import torch

import omnidist
from omnidist.testing import RankPool
from stress import soak_messages
from stress.soak_common import LONGEST, TEAMS, WrongValue, maybe_sleep, regroup, require
from support.usage import Usage, usage

RSS_SLACK = 8 << 20
TRANSPORTS = ["shm", "gloo", "shm+gloo"]  # Beside gloo, messages travel by ZeroMQ.


def reduction(function, ufunc):
    def case(rows, rank, rng):
        require(function(rows[rank]), functools.reduce(ufunc, rows))

    return case


def weighted_mean(rows, rank, rng):
    weights = [rng.choice((0, 1, 3)) for _ in rows]
    tensor = torch.tensor(rows[rank])
    omnidist.avg_tensor(tensor, weights[rank])
    total = sum(row * weight for row, weight in zip(rows, weights, strict=True))
    if not any(weights):
        require(tensor, rows[rank])
    elif not np.allclose(tensor.numpy(), total / sum(weights), rtol=1e-6, atol=1e-4):
        raise WrongValue(f"{tensor} is not the weighted mean")


def gradients(rows, rank, rng):
    cut = rng.randint(0, len(rows[0]))
    lacking = rng.choice((None, None, None, rng.randrange(len(rows))))
    params = [torch.empty(n, requires_grad=True) for n in (cut, len(rows[0]) - cut)]
    params[0].grad = torch.tensor(rows[rank][:cut])
    params[1].grad = None if rank == lacking else torch.tensor(rows[rank][cut:])
    omnidist.avg_grads(params, 1)
    tails = [row[cut:] for peer, row in enumerate(rows) if peer != lacking]
    for param, total in zip(params, (sum(row[:cut] for row in rows), sum(tails)), strict=True):
        if not np.allclose(param.grad.numpy(), total / len(rows), rtol=1e-6, atol=1e-4):
            raise WrongValue(f"{param.grad} is not the mean gradient")


def broadcast(rows, rank, rng):
    source = rng.randrange(len(rows))
    tensor = torch.tensor(rows[rank])
    omnidist.broadcast(tensor, source)
    require(tensor, rows[source])


def to_the_root_and_back(rows, rank, rng):
    root, tensor = rng.randrange(len(rows)), torch.tensor(rows[rank])
    items = [torch.empty_like(tensor) for _ in rows] if rank == root else None
    omnidist.gather(tensor, items, root)
    omnidist.scatter(tensor, items and items[::-1], root)
    omnidist.reduce(tensor, root, "max")
    require(tensor, np.max(rows, axis=0) if rank == root else rows[-1 - rank])


def concatenation(rows, rank, rng):
    rows = [row[: rng.randint(0, len(row))] for row in rows]
    require(omnidist.dist_cat(rows[rank]), np.concatenate(rows))


def statistics(rows, rank, rng):
    rows = [row[:50].astype(float) for row in rows]
    pooled = np.concatenate(rows)
    got = omnidist.dist_statistics_scalar(rows[rank], True)
    if not np.allclose(got, (pooled.mean(), pooled.std(), pooled.min(), pooled.max())):
        raise WrongValue(f"{got} are not the pooled statistics")


def objects(rows, rank, rng):
    require(omnidist.all_gather_object(float(rows[rank][0])), [row[0] for row in rows])


def decision(rows, rank, rng):
    require(omnidist.dist_any(rows[rank][0] > 900), any(row[0] > 900 for row in rows))


def mismatch(rows, rank, rng):
    odd = rng.randrange(len(rows))
    tensor = torch.tensor(rows[rank])
    try:
        omnidist.dist_cat(tensor) if rank == odd else omnidist.avg_tensor(tensor)
    except omnidist.MismatchError:
        return require(tensor, rows[rank])
    raise WrongValue("a mismatch went unnoticed")


CASES = {
    reduction(omnidist.dist_sum, np.add): 30,
    reduction(omnidist.dist_min, np.minimum): 5,
    reduction(omnidist.dist_max, np.maximum): 5,
    broadcast: 20,
    concatenation: 10,
    to_the_root_and_back: 4,
    weighted_mean: 6,
    gradients: 4,
    objects: 8,
    decision: 8,
    statistics: 3,
    mismatch: 1,
}


def mixed_call(table, rng):
    """Make one random collective in the current group. All members must pass an equal `rng`."""
    longest = rng.choices((40, 4000, 100_000, LONGEST), (700, 290, 9, 0.5))[0]
    length = rng.randint(1, longest)
    starts = [rng.randrange(LONGEST) for _ in range(omnidist.world_size())]
    case = rng.choices(list(CASES), list(CASES.values()))[0]
    if len(starts) > 1 or case not in (mismatch, gradients):  # Those need ranks that differ.
        case([table[at : at + length] for at in starts], omnidist.get_rank(), rng)


def soak(seed, calls):
    """Run on every rank. Return its resource usage after a fifth of the calls, and at the end."""
    rng, own_rng = random.Random(seed), random.Random(f"{seed} {omnidist.get_rank()}")
    # Small whole numbers add up exactly in any order. Every rank can look up every rank's input.
    table = np.random.default_rng(seed).integers(-1000, 1000, 2 * LONGEST).astype(np.float32)
    teams, usages = [], []
    for call in range(calls):
        if len(teams) < TEAMS or rng.random() < 0.01:
            if len(teams) == TEAMS:  # Some members close the oldest, and some only drop it.
                teams.pop(0)[0].close() if own_rng.random() < 0.5 else teams.pop(0)
            teams.append((regroup(rng), random.Random(rng.random())))
        maybe_sleep(own_rng)
        if rng.random() < 0.5:
            mixed_call(table, rng)
        else:
            with (team := rng.choice(teams))[0]:
                mixed_call(table, team[1])
        if call in (calls // 5, calls - 1):
            teams = team = []
            omnidist.split(0).close()
            omnidist.barrier()
            usages.append(usage())
            omnidist.barrier()
    return usages


def describe_growth(usages):
    memory, *counts = np.max([np.subtract(after, before) for before, after in usages], axis=0)
    others = ", ".join(map("{} {:+}".format, Usage._fields[1:], counts))
    return f"on the rank that grew most, memory {memory / 2**20:+.1f} MiB, {others}"


def require_flat(usages, slack=RSS_SLACK):
    for before, after in usages:
        assert after.memory - before.memory < slack and after.is_within(before), (before, after)


def soak_collectives(size, seed, calls):
    with RankPool(size, timeout=60 + calls / 100) as pool:
        usages = pool.run(soak, seed, calls)
    print(f"{size} ranks: {calls:,} collectives, all right; {describe_growth(usages)}", flush=True)
    require_flat(usages)


def soak_point_to_point(size, transport, seed, messages):
    # Imported here, or the ranks of chaos.py would import pytest.
    from support.pools import use_transport

    env = {"OMNIDIST_TRANSPORT": transport.partition("+")[0]}
    with RankPool(size, env=env, timeout=60 + messages / 100) as pool:
        pool.run(use_transport, transport)
        usages, shared, allocated = zip(*pool.run(soak_messages.soak, seed, messages), strict=True)
    leaked = max(after - before for before, after in allocated)
    before, after = np.max(shared, axis=0) / 2**20
    print(
        f"{size} ranks on {transport}: {messages:,} messages, all right; "
        f"{describe_growth(usages)}; allocated {leaked / 2**20:+.1f} MiB; "
        f"shared memory from {before:.1f} to {after:.1f} MiB",
        flush=True,
    )
    # ZeroMQ's backlog is in its threads' heaps, which malloc never shrinks from their peak.
    require_flat(usages, RSS_SLACK * (1 if transport == "shm" else 3))
    assert leaked < RSS_SLACK / 2
    used_share = 1 - 0.5 ** (size - 1)  # Each reader may hold half of what the others leave.
    assert np.max(shared) <= size * used_share * soak_messages.POOL_BYTES + soak_messages.HEADERS


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--parallel", type=int, nargs="+", default=[2, 3, 8])
    add("--calls", type=int, help="collectives, at each number of ranks")
    add("--messages", type=int, help="at each number of ranks, on each transport")
    add("--transport", nargs="+", choices=TRANSPORTS, default=TRANSPORTS, help="for messages")
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.calls is None and options.messages is None:
        options.calls = options.messages = 1_000_000
    for size in options.parallel:
        if options.calls:
            soak_collectives(size, options.seed, options.calls)
        for transport in options.transport if options.messages else []:
            if size > 2 or transport != "shm+gloo":  # Two ranks on two hosts share no memory.
                soak_point_to_point(size, transport, options.seed, options.messages)


if __name__ == "__main__":
    main()
