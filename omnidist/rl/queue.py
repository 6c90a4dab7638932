"""Implements `Queue`, which carries items from any number of actors to one learner."""

import queue
import threading
from collections import deque
from collections.abc import Iterator
from functools import partial
from time import monotonic
from typing import Any

from omnidist.arrays.codec import decode_message, encode_value
from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.calls.p2p_call import P2PCall, count_sent_bytes
from omnidist.errors import OmnidistError, name_ranks, warn
from omnidist.rl.endpoint import Endpoint
from omnidist.runtime.p2p_context import LostPeers, P2PContext
from omnidist.runtime.process import process
from omnidist.system.arguments import check_int, check_seconds
from omnidist.transport.p2p.matcher import Request
from omnidist.transport.payload import Payload

_ITEM = -2  # the tag of an item. Being negative, it does not count as an unread message.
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
            call.barrier()
        self._is_feeding = False
        self._unread: deque[Request] = deque()  # for the acknowledgements of this rank's items
        self._turns = call.group.ranks  # the senders, starting with the one whose turn it is
        self._active_senders: set[int] = set()  # since the last check for silent ones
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
            while self._unread and self._p2p.thread_local is process.thread_local:
                self._p2p.router.cancel(self._unread.pop())
        if self._is_feeding:
            self._report_feeding(False)

    def _try_to_put(self, payload: Payload) -> bool | None:
        """Return True if the item was sent, False if it never can be, and None to wait for room."""
        p2p, root, unread = self._p2p, self._root, self._unread
        lost = p2p.lost_peers(root)
        p2p.router.make_progress()
        with self._lock:
            if self._is_closed or self._has_closed(root):
                return False
            if lost:
                p2p.raise_for_failures("put", lost)
                return False
            while unread and unread[0].is_done:
                unread.popleft()
            if len(unread) >= self._depth:
                return None
            if ack := p2p.router.send(
                root, self._mailbox.id, _ITEM, payload, None if self._is_root else 0
            ):
                unread.append(ack)
            return True

    def _sender_in_turn(self) -> int | None:
        """Return the first sender in turn that has an item here, or None."""
        router, mailbox_id = self._p2p.router, self._mailbox.id
        # Read only up to the next other rank's item, so that it is acknowledged without delay.
        router.probe(mailbox_id, next((r for r in self._turns if r != self._root), None), _ITEM)
        return next((rank for rank in self._turns if router.find(mailbox_id, rank, _ITEM)), None)

    def _on_lost_senders(self, lost: LostPeers) -> bool | None:
        """Raise if a sender has failed. Return False if no more items can come, else None."""
        if self._is_closed:
            return False
        closed = self._closed_ranks()
        self._p2p.raise_for_failures("get", lost, closed)
        if len({*closed, *lost}) < self._p2p.group.size - 1:
            return None
        # An item may have come just before its sender's CLOSED message.
        return None if self._p2p.router.find(self._mailbox.id, None, _ITEM) else False

    def _warn_of_silent_senders(self) -> None:
        """Name the open senders that have put nothing since the last call, while others have."""
        p2p, period = self._p2p, self._p2p.group.settings.stall_warning
        active, self._active_senders = self._active_senders, set()
        self._next_check = monotonic() + period
        p2p.router.make_progress()
        silent = (
            set(p2p.group.other_world_ranks) - active - self._closed_ranks() - self._named_senders
        )
        silent = {rank for rank in silent if not p2p.router.find(self._mailbox.id, rank, _ITEM)}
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
    payload, _held = encode_value(value)
    is_queued = self._try_to_put(payload)
    if is_queued is None:
        is_queued = p2p.wait("put", partial(self._try_to_put, payload), self._root)
    if is_queued is not self._is_feeding:
        self._report_feeding(bool(is_queued))
    if is_queued and process.call_observers:
        count_sent_bytes(payload)
    return bool(is_queued)


def _get(p2p: P2PContext, arguments: tuple[Queue, Any]) -> Any:
    self, timeout = arguments
    if not self._is_root:
        raise OmnidistError(
            f"Only rank {self._root} can take items from this Queue{p2p.group.in_group_phrase}, "
            f"not rank {p2p.group.world_rank}. Give each learner a queue of its own."
        )
    if timeout is not None:
        timeout = check_seconds("timeout", timeout)
    router, mailbox_id = p2p.router, self._mailbox.id
    request = Request(mailbox_id, self._sender_in_turn(), _ITEM)
    try:
        if not router.receive(request, 0):  # No item has come, or another thread has taken it.
            request = Request(mailbox_id, None, _ITEM)
            found = p2p.receive("get", request, self._on_lost_senders, timeout, self._closed_ranks)
            if not found:
                return _EMPTY if found is None else _ENDED
        after = p2p.group_rank_of[request.source] + 1
        self._turns = p2p.group.ranks[after:] + p2p.group.ranks[:after]
        if request.source != self._root:
            self._active_senders.add(request.source)
            if monotonic() > self._next_check:
                self._warn_of_silent_senders()
        return decode_message(request)
    except BaseException:
        router.put_back(request)
        raise


_PUT = P2PCall("put", _put)
_GET = P2PCall("get", _get, ("timeout",))
