"""Names the `ulimit` that probably caused an error, since the system's own message does not."""

import contextlib
import errno
import os

from omnidist.system import cpus, processes
from omnidist.system.lazy import psutil

_THREADS_PER_RANK = 8  # of Python, gloo and omnidist, besides the compute threads
_ADVICE_BY_ERRNO: dict[int | None, str] = {
    errno.EMFILE: "raise `ulimit -n`, or close what is no longer needed",
    errno.EFBIG: "shared memory needs `ulimit -f unlimited`, since it lies in sparse files",
    errno.ENOMEM: "look at `ulimit -v`",
}


def explain_os_error(error: OSError) -> str:
    """Return the text of an error from setting up shared memory, and name any limit behind it."""
    advice = _ADVICE_BY_ERRNO.get(error.errno)
    return f"{error} ({advice})" if advice else str(error)


def explain_lack_of_threads(ranks: int) -> str:
    """Return a hint to append to an error if `ulimit -u` is too low for the ranks, else ""."""
    if not processes.LINUX or os.getuid() == 0:  # The limit does not apply to root.
        return ""
    limit = psutil.Process().rlimit(psutil.RLIMIT_NPROC)[0]
    used = 0
    for each in psutil.process_iter() if limit > 0 else ():
        with contextlib.suppress(psutil.Error):
            used += each.num_threads() if each.uids().real == os.getuid() else 0
    needed = ranks * _THREADS_PER_RANK + len(cpus.allowed())
    if not 0 < limit < used + needed:
        return ""
    return (
        f"\nomnidist: the likely cause is `ulimit -u`, which allows {limit} processes and threads. "
        f"This user has {used}, and the ranks need about {needed} more."
    )
