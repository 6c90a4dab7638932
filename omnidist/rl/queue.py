"""Implements `Queue`, which carries items from any number of actors to one learner."""

import queue
import threading
from collections.abc import Iterator
from functools import partial
from time import monotonic
from typing import Any

from omnidist.arrays.codec import Encoded, decode_envelope, encode_value
from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.calls.p2p_call import P2PCall, check_timeout, count_sent_bytes
from omnidist.errors import OmnidistError, name_ranks, warn
from omnidist.rl.endpoint import CLOSED, Endpoint
from omnidist.runtime.p2p_context import LostPeers, P2PContext
from omnidist.runtime.process import process
from omnidist.system.arguments import check_int
from omnidist.transport.p2p.envelope import Envelope

_ACKNOWLEDGEMENT = -2  # the tag of a control message with the number of the latest item taken
_EMPTY, _ENDED = object(), object()


class Queue(Endpoint):
    """Carries values from any rank to rank `dst`, such as rollouts from actors to a learner.

    Every rank must create it, but its methods are not collectives. Each sender may have `depth`
    unread items, so an item waits for at most about `depth * senders` calls of `get`. `dst` may
    iterate over the queue: the loop ends once every other rank has closed the queue or finished.
    The queue always uses the group that created it. Leaving `with queue:` closes it. On two ranks:

    >>> with Queue(dst=0) as rollouts:
    ...     if get_rank() == 0:
    ...         assert list(rollouts) == ["first", "second"]
    ...     else:
    ...         assert rollouts.put("first") and rollouts.put("second")
    """

    @eager
    def __init__(self, dst: int = 0, depth: int = 2):
        with Call("Queue") as call:
            self._depth = check_int("depth", depth, 1)
            call.options = f"depth={self._depth}"
            self._open(call, call.check_rank("dst", dst))
            call.all_gather()
        self._put_count, self._is_feeding = 0, False
        self._taken: dict[int, int] = {}  # by sender: the number of its latest item taken
        self._taken_earlier: dict[int, int] = {}  # as of the last check for silent senders
        self._next_check = monotonic() + call.group.settings.stall_warning
        self._named_senders: set[int] = set()
        self._lock = threading.RLock()

    def put(self, value: object) -> bool:
        """Copy any picklable `value` into the queue, and return True. Any rank may call it.

        A rank other than `dst` waits while `depth` of its items are unread. Once `dst` or this rank
        has closed the queue, or `dst` has finished, `put` adds nothing and returns False.
        """
        return _PUT.run(self._p2p, self, value)

    def get(self, timeout: float | None = None) -> Any:
        """Return the next item, taking from the senders in turn. Only `dst` may call it.

        Raises `queue.Empty` after `timeout` seconds, and `EOFError` once no more items can come. If
        it would have to wait, and a sender has failed, it raises `PeerLostError`.
        """
        value = _GET.run(self._p2p, self, timeout)
        if value is _EMPTY:
            raise queue.Empty(f"no item has come in {timeout} s")
        if value is _ENDED:
            why = "is closed" if self._is_closed else "is empty, and no other rank is left to put"
            raise EOFError(f"the queue {why}")
        return value

    def __iter__(self) -> Iterator[Any]:
        while (value := _GET.run(self._p2p, self, None)) is not _ENDED:
            yield value

    def close(self) -> None:
        """Close this rank's end of the queue, without waiting for other ranks.

        On `dst`, unread items are dropped, and every later `put` returns False. On another rank, it
        tells `dst` that this rank will put no more; its earlier items are still delivered. During
        an exception, `dst` is told only once this rank has recovered, and makes another call.
        Closing again does nothing.
        """
        with self._lock:  # No item may follow the CLOSED message.
            self._close()
        if self._is_feeding:
            self._report_feeding(False)

    def _try_to_put(self, encoded: Encoded) -> bool | None:
        """Return True if the item was sent, False if it never can be, and None to wait for room."""
        p2p, root, control_messages = self._p2p, self._root, self._mailbox.control_messages
        lost = p2p.lost_peers(root)
        p2p.router.make_progress()
        with self._lock:
            if self._is_closed or (root, CLOSED) in control_messages:
                return False
            if lost:
                p2p.raise_for_failures("put", lost)
                return False
            acknowledgement = control_messages.get((root, _ACKNOWLEDGEMENT))
            taken = int(acknowledgement[4][0]) if acknowledgement else 0
            if self._put_count - taken >= self._depth and not self._is_root:
                return None
            number = self._put_count + 1
            p2p.router.links[root].send(
                root, self._mailbox.id, number, False, encoded[0][0], encoded[0][1:]
            )
            self._put_count = number
            return True

    def _acknowledge(self, sender: int, number: int) -> None:
        with self._lock:  # The acknowledged number must never go down, even if threads race.
            self._taken[sender] = number = max(number, self._taken.get(sender, 0))
            self._send_control(sender, _ACKNOWLEDGEMENT, b"%d" % number)

    def _on_lost_senders(self, lost: LostPeers) -> bool | None:
        """Raise if a sender has failed. Return False if no more items can come, else None."""
        if self._is_closed:
            return False
        if not (lost or self._mailbox.control_messages or self._p2p.group.size == 1):
            return None
        closed = self._closed_ranks()
        self._p2p.raise_for_failures("get", lost, closed)
        # Since our last try, another thread may have enqueued an item and then a CLOSED message.
        is_over = len({*closed, *lost}) == self._p2p.group.size - 1 and not self._mailbox.queues
        return False if is_over else None

    def _warn_of_silent_senders(self) -> None:
        """Name the open senders that have put nothing since the last call, while others have."""
        p2p, period = self._p2p, self._p2p.group.settings.stall_warning
        earlier, self._taken_earlier = self._taken_earlier, dict(self._taken)
        self._next_check = monotonic() + period
        p2p.router.make_progress()
        silent = {r for r in p2p.group.other_world_ranks if self._taken.get(r) == earlier.get(r)}
        silent -= {*self._mailbox.queues, *self._closed_ranks(), *self._named_senders}
        if silent and (silent := silent - p2p.lost_peers(None).keys()):
            self._named_senders |= silent
            text = (
                f"{name_ranks(silent)} put nothing in rank {self._root}'s queue for {period:g} s, "
                "while others did. A rank that will put no more should close the queue."
            )
            warn("\n".join([text, *p2p.detector.describe(sorted(silent))]))

    def _report_feeding(self, is_feeding: bool) -> None:
        """Tell the supervisor that this rank starts or stops putting items, for `SilentRanks`."""
        self._is_feeding = is_feeding
        if not self._is_root:
            feeds = {self._mailbox.id: self._root if is_feeding else None}
            if process.supervisor_link.report(feeds=feeds):
                seconds = min(self._p2p.group.settings.timeout / 4, 10)
                process.supervisor_link.keep_reporting_calls(lambda: process.calls, seconds)


def _put(p2p: P2PContext, arguments: tuple[Queue, object]) -> bool:
    self, value = arguments
    encoded = encode_value(value)
    is_queued = self._try_to_put(encoded)
    if is_queued is None:
        is_queued = p2p.wait("put", partial(self._try_to_put, encoded), self._root)
    if is_queued is not self._is_feeding:
        self._report_feeding(bool(is_queued))
    if is_queued and process.call_observers:
        count_sent_bytes(encoded[0][0], encoded[0][1:])
    return bool(is_queued)


def _get(p2p: P2PContext, arguments: tuple[Queue, Any]) -> Any:
    self, timeout = arguments
    if not self._is_root:
        raise OmnidistError(
            f"Only rank {self._root} can take items from this Queue{p2p.group.in_group_phrase}, "
            f"not rank {p2p.group.world_rank}. Give each learner a queue of its own."
        )
    if timeout is not None:
        timeout = check_timeout(timeout)
    in_flight: list[Envelope] = []
    router, mailbox, others = p2p.router, self._mailbox, p2p.group.size - 1
    try:
        if not router.take_round_robin(mailbox, others, in_flight):
            try_once = partial(router.take_round_robin, mailbox, others, in_flight)
            found = p2p.wait(
                "get", try_once, None, self._on_lost_senders, timeout, self._closed_ranks
            )
            if found is None:
                return _EMPTY
            if not found:
                return _ENDED
        _, sender, number, _, _ = in_flight[0]
        if sender != self._root:
            self._acknowledge(sender, number)
            if monotonic() > self._next_check:
                self._warn_of_silent_senders()
        return decode_envelope(in_flight)
    except BaseException:
        if in_flight:
            router.put_back(mailbox, in_flight[0])
        raise


_PUT = P2PCall("put", _put)
_GET = P2PCall("get", _get, ("timeout",))
