"""NCCL, for large messages that every rank holds on its own GPU.

It stands beside the CPU's transport, which first compares the signatures and passes the weights.
So a mismatch, a stall or a lost rank is reported there, before NCCL could hang on it.
"""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from omnidist.transport.base import Op
from omnidist.transport.fold import scale_weights
from omnidist.transport.gloo import leak

# The others go through the host: NCCL's min and max drop NaN, and it has no bitwise operations.
OPS = (Op.SUM, Op.MEAN, Op.STEADY_MEAN)
# Shorter messages, such as scalars, also go through the host, and save the extra round.
SHORTEST_BYTES = 4096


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
    """Works in place on flat buckets on `device`. The tests also run it on gloo and the CPU."""

    def __init__(
        self, device: torch.device, connect: Callable[[], Any], disconnect: Callable[[Any], object]
    ):
        """`connect` gives one of torch's groups. It is called at first use, if there is any."""
        self.device = device
        self._connect, self._disconnect = connect, disconnect
        self._group: Any = None

    def reduce(self, flat: Tensor, op: Op, weights: Sequence[float]) -> None:
        """At least one weight is above 0."""
        group = self._connected()
        values = torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
        if op is Op.SUM:
            group.allreduce(values).wait()
            return
        scaled, divisor = scale_weights(weights)
        own = scaled[group.rank()]
        if op is Op.STEADY_MEAN:
            bounds = torch.stack([values, -values])
            if not own:
                bounds.fill_(-math.inf)
            group.allreduce(bounds, dist.ReduceOp.MAX).wait()
        if not own:
            values.zero_()  # Multiplying would keep a NaN.
        elif own != 1:
            values.mul_(own)
        group.allreduce(values).wait()
        values.div_(values.new_full((), divisor))  # Given a number, CUDA multiplies by 1/divisor.
        if op is Op.STEADY_MEAN:
            same = (bounds[0] == -bounds[1]) & ~values.isnan()
            torch.where(same, bounds[0], values, out=values)

    def broadcast(self, flat: Tensor, source: int) -> None:
        self._connected().broadcast(flat.view(torch.uint8), source).wait()  # It lacks some dtypes.

    def close(self, clean: bool) -> None:
        """Disconnecting waits for the peers, so after a failure it is left undone."""
        group, self._group = self._group, None
        if group is not None:
            (self._disconnect if clean else leak)(group)

    def _connected(self) -> Any:
        if self._group is None:
            self._group = self._connect()
        return self._group
