"""Times the working tree's calls against an earlier commit's, interleaved in the same processes.

    python benchmarks/against_commit.py main

A ratio is the working tree's time divided by the commit's. Use an otherwise idle machine.
"""

import argparse
import copy
import importlib
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import omnidist
from harness import report
from harness.collective_cases import NETWORKS, mlp
from harness.report import Row
from harness.timing import Step, time_interleaved
from omnidist.testing import RankPool

REPOSITORY = Path(__file__).resolve().parent.parent
EARLIER = "omnidist_earlier"


def build(commit: str, folder: Path) -> None:
    """Build the commit's package under another name, so that one process can import both."""
    command = ["git", "archive", "--end-of-options", commit]
    archive = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-xf", "-"], cwd=folder, input=archive, check=True)
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=folder, check=True)
    for path in (folder / "omnidist").rename(folder / EARLIER).rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace("omnidist", EARLIER), "utf-8")


def calls(package: Any, models: list[torch.nn.Module]) -> dict[str, Step]:
    values, tensor = np.arange(1000, dtype=np.float32), torch.ones(1000)
    parts = [torch.empty(1000) for _ in range(package.world_size())]
    half = copy.deepcopy(models[0]).half()
    half(torch.ones(NETWORKS[0][0]).half()).sum().backward()
    steps: dict[str, Step] = {
        "barrier": package.barrier,
        "dist_avg of a number": partial(package.dist_avg, 0.5),
        "dist_avg of an array": partial(package.dist_avg, values),
        "dist_cat": partial(package.dist_cat, tensor),
        "all_gather": partial(package.all_gather, parts, tensor),
        "gather": partial(package.gather, tensor, parts if package.is_master() else None),
        "check_synced": partial(package.check_synced, models[0]),
        "avg_grads, in half precision": partial(package.avg_grads, half),
        "dist_statistics_scalar": partial(package.dist_statistics_scalar, values, True),
        "avg_tensor of 4 KB": partial(package.avg_tensor, tensor),
        "all_gather_object": partial(package.all_gather_object, {"return": 1.0}),
        "reduce_metrics": partial(package.reduce_metrics, {"return": [1.0, 2.0], "kl": 0.01}),
        "sync_params": partial(package.sync_params, models[0]),
    }
    for widths, model in zip(NETWORKS, models, strict=True):
        steps[f"avg_grads, {'-'.join(map(str, widths))}"] = partial(package.avg_grads, model)
    return steps


def compare(folder: str, seconds: float) -> list[Row]:
    """Time both packages on this rank. The earlier one adopts the group that already exists."""
    sys.path.append(folder)
    torch.manual_seed(0)
    models = [mlp(widths) for widths in NETWORKS]
    for widths, model in zip(NETWORKS, models, strict=True):
        model(torch.ones(1, widths[0])).sum().backward()
    earlier, ours = calls(importlib.import_module(EARLIER), models), calls(omnidist, models)
    rows = []
    for name in ours:
        then, now = time_interleaved({"then": earlier[name], "now": ours[name]}, seconds)
        times = {"the commit, µs": then["median, µs"], "now, µs": now["median, µs"]}
        rows.append({"ranks": omnidist.world_size(), "call": name, **times, "ratio": now["ratio"]})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("commit")
    add("--parallel", type=int, nargs="+", default=[2])
    add("--seconds", type=float, default=5, help="for each call")
    add("--out", type=Path, default=report.FOLDER / "against_commit", help="without a suffix")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        build(options.commit, Path(folder))
        for size in options.parallel:
            with RankPool(size, env={"OMP_NUM_THREADS": "1"}, timeout=3600) as pool:
                rows += pool.run(compare, folder, options.seconds)[0]
    report.write(options.out, report.table(rows), rows)


if __name__ == "__main__":
    main()
