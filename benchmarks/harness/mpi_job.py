"""Runs a benchmark's script again under mpiexec, so that omnidist, gloo and MPI share ranks."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import omnidist
from harness.report import LIBRARIES, Row, cores
from omnidist.system import processes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = list(LIBRARIES)
    parser.add_argument("--mpi", nargs="+", choices=names, default=names, help="a job for each")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)


def run(size: int, mpi: str, env: Mapping[str, str] | None = None, **job: object) -> list[Row]:
    """Start the ranks with this script's arguments, and `job` in `--job`. Return their rows."""
    store = {"MASTER_ADDR": processes.LOOPBACK, "MASTER_PORT": str(processes.free_port())}
    command, variables = launcher(mpi, size)
    variables |= {**store, "OMP_NUM_THREADS": "1", **(env or {})}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "rows.json")
        job |= {"mpi": mpi, "size": size, "result": str(result)}
        command += ["-n", str(size), sys.executable, *sys.argv, "--job", json.dumps(job)]
        subprocess.run(command, env=os.environ | variables, check=True)
        rows: list[Row] = json.loads(result.read_text())
    return rows


def run_rank(job: Row, measure: Callable[[], Iterable[Row]], hosts: int = 1) -> None:
    """Join the job from a rank, call `measure`, and hand rank 0's rows to `run`.

    To imitate several `hosts`, the ranks get different node ranks.
    """
    if hosts > 1:
        prefix = "OMPI_COMM_WORLD" if job["mpi"] == "openmpi" else "PMI"
        rank, size = int(os.environ.pop(f"{prefix}_RANK")), int(os.environ.pop(f"{prefix}_SIZE"))
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), NODE_RANK=str(rank * hosts // size))
    omnidist.init()
    rows = list(measure())
    if omnidist.is_master():
        Path(job["result"]).write_text(json.dumps(rows))


def launcher(mpi: str, size: int) -> tuple[list[str], dict[str, str]]:
    """Return the mpiexec command and the environment variables for an MPI library.

    No rank is bound to a core. Ranks that share cores are told to yield instead of spinning.
    """
    home, crowded = LIBRARIES[mpi], size > cores()
    command = [str(home / "bin" / "mpiexec")]
    if not os.path.exists(command[0]):
        sys.exit(f"{command[0]} is missing. `make mpi` installs it, and --mpi can leave it out.")
    variables = {"MPI4PY_LIBMPI": str(home / "lib" / f"libmpi.so.{40 if mpi == 'openmpi' else 12}")}
    if mpi == "openmpi":
        command += ["--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
        variables["OMPI_MCA_mpi_yield_when_idle"] = str(int(crowded))
    elif mpi == "impi-rt":
        variables |= {"I_MPI_PIN": "0", "I_MPI_FABRICS": "shm"}
        variables |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"} if crowded else {}
    elif crowded:
        variables["MPIR_CVAR_POLLS_BEFORE_YIELD"] = "1"
    return command, variables
