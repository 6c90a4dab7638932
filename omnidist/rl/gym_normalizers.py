"""Implements `sync_normalizers`, which merges the statistics of Gymnasium's wrappers over ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.calls.serialize import gather_small
from omnidist.ops.mean_var import MeanVar


@eager
def sync_normalizers(env: Any, state: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Merge all ranks' statistics in `env`'s NormalizeObservation and NormalizeReward wrappers.

    Every rank must call it, and the wrappers are changed in place. `env` is a single or a vector
    Gymnasium environment. The wrappers of a vector's sub-environments are merged with each other
    too. Each sample counts once, however often you call this.

    Returns the merged statistics, for a checkpoint. Passing them as `state` restores them, and
    drops what the wrappers have seen since, so pass `state` only when you resume. If `env` lacks
    one of the two kinds of wrapper, as an evaluation env may, that part of `state` is ignored.
    """
    with Call("sync_normalizers") as call:
        import gymnasium  # imported here, since it is an optional dependency

        from omnidist.rl.gym_statistics import Trackers

        if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
            raise TypeError(f"env must be a Gymnasium Env or VectorEnv, not {type(env).__name__}")
        trackers = Trackers(env)
        if not (shapes := trackers.shapes):
            raise ValueError(f"{env} has no NormalizeObservation or NormalizeReward wrapper")
        call.options = ", ".join(f"{name} of shape {shape}" for name, shape in shapes.items())
        if state is None:
            parts = gather_small(call, trackers.unsynced(with_pooled=call.rank == 0))
        else:
            call.options += ", restoring a state"
            parts = gather_small(call, _read_state(state, shapes))[:1]
    pooled = trackers.pool(parts)
    return {
        name: {"mean": np.array(mean), "var": np.array(var), "count": count, "dtype": dtype}
        for name, ((count, mean, var), dtype) in pooled.items()
    }


def _read_state(state: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[MeanVar, str]]:
    saved = {}
    try:
        for name, each in state.items():
            mean_var = MeanVar.of(each["count"], each["mean"], each["var"])
            saved[name] = mean_var, np.dtype(each["dtype"]).name
    except (AttributeError, LookupError, TypeError, ValueError):
        raise TypeError("state must be what sync_normalizers returned") from None
    # Several wrappers of one kind are named "reward", "reward 2" and so on.
    wanted = {name: each for name, each in saved.items() if str(name).split(" ")[0] in shapes}
    if {name: mean_var.mean.shape for name, (mean_var, _) in wanted.items()} != shapes:
        saved_shapes = {name: mean_var.mean.shape for name, (mean_var, _) in saved.items()}
        raise ValueError(f"state has statistics of the shapes {saved_shapes}, but env of {shapes}")
    return wanted
