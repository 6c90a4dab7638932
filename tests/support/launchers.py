"""MPICH's launcher, and the variables that a launcher sets."""

import sys
from pathlib import Path

import pytest

MPIRUN = [sys.executable, "-m", "omnidist", "mpirun"]
MPICH = Path(sys.executable).with_name("mpiexec")

needs_mpich = pytest.mark.skipif(not MPICH.exists(), reason="needs the mpich package")


def rank_variables(rank, port, size=2, address="127.0.0.1"):
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    return dict(zip(names, map(str, (rank, size, address, port)), strict=True))
