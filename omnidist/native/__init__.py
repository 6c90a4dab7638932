"""The C extension and its one loader. `core/` is plain C, and `bind/` is its Python API."""

from types import ModuleType

from omnidist.system import processes


def load_extension() -> ModuleType:
    """Raises OSError if there is none."""
    if not processes.LINUX:
        raise OSError("it needs Linux")
    try:
        from omnidist.native import _native
    except ImportError as error:
        raise OSError("the C kernel is not built; install again with a C compiler") from error
    return _native
