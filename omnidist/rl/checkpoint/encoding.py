"""Users' values as trees that `torch.load(weights_only=True)` accepts in every torch release.

Tensors, None, bools, floats, strings, 64-bit ints, lists and dicts stand for themselves. Anything
else is a tuple that starts with a tag. Saved files hold these tags: never change one's meaning.
"""

import io
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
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


def encode(value: Any, where: str, depth: int = 0) -> Any:
    """Raises TypeError or ValueError, naming `where` and the keys below it."""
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
            encoded = encode(item, f"{where}[{key!r}]", depth + 1)
            tree[encode(key, f"a key of {where}", depth + 1)] = encoded
        if kind is OrderedDict and hasattr(value, "_metadata"):  # a state dict's module versions
            tree._metadata = encode(value._metadata, f"{where}._metadata", depth + 1)
        return ("counter", tree) if kind is Counter else tree
    if kind in (list, deque) or kind in _TAGS:
        items = [encode(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
        if kind is deque:
            return "deque", items, value.maxlen
        return items if kind is list else (_TAGS[kind], *items)
    if kind in (Tensor, nn.Parameter):
        return _encode_tensor(value, where)
    if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        if value.dtype.hasobject:
            raise TypeError(f"{where} cannot be saved: it is a NumPy array of Python objects")
        file = io.BytesIO()
        np.save(file, value, allow_pickle=False)
        tag = "scalar" if isinstance(value, np.generic) else "array"
        return tag, _encode_bytes(file.getbuffer())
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
    torch.save(tree, file)
    return _as_tensor(file.getbuffer())


def unpack(data: Tensor) -> Any:
    return torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)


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


def _encode_tensor(value: Tensor, where: str) -> Tensor:
    try:
        tensor = value.detach().cpu()
        dense = tensor.layout is torch.strided and not tensor.is_nested
        if dense and tensor.untyped_storage().nbytes() > tensor.nbytes:
            tensor = tensor.clone()  # torch would save all that the view is cut from.
        if not (dense and tensor.dtype in _USUAL_DTYPES):
            unpack(pack(tensor))  # What loads differs from release to release.
    except Exception as error:
        raise TypeError(f"{where} cannot be saved: torch would not load it ({error})") from None
    if isinstance(value, nn.Parameter):
        return nn.Parameter(tensor, value.requires_grad)
    return tensor.requires_grad_() if value.requires_grad else tensor


def _advice(value: object) -> str:
    if hasattr(value, "state_dict"):
        return "Save its .state_dict()."
    if isinstance(value, np.random.Generator):
        return "Save its .bit_generator.state."
    return "Convert it to tensors, NumPy arrays, numbers and strings, in plain lists and dicts."
