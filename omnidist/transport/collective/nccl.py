"""Carries collectives over NCCL, for large tensors that every rank holds on its own GPU.

The CPU's transport first compares the signatures and passes the weights. So a mismatch, a stall or
a lost rank is reported there, before NCCL could hang on it.

A rank can still fail after that, and its peers' GPU kernels would then spin for ever. So the CPU
waits for each operation to finish, and only then makes the caller's CUDA stream depend on it.
"""

import math
import os
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from omnidist.system.threads import in_background, leak
from omnidist.transport.collective.base import EVERYONE, Op
from omnidist.transport.collective.reduce import scale_weights

# Other operations use the CPU's transport: NCCL's min and max drop NaN, and it has no bitwise ones.
OPS = (Op.SUM, Op.MEAN, Op.IDEMPOTENT_MEAN)
# Shorter data, such as a scalar, also uses the CPU's transport, since NCCL needs extra exchanges.
SHORTEST_BYTES = 4096
BUCKET_BYTES = 25 << 20  # as in DistributedDataParallel
_ERROR_HANDLING_VARIABLE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_ABORT_SECONDS = 3  # An abort can hang too, and the script may still need to clean up.

# Returns once the given check has passed on every rank, and raises if a rank is lost first.
WaitForAll = Callable[[Callable[[], bool]], None]


def connect(
    store: dist.Store, name: str, rank: int, ranks: Sequence[int], timeout: timedelta
) -> Any:
    """Return an NCCL group of these world ranks. Unlike `new_group`, no other rank takes part."""
    engine: Any = dist.ProcessGroupNCCL
    options = engine.Options()
    options._timeout, options.group_name, options.global_ranks_in_group = timeout, name, list(ranks)
    # By default torch kills a rank whose peer has gone, before it can clean up. Only this variable
    # turns that off, and torch reads it as it creates a group. Restore it for the script's groups.
    earlier, os.environ[_ERROR_HANDLING_VARIABLE] = os.environ.get(_ERROR_HANDLING_VARIABLE), "0"
    try:
        return engine(store, rank, len(ranks), options)
    finally:
        del os.environ[_ERROR_HANDLING_VARIABLE]
        if earlier is not None:
            os.environ[_ERROR_HANDLING_VARIABLE] = earlier


def disconnect(group: Any) -> None:
    """Shut the group down cleanly, which may wait for the other ranks."""
    (getattr(group, "shutdown", None) or group._shutdown)()  # `_shutdown` before torch 2.7


def abort(group: Any) -> None:
    """Stop this rank's GPU kernels. Each peer has to stop its own."""
    (getattr(group, "abort", None) or group._shutdown)()  # In torch 2.4 `_shutdown` aborts.


class Nccl:
    """Runs collectives on tensors that are on `device`, in any torch process group."""

    def __init__(
        self, device: torch.device, connect: Callable[[], Any], disconnect: Callable[[Any], object]
    ):
        """Keep `connect`, which returns the process group, to be called at the first collective."""
        self.device = device
        self._connect, self._disconnect = connect, disconnect
        self._group: Any = None

    def reduce(
        self, wait: WaitForAll, flat: Tensor, op: Op, weights: Sequence[float], root: int
    ) -> None:
        """Reduce in place. Only the root's result is valid. Some weight must be above 0."""
        group = self._connected()
        values = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
        add_up = group.allreduce if root == EVERYONE else partial(group.reduce, root=root)
        if op is Op.SUM:
            self._run(wait, add_up, values)
            return
        scaled, divisor = scale_weights(weights)
        unit = 2.0 ** -math.ceil(math.log2(divisor))  # so that the sum cannot overflow
        own, divisor = scaled[group.rank()] * unit, divisor * unit
        if op is Op.IDEMPOTENT_MEAN:
            bounds = torch.stack([values, -values])
            if not own:
                bounds.fill_(-math.inf)
            self._run(wait, group.allreduce, bounds, dist.ReduceOp.MAX)
        if not own:
            values.zero_()  # Multiplying would keep a NaN.
        elif own != 1:
            values.mul_(own)
        self._run(wait, add_up, values)
        # Divide by a tensor. Given a number, CUDA multiplies by its inverse, which is inexact.
        values.div_(values.new_full((), divisor))
        if op is Op.IDEMPOTENT_MEAN:
            same = (bounds[0] == -bounds[1]) & ~values.isnan()
            torch.where(same, bounds[0], values, out=values)

    def broadcast(self, wait: WaitForAll, flat: Tensor, source: int) -> None:
        self._run(wait, self._connected().broadcast, flat.view(torch.uint8), source)

    def gather_scatter(
        self,
        wait: WaitForAll,
        tensors: Sequence[Tensor],
        lengths: list[int],
        root: int,
        to_root: bool,
    ) -> list[Tensor]:
        """Like `transfers.gather_scatter`, but return what arrives, shaped like `tensors`."""
        group = self._connected()
        rank, zeros = group.rank(), [0] * len(lengths)
        if rank != root:
            lengths = [lengths[rank] if peer == root else 0 for peer in range(len(lengths))]
        nothing = torch.empty(0, dtype=torch.uint8, device=self.device)
        if (rank == root) != to_root:
            sent = torch.cat([nothing, *map(_as_bytes, tensors)])
            self._run(wait, group.alltoall_base, nothing, sent, zeros, lengths)
            return []
        received = nothing.new_empty(sum(lengths))
        self._run(wait, group.alltoall_base, received, nothing, lengths, zeros)
        parts = zip(received.split([each.nbytes for each in tensors]), tensors, strict=False)
        return [part.view(like.dtype).view(like.shape) for part, like in parts]

    def all_gather(self, wait: WaitForAll, rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Return every rank's rows, given their counts. They travel padded to one length."""
        shape = max(counts), *rows.shape[1:]
        own = torch.empty(shape, dtype=rows.dtype, device=self.device)
        own[: len(rows)] = rows.detach()
        joined = own.new_empty(len(counts), *shape)
        self._run(wait, self._connected()._allgather_base, _as_bytes(joined), _as_bytes(own))
        return [part[:count] for part, count in zip(joined, counts, strict=True)]

    def close(self, clean: bool) -> None:
        """Disconnect if `clean`. Otherwise abort, since disconnecting waits for the peers."""
        group, self._group = self._group, None
        if group is None:
            return
        if clean:
            self._disconnect(group)
        else:
            leak(group)
            futures.wait([in_background(partial(abort, group))], _ABORT_SECONDS)

    def _connected(self) -> Any:
        if self._group is None:
            self._group = self._connect()
        return self._group

    def _run(self, wait: WaitForAll, operation: Callable[..., Any], *arguments: object) -> None:
        """Launch an operation on the caller's CUDA stream, and wait until every rank finishes it.

        NCCL makes each connection when an operation first needs it. That launch blocks its thread,
        ignoring signals, until the peers launch too. So every launch runs in the background.
        """
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

        def launch() -> Any:
            if stream is not None:
                torch.cuda.set_stream(stream)
            return operation(*arguments)

        launched = in_background(launch)
        wait(lambda: launched.done() and _has_finished(launched.result()))


def _has_finished(work: Any) -> bool:
    """Return whether the work is done. If so, raise its error or make the CUDA stream await it."""
    return bool(work.is_completed() and work.wait())


def _as_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes, as a view if possible, since NCCL lacks some dtypes."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One element may have any stride.
