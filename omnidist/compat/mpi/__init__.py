"""Implements the mpi4py shim: `from omnidist.compat.mpi import MPI`. docs/mpi.md lists its names.

Start with `comm.py`. The folder `shim/` makes `import mpi4py` give this package.
"""

import os
from dataclasses import dataclass, fields

from omnidist.errors import warn

__all__ = ["MPI", "rc"]  # `MPI` is a module, which reads `rc` when it is imported.

_FLAGS = dict.fromkeys(["0", "no", "off", "false"], False) | dict.fromkeys(
    ["1", "yes", "on", "true"], True
)


@dataclass(slots=True)
class _Options:
    """The type of `mpi4py.rc`. Only `initialize` matters; the rest tune features the shim lacks."""

    initialize: bool = True
    threads: bool = True
    thread_level: str = "multiple"
    finalize: bool | None = None
    fast_reduce: bool = True
    recv_mprobe: bool = True
    irecv_bufsz: int = 32768
    errors: str = "exception"

    def __call__(self, **options: object) -> None:
        if unknown := options.keys() - {field.name for field in fields(self)}:
            raise TypeError(f"mpi4py.rc has no option {min(unknown)!r}")
        for name, value in options.items():
            setattr(self, name, value)

    def read_environment(self) -> None:
        """Apply the variables MPI4PY_RC_*, which override the script's options, as in mpi4py."""
        for field in fields(self):
            variable = f"MPI4PY_RC_{field.name.upper()}"
            if not (text := os.environ.get(variable, "").strip().lower()):
                continue
            if field.type is str:
                setattr(self, field.name, text)
            elif text.isdecimal() if field.type is int else text in _FLAGS:
                setattr(self, field.name, int(text) if field.type is int else _FLAGS[text])
            else:
                expected = "a number" if field.type is int else "true or false"
                warn(f"{variable} must be {expected}, not {text!r}, and is ignored.")


rc = _Options()
