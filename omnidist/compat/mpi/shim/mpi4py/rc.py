"""Replaces itself with the shim's `rc`, since mpi4py's is both a module and a function."""

import sys

from omnidist.compat.mpi import rc

sys.modules[__name__] = rc  # type: ignore[assignment]
