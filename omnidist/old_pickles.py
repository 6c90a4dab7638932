"""Loads the pickles of releases that named a private module for each class and function.

Each of those modules that no longer exists is an alias of this one, which finds any name in them.
Pickles now name only public modules, so both tables are final.
"""

import pkgutil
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
    world world.group world.identity world.lifecycle world.placement
    cluster
"""
# What such pickles name, besides the attributes of `omnidist`.
_PRIVATE_NAMES = {
    "Placement": "omnidist.cluster.placement:Placement",
    "SharedTracker": "omnidist.rl.gym_statistics:SharedTracker",
    "Spread": "omnidist.ops.statistics:MeanVar",
    "call_in_worker": "omnidist.rl.sub_envs:call_in_worker",
}


def add_aliases() -> None:
    """Make this module stand in `sys.modules` for each listed module that is gone."""
    for name in _MODULES.split():
        path = Path(__file__).parent.joinpath(*name.split("."))
        if not (path.with_suffix(".py").exists() or (path / "__init__.py").exists()):
            sys.modules[f"omnidist.{name}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):  # With omnidist's `__path__`, this would pass for the package.
        raise AttributeError(name)
    return pkgutil.resolve_name(_PRIVATE_NAMES.get(name, f"omnidist:{name}"))
