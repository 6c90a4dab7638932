"""Lets old pickles load, which refer to private modules that have since been moved or removed.

This module is imported in place of each such module, and looks up the name that a pickle asks for.
New pickles refer only to public modules, so the two tables below need never grow.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

_MODULES = """
    collectives errors gradients replicas stats torch_style
    launcher.forking launcher.launching
    ops.backward ops.collectives ops.gradients ops.groups ops.messages ops.moments ops.replicas
    ops.statistics ops.torch_style
    rl.checkpoint rl.metrics rl.normalizer rl.profiling rl.published rl.queue rl.ranks rl.runs
    rl.spread rl.stopping rl.stragglers rl.subenvs rl.trackers rl.wrappers
    cluster world world.group world.identity world.lifecycle world.placement
"""
# The names in old pickles that are not attributes of `omnidist`, and where each is defined.
_PRIVATE_NAMES = {
    "Placement": ("omnidist.cluster.placement", "Placement"),
    "SharedTracker": ("omnidist.rl.gym_statistics", "SharedTracker"),
    "Spread": ("omnidist.ops.mean_var", "MeanVar"),
    "call_in_worker": ("omnidist.rl.sub_envs", "call_in_worker"),
}


def add_aliases() -> None:
    """Register this module in `sys.modules` under each name in `_MODULES` that has no file."""
    for name in _MODULES.split():
        path = Path(__file__).parent.joinpath(*name.split("."))
        if not (path.with_suffix(".py").exists() or (path / "__init__.py").exists()):
            sys.modules[f"omnidist.{name}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # With omnidist's `__path__`, this module would act as a package.
        raise AttributeError(name)
    module, attribute = _PRIVATE_NAMES.get(name, ("omnidist", name))
    return getattr(importlib.import_module(module), attribute)
