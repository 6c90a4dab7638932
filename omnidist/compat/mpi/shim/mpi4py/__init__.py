"""Makes `import mpi4py` lead to `omnidist.compat.mpi`, under `python -m omnidist mpirun`.

It imports omnidist only on demand, since `python -m mpi4py` does not need it.
"""

import importlib
import importlib.util
import sys

__version__ = "4.1.0"

if not importlib.util.find_spec("omnidist"):
    # Not an ImportError: scripts catch that, and each rank would run as if it were the only one.
    raise RuntimeError(
        f"Under omnidist's mpirun, mpi4py is a part of omnidist, which {sys.executable} cannot "
        "import. Install omnidist for that Python."
    )


def __getattr__(name: str) -> object:
    if name == "rc":
        return importlib.import_module("mpi4py.rc")
    if name in ("MPI", "run", "util") or name.startswith("__"):  # Import asks for these first.
        raise AttributeError(f"module 'mpi4py' (omnidist's) has no attribute {name!r}")
    from omnidist.compat.mpi.handles import unsupported_message

    raise AttributeError(unsupported_message(f"mpi4py.{name}"))
