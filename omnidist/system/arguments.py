"""Checks the user's arguments: integers, seconds, paths and the number of ranks."""

import operator
import os
from typing import Any

from omnidist.system import cpus, devices

MAX_RANKS = 1024


def check_int(
    name: str, value: Any, low: int | None, high: int | None = None, hint: str = ""
) -> int:
    bounds = "" if low is None else f" from {low}{f' to {high}' if high else ' up'}"
    wanted = f"{name} must be an int{bounds}{hint}"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{wanted}, not {value!r}")
    if (low is not None and value < low) or (high and value > high):
        raise ValueError(f"{wanted}, not {value}")
    return operator.index(value)


def check_seconds(name: str, value: Any, allows_zero: bool = True) -> float:
    if isinstance(value, bool | str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not (value >= 0 if allows_zero else value > 0):
        raise ValueError(f"{name} must be {'0 or more' if allows_zero else 'above 0'}, not {value}")
    return float(value)


def check_path(name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str or a Path, not {value!r}")
    if not text or "\0" in text:
        raise ValueError(f"{name} must name a folder, not {value!r}")
    return text


def count_ranks(parallel: object, device: str, hardware_threads: bool = False) -> int:
    """Return how many ranks `parallel` asks for. "auto" means one for each GPU, or each core."""
    if not (isinstance(parallel, str) and parallel == "auto"):
        return check_int("parallel", parallel, 1, MAX_RANKS, " or 'auto'")
    if devices.is_gpu(device):
        return devices.count_gpus(device)
    return min(cpus.count_usable(hardware_threads), MAX_RANKS)
