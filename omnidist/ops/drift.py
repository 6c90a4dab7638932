"""Runs a replica's checks: that parameters stay equal, and that ranks collect different data."""

import functools
import gc
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from omnidist.arrays.digests import fingerprint
from omnidist.arrays.modules import TargetItem, optimizer_param_names, optimizer_params
from omnidist.arrays.pairing import digest_labels, find_labelled, labels_of
from omnidist.arrays.tensors import is_dense
from omnidist.calls.call import Call
from omnidist.calls.mismatch import name_differing_ranks
from omnidist.calls.modes import eager
from omnidist.calls.serialize import gather_small
from omnidist.control.store import Column
from omnidist.errors import DesyncError, call_site, ranks_by_value, short_path, warn_at_call_site
from omnidist.runtime.group import Group
from omnidist.runtime.process import process
from omnidist.transport.hashing import stable_hash

CHECK_EVERY = 100  # averages or optimizer steps between two comparisons
_MAX_PUBLISHED = 256  # digests kept in the store, for a rank that is far behind

_IF_MEANT = "If the ranks are meant to differ, step under `with alone():`, or pass check=False."
_DRIFTED = (
    "The ranks have taken different steps. Look for a learning rate or a schedule that follows a "
    "local count, and for code that sets parameters or gradients; check_synced(optimizer) compares "
    "the settings. Hosts with different CPUs may round differently: there, call sync_params() "
    f"after each step. {_IF_MEANT}"
)
_OUT_OF_STEP = (
    "Only some ranks have stepped since the last average. Every rank must make the same number of "
    "backward() calls between two steps; put any others under `with replica.paused():`."
)
_IN_BACKWARD = (
    "An optimizer steps during backward(), as in a post-accumulate hook, and so before the "
    "gradients are averaged. Step after backward() has returned."
)
_NOT_AVERAGED = (
    "An optimizer was given other gradients on each rank. Only backward() averages them: not "
    "torch.autograd.grad, a backward() under paused(), or one that dynamo compiles with "
    "trace_autograd_ops. Call avg_grads() before the step."
)
_ADDED = "That parameter was added or replaced after replicate(), and needs a new replicate()."
_NOT_REPLICATED = (
    "An optimizer steps what no replica holds, so nothing averages its gradients. Replicate the "
    "outermost module, such as a loss module that keeps its own copies of the networks, and any "
    f"tensor that is learned beside it; or use sync_params() and avg_grads(). {_IF_MEANT}"
)

# By a replicated parameter's id: its replica's name, and a weak reference that removes the entry.
replicated: "dict[int, tuple[object, weakref.ref[Tensor]]]" = {}


class _Unreplicated(NamedTuple):
    """The trainable parameters of one optimizer that are in no replica."""

    kind: str  # a digest of the shapes, which identifies the optimizer on all ranks
    name: str
    names: list[str]
    params: list[weakref.ref[Tensor]]  # These may outlive an optimizer that is made for each step.


class _Report(NamedTuple):
    """What one rank sends to the others in a comparison."""

    own: dict[object, bytes]  # the fingerprints of the target's parameters
    # By `_Unreplicated.kind`: each unreplicated parameter's name, and its fingerprints in all the
    # optimizers of that kind. The list is empty if one such optimizer's parameters have been freed.
    others: dict[str, list[tuple[str, list[bytes]]]]
    labels: dict[str, tuple[int, ...]]  # those parameters' labels (arrays/pairing.py), by kind
    # For each kind that only some ranks had stepped at the previous comparison: a digest of this
    # rank's copies of its parameters, or None if they were never synced.
    copies: dict[str, int | None]
    gradients: int  # a digest of the gradients that `record_gradients` has seen
    has_stepped: bool
    steps_in_backward: bool


class DriftCheck:
    """Checks that a target's parameters, and any that optimizers update, are equal on all ranks."""

    def __init__(
        self,
        id: str,
        items: list[TargetItem],
        names: list[str],
        params: list[Tensor],
        advice: str = _ADDED,
    ):
        """`params` are averaged. `advice` ends the error if a parameter outside them differs."""
        self.steps_in_backward = False
        self._id, self._advice = id, advice
        self._modules = [weakref.ref(item) for item in items if isinstance(item, Module)]
        # The callback refers to `self` weakly, so that a removed replica does not warn.
        gone = functools.partial(_on_parameter_freed, weakref.ref(self))
        self._named = [(n, weakref.ref(p, gone)) for n, p in zip(names, params, strict=True)]
        self._has_learned = [param.requires_grad for param in params]
        self._has_warned = False
        self._pool_task = _pool_task()
        # By kind, the labels of parameters that only some ranks had stepped at the last comparison.
        self._on_some_ranks: dict[str, list[int]] = {}
        # The remaining attributes describe the steps since the last comparison.
        self._gradients = 0
        self._recorded = weakref.WeakKeyDictionary[Optimizer, _Unreplicated]()
        self._stepped: dict[tuple[int, ...], _Unreplicated] = {}  # by the parameters' ids
        self._freed_kinds: set[str] = set()  # of optimizers whose parameters have been freed

    def record_gradients(self, params: list[Tensor]) -> None:
        """Keep a digest of a step's gradients, to explain later why the parameters differ."""
        fingerprints = [fingerprint(param.grad) for param in params if param.grad is not None]
        self._gradients = stable_hash(self._gradients, fingerprints)

    def record_unreplicated(self, optimizer: Optimizer) -> None:
        """Have the next comparison cover this optimizer's parameters that are in no replica."""
        if optimizer not in self._recorded:
            names, params = [], []
            all_names = optimizer_param_names(optimizer)
            for name, param in zip(all_names, optimizer_params(optimizer), strict=True):
                if param.requires_grad and id(param) not in replicated and not is_lazy(param):
                    names.append(name)
                    params.append(param)
            kind = str(stable_hash([param.shape for param in params]))
            name = f"the {type(optimizer).__name__} that steps at {short_path(call_site())}"
            key, stepped, gone = tuple(map(id, params)), self._stepped, self._freed_kinds

            def forget(_: object) -> None:
                stepped.pop(key, None)
                gone.add(kind)

            references = [weakref.ref(param, forget) for param in params]
            self._recorded[optimizer] = stepped[key] = _Unreplicated(kind, name, names, references)

    @eager
    def compare(self, name: str, when: str, has_stepped: bool = False) -> None:
        """Raise `DesyncError` on all ranks of the current group if any parameter differs."""
        with Call(name) as call:
            call.options = "comparing the parameters"
            if call.size == 1:
                return
            trainable = list(self._trainable())
            own = {key: fingerprint(param) for key, _, param in trainable}
            copies = {kind: _digest_copies(each) for kind, each in self._on_some_ranks.items()}
            others, labels = self._describe_unreplicated()
            report = _Report(
                own, others, labels, copies, self._gradients, has_stepped, self.steps_in_backward
            )
            reports: list[_Report] = gather_small(call, report)
        self._gradients = 0
        for records in self._recorded, self._stepped, self._freed_kinds:
            records.clear()
        self._on_some_ranks = {}
        if reports.count(report) == len(reports):
            return

        def require_equal(what: str, fingerprints: list[object], advice: str) -> None:
            if None not in fingerprints and len(set(fingerprints)) > 1:
                raise DesyncError(
                    f"{what} differs between {name_differing_ranks(fingerprints, call.group)}, at "
                    f"{short_path(call_site())} ({when}).\n{advice}"
                )

        for key, label, _ in trainable:
            if not isinstance(key, int):
                require_equal(label, [each.own.get(key) for each in reports], self._advice)
        for kind, params in {k: v for each in reports for k, v in each.others.items() if v}.items():
            found = [each.others.get(kind) for each in reports]
            digests = {each.copies.get(kind) for each in reports}
            # Parameters that only some ranks update may be synced afterwards, so they are an error
            # only if the ranks' copies still differ at the next comparison.
            is_unsynced = kind in copies and (None in digests or len(digests) > 1)
            for position, (label, _) in enumerate(params):
                if None not in found:
                    fingerprints = [tuple(each[position][1]) if each else None for each in found]
                    require_equal(label, [*fingerprints], _NOT_REPLICATED)
                elif is_unsynced:
                    advice = f"Only some ranks step it, and no sync_params() follows. {_IF_MEANT}"
                    require_equal(label, [each is None for each in found], advice)
            if None in found:
                numbers = {number for each in reports for number in each.labels.get(kind, ())}
                self._on_some_ranks[kind] = sorted(numbers)
        for key, label, _ in trainable:
            advice = _explain_difference(reports)
            require_equal(label, [each.own.get(key) for each in reports], advice)

    def compare_without_waiting(self, optimizer: Optimizer, step: int, group: Group) -> None:
        """Publish a digest of unreplicated parameters, and compare it with two adjacent ranks'.

        This covers steps that no `compare` has covered. It never waits, so if two ranks differ, the
        one that gets here later raises.
        """
        stepped, peers = self._recorded.get(optimizer), process.world and process.world.peers
        if not (stepped and stepped.params and peers) or self._pool_task != _pool_task():
            return
        store, rank, ranks = peers.detector.store, peers.detector.rank, group.ranks
        params = _alive(stepped.params)
        which = stepped.kind + digest_labels(params).hex()
        key = f"{self._id} {group._communicator().calls} {which} {step}"
        adjacent = {ranks[group.rank - 1], ranks[(group.rank + 1) % len(ranks)]}
        published = (store.read(Column.DIGESTS, [rank]) or {rank: {}})[rank]
        digest = _digest_tensors(params)
        own = [*published.get(key, []), digest]  # Several optimizers may be of one kind.
        store.publish(
            Column.DIGESTS, {**dict.fromkeys(list(published)[:-_MAX_PUBLISHED]), key: own}
        )
        for other, record in (store.read(Column.DIGESTS, adjacent) or {}).items():
            if any(a != b for a, b in zip(own, record.get(key, []), strict=False)):
                gc.collect()  # Do not raise for a target that only awaits garbage collection.
                if next(self._trainable(), None):
                    raise DesyncError(
                        f"The parameters of {stepped.name} differ between rank {rank} and rank "
                        f"{other} (step number {step}).\n{_NOT_REPLICATED}"
                    )

    def _describe_unreplicated(
        self,
    ) -> tuple[dict[str, list[tuple[str, list[bytes]]]], dict[str, tuple[int, ...]]]:
        """Return a `_Report`'s `others` and `labels`, for the steps since the last comparison."""
        stepped = [(each, _alive(each.params)) for each in list(self._stepped.values())]
        found: dict[str, list[tuple[str, list[bytes]]]] = {
            kind: [] for kind in list(self._freed_kinds)
        }
        labels = {}
        for first, params in stepped:
            if first.kind not in found:
                alike = [tensors for each, tensors in stepped if each.kind == first.kind]
                labels[first.kind] = labels_of([param for each in alike for param in each])
                found[first.kind] = [
                    (
                        f"{name}, of shape {tuple(param.shape)}, of {first.name},",
                        sorted(set(map(fingerprint, column))),
                    )
                    for name, param, *column in zip(first.names, params, *alike, strict=True)
                ]
        return found, labels

    def warn_if_all_replaced(self) -> None:
        """Warn if all trainable parameters were replaced, as no backward pass then runs a check."""
        if any((param := weak()) is not None and param.requires_grad for _, weak in self._named):
            return
        first = next(self._trainable(), None)
        if first and not (self._has_warned or isinstance(first[0], int)):
            self._has_warned = True
            warn_at_call_site(
                f"All trainable parameters of a replica have been replaced, as "
                f"load_state_dict(assign=True) does, so {first[1]} is not averaged. "
                "Call replicate() again; a remove() before the change avoids this warning."
            )

    def _trainable(self) -> Iterator[tuple[object, str, Tensor]]:
        """Yield (key, name, tensor) for each trainable parameter. Keys are equal on all ranks.

        The key is an int for a replicated parameter, and a tuple for one that was added later.
        """
        for index, reference in enumerate(self._modules):
            module = reference()
            for name, param in () if module is None else module.named_parameters():
                if param.requires_grad and id(param) not in replicated:
                    yield (index, name), repr(name), param
        for index, (name, weak) in enumerate(self._named):
            if (own := weak()) is not None:
                # Keep checking a frozen parameter: a critic may be frozen while the actor learns.
                self._has_learned[index] |= own.requires_grad
                if self._has_learned[index]:
                    yield index, name, own


def _explain_difference(reports: list[_Report]) -> str:
    """Say why parameters differ although a replica averages their gradients."""
    if any(report.steps_in_backward for report in reports):
        return _IN_BACKWARD
    if len({report.has_stepped for report in reports}) > 1:
        return _OUT_OF_STEP
    return _NOT_AVERAGED if len({report.gradients for report in reports}) > 1 else _DRIFTED


def _pool_task() -> int:
    """Return the number of the `RankPool` task, so that an earlier test's replica is ignored."""
    peers = process.world and process.world.peers
    return peers.generation if peers else 0


def _alive(references: list[weakref.ref[Tensor]]) -> list[Tensor]:
    return [tensor for reference in references if (tensor := reference()) is not None]


def _digest_tensors(tensors: list[Tensor]) -> int:
    return stable_hash(*map(fingerprint, tensors))


def _digest_copies(labels: list[int]) -> int | None:
    """Return a digest of this rank's tensors with these labels, or None if it lacks any."""
    copies = find_labelled(labels)
    return _digest_tensors(copies) if len(copies) == len(labels) else None


def _on_parameter_freed(owner: "weakref.ref[DriftCheck]", _: object) -> None:
    if checks := owner():
        checks.warn_if_all_replaced()


def fingerprint_gradients(params: list[Tensor], weight: object) -> bytes:
    """Hash the gradients, or return no bytes if they reveal nothing about this rank's data."""
    grads = [param.grad for param in params if param.grad is not None]
    values = [grad if is_dense(grad) else grad.to_sparse().coalesce().values() for grad in grads]
    is_informative = any(map(Tensor.any, values)) and all(each.isfinite().all() for each in values)
    return (
        b"".join(map(fingerprint, grads)) if is_informative and (weight is None or weight) else b""
    )


@eager
def compare_first_gradients(name: str, description: bytes) -> None:
    """Warn on rank 0 if several ranks have the same result of `fingerprint_gradients`."""
    with Call(name) as call:
        call.options = "comparing the first gradients"
        firsts = list(map(bytes, call.all_gather(description)))
    alike = [ranks for ranks in ranks_by_value(firsts) if len(ranks) > 1 and firsts[ranks[0]]]
    if alike and call.rank == 0:
        warn_at_call_site(
            f"The first gradients of {call.group.name_members(alike[0])}"
            f"{call.group.in_group_phrase} have the same bits, so those ranks seem to collect the "
            "same data. Seed them with seed_all(), and their environments with what it returns. "
            "If equal gradients are meant, pass check=False to replicate()."
        )
