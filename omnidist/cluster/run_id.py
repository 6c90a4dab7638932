"""Gives a job its run id: the start time and a random part. A restarted job keeps its id."""

import contextlib
import os
import re
import time
from pathlib import Path

from omnidist.cluster.placement import Placement

RUN_ID_VARIABLE = "_OMNIDIST_RUN_ID"  # set by omnidist's launcher


def new_run_id() -> str:
    """Return a new run id. Run ids sort by time."""
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(4).hex()}"


def job_run_id(placement: Placement, own: str) -> str:
    """Return the run id that the launcher keeps across restarts, or `own` if it keeps none."""
    if placement.folder or placement.torchrun_folder:
        return os.environ.get(RUN_ID_VARIABLE, own)
    # Keep the id in the folder of torchrun's agent, above attempt_<n>/<local rank>/error.json.
    rank_folder = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent
    if placement.launcher == "torchrun" and rank_folder.parent.name.startswith("attempt_"):
        file = rank_folder.parent.with_name(f"omnidist-run-id-{rank_folder.name}")
        with contextlib.suppress(OSError, ValueError):
            if re.fullmatch(r"[\d_-]{20}[\da-f]{8}", earlier := file.read_text()):
                return earlier
        with contextlib.suppress(OSError):
            file.write_text(own)
    return own
