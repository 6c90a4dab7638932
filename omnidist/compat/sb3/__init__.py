"""Stable-Baselines3 on all ranks' environments. Importing this module needs SB3."""

from typing import TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm

from omnidist.compat.sb3.trainer import Trainer
from omnidist.errors import hide_from_call_site

__all__ = ["distribute"]

hide_from_call_site("stable_baselines3", "sb3_contrib")

_Model = TypeVar("_Model", bound=BaseAlgorithm)


def distribute(model: _Model) -> _Model:
    """Change `model`, in place, so that `learn()` trains one model on all ranks' environments.

    Every rank must call it, and then `learn()`. Each number that SB3 was given is per rank, and
    must be equal on all. Now and at each `learn()`, all take rank 0's networks, optimizers,
    counters and normalising statistics. The other ranks' random generators and environments are
    seeded anew, and get `Monitor` files of their own. The model keeps the current group.

    The logger, the progress bar, `EvalCallback` and `CheckpointCallback` run on rank 0 only.
    `save` and `predict` are local, and what is saved loads in plain SB3. Returns `model`.
    """
    Trainer(model).install()
    return model
