"""Runs first in the processes that the tests start. There are hundreds, and nearly all their time
would go to importing torch: into its compiler and export, which few use, and into the garbage
collector's passes over its modules, at import and at exit.

The quickstart from the wheel, and `make chaos`, run without it.
"""

import atexit
import gc
import importlib.machinery
import importlib.util
import sys
import types

# torch imports these for their own sake, and works without them until something traces a program.
POSTPONED = ["torch.export", "torch._meta_registrations", "torch.distributed._meta_registrations"]


class Postponed(types.ModuleType):
    def __getattr__(self, name):
        if name in ("__file__", "__wrapped__"):  # `inspect` asks every module
            raise AttributeError(name)
        finish_importing_torch()
        return getattr(sys.modules[self.__name__], name)


class PostponedDynamo(types.ModuleType):
    """Every optimizer imports the compiler, for two seconds, only to tell it to keep out."""

    def disable(self, function=None, *args, **kwargs):
        return function or self.disable

    def graph_break(self):
        pass

    def __getattr__(self, name):
        if name[:2] == "__" and name != "__path__":
            raise AttributeError(name)
        if sys.modules[self.__name__] is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


class Postponer:
    """A finder, to see which modules are about to be imported; and the stand-in's loader."""

    has_stood_in = False

    def find_spec(self, name, path, target=None):
        if name == "torch":
            sys.modules.update({each: Postponed(each) for each in POSTPONED})
        elif name == "torch._dynamo":
            if not self.has_stood_in:
                self.has_stood_in = True
                return importlib.machinery.ModuleSpec(name, self)
            finish_importing_torch()
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__class__ = PostponedDynamo


def finish_importing_torch():
    waiting = [name for name in POSTPONED if type(sys.modules.get(name)) is Postponed]
    for name in waiting:
        del sys.modules[name]
    for name in filter(importlib.util.find_spec, waiting):  # Older releases lack some.
        importlib.import_module(name)


def skip_the_last_collections(main=sys.modules["__main__"]):
    """Python still empties every module that is held, as `main` is, so finalisers do run."""
    if "triton" not in sys.modules:  # It would report its own objects as leaked.
        gc.freeze()


sys.meta_path.insert(0, Postponer())
gc.set_threshold(200_000)
atexit.register(skip_the_last_collections)
