"""Finds the memory of a Python buffer, a DLPack object, or one with CUDA's array interface."""

import ctypes
import math
import os
import pickle
import re
from typing import Any, NamedTuple

import numpy as np

from omnidist.system.lazy import is_torch_imported, torch
from omnidist.transport.spans import Span, span_of

OPAQUE = "opaque"  # the typecode of a tensor dtype that MPI lacks, such as bfloat16

_DLPACK_CPU, _DLPACK_PINNED = 1, 3
# NumPy's dtype kinds, by DLPack's kind and lanes. A complex long double is too wide for one lane.
_DLPACK_KINDS = {(0, 1): "i", (1, 1): "u", (2, 1): "f", (2, 2): "c", (5, 1): "c", (6, 1): "b"}
_NOT_CONTIGUOUS = "the buffer's elements do not lie in one piece. Give MPI a contiguous copy."
_ON_A_DEVICE = "the buffer is on a GPU. Copy it to the CPU, or use omnidist's own collectives."
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Memory(NamedTuple):
    span: Span
    code: str  # the elements' typecode, which MPI may not know
    holder: object  # keeps the memory alive


class _DLTensor(ctypes.Structure):
    """DLPack's tensor struct. NumPy's `from_dlpack` cannot read long doubles or bfloat16."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


def find_memory(given: Any, writable: bool) -> Memory:
    if given is None:
        return Memory((0, 0), "B", None)
    if isinstance(given, np.ndarray) and given.dtype.kind in "mM":  # They export no buffer.
        given = given.view(np.int64)
    try:
        view = memoryview(given)
    except TypeError:
        if hasattr(given, "__dlpack__"):
            return _from_dlpack(given)
        if hasattr(given, "__cuda_array_interface__"):
            return _from_cuda_interface(given, writable)
        raise TypeError(
            f"a {type(given).__name__} is no buffer. MPI's capitalised calls take arrays and "
            "tensors; those in lower case take any object."
        ) from None
    if not view.contiguous:
        raise BufferError(_NOT_CONTIGUOUS)
    _check_access(writable, view.readonly)
    if "O" in re.sub(":[^:]*:", "", view.format):  # ignoring the names of fields
        raise TypeError("an array of objects is no buffer. Use the call's name in lower case.")
    span = span_of(np.frombuffer(pickle.PickleBuffer(view).raw(), np.uint8))  # C or Fortran order
    return Memory(span, view.format.lstrip("@=<"), view)


def _from_dlpack(given: Any) -> Memory:
    if is_torch_imported() and isinstance(given, torch.Tensor) and given.is_neg():
        raise BufferError("the tensor is a negated view. Give MPI its resolve_neg().")
    if given.__dlpack_device__()[0] not in (_DLPACK_CPU, _DLPACK_PINNED):
        raise BufferError(_ON_A_DEVICE)
    capsule = given.__dlpack__()  # We never rename the capsule, so it frees the tensor itself.
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape, unit = tensor.shape[: tensor.ndim], tensor.bits * tensor.lanes // 8
    length = _contiguous_length(shape, tensor.strides and tensor.strides[: tensor.ndim], 1) * unit
    kind = _DLPACK_KINDS.get((tensor.kind, tensor.lanes))
    code = f"{kind}{unit}" if kind else OPAQUE
    return Memory((tensor.data + tensor.offset, length), code, (capsule, given))


def _from_cuda_interface(given: Any, writable: bool) -> Memory:
    """Accept CUDA memory only if the CPU can read it, as with managed and pinned memory."""
    interface = given.__cuda_array_interface__
    (address, is_readonly), dtype = interface["data"], np.dtype(interface["typestr"])
    _check_access(writable, is_readonly)
    length = _contiguous_length(interface["shape"], interface.get("strides"), dtype.itemsize)
    if length and not _is_readable(address):
        raise BufferError(_ON_A_DEVICE)
    return Memory((address or 0, length), dtype.str.lstrip("|<"), given)


def _check_access(writable: bool, is_readonly: bool) -> None:
    if writable and is_readonly:
        raise BufferError("the buffer is read-only, but this call writes into it")


def _contiguous_length(shape: list[int], strides: list[int] | None, unit: int) -> int:
    """Return the element count times `unit`. Raise unless the layout is contiguous (C or F)."""
    axes = [axis for axis in zip(shape, strides or (), strict=False) if axis[0] > 1]
    if math.prod(shape) and not any(
        all(
            stride == unit * math.prod(n for n, _ in order[:at])
            for at, (_, stride) in enumerate(order)
        )
        for order in (axes, axes[::-1])
    ):
        raise BufferError(_NOT_CONTIGUOUS)
    return math.prod(shape) * unit


def _is_readable(address: int) -> bool:
    """Test an address by writing its byte to a pipe, which gives an error instead of a crash."""
    ends = os.pipe()
    try:
        return bool(os.write(ends[1], (ctypes.c_char * 1).from_address(address)))
    except OSError:
        return False
    finally:
        for end in ends:
            os.close(end)
