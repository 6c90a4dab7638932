"""Takes snapshots of the objects that `resumable` is given, and restores those objects in place."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

DETAILS = "omnidist.resumable"  # the key in a snapshot that holds all but the user's named values

_CONTAINERS = list, dict, deque
_WITH_STATE_DICT = "an object with a state_dict"


class TrainingState:
    """The objects of `resumable`'s `shared` or `local`, which is the `part`.

    It also tracks the objects that are inside their lists and dicts to begin with, such as the
    modules in a list of critics, since the script may refer to those directly. Whatever is put in
    a container later is plain data, and loads as a new object.
    """

    def __init__(self, part: str, named: Mapping[str, Any]):
        if not isinstance(named, Mapping):
            raise TypeError(f"{part} must be a dict of names and objects, not {_type_of(named)}")
        self._part, self._named = part, dict(named)
        self._objects: dict[str, Any] = {}  # by location, such as "shared['critics'][0]"
        tracked = set()
        for name, value in named.items():
            if not isinstance(name, str) or name == DETAILS:
                raise TypeError(f"{name!r} cannot be a name in {part}; use a string of your own")
            if not _describe(value):
                raise TypeError(
                    f"{part}[{name!r}] is {_type_of(value)}, which cannot be restored in place. "
                    "Pass something with state_dict and load_state_dict, a tensor, a writable "
                    "array, a NumPy Generator, or a list, dict or deque. Keep a number in a dict."
                )
            self._objects[f"{part}[{name!r}]"] = value
            tracked.add(id(value))
        for where, value in list(self._objects.items()):
            self._track_items(where, value, tracked)

    @property
    def generators(self) -> list[np.random.Generator]:
        return [each for each in self._objects.values() if isinstance(each, np.random.Generator)]

    def state_dicts(self) -> dict[str, Any]:
        """Return the state dict of each object that has one, by location."""
        return {at: each.state_dict() for at, each in self._objects.items() if _is_stateful(each)}

    def snapshot(self) -> dict[str, Any]:
        """Return what to save: each named value, with state dicts in place of their objects."""
        states = {id(self._objects[at]): state for at, state in self.state_dicts().items()}
        # A checkpoint stores once what occurs twice, so listing the values again costs nothing.
        objects = {at: (_describe(x), _substitute(x, states)) for at, x in self._objects.items()}
        named = {name: _substitute(value, states) for name, value in self._named.items()}
        return named | {DETAILS: {"objects": objects}}

    def check(self, snapshot: dict[str, Any]) -> None:
        """Raise ValueError if the snapshot has other names, or other kinds or shapes of objects."""
        names, saved_names = sorted(self._named), sorted(snapshot.keys() - {DETAILS})
        if names != saved_names:
            raise ValueError(f"{self._part} has the names {names}, but the file has {saved_names}")
        kinds = {at: _describe(each) for at, each in self._objects.items()}
        saved_kinds = {at: kind for at, (kind, _) in snapshot[DETAILS]["objects"].items()}
        for where in kinds | saved_kinds:
            kind, saved = kinds.get(where, "nothing"), saved_kinds.get(where, "nothing")
            # A container may begin with more or less data than it did before, but no more models.
            is_data = "nothing" in (kind, saved) and _WITH_STATE_DICT not in kind + saved
            if kind != saved and not is_data:
                raise ValueError(f"{where} is {kind}, but the file has {saved}")

    def saved_state_dicts(self, snapshot: dict[str, Any]) -> dict[str, Any]:
        objects = snapshot[DETAILS]["objects"]
        return {at: objects[at][1] for at, each in self._objects.items() if _is_stateful(each)}

    def load_state_dicts(self, states: dict[str, Any]) -> None:
        for where, state in states.items():
            try:
                self._objects[where].load_state_dict(state)
            except Exception as error:
                raise ValueError(f"{where} cannot load its saved state: {error}") from error

    @torch.no_grad()
    def restore_data(self, snapshot: dict[str, Any]) -> None:
        """Overwrite the objects that have no state dict."""
        objects = snapshot[DETAILS]["objects"]
        pairs = [(each, objects[at][1]) for at, each in self._objects.items() if at in objects]
        originals = {id(saved): each for each, saved in pairs}
        for each, saved in pairs:
            if _is_stateful(each):
                continue
            if isinstance(each, Tensor):
                each.copy_(saved)
            elif isinstance(each, np.ndarray):
                each[...] = saved
            elif isinstance(each, np.random.Generator):
                each.bit_generator.state = saved.bit_generator.state
            else:
                _fill(each, saved, originals)

    def _track_items(self, where: str, container: Any, tracked: set[int]) -> None:
        """Track what a list, tuple or dict holds. A deque holds only data that passes through."""
        if isinstance(container, list | tuple | dict) and not _is_stateful(container):
            for key, item in (
                container.items() if isinstance(container, dict) else enumerate(container)
            ):
                if id(item) not in tracked:
                    tracked.add(id(item))
                    if _describe(item):
                        self._objects[f"{where}[{key!r}]"] = item
                    self._track_items(f"{where}[{key!r}]", item, tracked)


def _is_stateful(value: object) -> bool:
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, type)


def _describe(value: Any) -> str:
    """Describe what must be as in the file, or return "" if `value` cannot be restored in place."""
    if isinstance(value, torch.optim.Optimizer):  # It would load any optimizer's state in silence.
        shapes = [tuple(each.shape) for group in value.param_groups for each in group["params"]]
        return f"{_WITH_STATE_DICT}, {type(value).__name__} for the shapes {shapes}"
    if _is_stateful(value):
        return _WITH_STATE_DICT
    if isinstance(value, Tensor):
        return f"a tensor of {value.dtype} and shape {tuple(value.shape)}"
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return f"an array of {value.dtype} and shape {value.shape}"
    if isinstance(value, np.random.Generator):
        return f"a {type(value.bit_generator).__name__} generator"
    return next((f"a {kind.__name__}" for kind in _CONTAINERS if isinstance(value, kind)), "")


def _type_of(value: object) -> str:
    return f"of type {type(value).__name__}"


def _substitute(value: Any, replacements: dict[int, Any]) -> Any:
    """Return `value` with its containers copied, and each object that is listed by id replaced.

    The copies are added to `replacements`, so that a container that occurs twice has one copy.
    """
    if id(value) not in replacements:
        if isinstance(value, _CONTAINERS):
            replacements[id(value)] = copy.copy(value)
            _fill(replacements[id(value)], value, replacements)
        elif type(value) is tuple:
            replacements[id(value)] = tuple([_substitute(item, replacements) for item in value])
    return replacements.get(id(value), value)


def _fill(container: Any, source: Any, replacements: dict[int, Any]) -> None:
    """Replace the contents of `container` by those of `source`, passed through `_substitute`."""
    container.clear()
    if isinstance(container, dict):
        container.update({key: _substitute(item, replacements) for key, item in source.items()})
    else:
        container.extend([_substitute(item, replacements) for item in source])
