"""Changing the methods of one object, and never of its class."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


def wrapped(item: object, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A function for `item`'s attribute `name`. `wrapper` is given the present one first."""
    method = getattr(item, name)
    return functools.update_wrapper(functools.partial(wrapper, method), method)


@contextlib.contextmanager
def replaced(item: object, attributes: dict[str, Any]) -> Iterator[None]:
    own = vars(item)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
