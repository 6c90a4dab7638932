"""Lets a worker load some modules without running their package's `__init__`.

Every factory from SB3's `make_vec_env` refers to two small modules of SB3. Importing them as usual
would import torch too, which costs each worker, and each restart, seconds and hundreds of MiB.
"""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType

NAMES: set[str] = set()  # modules that import nothing from their own package


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Hands a loaded module to a later, usual import, so that its classes exist only once."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        module = self.modules.get(name)
        return ModuleSpec(name, self, origin=module.__file__) if module else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.modules[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing, since the module has already run."""


_importer = _Importer()


def is_from_loaded_module(definition: type | FunctionType) -> bool:
    """Return whether the class or function is a global of a module that came from `load`."""
    module = _importer.modules.get(definition.__module__)
    return getattr(module, definition.__qualname__, None) is definition


def load(name: str) -> ModuleType:
    """Return one of the modules in `NAMES`, without importing its package."""
    if name not in sys.modules and name not in _importer.modules:
        package, *folders, _ = name.split(".")
        found = importlib.util.find_spec(package)
        roots = (found and found.submodule_search_locations) or ()
        if not (spec := PathFinder.find_spec(name, ["/".join([root, *folders]) for root in roots])):
            return importlib.import_module(name)
        assert spec.loader
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        _importer.modules[name] = module
        if _importer not in sys.meta_path:
            sys.meta_path.insert(0, _importer)
    return sys.modules.get(name) or _importer.modules[name]
