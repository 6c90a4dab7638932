"""Parses mpi4py's buffer arguments: an array, or a list with counts, displacements and a type.

The C extension parses the common forms itself. This module parses all forms, and raises the errors.
"""

import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from omnidist.compat.mpi.constants import ERR_COUNT
from omnidist.compat.mpi.datatypes import BY_CODE, BYTE, DATATYPES, Datatype, as_datatype
from omnidist.compat.mpi.handles import IN_PLACE, MPIError
from omnidist.compat.mpi.memory import OPAQUE, find_memory
from omnidist.compat.mpi.operations import MAX, MIN, PROD, SUM, Array
from omnidist.native import extension
from omnidist.transport.collective.base import Accumulator
from omnidist.transport.spans import Span, Spans, array_at

_NO_TYPE = 255  # as in native/bind/mpi_buffers.h
ACCUMULATORS = dict(zip(["f4", "f8", "i8", "i4"], Accumulator, strict=True))


def is_in_place(given: object) -> bool:
    return given is None or given is IN_PLACE


class Buffer:
    """A parsed buffer argument. The spans that it returns are valid while it is alive."""

    def __init__(self, given: Any, writable: bool, is_vector: bool = False):
        counts = displacements = datatype = None
        if isinstance(given, list | tuple):
            if not 2 <= len(given) <= 4:
                raise ValueError(f"a buffer in a list takes 2 to 4 items, not {len(given)}")
            given, counts, *rest = given
            if len(rest) == 2:
                displacements, datatype = rest
            elif not rest and isinstance(counts, Datatype | str):
                counts, datatype = None, counts
            else:
                datatype = rest[0] if rest else None
                if isinstance(counts, tuple if is_vector else (tuple, list)):
                    counts, displacements = counts
        elif given is None:
            raise TypeError("this rank must give a buffer here, not None")
        self._memory = find_memory(given, writable)
        self._counts, self._displacements = counts, displacements
        # mpi4py treats a dtype that MPI lacks as bytes, which only a user's operation can reduce.
        self.is_opaque = self._memory.code == OPAQUE and (datatype is None or datatype is BYTE)
        datatype = BYTE if self.is_opaque else datatype
        self.datatype = as_datatype(self._memory.code if datatype is None else datatype)

    def span(self) -> Span:
        return self.equal_blocks(1)[0]

    def equal_blocks(self, number: int) -> Spans:
        start = operator.index(0 if self._displacements is None else self._displacements)
        if self._counts is not None:
            count = operator.index(self._counts)
        else:
            count, rest = divmod(self._count_elements() - start, number)
            if rest:
                raise ValueError(
                    f"a buffer of {count * number + rest} elements has no equal share for each of "
                    f"{number} ranks"
                )
        return [self._span_at(start + block * count, count) for block in range(number)]

    def vector_blocks(self, number: int) -> Spans:
        """Return `Gatherv`'s blocks. With no counts, split evenly; early ranks get the rest."""
        if self._counts is None:
            share, rest = divmod(self._count_elements(), number)
            counts = [share + (block < rest) for block in range(number)]
        else:
            counts = _per_rank("counts", self._counts, [1] * number)
        if min(counts) < 0:
            raise MPIError(ERR_COUNT, f"the counts must not be negative: {counts}")
        if self._displacements is None:
            starts = [0, *itertools.accumulate(counts[:-1])]
        else:
            starts = _per_rank("displacements", self._displacements, range(number))
        return list(map(self._span_at, starts, counts))

    def receive_span(self) -> Span:
        """Return the span to receive into. A count that exceeds the buffer is reduced to fit."""
        if self._counts is not None:
            left = self._memory.span[1] // self.datatype.extent - (self._displacements or 0)
            self._counts = min(operator.index(self._counts), max(0, left))
        return self.span()

    def as_array(self) -> Array:
        """Return the elements to reduce. Raise if their type is misdeclared; bytes may be any."""
        own, declared = BY_CODE.get(self._memory.code), self.datatype._dtype
        is_raw = self._memory.code.startswith("T{") or self.is_opaque or (own and own.extent == 1)
        if not is_raw and (not own or _component(own._dtype) != _component(declared)):
            holds = own._dtype if own else f"elements of the format {self._memory.code!r}"
            raise TypeError(
                f"the buffer holds {holds}, but is declared as {self.datatype}, so a reduction "
                "would give garbage. Leave the datatype out, or convert the array."
            )
        return array_at(self.span()).view(declared)

    def _count_elements(self) -> int:
        elements, rest = divmod(length := self._memory.span[1], self.datatype.extent)
        if rest:
            raise ValueError(f"a buffer of {length} bytes is no whole number of {self.datatype}")
        return elements

    def _span_at(self, start: int, count: int) -> Span:
        (address, length), unit = self._memory.span, self.datatype.extent
        if count < 0 or start < 0 or (count and (start + count) * unit > length):
            raise ValueError(
                f"a count of {count} from displacement {start} does not lie in a buffer of "
                f"{length // unit} {self.datatype}"
            )
        return address + start * unit, count * unit


def _per_rank(name: str, given: Any, factors: Sequence[int]) -> list[int]:
    """Return one number for each rank. A single number is multiplied by each of the factors."""
    with contextlib.suppress(TypeError):
        return [operator.index(given) * factor for factor in factors]
    if len(given) != len(factors):
        raise ValueError(f"{len(factors)} ranks need as many {name}, not {len(given)}")
    return [operator.index(number) for number in given]


def _component(dtype: np.dtype[Any]) -> tuple[bool, int]:
    """Return whether the dtype's first component is an integer, and that component's size."""
    dtype = dtype[0] if dtype.names else dtype
    return dtype.kind in "biu", dtype.itemsize // (2 if dtype.kind == "c" else 1)


def _code_for_extension(datatype: Datatype) -> int:
    return 256 * datatype.extent + ACCUMULATORS.get(datatype._dtype.str[1:], _NO_TYPE)


if extension:
    _known = BY_CODE | {each: each for each in DATATYPES.values() if each}
    _codes = {key: _code_for_extension(each) for key, each in _known.items()}
    extension.register_mpi(_codes | {op: -1 - op._code for op in (SUM, PROD, MIN, MAX)}, IN_PLACE)
