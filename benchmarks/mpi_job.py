"""Running a benchmark's script again under mpiexec, so that omnidist, gloo and MPI share ranks."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import omnidist
from omnidist.world import network
from report import Row, cores

_PREFIXES = {"mpich": "PMI", "openmpi": "OMPI_COMM_WORLD"}  # of the variables that give the rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mpi",
        choices=["auto", *_PREFIXES],
        default="auto",
        help="auto: MPICH, but Open MPI, if it is installed, for more ranks than cores",
    )
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)


def run(size: int, mpi: str, env: Mapping[str, str] | None = None, **job: object) -> list[Row]:
    """Start the ranks with this script's arguments, and `job` in `--job`. Return their rows."""
    if mpi == "auto":
        # When ranks share cores, Open MPI is the stronger peer.
        mpi = "openmpi" if size > cores() and _open_mpi() else "mpich"
    store = {"MASTER_ADDR": network.LOOPBACK, "MASTER_PORT": str(network.free_port())}
    command, variables = _launcher(mpi)
    variables |= {**store, "OMP_NUM_THREADS": "1", **(env or {})}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "rows.json")
        job |= {"mpi": mpi, "size": size, "result": str(result)}
        command += ["-n", str(size), sys.executable, *sys.argv, "--job", json.dumps(job)]
        subprocess.run(command, env=os.environ | variables, check=True)
        rows: list[Row] = json.loads(result.read_text())
    return rows


def join(job: Row, hosts: int = 1) -> None:
    """In a rank. Ranks that are told different node ranks share no memory."""
    if hosts > 1:
        prefix = _PREFIXES[job["mpi"]]
        rank, size = int(os.environ.pop(f"{prefix}_RANK")), int(os.environ.pop(f"{prefix}_SIZE"))
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), NODE_RANK=str(rank * hosts // size))
    omnidist.init()


def hand_in(job: Row, rows: list[Row]) -> None:
    if omnidist.is_master():
        Path(job["result"]).write_text(json.dumps(rows))


def _open_mpi() -> str | None:
    return shutil.which("mpiexec.openmpi") or shutil.which("orterun")


def _launcher(mpi: str) -> tuple[list[str], dict[str, str]]:
    if mpi == "mpich":
        if program := shutil.which("mpiexec", path=os.path.dirname(sys.executable)):
            return [program], {}
        sys.exit('MPICH is missing from this environment: pip install ".[bench]"')
    if program := _open_mpi():
        flags = ["--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
        return [program, *flags], {"MPI4PY_LIBMPI": "libmpi.so.40"}
    sys.exit("Open MPI is not installed. Debian's package is openmpi-bin.")
