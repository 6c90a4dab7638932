"""Defines values that SB3's own `train()` uses as usual, but that take all ranks into account."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from omnidist.ops.statistics import dist_statistics_scalar
from omnidist.ops.values import dist_avg


def _compared_with_mean(compare: Callable[[float, float], bool]) -> Callable[[Any, Any], bool]:
    return lambda limit, local: compare(float(limit), dist_avg(float(local)).item())


def _scaling(method: Callable[[float, float], float]) -> Callable[[Any, Any], Any]:
    def scale(limit: float, factor: Any) -> Any:
        if isinstance(factor, int | float):
            return SharedLimit(method(float(limit), factor))
        return method(float(limit), factor)

    return scale


class SharedLimit(float):
    """A `target_kl` that is compared with the ranks' mean KL, even after scaling. Collective."""

    __array_ufunc__ = None  # Otherwise NumPy would make the comparison itself.
    __lt__, __le__ = _compared_with_mean(operator.lt), _compared_with_mean(operator.le)
    __gt__, __ge__ = _compared_with_mean(operator.gt), _compared_with_mean(operator.ge)
    __mul__ = __rmul__ = _scaling(operator.mul)
    __truediv__ = _scaling(operator.truediv)


class Advantages(Tensor):
    """One rank's advantages, whose `mean()` and `std()` are those of all ranks' minibatches."""

    # With this, anything computed from the advantages is an ordinary tensor.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    moments: tuple[Tensor, Tensor]
    mask: Tensor | None  # marks the real entries, since recurrent policies pad their minibatches

    def mean(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().mean(*args, **kwargs) if args or kwargs else self.moments[0]

    def std(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().std(*args, **kwargs) if args or kwargs else self.moments[1]

    def __getitem__(self, index: Any) -> Tensor:
        part = super().__getitem__(index)
        if self.mask is not None and isinstance(index, Tensor) and torch.equal(index, self.mask):
            return _as_advantages(part, self.moments, None)
        return part


def with_pooled_advantages(
    ranks: int, get: Callable[..., Iterator[Any]], *args: Any, **kwargs: Any
) -> Iterator[Any]:
    """Yield `get`'s minibatches with `Advantages`. All ranks' minibatches have the same size."""
    for samples in get(*args, **kwargs):
        mask = samples.mask > 0 if hasattr(samples, "mask") else None
        own = samples.advantages if mask is None else samples.advantages[mask]
        mean, std = dist_statistics_scalar(own)
        count = ranks * own.numel()
        moments = mean, std * (count / max(count - 1, 1)) ** 0.5  # unbiased, like torch's
        advantages = samples.advantages
        if len(advantages) == 1:  # Normalise here: PPO skips that for one value per rank.
            advantages = (advantages - moments[0]) / (moments[1] + 1e-8)
            moments = torch.zeros_like(mean), torch.ones_like(std)
        yield samples._replace(advantages=_as_advantages(advantages, moments, mask))


def _as_advantages(
    values: Tensor, moments: tuple[Tensor, Tensor], mask: Tensor | None
) -> Advantages:
    marked = values.as_subclass(Advantages)
    marked.moments, marked.mask = moments, mask
    return marked
