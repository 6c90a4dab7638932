"""Users' values as trees that `torch.load(weights_only=True)` accepts in every torch release.

Tensors, None, bools, floats, strings, 64-bit ints, lists and dicts stand for themselves. Anything
else is a tuple that starts with a tag. Saved files hold these tags: never change one's meaning.
"""

import io
import pickle
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor, nn

_DEEPEST = 100
_LONGEST_TEXT = 1024
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_TAGS: dict[type, str] = {kind: tag for tag, kind in _COLLECTIONS.items()}
_USUAL_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
_DECODERS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "complex": complex,
    "bytes": lambda data: bytes(_decode_bytes(data)),
    "bytearray": lambda data: bytearray(_decode_bytes(data)),
    "array": lambda data: _decode_array(_decode_bytes(data)),
    "scalar": lambda data: _DECODERS["array"](data)[()],
    "dtype": lambda name: getattr(torch, name),
    "device": torch.device,
    "deque": lambda items, maxlen: deque(decode(items), maxlen),
    "counter": lambda counts: Counter(decode(counts)),
}


def encode(value: Any, where: str) -> Any:
    """Raises TypeError or ValueError, naming `where` and the keys below it."""
    return _encode(value, where, 0, {})


def _encode(value: Any, where: str, depth: int, dtypes: dict[int, torch.dtype]) -> Any:
    """`dtypes` has those of the tree's storages so far, by address."""
    kind = type(value)  # A subclass would come back as something else.
    if value is None or kind in (bool, float, str):
        return value
    if kind is int:
        return value if -(1 << 63) <= value < 1 << 63 else ("int", hex(value))
    if depth > _DEEPEST:
        raise ValueError(f"{where[:80]}... contains itself, or is over {_DEEPEST} levels deep")
    if kind in (dict, OrderedDict, Counter):
        tree: Any = OrderedDict() if kind is OrderedDict else {}
        for key, item in value.items():
            encoded = _encode(item, f"{where}[{key!r}]", depth + 1, dtypes)
            tree[_encode(key, f"a key of {where}", depth + 1, dtypes)] = encoded
        if kind is OrderedDict and hasattr(value, "_metadata"):  # a state dict's module versions
            tree._metadata = _encode(value._metadata, f"{where}._metadata", depth + 1, dtypes)
        return ("counter", tree) if kind is Counter else tree
    if kind in (list, deque) or kind in _TAGS:
        items = [_encode(item, f"{where}[{n}]", depth + 1, dtypes) for n, item in enumerate(value)]
        if kind is deque:
            return "deque", items, value.maxlen
        return items if kind is list else (_TAGS[kind], *items)
    if kind in (Tensor, nn.Parameter):
        return _encode_tensor(value, where, dtypes)
    if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        return "scalar" if isinstance(value, np.generic) else "array", _encode_array(value, where)
    if kind in (bytes, bytearray):
        return kind.__name__, _encode_bytes(bytearray(value))
    if kind is complex:
        return "complex", value.real, value.imag
    if kind in (torch.dtype, torch.device):
        return kind.__name__, str(value).removeprefix("torch.")
    raise TypeError(f"{where} cannot be saved: it is of type {kind.__name__}. {_advice(value)}")


def decode(tree: Any) -> Any:
    if isinstance(tree, list):
        return [decode(item) for item in tree]
    if isinstance(tree, dict):
        value: Any = type(tree)((decode(key), decode(item)) for key, item in tree.items())
        if hasattr(tree, "_metadata"):
            value._metadata = decode(tree._metadata)
        return value
    if isinstance(tree, tuple):
        tag, *fields = tree
        return _COLLECTIONS[tag](decode(fields)) if tag in _COLLECTIONS else _DECODERS[tag](*fields)
    return tree


def pack(tree: Any) -> Tensor:
    """A tree as bytes."""
    file = io.BytesIO()
    write_tree(tree, file)
    return _as_tensor(file.getbuffer())


def unpack(data: Tensor) -> Any:
    return read_tree(io.BytesIO(data.numpy().data))


def write_tree(tree: Any, file: IO[bytes]) -> None:
    """`torch.save`, which alone would replace a failed write's error by one that names no cause."""
    sink: Any = _Sink(file)
    handled = sys.exc_info()[1]
    try:
        torch.save(tree, sink)
    except RuntimeError as error:
        # A signal's handler raises as `_Sink.write` begins, where nothing can hold it back.
        if error.__context__ is None or error.__context__ is handled:
            raise
        sink.error = error.__context__
    if sink.error:
        raise sink.error


def read_tree(file: IO[bytes]) -> Any:
    try:  # torch can be told to map files by default, and then refuses an open one.
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        # torch 2.4 reports even a lack of memory as a type that it will not load.
        if isinstance(error.__context__, RuntimeError):
            raise error.__context__ from None
        raise


class _Sink:
    """Holds back a failed write's error. Raised in torch's destructor, it would end the process."""

    def __init__(self, file: IO[bytes]):
        self._file = file
        self.error: BaseException | None = None

    def write(self, data: Any) -> None:
        try:
            if not self.error:
                self._file.write(data)
        except BaseException as error:
            self.error = error

    def flush(self) -> None:
        """The file is flushed once, when it is complete."""


def _as_tensor(data: bytearray | memoryview) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8))


def _encode_bytes(data: bytearray | memoryview) -> Tensor | str:
    # Each tensor is a member of the zip file, which is slow for thousands of small values.
    return str(data, "latin-1") if len(data) <= _LONGEST_TEXT else _as_tensor(data)


def _decode_bytes(data: Tensor | str) -> bytes | memoryview:
    return data.encode("latin-1") if isinstance(data, str) else data.numpy().data


def _decode_array(data: bytes | memoryview) -> Any:
    # By default NumPy refuses the long header that it writes itself for a record of many fields.
    return np.load(io.BytesIO(data), allow_pickle=False, max_header_size=len(data))


def _encode_array(value: Any, where: str) -> Tensor | str:
    dtype = value.dtype
    if dtype.hasobject:
        raise TypeError(f"{where} cannot be saved: it is a NumPy array of Python objects")
    try:  # A .npy file cannot name another library's dtype, and calls most of them raw bytes.
        comes_back = descr_to_dtype(dtype_to_descr(dtype)) == dtype
    except (TypeError, ValueError):
        comes_back = False
    if not comes_back:
        raise TypeError(
            f"{where} cannot be saved: NumPy would not load its dtype, {dtype}. "
            "Convert it with .astype(), or to a tensor."
        )
    file = io.BytesIO()
    np.save(file, value, allow_pickle=False)
    return _encode_bytes(file.getbuffer())


def _encode_tensor(value: Tensor, where: str, dtypes: dict[int, torch.dtype]) -> Tensor:
    try:
        dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
        if dense and value.untyped_storage().nbytes() < _reach(value):
            raise ValueError("its storage has been freed or shrunk")
        tensor = value.detach().cpu()
        if dense:
            # torch would save all that a view is cut from, and refuses one storage as two dtypes.
            storage, dtype = tensor.untyped_storage(), tensor.dtype
            is_cut = storage.nbytes() > tensor.nbytes
            if is_cut or dtypes.setdefault(storage.data_ptr(), dtype) != dtype:
                tensor = tensor.clone()
        if not (dense and tensor.dtype in _USUAL_DTYPES):
            copy = unpack(pack(tensor))  # What loads differs from release to release.
            tensor = tensor if dense else copy  # whose storages are its own
    except Exception as error:
        raise TypeError(f"{where} cannot be saved: torch would not load it ({error})") from error
    if isinstance(value, nn.Parameter):
        return nn.Parameter(tensor, value.requires_grad)
    return tensor.requires_grad_() if value.requires_grad else tensor


def _reach(tensor: Tensor) -> int:
    """How many bytes its storage must have."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.itemsize if tensor.numel() else 0


def _advice(value: object) -> str:
    if hasattr(value, "state_dict"):
        return "Save its .state_dict()."
    if isinstance(value, np.random.Generator):
        return "Save its .bit_generator.state."
    return "Convert it to tensors, NumPy arrays, numbers and strings, in plain lists and dicts."
