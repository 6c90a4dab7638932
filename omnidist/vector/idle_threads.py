"""Keeps torch's idle threads from spinning on the workers' cores during a step.

After each parallel operation, OpenMP's threads spin for some milliseconds, which delays the
workers. So they are paused as a step starts, and torch's next operation resumes them.
Unlike a lower thread count, that keeps the order of torch's sums, and does not slow the updates.
"""

import functools
import os
from typing import Any

from omnidist.errors import warn
from omnidist.system import cpus, processes
from omnidist.system.lazy import is_torch_imported
from omnidist.system.settings import read_word

_SECONDS_PER_THREAD = 80e-6  # what a pause costs: GNU's OpenMP ends each thread, and starts another
_TIME_SLICE_SECONDS = 3e-3  # about how long the scheduler lets a spinning thread keep a core
_SOFT_PAUSE = 1


def pause_idle_threads(step_seconds: float) -> None:
    """Pause this thread's OpenMP threads, unless that would cost more than their spinning does."""
    if not is_torch_imported() or not (openmp := _pausable_openmp(os.getpid())):
        return
    # However short the step is, a worker may have to wait for a spinning thread's whole time slice.
    delay = _TIME_SLICE_SECONDS + step_seconds
    if 1 < openmp.omp_get_max_threads() < delay / _SECONDS_PER_THREAD:
        openmp.omp_pause_resource_all(_SOFT_PAUSE)


@functools.cache
def _pausable_openmp(pid: int) -> Any:
    """Return torch's OpenMP library if its threads spin and can be paused, or else None. `pid`
    only keys the cache, so that a forked child does not get its parent's answer."""
    if not processes.LINUX or read_word(os.environ, "OMP_WAIT_POLICY") == "passive":
        return None
    if processes.is_forked():  # A pause would wait for ever for the parent's threads.
        return None
    library = cpus.load_openmp()
    if hasattr(library, "omp_pause_resource_all"):
        return library
    if hasattr(library, "omp_get_max_threads") and library.omp_get_max_threads() > 1:
        warn(
            "this torch cannot pause its idle threads, which take the cores of the vector's "
            "workers. Set OMP_WAIT_POLICY=passive before the script starts, or upgrade torch."
        )
    return None
