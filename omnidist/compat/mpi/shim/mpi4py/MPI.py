"""Gives its place to the stand-in, and joins the job as mpi4py does at this import."""

import sys

from omnidist.compat.mpi import MPI, rc, session

if rc.initialize:
    session.join()
sys.modules[__name__] = MPI
