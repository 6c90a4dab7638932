"""Where letters lie until they are read. Senders are ranks of the job.

Filing a letter twice in a row is the same as once, so an interrupt neither loses nor doubles it.
"""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection

from omnidist.transport.p2p.envelope import Envelope

MatchKey = tuple[int | None, int | None]  # a sender and a tag; None is any
OnMatch = Callable[[Envelope], None]


def make_mailbox_id(*names: object) -> int:
    """Equal on all ranks for equal names."""
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest(), "little")


class Mailbox(ABC):
    """It gets the letters that bear its number, for as long as it is open and somebody holds it."""

    def __init__(self, id: int):
        self.id = id

    @abstractmethod
    def enqueue(self, envelope: Envelope) -> None: ...

    @abstractmethod
    def put_back(self, envelope: Envelope) -> None:
        """At the front, whether or not it has been taken."""

    @abstractmethod
    def drain(self) -> list[Envelope]:
        """Take out all, and return those that have a cost."""


class TagMailbox(Mailbox):
    """Finds the oldest letter by sender, tag, both or neither, in constant time."""

    posted_receives: Collection[object] = ()  # whatever must see a letter before it can be found

    def __init__(self, id: int, unread: "Counter[int]"):
        super().__init__(id)
        self._unread = unread  # by sender, in all of this process's indexes
        # Every letter is in four lines. If it is not in this one, it has been taken.
        self.envelopes: OrderedDict[int, Envelope] = OrderedDict()
        self._by_key: dict[MatchKey, OrderedDict[int, Envelope]] = {}

    def enqueue(self, envelope: Envelope, at_front: bool = False) -> None:
        is_new = id(envelope) not in self.envelopes
        for queue in (
            *[self._by_key.setdefault(key, OrderedDict()) for key in _match_keys(envelope)],
            self.envelopes,
        ):
            queue[id(envelope)] = envelope
            queue.move_to_end(id(envelope), last=not at_front)
        self._unread[envelope[1]] += is_new

    def put_back(self, envelope: Envelope) -> None:
        self.enqueue(envelope, at_front=True)

    def find(self, src: int | None, tag: int | None) -> Envelope | None:
        queue = self.envelopes if src is None and tag is None else self._by_key.get((src, tag))
        return next(iter(queue.values())) if queue else None

    def remove(self, envelope: Envelope) -> None:
        del self.envelopes[id(envelope)]
        self._unread[envelope[1]] -= 1
        for key in _match_keys(envelope):
            del self._by_key[key][id(envelope)]
            if not self._by_key[key]:
                del self._by_key[key]

    def drain(self) -> list[Envelope]:
        envelopes = list(self.envelopes.values())
        for envelope in envelopes:
            self.remove(envelope)
        return envelopes


class MatchingMailbox(TagMailbox):
    """For MPI: a letter goes to the first posted receive that it matches, or else into the index.

    Nobody reports those that stay unread.
    """

    def __init__(self, id: int):
        super().__init__(id, Counter())
        self.posted_receives: dict[MatchKey, OrderedDict[OnMatch, int]] = {}  # each with its turn
        self._posting_order = itertools.count()
        self._latest_match: tuple[Envelope, MatchKey, OnMatch] | None = None

    def post_receive(self, key: MatchKey, receive: OnMatch) -> None:
        if envelope := self.find(*key):
            self.remove(envelope)
            receive(envelope)
        else:
            self.posted_receives.setdefault(key, OrderedDict())[receive] = next(self._posting_order)

    def cancel_receive(self, key: MatchKey, receive: OnMatch) -> bool:
        """Whether it was still waiting."""
        if receive not in (queue := self.posted_receives.get(key, ())):
            return False
        if len(queue) == 1:
            del self.posted_receives[key]
        else:
            del self.posted_receives[key][receive]
        return True

    def enqueue(self, envelope: Envelope, at_front: bool = False) -> None:
        if not self._latest_match or self._latest_match[0] is not envelope:
            _, src, tag, _, _ = envelope
            keys = self.posted_receives.keys() & (
                (src, tag),
                (src, None),
                (None, tag),
                (None, None),
            )
            if not keys:
                return super().enqueue(envelope, at_front)
            key = keys.pop() if len(keys) == 1 else min(keys, key=self._oldest_posting)
            self._latest_match = envelope, key, next(iter(self.posted_receives[key]))
        _, key, receive = self._latest_match
        self.cancel_receive(key, receive)
        receive(envelope)

    def _oldest_posting(self, key: MatchKey) -> int:
        return next(iter(self.posted_receives[key].values()))


class RoundRobinMailbox(Mailbox):
    """Lines up each sender's items, which have tags from 0 up. A letter with a negative tag is a
    note, which replaces that sender's last one of its tag."""

    def __init__(self, id: int):
        super().__init__(id)
        self.queues: OrderedDict[int, deque[Envelope]] = OrderedDict()  # in turn
        self.control_messages: dict[tuple[int, int], Envelope] = {}

    def enqueue(self, envelope: Envelope) -> None:
        _, src, tag, _, _ = envelope
        if tag < 0:
            self.control_messages[src, tag] = envelope
        elif not (queue := self.queues.get(src)):
            self.queues[src] = deque([envelope])
        elif queue[-1] is not envelope:
            queue.append(envelope)

    def put_back(self, envelope: Envelope) -> None:
        queue = self.queues.setdefault(envelope[1], deque())
        if not queue or queue[0] is not envelope:
            queue.appendleft(envelope)

    def drain(self) -> list[Envelope]:
        self.queues.clear()
        self.control_messages.clear()
        return []


def _match_keys(envelope: Envelope) -> list[MatchKey]:
    _, src, tag, _, _ = envelope
    return [(src, tag), (src, None), (None, tag)]
