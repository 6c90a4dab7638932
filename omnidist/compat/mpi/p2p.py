"""Sends, receives and probes MPI's point-to-point messages.

A *transfer* is the router's `Request` for a message, or for the acknowledgement of one. Its `owner`
is the communicator's context.
"""

import operator
from functools import partial
from types import SimpleNamespace
from typing import Any

from omnidist.compat.mpi.buffers import Buffer
from omnidist.compat.mpi.constants import ANY_SOURCE, ANY_TAG, ERR_TAG, ERR_TRUNCATE, PROC_NULL
from omnidist.compat.mpi.context import Context
from omnidist.compat.mpi.handles import MPIError
from omnidist.compat.mpi.pickling import dump, load
from omnidist.compat.mpi.session import check_current
from omnidist.compat.mpi.status import Status
from omnidist.native import extension
from omnidist.runtime.p2p_context import QUICK_WAIT_SECONDS
from omnidist.runtime.process import process
from omnidist.transport.p2p.matcher import ACKS
from omnidist.transport.p2p.matcher import Request as Transfer

MAX_TAG = (1 << 31) - 1
# The modes of sending, as the length from which a send waits for its receive. MPICH has the same.
STANDARD, SYNCHRONOUS, BUFFERED = 8 << 10, 0, None
OBJECT = object()  # passed in place of a buffer, to receive a pickled object

SENT: Any = SimpleNamespace(source=ANY_SOURCE, is_done=True, buffers=None)
_FROM_PROC_NULL: Any = SimpleNamespace(source=PROC_NULL, is_done=True, buffers=None)


class MessageContext(Context):
    """Adds messages. In each method `call` is the name of a blocking call, or None not to wait."""

    def send(
        self, call: str | None, given: Any, is_buffer: bool, dest: Any, tag: Any, mode: int | None
    ) -> Any:
        """Send a copy of the message, and return its transfer.

        That is done at once, unless the send is synchronous or large, or the receiver's backlog is
        full. Then it is done when a receive matches, so a sender cannot run far ahead.
        """
        tag = _check_tag(tag, 0)
        if operator.index(dest) == PROC_NULL:
            return SENT
        dest = self.check_rank("dest", dest)
        payload = [(*(held := Buffer(given, False)).span(), held)] if is_buffer else dump(given)
        process.count_call()
        mode = BUFFERED if mode == STANDARD and dest == self.rank else mode
        transfer = self.router.send(self.ranks[dest], self.mailbox_id, tag, payload, mode)
        if not transfer:
            return SENT
        transfer.owner = self
        if call:
            self._wait_or_withdraw(transfer, call)
        else:  # Otherwise acknowledgements would pile up on a rank that never waits for its sends.
            self.router.make_progress()
        return transfer

    def receive(
        self, call: str | None, buffer: Any, source: Any, tag: Any, status: Status | None
    ) -> Any:
        """Post a receive. Return what it gets if the call blocks, and otherwise its transfer."""
        if not (key := self._match_key(source, tag)):
            return result_of(_FROM_PROC_NULL, status, False) if call else _FROM_PROC_NULL
        transfer = Transfer(self.mailbox_id, *key, None if buffer is OBJECT else _target_of(buffer))
        transfer.owner = self
        if not call:
            self.router.post(transfer)
            return transfer
        self._wait_or_withdraw(transfer, call)
        return result_of(transfer, status, True)

    def probe(self, call: str | None, source: Any, tag: Any, status: Status | None) -> bool:
        """Return whether a matching message has arrived."""
        found: Any = PROC_NULL, ANY_TAG, 0
        if key := self._match_key(source, tag):
            find = partial(self.router.probe, self.mailbox_id, *key)
            found = self.session.wait(call, find, self.ranks if key[0] is None else [key[0]])
            found = found and (self.group_rank_of[found[0]], *found[1:])
        if found and status is not None:
            status._set(*found)
        return bool(found)

    def sendrecv(self, call: str, sent: tuple[Any, bool, Any, Any], *received: Any) -> Any:
        """Send (message, is_buffer, dest, tag), and receive (buffer, source, tag, status)."""
        transfer = self.send(None, *sent, STANDARD)
        result = self.receive(call, *received)
        wait_for(transfer, call)
        return result

    def _wait_or_withdraw(self, transfer: Transfer, call: str) -> None:
        try:
            wait_for(transfer, call)
        except BaseException:
            self.router.put_back(transfer)
            raise

    def _match_key(self, source: Any, tag: Any) -> tuple[int | None, int | None] | None:
        """Check a receive's arguments. Return a world rank and a tag, or None for PROC_NULL."""
        tag, source = _check_tag(tag, ANY_TAG), operator.index(source)
        process.count_call()
        if source == PROC_NULL:
            return None
        peer = None if source == ANY_SOURCE else self.ranks[self.check_rank("source", source)]
        return peer, None if tag == ANY_TAG else tag


def wait_for(transfer: Transfer | None, call: str | None) -> bool:
    """Wait in the blocking `call` until the transfer is done. With None, only test that."""
    if not transfer or transfer.is_done:
        return True
    if (session := transfer.owner.session).world is not process.world:
        check_current(session)
    if session.router.wait(transfer, QUICK_WAIT_SECONDS if call else 0):
        return True
    is_done = lambda: session.router.wait(transfer, 0) or None  # noqa: E731
    return bool(session.wait(call, is_done, senders_of(transfer)))


def senders_of(transfer: Transfer) -> tuple[int, ...]:
    """Return the world ranks that could complete the transfer."""
    return (transfer.source,) if transfer.source >= 0 else transfer.owner.ranks


def result_of(transfer: Transfer, status: Status | None, unpickle: bool) -> Any:
    """Fill in the status of a transfer that is done, and return the object that it has received."""
    if status is not None:
        fill_status(transfer, status)
    if not (buffers := transfer.buffers):
        return None
    if transfer.target:
        # Release the buffer, or the traceback would keep it from being resized. The target must
        # stay true, so that another handle of this request raises too.
        transfer.target = True
        raise MPIError(
            ERR_TRUNCATE,
            f"message truncated: it has {transfer.length} bytes, but the buffer has room for "
            f"{transfer.capacity}. It has been dropped.",
        )
    return load(buffers) if unpickle else None


def fill_status(transfer: Transfer, status: Status) -> None:
    if transfer is SENT or transfer is _FROM_PROC_NULL:
        status._set(transfer.source, ANY_TAG, 0)
    elif transfer.mailbox_id == ACKS or transfer.is_cancelled:  # A send's message always arrives.
        status._set(ANY_SOURCE, ANY_TAG, 0, transfer.mailbox_id != ACKS)
    else:
        status._set(transfer.owner.group_rank_of[transfer.source], transfer.tag, transfer.length)


def _target_of(given: Any) -> tuple[int, int, Buffer]:
    buffer = Buffer(given, True)
    return *buffer.receive_span(), buffer


def _check_tag(given: Any, lowest: int) -> int:
    if not lowest <= (tag := operator.index(given)) <= MAX_TAG:
        raise MPIError(ERR_TAG, f"tag must be from 0 to {MAX_TAG}, not {tag}")
    return tag


new_context: type[MessageContext] = MessageContext
if extension:  # Its `run`, `send`, `receive` and `probe` call those above for anything unusual.
    new_context = type("Context", (extension.ContextBase, MessageContext), {})
    _PATHS = Context.run, MessageContext.send, MessageContext.receive, MessageContext.probe
    extension.register_mpi_paths(*_PATHS, wait_for, result_of, dump, load, SENT, OBJECT)
