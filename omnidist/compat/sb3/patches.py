"""Replaces methods of a single object, without changing its class."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

Method = Callable[..., Any]


def patch(item: object, wrappers: Mapping[str, Method], **attributes: Any) -> Callable[[], None]:
    """Wrap `item`'s methods, by name, and set its `attributes`. Return an undo function.

    A wrapper is called as `wrapper(method, ...)`. Copies and pickles of `item` are not patched.
    """
    for name, wrapper in wrappers.items():
        method = getattr(item, name)
        attributes[name] = functools.update_wrapper(functools.partial(wrapper, method), method)
    change = _Patch(item, attributes)
    vars(item).update(attributes, __getstate__=change)
    return functools.partial(change.undo, vars(item))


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
