"""Runs `mpi4py.run` for `python -m mpi4py`."""

import runpy

runpy.run_module("mpi4py.run", run_name="__main__")
