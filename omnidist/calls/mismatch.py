"""Builds the `MismatchError` that shows what each rank was calling when signatures differed."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from omnidist.calls.signature import Spec
from omnidist.control.group_state import GroupState
from omnidist.errors import MismatchError, call_site, ranks_by_value, short_path

_MAX_LISTED_KEYS = 5  # the most keys that an error lists for one rank's mapping


class CallInfo(NamedTuple):
    """What one rank tells the others about its call, after their signatures have differed."""

    name: str
    options: str
    specs: tuple[Spec, ...]
    site: str
    rejected_calls: int
    exchanges: int  # already made within this call
    proposal: Any  # data for resolving a harmless difference, such as this rank's dtype


class MappingProposal(NamedTuple):
    """The `proposal` of a call that was given a mapping."""

    structure: tuple[str, ...]  # the mapping's `Tree.structure`
    proposals: Sequence[Any]  # a proposal for each value, in the order of `Tree.paths`


def describe_call(name: str, options: str, specs: Sequence[Spec]) -> str:
    """Format a call, as in "dist_sum(float32, shape (3,))" or "sync_params(6 tensors, float32)"."""
    parts = [describe_spec(specs[0])] if len(specs) == 1 else []
    if len(specs) > 1:
        dtypes = dict.fromkeys(_dtype_name(spec[0]) for spec in specs if spec)
        parts = [f"{len(specs)} tensors", *dtypes]
    if options:
        parts.append(options)
    return f"{name}({', '.join(parts)})" if parts else name


def mismatch_error(infos: Sequence[CallInfo], group: GroupState) -> MismatchError:
    """Return an error with one line for each distinct call: its ranks, arguments and call site."""
    # Describe a mapping by its keys, since the position of a tensor in it would mean nothing.
    infos = [i._replace(specs=()) if isinstance(i.proposal, MappingProposal) else i for i in infos]
    calls = [describe_call(each.name, each.options, each.specs) for each in infos]
    for alike in ranks_by_value(calls):
        details = _describe_first_difference([infos[rank] for rank in alike])
        for rank, detail in zip(alike, details, strict=True):
            calls[rank] += detail
    calls = [call + keys for call, keys in zip(calls, _describe_unshared_keys(infos), strict=True)]
    sites = [f"at {short_path(each.site)}{_describe_progress(each, infos)}" for each in infos]
    rank_sets = ranks_by_value(zip(calls, sites, strict=True))
    labels = [group.name_members(ranks) + ":" for ranks in rank_sets]
    rows = [
        f"  {label:{max(map(len, labels))}} {calls[ranks[0]]:{max(map(len, calls))}}   "
        + sites[ranks[0]]
        for label, ranks in zip(labels, rank_sets, strict=True)
    ]
    return MismatchError(
        f"the ranks made different calls{group.in_group_phrase} "
        f"(collective number {group.calls}):\n"
        + "\n".join(rows)
        + "\nEvery rank must make the same calls in the same order. If a branch depends on\n"
        "local data, decide it with dist_any() or dist_avg()."
    )


def check_order(orders: Sequence[bytes], group: GroupState) -> None:
    """Raise if ranks have the same tensor names in different orders, given their `digest_order`s.

    Different names are allowed, since one rank may have wrapped its model.
    """
    if len({order[8:] for order in orders}) < len(set(orders)):
        raise MismatchError(
            f"{group.call} at {short_path(call_site())} was given the same names in another order, "
            f"so its tensors come in different orders on {name_differing_ranks(orders, group)}. "
            "Build the model in one order everywhere; that of a set of strings differs between "
            "processes."
        )


def name_differing_ranks(values: Iterable[object], group: GroupState) -> str:
    """Group the ranks by their entry in `values`, and name them: "ranks 0-1 and rank 2"."""
    return " and ".join(map(group.name_members, ranks_by_value(values))) + group.in_group_phrase


def _describe_first_difference(infos: Sequence[CallInfo]) -> list[str]:
    """Describe, for each of these calls, the first tensor in which the calls differ."""
    for index, specs in enumerate(zip_longest(*(each.specs for each in infos))):
        if len(set(specs)) > 1:
            return [f", tensor {index} is {describe_spec(spec)}" for spec in specs]
    return [""] * len(infos)


def _describe_unshared_keys(infos: Sequence[CallInfo]) -> list[str]:
    """List, for each rank that passed a mapping, the keys that only some ranks have."""
    proposals = [info.proposal for info in infos]
    key_sets = [set(p.structure if isinstance(p, MappingProposal) else ()) for p in proposals]
    unshared = set.union(*key_sets) - set.intersection(*key_sets)
    return [
        _list_keys("with", unshared & own) + _list_keys("without", unshared - own) if own else ""
        for own in key_sets
    ]


def _list_keys(word: str, paths: set[str]) -> str:
    more = f" and {len(paths) - _MAX_LISTED_KEYS} more" * (len(paths) > _MAX_LISTED_KEYS)
    return f" {word} {', '.join(sorted(paths)[:_MAX_LISTED_KEYS])}{more}" if paths else ""


def _describe_progress(info: CallInfo, infos: Sequence[CallInfo]) -> str:
    """Say if this rank has had more rejected calls, or made more exchanges, than another."""
    extra = info.rejected_calls - min(each.rejected_calls for each in infos)
    if extra:
        return f", after {extra} call{'s' * (extra > 1)} that raised there and not on other ranks"
    if info.exchanges > min(each.exchanges for each in infos):
        return ", halfway through"
    return ""


def describe_spec(spec: Spec) -> str:
    return f"{_dtype_name(spec[0])}, shape {tuple(spec[1])}" if spec else "None"


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
