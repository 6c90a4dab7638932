"""Trains several seeds of the PPO example at once, each on its own team of ranks in one job.

    python examples/seeds.py --parallel 4 --seeds 2
    python examples/seeds.py --parallel 6 --seeds 3 --env InvertedPendulum-v5

Each team runs ppo.py unchanged, and all other flags are passed on to it. Given the same number of
threads per rank, a team of two gets exactly the result of `ppo.py --parallel 2 --seed ...`.
"""

import argparse
import csv
import sys
from pathlib import Path

import numpy as np
import ppo

import omnidist


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--parallel", type=int, default=2, help="number of ranks, in all teams together")
    add("--seeds", type=int, default=2, help="number of teams")
    add("--seed", type=int, default=1, help="the first team's seed; each next team adds 1")
    add(
        "--csv", type=Path, default=Path("runs/ppo.csv"), help="each team adds its seed to the name"
    )
    add("--checkpoint", type=Path, help="each team adds its seed to the name")
    args, for_ppo = parser.parse_known_args()
    if not 1 <= args.seeds <= args.parallel or args.parallel % args.seeds:
        parser.error("--parallel must be a multiple of --seeds, and both at least 1")
    # A bad flag is reported once, and before anything starts.
    args.job_restarts = ppo.parse_arguments(for_ppo).job_restarts
    return args, for_ppo


def with_seed(path: Path, seed: int) -> Path:
    return path.with_stem(f"{path.stem}-seed{seed}")


def train(seed: int, args: argparse.Namespace, for_ppo: list[str]) -> float | None:
    """Run ppo.py in the current team. On its rank 0, return the mean of the last 100 returns."""
    log = with_seed(args.csv, seed)
    flags = [f"--parallel={omnidist.world_size()}", f"--seed={seed}", f"--csv={log}"]
    if args.checkpoint:
        flags.append(f"--checkpoint={with_seed(args.checkpoint, seed)}")
    sys.argv[1:] = [*for_ppo, *flags]
    ppo.main()
    if not omnidist.is_master():
        return None
    with log.open(newline="") as file:
        return float(list(csv.DictReader(file))[-1]["return_100"])


def main() -> None:
    args, for_ppo = parse_arguments()
    if omnidist.fork(args.parallel, max_restarts=args.job_restarts):
        sys.exit()
    if omnidist.world_size() % args.seeds:  # A launcher's number of ranks overrides --parallel.
        sys.exit(f"{omnidist.world_size()} ranks do not make {args.seeds} equal teams.")

    seed = args.seed + omnidist.get_rank() * args.seeds // omnidist.world_size()
    with omnidist.split(seed):
        score = train(seed, args, for_ppo)

    scores = {s: x for s, x in omnidist.all_gather_object((seed, score)) if x is not None}
    for seed, score in scores.items():
        omnidist.print_once(f"seed {seed}: return {score:.1f}")
    returns = np.array(list(scores.values()))
    omnidist.print_once(
        f"mean {returns.mean():.1f}, standard deviation {returns.std():.1f}, "
        f"from {returns.min():.1f} to {returns.max():.1f}"
    )


if __name__ == "__main__":
    main()
