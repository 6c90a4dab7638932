"""Times the script of docs/tutorial.md before and after its first two steps, as whole commands.

    python benchmarks/porting.py

The plain script runs with one thread and with torch's default, and the quicker is the baseline.
It needs `gymnasium[mujoco]`. Use an otherwise idle machine.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness import report
from harness.alternating_runs import Run, run_in_turns

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))
import tutorial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the script.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--out", type=Path, default=report.FOLDER / "porting")
    options, flags = parser.parse_known_args()
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    (plain, plain_script), with_vector, with_ranks, *_ = tutorial.scripts().items()
    baselines = [
        (plain, plain_script, env),
        (f"{plain}, 1 thread", plain_script, env | {"OMP_NUM_THREADS": "1"}),
    ]
    field = [*baselines, (*with_vector, env), (*with_ranks, env)]
    runs: dict[str, list[Run]] = {name: [] for name, _, _ in field}
    with tempfile.TemporaryDirectory() as folder:
        for seed in options.seeds:
            for number, (name, script, own_env) in enumerate(field):
                (path := Path(folder, f"train{number}.py")).write_text(script, encoding="utf-8")
                runs[name].append(
                    Run([sys.executable, str(path), f"--seed={seed}", *flags], own_env)
                )
            run_in_turns([each[-1] for each in runs.values()])
    seconds = {name: median(run.seconds for run in each) for name, each in runs.items()}
    baseline = min(seconds[name] for name, _, _ in baselines)
    rows = [
        {
            "script": name,
            "seconds": seconds[name],
            "speed-up": baseline / seconds[name],
            "final return, each seed": ", ".join(f"{run.curve[-1][2]:.0f}" for run in each),
        }
        for name, each in runs.items()
    ]
    report.write(options.out, report.table(rows, {"speed-up": ".2f"}), rows)


if __name__ == "__main__":
    main()
