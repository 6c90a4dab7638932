"""A learner's parameters, for actors that copy the newest whenever it suits them."""

import threading
from functools import partial
from typing import Any

import numpy as np
from torch.compiler import is_dynamo_compiling

from omnidist.arrays.message_codec import pack, unpack
from omnidist.arrays.modules import Target, leaves
from omnidist.arrays.parameter_spans import Weights
from omnidist.calls.call import Call, Errand
from omnidist.calls.modes import eager
from omnidist.errors import OmnidistError
from omnidist.ops.state import copy_state
from omnidist.rl.endpoint import CLOSED, Outlet
from omnidist.runtime.p2p_context import Absences, Mail
from omnidist.runtime.process import process
from omnidist.runtime.subgroups import share_in_group
from omnidist.system.arguments import check_int
from omnidist.transport.p2p.envelope import Letter, flatten, unflatten
from omnidist.transport.p2p.shm import Shelf
from omnidist.transport.spans import Spans
from omnidist.transport.spans import unpack as unpack_spans

_VERSION = -2  # a note: the version's count and its extra, and then its tensors
_COUNT_BYTES = 8
_UNOPENED = object()


class PublishedParams(Outlet):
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
            items = leaves(target)
            self._weights = Weights(target, items)
            self._open(call, src)
            copy_state(call, items, src)
            self._shelf = self._share_shelf(call)
            self._first = int(call.all_gather(b"%d" % version)[src])
        self._count = self._issued = 0  # of the version that the target holds, from the first
        self._flat_extra = b""
        self._extra: Any = None
        self._copying = threading.RLock()
        self._remote = [r for r in call.group.others if not self._shares_memory_with(r)]

    @property
    def version(self) -> int:
        """The number of the version that `target` holds; on `src`, of the last one published."""
        return self._first + self._count

    @property
    def extra(self) -> Any:
        """A copy of the value that was published with that version; None for the first."""
        if self._extra is _UNOPENED:
            self._extra = unpack(unflatten(bytearray(self._flat_extra)))
        return self._extra

    def publish(self, extra: object = None) -> int:
        """Make `target`'s present values the next version, and return its number. Only on `src`.

        `extra` is any value that pickles, such as an exploration rate. It waits for no reader.
        """
        return _PUBLISH.run(self._mail, self, extra)

    def refresh(self, at_least: int | None = None) -> int:
        """Overwrite `target`, in place, with the newest version, and return its number.

        With `at_least` it first waits for that version, unless `src` has closed this or finished.
        With nothing new, as on `src`, it copies nothing. It must not run beside a forward pass.
        If nothing is new and `src` has failed or is out of reach, it raises `PeerLostError`.
        """
        mail = self._mail
        is_seen = is_dynamo_compiling() or process.observers or mail.group.settings.trace
        is_current = at_least is None and not is_seen and self._newest() == self._count
        if is_current and not self._absent_source():
            process.local.thread  # noqa: B018 (Now this thread has used omnidist.)
            return self._first + self._count  # Actors may ask at every step.
        return _REFRESH.run(mail, self, at_least)

    def close(self) -> None:
        """Local. On `src` it says that no version will follow, so that no `refresh` waits.

        On another rank `target` keeps its version from then on. Calling it again does nothing.
        """
        if self._mail.local is process.local:
            with self._copying:
                self._close()
                self._shelf = None

    def _shares_memory_with(self, rank: int) -> bool:
        post = self._mail.post
        return post.routes[rank] is post.lanes

    def _share_shelf(self, call: Call) -> Shelf | None:
        """Among `src` and the ranks of its host."""
        group = call.group
        if group.size == 1:
            return None
        lanes = self._mail.post.lanes
        here = [rank for rank in group.ranks if lanes and rank in lanes.ranks]
        shares = self._hub in here and len(here) > 1
        if not any(map(any, call.all_gather(bytes([shares])))):
            return None
        with call.guarded():
            shelf, problem = share_in_group(
                group,
                group.ranks.index(self._hub) if shares else group.rank,
                partial(Shelf.create, group.size),
                lambda file: Shelf(file, group.rank, group.size, self._weights.length),
            )
        if not shelf:
            raise OmnidistError(f"PublishedParams cannot have shared memory: {problem}.")
        return shelf if shares else None

    def _hold(self, count: int, flat_extra: bytes) -> None:
        self._flat_extra, self._extra = flat_extra, _UNOPENED if flat_extra else None
        self._count = count

    def _write(self, spans: Spans, flat_extra: bytes) -> None:
        self._issued += 1  # first: after an interrupt, readers may have had this number
        post, count = self._mail.post, self._issued
        if self._remote and post.courier:
            self._mail.absent(None)  # A reader that is out of reach learns of that from this look.
            gone = self._closers()
            readers = [rank for rank in self._remote if rank not in gone]
            lead = count.to_bytes(_COUNT_BYTES, "little") + flat_extra
            post.courier.offer(readers, self._tray.number, _VERSION, spans, lead)
        if self._shelf:
            for reader in self._shelf.write(spans, count, flat_extra):
                post.bell.ring(self._mail.group.ranks[reader])
        self._hold(count, flat_extra)

    def _newest(self) -> int:
        """The count."""
        if shelf := self._shelf:
            return shelf.count()
        note = self._tray.notes.get((self._hub, _VERSION))
        return _count_of(note) if note else self._count

    def _read(self, spans: Spans) -> tuple[int, bytes]:
        if self._shelf:
            return self._shelf.read(spans)
        note = self._tray.notes[self._hub, _VERSION]
        lead, tensors = note[4]
        unpack_spans(np.frombuffer(tensors, np.uint8), spans)
        return _count_of(note), bytes(lead[_COUNT_BYTES:])

    def _absent_source(self) -> Absences:
        """Return `src` with the cause, if it has gone while this rank still follows it."""
        mail = self._mail
        is_over = self._is_closed or mail.group.failure or mail.local is not process.local
        return {} if is_over or self._is_hub else mail.absent(self._hub)

    def _has_come(self, version: int) -> bool | None:
        if shelf := self._shelf:
            shelf.ask()
        self._mail.post.sort()
        is_over = self._is_closed or (self._hub, CLOSED) in self._tray.notes
        return is_over or self._first + self._newest() >= version or None

    def _judge_source(self, absent: Absences) -> bool | None:
        self._mail.raise_for_failures("refresh", absent)
        return bool(absent) or None


def _publish(mail: Mail, arguments: tuple[PublishedParams, object]) -> int:
    self, extra = arguments
    if not self._is_hub:
        raise OmnidistError(
            f"Only rank {self._hub} can publish these parameters{mail.group.in_group}, not rank "
            f"{mail.group.job_rank}."
        )
    flat_extra = b""
    if extra is not None:
        outline, spans, _held = pack(extra)
        flat_extra = bytes(flatten(outline, spans))
    with self._copying:
        if self._is_closed:
            raise OmnidistError("publish was called after these parameters were closed.")
        self._weights.read(self._write, flat_extra)
        version = self._first + self._count
    if process.observers:
        process.local.thread.put_in += self._weights.length + len(flat_extra)
    if len(process.users) > 1:  # Another thread may wait for it.
        mail.post.ring()
    return version


def _refresh(mail: Mail, arguments: tuple[PublishedParams, Any]) -> int:
    self, at_least = arguments
    if at_least is not None:
        # An actor that allows itself some lag asks for a negative one at first.
        at_least = check_int("at_least", at_least, None, hint=" or None")
    if at_least is not None and self._first + self._newest() < at_least:
        mail.wait("refresh", partial(self._has_come, at_least), self._hub, self._judge_source)
    elif (absent := self._absent_source()) and not self._has_come(self.version + 1):
        self._judge_source(absent)
    if self._newest() > self._count and not self._is_hub:
        with self._copying:
            if not self._is_closed:
                self._hold(*self._weights.overwrite(self._read))
    return self._first + self._count


def _count_of(note: Letter) -> int:
    return int.from_bytes(note[4][0][:_COUNT_BYTES], "little")


_PUBLISH = Errand("publish", _publish)
_REFRESH = Errand("refresh", _refresh, ("at_least",))
