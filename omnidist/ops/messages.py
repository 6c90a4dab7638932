"""Implements `send` and `recv`, which pass a value from one rank to another."""

from functools import partial
from typing import Any, NamedTuple, overload

from omnidist.arrays.codec import decode_message, encode_value
from omnidist.calls.p2p_call import P2PCall, count_sent_bytes
from omnidist.control.status import Cause
from omnidist.runtime.p2p_context import LostPeers, P2PContext
from omnidist.runtime.process import process
from omnidist.system.arguments import check_int, check_seconds
from omnidist.transport.p2p.matcher import Request

_MAX_TAG = (1 << 63) - 1
_NO_SENDER_LEFT = Cause("no other rank is left to send anything", "", is_clean=True)


class Message(NamedTuple):
    """The result of `recv`: the `value`, the sender's rank `src` in the group, and the `tag`."""

    value: Any
    src: int
    tag: int


def send(value: object, dst: int, tag: int = 0) -> None:
    """Send a copy of `value` to rank `dst`, which gets it with `recv`. Only the sender calls it.

    `value` can be anything that can be pickled. The call returns without waiting for the receiver,
    unless `dst` already has 64 MiB or more of unread messages from this rank. A rank that sends to
    itself never waits. Raises `PeerLostError` if `dst` has left. On two ranks:

    >>> send({"step": 7, "reward": torch.ones(2)}, dst=1 - get_rank())
    >>> recv().value
    {'step': 7, 'reward': tensor([1., 1.])}
    """
    _SEND.run(None, value, dst, tag)


@overload
def recv(src: int | None = None, tag: int | None = 0, *, timeout: None = None) -> Message: ...
@overload
def recv(src: int | None = None, tag: int | None = 0, *, timeout: float) -> Message | None: ...
def recv(
    src: int | None = None, tag: int | None = 0, *, timeout: float | None = None
) -> Message | None:
    """Wait for a message from rank `src` with this `tag`, and return the oldest as a `Message`.

    Only the receiver calls it. `src=None` matches any sender, and `tag=None` matches any tag. With
    a `timeout`, it returns None if nothing arrives within that many seconds; `timeout=0` never
    waits. If it has no message to return, it raises `PeerLostError` once no possible sender is
    left, or one of them has failed.
    """
    return _RECV.run(None, src, tag, timeout)


def _send(p2p: P2PContext, arguments: tuple[object, Any, Any]) -> None:
    group, (value, dst, tag) = p2p.group, arguments
    if type(dst) is not int or not 0 <= dst < group.size:
        dst = group.check_rank("dst", dst)
    if type(tag) is not int or not 0 <= tag <= _MAX_TAG:
        tag = check_int("tag", tag, 0, _MAX_TAG)
    peer = group.ranks[dst]
    payload, _held = encode_value(value)
    if not _has_room(p2p, peer):
        p2p.wait("send", partial(_has_room, p2p, peer), peer)
    p2p.router.send(peer, p2p.mailbox.id, tag, payload, None)
    if process.call_observers:
        count_sent_bytes(payload)


def _has_room(p2p: P2PContext, peer: int) -> bool | None:
    if lost := p2p.lost_peers(peer):
        p2p.raise_peer_lost("send", lost[peer])
    return p2p.router.has_room(peer) or None


def _recv(p2p: P2PContext, arguments: tuple[Any, Any, Any]) -> Message | None:
    src, tag, timeout = arguments
    group = p2p.group
    if src is not None and (type(src) is not int or not 0 <= src < group.size):
        src = group.check_rank("src", src)
    if tag is not None and (type(tag) is not int or not 0 <= tag <= _MAX_TAG):
        tag = check_int("tag", tag, 0, _MAX_TAG, " or None")
    if timeout is not None:
        timeout = check_seconds("timeout", timeout)
    peer = None if src is None else group.ranks[src]
    request = Request(p2p.mailbox.id, peer, tag)
    try:
        if p2p.receive("recv", request, partial(_handle_lost_peers, p2p, peer, timeout), timeout):
            source = p2p.group_rank_of[request.source]
            return _new(Message, (decode_message(request), source, request.tag))
        return None
    except BaseException:
        p2p.router.put_back(request)
        raise


def _handle_lost_peers(
    p2p: P2PContext, peer: int | None, timeout: float | None, lost: LostPeers
) -> None:
    """Raise `PeerLostError` if a `recv` from `peer`, or from any rank, should stop waiting."""
    if peer is not None:
        if lost:
            p2p.raise_peer_lost("recv", lost[peer])
        return
    p2p.raise_for_failures("recv", lost)
    # In a group of one, the rank may still send to itself: after a timeout, or from another thread.
    is_last = len(lost) == p2p.group.size - 1
    if is_last and (lost or (timeout is None and process.count_threads() == 1)):
        p2p.raise_peer_lost("recv", _NO_SENDER_LEFT)


_new = tuple.__new__  # faster than a named tuple's constructor, which is written in Python
_SEND = P2PCall("send", _send, ("dst", "tag"))
_RECV = P2PCall("recv", _recv, ("src", "tag", "timeout"))
