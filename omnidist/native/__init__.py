"""Loads the C extension, whose plain C is in `core/` and whose Python bindings are in `bind/`."""

from types import ModuleType

from omnidist.system import processes


def load_extension() -> ModuleType:
    """Return the C extension. Raises OSError, with the reason, if it is not available."""
    if not processes.LINUX:
        raise OSError("it needs Linux")
    try:
        from omnidist.native import _native
    except ImportError as error:
        raise OSError("the C extension is not built; install again with a C compiler") from error
    return _native
