"""What benchmarks/messages.py measures in its ranks. Rank 0 is the learner."""

import contextlib
import mmap
import os
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import omnidist
from harness.collective_cases import mlp
from harness.message_links import LARGE, Link, Tensors, size_of
from harness.report import Row
from harness.timing import BURST_SECONDS, FEWEST_ROUNDS, Step, time_interleaved

SHAPES = {"11 KB": (128, 17), "1.5 MB": (1024, 376)}  # of the observations
POOL_BYTES = 4 << 20  # the most of its buffer pool that a sender uses for one receiver
DEPTH = 2  # a Queue's default


def make_rollout(size: str, seed: int = 0) -> Tensors:
    (steps, width), rng = SHAPES[size], np.random.default_rng(seed)
    arrays = {
        "observations": rng.random((steps, width), np.float32),
        "actions": rng.integers(18, size=steps),
        "log_probs": rng.random(steps, np.float32),
        "rewards": rng.random(steps, np.float32),
        "dones": rng.random(steps) < 0.1,
    }
    return {name: torch.tensor(array) for name, array in arrays.items()}


def make_flat(size: str, seed: int = 0) -> Tensor:
    length = size_of(make_rollout(size)) // 4
    return torch.tensor(np.random.default_rng(seed).random(length, np.float32))


def check(got: Any, expected: Tensors | Tensor, name: str) -> None:
    if isinstance(expected, Tensor):
        assert got.dtype == expected.dtype and torch.equal(got, expected), f"{name} is wrong"
    else:
        assert list(got) == list(expected), f"{name} is wrong"
        for key, tensor in expected.items():
            check(got[key], tensor, name)


def trip(link: Link, values: list[Any]) -> Step:
    """Return a step in which rank 1 sends the values and rank 0 sends back the last one.

    On both ranks, the step returns the last value received.
    """
    put, get, _ = link

    def act() -> Any:
        for value in values:
            put(value)
        return get()

    def learn() -> Any:
        for _ in values:
            value = get()
        put(value)
        return value

    return learn if omnidist.is_master() else act


def time_links(
    links: dict[str, Link], make: Callable[[int], Any], is_stream: bool, seconds: float
) -> list[Row]:
    """Time each link: a round trip, or one item of a stream if `is_stream`."""
    samples = [make(seed) for seed in range(8)]
    for name, link in links.items():
        for sample in samples:
            check(link.get(), sample, name) if omnidist.is_master() else link.put(sample)
        omnidist.barrier()
    length = (64 if size_of(samples[0]) >= LARGE else 500) if is_stream else 1
    lengths = {name: min(length, 12) if link.is_slow else length for name, link in links.items()}
    # One rollout is sent repeatedly, so it is in the cache as if it had just been made. The last
    # item differs, so that a lost or extra item is noticed.
    steps = {
        name: trip(link, [samples[0]] * (lengths[name] - 1) + [samples[1]])
        for name, link in links.items()
    }
    rows = []
    for row in time_interleaved(steps, seconds):
        name = row["by"]
        check(steps[name](), samples[1], name)
        items = lengths[name] + 1 if is_stream else 1
        rows.append({"by": name, "µs": row["median, µs"] / items})
    return rows


class Transfer(NamedTuple):
    source: list[Tensor]
    write: Step  # on rank 0
    read: Step  # on rank 1
    target: list[Tensor]


def time_params(widths: tuple[int, ...], shared: mmap.mmap, seconds: float) -> list[Row]:
    """Time publish and refresh. The ranks alternate, so each refresh finds a new version."""
    model = mlp(widths)
    tensors = [param.detach() for param in model.parameters()]
    length = sum(tensor.numel() for tensor in tensors)
    source, target = np.ones((2, length), np.float32)
    between = np.frombuffer(shared, np.float32, length)
    flat, copy = [torch.from_numpy(source)], partial(np.copyto, target, source)
    with omnidist.PublishedParams(model) as params:
        ways = {
            "omnidist": Transfer(tensors, params.publish, params.refresh, tensors),
            "memcpy": Transfer(flat, copy, copy, []),
            "memcpy between processes": Transfer(
                flat,
                partial(np.copyto, between, source),
                partial(np.copyto, target, between),
                [torch.from_numpy(target)],
            ),
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        rounds, end = 0, time.monotonic() + seconds
        while rounds < FEWEST_ROUNDS or omnidist.dist_all(time.monotonic() < end):
            rounds += 1
            for name, way in ways.items():
                times[name] += _time_transfers(way, name, first=len(times[name]))
        omnidist.barrier()
    medians = omnidist.all_gather_object({n: statistics.median(t) for n, t in times.items()})
    return [
        {"call": call, "by": name, "µs": median * 1e6}
        for call, of_rank in zip(("publish", "refresh"), medians, strict=True)
        for name, median in of_rank.items()
    ]


def _time_transfers(way: Transfer, name: str, first: int) -> list[float]:
    """Return this rank's times for one burst of writes and reads, which never overlap."""
    is_writer, clock = omnidist.is_master(), time.perf_counter
    times: list[float] = []
    end = clock() + BURST_SECONDS
    while len(times) < 5 or omnidist.dist_all(clock() < end):
        value = first + len(times)
        if is_writer:
            for tensor in way.source:  # as an optimizer's step would
                tensor.fill_(value)
        else:
            omnidist.barrier()
        step, start = way.write if is_writer else way.read, clock()
        step()
        times.append(clock() - start)
        if is_writer:
            omnidist.barrier()
        omnidist.barrier()
    if not is_writer:
        assert all((tensor == value).all() for tensor in way.target), f"{name} is wrong"
    return times[1:]  # The first fills the caches.


def time_idling(seconds: float) -> list[Row]:
    with omnidist.PublishedParams(nn.Linear(17, 6), src=1) as params:
        params.publish() if omnidist.get_rank() == 1 else params.refresh(at_least=1)
        rows = []
        with omnidist.Queue() as queue:
            if omnidist.is_master():
                refresh = statistics.median(timeit.repeat(params.refresh, number=5000)) / 5000
                assert params.refresh() == 1
                omnidist.barrier()
                wall, cpu = time.perf_counter(), time.process_time()  # of all threads
                assert queue.get() == "at last"
                share = (time.process_time() - cpu) / (time.perf_counter() - wall)
                rows = [
                    {"measure": "refresh with nothing new, µs", "omnidist": refresh * 1e6},
                    {"measure": "an idle get, % of a core", "omnidist": share * 100},
                ]
            else:
                omnidist.barrier()
                time.sleep(seconds)
                queue.put("at last")
    return rows


def feed_the_learner(size: str, seconds: float) -> list[Row]:
    """Measure a queue's throughput. The learner checks every item, so it is the bottleneck."""
    rank, actors = omnidist.get_rank(), omnidist.world_size() - 1
    with omnidist.Queue() as queue:
        expected = [make_rollout(size, seed) for seed in ([rank - 1] if rank else range(actors))]
        start = max(omnidist.all_gather_object(time.monotonic())) + 0.1 + seconds / 10
        end = start + seconds
        if rank:
            count = 0
            while time.monotonic() < end:
                assert queue.put((rank - 1, count, expected[0]))
                count += 1
            queue.close()
            omnidist.all_gather_object(count)
            return []
        got, served, peak = [0] * actors, [0] * actors, 0
        files: list[Path] = []
        for actor, count, rollout in queue:
            assert count == got[actor], "an item is lost, doubled or out of order"
            check(rollout, expected[actor], "an item")
            got[actor] += 1
            served[actor] += start <= time.monotonic() < end
            peak = max(peak, _bytes_in(files := files or _find_ring_files()))
        assert omnidist.all_gather_object(0)[1:] == got, "the last items are lost"
        row = {"actors": actors, "rollout": size, "items/s": sum(served) / seconds}
        row |= {"fewest of an actor": min(served), "most": max(served)}
        unread = DEPTH * size_of(expected[0])
        memory = {
            "peak": peak,
            "final": _bytes_in(files),
            "allowed": actors * (POOL_BYTES + unread),
        }
    return [row | {f"{name}, MiB": count / 2**20 for name, count in memory.items()}]


def _find_ring_files() -> list[Path]:
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:omnidist-rings" in os.readlink(path):
                found[path.stat().st_ino] = path
    assert found, "the messages are not in shared memory"
    return list(found.values())


def _bytes_in(files: list[Path]) -> int:
    return sum(path.stat().st_blocks for path in files) * 512


def time_trips_beside_unread(seconds: float) -> list[Row]:
    """Time a round trip of 1 MiB between ranks 0 and 1, whose messages rank 2 leaves unread."""
    rank, value = omnidist.get_rank(), torch.zeros(1 << 18)
    unread: dict[str, list[Any]] = {"nothing": [], "5 MB": [torch.zeros(1_250_000)]}
    unread |= {"128 floats": [1.0] * 128, "128 tensors of 1 KB": [torch.zeros(250)] * 128}
    times: dict[str, list[float]] = {name: [] for name in unread}
    rounds, end = 0, time.monotonic() + seconds

    def there_and_back() -> None:
        if rank == 0:
            omnidist.send(value, 1)
        omnidist.recv(1 - rank)
        if rank == 1:
            omnidist.send(value, 0)

    while (rounds := rounds + 1) <= FEWEST_ROUNDS or omnidist.dist_all(time.monotonic() < end):
        for name, messages in unread.items():
            if rank < 2:
                for message in messages:
                    omnidist.send(message, 2)
                times[name] += timeit.repeat(there_and_back, number=1, repeat=100)
            omnidist.barrier()  # Rank 2 waits here, and so reads nothing.
            for _ in range(2 * len(messages) * (rank == 2)):
                omnidist.recv()
            omnidist.barrier()
    medians = {name: statistics.median(each or [1]) for name, each in times.items()}
    return [
        {"unread": name, "µs": each * 1e6, "over none": each / medians["nothing"]}
        for name, each in medians.items()
    ]
