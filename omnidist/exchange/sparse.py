"""Sparse tensors, whose lengths differ between ranks, are gathered whole and combined locally."""

import pickle
from typing import NamedTuple

import torch
from torch import Tensor

from omnidist.exchange.call import Call
from omnidist.exchange.memory import from_bytes, to_bytes
from omnidist.exchange.plan import wire_dtype
from omnidist.transport.base import Op
from omnidist.transport.fold import scale_weights


class Entries(NamedTuple):
    """A coalesced sparse tensor as plain data. Equal tensors give equal entries."""

    indices: bytes
    values: bytes
    sparse_dims: int
    nonzeros: int

    @staticmethod
    def of(tensor: Tensor) -> "Entries":
        coo = tensor.detach().to_sparse().coalesce()
        indices = coo.indices()
        return Entries(to_bytes(indices), to_bytes(coo.values()), *indices.shape)

    def like(self, model: Tensor) -> Tensor:
        """A COO tensor on the CPU, of the model's dtype and shape."""
        indices = from_bytes(
            bytearray(self.indices), torch.int64, (self.sparse_dims, self.nonzeros)
        )
        shape = (self.nonzeros, *model.shape[self.sparse_dims :])
        values = from_bytes(bytearray(self.values), model.dtype, shape)
        return torch.sparse_coo_tensor(
            indices, values, model.shape, device="cpu", check_invariants=False, is_coalesced=True
        )


def sparse_mean(call: Call, own: Tensor | None, model: Tensor, weight: float) -> Tensor | None:
    """The weighted mean, as a COO tensor on the CPU. None counts as zero.

    Returns None if all weights are 0.
    """
    payload = pickle.dumps((weight, Entries.of(own) if own is not None and weight else None))
    weights, parts = zip(*map(pickle.loads, call.all_gather(payload)), strict=True)
    live = [part for part, weight in zip(parts, weights, strict=True) if weight]
    if not live:
        return None
    if all(part == live[0] for part in live):
        return live[0].like(model)  # type: ignore[no-any-return]
    scaled, divisor = scale_weights(weights)
    dtype = wire_dtype(model.dtype, Op.MEAN)
    terms = [part.like(model).to(dtype) * w for part, w in zip(parts, scaled, strict=True) if part]
    return (sum(terms[1:], terms[0]).coalesce() / divisor).to(model.dtype)  # type: ignore[no-any-return]


def sparse_broadcast(call: Call, tensor: Tensor, source: int) -> None:
    parts = call.all_gather(pickle.dumps(Entries.of(tensor)) if call.rank == source else b"")
    overwrite(tensor, pickle.loads(parts[source]).like(tensor))


@torch.no_grad()
def overwrite(tensor: Tensor, coo: Tensor) -> None:
    """Give a sparse tensor the entries of `coo`, in its own layout and on its own device."""
    new = in_layout_of(tensor, coo)
    if tensor.layout is not torch.sparse_coo:
        tensor.resize_as_sparse_(new)
    tensor.copy_(new)


def in_layout_of(model: Tensor, coo: Tensor) -> Tensor:
    if model.layout in (torch.strided, torch.sparse_coo):
        return coo.to(model.device)
    blocked = model.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocks = tuple(model.values().shape[1:3]) if blocked else None
    return coo.to_sparse(layout=model.layout, blocksize=blocks).to(model.device)
