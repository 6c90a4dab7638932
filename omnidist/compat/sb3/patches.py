"""Changing the methods of one object, and never of its class."""

import functools
from collections.abc import Callable, Mapping
from typing import Any


def wrapped(item: object, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A function for `item`'s attribute `name`. `wrapper` is given the present one first."""
    method = getattr(item, name)
    return functools.update_wrapper(functools.partial(wrapper, method), method)


def patch(item: object, attributes: dict[str, Any]) -> Callable[[], None]:
    """Set them, and return what undoes that. Copies and pickles of `item` do not get them."""
    change = _Patch(item, attributes)
    vars(item).update(attributes, __getstate__=change)
    return functools.partial(change.undo, vars(item))


def wrap(item: object, wrappers: Mapping[str, Callable[..., Any]]) -> Callable[[], None]:
    """Put these wrappers around `item`'s methods, by name, and return what undoes that."""
    return patch(item, {name: wrapped(item, name, each) for name, each in wrappers.items()})


class _Patch:
    """It stands in the object as its `__getstate__`, over any earlier patch."""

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
