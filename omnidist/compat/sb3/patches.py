"""Changing the methods of one object, and never of its class."""

import functools
from collections.abc import Callable
from typing import Any


def wrapped(item: object, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A function for `item`'s attribute `name`. `wrapper` is given the present one first."""
    method = getattr(item, name)
    return functools.update_wrapper(functools.partial(wrapper, method), method)


def patch(item: object, attributes: dict[str, Any]) -> Callable[[], None]:
    """Set them, and return what undoes that. Copies and pickles of `item` do not get them."""
    own, get_state = vars(item), getattr(item, "__getstate__", lambda: vars(item))

    def plain_state() -> dict[str, Any]:
        state = dict(get_state())  # That of an earlier patch has left its own names out.
        for name in [name for name in added if name in state and state[name] is added[name]]:
            del state[name]
            if name in before:
                state[name] = before[name]
        return state

    def undo() -> None:
        for name in added:
            own.pop(name, None)
        own.update(before)

    added = attributes | {"__getstate__": plain_state}
    before = {name: own[name] for name in added if name in own}
    own.update(added)
    return undo
