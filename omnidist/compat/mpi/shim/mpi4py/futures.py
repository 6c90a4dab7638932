"""Raises an ImportError that says that the shim has no `mpi4py.futures`."""

from omnidist.compat.mpi.handles import unsupported_message

raise ImportError(unsupported_message("mpi4py.futures"), name=__name__)
