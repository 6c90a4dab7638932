"""Defines MPI's predefined datatypes, each by a NumPy dtype."""

from typing import Any

import numpy as np

from omnidist.compat.mpi.handles import ExplainingHandle


class Datatype(ExplainingHandle):
    def __init__(self, constant: str, dtype: Any):
        self._constant = constant
        self._dtype: np.dtype[Any] = np.dtype(dtype, align=True)
        self.name = "MPI_" + {"LONG_LONG": "LONG_LONG_INT", "INT_INT": "2INT"}.get(
            constant, constant
        )
        self.extent: int = self._dtype.itemsize
        fields = self._dtype.names or ()
        self.size: int = sum(self._dtype[name].itemsize for name in fields) or self.extent
        self.typechar = self._dtype.char

    def Get_size(self) -> int:
        return self.size

    def Get_extent(self) -> tuple[int, int]:
        return 0, self.extent

    def Get_name(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        return bool(self.extent)


# A buffer's default datatype is the first one here with its dtype. Names on one line are aliases.
_DTYPES = {
    "C_BOOL BOOL": "?",
    "SIGNED_CHAR": "b",
    "SHORT SIGNED_SHORT": "h",
    "INT SIGNED_INT": "i",
    "LONG SIGNED_LONG": "l",
    "LONG_LONG SIGNED_LONG_LONG": "q",
    "UNSIGNED_CHAR": "B",
    "UNSIGNED_SHORT": "H",
    "UNSIGNED UNSIGNED_INT": "I",
    "UNSIGNED_LONG": "L",
    "UNSIGNED_LONG_LONG": "Q",
    "FLOAT16_T": "e",
    "FLOAT FLOAT32_T": "f",
    "DOUBLE FLOAT64_T": "d",
    "LONG_DOUBLE": "g",
    "C_COMPLEX C_FLOAT_COMPLEX": "F",
    "C_DOUBLE_COMPLEX": "D",
    "C_LONG_DOUBLE_COMPLEX": "G",
    "CHAR": "S1",
    "WCHAR": "U1",
    "BYTE": "B",
    **{f"INT{8 * size}_T SINT{8 * size}_T": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}_T": f"u{size}" for size in (1, 2, 4, 8)},
    "CXX_BOOL": "?",
    "CXX_FLOAT_COMPLEX": "F",
    "CXX_DOUBLE_COMPLEX": "D",
    "CXX_LONG_DOUBLE_COMPLEX": "G",
    # Fortran's types, whose names Python programs use too
    "INTEGER F_INT": "i",
    "REAL F_FLOAT": "f",
    "DOUBLE_PRECISION F_DOUBLE": "d",
    "COMPLEX F_COMPLEX F_FLOAT_COMPLEX": "F",
    "DOUBLE_COMPLEX F_DOUBLE_COMPLEX": "D",
    **{f"INTEGER{size}": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"REAL{size}": f"f{size}" for size in (4, 8)},
    **{f"COMPLEX{size}": f"c{size}" for size in (8, 16)},
    # A value and its index, for MINLOC and MAXLOC
    "SHORT_INT": "h,i",
    "INT_INT TWOINT": "i,i",
    "LONG_INT": "l,i",
    "FLOAT_INT": "f,i",
    "DOUBLE_INT": "d,i",
    "LONG_DOUBLE_INT": "g,i",
    "DATATYPE_NULL": "V0",
}
DATATYPES = {
    name: datatype
    for names, dtype in _DTYPES.items()
    for datatype in [Datatype(names.split()[0], dtype)]
    for name in names.split()
}
BYTE = DATATYPES["BYTE"]

# The datatypes by NumPy's typecodes, and by the format strings of Python's buffer protocol.
_PLAIN = [each for each in reversed(DATATYPES.values()) if each._dtype.kind != "V"]
BY_CODE = {code: each for each in _PLAIN for code in (each.typechar, each._dtype.str[1:])}
BY_CODE |= {f"Z{code}": BY_CODE[code.upper()] for code in "fdg"}
BY_CODE |= {code: BY_CODE[same] for code, same in zip("csnNpPw", "SSlLlLU", strict=True)}
BY_CODE |= {"1s": BY_CODE["S"], "1w": BY_CODE["U"]}


def as_datatype(given: object) -> Datatype:
    """Return the datatype for a `Datatype` or a typecode."""
    if not isinstance(given, Datatype):
        if not isinstance(given, str) or given not in BY_CODE:
            raise KeyError(f"{given!r} is no datatype of MPI's, nor the typecode of one")
        return BY_CODE[given]
    if not given:
        raise ValueError("the datatype is DATATYPE_NULL")
    return given
