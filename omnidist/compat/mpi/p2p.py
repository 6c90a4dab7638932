"""Sends, receives and probes MPI's point-to-point messages.

A *transfer* is the router's `Request` for a message, or for the acknowledgement of one. Its `owner`
is the communicator's context.
"""

import operator
from functools import partial
from types import SimpleNamespace
from typing import Any

from omnidist.compat.mpi.buffers import Buffer
from omnidist.compat.mpi.constants import (
    ANY_SOURCE,
    ANY_TAG,
    ERR_TAG,
    ERR_TRUNCATE,
    PROC_NULL,
    MPIError,
)
from omnidist.compat.mpi.context import Context
from omnidist.compat.mpi.pickling import dump, load
from omnidist.compat.mpi.status import Status
from omnidist.compat.mpi.torch_modes import disable, is_dynamo_compiling
from omnidist.native import extension
from omnidist.runtime.p2p_context import QUICK_WAIT_SECONDS
from omnidist.runtime.process import count_call
from omnidist.transport.p2p.matcher import ACKS
from omnidist.transport.p2p.matcher import Request as Transfer

MAX_TAG = (1 << 31) - 1
# The modes of sending, as the length from which a send waits for its receive. MPICH has the same.
STANDARD, SYNCHRONOUS, BUFFERED = 8 << 10, 0, None
OBJECT = object()  # passed in place of a buffer, to receive a pickled object

_DONE = {"is_done": True, "is_cancelled": False, "tag": ANY_TAG, "length": 0, "buffers": None}
SENT: Any = SimpleNamespace(source=ANY_SOURCE, **_DONE)
_FROM_PROC_NULL: Any = SimpleNamespace(source=PROC_NULL, **_DONE)

_try_span_of = extension.span_of_mpi_buffer if extension else lambda *_: NotImplemented


def send(
    context: Context, call: str | None, given: Any, is_buffer: bool, dest: Any, tag: Any, mode: Any
) -> Transfer:
    """Send a copy of the message. A blocking call gives its name as `call`, and waits if it must.

    The transfer is done at once, unless the send is synchronous or large, or the receiver's backlog
    is full. Then it is done when a receive matches, so a sender cannot run far ahead.
    """
    if is_dynamo_compiling():
        return disable(send)(context, call, given, is_buffer, dest, tag, mode)  # type: ignore[no-any-return]
    if type(tag) is not int or not 0 <= tag <= MAX_TAG:
        tag = _check_tag(tag)
    if type(dest) is not int or not 0 <= dest < context.size:
        if operator.index(dest) == PROC_NULL:
            return SENT  # type: ignore[no-any-return]
        dest = context.check_rank("dest", dest)
    if not is_buffer:
        payload = dump(given)
    elif (span := _try_span_of(given, False)) is not NotImplemented:
        payload = [span]
    else:
        payload = [(*(buffer := Buffer(given, False)).span(), buffer)]
    count_call()
    mode = BUFFERED if mode and dest == context.rank else mode
    transfer = context.router.send(
        context.group.ranks[dest], context.mailbox_id, tag, payload, mode
    )
    if not transfer:
        return SENT  # type: ignore[no-any-return]
    transfer.owner = context
    if call:
        wait_for(transfer, call)
    else:  # Otherwise acknowledgements would pile up on a rank that never waits for its sends.
        context.router.make_progress()
    return transfer


def receive(
    context: Context, call: str | None, buffer: Any, source: Any, tag: Any, status: Status | None
) -> Any:
    """Post a receive, and return its transfer. With the name of a blocking `call`, finish it."""
    if is_dynamo_compiling():
        return disable(receive)(context, call, buffer, source, tag, status)
    if type(tag) is not int or not ANY_TAG <= tag <= MAX_TAG:
        tag = _check_tag(tag, ANY_TAG)
    if type(source) is not int or source not in context.sources:
        source = _check_source(context, source)
        if source == PROC_NULL:
            return result_of(_FROM_PROC_NULL, status, False) if call else _FROM_PROC_NULL
    target = None if buffer is OBJECT else _try_span_of(buffer, True)
    if target is NotImplemented:
        target = (*(buffer := Buffer(buffer, True)).receive_span(), buffer)
    count_call()
    router = context.router
    transfer = Transfer(
        context.mailbox_id, context.sources[source], None if tag < 0 else tag, target
    )
    transfer.owner = context
    if not call:
        if not router.has_posted_receives:
            router.has_posted_receives = True
            if extension:
                extension.enable_early_polling()
        router.post(transfer)
        return transfer
    try:
        if not router.wait(transfer, QUICK_WAIT_SECONDS):
            wait_for(transfer, call)
    except BaseException:
        router.put_back(transfer)
        raise
    return result_of(transfer, status, True)


def sendrecv(context: Context, call: str, sent: tuple[Any, ...], received: tuple[Any, ...]) -> Any:
    """Send and receive, given the middle arguments of `send` and the last ones of `receive`."""
    transfer = send(context, None, *sent, STANDARD)  # type: ignore[call-arg]
    result = receive(context, call, *received)
    if not transfer.is_done:
        wait_for(transfer, call)
    return result


def probe(context: Context, call: str | None, source: Any, tag: Any, status: Status | None) -> bool:
    """Return whether a matching message has arrived. A blocking probe gives its name as `call`."""
    tag, source = _check_tag(tag, ANY_TAG), _check_source(context, source)
    count_call()
    found: Any = PROC_NULL, ANY_TAG, 0
    if source != PROC_NULL:
        peer = context.sources[source]
        find = partial(
            context.router.find, context.mailbox_id, peer, None if tag < 0 else tag, True
        )
        found = context.session.wait(call, find, context.group.ranks if peer is None else [peer])
        found = found and (context.group_rank_of[found[0]], *found[1:])
    if found and status is not None:
        status._set(*found)
    return bool(found)


def wait_for(transfer: Transfer, call: str | None) -> bool:
    """Wait in the blocking `call` until the transfer is done. With None, only test that."""
    router, session = transfer.owner.router, transfer.owner.session
    if router.wait(transfer, QUICK_WAIT_SECONDS if call else 0):
        return True
    return bool(session.wait(call, lambda: router.wait(transfer, 0) or None, senders_of(transfer)))


def senders_of(transfer: Transfer) -> tuple[int, ...]:
    """Return the world ranks that could complete the transfer."""
    return (transfer.source,) if transfer.source >= 0 else transfer.owner.group.ranks


def result_of(transfer: Transfer, status: Status | None, unpickle: bool) -> Any:
    """Fill in the status of a transfer that is done, and return the object that it has received."""
    if status is not None:
        fill_status(transfer, status)
    if not (buffers := transfer.buffers):
        return None
    if transfer.target:
        raise MPIError(
            ERR_TRUNCATE,
            f"message truncated: it has {transfer.length} bytes, but the buffer has room for "
            f"{transfer.target[1]}. It has been dropped.",
        )
    return load(buffers) if unpickle else None


def fill_status(transfer: Transfer, status: Status) -> None:
    if transfer is SENT or transfer is _FROM_PROC_NULL:
        status._set(transfer.source, ANY_TAG, 0)
    elif is_send(transfer) or transfer.is_cancelled:  # A send's message always arrives.
        status._set(ANY_SOURCE, ANY_TAG, 0, not is_send(transfer))
    else:
        status._set(transfer.owner.group_rank_of[transfer.source], transfer.tag, transfer.length)


def is_send(transfer: Transfer) -> bool:
    return transfer.mailbox_id == ACKS


def _check_source(context: Context, given: Any) -> int:
    source = operator.index(given)
    return source if source in (ANY_SOURCE, PROC_NULL) else context.check_rank("source", source)


def _check_tag(given: Any, lowest: int = 0) -> int:
    if not lowest <= (tag := operator.index(given)) <= MAX_TAG:
        raise MPIError(ERR_TAG, f"tag must be from 0 to {MAX_TAG}, not {tag}")
    return tag
