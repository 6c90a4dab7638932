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
from stress.soak_common import LONGEST, TEAMS, WrongValue, dawdle, regroup
from support.usage import usage

WARM = 4 << 20  # bytes of shared memory that a sender may keep
KEPT = 16 << 20  # bytes of private memory that a rank may
HEADERS = 1 << 20
TAGS = (0, 0, 1, 2, 7, 2**20)


class Letter(NamedTuple):
    """All that is needed to make a value, on the sender, and again on the receiver."""

    tag: int
    form: int
    start: int
    length: int

    @classmethod
    def draw(cls, dice):
        longest = dice.choices((40, 4000, 100_000, LONGEST), (700, 290, 9, 0.5))[0]
        tag, form = dice.choice(TAGS), dice.randrange(len(FORMS))
        return cls(tag, form, dice.randrange(LONGEST), dice.randint(0, longest))

    def value(self, table):
        return FORMS[self.form](table[self.start : self.start + self.length], self.start)


FORMS = [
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


def insist(is_right, *about):
    if not is_right:
        raise WrongValue(*about)


class Post:
    """One round's messages in the current group. Every member throws every member's dice."""

    def __init__(self, table, dice, count):
        rank, size = omnidist.get_rank(), omnidist.world_size()
        self.table, self.outgoing, self.expected = table, collections.deque(), {}
        for _ in range(count):
            src, dst, letter = dice.randrange(size), dice.randrange(size), Letter.draw(dice)
            if src == rank:
                self.outgoing.append((dst, letter))
            if dst == rank:
                self.expected.setdefault(src, []).append(letter)

    def send(self):
        dst, letter = self.outgoing.popleft()
        omnidist.send(value := letter.value(self.table), dst, letter.tag)
        if isinstance(value, torch.Tensor | np.ndarray):
            value[:] = 0.5  # It has been copied.

    def receive(self, own_dice, timeout=None):
        """By a pattern that some message matches. It must give its sender's oldest that does."""
        src = own_dice.choice(list(self.expected))
        tag = own_dice.choice((None, own_dice.choice(self.expected[src]).tag))
        src = own_dice.choice((None, src))
        message = omnidist.recv(src, tag, timeout=timeout)
        if message is None and timeout is not None:
            return 0
        letters = self.expected.get(message.src, [])
        letter = next((each for each in letters if tag in (None, each.tag)), None)
        insist(letter and src in (None, message.src), "unexpected", message, src, tag)
        is_right = message.tag == letter.tag and is_same(message.value, letter.value(self.table))
        insist(is_right, message, letter)
        letters.remove(letter)
        if not letters:
            del self.expected[message.src]
        return 1


def exchange(table, groups, own_dice):
    """Messages are under way in all groups at once. Returns how many this rank has received."""
    posts, received = [], 0
    for group, dice in groups:
        with group:
            posts.append((group, Post(table, dice, dice.choice((0, 3, 30, 200)))))
    # A rank waits only once it has sent all. Until then it sometimes looks.
    while sending := [each for each in posts if each[1].outgoing]:
        group, post = own_dice.choice(sending)
        with group:
            post.send()
            if post.expected and own_dice.random() < 0.4:
                received += post.receive(own_dice, own_dice.choices((0, 1e-4), (20, 1))[0])
        dawdle(own_dice)
    for group, dice in groups:
        if dice.random() < 0.2:  # Unread messages do not pair with these.
            with group:
                received += dice.choice((queue_items, versions, collective))(table, dice, own_dice)
    while waiting := [each for each in posts if each[1].expected]:
        group, post = own_dice.choice(waiting)
        with group:
            received += post.receive(own_dice)
        dawdle(own_dice)
    omnidist.barrier()
    for group, _ in groups:
        with group:
            insist(omnidist.recv(None, None, timeout=0) is None, "a message is doubled")
    omnidist.barrier()
    return received


def collective(table, dice, own_dice):
    insist(omnidist.dist_sum(1) == omnidist.world_size(), "a wrong sum")
    return 0


def queue_items(table, dice, own_dice):
    """A queue's whole life. Sometimes the learner leaves early, with items unread."""
    rank, size = omnidist.get_rank(), omnidist.world_size()
    dst, depth = dice.randrange(size), dice.choice((1, 2, 2, 5))
    items = [[Letter.draw(dice) for _ in range(dice.randrange(30))] for _ in range(size)]
    limit = dice.choice((None, None, None, dice.randint(1, 20)))
    got = [0] * size
    with omnidist.Queue(dst, depth) as queue:
        for letter in items[rank]:
            if not queue.put((rank, letter.value(table))):
                insist(limit, "put gave False on an open queue")
                break
            dawdle(own_dice)
        if rank == dst:
            for src, value in queue:
                insist(got[src] < len(items[src]), "an item is doubled")
                letter = items[src][got[src]]
                insist(is_same(value, letter.value(table)), value, letter)
                got[src] += 1
                if sum(got) == limit:
                    break
                dawdle(own_dice)
            else:
                insist(got == list(map(len, items)), "items are lost", got)
    return sum(got)


def versions(table, dice, own_dice):
    """Each version is another stretch of the table, so a mixture of two would show."""
    src, first = dice.randrange(omnidist.world_size()), dice.choice((0, 500))
    last, length = first + dice.randrange(30), max(1, Letter.draw(dice).length - 600)
    cut = dice.randint(0, length)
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
                insist(params.publish({"of": seen}) == seen, "a wrong number", seen)
            else:
                at_least = own_dice.choice((None, seen + 1, own_dice.randint(seen, last)))
                version = params.refresh(at_least)
                insist((at_least or seen) <= version <= last, version, at_least, seen)
                insist(version == first or params.extra == {"of": version}, params.extra, version)
                seen = version
            insist(params.version == seen, params.version, seen)
            insist(torch.equal(torch.cat(target), state(seen)), "a version is torn", seen)
            dawdle(own_dice)
    return 0


def shared_bytes():
    """In the files of messages and of parameters that this rank holds open."""
    sizes = {}
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path).startswith(("/memfd:omnidist-mail", "/memfd:omnidist-params")):
                status = path.stat()
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def allocated_bytes():
    """By malloc, and about so many by Python's own allocator."""

    class Info(ctypes.Structure):
        _fields_ = [("fields", ctypes.c_size_t * 10)]

    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Info
    fields = ask().fields
    return fields[4] + fields[7] + 64 * sys.getallocatedblocks()  # mapped, and in the heaps


def soak(seed, messages):
    """On every rank, until all together have received that many.

    Returns its usage, shared bytes and allocated bytes, after a fifth of them and at the end.
    """
    dice, own_dice = random.Random(seed), random.Random(f"{seed} {omnidist.get_rank()}")
    table = np.random.default_rng(seed).integers(-1000, 1000, 2 * LONGEST).astype(np.float32)
    world, teams, usages, shared, total = (omnidist.everyone(), dice), [], [], [], 0
    allocated = []
    for goal in (messages // 5, messages):
        while total < goal:
            if len(teams) == TEAMS and dice.random() < 0.3:
                teams.pop(0)[0].close() if own_dice.random() < 0.5 else teams.pop(0)
            if len(teams) < TEAMS:
                teams.append((regroup(dice), random.Random(dice.random())))
            total += int(omnidist.dist_sum(exchange(table, [world, *teams], own_dice)))
        teams = []
        omnidist.split(0).close()
        omnidist.barrier()
        with omnidist.alone():  # This takes the place of whatever buffers are kept for reuse.
            omnidist.send(np.ones(KEPT, np.uint8), 0)
            omnidist.recv()
        time.sleep(0.2)  # A request to the store has a thread of its own.
        usages.append(usage())
        allocated.append(allocated_bytes())
        shared.append(shared_bytes())
        omnidist.barrier()
    return usages, shared, allocated
