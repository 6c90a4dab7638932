"""Collectives inside torch's compilers and tracers."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

T = TypeVar("T")
P = ParamSpec("P")


def eager(collective: Callable[P, T]) -> Callable[P, T]:
    """Make it a graph break under `torch.compile`. Disabling it outright would import dynamo."""

    @functools.wraps(collective)
    def uncompiled(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_dynamo_compiling():
            return torch.compiler.disable(collective)(*args, **kwargs)  # type: ignore[no-untyped-call,no-any-return]
        return collective(*args, **kwargs)

    return uncompiled
