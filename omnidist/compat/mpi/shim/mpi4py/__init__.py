"""`import mpi4py` under `python -m omnidist mpirun`: the way to `omnidist.compat.mpi`.

It imports omnidist, and so torch, only when that is needed: `python -m mpi4py` does without.
"""

import importlib
import importlib.util
import sys

__version__ = "4.1.0"

if not importlib.util.find_spec("omnidist"):
    # Not an ImportError, which scripts catch, to run on as if each rank were the only one.
    raise RuntimeError(
        f"Under omnidist's mpirun, mpi4py is a part of omnidist, which {sys.executable} cannot "
        "import. Install omnidist for that Python."
    )


def __getattr__(name: str) -> object:
    if name == "rc":
        return importlib.import_module("mpi4py.rc")
    if name in ("MPI", "run") or name.startswith("__"):  # `from mpi4py import MPI` asks first.
        raise AttributeError(f"module 'mpi4py' (omnidist's) has no attribute {name!r}")
    from omnidist.compat.mpi.constants import unsupported_message

    raise AttributeError(unsupported_message(f"mpi4py.{name}"))
