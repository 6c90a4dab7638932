"""Users' values as trees that `torch.load(weights_only=True)` accepts in every torch release.

Tensors, None, bools, floats, strings, 64-bit ints, lists and dicts stand for themselves. Anything
else is a tuple that starts with a tag. Saved files hold these tags: never change one's meaning.
"""

import dataclasses
import io
import json
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.random import SeedSequence
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from omnidist.rl.checkpoint.pickles import Pickles, unpickle
from omnidist.rl.checkpoint.trees import as_tensor, pack, unpack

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
}

# The rest is new in format 2.
_TEXTS: dict[str, type] = {
    "path": Path,
    "posix path": PurePosixPath,
    "windows path": PureWindowsPath,
    "torch version": TorchVersion,
}
_TEXT_TAGS = {kind: tag for tag, kind in _TEXTS.items()} | {PosixPath: "path", WindowsPath: "path"}
_NAMESPACES: dict[str, type] = {"namespace": Namespace, "simple namespace": SimpleNamespace}
_NAMESPACE_TAGS = {kind: tag for tag, kind in _NAMESPACES.items()}
# A file can name only these, so it cannot make a load call anything else.
_FACTORIES: dict[str, Any] = {"None": None} | {
    kind.__name__: kind
    for kind in (
        *(bool, int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset),
        *(object, Counter, OrderedDict, defaultdict, deque),
    )
}
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


class Encoder:
    """For values that are stored together."""

    def __init__(self, allow_pickle: bool):
        self.version = 1  # the oldest format that can hold the trees so far
        self._dtypes: dict[int, torch.dtype] = {}  # of the trees' storages, by address
        self._generators: dict[object, int] = {}  # Two copies of one would draw the same numbers.
        self._pickles = Pickles(partial(_encode_tensor, dtypes=self._dtypes))
        self._allow_pickle = allow_pickle

    def encode(self, **values: Any) -> dict[str, Any]:
        """A tree for each, and "objects" if any were pickled.

        Raises TypeError or ValueError, naming the keys down to the value.
        """
        trees = {name: self._encode(value, name, 0) for name, value in values.items()}
        if (pickles := self._pickles).keys:
            data = _encode_bytes(pickles.file.getbuffer())
            trees["objects"] = pickles.keys, data, pickles.tensors
        return trees

    def _encode(self, value: Any, where: str, depth: int) -> Any:
        kind = type(value)  # A subclass would come back as something else.
        if value is None or kind in (bool, float, str):
            return value
        if kind is int:
            return value if -(1 << 63) <= value < 1 << 63 else ("int", hex(value))
        if depth > _DEEPEST:
            raise ValueError(f"{where[:80]}... contains itself, or is over {_DEEPEST} levels deep")
        if kind in (dict, OrderedDict, Counter):
            tree = self._items(value, where, depth)
            if kind is OrderedDict and hasattr(value, "_metadata"):  # a state dict's versions
                tree._metadata = self._encode(value._metadata, f"{where}._metadata", depth + 1)
            return ("counter", tree) if kind is Counter else tree
        if kind in (list, deque) or kind in _TAGS:
            items = [self._encode(item, f"{where}[{n}]", depth + 1) for n, item in enumerate(value)]
            if kind is deque:
                return "deque", items, value.maxlen
            return items if kind is list else (_TAGS[kind], *items)
        if kind in (Tensor, nn.Parameter):
            return _encode_tensor(value, where, self._dtypes)
        if _is_numpy(value) and _fits_npy(value.dtype):
            return "scalar" if isinstance(value, np.generic) else "array", _encode_array(value)
        if kind in (bytes, bytearray):
            return kind.__name__, _encode_bytes(bytearray(value))
        if kind is complex:
            return "complex", value.real, value.imag
        if kind in (torch.dtype, torch.device):
            return kind.__name__, str(value).removeprefix("torch.")
        self.version = 2
        return self._encode_in_format_2(value, where, depth)

    def _encode_in_format_2(self, value: Any, where: str, depth: int) -> tuple[Any, ...]:
        kind = type(value)
        if kind in _TEXT_TAGS:
            return _TEXT_TAGS[kind], str(value)
        if kind in _NAMESPACE_TAGS:
            return _NAMESPACE_TAGS[kind], self._items(vars(value), where, depth, "{}.{}")
        if kind is defaultdict:
            for name, factory in _FACTORIES.items():
                if value.default_factory is factory:
                    return "defaultdict", name, self._items(value, where, depth)
        if kind is np.random.Generator and type(value.bit_generator) in _BIT_GENERATORS.values():
            number = self._generators.setdefault(value.bit_generator, len(self._generators))
            return "generator", number, _encode_generator(value.bit_generator)
        if not self._allow_pickle:
            raise TypeError(
                f"{where} cannot be saved: {_advice(value)}, or pass allow_pickle=True to both "
                "save_checkpoint and load_checkpoint."
            )
        return "object", self._pickles.add(value, where)

    def _items(self, value: Any, where: str, depth: int, path: str = "{}[{!r}]") -> Any:
        tree: Any = OrderedDict() if type(value) is OrderedDict else {}
        for key, item in value.items():
            encoded = self._encode(item, path.format(where, key), depth + 1)
            tree[self._encode(key, f"a key of {where}", depth + 1)] = encoded
        return tree


def decode(tree: Any, objects: Any = None, allow_pickle: bool = False) -> Any:
    """`objects` is that entry of the trees among which this one was encoded."""
    if not objects:
        return _Decoder([]).decode(tree)
    keys, data, tensors = objects
    return _Decoder(unpickle(keys, _decode_bytes(data), tensors, allow_pickle)).decode(tree)


class _Decoder:
    def __init__(self, objects: list[Any]):
        self._objects = objects
        self._generators: dict[int, np.random.Generator] = {}

    def decode(self, tree: Any) -> Any:
        decode = self.decode
        if isinstance(tree, list):
            return [decode(item) for item in tree]
        if isinstance(tree, dict):
            value: Any = type(tree)((decode(key), decode(item)) for key, item in tree.items())
            if hasattr(tree, "_metadata"):
                value._metadata = decode(tree._metadata)
            return value
        if not isinstance(tree, tuple):
            return tree
        match tree:
            case tag, *items if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](decode(items))
            case "deque", items, maxlen:
                return deque(decode(items), maxlen)
            case "counter", counts:
                return Counter(decode(counts))
            case tag, text if tag in _TEXTS:
                return _TEXTS[tag](text)
            case tag, attributes if tag in _NAMESPACES:
                value = _NAMESPACES[tag]()
                vars(value).update(decode(attributes))
                return value
            case "defaultdict", factory, items:
                return defaultdict(_FACTORIES[factory], decode(items))
            case "generator", number, states:
                return self._generators.setdefault(number, _decode_generator(**json.loads(states)))
            case "object", index:
                return self._objects[index]
        return _DECODERS[tree[0]](*tree[1:])


def _encode_bytes(data: bytearray | memoryview) -> Tensor | str:
    # Each tensor is a member of the zip file, which is slow for thousands of small values.
    return str(data, "latin-1") if len(data) <= _LONGEST_TEXT else as_tensor(data)


def _decode_bytes(data: Tensor | str) -> bytes | memoryview:
    return data.encode("latin-1") if isinstance(data, str) else data.numpy().data


def _decode_array(data: bytes | memoryview) -> Any:
    # By default NumPy refuses the long header that it writes itself for a record of many fields.
    return np.load(io.BytesIO(data), allow_pickle=False, max_header_size=len(data))


def _is_numpy(value: object) -> bool:
    return type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)


def _fits_npy(dtype: np.dtype[Any]) -> bool:
    try:  # A .npy file cannot name another library's dtype, and calls most of them raw bytes.
        return not dtype.hasobject and bool(descr_to_dtype(dtype_to_descr(dtype)) == dtype)
    except (TypeError, ValueError):
        return False


def _encode_array(value: Any) -> Tensor | str:
    file = io.BytesIO()
    np.save(file, value, allow_pickle=False)
    return _encode_bytes(file.getbuffer())


def _encode_generator(bits: Any) -> str:
    """As text, which unlike a dict can be part of a key."""
    seeds = bits._seed_seq  # decides what `spawn` gives; its public name is new in NumPy 1.25
    states = {"state": bits.state, "seeds": seeds.state if type(seeds) is SeedSequence else None}
    return json.dumps(states, default=lambda numbers: np.asarray(numbers).tolist())


def _decode_generator(state: dict[str, Any], seeds: dict[str, Any] | None) -> np.random.Generator:
    bits = _BIT_GENERATORS[state["bit_generator"]](seeds and SeedSequence(**seeds))
    bits.state = state
    return np.random.Generator(bits)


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


def _advice(value: Any) -> str:
    """What is wrong with it, and how to do without pickle."""
    kind = type(value)
    if _is_numpy(value):
        if value.dtype.hasobject:
            return "it is a NumPy array of Python objects. Convert it with .tolist()"
        return f"NumPy would not load its dtype, {value.dtype}. Convert it with .astype()"
    if kind is defaultdict:
        return "it is a defaultdict whose factory is no built-in type. Convert it with dict()"
    if isinstance(value, type):  # such as a config's nn.Tanh, which has a `state_dict` too
        return f"it is the class {value.__name__}. Save its name"
    if kind in (torch.Generator, np.random.RandomState):
        return f"it is a {kind.__module__.split('.')[0]} {kind.__name__}. Save its .get_state()"
    if kind.__module__.startswith("omegaconf."):
        remedy = "Save OmegaConf.to_container(config, resolve=True)"
    elif hasattr(value, "state_dict"):
        remedy = "Save its .state_dict()"
    elif kind is np.random.Generator:
        remedy = "Its bit generator is not NumPy's own: save its .bit_generator.state"
    elif dataclasses.is_dataclass(kind):
        remedy = "Save dataclasses.asdict() of it"
    else:
        remedy = "Convert it to tensors, arrays, numbers and strings, in plain lists and dicts"
    return f"it is of type {kind.__name__}. {remedy}"
