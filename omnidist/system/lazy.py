"""Provides modules that are slow to import, and imports each only when it is first used.

The lower layers take these modules from here, so that a process that only starts ranks, or only
uses MPI, never imports torch. Each access costs a microsecond, so hot paths import as usual.
"""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any


class _LazyModule:
    def __init__(self, name: str):
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "__wrapped__":  # `inspect` and `doctest` ask every object for this.
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import psutil
    import torch
    import torch.distributed as dist
else:
    psutil, torch, dist = map(_LazyModule, ["psutil", "torch", "torch.distributed"])


@contextlib.contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Pause the collector over a long import, which saves a sixth of the time for torch."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled() and not gc.get_freeze_count():
            gc.disable()
            # Freezing and unfreezing moves the new objects to the oldest generation, with no pass.
            for step in gc.enable, gc.unfreeze, gc.freeze:  # These run in reverse order.
                stack.callback(step)
        yield


def import_torch() -> None:
    with contextlib.nullcontext() if is_torch_imported() else garbage_collection_paused():
        importlib.import_module("torch")


def is_torch_imported() -> bool:
    return "torch" in sys.modules


def is_dist_initialized() -> bool:
    """Return whether torch.distributed has a default group, without importing it."""
    return getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)()
