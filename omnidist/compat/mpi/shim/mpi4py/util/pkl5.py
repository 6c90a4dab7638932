"""Gives the names of `mpi4py.util.pkl5`. The shim always keeps large arrays out of its pickles."""

# ruff: noqa: F401

from mpi4py.MPI import ANY_SOURCE, ANY_TAG, PROC_NULL, Comm, Intracomm, Request, Status, pickle
