"""Searches an SB3 model for its networks and optimizers, which a subclass need not declare."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv
from torch.nn import Module
from torch.optim import Optimizer

from omnidist.arrays.modules import TargetItem

_NOT_SEARCHED = BaseAlgorithm, BaseCallback, VecEnv, type


def learned_state(model: Any) -> list[TargetItem]:
    """Return the model's networks, optimizers and other saved tensors, in a fixed order."""
    found: list[TargetItem] = [model.policy]
    for name in model._get_torch_save_params()[1]:
        if (tensor := attrgetter(name)(model)) is not None:
            found.append(tensor)
    found += _modules_and_optimizers(model)
    return list({id(item): item for item in found}.values())


def _modules_and_optimizers(owner: object, depth: int = 1) -> Iterator[Module | Optimizer]:
    for item in _attribute_values(owner):
        if isinstance(item, Optimizer):
            yield item
        elif isinstance(item, Module):
            yield item
            for module in item.modules():
                yield from (each for each in vars(module).values() if isinstance(each, Optimizer))
        elif depth and hasattr(item, "__dict__") and not isinstance(item, _NOT_SEARCHED):
            parts = list(_modules_and_optimizers(item, depth - 1))
            if any(isinstance(part, Optimizer) for part in parts):  # `item` trains something.
                yield from parts


def _attribute_values(owner: object) -> Iterator[object]:
    for _, value in sorted(vars(owner).items()):
        if isinstance(value, dict):
            value = list(value.values())
        yield from value if isinstance(value, list | tuple) else [value]
