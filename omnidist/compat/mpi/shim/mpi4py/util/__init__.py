"""Holds `pkl5`, the only one of mpi4py's utilities that the shim has."""

from omnidist.compat.mpi.handles import unsupported_message


def __getattr__(name: str) -> object:
    # Python's import asks for `pkl5` before it loads it, and would hide an AttributeError's text.
    kind = AttributeError if name == "pkl5" or name.startswith("__") else ImportError
    raise kind(unsupported_message(f"mpi4py.util.{name}"))
