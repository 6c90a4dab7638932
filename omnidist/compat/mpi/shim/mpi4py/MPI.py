"""Replaces itself with the shim's `MPI`, and joins the job, as mpi4py does on this import."""

import sys

from omnidist.compat.mpi import MPI, rc, session

if rc.initialize:
    session.join()
sys.modules[__name__] = MPI
