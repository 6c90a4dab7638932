"""Reduces and concatenates nested mappings, sending all of their values together."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from omnidist.arrays.dtypes import (
    Proposal,
    agree_on_reduction,
    agree_on_rows,
    convert_rows,
    on_device,
    prepare_reduction,
    read_value,
)
from omnidist.arrays.plan import accumulation_dtype, specs_of
from omnidist.arrays.tensors import locate_all, to_bytes
from omnidist.arrays.transfers import reduce, try_gather_rows, try_reduce
from omnidist.calls.call import Call
from omnidist.calls.mismatch import MappingProposal
from omnidist.calls.trees import Tree
from omnidist.transport.collective.base import Op
from omnidist.transport.hashing import stable_hash

T = TypeVar("T")

_ALIGNMENT = 16  # torch views bytes as a wider dtype only at a multiple of that dtype's size.


def reduce_mapping(call: Call, mapping: Mapping[Any, Any], op: Op, weight: float) -> dict[Any, Any]:
    def read(value: object) -> tuple[Tensor, bool, Tensor]:
        given, weak = read_value(value)
        result = prepare_reduction(given, op, copy=isinstance(value, Tensor))
        accumulation_dtype(result.dtype, op)  # Raise here, where the error can name the key.
        return given, weak, result

    tree = _flatten(call, mapping)
    leaves = tree.map_values(read)
    tensors, results = [leaf[0] for leaf in leaves], [leaf[2] for leaf in leaves]
    call.specs = specs_of(tensors)
    # Pass a hash, since the cache of signatures would keep the mapping's keys alive.
    variant = stable_hash(tree.structure, call.specs)
    total = try_reduce(call, locate_all(results), op, weight, variant)
    if total is None:
        proposals = [Proposal.of(each, weak) for each, weak, _ in leaves]
        for index, dtype in enumerate(_agree_on_each(call, tree, proposals, agree_on_reduction)):
            if dtype is not (tensor := tensors[index]).dtype:
                results[index] = prepare_reduction(tensor, op, copy=True, agreed_dtype=dtype)
        total = reduce(call, results, op, weight)
    if not total:
        for result in results:
            result.fill_(math.nan)
    return _unflatten(tree, results, tensors)


def cat_mapping(call: Call, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    tree = _flatten(call, mapping)
    leaves = tree.map_values(read_value)
    tensors = [tensor for tensor, _ in leaves]
    call.specs = specs_of(tensors)
    batch = [tensor if tensor.ndim else tensor[None] for tensor in tensors]
    if call.size == 1:
        return tree.unflatten([rows.clone(memory_format=torch.contiguous_format) for rows in batch])
    if (joined := _try_cat(call, tree, batch)) is None:
        proposals = [Proposal.of(rows, weak) for rows, (_, weak) in zip(batch, leaves, strict=True)]
        layouts = _agree_on_each(call, tree, proposals, agree_on_rows)
        batch = [convert_rows(rows, *layout) for rows, layout in zip(batch, layouts, strict=True)]
        joined = call.require_match(_try_cat(call, tree, batch))
    return _unflatten(tree, joined, tensors)


def _flatten(call: Call, mapping: Mapping[Any, Any]) -> Tree:
    # With this option, a rank that passed no mapping gets a mismatch before dtypes are compared.
    call.options = f"a mapping, {call.options}" if call.options else "a mapping"
    return Tree(mapping)


def _unflatten(tree: Tree, results: Sequence[Tensor], given: Sequence[Tensor]) -> dict[Any, Any]:
    pairs = zip(results, given, strict=True)
    return tree.unflatten([on_device(result, tensor.device) for result, tensor in pairs])


def _agree_on_each(
    call: Call, tree: Tree, proposals: list[Proposal], agree: Callable[[list[Proposal]], T | None]
) -> list[T]:
    """Return `agree`'s choice of dtype or layout for each value. Raise if it finds none."""
    # Each of `proposals` describes one of this rank's values. `agree` gets all ranks' for a value.
    infos = call.compare_calls(MappingProposal(tree.structure, proposals))
    if any(info.proposal.structure != tree.structure for info in infos):
        raise call.mismatch_error(infos)
    outcomes = []
    for index, path in enumerate(tree.paths):
        if (outcome := agree([info.proposal.proposals[index] for info in infos])) is None:
            # Other values may differ too, in ways that are allowed: show only this one.
            raise call.mismatch_error(
                [
                    i._replace(specs=(i.specs[index],), options=f"in {path}", proposal=None)
                    for i in infos
                ]
            )
        outcomes.append(outcome)
    return outcomes


def _try_cat(call: Call, tree: Tree, batch: Sequence[Tensor]) -> list[Tensor] | None:
    """Concatenate all values in one gather. Each rank sends its row counts, and then its rows."""
    layouts = [(rows.dtype, tuple(rows.shape[1:])) for rows in batch]
    widths = [math.prod(trailing) * dtype.itemsize for dtype, trailing in layouts]
    header = struct.Struct(f"={len(batch)}q")

    def starts_of(counts: Sequence[int]) -> list[int]:
        lengths = [header.size, *(n * width for n, width in zip(counts, widths, strict=True))]
        return list(accumulate(length + -length % _ALIGNMENT for length in lengths))

    own = list(map(len, batch))
    packed = _pack_rows(header.pack(*own), batch, starts_of(own))
    if (parts := try_gather_rows(call, packed, stable_hash(tree.structure, layouts))) is None:
        return None
    counts = [header.unpack(to_bytes(part[: header.size])) for part in parts]
    ranks = list(zip(parts, map(starts_of, counts), counts, strict=True))
    results = []
    for at, ((dtype, trailing), width) in enumerate(zip(layouts, widths, strict=True)):
        result = parts[0].new_empty((sum(n[at] for n in counts), *trailing), dtype=dtype)
        if result.numel():
            pieces = [part.narrow(0, starts[at], n[at] * width) for part, starts, n in ranks]
            torch.cat(pieces, out=result.view(-1).view(torch.uint8))
        results.append(result)
    return results


def _pack_rows(header: bytes, batch: Sequence[Tensor], starts: Sequence[int]) -> Tensor:
    """Join the header and rows as bytes. Rows that are all on one GPU stay there, for NCCL."""
    devices = {rows.device for rows in batch if rows.numel()}
    on_one_gpu = [device.type for device in devices] == ["cuda"]
    packed = torch.zeros(
        starts[-1], dtype=torch.uint8, device=devices.pop() if on_one_gpu else "cpu"
    )
    if header:
        packed[: len(header)] = torch.frombuffer(bytearray(header), dtype=torch.uint8)
    for rows, start in zip(batch, starts, strict=False):
        if rows.numel():
            room = packed.narrow(0, start, rows.numel() * rows.dtype.itemsize)
            room.view(rows.dtype).view(rows.shape).copy_(rows)
    return packed
