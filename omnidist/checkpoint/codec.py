"""Encodes users' values as trees that `torch.load(weights_only=True)` accepts in every release.

A tree is nested lists, dicts and tuples, and a node is any part of one. Tensors, None, bools,
floats, strings, 64-bit ints, lists and dicts are stored as they are. Anything else becomes a tuple
that starts with a tag, such as "set". Saved files hold the tags, so never change what a tag means.

An object that occurs twice is one node, and loads as one object, as `torch.save` keeps identity.
"""

import dataclasses
import functools
import io
import json
import pickle
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.random import SeedSequence
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from omnidist.checkpoint import views
from omnidist.checkpoint.pickles import ReferencePickler, check_allowed, unpickle
from omnidist.checkpoint.torch_io import tree_from_bytes, tree_to_bytes

_MAX_DEPTH = 100
_MAX_INLINE = 1024  # the most characters or bytes that count as a small value, stored as text
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_COLLECTION_TAGS: dict[type, str] = {kind: tag for tag, kind in _COLLECTIONS.items()}
_USUAL_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
_TEXT_TYPES: dict[str, type] = {
    "path": Path,
    "posix path": PurePosixPath,
    "windows path": PureWindowsPath,
    "torch version": TorchVersion,
    "device": torch.device,
}
_TEXT_TAGS = {kind: tag for tag, kind in _TEXT_TYPES.items()} | {
    PosixPath: "path",
    WindowsPath: "path",
}
_NAMESPACES: dict[str, type] = {"namespace": Namespace, "simple namespace": SimpleNamespace}
_NAMESPACE_TAGS = {kind: tag for tag, kind in _NAMESPACES.items()}
# The only defaultdict factories that a file can name, so that loading it calls nothing else.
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
# By tag, a function that is given a node's other items, decoded. `_decode_tagged` has the rest.
_DECODERS: dict[str, Callable[..., Any]] = _TEXT_TYPES | {
    "int": lambda digits: int(digits, 16),
    "complex": complex,
    "bytes": lambda data: bytes(_decode_bytes(data)),
    "bytearray": lambda data: bytearray(_decode_bytes(data)),
    "array": lambda data: _decode_array(_decode_bytes(data)),
    "scalar": lambda data: _DECODERS["array"](data)[()],
    "dtype": lambda name: getattr(torch, name),
    "deque": deque,
    "counter": Counter,
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES[factory], items),
    "bit generator": lambda generator: generator.bit_generator,
}


def encode(values: dict[str, Any], allow_pickle: bool) -> dict[str, Any]:
    """Return a tree for each value, plus the entries "pickles" and "views" if those are needed.

    If a value cannot be saved, raise a TypeError or ValueError that names the keys leading to it.
    """
    encoder = _Encoder(allow_pickle)
    trees = {name: encoder.encode(value, name) for name, value in values.items()}
    pickles = ReferencePickler(encoder.node_for_pickle)
    if encoder.objects:
        # Pickle the containers around untagged objects too, since an object may refer to them.
        for where, value in (*encoder.objects, *values.items()):
            pickles.add(value, where)
    arrays = [each for each in pickles.nodes if isinstance(each, np.ndarray)]
    distinct = {id(each): each for each in encoder.arrays + arrays}
    nodes, tensor_views = _encode_views(distinct.values())
    nodes |= {id(each): _encode_alone(each) for each in encoder.arrays if id(each) not in nodes}
    if encoder.objects:
        # Pickle an object's arrays, which is much faster than `.npy`, unless they overlap others.
        parts = pickles.finish({id(each) for each in arrays} - nodes.keys())
        keys = [where for where, _ in encoder.objects]
        trees["pickles"] = keys, pickles.nodes, *map(_encode_bytes, parts)
    trees = {name: _substitute(tree, nodes) for name, tree in trees.items()}
    return trees | ({"views": tensor_views} if tensor_views else {})


class _Encoder:
    """Builds trees, but leaves tensors and arrays for `encode` to fill in. How those are stored
    depends on which of them overlap in memory, and that is known only at the end."""

    def __init__(self, allow_pickle: bool):
        self.objects: list[tuple[str, Any]] = []  # (where, value) for each value that needs pickle
        self.arrays: list[Any] = []  # all tensors, and the arrays in the trees
        self._allow_pickle = allow_pickle
        self._seen: dict[int, tuple[Any, Any]] = {}  # (value, node) by id; keeps the ids in use
        self._pickle_free: dict[int, Any] = {}  # the nodes of values with nothing to pickle
        self._pickled_parts = 0  # grows whenever a part needs pickle
        self._generators: dict[object, int] = {}  # numbered, as copies would draw the same numbers

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        """Return the value's node. The same object always gets the same node."""
        kind = type(value)  # Not `isinstance`: a subclass would load as its base class.
        if value is None or kind in (bool, float) or (kind is str and len(value) <= _MAX_INLINE):
            return value
        if kind is int:
            return value if -(1 << 63) <= value < 1 << 63 else ("int", hex(value))
        if id(value) not in self._seen:
            before = self._pickled_parts
            self._seen[id(value)] = value, (node := self._new_node(value, where, depth))
            if self._pickled_parts == before:
                self._pickle_free[id(value)] = node
        self._pickled_parts += id(value) not in self._pickle_free
        return self._seen[id(value)][1]

    def node_for_pickle(self, value: Any) -> Any:
        """Return the node that a pickle should refer to, or None if `value` itself is pickled."""
        if type(value) in (Tensor, nn.Parameter):
            return self.encode(value, "a tensor in it")
        if type(value) is np.ndarray and not value.dtype.metadata and _fits_npy(value.dtype):
            return value
        return self._pickle_free.get(id(value))

    def _new_node(self, value: Any, where: str, depth: int) -> Any:
        kind = type(value)
        if depth > _MAX_DEPTH:
            raise ValueError(
                f"{where[:80]}... contains itself, or is over {_MAX_DEPTH} levels deep"
            )
        if kind is str:
            return value
        if kind in (dict, OrderedDict, Counter):
            tree = self._encode_dict(value, where, depth)
            if kind is OrderedDict and hasattr(value, "_metadata"):  # a state dict's versions
                tree._metadata = self.encode(value._metadata, f"{where}._metadata", depth + 1)
            return ("counter", tree) if kind is Counter else tree
        if kind in (list, deque) or kind in _COLLECTION_TAGS:
            items = [self.encode(item, f"{where}[{n}]", depth + 1) for n, item in enumerate(value)]
            if kind is deque:
                return "deque", items, value.maxlen
            return items if kind is list else (_COLLECTION_TAGS[kind], *items)
        if kind in (Tensor, nn.Parameter):
            _check_tensor(value, where)
            self._pickled_parts += bool(vars(value))  # Only a pickle holds a tensor's attributes.
            self.arrays.append(value)
            return value
        if _is_numpy(value) and _fits_npy(value.dtype):
            if isinstance(value, np.generic):
                # NaNs are unequal, so a dict may have several as keys. A serial number keeps their
                # nodes unequal too.
                serial = b"%d" % len(self._seen) if value != value else b""
                return "scalar", _encode_array(value, serial)
            self.arrays.append(value)
            return value
        if kind in (bytes, bytearray):
            return kind.__name__, _encode_bytes(bytearray(value))
        if kind is complex:
            return "complex", value.real, value.imag
        if kind is torch.dtype:
            return "dtype", str(value).removeprefix("torch.")
        if kind in _TEXT_TAGS:
            return _TEXT_TAGS[kind], str(value)
        if kind in _NAMESPACE_TAGS:
            return _NAMESPACE_TAGS[kind], self._encode_dict(vars(value), where, depth, "{}.{}")
        if kind is defaultdict:
            for name, factory in _FACTORIES.items():
                if value.default_factory is factory:
                    return "defaultdict", name, self._encode_dict(value, where, depth)
        if kind is np.random.Generator and type(value.bit_generator) in _BIT_GENERATORS.values():
            bits = value.bit_generator
            number = self._generators.setdefault(bits, len(self._generators))
            node = "generator", number, _encode_generator(bits)
            self._pickle_free[id(bits)] = "bit generator", node
            return node
        if not self._allow_pickle:
            raise TypeError(
                f"{where} cannot be saved: {_advice(value)}, or pass allow_pickle=True when you "
                "save and when you load."
            )
        self._pickled_parts += 1
        self.objects.append((where, value))
        return "object", len(self.objects) - 1

    def _encode_dict(self, value: Any, where: str, depth: int, path: str = "{}[{!r}]") -> Any:
        tree: Any = OrderedDict() if type(value) is OrderedDict else {}
        for key, item in value.items():
            encoded = self.encode(key, f"a key of {where}", depth + 1)
            tree[encoded] = self.encode(item, path.format(where, key), depth + 1)
        return tree


def _substitute(tree: Any, nodes: dict[int, Any]) -> Any:
    """Return a copy of `tree` in which each part listed in `nodes`, by id, is replaced."""
    if id(tree) not in nodes and isinstance(tree, list | tuple | dict):
        nodes[id(tree)] = _map_children(lambda part: _substitute(part, nodes), tree)
    return nodes.get(id(tree), tree)


def _map_children(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, dict):
        return type(tree)([function(item) for item in tree])
    result: Any = type(tree)([(function(key), function(item)) for key, item in tree.items()])
    if hasattr(tree, "_metadata"):
        result._metadata = function(tree._metadata)
    return result


def decode(trees: dict[str, Any], allow_pickle: bool = False) -> dict[str, Any]:
    """Return the values that were given to `encode`. Also reads the earlier formats."""
    trees, decoder = dict(trees), _Decoder()
    objects, pickles = trees.pop("objects", None), trees.pop("pickles", None)
    decoder.decode(trees.pop("views", None))
    if objects:  # Format 2 pickled only the objects, and not the containers around them.
        keys, data, tensors = objects
        check_allowed(keys, allow_pickle)
        decoder.objects = unpickle(keys, _decode_bytes(data), tensors)
    if not pickles:
        return {name: decoder.decode(tree) for name, tree in trees.items()}
    keys, nodes, data, arrays = pickles
    check_allowed(keys, allow_pickle)
    decoder.objects = range(len(keys))
    decoder.decode(trees)  # Go in the order of encoding: any other order may recurse too deeply.
    references = dict(enumerate(decoder.decode(nodes))) | pickle.loads(_decode_bytes(arrays))
    loaded = unpickle([*keys, *trees], _decode_bytes(data), references)
    return dict(zip(trees, loaded[len(keys) :], strict=True))


class _Decoder:
    def __init__(self) -> None:
        self.objects: Sequence[Any] = ()
        self._seen: dict[int, tuple[Any, Any]] = {}  # (node, value) by id; keeps the ids in use
        self._generators: dict[int, np.random.Generator] = {}
        self._dtype_of = functools.cache(lambda empty: _DECODERS["array"](empty).dtype)

    def decode(self, tree: Any) -> Any:
        """Return the node's value. The same node always gives the same object."""
        if not isinstance(tree, list | tuple | dict):
            return tree
        if id(tree) not in self._seen:
            if isinstance(tree, tuple):
                value = self._decode_tagged(tree)
            else:
                value = _map_children(self.decode, tree)
            self._seen[id(tree)] = tree, value
        return self._seen[id(tree)][1]

    def _decode_tagged(self, tree: tuple[Any, ...]) -> Any:
        match tree:
            case tag, *items if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](_map_children(self.decode, items))
            case tag, attributes if tag in _NAMESPACES:
                value = _NAMESPACES[tag]()
                vars(value).update(self.decode(attributes))
                return value
            case "generator", number, states:
                return self._generators.setdefault(number, _decode_generator(**json.loads(states)))
            case "array view", empty, memory, offset, shape, strides, writeable:
                if not 0 <= offset < memory.nbytes:  # NumPy checks the rest.
                    raise ValueError("an array lies outside its memory")
                buffer = memory.view(torch.uint8).numpy()
                value = np.ndarray(shape, self._dtype_of(empty), buffer, offset, strides)
                value.flags.writeable = writeable
                return value
            case "tensor view", tensor, memory, offset, strides:
                tensor.data = memory.view(tensor.dtype).as_strided(tensor.shape, strides, offset)
                return tensor
            case "object", index:
                return self.objects[index]
        return _DECODERS[tree[0]](*map(self.decode, tree[1:]))


def _encode_bytes(data: bytearray | memoryview) -> Tensor | str:
    # Store small values as text: each tensor is a member of the zip file, and thousands are slow.
    is_small = len(data) <= _MAX_INLINE
    return str(data, "latin-1") if is_small else torch.frombuffer(data, dtype=torch.uint8)


def _decode_bytes(data: Tensor | str) -> bytes | memoryview:
    return data.encode("latin-1") if isinstance(data, str) else data.numpy().data


def _decode_array(data: bytes | memoryview) -> Any:
    # Without max_header_size, NumPy refuses its own header for a record with many fields.
    return np.load(io.BytesIO(data), allow_pickle=False, max_header_size=len(data))


def _is_numpy(value: object) -> bool:
    return type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)


def _fits_npy(dtype: np.dtype[Any]) -> bool:
    try:  # A .npy file cannot name another library's dtype, and calls most of them raw bytes.
        return not dtype.hasobject and bool(descr_to_dtype(dtype_to_descr(dtype)) == dtype)
    except (TypeError, ValueError):
        return False


def _encode_array(value: Any, suffix: bytes = b"") -> Tensor | str:
    """Return the bytes of a `.npy` file, followed by `suffix`, which `np.load` does not read."""
    file = io.BytesIO()
    np.save(file, value, allow_pickle=False)
    file.write(suffix)
    return _encode_bytes(file.getbuffer())


def _encode_generator(bits: Any) -> str:
    """Return a bit generator's state as text, which unlike a dict can be part of a dict key."""
    seeds = bits._seed_seq  # It decides what `spawn` gives. The public name needs NumPy 1.25.
    states = {"state": bits.state, "seeds": seeds.state if type(seeds) is SeedSequence else None}
    return json.dumps(states, default=lambda numbers: np.asarray(numbers).tolist())


def _decode_generator(state: dict[str, Any], seeds: dict[str, Any] | None) -> np.random.Generator:
    bits = _BIT_GENERATORS[state["bit_generator"]](seeds and SeedSequence(**seeds))
    bits.state = state
    return np.random.Generator(bits)


def _check_tensor(value: Tensor, where: str) -> None:
    """Raise TypeError unless the tensor has data, and is of a kind that torch can load."""
    try:
        dense = views.is_dense(value)
        if dense and value.untyped_storage().nbytes() < views.required_storage_bytes(value):
            raise ValueError("its storage has been freed or shrunk")
        if value.is_meta or not (dense and value.dtype in _USUAL_DTYPES):
            sample = value.new_empty(1) if dense else value.detach()
            tree_from_bytes(tree_to_bytes(sample.cpu()))  # torch releases differ in what they load.
    except Exception as error:
        raise TypeError(f"{where} cannot be saved: torch would not load it ({error})") from error


def _encode_alone(value: Any) -> Any:
    """Return the node of a tensor or array that overlaps no other: just its own elements."""
    if isinstance(value, np.ndarray):
        return "array", _encode_array(value)
    # torch would save all of the storage that a view is cut from.
    return _with_flags_of(value, value.detach().to("cpu", copy=not views.fills_its_storage(value)))


def _encode_views(values: Iterable[Any]) -> tuple[dict[int, Any], list[Any]]:
    """Return the nodes of the tensors and arrays that overlap, by id, and the "views" entry."""
    nodes: dict[int, Any] = {}
    tensor_views = []
    empty = functools.cache(lambda dtype: _encode_array(np.empty(0, dtype)))
    for memory, members in views.copy_overlapping(values):
        # torch saves a storage under one dtype only.
        dtypes = (value.dtype for value, _ in members if isinstance(value, Tensor))
        memory = memory.view(next(dtypes, torch.uint8))
        for value, offset in members:
            if isinstance(value, np.ndarray):
                layout = offset, value.shape, value.strides, value.flags.writeable
                nodes[id(value)] = "array view", empty(value.dtype), memory, *layout
            elif value.dtype == memory.dtype:
                view = memory.as_strided(value.shape, value.stride(), offset // value.itemsize)
                nodes[id(value)] = _with_flags_of(value, view.conj() if value.is_conj() else view)
            else:  # Plain `torch.load` gets a copy, which the decoder turns into a view again.
                copy = nodes[id(value)] = _with_flags_of(value, value.detach().to("cpu", copy=True))
                position = memory, offset // value.itemsize, value.stride()
                if not value.is_conj():  # The tag cannot express conjugation, so it stays a copy.
                    tensor_views.append(("tensor view", copy, *position))
    return nodes, tensor_views


def _with_flags_of(value: Tensor, tensor: Tensor) -> Tensor:
    if isinstance(value, nn.Parameter):
        return nn.Parameter(tensor, value.requires_grad)
    return tensor.requires_grad_() if value.requires_grad else tensor


def _advice(value: Any) -> str:
    """Return why the value cannot be saved, and how to save it without pickle."""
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
