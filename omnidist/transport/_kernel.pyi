"""The shared-memory kernel, built from kernel/*.c. The collectives are those of `Transport`."""

from collections.abc import Callable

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
    addresses: list[int],
    lengths: tuple[int, ...],
    wire: int,
    op: int,
    weight: float,
    /,
) -> float | None: ...
def broadcast(
    channel: Channel, signature: int, addresses: list[int], lengths: tuple[int, ...], source: int, /
) -> bool: ...
def all_gather(channel: Channel, signature: int, payload: bytes, /) -> list[bytearray] | None: ...
def waited(channel: Channel, /) -> float: ...
def mark(channel: Channel, round: int, /) -> None: ...
def count(channel: Channel, round: int, /) -> int: ...
def scan(doubles: bytes, /) -> tuple[float, float, float, float]:
    """Their sum, the sum of their squared distances from the mean, their min and their max."""
