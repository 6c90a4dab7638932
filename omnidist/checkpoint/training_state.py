"""Takes snapshots of the objects that `resumable` is given, and restores those objects in place."""

import copy
import numbers
from collections import deque
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from omnidist.errors import OmnidistError

DETAILS = "omnidist.resumable"  # the key in a snapshot that holds all but the user's named values

_CONTAINERS = list, dict, deque
_WITH_STATE_DICT = "an object with a state_dict"
# An item of these types cannot change, so loading may replace it with a new object. Only read-only
# tensors and arrays are compared with this list, since writable ones are restored in place.
_IMMUTABLE = (
    *(type(None), numbers.Number, str, bytes, tuple, frozenset, Enum, PurePath, type),
    *(np.generic, np.ndarray, Tensor, torch.dtype, torch.device),
)


class TrainingState:
    """Saves and restores the objects in one part of `resumable`'s state: `shared` or `local`.

    It also tracks the objects that are inside their lists and dicts to begin with, such as the
    modules in a list of critics, since the script may refer to those directly. Whatever is put in
    a container later is plain data, and loads as a new object.
    """

    def __init__(self, part: str, named: Mapping[str, Any]):
        if not isinstance(named, Mapping):
            raise TypeError(f"{part} must be a dict of names and objects, not {named!r:.40}")
        self._part, self._named = part, dict(named)
        self._users_dict = named  # kept only to notice if the script assigns to it
        self._objects: dict[str, Any] = {}  # by location, such as "shared['critics'][0]"
        # Each object is described now, as the next attempt will: a lazy module has no shapes yet.
        self._kinds: dict[str, str] = {}
        self._in_lists: set[str] = set()  # the locations that lie inside a list
        for name, value in named.items():
            if not isinstance(name, str) or name == DETAILS:
                raise TypeError(f"{name!r} cannot be a name in {part}; use a string of your own")
            if not self._track(where := f"{part}[{name!r}]", value):
                raise _refusal(where, value)
        seen = set(map(id, named.values()))
        for where, value in list(self._objects.items()):
            self._track_items(where, value, seen)
        self._stateful = {at: each for at, each in self._objects.items() if _is_stateful(each)}

    @property
    def generators(self) -> list[np.random.Generator]:
        return [each for each in self._objects.values() if isinstance(each, np.random.Generator)]

    def state_dicts(self) -> dict[str, Any]:
        """Return the state dict of each object that has one, by location."""
        return {where: each.state_dict() for where, each in self._stateful.items()}

    def snapshot(self) -> dict[str, Any]:
        """Return what to save: each named value, with state dicts in place of their objects."""
        for name in self._users_dict.keys() | self._named.keys():
            if self._users_dict.get(name) is not self._named.get(name):
                raise ValueError(
                    f"{self._part}[{name!r}] was assigned after resumable was called, so it could "
                    "not be restored. Change the object in place, or keep it in an inner dict."
                )
        copies = {id(self._stateful[at]): state for at, state in self.state_dicts().items()}
        named = {name: _substitute(value, copies) for name, value in self._named.items()}
        # A checkpoint stores once what occurs twice, so listing the values again costs nothing.
        objects = {
            at: (self._kinds[at] if at in self._stateful else _describe(each), copies[id(each)])
            for at, each in self._objects.items()
            if id(each) in copies  # Else it is data that has left its container.
        }
        return named | {DETAILS: {"objects": objects}}

    def check(self, snapshot: dict[str, Any]) -> None:
        """Raise if the snapshot has other names, or other kinds or shapes of objects."""
        names, saved_names = sorted(self._named), sorted(snapshot.keys() - {DETAILS})
        if names != saved_names:
            raise OmnidistError(
                f"{self._part} has the names {names}, but the file has {saved_names}"
            )
        saved_kinds = {at: kind for at, (kind, _) in snapshot[DETAILS]["objects"].items()}
        for where in self._kinds | saved_kinds:
            kind, saved = self._kinds.get(where, "nothing"), saved_kinds.get(where, "nothing")
            # A container may begin with other data than it did before, but not with other models.
            is_data = not any(each.startswith(_WITH_STATE_DICT) for each in (kind, saved))
            may_differ = is_data and (where in self._in_lists or "nothing" in (kind, saved))
            if kind != saved and not may_differ:
                raise OmnidistError(f"{where} is {kind}, but the file has {saved}")

    def saved_state_dicts(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        return {where: snapshot[DETAILS]["objects"][where][1] for where in self._stateful}

    def load_state_dicts(self, states: dict[str, Any]) -> None:
        for where, state in states.items():
            try:
                self._stateful[where].load_state_dict(state)
            except Exception as error:
                raise OmnidistError(f"{where} cannot load its saved state: {error}") from error

    @torch.inference_mode()  # the only mode in which every kind of tensor can be written
    def restore_data(self, snapshot: dict[str, Any]) -> None:
        """Overwrite the objects that have no state dict."""
        pairs = [
            (self._objects[where], saved)
            for where, (kind, saved) in snapshot[DETAILS]["objects"].items()
            if kind == self._kinds.get(where)
        ]
        originals = {id(saved): each for each, saved in pairs}
        for each, saved in pairs:
            if _is_stateful(each):
                continue
            if isinstance(each, Tensor):
                each.copy_(saved)
            elif isinstance(each, np.ndarray):
                each[...] = saved
            elif isinstance(each, np.random.Generator):
                bits: Any = each.bit_generator
                bits.__init__(saved.bit_generator._seed_seq)  # It decides what `spawn` gives.
                bits.state = saved.bit_generator.state
            else:
                _fill(each, saved, originals)

    def _track(self, where: str, value: Any) -> bool:
        """Track the value if it can be restored in place, and return whether it can."""
        if kind := _describe(value):
            self._objects[where], self._kinds[where] = value, kind
        return bool(kind)

    def _track_items(self, where: str, container: Any, seen: set[int]) -> None:
        """Track what a list, tuple or dict holds. A deque holds only data that passes through."""
        if not isinstance(container, list | tuple | dict) or _is_stateful(container):
            return
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if id(item) not in seen:
                seen.add(id(item))
                inner = f"{where}[{key!r}]"
                if not self._track(inner, item) and not isinstance(item, _IMMUTABLE):
                    raise _refusal(inner, item)
                if isinstance(container, list) or where in self._in_lists:
                    self._in_lists.add(inner)
                self._track_items(inner, item, seen)


def _is_stateful(value: object) -> bool:
    # A dict's `__getattr__` may look up keys, and raise KeyError.
    owner = type(value) if isinstance(value, dict) else value
    has_methods = hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
    return has_methods and not isinstance(value, type)


def _describe(value: Any) -> str:
    """Describe what must be as in the file, or return "" if `value` cannot be restored in place."""
    if isinstance(value, Optimizer):  # It would load any optimizer's state in silence.
        params = [each for group in value.param_groups for each in group["params"]]
        shapes = ["lazy" if is_lazy(each) else tuple(each.shape) for each in params]
        return f"{_WITH_STATE_DICT}, {type(value).__name__} for the shapes {shapes}"
    if _is_stateful(value):
        return _WITH_STATE_DICT
    if isinstance(value, Tensor) and not _is_expanded(value):
        return f"a tensor of {value.dtype} and shape {tuple(value.shape)}"
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return f"an array of {value.dtype} and shape {value.shape}"
    if isinstance(value, np.random.Generator):
        return f"a {type(value.bit_generator).__name__} generator"
    return next((f"a {kind.__name__}" for kind in _CONTAINERS if isinstance(value, kind)), "")


def _is_expanded(tensor: Tensor) -> bool:
    strides = tensor.stride() if tensor.layout is torch.strided else ()
    return any(size > 1 and not step for size, step in zip(tensor.shape, strides, strict=False))


def _refusal(where: str, value: object) -> TypeError:
    return TypeError(
        f"{where} is of type {type(value).__name__}, which cannot be restored in place. Pass "
        "something with state_dict and load_state_dict, a writable tensor or array, a NumPy "
        "Generator, or a list, dict or deque. Keep a number in a dict, and other data in a deque."
    )


def _substitute(value: Any, replacements: dict[int, Any]) -> Any:
    """Return `value` with its containers copied, and each object that is listed by id replaced.

    Every result is added to `replacements`, so that a container that occurs twice has one copy.
    """
    if id(value) not in replacements:
        if isinstance(value, _CONTAINERS):
            replacements[id(value)] = copy.copy(value)
            _fill(replacements[id(value)], value, replacements)
        elif type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = [_substitute(item, replacements) for item in value]
            replacements[id(value)] = getattr(value, "_make", tuple)(items)
        elif isinstance(value, Optimizer | LRScheduler):  # A pickle would copy its parameters.
            raise TypeError(f"a {type(value).__name__} must be there when resumable is called")
    return replacements.setdefault(id(value), value)


def _fill(container: Any, source: Any, replacements: dict[int, Any]) -> None:
    """Replace the contents of `container` by those of `source`, passed through `_substitute`."""
    getattr(container, "__dict__", {}).update(getattr(source, "__dict__", {}))  # a subclass's own
    container.clear()
    if isinstance(container, dict):
        container.update({key: _substitute(item, replacements) for key, item in source.items()})
    else:
        container.extend([_substitute(item, replacements) for item in source])
