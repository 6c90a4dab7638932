"""Implements the mpi4py shim: `from omnidist.compat.mpi import MPI`. docs/mpi.md lists its names.

Start with `comm.py`. The folder `shim/` makes `import mpi4py` give this package.
"""

from dataclasses import dataclass, fields

__all__ = ["MPI", "rc"]  # `MPI` is a module, which reads `rc` when it is imported.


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


rc = _Options()
