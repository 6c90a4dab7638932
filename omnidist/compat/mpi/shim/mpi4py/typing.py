"""Raises an ImportError that says that the shim has no `mpi4py.typing`."""

from omnidist.compat.mpi.handles import unsupported_message

raise ImportError(unsupported_message("mpi4py.typing"), name=__name__)
