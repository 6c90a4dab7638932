"""Defines MPI's reduction operations: what each does to two objects, and to two arrays."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from omnidist.compat.mpi.constants import ERR_OP
from omnidist.compat.mpi.datatypes import Datatype
from omnidist.compat.mpi.handles import ExplainingHandle, MPIError
from omnidist.transport.collective import base

Array = NDArray[Any]
ArrayFunction = Callable[[Array, Array], object]  # writes into the second array, a later rank's


class Op(ExplainingHandle):
    def __init__(
        self,
        constant: str = "",
        on_objects: Callable[[Any, Any], Any] | None = None,
        on_arrays: ArrayFunction | None = None,
        kinds: str = "",
        code: int = -1,
    ):
        """Define an operation for these NumPy dtype `kinds`. `code` is its number in C, or -1."""
        self._constant, self._on_objects, self._on_arrays = constant, on_objects, on_arrays
        self._kinds, self._code = kinds, code
        self._function: Callable[..., Any] | None = None  # from `Op.Create`
        self.is_commutative = True

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> "Op":
        """Return an operation that calls `function`, always in rank order."""
        op = cls(on_objects=lambda x, y: function(x, y, None))
        op._function, op.is_commutative = function, bool(commute)
        return op

    def Is_commutative(self) -> bool:
        return self.is_commutative

    def Free(self) -> None:
        if self._constant:
            raise MPIError(ERR_OP, f"{self} is predefined, and cannot be freed")
        self._on_objects = self._function = None

    def __call__(self, x: Any, y: Any) -> Any:
        if not self._on_objects:
            raise MPIError(ERR_OP, "the operation is OP_NULL, or has been freed")
        return self._on_objects(x, y)

    def __bool__(self) -> bool:
        return bool(self._on_objects)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Op) and not (self or other))

    __hash__ = ExplainingHandle.__hash__


def name_of(op: object) -> str:
    return (isinstance(op, Op) and op._constant) or "the user's operation"


def array_function(op: Op, datatype: Datatype) -> ArrayFunction:
    """Return the function that applies `op` to arrays. Raise if MPI has none for `datatype`."""
    if function := op._function:
        return lambda x, y: function(x.view(np.uint8).data, y.view(np.uint8).data, datatype)
    if not op._on_arrays or datatype._dtype.kind not in op._kinds:
        raise MPIError(ERR_OP, f"{name_of(op) if op else 'OP_NULL'} is not defined for {datatype}")
    return op._on_arrays


def _into_second(ufunc: np.ufunc) -> ArrayFunction:
    return lambda x, y: ufunc(x, y, out=y)


def _location_op(name: str, is_better: Callable[[Any, Any], Any]) -> Op:
    """Return MINLOC or MAXLOC. Among equal values, the one with the lower index wins."""

    def on_objects(x: Any, y: Any) -> tuple[Any, Any]:
        (value, index), (other, its_index) = x, y
        is_kept = is_better(value, other) or not (is_better(other, value) or its_index < index)
        return (value, index) if is_kept else (other, its_index)

    def on_pairs(x: Array, y: Array) -> None:
        is_tie = x["f0"] == y["f0"]
        np.copyto(y, x, where=is_better(x["f0"], y["f0"]) | (is_tie & (x["f1"] < y["f1"])))

    return Op(name, on_objects, on_pairs, "V")


SUM = Op("SUM", operator.add, _into_second(np.add), "iufc", base.Op.SUM)
PROD = Op("PROD", operator.mul, _into_second(np.multiply), "iufc", base.Op.PRODUCT)
MIN = Op("MIN", min, _into_second(np.minimum), "iuf", base.Op.MIN)
MAX = Op("MAX", max, _into_second(np.maximum), "iuf", base.Op.MAX)
LAND = Op("LAND", lambda x, y: bool(x) & bool(y), _into_second(np.logical_and), "biuf")
LOR = Op("LOR", lambda x, y: bool(x) | bool(y), _into_second(np.logical_or), "biuf")
LXOR = Op("LXOR", lambda x, y: bool(x) ^ bool(y), _into_second(np.logical_xor), "biuf")
BAND = Op("BAND", operator.and_, _into_second(np.bitwise_and), "iu")
BOR = Op("BOR", operator.or_, _into_second(np.bitwise_or), "iu")
BXOR = Op("BXOR", operator.xor, _into_second(np.bitwise_xor), "iu")
MINLOC, MAXLOC = _location_op("MINLOC", operator.lt), _location_op("MAXLOC", operator.gt)
REPLACE, NO_OP = Op("REPLACE", lambda x, y: y), Op("NO_OP", lambda x, y: x)
OP_NULL = Op("OP_NULL")
