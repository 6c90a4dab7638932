"""Converts users' values to tensors, and picks a common dtype when the ranks' dtypes differ.

Real Python numbers and lists are *weakly typed*: they take the dtype of other ranks' tensors or
arrays, if they fit in it.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import ReduceOp

from omnidist.arrays.tensors import locate
from omnidist.transport.collective.base import Op

Value = Tensor | NDArray[Any] | np.generic | float | Sequence[Any]
Shape = tuple[int, ...]

_OPS = {
    "sum": Op.SUM,
    "avg": Op.MEAN,
    "min": Op.MIN,
    "max": Op.MAX,
    "product": Op.PRODUCT,
    "band": Op.BAND,
    "bor": Op.BOR,
    "bxor": Op.BXOR,
}
OP_NAMES = {op: name for name, op in _OPS.items()}
# Types that are not mappings. Looking here first is quicker than `isinstance(value, Mapping)`.
_USUAL_TYPES = frozenset({Tensor, np.ndarray, float, int, list})
_WIDENED = {Op.MEAN: torch.float64, Op.SUM: torch.int64, Op.PRODUCT: torch.int64}  # for integers
_NUMPY = (np.ndarray, np.generic)
_OUT_OF_RANGE = "integers must fit in int64; convert the value to float"


def read_value(value: object) -> tuple[Tensor, bool]:
    """Return `value` as a detached tensor, and whether it is weakly typed.

    The result may share memory with `value` only if that is a tensor.
    """
    if not isinstance(value, Tensor):
        array, weak = read_array(value)
        return torch.from_numpy(array), weak
    if value.is_quantized or value.is_nested or value.is_meta:
        raise TypeError("quantized, nested and meta tensors cannot be exchanged")
    tensor = value.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    locate(tensor)  # Raises if the storage has been freed, where torch itself would crash.
    if tensor.dtype is torch.uint64:
        tensor = tensor.to(torch.int64)
        if (tensor < 0).any():
            raise ValueError(_OUT_OF_RANGE)
    return tensor, False


def read_array(value: object) -> tuple[NDArray[Any], bool]:
    """Return a non-tensor as a new C-order, native-endian array, and whether it is weakly typed."""
    if type(value) is float:
        return np.array(value), True
    if type(value) is int and -(1 << 63) <= value < 1 << 63:
        return np.array(value, np.int64), True
    weak = not isinstance(value, _NUMPY)
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError("a masked array would lose its mask; pass .compressed() or .filled()")
    try:
        array = np.array(_to_python_numbers(value) if weak else value, order="C")
    except OverflowError:
        raise ValueError(_OUT_OF_RANGE) from None
    kind, size = array.dtype.kind, array.dtype.itemsize
    if weak and kind == "O":
        raise ValueError(_OUT_OF_RANGE)
    if kind not in "biufc" or size > (16 if kind == "c" else 8):
        raise TypeError(f"an array of {array.dtype} cannot be exchanged")
    if (kind, size) == ("u", 8) and (array >= 1 << 63).any():
        raise ValueError(_OUT_OF_RANGE)
    if (kind, size) == ("u", 8) or (weak and kind in "biu"):
        kind, size = "i", 8
    return array.astype(f"{kind}{size}", copy=False), weak and kind != "c"


def read_weight(weight: object) -> float:
    if not isinstance(weight, (int, float)):
        if isinstance(weight, Tensor | np.ndarray) and math.prod(weight.shape) == 1:
            weight = weight.item()
        if not isinstance(weight, np.bool_ | numbers.Real):
            raise TypeError(f"weight must be a number, not {type(weight).__name__}")
    try:
        number = float(weight)
    except OverflowError:
        number = math.inf
    if not 0 <= number < math.inf:
        raise ValueError(f"weight must be finite and at least 0, not {number}")
    return number


def read_op(operation: object) -> Op:
    if operation is ReduceOp.SUM:  # Asking torch for an operation's name takes microseconds.
        return _OPS["sum"]
    if isinstance(operation, ReduceOp):
        operation = getattr(operation, "op", operation)
    if isinstance(operation, ReduceOp.RedOpType):
        operation = operation.name.lower()
    if not isinstance(operation, str):
        raise TypeError(f"the operation must be a ReduceOp or its name, not {operation!r}")
    if operation not in _OPS:
        raise ValueError(f"the operation must be one of {', '.join(_OPS)}, not {operation!r}")
    return _OPS[operation]


def is_mapping(value: object) -> TypeGuard[Mapping[Any, object]]:
    return type(value) not in _USUAL_TYPES and isinstance(value, Mapping)  # The first is quicker.


def prepare_reduction(
    tensor: Tensor, op: Op, copy: bool, agreed_dtype: torch.dtype | None = None
) -> Tensor:
    """Return the tensor in the dtype of the result, ready to be reduced in place."""
    if tensor.is_mps:
        tensor = tensor.cpu()
    if agreed_dtype:
        tensor = tensor.to(agreed_dtype)
    dtype = tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = _WIDENED.get(op, dtype)
    if dtype is not tensor.dtype:
        return tensor.to(dtype, memory_format=torch.contiguous_format)
    return tensor.clone(memory_format=torch.contiguous_format) if copy else tensor


def convert_rows(rows: Tensor, dtype: torch.dtype, trailing: Shape) -> Tensor:
    """Give the rows the dtype and the shape of a row (`trailing`) that `agree_on_rows` chose."""
    return (rows.cpu() if rows.is_mps else rows).to(dtype).reshape(len(rows), *trailing)


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "mps" and tensor.dtype is torch.float64:
        tensor = tensor.float()  # MPS has no float64.
    return tensor.to(device)


class Proposal(NamedTuple):
    """Describes one rank's value. The ranks exchange these to agree on a dtype and a shape."""

    dtype: torch.dtype
    shape: Shape
    weak: bool
    whole: bool = True  # whether it has no fractions; set for weak values only, like the range
    low: float = 0
    high: float = 0

    @staticmethod
    def of(tensor: Tensor, weak: bool) -> "Proposal":
        if not weak or not tensor.numel():
            return Proposal(tensor.dtype, tuple(tensor.shape), weak)
        whole = not tensor.is_floating_point() or bool((tensor.frac() == 0).all())
        low, high = tensor.min().item(), tensor.max().item()
        return Proposal(tensor.dtype, tuple(tensor.shape), weak, whole, low, high)


def agree_on_rows(proposals: Sequence[Proposal]) -> tuple[torch.dtype, Shape] | None:
    """Return the dtype and trailing shape that all ranks can use, or None if there are none."""
    dtype = _agree_on_dtype(proposals)
    shapes = {each.shape[1:] for each in proposals if each.shape[0]}
    if dtype is None or len(shapes) > 1:
        return None
    return dtype, shapes.pop() if shapes else max((each.shape[1:] for each in proposals), key=len)


def agree_on_reduction(proposals: Sequence[Proposal]) -> torch.dtype | None:
    """Return the dtype that all ranks can use, or None if there is none or the shapes differ."""
    return _agree_on_dtype(proposals) if len({each.shape for each in proposals}) == 1 else None


def _agree_on_dtype(proposals: Sequence[Proposal]) -> torch.dtype | None:
    """Return the dtype that all ranks can use, or None if their tensors or arrays disagree."""
    present = [each for each in proposals if math.prod(each.shape)]
    if not present:
        return min(proposals, key=lambda each: each.weak).dtype
    strong = {each.dtype for each in present if not each.weak}
    weak = [each for each in present if each.weak]
    if not strong:
        return torch.float64 if any(e.dtype.is_floating_point for e in weak) else torch.int64
    dtype = strong.pop()
    if strong:
        return None
    if dtype.is_floating_point or dtype.is_complex:
        extremes = [abs(bound) for each in weak for bound in (each.low, each.high)]
        overflows = any(torch.finfo(dtype).max < bound < math.inf for bound in extremes)
        return torch.promote_types(dtype, torch.float64) if overflows else dtype
    for candidate in (dtype, torch.int64):
        low, high = _bounds(candidate)
        if all(each.whole and low <= each.low and each.high <= high for each in weak):
            return candidate
    return torch.float64


def _bounds(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _to_python_numbers(value: object) -> object:
    """Convert a value to a Python number, or to nested lists of Python numbers."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        is_long_double = isinstance(value, np.longdouble)  # `tolist` leaves one as it is.
        return float(value) if is_long_double else _to_python_numbers(value.tolist())
    if isinstance(value, int) and value >= 1 << 63:
        raise ValueError(_OUT_OF_RANGE)  # In a list with smaller ints, NumPy would make it a float.
    if isinstance(value, float | int | complex):
        return value
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        if not (kinds := set(map(type, value))) <= {float, int, bool}:
            return [_to_python_numbers(item) for item in value]
        if kinds and float not in kinds:
            _to_python_numbers(max(value))  # Raises if the largest int is out of range.
        return list(value)
    raise TypeError(
        "the value must be a tensor, a NumPy array, a number or a list of numbers, "
        f"but it is or holds a {type(value).__name__}"
    )
