"""The objects that have no tag, for `allow_pickle=True`.

They are pickled into one stream, so that what they share stays shared. Their tensors are left out
of it, and are saved as all others are. Classes are saved by name: a copy of an enum would load,
but equal nothing.
"""

import functools
import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from omnidist.errors import OmnidistError

_PROTOCOL = 5


class Pickles(pickle.Pickler):
    def __init__(self, encode_tensor: Callable[[Tensor, str], Tensor]):
        self.file = io.BytesIO()
        super().__init__(self.file, _PROTOCOL)
        self.keys: list[str] = []
        self.tensors: list[Tensor] = []
        self._encode_tensor = encode_tensor
        self._seen: dict[int, tuple[int, Tensor]] = {}  # Holding a tensor keeps its id its own.
        self._class_named = functools.cache(_class_of_the_script)

    def add(self, value: object, where: str) -> int:
        """Returns its place in the list that `unpickle` gives."""
        try:
            self.dump(value)
        except Exception as error:
            raise TypeError(f"{where} cannot be saved: it does not pickle ({error})") from error
        self.keys.append(where)
        return len(self.keys) - 1

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) in (Tensor, nn.Parameter):
            if id(obj) in self._seen:
                return "tensor", self._seen[id(obj)][0], {}
            self._seen[id(obj)] = len(self.tensors), obj
            self.tensors.append(self._encode_tensor(obj, "a tensor in it"))
            return "tensor", len(self.tensors) - 1, vars(obj)
        if isinstance(obj, type) and _is_the_scripts(obj):
            if self._class_named(obj.__name__) is not obj:
                raise pickle.PicklingError(
                    f"the script has another class named {obj.__name__}, as which it would load"
                )
            return "class", obj.__name__
        return None


def unpickle(
    keys: Sequence[str], data: bytes | memoryview, tensors: Sequence[Tensor], is_allowed: bool
) -> list[Any]:
    if not is_allowed:
        more = f" and {len(keys) - 1} more" * (len(keys) > 1)
        raise OmnidistError(
            f"it needs allow_pickle=True, for {keys[0]}{more}. Unpickling can run any code, so "
            "allow it only for a file that you trust."
        )
    unpickler, objects = _Unpickler(data, tensors), []
    for where in keys:
        try:
            objects.append(unpickler.load())
        except Exception as error:
            raise OmnidistError(f"{where} does not unpickle ({error!r})") from error
    return objects


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes | memoryview, tensors: Sequence[Tensor]):
        super().__init__(io.BytesIO(data))
        self._tensors = tensors
        self._class_named = functools.cache(_class_of_the_script)

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "class":
            return self._class_named(pid[1])
        _, index, attributes = pid
        vars(self._tensors[index]).update(attributes)
        return self._tensors[index]


def _is_the_scripts(kind: type) -> bool:
    return kind.__module__ == "__main__" and kind.__qualname__ == kind.__name__


def _class_of_the_script(name: str) -> type:
    """The ranks of `launch` have copies of the script's classes, but not in their `__main__`."""
    if isinstance(found := getattr(sys.modules["__main__"], name, None), type):
        return found
    classes: list[type] = [object]
    seen = set()
    for kind in classes:
        children: list[type] = type.__subclasses__(kind)
        for child in reversed(children):  # the latest definition first
            if id(child) not in seen:
                if child.__name__ == name and _is_the_scripts(child):
                    return child
                seen.add(id(child))
                classes.append(child)
    raise AttributeError(f"this process has no class __main__.{name}")
