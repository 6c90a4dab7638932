"""Save pickles of omnidist's public objects, as a fixture that every later release must load.

    python tools/save_pickles.py tests/fixtures/pickles_v4.pkl

Run it when a public object changes how it pickles, and give the file the next number. It uses only
public names, so with PYTHONPATH set to an older checkout it makes that release's pickles.
"""

import importlib
import pickle
import sys
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch

import omnidist
import reference
from omnidist.compat.ddp import DDPHandler
from omnidist.compat.lightning import SimpleCluster

ERRORS = "OmnidistError MismatchError PeerLostError CollectiveTimeout DesyncError LaunchError"


def references() -> dict[str, bytes]:
    """Return a pickle of each public function and class, by its public name."""
    return {
        f"{module.__name__}:{name}": pickle.dumps(getattr(module, name), 0)
        for module in map(importlib.import_module, reference.MODULES)
        for name in module.__all__
        if name != "ReduceOp"  # It is torch's.
    }


def model() -> torch.nn.Module:
    """Return a model whose normaliser has synced one sample, and has one more pending."""
    normalizer = omnidist.RunningMeanStd(2)
    normalizer.update([1.0, 10.0])
    normalizer.sync()
    normalizer.update([3.0, 30.0])
    result = torch.nn.Sequential(normalizer, torch.nn.Linear(2, 1))
    vars(result).update(average=omnidist.dist_avg, replica=omnidist.replicate(result))
    return result


def tracker() -> Any:
    """Return Gymnasium's statistics of four rows before a sync, and of two since."""
    env: Any = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
    samples = np.arange(24.0).reshape(6, 4)
    env.obs_rms.update(samples[:4])
    omnidist.sync_normalizers(env)
    env.obs_rms.update(samples[4:])
    return env.obs_rms


def inert() -> Any:
    """Return what `master_only` gives to a rank other than rank 0."""
    return omnidist.launch(lambda: omnidist.master_only(list)(), 2)[1]


def objects() -> dict[str, Any]:
    """Return one object of each kind that a user can hold and pickle."""
    with omnidist.profile() as profile:
        omnidist.dist_sum(torch.ones(3))
    rollout = omnidist.Rollout(5)
    list(rollout)
    omnidist.send("hello", 0, tag=7)
    return {
        "references": references(),
        "errors": [getattr(omnidist, name)(name.lower()) for name in ERRORS.split()],
        "summary": omnidist.reduce_metrics({"return": [10, 30]})["return"],
        "message": omnidist.recv(tag=7),
        "profile": profile,
        "model": model(),
        "tracker": tracker(),
        "rollout": rollout,
        "inert": inert(),
        # Pickled separately, since loading it imports Lightning.
        "lightning": pickle.dumps(SimpleCluster(), 4),
        "handler": DDPHandler(),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(objects(), 4))
