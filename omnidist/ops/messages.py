"""`send` and `recv`: a value from one rank to one other."""

from functools import partial
from typing import Any, NamedTuple, overload

from omnidist.arrays.message_codec import Encoded, decode_envelope, encode_value
from omnidist.calls.call import P2PCall, check_timeout, count_sent_bytes
from omnidist.control.status import Cause
from omnidist.runtime.p2p_context import LostPeers, P2PContext
from omnidist.runtime.process import process
from omnidist.system.arguments import check_int
from omnidist.transport.p2p.envelope import Envelope

_MAX_TAG = (1 << 63) - 1
_NO_SENDER_LEFT = Cause("no other rank is left to send anything", "", is_clean=True)


class Message(NamedTuple):
    """What `recv` gives: the `value`, its sender `src` as a rank in the group, and its `tag`."""

    value: Any
    src: int
    tag: int


def send(value: object, dst: int, tag: int = 0) -> None:
    """Copy `value`, anything that pickles, for rank `dst` to `recv`. Only the sender calls it.

    It waits only while `dst` has 64 MiB or more from this rank unread, and never for this rank
    itself. Raises `PeerLostError` if `dst` has left. On two ranks:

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
    """Take the oldest `Message` from rank `src` with that `tag`. Only the receiver calls it.

    None as `src` or `tag` matches any. It waits for one, or gives None after `timeout` seconds;
    0 only looks. Raises `PeerLostError` if none can come any more, or a possible sender has failed.
    """
    return _RECV.run(None, src, tag, timeout)


def _send(mail: P2PContext, arguments: tuple[object, Any, Any]) -> None:
    group, (value, dst, tag) = mail.group, arguments
    if type(dst) is not int or not 0 <= dst < group.size:
        dst = group.check_rank("dst", dst)
    if type(tag) is not int or not 0 <= tag <= _MAX_TAG:
        tag = check_int("tag", tag, 0, _MAX_TAG)
    peer = group.ranks[dst]
    packed = encode_value(value)
    if not _try_to_send(mail, peer, tag, packed):
        mail.wait("send", partial(_try_to_send, mail, peer, tag, packed), peer)
    if process.call_observers:
        count_sent_bytes(*packed[:2])


def _try_to_send(mail: P2PContext, peer: int, tag: int, packed: Encoded) -> bool | None:
    if absent := mail.lost_peers(peer):
        mail.raise_peer_lost("send", absent[peer])
    route = mail.router.links[peer]
    return route.send(peer, mail.mailbox.id, tag, True, packed[0], packed[1]) or None


def _recv(mail: P2PContext, arguments: tuple[Any, Any, Any]) -> Message | None:
    src, tag, timeout = arguments
    group, post, box = mail.group, mail.router, mail.mailbox
    if src is not None and (type(src) is not int or not 0 <= src < group.size):
        src = group.check_rank("src", src)
    if tag is not None and (type(tag) is not int or not 0 <= tag <= _MAX_TAG):
        tag = check_int("tag", tag, 0, _MAX_TAG, " or None")
    if timeout is not None:
        timeout = check_timeout(timeout)
    peer = None if src is None else group.ranks[src]
    hand: list[Envelope] = []
    try:
        if not post.take(box, peer, tag, hand):
            attempt = partial(post.take, box, peer, tag, hand)
            if not mail.wait(
                "recv", attempt, peer, partial(_handle_lost_peers, mail, peer, timeout), timeout
            ):
                return None
        _, sender, tag, _, _ = hand[0]
        return _new(Message, (decode_envelope(hand), mail.group_rank_of[sender], tag))
    except BaseException:
        if hand:
            post.put_back(box, hand[0])
        raise


def _handle_lost_peers(
    mail: P2PContext, peer: int | None, timeout: float | None, absent: LostPeers
) -> None:
    if peer is not None:
        if absent:
            mail.raise_peer_lost("recv", absent[peer])
        return
    mail.raise_for_failures("recv", absent)
    # One that was alone all along may yet write to itself, after this look or from another thread.
    is_last = len(absent) == mail.group.size - 1
    if is_last and (absent or (timeout is None and process.count_threads() == 1)):
        mail.raise_peer_lost("recv", _NO_SENDER_LEFT)


_new = tuple.__new__  # A named tuple's own is Python.
_SEND = P2PCall("send", _send, ("dst", "tag"))
_RECV = P2PCall("recv", _recv, ("src", "tag", "timeout"))
