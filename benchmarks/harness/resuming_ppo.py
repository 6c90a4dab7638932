"""Runs examples/ppo.py on two ranks, with `fork` above the import of torch, for failures.py."""

import runpy
import sys
from pathlib import Path

import omnidist

if omnidist.fork(2, max_restarts=1000):
    sys.exit()
runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples" / "ppo.py"))["main"]()
