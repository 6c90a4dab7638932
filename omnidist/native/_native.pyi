"""The kernel, built from kernel/*.c. The exchanges are those of `Transport`."""

from collections.abc import Callable
from typing import Any

from omnidist.transport.p2p.envelope import Envelope
from omnidist.transport.spans import Spans

class Channel: ...

def segment_bytes(size: int, /) -> int:
    """The size of the segment for `size` ranks."""

def attach(
    fd: int,
    rank: int,
    size: int,
    spin: bool,
    chunk_bytes: int,
    sliced_from: int,
    poll: Callable[[], object],
    /,
) -> Channel:
    """Map the segment. A long wait calls `poll`, which may raise."""

def close(channel: Channel, /) -> None:
    """Unmap the segment. From then on a mark is ignored, and a count is 0."""

def reduce(
    channel: Channel,
    signature: int,
    spans: Spans,
    accumulator: int,
    op: int,
    weight: float,
    root: int,
    /,
) -> float | None: ...
def broadcast(channel: Channel, signature: int, spans: Spans, source: int, /) -> bool: ...
def gather_scatter(
    channel: Channel, signature: int, spans: Spans, lengths: list[int], root: int, to_root: bool, /
) -> bool: ...
def all_gather(channel: Channel, signature: int, payload: bytes, /) -> list[bytearray] | None: ...
def seconds_waited(channel: Channel, /) -> float: ...
def enable_early_polling() -> None:
    """From now on, every long wait calls `poll` after a quarter of the time that it has taken."""

def mark_arrival(channel: Channel, round: int, /) -> None: ...
def count_arrivals(channel: Channel, round: int, /) -> int: ...
def compute_moments(doubles: bytes, /) -> tuple[float, float, float, float]:
    """Their sum, the sum of their squared distances from the mean, their min and their max."""

def register_torch(
    exchange_table: object,
    tensor: type,
    parameter: type,
    module: type,
    optimizer: type,
    script_object: type,
    detach: Callable[..., object],
    clone: Callable[..., object],
    increment_version: Callable[..., object],
    labels: dict[int, Any],
    label_synced: Callable[[list[Any]], None],
    /,
) -> bool:
    """Whether `attempt` can be used: the table is DLPack's, in a version that the kernel knows."""

def try_collective(
    transport: object,
    size: int,
    rejected_calls: int,
    name: str,
    kind: int,
    op: int | None,
    target: object,
    argument: object,
    tag: int | None,
    /,
) -> Any:
    """A whole collective, as one exchange on a `Channel` or any `Transport`.

    With `op` None it is a broadcast from the rank `argument`, which otherwise is a weight or None.
    Returns the new tensor for a value, and else the number of bytes. Returns NotImplemented if it
    has made no exchange, and None if the signatures differed; then nothing has been written.
    """

def rings_bytes(size: int, /) -> int:
    """The length of the file for the lanes among `size` ranks."""

def open_rings(
    file: object,
    fd: int,
    ranks: tuple[int, ...],
    rank: int,
    spin: bool,
    backlog: tuple[int, int, int],  # its limit, and the overheads of a letter and of a part
    deliver: Callable[[Envelope], object],
    /,
) -> dict[str, Any]:
    """The methods of `Lanes`. They hold the `file`, and the mapping ends with the last of them."""

def slots_bytes(size: int, /) -> int: ...
def open_slots(file: object, fd: int, rank: int, size: int, length: int, /) -> dict[str, Any]:
    """Likewise, the methods of `Shelf`."""

def new_buffer(length: int, /) -> bytearray: ...
def flatten(outline: bytes, spans: Spans, room: int, /) -> bytearray: ...
def unflatten(flat: Spans, /) -> list[bytearray]: ...
def register_dtypes(dtypes: tuple[object, ...], /) -> None:
    """After `know_torch`. A tensor's form is int64s: an index into these, ndim and shape."""

def describe_tensor(value: object, /) -> Any:
    """A plain tensor's form, span and storage; for any other value NotImplemented."""

def tensor_from_buffer(data: bytearray, form: bytes, /) -> Any:
    """A tensor over the data, or over a copy if that is not aligned."""

def encode_value(value: object, /) -> Any:
    """Its outline, its spans and their storages; or else NotImplemented."""

def decode_value(parts: list[bytearray], /) -> Any: ...
def read_state(target: object, /) -> Any:
    """Its signature, spans, tensors and storages; or else NotImplemented."""

def register_mpi(codes: dict[object, int], in_place: object, /) -> None:
    """native/bind/mpi_buffers.h says what the codes of the datatypes and operations are."""

def try_mpi_collective(
    channel: Channel,
    signature: int,
    rejected_calls: int,
    kind: int,
    sent: object,
    received: object,
    root: object,
    op: object,
    /,
) -> Any:
    """One of MPI's collectives: on two buffers, or on a list of parcels to be `sent`.

    Returns True, or the parcels that have come; or else NotImplemented or None, as `attempt` does.
    """

def span_of_mpi_buffer(buffer: object, writable: bool, /) -> Any:
    """In any of mpi4py's forms; or else NotImplemented."""

def spans_of_buffers(parts: list[Any], /) -> Spans: ...
def fill_mpi_buffer(buffer: object, data: bytearray, /) -> Any:
    """Copy the data to its start, and return True; or else NotImplemented."""
