"""A learner's parameters, for actors that copy the newest whenever it suits them."""

import threading
from functools import partial
from typing import Any

import numpy as np
from torch.compiler import is_dynamo_compiling

from omnidist.arrays.message_codec import decode_value, encode_value
from omnidist.arrays.modules import Target, target_items
from omnidist.arrays.parameter_spans import ParameterSpans
from omnidist.calls.call import Call, P2PCall
from omnidist.calls.modes import eager
from omnidist.errors import OmnidistError
from omnidist.ops.state import copy_state
from omnidist.rl.endpoint import CLOSED, Endpoint
from omnidist.runtime.p2p_context import LostPeers, P2PContext
from omnidist.runtime.process import process
from omnidist.runtime.subgroups import share_file_in_group
from omnidist.system.arguments import check_int
from omnidist.transport.p2p.envelope import Envelope, flatten, unflatten
from omnidist.transport.p2p.shm import Slots
from omnidist.transport.spans import Spans, copy_to_spans

_VERSION = -2  # a note: the version's count and its extra, and then its tensors
_COUNT_BYTES = 8
_NOT_UNPICKLED = object()


class PublishedParams(Endpoint):
    """Numbered versions of rank `src`'s parameters and buffers. Every rank must make it.

    That is a `sync_params`, which overwrites `target` in place; `src`'s `version` numbers that
    state. All other calls are local. Leaving `with params:` closes it. It keeps the group that it
    was made in. On two ranks:

    >>> policy = torch.nn.Linear(4, 2)
    >>> with PublishedParams(policy, src=0) as params:
    ...     number = params.publish(extra=0.1) if get_rank() == 0 else params.refresh(at_least=1)
    >>> number, params.extra
    (1, 0.1)
    """

    @eager
    def __init__(self, target: Target, src: int = 0, version: int = 0):
        with Call("PublishedParams") as call:
            src, version = call.check_rank("src", src), check_int("version", version, 0)
            items = target_items(target)
            self._parameter_spans = ParameterSpans(target, items)
            self._open(call, src)
            copy_state(call, items, src)
            self._slots = self._share_slots(call)
            self._first_version = int(call.all_gather(b"%d" % version)[src])
        self._count = self._issued_count = 0  # of the version that the target holds, from the first
        self._flat_extra = b""
        self._extra: Any = None
        self._copy_lock = threading.RLock()
        self._remote_readers = [
            r for r in call.group.other_world_ranks if not self._shares_memory_with(r)
        ]

    @property
    def version(self) -> int:
        """The number of the version that `target` holds; on `src`, of the last one published."""
        return self._first_version + self._count

    @property
    def extra(self) -> Any:
        """A copy of the value that was published with that version; None for the first."""
        if self._extra is _NOT_UNPICKLED:
            self._extra = decode_value(unflatten(bytearray(self._flat_extra)))
        return self._extra

    def publish(self, extra: object = None) -> int:
        """Make `target`'s present values the next version, and return its number. Only on `src`.

        `extra` is any value that pickles, such as an exploration rate. It waits for no reader.
        """
        return _PUBLISH.run(self._p2p, self, extra)

    def refresh(self, at_least: int | None = None) -> int:
        """Overwrite `target`, in place, with the newest version, and return its number.

        With `at_least` it first waits for that version, unless `src` has closed this or finished.
        With nothing new, as on `src`, it copies nothing. It must not run beside a forward pass.
        If nothing is new and `src` has failed or is out of reach, it raises `PeerLostError`.
        """
        p2p = self._p2p
        is_observed = is_dynamo_compiling() or process.call_observers or p2p.group.settings.trace
        is_current = at_least is None and not is_observed and self._newest_count() == self._count
        if is_current and not self._lost_source():
            process.thread_local.thread  # noqa: B018 (Now this thread has used omnidist.)
            return self._first_version + self._count  # Actors may ask at every step.
        return _REFRESH.run(p2p, self, at_least)

    def close(self) -> None:
        """Local. On `src` it says that no version will follow, so that no `refresh` waits.

        On another rank `target` keeps its version from then on. Calling it again does nothing.
        """
        if self._p2p.thread_local is process.thread_local:
            with self._copy_lock:
                self._close()
                self._slots = None

    def _shares_memory_with(self, rank: int) -> bool:
        router = self._p2p.router
        return router.links[rank] is router.rings

    def _share_slots(self, call: Call) -> Slots | None:
        """Among `src` and the ranks of its host."""
        group = call.group
        if group.size == 1:
            return None
        rings = self._p2p.router.rings
        local_ranks = [rank for rank in group.ranks if rings and rank in rings.ranks]
        shares = self._root in local_ranks and len(local_ranks) > 1
        if not any(map(any, call.all_gather(bytes([shares])))):
            return None
        with call.abandon_on_error():
            slots, problem = share_file_in_group(
                group,
                group.ranks.index(self._root) if shares else group.rank,
                partial(Slots.create, group.size),
                lambda file: Slots(file, group.rank, group.size, self._parameter_spans.length),
            )
        if not slots:
            raise OmnidistError(f"PublishedParams cannot have shared memory: {problem}.")
        return slots if shares else None

    def _set_current(self, count: int, flat_extra: bytes) -> None:
        self._flat_extra, self._extra = flat_extra, _NOT_UNPICKLED if flat_extra else None
        self._count = count

    def _write(self, spans: Spans, flat_extra: bytes) -> None:
        self._issued_count += 1  # first: after an interrupt, readers may have had this number
        router, count = self._p2p.router, self._issued_count
        if self._remote_readers and router.zmq_link:
            self._p2p.lost_peers(
                None
            )  # A reader that is out of reach learns of that from this look.
            closed = self._closed_ranks()
            readers = [rank for rank in self._remote_readers if rank not in closed]
            prefix = count.to_bytes(_COUNT_BYTES, "little") + flat_extra
            router.zmq_link.send_latest(readers, self._mailbox.id, _VERSION, spans, prefix)
        if self._slots:
            for reader in self._slots.write(spans, count, flat_extra):
                router.doorbell.ring_doorbell(self._p2p.group.ranks[reader])
        self._set_current(count, flat_extra)

    def _newest_count(self) -> int:
        """The count."""
        if slots := self._slots:
            return slots.newest_version()
        envelope = self._mailbox.control_messages.get((self._root, _VERSION))
        return _count_of(envelope) if envelope else self._count

    def _read(self, spans: Spans) -> tuple[int, bytes]:
        if self._slots:
            return self._slots.read(spans)
        envelope = self._mailbox.control_messages[self._root, _VERSION]
        prefix, tensors = envelope[4]
        copy_to_spans(np.frombuffer(tensors, np.uint8), spans)
        return _count_of(envelope), bytes(prefix[_COUNT_BYTES:])

    def _lost_source(self) -> LostPeers:
        """Return `src` with the cause, if it has gone while this rank still follows it."""
        p2p = self._p2p
        is_over = (
            self._is_closed or p2p.group.failure or p2p.thread_local is not process.thread_local
        )
        return {} if is_over or self._is_root else p2p.lost_peers(self._root)

    def _poll_version(self, version: int) -> bool | None:
        if slots := self._slots:
            slots.request_wakeup()
        self._p2p.router.make_progress()
        is_over = self._is_closed or (self._root, CLOSED) in self._mailbox.control_messages
        return is_over or self._first_version + self._newest_count() >= version or None

    def _on_lost_source(self, lost: LostPeers) -> bool | None:
        self._p2p.raise_for_failures("refresh", lost)
        return bool(lost) or None


def _publish(p2p: P2PContext, arguments: tuple[PublishedParams, object]) -> int:
    self, extra = arguments
    if not self._is_root:
        raise OmnidistError(
            f"Only rank {self._root} can publish these parameters{p2p.group.in_group_phrase}, "
            f"not rank {p2p.group.world_rank}."
        )
    flat_extra = b""
    if extra is not None:
        header, spans, _held = encode_value(extra)
        flat_extra = bytes(flatten(header, spans))
    with self._copy_lock:
        if self._is_closed:
            raise OmnidistError("publish was called after these parameters were closed.")
        self._parameter_spans.read(self._write, flat_extra)
        version = self._first_version + self._count
    if process.call_observers:
        process.thread_local.thread.bytes_sent += self._parameter_spans.length + len(flat_extra)
    if len(process.thread_states) > 1:  # Another thread may wait for it.
        p2p.router.ring_own_doorbell()
    return version


def _refresh(p2p: P2PContext, arguments: tuple[PublishedParams, Any]) -> int:
    self, at_least = arguments
    if at_least is not None:
        # An actor that allows itself some lag asks for a negative one at first.
        at_least = check_int("at_least", at_least, None, hint=" or None")
    if at_least is not None and self._first_version + self._newest_count() < at_least:
        p2p.wait("refresh", partial(self._poll_version, at_least), self._root, self._on_lost_source)
    elif (lost := self._lost_source()) and not self._poll_version(self.version + 1):
        self._on_lost_source(lost)
    if self._newest_count() > self._count and not self._is_root:
        with self._copy_lock:
            if not self._is_closed:
                self._set_current(*self._parameter_spans.overwrite(self._read))
    return self._first_version + self._count


def _count_of(envelope: Envelope) -> int:
    return int.from_bytes(envelope[4][0][:_COUNT_BYTES], "little")


_PUBLISH = P2PCall("publish", _publish)
_REFRESH = P2PCall("refresh", _refresh, ("at_least",))
