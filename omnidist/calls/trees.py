"""Flattens nested mappings into lists of values, in an order on which all ranks agree."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from omnidist.calls.signature import check_tensor_count

T = TypeVar("T")

_MAX_DEPTH = 100


class _TreeLeaf(NamedTuple):
    path: str
    value: object
    container: dict[Any, Any]  # the dict in the result that holds this leaf
    key: object


class Tree:
    """The values of a nested mapping, sorted by their key paths, such as `value['obs'][0]`."""

    def __init__(self, mapping: Mapping[Any, object]):
        self._leaves: list[_TreeLeaf] = []
        self._empty: list[str] = []
        self._result = self._walk(mapping, "value", ())
        self._leaves.sort(key=lambda leaf: leaf.path)
        self.paths = tuple([leaf.path for leaf in self._leaves])
        self.structure = (*self.paths, *sorted(self._empty))  # equal only for equal structures

    def map_values(self, function: Callable[[Any], T]) -> list[T]:
        """Apply `function` to each value. Adds the value's path to a TypeError or ValueError."""
        results = []
        for leaf in self._leaves:
            try:
                results.append(function(leaf.value))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{leaf.path}: {error}") from None
        return results

    def unflatten(self, values: Sequence[object]) -> dict[Any, Any]:
        """Put `values` into nested dicts that have the caller's keys, in the caller's order."""
        for leaf, value in zip(self._leaves, values, strict=True):
            leaf.container[leaf.key] = value
        return self._result

    def _walk(
        self, mapping: Mapping[Any, object], where: str, ancestors: tuple[int, ...]
    ) -> dict[Any, Any]:
        if id(mapping) in ancestors:
            raise ValueError(f"{where} is a mapping that contains itself")
        if len(ancestors) > _MAX_DEPTH:
            raise ValueError(f"{where[:80]}... is over {_MAX_DEPTH} levels deep")
        container: dict[Any, Any] = {}
        paths = set()
        for key, value in mapping.items():
            path = f"{where}[{_format_key(key, where)}]"
            if path in paths:
                raise ValueError(f"two keys read {path}, so other ranks cannot tell them apart")
            paths.add(path)
            if isinstance(value, Mapping):
                container[key] = self._walk(value, path, (*ancestors, id(mapping)))
            else:
                container[key] = None  # reserves the key's position in the dict
                self._leaves.append(_TreeLeaf(path, value, container, key))
        if not container:
            self._empty.append(f"{where} = {{}}")
        check_tensor_count(len(self._leaves) + len(self._empty))
        return container


def _format_key(key: object, where: str) -> str:
    """Format a key alike in every process, and alike for keys that are equal, such as 1 and 1.0."""
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, bytes):
        return bytes.__repr__(key)
    if isinstance(key, numbers.Integral | np.bool_):
        return repr(int(key))
    if isinstance(key, float | np.floating):
        return repr(int(key) if float(key).is_integer() else float(key))
    if isinstance(key, tuple):
        return f"({', '.join([_format_key(part, where) for part in key])}{',' * (len(key) == 1)})"
    if isinstance(key, frozenset):  # Sort it, since its order depends on the process's hash seed.
        return f"{{{', '.join(sorted([_format_key(part, where) for part in key]))}}}"
    if isinstance(key, Enum):  # Its repr includes that of its value, which may hold an address.
        return f"{type(key).__name__}.{key.name or key.value}"
    if " at 0x" in (text := repr(key)):
        raise TypeError(
            f"{where} has the key {text}, which other ranks cannot recognise; "
            "use strings, numbers, enums or tuples of them"
        )
    return text
