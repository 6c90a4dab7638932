"""Encodes a value as a payload: a pickle header, and one buffer for each tensor and array.

A header that the C extension writes has each tensor's metadata in front of the pickle.
"""

import copyreg
import pickle
import struct
from functools import partial
from operator import is_not
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omnidist.arrays import fastpath
from omnidist.arrays.tensors import from_bytes, in_host_memory, locate
from omnidist.calls.serialize import LimitedPickler, reduce_storage
from omnidist.native import extension
from omnidist.runtime.process import process
from omnidist.transport.p2p.matcher import Request
from omnidist.transport.payload import Payload
from omnidist.transport.spans import Spans, span_of

# Numbered as in native/bind/torch_tensors.c.
_DTYPES = (
    *(torch.float32, torch.int64, torch.uint8, torch.bool, torch.float64),
    *(torch.float16, torch.bfloat16, torch.int32, torch.int16, torch.int8),
)
_METADATA = struct.Struct("=qq")  # the dtype and the number of axes; the shape follows
_ALIGNMENT = 64  # as in native/bind/payload.h
_PICKLE_START = pickle.PROTO[0]  # the first byte of every pickle, and never of tensor metadata
# Stands for the next buffer in a header. The real memory may be read-only, or not a Python buffer.
_NEXT_BUFFER = pickle.PickleBuffer(bytearray())
_IS_IN_BAND = partial(is_not, _NEXT_BUFFER)

Encoded = tuple[Payload, object]  # and what keeps the payload's memory alive


def encode_value(value: object, keeps_grad: bool = False) -> Encoded:
    """Encode a value for sending. Where possible, the payload points into the value's memory.

    Tensors arrive detached. With `keeps_grad` they then get their `requires_grad` back.
    """
    if fastpath.try_collective and (encoded := extension.encode_value(value, keeps_grad)):
        return encoded  # type: ignore[no-any-return]
    pickler = _HeaderPickler(buffer_callback=_IS_IN_BAND)
    pickler.spans, pickler.held, pickler.keeps_grad = [], [], keeps_grad
    return [pickler.dumps(value), *pickler.spans], pickler.held


def decode_value(parts: list[Any]) -> Any:
    """Rebuild a value from its header and buffers, whose memory it keeps. This may run any code."""
    if fastpath.try_collective:
        return extension.decode_value(parts)
    header, buffers = memoryview(parts[0]), parts[1:]
    for index, data in enumerate(buffers):
        if header[0] != _PICKLE_START:
            buffers[index] = _tensor_from_metadata(data, header)
            header = header[_METADATA.size + 8 * buffers[index].ndim :]
    return pickle.loads(header, buffers=buffers)


def decode_message(request: Request) -> Any:
    """Decode what the request has received. If that fails twice, mark it so that it is dropped."""
    try:
        return decode_value(request.buffers)
    except Exception:
        try:
            decode_value(request.buffers)  # A signal handler may have raised the first error.
        except Exception:
            request.is_cancelled = True  # If it were put back, it would block all later messages.
        raise


class _HeaderPickler(LimitedPickler):
    """Pickles a value without the data of its tensors and arrays, which it lists in `spans`.

    Because of pickle's memo, a tensor that occurs twice in the value is sent once.
    """

    spans: Spans
    held: list[object]
    keeps_grad: bool

    def reducer_override(self, obj: Any) -> Any:
        is_tensor = isinstance(obj, Tensor) and _pickles_as(obj, Tensor)
        if is_tensor and self.keeps_grad and obj.requires_grad:
            return self._reduce_tensor(obj, requires_grad=True)
        described = extension.describe_tensor(obj) if fastpath.try_collective else NotImplemented
        if described is not NotImplemented:
            metadata, span, storage = described
            self.spans.append(span)
            self.held.append(storage)
            return _tensor_from_metadata, (_NEXT_BUFFER, metadata)
        if is_tensor:
            return self._reduce_tensor(obj)
        if isinstance(obj, np.ndarray) and _pickles_as(obj, np.ndarray) and not obj.dtype.hasobject:
            return self._reduce_array(obj)
        if torch.is_storage(obj):  # belongs to a tensor that has its own way of pickling
            return reduce_storage(obj)
        return NotImplemented  # also for a `Parameter`, whose data comes back here as a tensor

    def _reduce_tensor(self, tensor: Tensor, requires_grad: bool = False) -> Any:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return NotImplemented  # a wrapper, such as a DTensor
        with torch._C.DisableTorchFunctionSubclass():
            bare = tensor.detach()
        state = torch._utils._get_obj_state(tensor) or None
        if state is not None or type(tensor) is not Tensor or requires_grad:
            # Pickle the state after the tensor, since the state may refer to the tensor.
            return _as_class, (bare, type(tensor), requires_grad), state, None, None, _set_state
        if not (bare.is_cpu or bare.is_meta):
            return _on_own_device, (bare.cpu(),)
        if bare.layout is not torch.strided or bare.is_meta or bare.is_nested or bare.is_quantized:
            # torch pickles these as ordinary tensors, or a quantized one as its whole storage.
            pickled = bare.clone() if bare.is_quantized else bare
            return pickled.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        location = in_host_memory(locate(bare))
        self.spans.append(location.span)
        self.held.append(location.tensor)
        return _tensor_from_bytes, (_NEXT_BUFFER, bare.dtype, tuple(bare.shape))

    def _reduce_array(self, values: NDArray[Any]) -> Any:
        dtype, ordered = values.dtype, np.asarray(values, order="C")
        self.spans.append(span_of(ordered))
        self.held.append(ordered)
        # A built-in dtype's name is quicker to pickle than the dtype.
        name = dtype.str if dtype.isbuiltin == 1 and dtype.char not in "qQ" else dtype
        return _array_from_bytes, (_NEXT_BUFFER, name, values.shape, type(values))


def _pickles_as(obj: object, base: type) -> bool:
    """Return whether the object's class inherits its pickling from `base`, unchanged."""
    kind = type(obj)
    return kind is base or (
        kind not in copyreg.dispatch_table
        and all(
            getattr(kind, name) is getattr(base, name) for name in ("__reduce_ex__", "__reduce__")
        )
    )


# Pickle headers refer to the functions below. Headers are never stored, so the names may change.


def _tensor_from_metadata(data: bytearray, metadata: Any) -> Tensor:
    if fastpath.try_collective:
        return extension.tensor_from_buffer(data, metadata)  # type: ignore[no-any-return]
    code, ndim = _METADATA.unpack_from(metadata)
    shape = struct.unpack_from(f"={ndim}q", metadata, _METADATA.size)
    return _tensor_from_bytes(data, _DTYPES[code], shape)


def _tensor_from_bytes(data: bytearray, dtype: torch.dtype, shape: Any) -> Tensor:
    tensor = from_bytes(data, dtype, shape)
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor.data


def _on_own_device(tensor: Tensor) -> Tensor:
    return tensor.to(process.device)


def _as_class(tensor: Tensor, kind: type[Tensor], requires_grad: bool) -> Tensor:
    return torch.Tensor._make_subclass(kind, tensor, requires_grad)


def _set_state(tensor: Any, state: object) -> None:
    if getattr(type(tensor), "__setstate__", None) is not Tensor.__setstate__:
        tensor.__setstate__(state)
    else:
        torch._utils._set_obj_state(tensor, state)


def _array_from_bytes(data: bytearray, dtype: Any, shape: tuple[int, ...], kind: type[Any]) -> Any:
    return np.ndarray.__new__(kind, shape, dtype, data)


if fastpath.try_collective:
    extension.register_dtypes(_DTYPES)
