"""Merges means and variances. It needs no torch, so a vector's workers can use it too."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class MeanVar(NamedTuple):
    """The mean and variance of each feature. The arrays are float64, and are never written to."""

    samples: float
    mean: NDArray[np.float64]
    var: NDArray[np.float64]

    @staticmethod
    def of(samples: float, mean: Any, var: Any) -> "MeanVar":
        return MeanVar(float(samples), np.array(mean, np.float64), np.array(var, np.float64))

    @staticmethod
    def read(tracker: Any) -> "MeanVar":
        """Copy the statistics of Gymnasium's or Stable-Baselines3's `RunningMeanStd`."""
        return MeanVar.of(tracker.count, tracker.mean, tracker.var)

    def merge(self, other: "MeanVar") -> "MeanVar":
        if not (self.samples and other.samples):
            return other if other.samples else self
        return MeanVar(*merge_mean_var(*self, *other))

    def since(self, earlier: "MeanVar") -> "MeanVar":
        """Return the statistics of the samples added since `earlier`, found by subtraction."""
        if self.samples < earlier.samples + 0.5:  # Counts differ by whole samples, or by rounding.
            return NO_SAMPLES
        added = self.merge(earlier._replace(samples=-earlier.samples))
        return added._replace(var=np.maximum(added.var, 0))


NO_SAMPLES = MeanVar.of(0, 0, 1)


def merge_mean_var(
    samples: float, mean: Any, var: Any, more: float, their_mean: Any, their_var: Any
) -> tuple[float, Any, Any]:
    """Return the count, mean and variance of two sets together, for numbers or for arrays."""
    total = samples + more
    ours, theirs, gap = samples / total, more / total, their_mean - mean
    return total, mean + theirs * gap, ours * var + theirs * their_var + ours * theirs * gap * gap
