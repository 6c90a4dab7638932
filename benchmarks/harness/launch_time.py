"""Times a script that only starts its ranks, from its start to its exit."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness.report import Row

# Each script takes the number of ranks. In both, the ranks import torch and create a group.
SCRIPTS = {
    "fork": """
import sys
from omnidist import fork
if fork(int(sys.argv[1])):
    sys.exit()
""",
    "torchrun subprocess": """
import os, subprocess, sys
import torch
if "RANK" not in os.environ:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    sys.exit(subprocess.call([*torchrun, "--nproc-per-node", sys.argv[1], *sys.argv]))
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
""",
}


def measure(ranks: int, rounds: int) -> list[Row]:
    times: dict[str, list[float]] = {name: [] for name in SCRIPTS}
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "empty.py")
        for _ in range(rounds):
            for name, text in SCRIPTS.items():
                script.write_text(text)
                command = [sys.executable, str(script), str(ranks)]
                start = time.perf_counter()
                done = subprocess.run(command, capture_output=True, text=True)
                times[name].append(time.perf_counter() - start)
                if done.returncode:
                    sys.exit(f"{name} failed:\n{done.stderr}")
    ours = statistics.median(times["fork"])
    return [
        {"ranks": ranks, "by": name, "median, s": median, "ratio": median / ours}
        for name, median in zip(times, map(statistics.median, times.values()), strict=True)
    ]
