"""Times OmniSafe's PPOLag on two ranks, on its own distributed module and on omnidist.

    python benchmarks/omnisafe_speed.py

It needs OmniSafe 0.5.0, as `make bench` installs it. Whole jobs on the two alternate. Only
`Agent.learn` is timed, without the launch. Use an otherwise idle machine.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import report

TESTS = Path(__file__).resolve().parent.parent / "tests"
MODULES = ["omnidist", "omnisafe"]
STEPS = 4000


def train(module: str) -> None:
    """Train with OmniSafe's defaults and toy environment, but with equal work in every epoch."""
    sys.path.append(str(TESTS))
    importlib.import_module("support.omnisafe_mocks").install()
    if module == "omnidist":
        sys.modules["omnisafe.utils.distributed"] = importlib.import_module("omnidist")
    settings = {
        "train_cfgs": {"parallel": 2, "total_steps": STEPS, "torch_threads": 1},
        "algo_cfgs": {"steps_per_epoch": STEPS // 2, "update_iters": 10, "kl_early_stop": False},
        "logger_cfgs": {"use_tensorboard": False},
    }
    agent = importlib.import_module("omnisafe").Agent("PPOLag", "Simple-v0", custom_cfgs=settings)
    start = time.perf_counter()
    agent.learn()
    if os.environ["RANK"] == "0":
        Path("seconds").write_text(str(time.perf_counter() - start))


def seconds_on(module: str) -> float:
    report.progress(f"PPOLag on {module}")
    # OmniSafe starts the torchrun that it finds on PATH.
    env = os.environ | {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    command = [sys.executable, os.path.abspath(__file__), "--train", module]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if not (result := Path(folder, "seconds")).exists():
            sys.exit(f"PPOLag on {module} failed:\n{done.stderr}")
        return float(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--rounds", type=int, default=3, help="jobs on each module")
    add("--out", type=Path, default=report.FOLDER / "omnisafe", help="without a suffix")
    add("--train", choices=MODULES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(options.train)
        return
    rounds = [[seconds_on(module) for module in MODULES] for _ in range(options.rounds)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    rows = [
        {"module": name, "seconds": each, "steps/s": STEPS / each, "ratio": each / medians[0]}
        for name, each in zip(MODULES, medians, strict=True)
    ]
    report.write(options.out, report.table(rows), rows)


if __name__ == "__main__":
    main()
