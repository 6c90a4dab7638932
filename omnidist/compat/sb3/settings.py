"""Checks that an SB3 model can be distributed, and that it is equal on all ranks."""

import inspect
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from omnidist.calls.call import Call
from omnidist.calls.serialize import gather_small
from omnidist.compat.sb3.envs import normalizers
from omnidist.compat.sb3.networks import learned_state
from omnidist.errors import (
    DesyncError,
    MismatchError,
    call_site,
    ranks_by_value,
    short_path,
    warn_at_call_site,
)
from omnidist.ops.state import check_synced
from omnidist.runtime.identity import get_device, node_rank
from omnidist.system.devices import gpu_identity

_MAY_DIFFER = {"seed", "verbose"}
_SCHEDULES = {"learning_rate", "clip_range", "clip_range_vf"}
_REFUSED = {
    "TRPO": "its step comes from a search on each rank's own data, not from backward()",
    "ARS": "it has no gradients to average",
}


def check_model(name: str, model: Any) -> None:
    """Raise if the ranks' settings differ or the algorithm cannot be distributed. Collective."""
    with Call(name) as call:
        if not isinstance(model, BaseAlgorithm):
            raise TypeError(f"model must be a Stable-Baselines3 model, not {type(model).__name__}")
        require_equal(call, settings_of(model))
    kinds = {kind.__name__ for kind in type(model).__mro__}
    reasons = [reason for kind, reason in _REFUSED.items() if kind in kinds]
    if not isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm):
        reasons.append("it is neither an OnPolicyAlgorithm nor an OffPolicyAlgorithm")
    if reasons:
        raise TypeError(f"{type(model).__name__} cannot be distributed: {reasons[0]}")
    if isinstance(every := getattr(model, "train_freq", None), TrainFreq) and (
        every.unit is TrainFrequencyUnit.EPISODE
    ):
        raise ValueError(
            "train_freq in episodes cannot be distributed: the ranks' episodes differ in length. "
            "Give it in steps, such as train_freq=64 with gradient_steps=64."
        )


def check_learned_state(model: BaseAlgorithm, method: str) -> None:
    """Raise DesyncError if the ranks have learned different values. Collective.

    `replicate`'s own check misses a model that learns without `backward()`, or for too few steps.
    """
    try:
        check_synced(learned_state(model))
    except DesyncError as error:
        what = str(error).partition("\n")[0]
        raise DesyncError(
            f"After {type(model).__name__}.{method}(), {what} Either it learns from something "
            "other than the gradients of backward(), and cannot be distributed; or a schedule or a "
            "callback differs between the ranks; or their hosts' CPUs round differently."
        ) from None


def require_equal(call: Call, settings: Mapping[str, object]) -> None:
    """Raise a MismatchError that lists the settings in which the ranks differ. Collective."""
    ranks = gather_small(call, dict(settings))
    lines = []
    for key in dict.fromkeys(key for each in ranks for key in each):
        values = [each.get(key) for each in ranks]
        if len(sides := ranks_by_value(values)) > 1:
            where = (f"{values[side[0]]} on {call.group.name_members(side)}" for side in sides)
            lines.append(f"  {key} is {', '.join(where)}\n")
    if lines:
        raise MismatchError(
            f"the ranks' settings differ in {call.name} at {short_path(call_site())}"
            f"{call.group.in_group_phrase}:\n{''.join(lines)}"
            "Every number that SB3 is given is per rank, and must be equal on all."
        )


def check_gpus(model: BaseAlgorithm) -> None:
    """Warn if a host has several GPUs, but its ranks all use the default one. Collective."""
    with Call("distribute") as call:
        gpu = None
        is_default = model.device == torch.device("cuda") and get_device().type != "cuda"
        if is_default and torch.cuda.device_count() > 1:
            gpu = gpu_identity(f"cuda:{torch.cuda.current_device()}", "")
        ranks = gather_small(call, (node_rank(), gpu))
    gpus = [each for host, each in ranks if host == node_rank()]
    if call.rank == 0 and gpu and len(gpus) > 1 and set(gpus) == {gpu}:
        warn_at_call_site(
            f"All {len(gpus)} ranks on this host share GPU {torch.cuda.current_device()}, though "
            f'it has {torch.cuda.device_count()} GPUs. To spread them, pass device="cuda" to '
            "fork(), launch() or init(), before the model is made."
        )


def settings_of(model: BaseAlgorithm) -> dict[str, object]:
    """Return the numbers that the model and its `VecNormalize` were given, by name."""
    found = {"the algorithm": type(model).__name__, "n_envs": getattr(model, "n_envs", None)}
    found |= _constructor_settings("", model)
    for depth, wrapper in enumerate(normalizers(model.env)):
        found |= _constructor_settings(f"{'the inner ' * bool(depth)}VecNormalize's ", wrapper)
    return found


def _constructor_settings(prefix: str, item: object) -> Iterator[tuple[str, Any]]:
    """Yield the numbers in each attribute of `item` that is named after a constructor parameter."""
    constructors = [
        vars(kind)["__init__"] for kind in type(item).__mro__ if "__init__" in vars(kind)
    ]
    names = {name for each in constructors for name in inspect.signature(each).parameters}
    for name in sorted((names - _MAY_DIFFER) & vars(item).keys()):
        yield from _numbers(prefix + name, vars(item)[name])


def _numbers(name: str, value: object) -> Iterator[tuple[str, object]]:
    if name in _SCHEDULES and callable(value):
        value = value(1.0)  # the schedule's value at the start of training
    if isinstance(value, TrainFreq):
        yield name, f"{value.frequency} ({value.unit.value})"
    elif isinstance(value, numbers.Real):
        yield name, value if value == value else "NaN"
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers(f"{name}[{key!r}]", item)
