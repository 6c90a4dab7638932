"""Implements `RunningMeanStd`, a running mean and variance that `sync` merges over all ranks."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from omnidist.arrays.dtypes import Value, read_value
from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.calls.serialize import gather_small
from omnidist.ops.mean_var import NO_SAMPLES, MeanVar
from omnidist.runtime.process import process
from omnidist.system.arguments import check_int

_SMALLEST_VAR = 1e-8


class RunningMeanStd(nn.Module):
    """A module that normalises samples of `shape` by the mean and variance of all ranks' data.

    `update` collects samples, and only `sync` merges them into the buffers `mean`, `var` and
    `count`, so the buffers are equal on all ranks. Until the first `sync`, the module leaves values
    unchanged. A state dict, pickle or copy includes this rank's unsynced samples, which are
    restored only when the same rank loads it. Loading a state that has none for this rank keeps
    the samples that it has collected.
    """

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, shape: int | Iterable[int] = ()):
        super().__init__()
        sizes = shape if isinstance(shape, Iterable) else [shape]
        shape = [check_int("each size in shape", size, 1) for size in sizes]
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("var", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self._pending = NO_SAMPLES

    def forward(self, value: Any) -> Any:
        """Return `(value - mean) / std`, as a tensor if `value` is one, and otherwise as NumPy. A
        floating-point value keeps its dtype."""
        if not isinstance(value, Tensor):
            return self.forward(read_value(value)[0]).numpy()[()]
        self._check(value)
        wide = torch.promote_types(self.mean.dtype, torch.float32)
        std = self.var.to(value.device, wide).clamp_min(_SMALLEST_VAR).sqrt()
        result = (value.to(wide) - self.mean.to(value.device, wide)) / std
        return result.to(value.dtype if value.is_floating_point() else torch.float32)

    def update(self, batch: Value) -> None:
        """Collect one sample, or a batch with any leading dimensions, for the next `sync`. It does
        not wait for other ranks."""
        tensor = read_value(batch)[0]
        if tensor.shape == (0,):  # An empty list has no trailing shape.
            return
        self._check(tensor)
        rows = tensor.cpu().double().numpy(force=True).reshape(-1, *self.mean.shape)
        if not len(rows):
            return
        with np.errstate(all="ignore"):
            mean_var = MeanVar.of(len(rows), rows.mean(0), rows.var(0))
        if not math.isfinite(mean_var.var.max()):
            raise ValueError(
                "the batch holds NaN or infinity, which would spoil the statistics for good; "
                "none of it was added"
            )
        self._pending = self._pending.merge(mean_var)

    @eager
    def sync(self) -> None:
        """Merge all ranks' new samples into the buffers, in place. Every rank must call it."""
        with Call("RunningMeanStd.sync") as call:
            call.specs = ((self.mean.dtype, self.mean.shape),)
            own = self._pending
            if call.rank == 0:  # Only one rank adds the earlier statistics, so they count once.
                mean, var = (each.cpu().double().numpy() for each in (self.mean, self.var))
                own = MeanVar.of(self.count.item(), mean, var).merge(own)
            parts = gather_small(call, own)
        pooled: MeanVar = functools.reduce(MeanVar.merge, parts)
        self._pending = NO_SAMPLES
        self.mean.copy_(torch.from_numpy(np.array(pooled.mean)))
        self.var.copy_(torch.from_numpy(np.array(pooled.var)))
        self.count.fill_(int(pooled.samples))

    def extra_repr(self) -> str:
        return f"shape={tuple(self.mean.shape)}"

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> "RunningMeanStd":
        """Keep float32 in a cast to half, where the variance would overflow and the mean stall."""
        mean, var = self.mean, self.var
        super()._apply(fn, *args, **kwargs)
        if self.mean.itemsize < 4:
            self.mean, self.var = (each.float().to(self.mean.device) for each in (mean, var))
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), **self._save_pending()}
        del state["_pending"]  # Its class is private, so a pickle must not name it.
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = {key: entry for key, entry in state.items() if key != "unsynced"}
        super().__setstate__({"_pending": NO_SAMPLES, **attributes})
        self._load_pending(state)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Save unsynced samples as metadata, so keys and shapes never differ by rank or over time.
        getattr(destination, "_metadata", {}).get(prefix[:-1], {}).update(self._save_pending())

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *args)
        if f"{prefix}count" in state:
            self._load_pending(metadata)

    def _save_pending(self) -> dict[str, Any]:
        samples, mean, var = self._pending
        if not samples:
            return {}
        return {"unsynced": [process.identify()[1].rank, samples, mean.tolist(), var.tolist()]}

    def _load_pending(self, saved: dict[str, Any]) -> None:
        """Restore unsynced samples only on the rank that saved them, so that they count once."""
        if "unsynced" in saved:
            rank, samples, mean, var = saved["unsynced"]
            if rank == process.identify()[1].rank and np.shape(mean) == self.mean.shape:
                self._pending = MeanVar.of(samples, mean, var)

    def _check(self, value: Tensor) -> None:
        shape = self.mean.shape
        if shape and value.shape[-len(shape) :] != shape:
            raise ValueError(
                f"the shape must end in {tuple(shape)}, this RunningMeanStd's, but it is "
                f"{tuple(value.shape)}"
            )
        if value.is_complex():
            raise TypeError("RunningMeanStd needs real numbers, not complex ones")
