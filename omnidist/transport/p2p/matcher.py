"""Matches envelopes with receives, as MPI does, and holds back a sender that is far ahead.

An envelope is one message with its address: a mailbox id, its source and a tag. The C extension has
classes of the same names, which also use shared memory. These are for platforms without it.

Flow control is by acknowledgements, which are empty envelopes. A sender that asks for one gets it
when its envelope is taken. Other envelopes count towards its backlog until they are taken or
dropped, which it learns from the `credit` of any envelope that comes back. Envelopes with a
negative tag are control messages, and do not count.
"""

import itertools
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from omnidist.native import prefer_native
from omnidist.transport.payload import Buffers, Payload, copy_payload, payload_length

BACKLOG_BYTES = 64 << 20  # of one sender at one receiver
ACKS = 0  # the mailbox id of acknowledgements. It is never open, so unwanted ones are dropped.
CREDIT_TAG = -1  # of an acknowledgement that only brings credit
_CREDIT_BYTES = 1 << 20  # After taking this much, a receiver sends its credit unasked.
_ENVELOPE_OVERHEAD, _BUFFER_OVERHEAD = 1536, 256  # the most that their Python objects take

Key = tuple[int, int | None, int | None]  # a mailbox id, a source and a tag; None matches any


@dataclass(eq=False)
class _Envelope:
    key: tuple[int, int, int]
    ack_tag: int
    cost: int
    buffers: Buffers
    is_queued: bool = False

    def patterns(self) -> list[Key]:
        mailbox_id, source, tag = self.key
        return [(mailbox_id, *each) for each in itertools.product((source, None), (tag, None))]


@prefer_native
class Request:
    """A receive. The message's bytes go to the span `target` if they fit, or else to `buffers`."""

    is_done = is_cancelled = False
    owner: Any = None  # for the caller's use
    buffers: Any = None  # once it is done, the message, unless that has gone to `target`
    length = 0  # of the message, in bytes

    def __init__(self, mailbox_id: int, source: int | None, tag: int | None, target: Any = None):
        self._key, self.mailbox_id, self.target = (mailbox_id, source, tag), mailbox_id, target
        self.source, self.tag = -1 if source is None else source, tag or 0  # until it is done
        self.capacity = target[1] if target else 0
        self._envelope: _Envelope | None = None


@prefer_native
class Matcher:
    """Holds the posted receives, and the envelopes that none of them has wanted.

    A match takes effect in statements without calls, which no signal handler can interrupt.
    """

    _send_elsewhere: Callable[[int, int, int, int, int, Payload], None]  # defined by `Router`
    has_posted_receives = False  # by `post`. If so, waits in collectives call `make_progress` too.

    def __init__(self, rank: int):
        self.open_ids: set[int] = set()  # Envelopes for other mailboxes are dropped.
        self.dropped, self.dropped_from = 0, set[int]()  # of those that count towards a backlog
        self._rank, self._ack_tags = rank, itertools.count(-2, -1)
        self._posted: dict[Request, None] = {}
        self._unexpected: dict[Key, OrderedDict[_Envelope, None]] = {}  # under all their patterns
        self._sent, self._credited, self._read, self._reported = (Counter[int]() for _ in range(4))
        self._lock = threading.RLock()
        self._sequence = self._changes = 0
        self._sleepers: list[threading.Lock] = []  # not a `Condition`, which Ctrl-C could corrupt

    def send(
        self, dst: int, mailbox_id: int, tag: int, payload: Payload, ack_from: int | None
    ) -> Request | None:
        """Send a copy of the payload, without waiting for a receive.

        If it has at least `ack_from` bytes, or the backlog is full, return a request that is done
        once the envelope has been taken. With `ack_from` None, never ask for that.
        """
        length, ack = payload_length(payload), None
        if ack_from is not None and (length >= ack_from or not self.has_room(dst)):
            self.wait(ack := Request(ACKS, dst, next(self._ack_tags)), 0)
        self._reported[dst] = credit = self._read[dst]
        self._send_elsewhere(dst, mailbox_id, tag, ack.tag if ack else 0, credit, payload)
        with self._lock:
            self._sent[dst] += 0 if ack else self._cost(dst, tag, payload)
        return ack

    def has_room(self, dst: int) -> bool:
        """Return whether this rank's backlog at `dst` may be below `BACKLOG_BYTES`."""
        # `dst` may have taken up to `_CREDIT_BYTES` more than it has reported.
        return self._sent[dst] - self._credited[dst] < BACKLOG_BYTES + _CREDIT_BYTES

    def deliver(
        self, source: int, mailbox_id: int, tag: int, ack_tag: int, credit: int, buffers: Buffers
    ) -> None:
        """Take in an envelope that has not come through shared memory."""
        self._credited[source] = max(credit, self._credited[source])
        cost = 0 if ack_tag else self._cost(source, tag, buffers)
        self._dispatch(_Envelope((mailbox_id, source, tag), ack_tag, cost, buffers), False)

    def post(self, request: Request) -> None:
        """Let the request take the oldest envelope that matches, now or when one arrives."""
        self.has_posted_receives = True
        self.wait(request, 0)

    def wait(self, request: Request, seconds: float, stays_posted: bool = True) -> bool:
        """Post the request if it is new, and return `is_done`. Only the C class waits `seconds`."""
        with self._lock:
            if not request.is_done:
                self._posted[request] = None
            taken = self._match(request)
            if not stays_posted:
                self._posted.pop(request, None)
        if taken:
            self._release(taken)
        return request.is_done

    def receive(self, request: Request, seconds: float) -> bool:
        """Do as `wait`, but leave the request unposted, so it takes nothing between two tries."""
        return self.wait(request, seconds, False)

    def find(self, mailbox_id: int, source: int | None, tag: int | None) -> Any:
        """Return the source, tag and length of the oldest match that has been taken in, or None."""
        with self._lock:
            found = self._oldest((mailbox_id, source, tag))
        return found and (*found.key[1:], payload_length(found.buffers))

    probe = find  # In the C class, this first takes in envelopes until one matches.

    def make_progress(self) -> None:
        """Take in all that has come through shared memory."""

    def cancel(self, request: Request) -> None:
        """Withdraw the request, unless it has found its envelope. It is then done and cancelled."""
        with self._lock:
            if request in self._posted:
                del self._posted[request]
                request.is_done = request.is_cancelled = True
        self.ring_doorbell(self._rank)

    def put_back(self, request: Request) -> None:
        """Withdraw the request. If it has found its envelope, leave that to the next receive."""
        self.cancel(request)
        if not request.is_cancelled and (envelope := request._envelope):
            request.is_cancelled = True
            self._dispatch(envelope, at_front=True)

    def drop_unread(self, mailbox_id: int) -> None:
        """Drop the envelopes that the mailbox keeps, and count them in `dropped`."""
        while True:
            with self._lock:
                if not (envelope := self._oldest((mailbox_id, None, None))):
                    return
                envelope.is_queued, envelope.ack_tag = False, 0
                if envelope.cost:
                    self.dropped += 1
                    self.dropped_from.add(envelope.key[1])
            self._release(envelope)

    def doorbell_sequence(self) -> int:
        """Return how often this rank's doorbell has rung, which it does for every arrival."""
        return self._sequence

    def ring_doorbell(self, rank: int) -> None:
        """Wake the threads of this rank, or of one that shares memory with it."""
        self._sequence += 1
        for sleeper in self._sleepers[:]:
            try:  # noqa: SIM105 (quicker)
                sleeper.release()
            except RuntimeError:
                pass

    def wait_for_doorbell(self, sequence: int, seconds: float, spin_first: bool) -> None:
        """Sleep until the doorbell has passed the sequence, or there is something to take in."""
        sleeper = threading.Lock()
        sleeper.acquire()
        try:
            self._sleepers.append(sleeper)
            if self._sequence == sequence:
                sleeper.acquire(timeout=seconds)
        finally:
            self._sleepers.remove(sleeper)

    def announce_change(self) -> None:
        """Increment `change_count`, and wake all ranks that share it."""
        self._changes += 1
        self.ring_doorbell(self._rank)

    def change_count(self) -> int:
        return self._changes

    def close(self) -> None:
        """Stop using shared memory, and forget all receives and envelopes."""
        self._posted, self._unexpected = {}, {}

    def _cost(self, peer: int, tag: int, payload: Payload) -> int:
        """Return the bytes that an unread envelope takes at most, with its Python objects."""
        if tag < 0 or peer == self._rank:
            return int(tag >= 0)  # A rank's own messages take no room, but count in `dropped`.
        return payload_length(payload) + _ENVELOPE_OVERHEAD + _BUFFER_OVERHEAD * len(payload)

    def _dispatch(self, envelope: _Envelope, at_front: bool) -> None:
        with self._lock:
            try:
                envelope.is_queued = True
                for pattern in (patterns := envelope.patterns()):
                    empty: OrderedDict[_Envelope, None] = OrderedDict()
                    queue = self._unexpected[pattern] if pattern in self._unexpected else empty  # noqa: SIM401
                    queue[envelope], self._unexpected[pattern] = None, queue
                    if at_front:
                        queue.move_to_end(envelope, last=False)
            except BaseException:  # An interrupted send must be absent under every pattern.
                envelope.is_queued = False
                raise
            first = next((each for each in list(self._posted) if each._key in patterns), None)
            taken = first and self._match(first)  # before a later receive can take the envelope
        if taken:
            self._release(taken)
        if envelope.key[0] not in self.open_ids:
            self.drop_unread(envelope.key[0])
        self.ring_doorbell(self._rank)

    def _oldest(self, key: Key) -> _Envelope | None:
        while queue := self._unexpected.get(key):
            for envelope in queue:  # not `next(iter(queue))`, which a handler could come between
                if envelope.is_queued:
                    return envelope
                self._unlist(envelope)
                break
        return None

    def _unlist(self, envelope: _Envelope) -> None:
        for pattern in envelope.patterns():
            queue = self._unexpected.get(pattern, OrderedDict())
            queue.pop(envelope, None)
            if not queue:
                self._unexpected.pop(pattern, None)

    def _match(self, request: Request) -> _Envelope | None:
        while not request.is_done and (envelope := self._oldest(request._key)):
            length = payload_length(buffers := envelope.buffers)
            if fits := request.target and length <= request.capacity:
                copy_payload(buffers, [request.target])
            if envelope.is_queued and not request.is_done:
                request.buffers, request.length = None if fits else buffers, length
                _, request.source, request.tag = envelope.key
                envelope.is_queued, request._envelope, request.is_done = False, envelope, True
                del self._posted[request]
                self._unlist(envelope)
                return envelope
        return None

    def _release(self, envelope: _Envelope) -> None:
        source = envelope.key[1]
        with self._lock:
            self._read[source] += envelope.cost
            envelope.cost = min(envelope.cost, 1)  # in case it is put back
        if envelope.ack_tag or self._read[source] - self._reported[source] >= _CREDIT_BYTES:
            self.send(source, ACKS, envelope.ack_tag or CREDIT_TAG, [], None)
