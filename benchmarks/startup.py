"""Times imports and whole empty jobs, from start to exit, and counts the requests of joining."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness import mpi_job, report
from harness.report import Row

Command = tuple[list[str], dict[str, str]]  # its words, and the variables that it needs

MPIRUN = [sys.executable, "-m", "omnidist", "mpirun"]
IMPORTS = ["pass", "import omnidist", "from omnidist import fork, get_rank", "import torch"]
IMPORT_PROGRAM = """
import sys, time
start = time.perf_counter()
{}
print(time.perf_counter() - start, "torch" in sys.modules)
"""
MPI_PROGRAM = """
import json, {}
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
with open("/proc/self/smaps_rollup") as file:
    memory = MPI.COMM_WORLD.gather(int(file.read().split("Pss:")[1].split()[0]))
if memory:
    print(json.dumps(max(memory) / 1024))
"""
FORK = "import sys\nfrom omnidist import fork\nif fork(2{}):\n    sys.exit()\n"
# In each script that starts ranks, the ranks import torch and create its default group.
SCRIPTS = {
    "one import of torch": "import torch",
    "two imports at once, without omnidist": """
import subprocess, sys
for child in [subprocess.Popen([sys.executable, "-c", "import torch"]) for _ in range(2)]:
    child.wait()
""",
    "fork above the import": FORK.format("") + "import torch",
    "fork below the import": "import torch\n" + FORK.format(""),
    "fork with torchrun=True, above the import": FORK.format(", torchrun=True") + "import torch",
    "a script that runs torchrun, above the import": """
import os, subprocess, sys
if "RANK" not in os.environ:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    sys.exit(subprocess.call([*torchrun, "--nproc-per-node=2", *sys.argv]))
import torch
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
""",
}
# A request writes or reads one rank's record. A poll is a read that finds the record unchanged.
COUNTING_PROGRAM = """
import collections, json
from omnidist.control.store import SharedStore
counts, seen = collections.Counter(), {}
read, write = SharedStore._read, SharedStore._write
def counted_read(store, offset):
    record = read(store, offset)
    counts["polls" if seen.get(offset, {}) == record else "requests"] += 1
    seen[offset] = record
    return record
def counted_write(*arguments):
    counts["requests"] += 1
    write(*arguments)
SharedStore._read, SharedStore._write = counted_read, counted_write
from mpi4py import MPI
total = MPI.COMM_WORLD.reduce(counts.copy())
if total:
    print(json.dumps(total))
"""


def run(command: Command) -> tuple[float, str]:
    """Return the command's time and its output. Its bytecode is cached, as after an install."""
    env = os.environ | command[1] | {"PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    done = subprocess.run(command[0], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return time.perf_counter() - start, done.stdout


def medians(commands: Mapping[str, Command], rounds: int) -> Iterator[tuple[str, float, list[str]]]:
    """Run the commands in turn, and yield each one's name, median time and outputs."""
    runs = [{name: run(each) for name, each in commands.items()} for _ in range(rounds + 1)]
    for name in commands:  # The first round only fills the caches, unless it is the only one.
        times, outputs = zip(*(each[name] for each in runs[1:] or runs), strict=True)
        yield name, statistics.median(times), list(outputs)


def time_imports(options: argparse.Namespace) -> list[Row]:
    commands: dict[str, Command] = {
        code: ([sys.executable, "-c", IMPORT_PROGRAM.format(code)], {}) for code in IMPORTS
    }
    return [
        {
            "statement": f"`{code}`",
            "its seconds": statistics.median(float(each.split()[0]) for each in outputs),
            "the process's seconds": seconds,
            "imports torch": outputs[0].split()[1],
        }
        for code, seconds, outputs in medians(commands, options.rounds)
    ]


def time_mpi(options: argparse.Namespace) -> list[Row]:
    launchers: dict[str, Command] = {"omnidist": (MPIRUN, {})}
    launchers |= {mpi: mpi_job.launcher(mpi, 2) for mpi in options.mpi}
    rows: list[Row] = []
    for modules in "numpy", "numpy, torch":
        program = ["-n", "2", sys.executable, "-c", MPI_PROGRAM.format(modules)]
        commands = {name: ([*words, *program], env) for name, (words, env) in launchers.items()}
        found = list(medians(commands, options.rounds))
        for name, seconds, (*_, output) in found:
            figures = {"seconds": seconds, "ratio": seconds / found[0][1]}
            rows.append({"imports": modules, "by": name, **figures, "MiB a rank": float(output)})
    return rows


def time_fork(options: argparse.Namespace) -> list[Row]:
    commands: dict[str, Command] = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, text) in enumerate(SCRIPTS.items()):
            (script := Path(folder, f"script{number}.py")).write_text(text)
            commands[name] = [sys.executable, str(script)], {"TMPDIR": folder}
        found = list(medians(commands, options.rounds))
    return [
        {"script": name, "seconds": seconds, "imports of torch": seconds / found[0][1]}
        for name, seconds, _ in found
    ]


def count_requests(options: argparse.Namespace) -> list[Row]:
    rows = []
    for size in options.parallel:
        seconds, output = run(
            ([*MPIRUN, "-n", str(size), sys.executable, "-c", COUNTING_PROGRAM], {})
        )
        counts = {"requests": 0, "polls": 0} | json.loads(output)
        per_rank = {f"{name} a rank": count / size for name, count in counts.items()}
        rows.append({"ranks": size, **counts, **per_rank, "seconds": seconds})
    return rows


PARTS = {
    "imports": ("A process that only imports", time_imports),
    "mpi": ("An mpi4py program that makes one barrier, on two ranks", time_mpi),
    "fork": ("A script that only starts two ranks", time_fork),
    "requests": ("Requests to the store while an mpi4py program's ranks join", count_requests),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=list(PARTS))
    add("--rounds", type=int, default=11, help="of each command, after one that is not counted")
    add("--parallel", type=int, nargs="+", default=[2, 8, 16, 32, 64], help="for the requests")
    add("--out", type=Path, default=report.FOLDER / "startup", help="without a suffix")
    mpi_job.add_arguments(parser)
    options = parser.parse_args()
    results = {part: PARTS[part][1](options) for part in options.only}
    tables = [f"## {PARTS[part][0]}\n\n{report.table(rows)}" for part, rows in results.items()]
    report.write(options.out, "\n\n".join(tables), results)


if __name__ == "__main__":
    main()
