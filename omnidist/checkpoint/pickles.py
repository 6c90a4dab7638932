"""Pickles the objects for which `codec.py` has no tag, under `allow_pickle=True`.

One stream of bytes holds all objects, so that what they share stays shared. For their tensors and
arrays, and anything else that `codec.py` has encoded, it holds only a reference to the encoded
"node". Classes are saved by name, because a copied enum's members would not equal the original's.
"""

import functools
import io
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from cloudpickle import cloudpickle
from torch import Tensor

from omnidist.errors import OmnidistError

_PROTOCOL = 5


class ReferencePickler(pickle.Pickler):
    """Pickles values, but writes only a reference to each part that `node_for` maps to a node."""

    def __init__(self, node_for: Callable[[Any], Any]):
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self.nodes: list[Any] = []
        self._node_for = node_for
        self._indices: dict[int, int] = {}  # by id of a part, which its node or the encoder holds
        self._loads_by_name = functools.cache(_loads_by_name)

    def add(self, value: object, where: str) -> None:
        """Append the value to the stream, or raise a TypeError that says where it is."""
        try:
            self.dump(value)
        except Exception as error:
            raise TypeError(f"{where} cannot be saved: it does not pickle ({error})") from error

    def finish(self, ids: set[int]) -> tuple[memoryview, memoryview]:
        """Move the nodes with these ids into a second pickle. Return the stream and that pickle."""
        taken = {index: node for index, node in enumerate(self.nodes) if id(node) in ids}
        self.nodes = [None if id(node) in ids else node for node in self.nodes]
        pickle.dump(taken, file := io.BytesIO(), _PROTOCOL)
        return self._file.getbuffer(), file.getbuffer()

    def persistent_id(self, obj: Any) -> Any:
        if id(obj) in self._indices:
            return self._indices[id(obj)]
        if (node := self._node_for(obj)) is not None:
            index = self._indices[id(obj)] = len(self.nodes)
            self.nodes.append(node)
            return ("tensor", index, vars(obj)) if isinstance(obj, Tensor) else index
        if isinstance(obj, type) and _is_script_class(obj):
            if not self._loads_by_name(obj):
                raise pickle.PicklingError(
                    f"{obj.__name__} was made inside a function, or the script has another class "
                    f"named {obj.__name__}. Define it once, by that name, at the top level"
                )
            return "class", obj.__name__
        return None


def check_allowed(keys: Sequence[str], allow_pickle: bool) -> None:
    if not allow_pickle:
        more = f" and {len(keys) - 1} more" * (len(keys) > 1)
        raise OmnidistError(
            f"it needs allow_pickle=True, for {keys[0]}{more}. Unpickling can run any code, so "
            "allow it only for a file that you trust."
        )


def unpickle(keys: Sequence[str], data: bytes | memoryview, references: Any) -> list[Any]:
    """Load one value for each key. `references[index]` is the value of the node at that index."""
    unpickler, objects = _ReferenceUnpickler(data, references), []
    for where in keys:
        try:
            objects.append(unpickler.load())
        except Exception as error:
            raise OmnidistError(f"{where} does not unpickle ({error!r})") from error
    return objects


class _ReferenceUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes | memoryview, references: Any):
        super().__init__(io.BytesIO(data))
        self._references = references
        self._class_named = functools.cache(_find_script_class)

    def persistent_load(self, pid: Any) -> Any:
        if isinstance(pid, int):
            return self._references[pid]
        if pid[0] == "class":
            return self._class_named(pid[1])
        _, index, attributes = pid
        vars(self._references[index]).update(attributes)
        return self._references[index]


def _is_script_class(kind: type) -> bool:
    return kind.__module__ == "__main__" and kind.__qualname__ == kind.__name__


def _loads_by_name(kind: type) -> bool:
    """Return whether a fresh run of the script would find this class by its name."""
    main = sys.modules["__main__"]
    # Under `python -m cProfile`, the script's globals are not those of the module `__main__`.
    scopes = [vars(main), *(frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))]
    # A namedtuple may be assigned to a variable of another name, or to an attribute of a class.
    found = [value for scope in scopes for value in list(scope.values())]
    owners = [each for each in found if issubclass(type(each), type) and _is_script_class(each)]
    found += [value for owner in owners for value in vars(owner).values()]
    is_global = any(value is kind for value in found)
    # The ranks of `launch` run no script, and are sent its classes by cloudpickle.
    was_sent = not hasattr(main, "__file__") and kind in cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
    return (is_global or was_sent) and _find_script_class(kind.__name__) is kind


def _find_script_class(name: str) -> type:
    """Find a class of the script by name. A rank of `launch` has a copy outside `__main__`."""
    if isinstance(found := getattr(sys.modules["__main__"], name, None), type):
        return found
    classes: list[type] = [object]
    seen = set()
    for kind in classes:
        children: list[type] = type.__subclasses__(kind)
        for child in reversed(children):  # the latest definition first
            if id(child) not in seen:
                if child.__name__ == name and _is_script_class(child):
                    return child
                seen.add(id(child))
                classes.append(child)
    raise AttributeError(f"this process has no class __main__.{name}")
