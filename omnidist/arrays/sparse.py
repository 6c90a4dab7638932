"""Averages and broadcasts sparse tensors, whose entries differ in number and position by rank."""

import pickle

import numpy as np
import torch
from torch import Tensor

from omnidist.arrays.codec import decode_value, encode_value
from omnidist.arrays.transfers import reduce
from omnidist.calls.call import Call
from omnidist.transport.collective.base import Op
from omnidist.transport.payload import payload_length


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the coalesced indices and values, on the CPU. Equal tensors give equal entries."""
    coo = tensor.detach().to_sparse().coalesce()
    return coo.indices().cpu(), coo.values().cpu()


def sparse_mean(
    call: Call, own: Tensor | None, template: Tensor, op: Op, weight: float
) -> Tensor | None:
    """Return the weighted mean as a COO tensor on the CPU, or None if all weights are 0.

    If `own` is None, it counts as zero. The ranks first gather the indices at which any of them has
    an entry, and then reduce the values at those indices as a dense tensor.
    """
    coo = own.detach().to_sparse().coalesce().cpu() if own is not None and weight else None
    parts = call.all_gather(pickle.dumps(None if coo is None else coo.indices().numpy()))
    parts.append(parts.pop(call.rank))  # This rank's own entries come last.
    listed = [indices for indices in map(pickle.loads, parts) if indices is not None]
    if not listed:
        return None
    indices = torch.from_numpy(np.concatenate(listed, axis=1))
    shape = indices.shape[1], *template.shape[len(indices) :]
    values = torch.zeros(shape, dtype=template.dtype, device="cpu")
    if coo is not None:
        values[len(values) - len(coo.values()) :] = coo.values()
    mean = torch.sparse_coo_tensor(
        indices, values, template.shape, device="cpu", check_invariants=False
    ).coalesce()
    reduce(call, [mean.values()], op, weight)
    return mean


def sparse_broadcast(call: Call, tensor: Tensor, source: int) -> None:
    payload, _held = encode_value(sparse_entries(tensor)) if call.rank == source else ([], None)
    call.length += payload_length(payload)
    indices, values = decode_value(call.alltoallv([payload])[source])
    coo = torch.sparse_coo_tensor(
        indices, values, tensor.shape, device="cpu", check_invariants=False, is_coalesced=True
    )
    overwrite_sparse(tensor, coo)


@torch.no_grad()
def overwrite_sparse(tensor: Tensor, coo: Tensor) -> None:
    """Give a sparse tensor the entries of `coo`, in its own layout and on its own device."""
    new = in_layout_of(tensor, coo)
    if tensor.layout is not torch.sparse_coo:
        tensor.resize_as_sparse_(new)
    tensor.copy_(new)


def in_layout_of(template: Tensor, coo: Tensor) -> Tensor:
    if template.layout in (torch.strided, torch.sparse_coo):
        return coo.to(template.device)
    blocked = template.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocks = tuple(template.values().shape[1:3]) if blocked else None
    return coo.to_sparse(layout=template.layout, blocksize=blocks).to(template.device)
