"""The messages of soak.py: `send` and `recv`, queues and published parameters."""

import collections
import contextlib
import ctypes
import os
import random
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import omnidist
from stress.soak_common import LONGEST, TEAMS, WrongValue, maybe_sleep, regroup
from support.usage import usage

POOL_BYTES = 8 << 20  # the size of a sender's buffer pool in shared memory
KEPT = 16 << 20  # bytes of private memory that a rank may keep for reuse
HEADERS = 1 << 20
TAGS = (0, 0, 1, 2, 7, 2**20)


class MessageSpec(NamedTuple):
    """All that is needed to make a value, on the sender, and again on the receiver."""

    tag: int
    builder: int
    start: int
    length: int

    @classmethod
    def draw(cls, rng):
        longest = rng.choices((40, 4000, 100_000, LONGEST), (700, 290, 9, 0.5))[0]
        tag, builder = rng.choice(TAGS), rng.randrange(len(BUILDERS))
        return cls(tag, builder, rng.randrange(LONGEST), rng.randint(0, longest))

    def value(self, table):
        return BUILDERS[self.builder](table[self.start : self.start + self.length], self.start)


BUILDERS = [
    lambda row, number: torch.tensor(row),
    lambda row, number: row.copy(),
    lambda row, number: (number, row.tobytes()),
    lambda row, number: [number, torch.from_numpy(row)[::3], row.astype(np.int16)],
    lambda row, number: {"obs": torch.tensor(row), "done": torch.from_numpy(row > 0), "at": number},
]


def is_same(got, expected):
    if type(got) is not type(expected):
        return False
    if isinstance(got, torch.Tensor | np.ndarray):
        return got.dtype == expected.dtype and np.array_equal(got, expected)
    if isinstance(got, dict):
        return is_same(list(got.items()), list(expected.items()))
    if isinstance(got, list | tuple):
        return len(got) == len(expected) and all(map(is_same, got, expected))
    return got == expected


def require_true(is_right, *about):
    if not is_right:
        raise WrongValue(*about)


class MessageRound:
    """One round's messages in the current group. Every member draws all of them, from one seed."""

    def __init__(self, table, rng, count):
        rank, size = omnidist.get_rank(), omnidist.world_size()
        self.table, self.outgoing, self.expected = table, collections.deque(), {}
        for _ in range(count):
            src, dst, spec = rng.randrange(size), rng.randrange(size), MessageSpec.draw(rng)
            if src == rank:
                self.outgoing.append((dst, spec))
            if dst == rank:
                self.expected.setdefault(src, []).append(spec)

    def send(self):
        dst, spec = self.outgoing.popleft()
        omnidist.send(value := spec.value(self.table), dst, spec.tag)
        if isinstance(value, torch.Tensor | np.ndarray):
            value[:] = 0.5  # It has been copied.

    def receive(self, own_rng, timeout=None):
        """Receive by a source and tag that match something, and expect the oldest match."""
        src = own_rng.choice(list(self.expected))
        tag = own_rng.choice((None, own_rng.choice(self.expected[src]).tag))
        src = own_rng.choice((None, src))
        message = omnidist.recv(src, tag, timeout=timeout)
        if message is None and timeout is not None:
            return 0
        specs = self.expected.get(message.src, [])
        spec = next((each for each in specs if tag in (None, each.tag)), None)
        require_true(spec and src in (None, message.src), "unexpected", message, src, tag)
        is_right = message.tag == spec.tag and is_same(message.value, spec.value(self.table))
        require_true(is_right, message, spec)
        specs.remove(spec)
        if not specs:
            del self.expected[message.src]
        return 1


def exchange(table, groups, own_rng):
    """Exchange messages in all groups at once, and return how many this rank has received."""
    rounds, received = [], 0
    for group, rng in groups:
        with group:
            rounds.append((group, MessageRound(table, rng, rng.choice((0, 3, 30, 200)))))
    # A rank blocks only after it has sent everything. Until then it sometimes polls.
    while sending := [each for each in rounds if each[1].outgoing]:
        group, messages = own_rng.choice(sending)
        with group:
            messages.send()
            if messages.expected and own_rng.random() < 0.4:
                received += messages.receive(own_rng, own_rng.choices((0, 1e-4), (20, 1))[0])
        maybe_sleep(own_rng)
    for group, rng in groups:
        if rng.random() < 0.2:  # Unread messages must not disturb these calls.
            with group:
                received += rng.choice((queue_items, versions, collective))(table, rng, own_rng)
    while waiting := [each for each in rounds if each[1].expected]:
        group, messages = own_rng.choice(waiting)
        with group:
            received += messages.receive(own_rng)
        maybe_sleep(own_rng)
    omnidist.barrier()
    for group, _ in groups:
        with group:
            require_true(omnidist.recv(None, None, timeout=0) is None, "a message is doubled")
    omnidist.barrier()
    return received


def collective(table, rng, own_rng):
    require_true(omnidist.dist_sum(1) == omnidist.world_size(), "a wrong sum")
    return 0


def queue_items(table, rng, own_rng):
    """Open, use and close a queue. Sometimes the learner closes it early, with items unread."""
    rank, size = omnidist.get_rank(), omnidist.world_size()
    dst, depth = rng.randrange(size), rng.choice((1, 2, 2, 5))
    items = [[MessageSpec.draw(rng) for _ in range(rng.randrange(30))] for _ in range(size)]
    limit = rng.choice((None, None, None, rng.randint(1, 20)))
    got = [0] * size
    with omnidist.Queue(dst, depth) as queue:
        for spec in items[rank]:
            if not queue.put((rank, spec.value(table))):
                require_true(limit, "put gave False on an open queue")
                break
            maybe_sleep(own_rng)
        if rank == dst:
            for src, value in queue:
                require_true(got[src] < len(items[src]), "an item is doubled")
                spec = items[src][got[src]]
                require_true(is_same(value, spec.value(table)), value, spec)
                got[src] += 1
                if sum(got) == limit:
                    break
                maybe_sleep(own_rng)
            else:
                require_true(got == list(map(len, items)), "items are lost", got)
    return sum(got)


def versions(table, rng, own_rng):
    """Publish and refresh. Each version is another slice of the table, so a mixture would show."""
    src, first = rng.randrange(omnidist.world_size()), rng.choice((0, 500))
    last, length = first + rng.randrange(30), max(1, MessageSpec.draw(rng).length - 600)
    cut = rng.randint(0, length)
    target = [torch.zeros(cut), torch.zeros(length - cut)]

    def state(version):
        return torch.from_numpy(table[version : version + length])

    def become(version):
        for tensor, part in zip(target, state(version).split([cut, length - cut]), strict=True):
            tensor.copy_(part)

    if is_src := omnidist.get_rank() == src:
        become(first)
    with omnidist.PublishedParams(target, src, first if is_src else 0) as params:
        seen = first
        while params.version < last:
            if is_src:
                become(seen := seen + 1)
                require_true(params.publish({"of": seen}) == seen, "a wrong number", seen)
            else:
                at_least = own_rng.choice((None, seen + 1, own_rng.randint(seen, last)))
                version = params.refresh(at_least)
                require_true((at_least or seen) <= version <= last, version, at_least, seen)
                require_true(
                    version == first or params.extra == {"of": version}, params.extra, version
                )
                seen = version
            require_true(params.version == seen, params.version, seen)
            require_true(torch.equal(torch.cat(target), state(seen)), "a version is torn", seen)
            maybe_sleep(own_rng)
    return 0


def shared_bytes():
    """Return the size of the shared files, of messages and parameters, that this rank has open."""
    sizes = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path).startswith(("/memfd:omnidist-rings", "/memfd:omnidist-params")):
                status = path.stat()
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def allocated_bytes():
    """Return the bytes that malloc has allocated, plus an estimate for Python's own allocator."""

    class Info(ctypes.Structure):
        _fields_ = [("fields", ctypes.c_size_t * 10)]

    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Info
    fields = ask().fields
    return fields[4] + fields[7] + 64 * sys.getallocatedblocks()  # mapped, and in the heaps


def soak(seed, messages):
    """Run on every rank, until the ranks together have received `messages` messages.

    Return the rank's resource usage, shared bytes and allocated bytes, after a fifth of the
    messages and at the end.
    """
    rng, own_rng = random.Random(seed), random.Random(f"{seed} {omnidist.get_rank()}")
    table = np.random.default_rng(seed).integers(-1000, 1000, 2 * LONGEST).astype(np.float32)
    world, teams, usages, shared, total = (omnidist.everyone(), rng), [], [], [], 0
    allocated = []
    for goal in (messages // 5, messages):
        while total < goal:
            if len(teams) == TEAMS and rng.random() < 0.3:
                teams.pop(0)[0].close() if own_rng.random() < 0.5 else teams.pop(0)
            if len(teams) < TEAMS:
                teams.append((regroup(rng), random.Random(rng.random())))
            total += int(omnidist.dist_sum(exchange(table, [world, *teams], own_rng)))
        teams = []
        omnidist.split(0).close()
        omnidist.barrier()
        with omnidist.alone():  # This message displaces any buffers that are kept for reuse.
            omnidist.send(np.ones(KEPT, np.uint8), 0)
            omnidist.recv()
        time.sleep(0.2)  # A request to the store has a thread of its own.
        usages.append(usage())
        allocated.append(allocated_bytes())
        shared.append(shared_bytes())
        omnidist.barrier()
    return usages, shared, allocated
