"""Defines MPI's `Status`, which describes a message that was received or probed."""

from typing import Any

from omnidist.compat.mpi.constants import ANY_SOURCE, ANY_TAG, SUCCESS, UNDEFINED
from omnidist.compat.mpi.datatypes import BYTE, Datatype
from omnidist.compat.mpi.handles import ExplainingHandle


class Status(ExplainingHandle):
    """The source, tag and size of a message. `count` is in bytes."""

    source, tag, count, cancelled, error = ANY_SOURCE, ANY_TAG, 0, False, SUCCESS

    def __init__(self, status: "Status | None" = None):
        if status is not None:
            vars(self).update(vars(status))

    def Get_source(self) -> int:
        return self.source

    def Get_tag(self) -> int:
        return self.tag

    def Get_error(self) -> int:
        return self.error

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        count, rest = divmod(self.count, datatype.extent)
        return UNDEFINED if rest else count

    def Get_elements(self, datatype: Datatype) -> int:
        return self.Get_count(datatype)

    def Is_cancelled(self) -> bool:
        return self.cancelled

    def _set(self, source: int, tag: int, count: int, cancelled: bool = False) -> None:
        self.source, self.tag, self.count, self.cancelled = source, tag, count, cancelled
        self.error = SUCCESS

    def __reduce__(self) -> Any:
        return type(self), (), vars(self)
