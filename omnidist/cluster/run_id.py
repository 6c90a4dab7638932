"""A job's stamp: when it started, and a random part. Its restarts have the same one."""

import contextlib
import os
import re
import time
from pathlib import Path

from omnidist.cluster.placement import Placement

RUN_ID_VARIABLE = "_OMNIDIST_RUN_ID"  # set by our parent


def new_run_id() -> str:
    """Stamps sort by time."""
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(4).hex()}"


def job_run_id(placement: Placement, own: str) -> str:
    """As this rank knows it. Where no launcher outlives the ranks, it is the process's `own`."""
    if placement.folder:
        return os.environ.get(RUN_ID_VARIABLE, own)
    # torchrun's agent has a folder of its own, with attempt_<n>/<local rank>/error.json in it.
    rank_folder = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent
    if placement.launcher == "torchrun" and rank_folder.parent.name.startswith("attempt_"):
        file = rank_folder.parent.with_name(f"omnidist-run-id-{rank_folder.name}")
        with contextlib.suppress(OSError, ValueError):
            if re.fullmatch(r"[\d_-]{20}[\da-f]{8}", earlier := file.read_text()):
                return earlier
        with contextlib.suppress(OSError):
            file.write_text(own)
    return own
