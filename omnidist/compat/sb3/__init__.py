"""Runs Stable-Baselines3 (SB3) on all ranks or all cores. Importing this package needs SB3."""

from typing import TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm

from omnidist import Replica  # noqa: F401 (This gives the classes their public module names.)
from omnidist.compat.sb3.trainer import Trainer
from omnidist.compat.sb3.vec_env import ParallelVecEnv
from omnidist.errors import hide_from_call_site

__all__ = ["ParallelVecEnv", "distribute"]

ParallelVecEnv.__module__ = __name__

hide_from_call_site("stable_baselines3", "sb3_contrib")

_Model = TypeVar("_Model", bound=BaseAlgorithm)


def distribute(model: _Model) -> _Model:
    """Change `model`, in place, so that `learn()` trains one model on all ranks' environments.

    Returns `model`. Every rank must call `distribute`, and then `learn()`. Each number that you
    give Stable-Baselines3, such as `batch_size` or `total_timesteps`, counts what one rank does,
    and must be equal on all ranks. The model always trains in the group that is current now.

    In this call and at each `learn()`, all ranks take rank 0's networks, optimizers, counters and
    normalisation statistics. On ranks other than 0, the random generators and environments get new
    seeds, and each `Monitor` gets a file of its own.

    The logger, the progress bar, `EvalCallback` and `CheckpointCallback` run on rank 0 only. Any
    rank may call `save` or `predict` by itself, and a saved model loads without omnidist.
    """
    Trainer(model).install()
    return model
