"""Declares the C functions, except those that replace Python's: see `prefer_native`."""

from collections.abc import Callable
from typing import Any

def segment_bytes(size: int, /) -> int:
    """Return the size of the shared-memory segment for `size` ranks."""

def compute_moments(doubles: bytes, /) -> tuple[float, float, float, float]:
    """Return the sum, the sum of squared distances from the mean, the min and the max."""

def register_process(
    process: object,
    pending: list[Any],
    scopes: list[Any],
    observers: list[Any],
    main_thread: int,
    /,
) -> None:
    """Store the `Process`, and those of its lists that the call frame checks."""

def register_frame(current_communicator: Callable[[], object], stopwatch: type, /) -> None: ...
def calls_counted() -> int:
    """Return how many calls the extension has counted in place of `Process.count_call`."""

def register_torch(exchange_table: object, /, *objects: object) -> bool:
    """Store the fields of `Torch` in bind/torch_targets.h. Return whether the table is usable."""

def try_collective(
    name: str, kind: int, op: int | None, tag: int | None, target: object, argument: object, /
) -> Any:
    """Run a whole `FastCollective` in the current group, and return its result or else True.

    Returns NotImplemented if C cannot handle the call and made no exchange, and None if the
    signatures differed. In those two cases nothing has been written.
    """

def rings_bytes(size: int, /) -> int:
    """Return the length of the file for the rings among `size` ranks."""

def slots_bytes(size: int, /) -> int: ...
def post_counters(own: int, count: int, value: int, /) -> None:
    """Store the value in `count` counters from this address, advance them, and wake waiters."""

def wait_for_counters(other: int, own: int, count: int, lead: int, yields: bool, /) -> int | None:
    """Wait until each `other` counter is `lead` ahead of its `own` one. Return the bitwise OR of
    their values, or None after about 50 ms or a signal."""

def register_dtypes(dtypes: tuple[object, ...], /) -> None:
    """Store the dtypes, to which tensor metadata refers by index. Call `register_torch` first."""

def describe_tensor(value: object, /) -> Any:
    """Return a tensor's metadata, span and storage, or NotImplemented if C cannot send the value.

    The metadata is a series of int64s: the dtype's number, ndim and the shape.
    """

def tensor_from_buffer(data: bytearray, metadata: bytes, /) -> Any:
    """Return a tensor over the data, or over a copy if the data is not aligned."""

def encode_value(value: object, keeps_grad: bool, /) -> Any:
    """Return the payload and the tensors' storages, or None if C cannot encode the value."""

def decode_value(buffers: list[bytearray], /) -> Any: ...
def read_state(target: object, /) -> Any:
    """Return the target's signature, spans, tensors and storages, or else NotImplemented."""

def register_mpi(codes: dict[object, int], in_place: object, /) -> None:
    """Store `IN_PLACE` and the codes of datatypes and operations; see bind/mpi_buffers.h."""

def register_mpi_paths(*objects: object) -> None:
    """Store the fields of `python` in bind/mpi_context.c."""
