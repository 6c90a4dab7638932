"""Times every collective in a lone process, and compares it with only reading the same input.

python benchmarks/lone.py
"""

import argparse
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

import omnidist as od
from harness import report
from harness.collective_cases import NETWORKS, mlp
from harness.timing import Step, time_interleaved


def calls() -> dict[str, tuple[Step, Step]]:
    """Return each call, paired with a baseline that only converts or reads the call's input."""
    model = mlp(NETWORKS[0])
    model(torch.ones(1, NETWORKS[0][0])).sum().backward()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step()
    tensor, parts, array = (
        torch.randn(1000),
        [torch.empty(1000)],
        np.ones(1000, np.float32).cumsum(),
    )
    metrics: dict[str, Any] = {"return": [1.0, 2.0, 4.0], "kl": 0.01}

    def nothing() -> None:
        pass

    def number() -> object:
        return torch.tensor(0.5, dtype=torch.float64)

    def state() -> object:
        return list(model.parameters()), list(model.buffers())

    return {
        "get_rank()": (od.get_rank, nothing),
        "barrier()": (od.barrier, nothing),
        "should_stop()": (od.should_stop, nothing),
        "dist_any(flag)": (lambda: od.dist_any(True), nothing),
        "dist_avg(number)": (lambda: od.dist_avg(0.5), number),
        "dist_sum(int)": (lambda: od.dist_sum(3), lambda: torch.tensor(3)),
        "dist_avg(tensor, weight)": (lambda: od.dist_avg(tensor, 2), tensor.clone),
        "dist_max(array)": (lambda: od.dist_max(array), lambda: torch.tensor(array)),
        "dist_op(tensor, name)": (lambda: od.dist_op(tensor, "min"), tensor.clone),
        "dist_cat(tensor)": (lambda: od.dist_cat(tensor), tensor.clone),
        "dist_statistics_scalar(array, True)": (
            lambda: od.dist_statistics_scalar(array, True),
            lambda: array.astype(np.float64),
        ),
        "dist_statistics_scalar(tensor)": (
            lambda: od.dist_statistics_scalar(tensor),
            tensor.double,
        ),
        "reduce_metrics(two keys)": (
            lambda: od.reduce_metrics(metrics),
            lambda: [np.array(value) for value in metrics.values()],
        ),
        "avg_tensor(tensor)": (lambda: od.avg_tensor(tensor), nothing),
        "all_reduce(tensor)": (lambda: od.all_reduce(tensor), nothing),
        "broadcast(tensor, 0)": (lambda: od.broadcast(tensor, 0), nothing),
        "all_gather(list, tensor)": (
            lambda: od.all_gather(parts, tensor),
            lambda: parts[0].copy_(tensor),
        ),
        "broadcast_object(dict)": (
            lambda: od.broadcast_object(metrics),
            lambda: pickle.dumps(metrics),
        ),
        "all_gather_object(dict)": (
            lambda: od.all_gather_object(metrics),
            lambda: pickle.loads(pickle.dumps(metrics)),
        ),
        "avg_grads(module)": (
            lambda: od.avg_grads(model),
            lambda: [param.grad for param in model.parameters()],
        ),
        "sync_params(module)": (lambda: od.sync_params(model), state),
        "avg_params(module)": (lambda: od.avg_params(model), state),
        "check_synced(module)": (lambda: od.check_synced(model), state),
        "sync_optimizer(Adam)": (lambda: od.sync_optimizer(optimizer), optimizer.state_dict),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=0.3, help="for each call")
    parser.add_argument("--out", type=Path, default=report.FOLDER / "lone", help="without a suffix")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for name, (call, read) in calls().items():
        ours, reading = (
            r["median, µs"] for r in time_interleaved({"": call, "read": read}, options.seconds)
        )
        rows.append(
            {"call": name, "µs": ours, "reading the input": reading, "beyond": ours - reading}
        )
    report.write(options.out, report.table(rows, dict.fromkeys(list(rows[0])[1:], ".1f")), rows)


if __name__ == "__main__":
    main()
