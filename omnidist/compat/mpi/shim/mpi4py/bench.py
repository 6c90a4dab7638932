"""Raises an ImportError that says that the shim has no `mpi4py.bench`."""

from omnidist.compat.mpi.handles import unsupported_message

raise ImportError(unsupported_message("mpi4py.bench"), name=__name__)
