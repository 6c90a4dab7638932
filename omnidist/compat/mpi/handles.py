"""Defines MPI's exception and the base of its classes, and explains the names that it lacks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from omnidist.compat.mpi.constants import SUCCESS
from omnidist.errors import OmnidistError

T = TypeVar("T")

PUBLIC_MODULE = "omnidist.compat.mpi.MPI"


class MPIError(OmnidistError):
    """`MPI.Exception`: raised for a call that an MPI library would also have refused."""

    def __init__(self, ierr: int = SUCCESS, text: str = ""):
        super().__init__(ierr, text)
        self.error_code = self.error_class = ierr
        self.error_string = text or f"MPI's error number {ierr}"

    def Get_error_code(self) -> int:
        return self.error_code

    def Get_error_class(self) -> int:
        return self.error_class

    def Get_error_string(self) -> str:
        return self.error_string

    def __str__(self) -> str:
        return self.error_string


MPIError.__module__ = PUBLIC_MODULE
MPIError.__name__ = MPIError.__qualname__ = "Exception"


def unsupported_message(name: str) -> str:
    return (
        f"omnidist's mpi4py shim has no {name}. It has the usual collectives, messages and "
        "communicators (see its docs/mpi.md), but no one-sided calls, files, spawning, topologies, "
        "derived datatypes, persistent requests or non-blocking collectives. For those, use mpi4py "
        "with an MPI library."
    )


def raise_unsupported(owner: str, name: str) -> NoReturn:
    raise AttributeError(unsupported_message(f"{owner}.{name}"))


class Handle:
    """Base of MPI's classes, which pickles constants by name."""

    _constant = ""  # the name in `MPI` of a predefined object, such as "SUM"

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(__package__):
            cls.__module__ = PUBLIC_MODULE  # so that pickles do not name a private module

    def __reduce__(self) -> Any:
        if not self._constant:
            raise ValueError(
                f"this {type(self).__name__} belongs to one process: it cannot be pickled"
            )
        return self._constant

    def __repr__(self) -> str:
        return f"MPI.{self._constant}" if self._constant else super().__repr__()


class _ExplainingClass(type):
    if not TYPE_CHECKING:  # With a `__getattr__`, mypy would accept any name.

        def __getattr__(cls, name):
            raise_unsupported(f"MPI.{cls.__name__}", name)


class ExplainingHandle(Handle, metaclass=_ExplainingClass):
    """A `Handle` that explains any missing attribute. That slows every look-up: see `lacks`."""

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise_unsupported(f"MPI.{type(self).__name__}", name)


class _Lacking(str):
    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise_unsupported(f"MPI.{owner.__name__}", self)


def lacks(*names: str) -> Callable[[T], T]:
    """Return a class decorator that explains these missing attributes, and slows no look-up."""

    def decorate(cls: T) -> T:
        for name in *names, "f2py", "py2f", "fromhandle", "fromint", "handle", "toint":
            setattr(cls, name, _Lacking(name))
        return cls

    return decorate


class _InPlace(Handle):
    _constant = "IN_PLACE"


IN_PLACE = _InPlace()
