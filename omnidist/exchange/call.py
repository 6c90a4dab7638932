"""One call of a collective, on one rank."""

import operator
import pickle
import struct
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from omnidist.errors import MismatchError, OmnidistError, call_site, short_path
from omnidist.exchange.familiar import recall, remember
from omnidist.exchange.mismatch import CallInfo, describe, mismatch_error
from omnidist.exchange.overlap import are_apart, find_overlapping, refuse
from omnidist.exchange.plan import BUCKET_BYTES, Bucket, Plan, Spec, make_plan, signature_of
from omnidist.exchange.staging import Tensors, is_dense, stage, survey, unstage
from omnidist.transport import nccl
from omnidist.transport.base import Op
from omnidist.world.group import current_communicator
from omnidist.world.process import process

T = TypeVar("T")
# The tensors, their plan, their addresses, and whether those are the whole message as they stand.
Message = tuple[Tensors, Plan, list[int], bool]

_VOTE = struct.Struct("=d?")
_CALL_INFOS = signature_of("infos")
_STEP = 0x9E3779B97F4A7C15  # odd, so that each exchange within a call has its own signature
_64_BITS = (1 << 64) - 1


class _Votes(NamedTuple):
    weights: Sequence[float]
    all_able: bool  # every rank has all of the call's tensors on its own GPU


class Call:
    """The frame of every collective: `with Call("dist_sum") as call: ...`.

    Check the arguments inside the block, so that a rejected call is counted. Then set `options`
    to whatever all ranks must agree on besides the name and the tensors.

    The `try_` methods return None if the ranks' signatures differ. The caller must then
    `compare_calls`, and either settle the difference or raise `mismatch`. The others raise at once.
    """

    def __init__(self, name: str):
        self.name = name
        self.options = ""
        self.specs: tuple[Spec, ...] = ()  # what messages show as the call's tensors
        self.length = 0  # in bytes, of what this rank put in
        self._exchanges = self._salt = 0
        self._start = 0.0  # with `seconds` and `waited`, measured only for observers

    def __enter__(self) -> "Call":
        group = self.group = current_communicator()  # The code below is handed its group.
        try:
            group.baton.pop()
        except IndexError:
            raise self._second_call_error() from None
        if group.failure or process.bans:
            self._check_allowed()
        self.rank, self.size = group.rank, group.size
        group.call = self.name
        group.calls += 1
        settings = group.settings
        if group.rejected_calls or settings.strict:
            self._salt = signature_of(group.rejected_calls, settings.strict and call_site())
        if process.observers or settings.trace:
            self.waited = group.transport.waited()
            self._start = time.perf_counter()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        group = self.group
        if kind and not self._exchanges:
            # The peers did not see this call. Their next signature must not match ours.
            group.rejected_calls += 1
            group.calls -= 1
        group.baton.append(True)
        if self._start:
            self._report(error)
        if group.failure:
            group.free()

    def prepare(self, tensors: Tensors, op: Op | None, variant: Hashable = None) -> Message | None:
        """Plan a reduction, or with `op` None a broadcast. None if the tensors cannot be written
        in place as they are, since some are sparse or overlap; `refuse` then says which.

        `variant` is a part of the signature that ranks may settle.
        """
        key = self.name, self.options, variant, op, len(tensors)
        if familiar := recall(key, tensors):
            (plan, addresses), direct = familiar, True
        else:
            specs, addresses, direct = survey(tensors)
            if not direct and not all(map(is_dense, tensors)):
                return None
            plan = make_plan(key[:3], specs, op)
            if direct:
                remember(key, tensors, plan)
        if not (direct and are_apart(addresses, plan.sizes)):
            if find_overlapping(tensors):
                return None
            direct = direct and all(addresses)
        self.specs = self.specs or plan.specs
        self.length += plan.length
        return tensors, plan, addresses, direct and plan.whole

    def try_reduce(self, message: Message, op: Op, weight: float) -> float | None:
        """Reduce in place, and return the sum of the weights. If that is 0, nothing was written."""
        tensors, plan, addresses, direct = message
        group = self.group
        total: float | None = weight
        if self.size == 1:
            self._exchanges += 1
        else:
            if group.nccl and op in nccl.OPS and plan.length >= nccl.SHORTEST_BYTES:
                if not (votes := self._vote_on_nccl(plan, tensors, weight)):
                    return None
                if votes.all_able:
                    return self._reduce_on_gpus(plan, tensors, op, votes.weights)
            for bucket in plan.buckets:
                where, lengths, flat = (
                    (addresses, bucket.lengths, None)
                    if direct
                    else self._locate(bucket, tensors, addresses)
                )
                total = self._exchange(
                    group.transport.reduce, plan.signature, where, lengths, bucket.wire, op, weight
                )
                if not total:
                    break
                if flat is not None:
                    unstage(bucket, tensors, flat)
        if total:
            _bump_versions(tensors if direct else [t for t in tensors if t is not None])
        return total

    def try_reduce_copy(
        self, copy: Tensor, spec: Spec, op: Op, weight: float, variant: Hashable
    ) -> float | None:
        """The same for one new, contiguous tensor, which can overlap nothing and is in no graph."""
        plan = make_plan((self.name, self.options, variant), (spec,), op)
        if self.group.nccl or not (plan.whole and copy.is_cpu and (address := copy.data_ptr())):
            return self.try_reduce(self.prepare([copy], op, variant) or refuse([copy]), op, weight)
        self.specs = self.specs or plan.specs
        self.length += plan.length
        if self.size == 1:
            return weight
        reduce, wire = self.group.transport.reduce, plan.buckets[0].wire
        return self._exchange(reduce, plan.signature, [address], plan.sizes, wire, op, weight)

    def reduce(self, tensors: Tensors, op: Op, weight: float = 1.0) -> float:
        total = self.try_reduce(self.prepare(tensors, op) or refuse(tensors), op, weight)
        if total is None:
            raise self.mismatch(self.compare_calls())
        return total

    def broadcast(self, tensors: Tensors, source: int) -> None:
        _, plan, addresses, _ = self.prepare(tensors, None, source) or refuse(tensors)
        votes = None
        if self.group.nccl and plan.length >= nccl.SHORTEST_BYTES:
            votes = self._vote_on_nccl(plan, tensors, 1.0)
            if not votes:
                raise self.mismatch(self.compare_calls())
        if self.size == 1:
            self._exchanges += 1
        elif votes and votes.all_able:
            self._on_gpus(plan, tensors, lambda engine, flat: engine.broadcast(flat, source))
        else:
            broadcast = self.group.transport.broadcast
            for bucket in plan.buckets:
                where, lengths, flat = self._locate(bucket, tensors, addresses)
                if not self._exchange(broadcast, plan.signature, where, lengths, source):
                    raise self.mismatch(self.compare_calls())
                if flat is not None and self.rank != source:
                    unstage(bucket, tensors, flat)
        _bump_versions(tensors)

    def try_all_gather(self, payload: bytes, variant: Hashable = None) -> list[bytearray] | None:
        signature = signature_of(self.name, self.options, variant)
        self.length += len(payload)
        return self._exchange(self.group.transport.all_gather, signature, payload)

    def all_gather(self, payload: bytes = b"") -> list[bytearray]:
        """Every rank's payload. The ranks must agree on `specs` too."""
        specs = self.specs and tuple([spec and (spec[0], tuple(spec[1])) for spec in self.specs])
        parts = self.try_all_gather(payload, specs)
        if parts is None:
            raise self.mismatch(self.compare_calls())
        return parts

    def compare_calls(self, offer: object = None) -> list[CallInfo]:
        """After a mismatch, learn what every rank is doing. Raises unless it is this same call."""
        group = self.group
        own = CallInfo(
            self.name,
            self.options,
            self.specs,
            call_site(),
            group.rejected_calls,
            self._exchanges,
            offer,
        )
        self._salt = group.rejected_calls = 0
        parts = None
        while parts is None:  # A rank that was interrupted just now comes one exchange later.
            self._exchanges = 0
            parts = self._exchange(group.transport.all_gather, _CALL_INFOS, pickle.dumps(own))
        infos: list[CallInfo] = [pickle.loads(part) for part in parts]
        strict = group.settings.strict
        firm = {
            (each.name, each.options, each.rejected_calls, each.exchanges, strict and each.site)
            for each in infos
        }
        if len(firm) > 1:
            raise self.mismatch(infos)
        return infos

    def mismatch(self, infos: list[CallInfo]) -> MismatchError:
        return mismatch_error(infos, self.group)

    def check_rank(self, name: str, rank: Any) -> int:
        """Check an argument such as `src`, and make it one of the call's options."""
        try:
            index = operator.index(rank)
        except TypeError:
            index = None
        if index is None or isinstance(rank, bool):
            raise TypeError(f"{name} must be a rank, an int, not {rank!r}")
        if not 0 <= index < self.size:
            raise ValueError(
                f"{name} must be a rank from 0 to {self.size - 1}{self.group.in_group}, not {rank}"
            )
        self.options += f"{', ' if self.options else ''}{name}={index}"
        return index

    def _second_call_error(self) -> OmnidistError:
        if failure := self.group.failure:
            return failure[0](failure[1])
        self.group.rejected_calls += 1
        return OmnidistError(
            f"{self.name} was called while another collective runs{self.group.in_group}. "
            "Make a group's collectives from one thread at a time, and none from a signal handler."
        )

    def _check_allowed(self) -> None:
        group = self.group
        try:
            group.raise_if_failed()
            for ban in process.bans[:]:
                with_others = group.size > 1 and ban.group.size > 1
                if ban.group is group or (with_others and ban.thread is process.local.thread):
                    group.rejected_calls += 1
                    raise OmnidistError(f"{self.name} was called {ban.where}")
        except BaseException:
            group.baton.append(True)
            if group.failure:
                group.free()
            raise

    def _vote_on_nccl(self, plan: Plan, tensors: Tensors, weight: float) -> _Votes | None:
        """None if the signatures differ, as from any exchange."""
        assert self.group.nccl
        device = self.group.nccl.device
        own = _VOTE.pack(
            weight, all(tensor is None or tensor.device == device for tensor in tensors)
        )
        parts = self._exchange(self.group.transport.all_gather, plan.signature, own)
        if parts is None:
            return None
        weights, able = zip(*map(_VOTE.unpack, parts), strict=True)
        return _Votes(weights, all(able))

    def _reduce_on_gpus(
        self, plan: Plan, tensors: Tensors, op: Op, weights: Sequence[float]
    ) -> float:
        if total := sum(weights):
            self._on_gpus(plan, tensors, lambda engine, flat: engine.reduce(flat, op, weights))
            _bump_versions([tensor for tensor in tensors if tensor is not None])
        return total

    def _on_gpus(
        self, plan: Plan, tensors: Tensors, exchange: Callable[[nccl.Nccl, Tensor], None]
    ) -> None:
        engine = self.group.nccl
        assert engine
        try:
            with torch.inference_mode():
                for bucket in plan.buckets:
                    flat = stage(bucket, tensors, self._buffer(), engine.device)
                    exchange(engine, flat)
                    unstage(bucket, tensors, flat)
        except BaseException as error:
            self.group.abandon(error)
            raise

    def _exchange(self, method: Callable[..., T], signature: int, *arguments: object) -> T:
        if self._salt or self._exchanges:
            signature = (signature + self._salt + self._exchanges * _STEP) & _64_BITS
        self._exchanges += 1
        try:
            result = method(signature, *arguments)
            self.group.exchanges += 1
        except BaseException as error:
            error.__suppress_context__ = True
            self.group.abandon(error)
            raise
        return result

    def _locate(
        self, bucket: Bucket, tensors: Tensors, addresses: list[int]
    ) -> tuple[list[int], tuple[int, ...], Tensor | None]:
        """The bucket as a message, and the staging tensor behind it if it needs one."""
        if not bucket.converted:
            where = [addresses[i] + offset for i, offset in bucket.offsets if addresses[i]]
            if len(where) == len(bucket.lengths):
                return where, bucket.lengths, None
        flat = stage(bucket, tensors, self._buffer())
        return [flat.data_ptr()], (flat.nbytes,), flat

    def _buffer(self) -> Tensor:
        """One for all of a group's buckets: fresh aligned blocks fragment the heap."""
        if self.group.buffer is None:
            self.group.buffer = torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cpu")
        return self.group.buffer

    def _report(self, error: object) -> None:
        group = self.group
        self.seconds = time.perf_counter() - self._start
        self.waited = group.transport.waited() - self.waited
        for observer in process.observers[:]:
            observer(self)
        if not group.settings.trace:
            return
        outcome = f"raised {type(error).__name__} after" if error else "took"
        sys.stderr.write(
            f"omnidist: rank {group.job_rank} #{group.calls} "
            f"{describe(self.name, self.options, self.specs)} at {short_path(call_site())}"
            f"{group.in_group} {outcome} {self.seconds * 1e6:.0f} us\n"
        )


def _bump_each_version(tensors: Any) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


# Writing by pointer goes unseen by autograd, which could then use a stale saved tensor.
_bump_versions: Callable[[Any], None] = (
    torch.autograd.graph.increment_version if torch.__version__ >= "2.5" else _bump_each_version
)
