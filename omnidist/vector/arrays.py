"""Lays out the arrays that hold a vector's actions, observations, rewards and flags."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Path = tuple[Any, ...]  # the keys and indices that lead to a part of a Dict or Tuple space

ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
# Actions keep the dtype that the user gave them, which may differ from the space's.
ACTION_DTYPES = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()]  # noqa: SIM905
_ALIGNMENT = 64


class Layout(NamedTuple):
    num_envs: int
    observation_space: Space[Any]
    action_space: Space[Any]
    reward_dtype: DTypeLike


class Results(NamedTuple):
    """Holds one step's results, with a row for each environment in each array."""

    # An array for each part of the observation. A part of no fixed shape has an array of objects,
    # of which each process has its own.
    parts: dict[Path, Array]
    rewards: Array
    terminated: Array
    truncated: Array


class Arrays:
    """Holds the actions, and the results of two steps. The results are double-buffered, so that
    the last good observations remain if a worker dies while it writes."""

    def __init__(self, layout: Layout, allocate: Callable[[int], Any]):
        """`allocate` returns zeroed memory of the given length."""
        self.space, self._count = layout.observation_space, layout.num_envs
        self._length, self._is_one_array = 0, isinstance(self.space, ARRAY_SPACES)
        self._lay_out(layout, None)  # The first pass only measures.
        memory, self._length = allocate(self._length), 0
        self._lay_out(layout, memory)

    def _lay_out(self, layout: Layout, memory: Any) -> None:
        def take(shape: Any, dtype: Any) -> Array:
            shape, offset = (self._count, *shape), self._length
            length = math.prod(shape) * np.dtype(dtype).itemsize
            self._length += length + -length % _ALIGNMENT
            return np.empty(0) if memory is None else np.ndarray(shape, dtype, memory, offset)

        def take_part(space: Space[Any]) -> Array:
            is_array = isinstance(space, ARRAY_SPACES)
            return take(space.shape, space.dtype) if is_array else np.full(self._count, None)

        self.buffers = [
            Results(
                {path: take_part(space) for path, space in _parts_of(self.space)},
                *(take((), dtype) for dtype in (layout.reward_dtype, bool, bool)),
            )
            for _ in range(2)
        ]
        self.actions: list[Array] = []  # views of the same bytes, in each of the `ACTION_DTYPES`
        if isinstance(layout.action_space, ARRAY_SPACES):
            widest = take(layout.action_space.shape, np.float64)
            self.actions = [np.ndarray(widest.shape, dtype, widest) for dtype in ACTION_DTYPES]

    def read_all(self, buffer: int, copies: bool, dict_type: type[Any] = dict) -> Any:
        """Return the batch of observations, in the form that Gymnasium's `concatenate` gives."""
        parts = self.buffers[buffer].parts
        if self._is_one_array:  # The general way takes a tenth of a small vector's step.
            return parts[()].copy() if copies else parts[()]

        def read(path: Path, space: Space[Any]) -> Any:
            if isinstance(space, ARRAY_SPACES):
                return parts[path].copy() if copies else parts[path]
            items = list(copy.deepcopy(parts[path]) if copies else parts[path])
            empty: Any = create_empty_array(space, self._count)
            return concatenate(space, items, empty)

        return _assemble(self.space, (), read, dict_type)

    def read_one(self, buffer: int, index: int) -> Any:
        parts = self.buffers[buffer].parts
        return _assemble(self.space, (), lambda path, _: copy.deepcopy(parts[path][index]), dict)


def encode_step(dtype_index: int, buffer: int) -> int:
    """Return the request for a step with the shared actions. Unlike a length, it is negative."""
    return ~(2 * dtype_index + buffer)


def decode_step(code: int) -> tuple[int, int]:
    return divmod(~code, 2)


def convert_part(value: object, rows: Array, path: Path, allows_squeezing: bool) -> Array:
    """Return a part of an observation as an array that fits in `rows`, or raise if it cannot."""
    array, shape, dtype = np.asarray(value), rows.shape[1:], rows.dtype
    if array.shape != shape and not (
        allows_squeezing and array.squeeze().shape == tuple(n for n in shape if n != 1)
    ):
        raise ValueError(f"{_name(path)} has the shape {array.shape}, but its space has {shape}")
    if not np.can_cast(array.dtype, dtype, "same_kind") and not (
        array.dtype.kind in "iu" and (array.astype(dtype) == array).all()
    ):
        raise TypeError(f"{_name(path)} has the dtype {array.dtype}, but its space has {dtype}")
    return array.reshape(shape)


def _name(path: Path) -> str:
    return "the observation" + "".join(f"[{key!r}]" for key in path)


def _parts_of(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        for key in keys:
            yield from _parts_of(space[key], (*path, key))
    else:
        yield path, space


def _assemble(
    space: Space[Any], path: Path, read: Callable[[Path, Space[Any]], Any], dict_type: type[Any]
) -> Any:
    """Return a value with the structure of the space, whose parts come from `read`."""
    if isinstance(space, spaces.Dict):
        return dict_type({k: _assemble(s, (*path, k), read, dict_type) for k, s in space.items()})
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(s, (*path, i), read, dict_type) for i, s in enumerate(space.spaces))
    return read(path, space)
