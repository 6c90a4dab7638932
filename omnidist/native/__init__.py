"""Loads the C extension, whose plain C is in `core/` and whose Python bindings are in `bind/`."""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from omnidist.system import processes

T = TypeVar("T", bound=Callable[..., Any])


def load_extension() -> ModuleType:
    """Return the C extension. Raises OSError, with the reason, if it is not available."""
    if not processes.LINUX:
        raise OSError("it needs Linux")
    try:
        from omnidist.native import _native
    except ImportError as error:
        raise OSError("the C extension is not built; install again with a C compiler") from error
    return _native


extension: Any = None  # if it is available
with contextlib.suppress(OSError):
    extension = load_extension()


def prefer_native(fallback: T) -> T:
    """Replace a function or class by the C extension's of the same name, if that is available."""
    return getattr(extension, fallback.__name__) if extension else fallback
