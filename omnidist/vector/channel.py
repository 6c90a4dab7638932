"""Carries requests and replies between a vector and its workers, through shared files.

Each worker has a counter of requests and a counter of replies, and is busy while they differ. A
post stores one number beside the counter. If that is positive, it is the length of a message in the
worker's mailbox. No call blocks on the other end, so an interrupt leaves no message half read.
"""

import functools
import io
import mmap
import threading
import time
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from omnidist.native import load_extension
from omnidist.system.clock import back_off

Words = NDArray[np.int64]

# The layout of a counter, in 64-bit words, as in native/bind/counters.c.
_WORDS, _COUNT, VALUE = 48, 0, 32
PROGRESS = 33  # beside a counter of replies: what the worker is doing
HAS_ENDED = 33  # beside a counter of requests: whether the caller has ended the vector
_POLL_SECONDS = 0.05
_SHORT_BYTES = 32 << 10


def open_file(name: int | str) -> IO[bytes]:
    """Open a descriptor or a path so that reads and writes are complete, and never cached."""
    return io.BufferedRandom(io.FileIO(name, "r+"), buffer_size=1)


class Mailbox:
    """Holds one message at a time: a short one beside the counters, and a long one in a file."""

    def __init__(self, file: IO[bytes], short: Words):
        self.file, self._short = file, short.data.cast("B")

    def write(self, message: bytes) -> int:
        if (length := len(message)) <= _SHORT_BYTES:
            self._short[:length] = message
        else:
            self.file.seek(0)
            self.file.write(message)
            self.file.flush()
        return length

    def read(self, length: int) -> Any:
        if length <= _SHORT_BYTES:
            return self._short[:length]
        self.file.seek(0)
        return self.file.read(length)


def map_file(file: IO[bytes], length: int) -> mmap.mmap:
    """Map the file. The first process to do so fills it, so that a lack of room is an OSError."""
    if not file.seek(0, io.SEEK_END):
        file.write(bytes(length))
        file.flush()
    return mmap.mmap(file.fileno(), length)


def map_counters(file: IO[bytes], workers: int) -> tuple[Words, Words, Words]:
    """Return the counters of requests, those of replies, and the room for short messages. Each
    has a row for each worker."""
    words = np.frombuffer(map_file(file, workers * (2 * _WORDS * 8 + _SHORT_BYTES)), np.int64)
    requests, replies, short = np.split(words, [workers * _WORDS, 2 * workers * _WORDS])
    return requests.reshape(workers, -1), replies.reshape(workers, -1), short.reshape(workers, -1)


class Endpoint:
    """Posts to some workers' counters, and waits for the counters of the other direction."""

    post: Callable[[int], None]
    # It is told whether to yield first. It returns the values' bitwise OR, or None after 50 ms.
    wait: Callable[[bool], int | None]

    def __init__(self, own: Words, other: Words, lead: int):
        """`lead` is 1 in a worker, which waits for the next request, and 0 in the caller."""
        self._own, self._other, self._lead = own, other, lead
        self._posted_at, self._lock = time.monotonic(), threading.Lock()
        try:
            native = load_extension()
        except OSError:
            self.post, self.wait = self._post_in_python, self._wait_in_python
        else:
            mine = own.ctypes.data, len(own)
            self.post = functools.partial(native.post_counters, *mine)
            self.wait = functools.partial(native.wait_for_counters, other.ctypes.data, *mine, lead)

    def is_waiting(self) -> bool:
        return bool((self._other[:, _COUNT] != self._own[:, _COUNT] + self._lead).any())

    def _post_in_python(self, value: int) -> None:
        self._own[:, VALUE] = value
        self._fence()
        self._own[:, _COUNT] += 1
        self._posted_at = time.monotonic()

    def _wait_in_python(self, yields: bool) -> int | None:
        end = time.monotonic() + _POLL_SECONDS
        while self.is_waiting():
            if time.monotonic() > end:
                return None
            back_off(self._posted_at, _POLL_SECONDS)
        self._fence()
        return int(np.bitwise_or.reduce(self._other[:, VALUE]))

    def _fence(self) -> None:
        """Order the memory accesses around this call. Releasing and then taking a lock does so."""
        for _ in range(2):
            with self._lock:
                pass
