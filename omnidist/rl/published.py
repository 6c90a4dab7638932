"""Implements `PublishedParams`, by which actors copy a learner's newest parameters at any time.

Ranks that share memory with the source read each version from that memory (`Slots`). The others get
it over ZeroMQ. A "count" is a version's number minus the first version's number.
"""

import threading
from functools import partial
from typing import Any

import numpy as np
from torch.compiler import is_dynamo_compiling

from omnidist.arrays.codec import decode_value, encode_value
from omnidist.arrays.modules import Target, target_items
from omnidist.arrays.parameter_spans import ParameterSpans
from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.calls.p2p_call import P2PCall
from omnidist.calls.serialize import gather_small
from omnidist.errors import OmnidistError
from omnidist.ops.state import copy_state
from omnidist.rl.endpoint import Endpoint
from omnidist.runtime.p2p_context import LostPeers, P2PContext
from omnidist.runtime.process import process
from omnidist.runtime.subgroups import rendezvous_in
from omnidist.system.arguments import check_int
from omnidist.transport.p2p.slots import Slots
from omnidist.transport.payload import join_payload, split_payload
from omnidist.transport.spans import Spans, copy_to_spans

_COUNT_BYTES = 8  # Over ZeroMQ, a version is its count and `extra`, and then its tensors.
_NOT_UNPICKLED = object()


class PublishedParams(Endpoint):
    """Lets rank `src` publish numbered versions of a model, which other ranks copy when they like.

    Every rank must create it. As in `sync_params`, creating it overwrites the parameters and
    buffers of `target`, in place, with those of `src`. This first state gets the number that `src`
    passes as `version`. The methods are not collectives. The object always uses the group in which
    it was created, and leaving `with params:` closes it. On two ranks:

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
            self._first_version: int = gather_small(call, version)[src]
        self._count = self._issued_count = 0  # of the version in `target`, and of the last publish
        self._flat_extra = b""
        self._extra: Any = None
        self._copy_lock = threading.RLock()
        local_ranks = self._p2p.router.local_ranks
        self._remote_readers = [rank for rank in call.group.ranks if rank not in local_ranks]

    @property
    def version(self) -> int:
        """The number of the version that `target` holds; on `src`, of the last one published."""
        return self._first_version + self._count

    @property
    def extra(self) -> Any:
        """A copy of the `extra` that was published with `version`; None for the first version."""
        if self._extra is _NOT_UNPICKLED:
            self._extra = decode_value(split_payload(self._flat_extra))
        return self._extra

    def publish(self, extra: object = None) -> int:
        """Publish the current values of `target` as the next version, and return its number.

        Only `src` may call it, and it never waits for a reader. `extra` is any picklable value to
        send along, such as an exploration rate.
        """
        return _PUBLISH.run(self._p2p, self, extra)

    def refresh(self, at_least: int | None = None) -> int:
        """Overwrite `target`, in place, with the newest version, and return its number.

        With `at_least`, it first waits for that version, unless `src` has closed this object or
        finished. If there is no new version, as on `src` itself, it copies nothing. If there is
        none and `src` has failed or is unreachable, it raises `PeerLostError`. Do not call it while
        a forward pass of `target` is running.
        """
        p2p = self._p2p
        is_observed = is_dynamo_compiling() or process.call_observers or p2p.group.settings.trace
        is_current = at_least is None and not is_observed and self._newest_count() == self._count
        if is_current and not self._lost_source():
            process.count_call()
            return self._first_version + self._count  # a shortcut: actors may ask at every step
        return _REFRESH.run(p2p, self, at_least)

    def close(self) -> None:
        """Stop publishing or following versions, without waiting for other ranks.

        Once `src` has closed, no `refresh` waits any more. Once another rank has closed, its
        `target` keeps the version that it has. Closing again does nothing.
        """
        if self._p2p.thread_local is process.thread_local:
            with self._copy_lock:
                self._close()
                self._slots = None

    def _share_slots(self, call: Call) -> Slots | None:
        """Set up shared memory for `src` and the ranks of its host. The other ranks get None."""
        group = call.group
        if group.size == 1:
            return None
        local_ranks = set(group.ranks).intersection(self._p2p.router.local_ranks)
        shares = self._root in local_ranks and len(local_ranks) > 1
        if not any(gather_small(call, shares)):
            return None
        with call.abandon_on_error(), rendezvous_in(group) as rendezvous:
            slots, problem = rendezvous.share_file(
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
        self._issued_count += 1  # first, so that an interrupted publish never has its number reused
        router, count = self._p2p.router, self._issued_count
        if self._remote_readers and router.zmq_link:
            self._p2p.lost_peers(None)  # This also tells an unreachable reader that it is cut off.
            closed = self._closed_ranks()
            readers = [rank for rank in self._remote_readers if rank not in closed]
            prefix = count.to_bytes(_COUNT_BYTES, "little") + flat_extra
            router.zmq_link.send_latest(readers, self._mailbox.id, spans, prefix)
        if self._slots:
            for reader in self._slots.write(spans, count, flat_extra):
                router.ring_doorbell(self._p2p.group.ranks[reader])
        self._set_current(count, flat_extra)

    def _newest_count(self) -> int:
        if slots := self._slots:
            return slots.newest_version()
        latest = self._mailbox.latest
        return _count_in(latest[0]) if latest else self._count

    def _read(self, spans: Spans) -> tuple[int, bytes]:
        if self._slots:
            return self._slots.read(spans)
        prefix, tensors = self._mailbox.latest
        copy_to_spans(np.frombuffer(tensors, np.uint8), spans)
        return _count_in(prefix), bytes(prefix[_COUNT_BYTES:])

    def _lost_source(self) -> LostPeers:
        """Return `src` and the cause, if `src` is lost while this rank still follows it."""
        p2p = self._p2p
        is_forked_child = p2p.thread_local is not process.thread_local
        is_over = self._is_closed or p2p.group.failure or is_forked_child
        return {} if is_over or self._is_root else p2p.lost_peers(self._root)

    def _poll_version(self, version: int) -> bool | None:
        """Return True if this version has arrived or never will, and None to keep waiting."""
        if slots := self._slots:
            slots.request_wakeup()
        self._p2p.router.make_progress()
        is_over = self._is_closed or self._has_closed(self._root)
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
        payload, _held = encode_value(extra)
        flat_extra = bytes(join_payload(payload))
    with self._copy_lock:
        if self._is_closed:
            raise OmnidistError("publish was called after these parameters were closed.")
        self._parameter_spans.read(self._write, flat_extra)
        version = self._first_version + self._count
    if process.call_observers:
        process.thread_local.thread.bytes_sent += self._parameter_spans.length + len(flat_extra)
    if len(process.thread_states) > 1:  # Another thread may be waiting for this version.
        p2p.router.ring_doorbell(p2p.router.rank)
    return version


def _refresh(p2p: P2PContext, arguments: tuple[PublishedParams, Any]) -> int:
    self, at_least = arguments
    if at_least is not None:
        # Negative is allowed: an actor that asks for `step - lag` starts below version 0.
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


def _count_in(prefix: memoryview) -> int:
    return int.from_bytes(prefix[:_COUNT_BYTES], "little")


_PUBLISH = P2PCall("publish", _publish)
_REFRESH = P2PCall("refresh", _refresh, ("at_least",))
