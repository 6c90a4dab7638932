"""Replaces methods of a single object, without changing its class."""

import functools
from collections.abc import Callable, Mapping
from typing import Any


def wrapped(item: object, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Return a replacement for `item`'s method `name`, which calls `wrapper(method, ...)`."""
    method = getattr(item, name)
    return functools.update_wrapper(functools.partial(wrapper, method), method)


def patch(item: object, attributes: dict[str, Any]) -> Callable[[], None]:
    """Set attributes that copies and pickles of `item` do not get. Return an undo function."""
    change = _Patch(item, attributes)
    vars(item).update(attributes, __getstate__=change)
    return functools.partial(change.undo, vars(item))


def wrap(item: object, wrappers: Mapping[str, Callable[..., Any]]) -> Callable[[], None]:
    """Put these wrappers around `item`'s methods, by name. Return an undo function."""
    return patch(item, {name: wrapped(item, name, each) for name, each in wrappers.items()})


class _Patch:
    """Acts as the object's `__getstate__`, and leaves this and earlier patches out of the state."""

    def __init__(self, item: object, attributes: dict[str, Any]):
        self._item, self._names = item, [*attributes, "__getstate__"]
        self._before = {name: vars(item)[name] for name in self._names if name in vars(item)}

    def undo(self, state: dict[str, Any]) -> None:
        for name in self._names:
            state.pop(name, None)
        state.update(self._before)

    def __call__(self) -> dict[str, Any]:
        state = dict(getattr(type(self._item), "__getstate__", vars)(self._item))
        while isinstance(latest := state.get("__getstate__"), _Patch):
            latest.undo(state)
        return state
