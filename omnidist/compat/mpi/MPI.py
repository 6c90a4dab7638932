"""Exports the names of `mpi4py.MPI` that omnidist has. docs/mpi.md says how they differ."""

# ruff: noqa: F401, F403, F405

import socket as _socket
import time as _time

from omnidist.compat.mpi import handles as _handles
from omnidist.compat.mpi import rc as _rc
from omnidist.compat.mpi import session as _session
from omnidist.compat.mpi.comm import COMM_NULL, COMM_SELF, COMM_WORLD, Comm, Intracomm
from omnidist.compat.mpi.constants import *
from omnidist.compat.mpi.datatypes import DATATYPES as _DATATYPES
from omnidist.compat.mpi.datatypes import Datatype
from omnidist.compat.mpi.groups import GROUP_EMPTY, GROUP_NULL, Group
from omnidist.compat.mpi.handles import IN_PLACE
from omnidist.compat.mpi.handles import MPIError as Exception
from omnidist.compat.mpi.operations import (
    BAND,
    BOR,
    BXOR,
    LAND,
    LOR,
    LXOR,
    MAX,
    MAXLOC,
    MIN,
    MINLOC,
    NO_OP,
    OP_NULL,
    PROD,
    REPLACE,
    SUM,
    Op,
)
from omnidist.compat.mpi.pickling import PICKLE as pickle
from omnidist.compat.mpi.requests import REQUEST_NULL, Request
from omnidist.compat.mpi.status import Status
from omnidist.compat.mpi.windows import Win
from omnidist.errors import hide_from_call_site as _hide_from_call_site
from omnidist.launcher.rank_hooks import leave_after_exit_handlers as _leave_after_exit_handlers

globals().update(_DATATYPES)
BOTTOM = None  # an empty buffer, since the shim has no datatypes with absolute addresses
Wtime = _time.perf_counter


def Init() -> None:
    """Join the job now, and not at the first communication. Every rank must call it."""
    _session.join()
    _session.state.is_initialized = True


def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    """Do what `Init` does, and return THREAD_MULTIPLE, which includes every other level."""
    Init()
    return THREAD_MULTIPLE


def Finalize() -> None:
    """Wait until every rank has called it or has finished. Later MPI calls raise an error."""
    if _session.state.is_finalized:
        raise Exception(ERR_OTHER, "MPI.Finalize() was called twice")
    _session.finalize()


def Is_initialized() -> bool:
    return _session.state.is_initialized


def Is_finalized() -> bool:
    return _session.state.is_finalized


def Get_processor_name() -> str:
    return _socket.gethostname()


def Get_version() -> tuple[int, int]:
    """Return the version of the MPI standard that the shim's calls follow."""
    return 3, 1


def get_vendor() -> tuple[str, tuple[int, int, int]]:
    return "omnidist", (0, 0, 0)


def Query_thread() -> int:
    return THREAD_MULTIPLE


def Alloc_mem(size: int, info: object = None) -> memoryview:
    return memoryview(bytearray(size))


def Free_mem(mem: object) -> None:
    """Do nothing: the memory is freed with its last reference."""


def Attach_buffer(buf: object) -> None:
    """Keep `buf` for `Detach_buffer`. A buffered send does not need it, since all sends copy."""
    _session.state.attached_buffer = buf


def Detach_buffer() -> object:
    buf, _session.state.attached_buffer = _session.state.attached_buffer, None
    return buf


def __getattr__(name: str) -> Datatype:
    """Raise for a missing name. The return type is for mypy, which cannot see the datatypes."""
    _handles.raise_unsupported("MPI", name)


_rc.read_environment()
_session.state.is_initialized = bool(_rc.initialize)
_hide_from_call_site("mpi4py")
_leave_after_exit_handlers()
