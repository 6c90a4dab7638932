"""Times a backward pass under `replicate`, against `avg_grads` and DistributedDataParallel.

    python benchmarks/replicas.py --parallel 2
    python benchmarks/replicas.py --against main   # the extra time is over that commit's replicate

The time covers the forward pass, the backward pass and the averaging. The contenders are
interleaved in the same processes, after a check that their gradients agree. The last column adds a
step of SGD to both sides, so it includes the checks that `replicate` makes around optimizer steps.
Use an otherwise idle machine.
"""

import argparse
import copy
import importlib
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_pre_hooks as step_hooks

import against_commit
import omnidist
from harness import report
from harness.collective_cases import NETWORKS, mlp
from harness.report import Row
from harness.timing import Step, time_interleaved
from omnidist.compat.ddp import DDPHandler

BATCH = 64


def backward(model: nn.Module, batch: Tensor, then: Callable[[nn.Module], None] | None) -> Step:
    parameters = list(model.parameters())

    def step() -> None:
        for parameter in parameters:
            parameter.grad = None
        (model(batch) - 1).square().mean().backward()
        if then:
            then(model)

    return step


def with_update(step: Step, model: nn.Module, package: str | None) -> Step:
    """Add an optimizer step to `step`. Step hooks are global, so run only those of `package`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    hooks = {k: hook for k, hook in step_hooks.items() if hook.__module__.split(".")[0] == package}

    def update() -> None:
        step_hooks.clear()
        step_hooks.update(hooks)
        step()
        optimizer.step()

    return update


def extra_seconds(ours: Step, theirs: Step, seconds: float) -> float:
    """Return how much longer `ours` takes than `theirs`.

    They alternate call by call, since the difference is smaller than the machine's drift in speed.
    The mean over a block of 100 pairs includes the periodic check of the parameters, and the median
    over blocks leaves out stalls.
    """
    for _ in range(5):  # Skip the checks that `replicate` makes only in a run's first steps.
        ours()
        theirs()
    blocks: list[float] = []
    end = time.monotonic() + seconds
    while not blocks or omnidist.dist_all(time.monotonic() < end):
        total = 0.0
        for _ in range(100):
            start = time.perf_counter()
            ours()
            middle = time.perf_counter()
            theirs()
            total += (middle - start) - (time.perf_counter() - middle)
        blocks.append(total / 100)
    return omnidist.dist_avg(statistics.median(blocks)).item()


def extras_of_a_pair(
    model: nn.Module, batch: Tensor, seconds: float, earlier: Any, is_ours_second: int
) -> tuple[float, float]:
    """Return the extra time of a pass under `replicate`, without and with an optimizer step."""
    copies = [copy.deepcopy(model), copy.deepcopy(model)]
    own, twin = copies.pop(is_ours_second), copies.pop()
    replicas = [omnidist.replicate(own), *([earlier.replicate(twin)] if earlier else [])]
    ours = backward(own, batch, None)
    theirs = backward(twin, batch, None if earlier else omnidist.avg_grads)
    without_step, hooks = extra_seconds(ours, theirs, seconds), dict(step_hooks)
    ours = with_update(ours, own, "omnidist")
    theirs = with_update(theirs, twin, earlier and earlier.__name__)
    with_step = extra_seconds(ours, theirs, seconds)
    step_hooks.update(hooks)
    for replica in replicas:
        replica.remove()
    return without_step, with_step


def compare(
    handler: DDPHandler, widths: tuple[int, ...], seconds: float, earlier: Any
) -> list[Row]:
    model, batch = mlp(widths), torch.randn(BATCH, widths[0])
    replica = omnidist.replicate(model)
    models = {
        "replicate": model,
        "avg_grads": copy.deepcopy(model),
        "DistributedDataParallel": DistributedDataParallel(
            copy.deepcopy(model), gradient_as_bucket_view=True, static_graph=True
        ),
        "the same with omnidist's hook": handler.wrap_model(copy.deepcopy(model)),
    }
    steps = {
        name: backward(each, batch, omnidist.avg_grads if name == "avg_grads" else None)
        for name, each in models.items()
    }
    for name, step in steps.items():
        step()
        for own, other in zip(model.parameters(), models[name].parameters(), strict=True):
            torch.testing.assert_close(own.grad, other.grad)
    rows = time_interleaved(steps, seconds)
    replica.remove()
    # A model's place in memory changes its time by several µs, so use new copies every second.
    count = math.ceil(seconds)
    pairs = [extras_of_a_pair(model, batch, seconds / count, earlier, n % 2) for n in range(count)]
    columns = (
        f"more than {'the commit' if earlier else 'avg_grads'}, µs",
        "the same with a step, µs",
    )
    medians = [statistics.median(each) * 1e6 for each in zip(*pairs, strict=True)]
    extra = dict(zip(columns, medians, strict=True))
    about = {"ranks": handler.world_size, "network": "-".join(map(str, widths))}
    return [
        about | row | (extra if row["by"] == "replicate" else dict.fromkeys(extra)) for row in rows
    ]


def import_commit(commit: str, folder: str) -> Any:
    """Build the commit's package in rank 0's folder, and import it on every rank."""
    if omnidist.is_master():
        against_commit.build(commit, Path(folder))
    sys.path.append(omnidist.broadcast_object(folder))
    return importlib.import_module(against_commit.EARLIER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parallel", type=int, default=2, help="the number of ranks")
    parser.add_argument("--seconds", type=float, default=5, help="for each timing of a network")
    parser.add_argument("--against", metavar="COMMIT", help="whose replicate to compare with")
    options = parser.parse_args()
    if options.parallel < 2:
        parser.error("--parallel must be at least 2")
    if omnidist.fork(options.parallel):
        sys.exit()
    handler = DDPHandler()
    torch.manual_seed(omnidist.get_rank())
    with tempfile.TemporaryDirectory() as folder:
        earlier = options.against and import_commit(options.against, folder)
        tables = [compare(handler, widths, options.seconds, earlier) for widths in NETWORKS]
    rows = [row for table in tables for row in table]
    if handler.is_main:
        report.write(report.FOLDER / "replicas", report.table(rows), rows)


if __name__ == "__main__":
    main()
