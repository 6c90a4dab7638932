"""Gives its place to the stand-in's `rc`, which is both a module and a function in mpi4py."""

import sys

from omnidist.compat.mpi import rc

sys.modules[__name__] = rc  # type: ignore[assignment]
