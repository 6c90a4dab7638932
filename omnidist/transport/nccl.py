"""NCCL, for large messages that every rank holds on its own GPU.

It stands beside the CPU's transport, which first compares the signatures and passes the weights.
So a mismatch, a stall or a lost rank is reported there, before NCCL could hang on it.
"""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from omnidist.transport.base import EVERYONE, Op
from omnidist.transport.fold import scale_weights
from omnidist.transport.gloo import leak

# The others go through the host: NCCL's min and max drop NaN, and it has no bitwise operations.
OPS = (Op.SUM, Op.MEAN, Op.STEADY_MEAN)
# Shorter messages, such as scalars, also go through the host, and save the extra round.
SHORTEST_BYTES = 4096
BUCKET_BYTES = 25 << 20  # as in DistributedDataParallel


def connect(
    store: dist.Store, name: str, rank: int, ranks: Sequence[int], timeout: timedelta
) -> Any:
    """A group of NCCL's among `ranks` of the job. `new_group` would need the other ranks too."""
    engine: Any = dist.ProcessGroupNCCL
    options = engine.Options()
    options._timeout, options.group_name, options.global_ranks_in_group = timeout, name, list(ranks)
    return engine(store, rank, len(ranks), options)


def disconnect(group: Any) -> None:
    """May wait for the other ranks."""
    (getattr(group, "shutdown", None) or group._shutdown)()  # the latter before torch 2.7


class Nccl:
    """Works on tensors on `device`, and never waits for it. The tests also run it on gloo."""

    def __init__(
        self, device: torch.device, connect: Callable[[], Any], disconnect: Callable[[Any], object]
    ):
        """`connect` gives one of torch's groups. It is called at first use, if there is any."""
        self.device = device
        self._connect, self._disconnect = connect, disconnect
        self._group: Any = None

    def reduce(self, flat: Tensor, op: Op, weights: Sequence[float], root: int) -> None:
        """In place; but only the root's result counts. At least one weight is above 0."""
        group = self._connected()
        values = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
        add_up = group.allreduce if root == EVERYONE else partial(group.reduce, root=root)
        if op is Op.SUM:
            add_up(values).wait()
            return
        scaled, divisor = scale_weights(weights)
        unit = 2.0 ** -math.ceil(math.log2(divisor))  # so that the sum cannot overflow
        own, divisor = scaled[group.rank()] * unit, divisor * unit
        if op is Op.STEADY_MEAN:
            bounds = torch.stack([values, -values])
            if not own:
                bounds.fill_(-math.inf)
            group.allreduce(bounds, dist.ReduceOp.MAX).wait()
        if not own:
            values.zero_()  # Multiplying would keep a NaN.
        elif own != 1:
            values.mul_(own)
        add_up(values).wait()
        values.div_(values.new_full((), divisor))  # Given a number, CUDA multiplies by 1/divisor.
        if op is Op.STEADY_MEAN:
            same = (bounds[0] == -bounds[1]) & ~values.isnan()
            torch.where(same, bounds[0], values, out=values)

    def broadcast(self, flat: Tensor, source: int) -> None:
        self._connected().broadcast(flat.view(torch.uint8), source).wait()

    def route(
        self, tensors: Sequence[Tensor], lengths: list[int], root: int, inward: bool
    ) -> list[Tensor]:
        """As `Transport.route`. What arrives is returned, in new tensors like the given ones."""
        group = self._connected()
        rank, silent = group.rank(), [0] * len(lengths)
        if rank != root:
            lengths = [lengths[rank] if peer == root else 0 for peer in range(len(lengths))]
        nothing = torch.empty(0, dtype=torch.uint8, device=self.device)
        if (rank == root) != inward:
            sent = torch.cat([nothing, *map(_as_bytes, tensors)])
            group.alltoall_base(nothing, sent, silent, lengths).wait()
            return []
        received = nothing.new_empty(sum(lengths))
        group.alltoall_base(received, nothing, lengths, silent).wait()
        parts = zip(received.split([each.nbytes for each in tensors]), tensors, strict=False)
        return [part.view(like.dtype).view(like.shape) for part, like in parts]

    def all_gather(self, rows: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """Every rank's rows, given their numbers. NCCL wants equal lengths, so they are padded."""
        shape = max(counts), *rows.shape[1:]
        own = torch.empty(shape, dtype=rows.dtype, device=self.device)
        own[: len(rows)] = rows.detach()
        joined = own.new_empty(len(counts), *shape)
        self._connected()._allgather_base(_as_bytes(joined), _as_bytes(own)).wait()
        return [part[:count] for part, count in zip(joined, counts, strict=True)]

    def close(self, clean: bool) -> None:
        """Disconnecting waits for the peers, so after a failure it is left undone."""
        group, self._group = self._group, None
        if group is not None:
            (self._disconnect if clean else leak)(group)

    def _connected(self) -> Any:
        if self._group is None:
            self._group = self._connect()
        return self._group


def _as_bytes(tensor: Tensor) -> Tensor:
    """A view where it can be one. NCCL lacks some dtypes."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # One element may have any stride.
