"""Reduces, broadcasts and gathers tensors on the Python path, through host memory or NCCL.

The `try_` functions return None if the ranks' signatures differ, as `Call.exchange` does.
"""

import contextlib
import math
import struct
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from threading import Lock, current_thread, main_thread
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed import DistBackendError

from omnidist.arrays.overlap import check_no_overlap
from omnidist.arrays.plan import BUCKET_BYTES, Bucket, Plan, make_plan, specs_of
from omnidist.arrays.staging import StagedBucket, overwrite_all
from omnidist.arrays.tensors import (
    Locations,
    Tensors,
    from_bytes,
    in_host_memory,
    locate,
    locate_all,
    mark_written,
)
from omnidist.calls.call import Call
from omnidist.runtime.process import process
from omnidist.system.clock import back_off
from omnidist.transport.collective import nccl
from omnidist.transport.collective.base import EVERYONE, POLL_SECONDS, Op
from omnidist.transport.payload import Payload
from omnidist.transport.spans import Spans

T = TypeVar("T")
_Exchange = Callable[[Bucket, Spans], T]  # passes one bucket's memory to the transport

_NCCL_PROPOSAL = struct.Struct("=d?")  # `_try_nccl`'s `amount`, and whether a rank can use NCCL
# Two groups' kernels on one GPU can deadlock, unless every rank launches them in the same order.
_NCCL_LOCK = Lock()


def reduce(
    call: Call, tensors: Tensors, op: Op, weight: float = 1.0, root: int = EVERYONE
) -> float:
    """Reduce in place on `root`. Return the sum of the weights; if it is 0, nothing is written."""
    locations = locate_all(tensors)
    if root in (call.rank, EVERYONE):
        check_no_overlap(locations)
    return call.require_match(try_reduce(call, locations, op, weight, root=root))


def try_reduce(
    call: Call,
    locations: Locations,
    op: Op,
    weight: float,
    variant: Hashable = None,
    root: int = EVERYONE,
) -> float | None:
    """Like `reduce`, for tensors known not to overlap. `variant` is added to the signature."""
    plan, tensors = _plan(call, locations, op, variant)
    writes, transport = root in (call.rank, EVERYONE), call.group.transport

    def over_nccl(engine: nccl.Nccl, wait: nccl.WaitForAll, weights: Sequence[float]) -> float:
        if total := sum(weights):
            _exchange_on_gpus(
                call, plan, locations, writes, lambda x: engine.reduce(wait, x, op, weights, root)
            )
        return total

    def exchange(bucket: Bucket, spans: Spans) -> float | None:
        accumulator = bucket.accumulator
        return call.exchange(transport.reduce, plan.signature, spans, accumulator, op, weight, root)

    length = op in nccl.OPS and plan.length
    total = _try_nccl(call, plan.signature, tensors, weight, length, over_nccl)
    if total is NotImplemented:
        total = _exchange_on_host(call, plan, locations, writes, exchange)
    if total and writes:
        mark_written(tensors)
    return total


def broadcast(call: Call, tensors: Tensors, source: int) -> None:
    check_no_overlap(locations := locate_all(tensors))
    plan, tensors = _plan(call, locations, None, source)
    writes, transport = call.rank != source, call.group.transport

    def over_nccl(engine: nccl.Nccl, wait: nccl.WaitForAll, _: object) -> bool:
        return _exchange_on_gpus(
            call, plan, locations, writes, lambda x: engine.broadcast(wait, x, source)
        )

    def exchange(bucket: Bucket, spans: Spans) -> bool | None:
        return call.exchange(transport.broadcast, plan.signature, spans, source)

    outcome = _try_nccl(call, plan.signature, tensors, 1, plan.length, over_nccl)
    if call.require_match(outcome) is NotImplemented:
        call.require_match(_exchange_on_host(call, plan, locations, writes, exchange))
    mark_written(tensors)


def gather_scatter(
    call: Call, tensors: Sequence[Tensor], lengths: list[int], root: int, to_root: bool
) -> None:
    """Move one tensor from each rank to the root if `to_root`, or else from the root to each rank.

    No third rank sees the data. The root passes one tensor for each other rank that takes part.
    `lengths` holds the size of every rank's tensor, in bytes.
    """
    receives = (call.rank == root) == to_root
    lengths = [0 if rank == root else length for rank, length in enumerate(lengths)]
    signature = call.signature(variant := (call.specs, tuple(lengths), root, to_root))
    call.length += 0 if receives else sum(tensor.nbytes for tensor in tensors)
    locations = list(map(locate, tensors))

    def over_nccl(engine: nccl.Nccl, wait: nccl.WaitForAll, _: object) -> list[Tensor]:
        return engine.gather_scatter(wait, tensors, lengths, root, to_root)

    arrived = call.require_match(_try_nccl(call, signature, tensors, 1, max(lengths), over_nccl))
    if arrived is NotImplemented:
        on_host = [in_host_memory(location, with_values=not receives) for location in locations]
        payloads: list[Payload] = [[] for _ in lengths]
        peers = [rank for rank in range(call.size) if rank != root] if call.rank == root else [root]
        for peer, location in zip(peers, on_host, strict=False):
            payloads[peer].append(location.span)
        nothing: list[Payload] = [[]] * call.size
        sent, received = (nothing, payloads) if receives else (payloads, nothing)
        call.require_match(call.try_alltoallv(sent, received, variant))
        arrived = [location.tensor for location in on_host]
    if receives:
        overwrite_all([location.tensor for location in locations], arrived)


def try_gather_rows(call: Call, rows: Tensor, terms: Hashable = None) -> list[Tensor] | None:
    """Return every rank's rows, on the CPU or the GPU. Only the number of rows may differ by rank.

    The caller must have checked `rows` with `locate`. `terms` only go into the signature.
    """
    dtype, trailing = rows.dtype, tuple(rows.shape[1:])
    variant = dtype, trailing, terms
    row_length = math.prod(trailing) * dtype.itemsize

    def over_nccl(
        engine: nccl.Nccl, wait: nccl.WaitForAll, counts: Sequence[float]
    ) -> list[Tensor]:
        if sum(counts) * row_length < nccl.SHORTEST_BYTES:
            return NotImplemented  # type: ignore[no-any-return]
        call.length += rows.nbytes
        return engine.all_gather(wait, rows, list(map(int, counts)))

    # The other ranks' lengths are not known yet, so ask about NCCL whatever our length is.
    signature = call.signature(variant)
    gathered = _try_nccl(call, signature, [rows], len(rows), nccl.SHORTEST_BYTES, over_nccl)
    if gathered is not NotImplemented:
        return gathered
    # If the rows have no elements, send the number of rows instead.
    location = in_host_memory(locate(rows))
    call.length += rows.nbytes
    sent = [location.span if row_length else b"%d" % len(rows)]
    if (parts := call.try_alltoallv([sent], None, variant)) is None:
        return None
    return [
        from_bytes(part, dtype, (len(part) // row_length, *trailing))
        if row_length
        else from_bytes(bytearray(), dtype, (int(part), *trailing))
        for [part] in parts
    ]


def _plan(
    call: Call, locations: Locations, op: Op | None, variant: Hashable
) -> tuple[Plan, Tensors]:
    tensors = [location.tensor if location else None for location in locations]
    plan = make_plan((call.name, call.options, variant), specs_of(tensors), op, BUCKET_BYTES)
    call.specs = call.specs or plan.specs
    call.length += plan.length
    return plan, tensors


def _try_nccl(
    call: Call,
    signature: int,
    tensors: Tensors,
    amount: float,
    length: int,
    run: Callable[[nccl.Nccl, nccl.WaitForAll, Sequence[float]], T],
) -> T | None:
    """If `length` bytes are worth NCCL and every rank can use it, return the result of `run`.

    `run` is given every rank's `amount`, such as its weight. Returns NotImplemented if the data
    must go through host memory instead, and None if the signatures differ.
    """
    engine = call.group.nccl
    if not engine or length < nccl.SHORTEST_BYTES:
        return NotImplemented  # type: ignore[no-any-return]
    is_able = all(tensor is None or tensor.device == engine.device for tensor in tensors)
    with call.abandon_on_error(), contextlib.ExitStack() as stack:
        if is_able := is_able and _thread_may_use_nccl() and _NCCL_LOCK.acquire(blocking=False):
            stack.callback(_NCCL_LOCK.release)
        proposals = call.try_alltoallv([[_NCCL_PROPOSAL.pack(amount, is_able)]], None, signature)
        if proposals is None:
            return None
        amounts, able = zip(*(_NCCL_PROPOSAL.unpack(*each) for each in proposals), strict=True)
        return run(engine, partial(_wait_for_all, call), amounts) if all(able) else NotImplemented


def _thread_may_use_nccl() -> bool:
    """Return whether this thread may use NCCL. With several groups, only the main thread may.

    Otherwise a race for `_NCCL_LOCK` would choose the transport, and so the result's bits. Backward
    passes are exempt: on a GPU they end in torch's own thread, where the calling thread is unknown.
    """
    in_backward = torch._C._current_graph_task_id() != -1
    return not process.subgroups or in_backward or current_thread() is main_thread()


def _wait_for_all(call: Call, is_done: Callable[[], bool]) -> None:
    """Wait until an NCCL operation has finished on every rank. Ctrl-C or a lost peer raises."""
    start = polled = time.monotonic()
    try:
        while not is_done():
            if (now := time.monotonic()) - polled >= POLL_SECONDS:
                call.group.poll()
                polled = now
            back_off(start, POLL_SECONDS)
    except DistBackendError as error:
        call.group.raise_connection_lost(str(error))
    # Confirm with all ranks: if a peer aborts, our GPU kernel may end normally, but with garbage.
    call.barrier()


def _exchange_on_host(
    call: Call, plan: Plan, locations: Locations, writes: bool, exchange: _Exchange[T]
) -> T:
    """Exchange the buckets in turn, stopping at a false outcome, and return the last outcome."""
    if len(plan.buckets) == 1:
        return _exchange_bucket(call, plan.buckets[0], locations, writes, exchange)
    with call.abandon_on_error():
        for bucket in plan.buckets:
            if not (outcome := _exchange_bucket(call, bucket, locations, writes, exchange)):
                break
    return outcome


def _exchange_bucket(
    call: Call, bucket: Bucket, locations: Locations, writes: bool, exchange: _Exchange[T]
) -> T:
    size = bucket.dtype.itemsize
    spans = [
        (location.start + start * size, (stop - start) * size)
        for index, start, stop in bucket.pieces
        if (location := locations[index]) and location.is_direct
    ]
    if call.size == 1 or (len(spans) == len(bucket.pieces) and not bucket.converted):
        return exchange(bucket, spans)
    with torch.inference_mode():
        return _exchange_staged(call, bucket, locations, writes, exchange)


def _exchange_staged(
    call: Call, bucket: Bucket, locations: Locations, writes: bool, exchange: _Exchange[T]
) -> T:
    first = locations[bucket.pieces[0][0]]
    assert first
    staged = host = StagedBucket(call.group.staging_buffers, bucket, locations, first.tensor.device)
    staged.copy_in()
    if not first.tensor.is_cpu:  # Join the pieces on their device, so one copy moves them all.
        host = StagedBucket(call.group.staging_buffers, bucket, locations, torch.device("cpu"))
        host.flat.copy_(staged.flat)
    outcome = exchange(bucket, [(host.flat.data_ptr(), bucket.length)])
    if outcome and writes:
        if host is not staged:
            staged.flat.copy_(host.flat)
        staged.copy_out()
    return outcome


def _exchange_on_gpus(
    call: Call, plan: Plan, locations: Locations, writes: bool, exchange: Callable[[Tensor], None]
) -> bool:
    group = call.group
    assert group.nccl
    with torch.inference_mode():
        for bucket in make_plan(None, plan.specs, plan.op, nccl.BUCKET_BYTES).buckets:
            staged = StagedBucket(group.staging_buffers, bucket, locations, group.nccl.device)
            exchange(staged.copy_in())
            if writes:
                staged.copy_out()
    return True
