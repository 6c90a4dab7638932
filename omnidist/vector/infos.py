"""Sends infos by column: NumPy's scalars pickle slowly, and the caller handles a key only once.

Infos with the same keys and types of values form a group, whose numbers travel as one table.
"""

import functools
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, cycle
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

# By keys and types of values: the environments with such an info, and each one's values.
Groups = dict[tuple[Any, Any], tuple[list[int], list[Any]]]
# A group's keys, its codes, its environments, its table of numbers, and its other columns.
Packed = tuple[tuple[Any, ...], bytes, list[int], bytes, list[Any]]

# The types of numbers, with their formats for `struct`. A column's code is its type's place here.
_FORMATS: dict[type, str] = {bool: "?", int: "q", float: "d"}
_FORMATS |= {np.dtype(f"i{size}").type: code for size, code in zip("1248", "bhiq", strict=True)}
_FORMATS |= {np.dtype(f"u{size}").type: code for size, code in zip("1248", "BHIQ", strict=True)}
_FORMATS |= {np.float32: "f", np.float64: "d"}
_KINDS, _OTHER = list(_FORMATS), 255


def add(groups: Groups, index: int, info: Mapping[Any, Any]) -> None:
    if not info:  # A step with no infos needs no message, and so is much quicker.
        return
    values = tuple(info.values())
    signature = tuple(info), tuple(map(type, values))
    if (group := groups.get(signature)) is None:
        group = groups[signature] = [], []
    group[0].append(index)
    group[1].append(values)


def pack(groups: Groups) -> list[Packed]:
    packed = []
    for (keys, kinds), (indices, rows) in groups.items():
        codes, row_format, is_number, others = _plan(kinds)
        try:
            numbers = compress(chain.from_iterable(rows), cycle(is_number))
            table = struct.pack("=" + row_format * len(rows), *numbers)
        except struct.error:  # An int needs more than 64 bits.
            codes, table, others = bytes([_OTHER] * len(keys)), b"", range(len(keys))
        columns = [_pack_arrays([row[at] for row in rows]) for at in others]
        packed.append((keys, codes, indices, table, columns))
    return packed


@functools.lru_cache(256)
def _plan(kinds: tuple[type, ...]) -> tuple[bytes, str, list[bool], Sequence[int]]:
    is_number = [kind in _FORMATS for kind in kinds]
    codes = bytes(_KINDS.index(kind) if kind in _FORMATS else _OTHER for kind in kinds)
    others = [at for at, code in enumerate(codes) if code == _OTHER]
    return codes, "".join(_FORMATS.get(kind, "") for kind in kinds), is_number, others


def _pack_arrays(values: list[Any]) -> Any:
    """Return a column of like numeric arrays as (shape, dtype, bytes), and any other as it is."""
    first = values[0]
    if type(first) is np.ndarray and first.dtype.kind in "biufc":
        dtype, shape = first.dtype, first.shape
        if all(each.shape == shape and each.dtype == dtype for each in values):
            return (len(values), *shape), dtype.str, b"".join([each.tobytes() for each in values])
    return values


@functools.lru_cache(256)
def _row_dtype(codes: bytes) -> np.dtype[Any]:
    return np.dtype([(str(at), _KINDS[code]) for at, code in enumerate(codes) if code != _OTHER])


def _columns(groups: Iterable[Packed]) -> Iterator[tuple[Any, list[int], Any, Any]]:
    """Yield each column's key, environments, type and values, in the order of first appearance.

    The values are an array with a row for each environment, or a list if the type is None.
    """
    joined: dict[Any, list[Packed]] = {}
    for group in groups:
        joined.setdefault(group[:2], []).append(group)
    for (keys, codes), parts in joined.items():
        indices = [index for part in parts for index in part[2]]
        table = np.ndarray(len(indices), _row_dtype(codes), b"".join([part[3] for part in parts]))
        others = zip(*[part[4] for part in parts], strict=True)
        for at, code in enumerate(codes):
            if code != _OTHER:
                yield keys[at], indices, _KINDS[code], table[str(at)]
                continue
            for part, column in zip(parts, next(others), strict=True):
                if type(column) is tuple:
                    yield keys[at], part[2], np.ndarray, np.ndarray(*column)
                else:
                    yield keys[at], part[2], None, column


def _values(kind: Any, column: Any) -> Any:
    """Return a column's values one by one, each with the type that the environment gave it."""
    if kind is np.ndarray:
        return map(np.array, column)
    return column.tolist() if kind in (bool, int, float) else column


def to_dicts(groups: Sequence[Packed]) -> dict[int, dict[Any, Any]]:
    """Return each info as a dict again, by environment."""
    infos: defaultdict[int, dict[Any, Any]] = defaultdict(dict)
    for key, indices, kind, column in _columns(groups):
        for index, value in zip(indices, _values(kind, column), strict=True):
            infos[index][key] = value
    return infos


def to_arrays(groups: Iterable[Packed], vector: VectorEnv[Any, Any, Any]) -> dict[str, Any]:
    """Return what `VectorEnv._add_info` would make of each environment's info in turn."""
    infos: dict[str, Any] = {}
    count = vector.num_envs
    everyone, all_true = list(range(count)), np.empty(count, bool)
    all_true.fill(True)
    for key, indices, kind, column in _columns(groups):
        if kind and key != "final_obs":
            if key not in infos and indices == everyone:
                infos[key], infos[f"_{key}"] = column.copy(), all_true.copy()
                continue
            if (array := infos.get(key)) is None:
                array = infos[key] = np.zeros((count, *column.shape[1:]), column.dtype)
                infos[f"_{key}"] = np.zeros(count, bool)
            if array.dtype == column.dtype and array.shape[1:] == column.shape[1:]:
                array[indices], infos[f"_{key}"][indices] = column, True
                continue
        for index, value in zip(indices, _values(kind, column), strict=True):
            vector._add_info(infos, {key: value}, index)
    return infos
