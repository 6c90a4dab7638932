"""The C extension's checks of its arguments, of its channel's state and of its segment."""

import os

import numpy as np
import pytest

from omnidist.native import _native
from omnidist.transport.collective import shm
from omnidist.transport.collective.base import EVERYONE, Accumulator, Op


@pytest.fixture
def segment():
    file = shm.create_segment(1)
    yield file.fd


@pytest.mark.parametrize(
    ("rank", "size", "chunk", "complaint"),
    [
        (1, 1, 4096, "rank"),
        (-1, 1, 4096, "rank"),
        (0, 1025, 1 << 20, "rank"),
        (0, 2, 4096, "wrong size"),
        (0, 1, (1 << 20) + 64, "chunk"),
        (0, 1, 100, "chunk"),
        (0, 1, 0, "chunk"),
    ],
)
def test_attaching_checks_everything_against_the_segment(segment, rank, size, chunk, complaint):
    with pytest.raises(ValueError, match=complaint):
        _native.Channel(segment, rank, size, False, chunk, 0, print)


def test_bad_arguments_are_refused_and_leave_the_channel_usable(segment):
    channel = _native.Channel(segment, 0, 1, False, 4096, 0, print)
    data = np.arange(4, dtype=np.float32)
    at = data.ctypes.data
    for spans, accumulator, op, weight in [
        ([(at,)], Accumulator.FLOAT32, Op.SUM, 1),
        ([at], Accumulator.FLOAT32, Op.SUM, 1),
        ([(at, 6)], Accumulator.FLOAT32, Op.SUM, 1),
        ([(0, 16)], Accumulator.FLOAT32, Op.SUM, 1),
        ([(at, -4)], Accumulator.FLOAT32, Op.SUM, 1),
        ([(at, 1 << 62)] * 2, Accumulator.FLOAT32, Op.SUM, 1),
        ([(at, 16)], 6, Op.SUM, 1),
        ([(at, 16)], Accumulator.FLOAT32, Op.BAND, 1),
        ([(at, 16)], Accumulator.INT64, Op.MEAN, 1),
        ([(at, 16)], Accumulator.FLOAT32, Op.MEAN, float("nan")),
    ]:
        with pytest.raises((ValueError, OverflowError, TypeError)):
            channel.reduce(0, spans, accumulator, op, weight, EVERYONE)
    with pytest.raises(ValueError, match="source"):
        channel.broadcast(0, [(at, 16)], 1)
    for sent, received in (
        ([], None),
        ([[], []], None),
        ([[]], []),
        ([[]], [[], []]),
        ([b"x"], None),
    ):
        with pytest.raises(ValueError, match=r"payloads|list of spans"):
            channel.alltoallv(0, sent, received)
    assert channel.alltoallv(0, [[(at, 16)]], [[(at, 12)]]) is None
    assert channel.reduce(0, [(at, 16)], Accumulator.FLOAT32, Op.MEAN, 3, EVERYONE) == 3
    assert data.tolist() == [0, 1, 2, 3]


def test_a_closed_channel_touches_no_memory(segment):
    channel = _native.Channel(segment, 0, 1, False, 4096, 0, print)
    channel.mark_arrival(1)
    assert channel.count_arrivals(1) == 1
    for _ in range(2):
        channel.close()
    channel.mark_arrival(1)
    assert (channel.count_arrivals(1), channel.seconds_waited()) == (0, 0)
    with pytest.raises(ValueError, match="closed"):
        channel.alltoallv(0, [[]])


def test_a_channel_cannot_be_closed_during_a_wait():
    segment = shm.create_segment(2)
    channel = _native.Channel(segment.fd, 0, 2, False, 4096, 0, lambda: channel.close())
    with pytest.raises(ValueError, match="busy"):
        channel.alltoallv(0, [[]])
    channel.close()


def test_the_segment_is_private_and_cannot_be_resized(segment):
    assert os.fstat(segment).st_mode & 0o777 == 0o600
    with pytest.raises(PermissionError):
        os.ftruncate(segment, 0)
