"""Keeps torch's idle threads from spinning on the workers' cores, while a rollout lasts.

After each parallel operation, GNU OpenMP's threads spin for some milliseconds, which would halve
the speed of the workers. The spin count can be set only before the library loads. But OpenMP hardly
spins while it has more threads than there are CPUs, so a thread here holds a team that only sleeps.
That changes no result, unlike a lower thread count. Between rollouts the team ends, since an update
runs up to a fifth faster if the threads do spin.
"""

import ctypes
import functools
import time
from typing import Any

from omnidist.system import processes
from omnidist.system.lazy import is_torch_imported, torch
from omnidist.system.threads import in_background

# If steps take less than this share of the caller's time, spinning gains more than it costs.
_LEAST_SHARE = 0.2
_LINGER_SECONDS = 0.02  # A rollout has ended once the next step is this late.


class SpinLimiter:
    """Tells rollouts from updates by the times of the steps, and holds the team in a rollout."""

    def __init__(self) -> None:
        self._last_end = self._rollout_end = 0.0

    def note_step(self, start: float, end: float) -> None:
        """Note when the caller has waited for a step, in the seconds of `time.perf_counter`."""
        cycle, self._last_end = end - self._last_end, end
        if end - start > _LEAST_SHARE * cycle:
            is_new = end > self._rollout_end
            self._rollout_end = end + _LINGER_SECONDS + min(1.5 * cycle, 5 * _LINGER_SECONDS)
            if is_new and is_torch_imported() and torch.get_num_threads() > 1 and _gnu_openmp():
                in_background(self._hold_team)

    def _hold_team(self) -> None:
        openmp = _gnu_openmp()
        # Any function without arguments or effects will do. The team lasts as long as this thread.
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, openmp.omp_get_num_procs() + 1, 0)
        while (left := self._rollout_end - time.perf_counter()) > 0:
            time.sleep(left)


@functools.cache
def _gnu_openmp() -> Any:
    """Return torch's OpenMP library if that is GNU's, or else None. LLVM's has both interfaces."""
    library = ctypes.CDLL(torch._C.__file__) if processes.LINUX else None
    is_gnu = hasattr(library, "GOMP_parallel") and not hasattr(library, "kmp_set_blocktime")
    return library if is_gnu else None
