"""Sends, receives and probes MPI's point-to-point messages.

A message travels as an `Envelope`, whose payload is a list of parts. The first part is a request id
if the sender waits for an acknowledgement, and is empty otherwise. The other parts are the data.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from omnidist.compat.mpi.buffers import Buffer, extension
from omnidist.compat.mpi.constants import (
    ANY_SOURCE,
    ANY_TAG,
    ERR_TAG,
    ERR_TRUNCATE,
    PROC_NULL,
    MPIError,
)
from omnidist.compat.mpi.context import Context
from omnidist.compat.mpi.pickling import Parts, dump, load
from omnidist.compat.mpi.session import Session
from omnidist.compat.mpi.status import Status
from omnidist.compat.mpi.torch_modes import disable, is_dynamo_compiling
from omnidist.runtime.process import process
from omnidist.transport.p2p.envelope import Envelope
from omnidist.transport.p2p.mailbox import MatchKey
from omnidist.transport.payload import spans_of
from omnidist.transport.spans import array_at

_MAX_TAG = (1 << 31) - 1
_EAGER_BYTES = 8 << 10  # From this size on, a send waits for its receive, as in MPICH.
OBJECT = object()  # passed in place of a buffer, to receive a pickled object


class Transfer:
    """What a request waits for. The base class is complete from the start, like a small send."""

    is_done = True
    is_cancelled = False
    session: Session | None = None
    wait_for: Sequence[int] = ()  # the world ranks that can complete it
    status_fields = ANY_SOURCE, ANY_TAG, 0  # source, tag and count

    def result(self, unpickle: bool) -> Any:
        """Return the received object, if any. Call it only once the transfer is done."""

    def cancel(self) -> None:
        """Do nothing, since a complete transfer cannot be cancelled."""


SENT, FROM_PROC_NULL = Transfer(), Transfer()
FROM_PROC_NULL.status_fields = PROC_NULL, ANY_TAG, 0


class _Send(Transfer):
    """A send that is done once a receive has matched its message."""

    def __init__(self, session: Session, peer: int, is_synchronous: bool):
        self.is_done, self.session, self.wait_for = False, session, [peer]
        self._is_synchronous = is_synchronous

    def cancel(self) -> None:
        """Stop waiting for the receive, unless the send is synchronous. The message stays sent."""
        if not self._is_synchronous:
            self.is_done = True


def send(
    context: Context, given: Any, is_buffer: bool, dest: Any, tag: Any, is_synchronous: bool
) -> Transfer:
    """Send a copy of the message without blocking. Return the transfer for the caller to wait on.

    The transfer is done at once, unless the send is synchronous or large, or the receiver's backlog
    is full. Then it is done when a receive matches, so a sender cannot run far ahead.
    """
    if is_dynamo_compiling():
        return disable(send)(context, given, is_buffer, dest, tag, is_synchronous)  # type: ignore[no-any-return]
    if type(tag) is not int or not 0 <= tag <= _MAX_TAG:
        tag = _check_tag(tag)
    if type(dest) is not int or not 0 <= dest < context.size:
        if operator.index(dest) == PROC_NULL:
            return SENT
        dest = context.check_rank("dest", dest)
    if not is_buffer:
        spans = spans_of(held := dump(given))
    elif extension and (span := extension.span_of_mpi_buffer(given, False)) is not NotImplemented:
        spans = [span]
    else:
        spans = [(held := Buffer(given, False)).span()]  # type: ignore[assignment]  # noqa: F841
    process.count_call()
    session, peer = context.session, context.group.ranks[dest]
    link, mailbox_id = session.router.links[peer], context.mailbox.id
    is_eager = sum([length for _, length in spans]) < _EAGER_BYTES or dest == context.rank
    if is_eager and not is_synchronous and link.send(peer, mailbox_id, tag, True, b"", spans):
        return SENT
    request_id = next(session.request_ids)
    transfer = session.acks.awaited[request_id] = _Send(session, peer, is_synchronous)
    link.send(peer, mailbox_id, tag, False, b"%d" % request_id, spans)
    # Otherwise acknowledgements would pile up on a rank that never waits for its sends.
    session.router.make_progress()
    return transfer


def receive(
    context: Context, call: str, buffer: Any, source: Any, tag: Any, status: Status | None
) -> Any:
    """Wait for a message and take it. Receives that were posted earlier get their match first."""
    if is_dynamo_compiling():
        return disable(receive)(context, call, buffer, source, tag, status)
    if not (key := _match_key(context, source, tag, buffer)):
        return _receive_from_proc_null(status)
    in_flight: list[Envelope] = []
    session = context.session
    take = partial(session.router.take, context.mailbox, *key, in_flight)
    try:
        session.wait(call, take, _possible_senders(context, key))
    except BaseException:
        if in_flight:
            session.router.put_back(context.mailbox, in_flight[0])
        raise
    parts = _acknowledge(session, in_flight[0])
    if status is not None:
        status._set(*_status_fields(context, in_flight[0]))
    return load(parts) if buffer is OBJECT else _fill_buffer(buffer, parts)


def probe(context: Context, call: str | None, source: Any, tag: Any, status: Status | None) -> bool:
    """Return whether a matching message has arrived. A blocking probe gives its name as `call`."""
    if not (key := _match_key(context, source, tag, OBJECT)):
        return not _receive_from_proc_null(status)
    router = context.session.router

    def find() -> Envelope | None:
        router.make_progress()
        with router.lock:
            return context.mailbox.find(*key)

    envelope = context.session.wait(call, find, _possible_senders(context, key))
    if envelope and status is not None:
        status._set(*_status_fields(context, envelope))
    return bool(envelope)


def post_receive(context: Context, buffer: Any, source: Any, tag: Any) -> Transfer:
    if is_dynamo_compiling():
        return disable(post_receive)(context, buffer, source, tag)  # type: ignore[no-any-return]
    if not (key := _match_key(context, source, tag, buffer)):
        return FROM_PROC_NULL
    session, transfer = context.session, _Receive(context, buffer, key)
    if extension and not session.router.has_posted_receives:
        extension.enable_early_polling()
    session.router.has_posted_receives = True
    with session.router.lock:
        session.posted.add(transfer)
        context.mailbox.post_receive(key, transfer)
    return transfer


class _Receive(Transfer):
    """A posted receive. The mailbox calls it with the envelope that matches."""

    def __init__(self, context: Context, buffer: Any, key: MatchKey):
        self.is_done, self.session, self._key = False, context.session, key
        self.wait_for = _possible_senders(context, key)
        self._context: Context | None = context  # None once the receive is done
        self._buffer = tuple(buffer) if isinstance(buffer, list) else buffer
        self._parts: Parts = []
        self._error: Exception | None = None

    def __call__(self, envelope: Envelope) -> None:
        """Take the message. Any thread may call this, and an interrupt may repeat the call."""
        if not (context := self._context):
            return
        parts = _acknowledge(context.session, envelope)
        self.status_fields = _status_fields(context, envelope)
        try:
            if self._buffer is OBJECT:
                self._parts = parts
            else:
                _fill_buffer(self._buffer, parts)
        except Exception as error:
            self._error = error
        self._mark_done(context.session)
        if link := context.session.router.links.get(envelope[1]):
            link.add_credit(envelope[1], envelope[3])  # as in `Router.take`
        envelope[4].clear()  # Free the data, since the mailbox keeps its latest envelope.

    def result(self, unpickle: bool) -> Any:
        parts, self._parts = self._parts, []
        if self._error:
            raise self._error
        return load(parts) if parts and unpickle else None

    def cancel(self) -> None:
        if context := self._context:
            with context.session.router.lock:
                if context.mailbox.cancel_receive(self._key, self):
                    self.is_cancelled = True
                    self._mark_done(context.session)
            context.session.router.ring_own_doorbell()  # Another thread may wait for it.

    def _mark_done(self, session: Session) -> None:
        self.is_done, self._buffer, self._context = True, None, None
        session.posted.discard(self)


def _possible_senders(context: Context, key: MatchKey) -> Sequence[int]:
    return context.group.ranks if key[0] is None else [key[0]]


def _match_key(context: Context, source: Any, tag: Any, buffer: Any) -> MatchKey | None:
    """Check a receive's arguments. Return (source's world rank, tag), or None for PROC_NULL."""
    if type(tag) is not int or not ANY_TAG <= tag <= _MAX_TAG:
        tag = ANY_TAG if operator.index(tag) == ANY_TAG else _check_tag(tag)
    if type(source) is not int or source not in context.sources:
        if (source := operator.index(source)) == PROC_NULL:
            return None
        if source != ANY_SOURCE:
            context.check_rank("source", source)
    if buffer is not OBJECT and (
        not extension or extension.span_of_mpi_buffer(buffer, True) is NotImplemented
    ):
        Buffer(buffer, True).receive_span()
    process.count_call()
    return context.sources[source], None if tag == ANY_TAG else tag


def _check_tag(given: Any) -> int:
    if not 0 <= (tag := operator.index(given)) <= _MAX_TAG:
        raise MPIError(ERR_TAG, f"tag must be from 0 to {_MAX_TAG}, not {tag}")
    return tag


def _receive_from_proc_null(status: Status | None) -> Any:
    if status is not None:
        status._set(*FROM_PROC_NULL.status_fields)


def _acknowledge(session: Session, envelope: Envelope) -> Parts:
    """Acknowledge the message if its sender waits for that. Return the parts with the data."""
    _, sender, _, _, parts = envelope
    if parts[0] and (link := session.router.links.get(sender)):
        link.send(sender, session.acks.id, int(parts[0]), False, b"", [])
    return parts[1:]


def _status_fields(context: Context, envelope: Envelope) -> tuple[int, int, int]:
    _, sender, tag, _, parts = envelope
    return context.group_rank_of[sender], tag, sum(map(len, parts[1:]))


def _fill_buffer(given: Any, parts: Parts) -> None:
    data = parts[0] if len(parts) == 1 else bytearray().join(parts)
    if extension and extension.fill_mpi_buffer(given, data) is True:
        return
    address, capacity = (buffer := Buffer(given, True)).receive_span()
    if len(data) > capacity:
        raise MPIError(
            ERR_TRUNCATE,
            f"message truncated: it has {len(data)} bytes, but the buffer has room for {capacity} "
            f"({capacity // buffer.datatype.extent} {buffer.datatype}). It has been dropped.",
        )
    array_at((address, len(data))).data[:] = data
