"""Keeps MPI's calls out of torch's compiled graphs and traces, in a program that uses torch."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from omnidist.system.lazy import is_torch_imported

F = TypeVar("F", bound=Callable[..., Any])

_modules = sys.modules


def is_dynamo_compiling() -> bool:
    return "torch._dynamo" in _modules and _modules["torch"].compiler.is_dynamo_compiling()


def disable(function: F) -> F:
    """Return `function` in a form that dynamo calls without compiling it."""
    return _modules["torch"].compiler.disable(function)  # type: ignore[no-any-return]


class Uncompiled:
    """Gives the methods of an object in a form that dynamo calls without compiling them."""

    def __init__(self, owner: object):
        self._owner = owner

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: object) -> Any:
            return getattr(self._owner, name)(*arguments)

        return disable(call) if is_dynamo_compiling() else call


def run_eagerly(collective: Callable[..., Any], *arguments: object) -> Any:
    """Call a collective's Python path as the decorator `eager` would, which needs torch."""
    if is_torch_imported():
        from omnidist.calls.modes import mode_guard

        if guard := mode_guard():
            return guard(collective, *arguments)
    return collective(*arguments)
