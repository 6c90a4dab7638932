"""Where letters lie until they are read. Senders are ranks of the job.

Filing a letter twice in a row is the same as once, so an interrupt neither loses nor doubles it.
"""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection

from omnidist.transport.p2p.envelope import Letter

Key = tuple[int | None, int | None]  # a sender and a tag; None is any
Receive = Callable[[Letter], None]


def box_number(*names: object) -> int:
    """Equal on all ranks for equal names."""
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest(), "little")


class Box(ABC):
    """It gets the letters that bear its number, for as long as it is open and somebody holds it."""

    def __init__(self, number: int):
        self.number = number

    @abstractmethod
    def file(self, letter: Letter) -> None: ...

    @abstractmethod
    def put_back(self, letter: Letter) -> None:
        """At the front, whether or not it has been taken."""

    @abstractmethod
    def empty(self) -> list[Letter]:
        """Take out all, and return those that have a cost."""


class Index(Box):
    """Finds the oldest letter by sender, tag, both or neither, in constant time."""

    posted: Collection[object] = ()  # whatever must see a letter before it can be found

    def __init__(self, number: int, unread: "Counter[int]"):
        super().__init__(number)
        self._unread = unread  # by sender, in all of this process's indexes
        # Every letter is in four lines. If it is not in this one, it has been taken.
        self.all: OrderedDict[int, Letter] = OrderedDict()
        self._lines: dict[Key, OrderedDict[int, Letter]] = {}

    def file(self, letter: Letter, first: bool = False) -> None:
        is_new = id(letter) not in self.all
        for line in (
            *[self._lines.setdefault(key, OrderedDict()) for key in _keys(letter)],
            self.all,
        ):
            line[id(letter)] = letter
            line.move_to_end(id(letter), last=not first)
        self._unread[letter[1]] += is_new

    def put_back(self, letter: Letter) -> None:
        self.file(letter, first=True)

    def find(self, src: int | None, tag: int | None) -> Letter | None:
        line = self.all if src is None and tag is None else self._lines.get((src, tag))
        return next(iter(line.values())) if line else None

    def remove(self, letter: Letter) -> None:
        del self.all[id(letter)]
        self._unread[letter[1]] -= 1
        for key in _keys(letter):
            del self._lines[key][id(letter)]
            if not self._lines[key]:
                del self._lines[key]

    def empty(self) -> list[Letter]:
        letters = list(self.all.values())
        for letter in letters:
            self.remove(letter)
        return letters


class Matcher(Index):
    """For MPI: a letter goes to the first posted receive that it matches, or else into the index.

    Nobody reports those that stay unread.
    """

    def __init__(self, number: int):
        super().__init__(number, Counter())
        self.posted: dict[Key, OrderedDict[Receive, int]] = {}  # each with its turn
        self._turns = itertools.count()
        self._latest: tuple[Letter, Key, Receive] | None = None

    def post(self, key: Key, receive: Receive) -> None:
        if letter := self.find(*key):
            self.remove(letter)
            receive(letter)
        else:
            self.posted.setdefault(key, OrderedDict())[receive] = next(self._turns)

    def withdraw(self, key: Key, receive: Receive) -> bool:
        """Whether it was still waiting."""
        if receive not in (line := self.posted.get(key, ())):
            return False
        if len(line) == 1:
            del self.posted[key]
        else:
            del self.posted[key][receive]
        return True

    def file(self, letter: Letter, first: bool = False) -> None:
        if not self._latest or self._latest[0] is not letter:
            _, src, tag, _, _ = letter
            keys = self.posted.keys() & ((src, tag), (src, None), (None, tag), (None, None))
            if not keys:
                return super().file(letter, first)
            key = keys.pop() if len(keys) == 1 else min(keys, key=self._first_turn)
            self._latest = letter, key, next(iter(self.posted[key]))
        _, key, receive = self._latest
        self.withdraw(key, receive)
        receive(letter)

    def _first_turn(self, key: Key) -> int:
        return next(iter(self.posted[key].values()))


class Tray(Box):
    """Lines up each sender's items, which have tags from 0 up. A letter with a negative tag is a
    note, which replaces that sender's last one of its tag."""

    def __init__(self, number: int):
        super().__init__(number)
        self.lines: OrderedDict[int, deque[Letter]] = OrderedDict()  # in turn
        self.notes: dict[tuple[int, int], Letter] = {}

    def file(self, letter: Letter) -> None:
        _, src, tag, _, _ = letter
        if tag < 0:
            self.notes[src, tag] = letter
        elif not (line := self.lines.get(src)):
            self.lines[src] = deque([letter])
        elif line[-1] is not letter:
            line.append(letter)

    def put_back(self, letter: Letter) -> None:
        line = self.lines.setdefault(letter[1], deque())
        if not line or line[0] is not letter:
            line.appendleft(letter)

    def empty(self) -> list[Letter]:
        self.lines.clear()
        self.notes.clear()
        return []


def _keys(letter: Letter) -> list[Key]:
    _, src, tag, _, _ = letter
    return [(src, tag), (src, None), (None, tag)]
