"""Implements `reduce_metrics`, which summarises all ranks' logged values key by key."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from omnidist.arrays.dtypes import Value
from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.calls.serialize import gather_small
from omnidist.ops.statistics import Moments, as_float64, compute_moments, pool_moments

_NUMBERS = {float, int, bool, np.float32, np.float64}


@dataclass(frozen=True)
class Summary:
    """Holds the statistics of one key's values on all ranks, as `reduce_metrics` returns them.

    If there are no values, `sum` and `count` are 0, and the other fields are NaN.
    """

    mean: float
    std: float
    min: float
    max: float
    sum: float
    count: int


@eager
def reduce_metrics(metrics: Mapping[str, Value]) -> dict[str, Summary]:
    """Summarise each key's values over all the ranks that have the key, as a dict of `Summary`.

    Every rank must call it. Each entry is a number or a list of numbers; keys and lengths may
    differ between ranks. `metrics` is not changed. All ranks get the same dict, with rank 0's keys
    first. It takes one round of communication, however many keys there are. On two ranks:

    >>> reduce_metrics({"return": [[], [10, 30]][get_rank()]})["return"]
    Summary(mean=20.0, std=10.0, min=10.0, max=30.0, sum=40.0, count=2)
    """
    with Call("reduce_metrics") as call:
        if not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a mapping, not {type(metrics).__name__}")
        parts = gather_small(call, [(key, _measure(key, value)) for key, value in metrics.items()])
    moments: dict[str, list[Moments]] = {}
    for part in parts:
        for key, own in part:
            moments.setdefault(key, []).append(own)
    return {key: _summarise(each) for key, each in moments.items()}


def _measure(key: object, value: object) -> Moments:
    if not isinstance(key, str):
        raise TypeError(f"the keys of metrics must be strings, not {key!r}")
    if isinstance(value, float) and math.isfinite(value):  # faster than making an array
        number = float(value)
        return 1, number, number, 0.0, number, number
    try:
        return compute_moments(_flatten(value))
    except TypeError as error:
        raise TypeError(f"metrics[{key!r}] is not numeric: {error}") from None
    except ValueError as error:
        raise ValueError(f"metrics[{key!r}] cannot be read: {error}") from None


def _flatten(value: object) -> NDArray[np.float64]:
    # A list's items may differ in length. The check of types avoids a slow loop over mere numbers.
    if _is_list(value) and not set(map(type, value)) <= _NUMBERS and any(map(_has_length, value)):
        return np.concatenate([_flatten(item) for item in value])
    return as_float64(value)[0].ravel()


def _is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def _has_length(item: object) -> bool:
    return getattr(item, "ndim", 0) > 0 or _is_list(item)


def _summarise(parts: list[Moments]) -> Summary:
    count, total, mean, std, low, high = pool_moments(parts)
    return Summary(mean, std, low, high, total, int(count))
