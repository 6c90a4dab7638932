"""Makes the processes that the tests start import torch faster, by postponing parts of it.

Python runs this file first in each of them. There are hundreds, and nearly all their time would go
to importing torch: to its compiler, export and other parts that few tests use, and to the garbage
collector's passes over its modules, at import and at exit.

The job that test_packaging.py starts from the wheel, and `make chaos`, run without this file.
"""

import atexit
import gc
import importlib.machinery
import importlib.util
import sys
import types

# torch imports these only for their side effects, and needs them only to trace a program.
TRACING = ["torch.export", "torch._meta_registrations", "torch.distributed._meta_registrations"]

# The other lists depend on the order of torch's own imports, so they hold for one release only.
PINNED = "2.13."
# These import each other in cycles, so they are imported together, before any other late import
# from torch.
TANGLED = [
    *(f"torch.nn.{name}" for name in ["intrinsic", "qat", "quantizable", "quantized"]),
    "torch.quantization",
    "torch.func",
    "torch._higher_order_ops",
    "torch._higher_order_ops.invoke_subgraph",
    "torch._native",
]
# The names that `import torch` takes from the TANGLED modules, without using them.
TAKEN = ["cond", "while_loop", "vmap", "NestedCompileRegionOptions"]
# These need none of the others, so each is imported when it is first used.
SEPARATE = ("torch.distributions", "torch.masked", "torch.profiler", "torch.utils.data")


class Postponed(types.ModuleType):
    def __getattr__(self, name):
        if name in ("__file__", "__wrapped__"):  # `inspect` asks every module
            raise AttributeError(name)
        if self.__name__ in TRACING:
            finish_importing_torch()
        elif self.__name__ in SEPARATE:
            import_postponed([self.__name__])
        elif TorchLoader.is_done:
            import_tangled()
        elif name in TAKEN:
            return forwarder(self, name)
        else:
            raise AttributeError(name)
        return getattr(sys.modules[self.__name__], name)


def forwarder(module, name):
    class Forwarder:  # Unlike a function, a class can be in an annotation such as `X | None`.
        def __new__(cls, *args, **kwargs):
            return getattr(module, name)(*args, **kwargs)

    return Forwarder


class PostponedDynamo(types.ModuleType):
    """A placeholder for torch._dynamo, which every optimizer imports (2 s) only to disable it."""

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


class TorchLoader(importlib.machinery.SourceFileLoader):
    is_done = False

    def exec_module(self, torch):
        is_pinned = importlib.import_module("torch.version").__version__.startswith(PINNED)
        others = [*TANGLED, *SEPARATE] if is_pinned else []
        sys.modules.update({name: Postponed(name) for name in TRACING + others})
        gc.disable()
        super().exec_module(torch)
        gc.freeze()
        gc.enable()
        TorchLoader.is_done = True
        for name in others:  # `import a.b` sets the attribute `a.b` only when it loads the module.
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, sys.modules[name])
        if is_pinned:
            # torch relies on the TANGLED modules to import it.
            torch._lazy_modules.add("_subclasses")


class LateLoader(importlib.machinery.SourceFileLoader):
    """Imports the TANGLED modules first. The importer gets what this leaves in `sys.modules`."""

    def exec_module(self, module):
        del sys.modules[self.name]
        if loaded := module.__spec__.loader_state:
            sys.modules[self.name] = loaded
        else:
            import_tangled()
            importlib.import_module(self.name)


class Postponer:
    """A finder that sees which modules are about to be imported. It also loads PostponedDynamo."""

    has_mocked_dynamo = False

    def find_spec(self, name, path, target=None):
        if name == "torch":
            return spec_with(TorchLoader, name, path)
        if not name.startswith("torch.") or target:
            return None
        if name in sys.modules:  # Its postponed package has just imported it. Do not run it twice.
            return spec_with(LateLoader, name, path, sys.modules[name])
        if name == "torch._dynamo":
            if not self.has_mocked_dynamo:
                self.has_mocked_dynamo = True
                return importlib.machinery.ModuleSpec(name, self)
            finish_importing_torch()
        elif TorchLoader.is_done and is_postponed("torch.func") and not name.startswith(SEPARATE):
            return spec_with(LateLoader, name, path)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__class__ = PostponedDynamo


def spec_with(loader, name, path, loaded=None):
    if spec := importlib.machinery.PathFinder.find_spec(name, path):
        spec.loader, spec.loader_state = loader(name, spec.origin), loaded
    return spec


def is_postponed(name):
    return type(sys.modules.get(name)) is Postponed


def import_postponed(names):
    waiting = list(filter(is_postponed, names))
    for name in waiting:
        del sys.modules[name]
    for name in filter(importlib.util.find_spec, waiting):  # Older releases lack some.
        importlib.import_module(name)


def import_tangled():
    if is_postponed("torch.func"):
        import_postponed(TANGLED)
        torch, operators = sys.modules["torch"], sys.modules["torch._higher_order_ops"]
        # The compiler knows these by identity.
        torch.cond, torch.while_loop = operators.cond, operators.while_loop
        torch.vmap = torch.func.vmap


def finish_importing_torch():
    import_tangled()
    import_postponed([*SEPARATE, *TRACING])


def skip_the_last_collections(main=sys.modules["__main__"]):
    """Skip garbage collection at exit. Finalisers still run, since Python empties `main`."""
    if "triton" not in sys.modules:  # It would report its own objects as leaked.
        gc.freeze()


sys.meta_path.insert(0, Postponer())
gc.set_threshold(200_000)
atexit.register(skip_the_last_collections)
