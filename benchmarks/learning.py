"""Checks that examples/ppo.py reaches CleanRL's published returns, with CleanRL's settings.

    python benchmarks/learning.py
    python benchmarks/learning.py --envs CartPole-v1 Acrobot-v1
    python benchmarks/learning.py --report-only

Runs go one after another, and finished ones are kept and not repeated. The table and the figure
show all kept runs. The times mean something only on an otherwise idle machine.
"""

import argparse
import itertools
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

REPOSITORY = Path(__file__).resolve().parent.parent
SEEDS = (1, 2, 3)

# The defaults of CleanRL's ppo.py and ppo_continuous_action.py. The latter has one environment;
# examples/ppo.py gives each rank one, and keeps the batch size.
SHARED = "--gamma 0.99 --gae-lambda 0.95 --clip 0.2 --max-kl inf --target-return inf"
CLASSIC = (
    "--steps 500000 --num-envs 4 --batch 512 --minibatches 4 --epochs 4 --lr 2.5e-4 "
    "--entropy-bonus 0.01 --no-normalize"
)
MUJOCO = (
    "--steps 1000000 --num-envs 1 --batch 2048 --minibatches 32 --epochs 10 --lr 3e-4 "
    "--entropy-bonus 0 --normalize"
)


@dataclass(frozen=True)
class Task:
    settings: str
    ranks: tuple[int, ...]
    # From https://docs.cleanrl.dev/rl-algorithms/ppo/
    published: float
    published_std: float


TASKS = {
    "CartPole-v1": Task(CLASSIC, (1, 2), 490.04, 6.12),
    "Acrobot-v1": Task(CLASSIC, (1, 2), -86.36, 1.32),
    "Hopper-v4": Task(MUJOCO, (2,), 2382.86, 271.74),
}

Run = NDArray[np.void]  # ppo.py's CSV, with its columns as fields.
Kept = dict[str, dict[int, list[Run]]]  # By environment, then by number of ranks.


def log_path(folder: Path, env: str, ranks: int, seed: int) -> Path:
    return folder / f"{env}-ranks{ranks}-seed{seed}.csv"


def train(folder: Path, env: str, ranks: int, seed: int) -> None:
    finished = log_path(folder, env, ranks, seed)
    if finished.exists():
        return
    print(f"{env}, --parallel {ranks}, --seed {seed}", flush=True)
    partial, checkpoint = finished.with_suffix(".partial"), finished.with_suffix(".pt")
    settings = f"{SHARED} {TASKS[env].settings}".split()
    command = [sys.executable, str(REPOSITORY / "examples" / "ppo.py"), "--env", env, *settings]
    command += ["--parallel", str(ranks), "--seed", str(seed)]
    subprocess.run([*command, "--csv", str(partial), "--checkpoint", str(checkpoint)], check=True)
    partial.rename(finished)
    checkpoint.unlink()


def read(path: Path) -> Run:
    return np.atleast_1d(np.genfromtxt(path, delimiter=",", names=True))


def kept_runs(folder: Path) -> Kept:
    kept: Kept = {}
    for env, task in TASKS.items():
        for ranks, seed in itertools.product(task.ranks, SEEDS):
            if (path := log_path(folder, env, ranks, seed)).exists():
                kept.setdefault(env, {}).setdefault(ranks, []).append(read(path))
    return kept


def table(kept: Kept) -> str:
    lines = [
        "| environment | steps | ranks | final return | each seed | CleanRL | seconds a run |",
        "| --- | ---: | ---: | ---: | --- | ---: | ---: |",
    ]
    for env, by_ranks in kept.items():
        for ranks, runs in by_ranks.items():
            finals = np.array([run["return_100"][-1] for run in runs])
            cells = [
                env,
                f"{runs[0]['steps'][-1]:,.0f}",
                str(ranks),
                f"{finals.mean():.1f} ± {finals.std():.1f}",
                ", ".join(f"{final:.1f}" for final in finals),
                f"{TASKS[env].published:.1f} ± {TASKS[env].published_std:.1f}",
                f"{np.median([run['seconds'][-1] for run in runs]):.0f}",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + (
        "\n\nA run's final return is the mean of its last 100 training episodes. The table has its"
        "\nmean and population standard deviation over the seeds, and the median time."
    )


def plot(kept: Kept, path: Path) -> None:
    figure = Figure(figsize=(4 * len(kept), 6), layout="constrained")
    grid = figure.subplots(2, len(kept), sharey="col", squeeze=False)
    views = [("steps", 1000, "thousands of steps"), ("seconds", 1, "wall time (s)")]
    for column, (env, by_ranks) in zip(grid.T, kept.items(), strict=True):
        for axes, (field, unit, label) in zip(column, views, strict=True):
            for ranks, runs in by_ranks.items():
                color = f"C{ranks - 1}"
                # Every seed logs at the same steps, so their rows line up.
                x = np.mean([run[field] for run in runs], 0) / unit
                returns = np.array([run["return_100"] for run in runs])
                name = f"{ranks} rank{'s' * (ranks > 1)}"
                axes.plot(x, returns.mean(0), color=color, label=name)
                axes.fill_between(x, returns.min(0), returns.max(0), color=color, alpha=0.2, lw=0)
            axes.axhline(TASKS[env].published, color="0.3", ls="--", lw=1, label="CleanRL, final")
            axes.set_xlabel(label)
            axes.grid(alpha=0.3)
        column[0].set_title(env)
        column[0].legend(loc="lower right")
    figure.supylabel("return of the last 100 episodes: mean and range of the seeds", size="medium")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--envs", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--report-only", action="store_true", help="train nothing")
    parser.add_argument("--runs", type=Path, default=REPOSITORY / "runs" / "learning")
    parser.add_argument("--figure", type=Path, default=REPOSITORY / "docs" / "learning.png")
    args = parser.parse_args()

    if not args.report_only:
        for seed, env in itertools.product(SEEDS, args.envs):
            for ranks in TASKS[env].ranks:
                train(args.runs, env, ranks, seed)

    kept = kept_runs(args.runs)
    if not kept:
        sys.exit(f"There is no finished run in {args.runs}.")
    text = table(kept)
    (args.runs / "table.md").write_text(text + "\n", encoding="utf-8")
    plot(kept, args.figure)
    print(f"\n{text}\n\nWrote {args.runs / 'table.md'} and {args.figure}.")


if __name__ == "__main__":
    main()
