"""Defines the mailboxes, which hold the envelopes that have arrived until they are read.

Enqueuing an envelope twice in a row has the same effect as once. So a caller that was interrupted
can repeat the call, and the envelope is neither lost nor duplicated.
"""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection

from omnidist.transport.p2p.envelope import Envelope

MatchKey = tuple[int | None, int | None]  # a sender and a tag; None matches any
OnMatch = Callable[[Envelope], None]


def make_mailbox_id(*names: object) -> int:
    """Return a 64-bit id that is the same on all ranks for the same names."""
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest(), "little")


class Mailbox(ABC):
    """Gets the envelopes addressed to its id, until it is closed or garbage-collected."""

    def __init__(self, id: int):
        self.id = id

    @abstractmethod
    def enqueue(self, envelope: Envelope) -> None: ...

    @abstractmethod
    def put_back(self, envelope: Envelope) -> None:
        """Put the envelope at the front, whether or not it has been removed yet."""

    @abstractmethod
    def drain(self) -> list[Envelope]:
        """Remove all envelopes, and return those that count against the backlog."""


class TagMailbox(Mailbox):
    """Finds the oldest envelope by sender, tag, both or neither, in constant time."""

    posted_receives: Collection[object] = ()  # waiting receives; see `MatchingMailbox`

    def __init__(self, id: int, unread: "Counter[int]"):
        super().__init__(id)
        self._unread = unread  # unread envelopes by sender, shared with other mailboxes
        # The unread envelopes. Each is in three queues of `_by_key` too, but only this one decides.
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
    """Gives each envelope to the first posted receive that it matches, or else keeps it.

    The warning at exit about unread messages does not count the envelopes in this mailbox.
    """

    def __init__(self, id: int):
        super().__init__(id, Counter())
        self.posted_receives: dict[MatchKey, OrderedDict[OnMatch, int]] = {}  # with posting order
        self._posting_order = itertools.count()
        self._latest_match: tuple[Envelope, MatchKey, OnMatch] | None = None

    def post_receive(self, key: MatchKey, receive: OnMatch) -> None:
        """Call `receive` with the oldest envelope that matches, now or when one arrives."""
        if envelope := self.find(*key):
            self.remove(envelope)
            receive(envelope)
        else:
            self.posted_receives.setdefault(key, OrderedDict())[receive] = next(self._posting_order)

    def cancel_receive(self, key: MatchKey, receive: OnMatch) -> bool:
        """Withdraw a posted receive, and return whether it was still waiting."""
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
            matching = (src, tag), (src, None), (None, tag), (None, None)
            keys = self.posted_receives.keys() & matching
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
    """Keeps a queue of items for each sender, so that the senders can be served in turn.

    Items have tags from 0 up. An envelope with a negative tag is a control message, which replaces
    the last one with the same sender and tag.
    """

    def __init__(self, id: int):
        super().__init__(id)
        self.queues: OrderedDict[int, deque[Envelope]] = OrderedDict()  # by sender, in turn order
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
