"""A replica's watch for the two silent failures: ranks with the same data, and ranks that drift."""

import functools
import pickle
import weakref
from collections.abc import Container, Iterator

from torch import Tensor
from torch.nn import Module

from omnidist.errors import DesyncError, call_site, ranks_by_value, short_path, warn_at_call_site
from omnidist.exchange.call import Call
from omnidist.exchange.digests import fingerprint
from omnidist.exchange.memory import is_dense
from omnidist.exchange.mismatch import name_sides
from omnidist.exchange.objects import dump
from omnidist.exchange.targets import Leaf
from omnidist.exchange.tracing import eager

_DRIFTED = (
    "The ranks have taken different steps from the same gradients. Look for a learning rate or a "
    "schedule that follows a local count, for a step that only some ranks take, and for code that "
    "sets parameters; check_synced(optimizer) compares the settings. Hosts with different CPUs may "
    "round differently: there, call sync_params() after each step. If the ranks are meant to "
    "differ at this point, pass check=False to replicate()."
)
_NOT_REPLICATED = "It was added or replaced after replicate(), and needs a new replicate()."


def describe_gradients(params: list[Tensor], weight: object) -> bytes:
    """Empty if they tell nothing of the data, as zeros do, and what an overflow leaves."""
    grads = [param.grad for param in params if param.grad is not None]
    values = [grad if is_dense(grad) else grad.to_sparse().coalesce().values() for grad in grads]
    is_telling = any(map(Tensor.any, values)) and all(each.isfinite().all() for each in values)
    return b"".join(map(fingerprint, grads)) if is_telling and (weight is None or weight) else b""


@eager
def compare_first_gradients(name: str, description: bytes) -> None:
    with Call(name) as call:
        call.options = "comparing the first gradients"
        firsts = list(map(bytes, call.all_gather(description)))
    alike = [ranks for ranks in ranks_by_value(firsts) if len(ranks) > 1 and firsts[ranks[0]]]
    if alike and call.rank == 0:
        warn_at_call_site(
            f"The first gradients of {call.group.name_members(alike[0])}{call.group.in_group} "
            "have the same bits, so those ranks seem to collect the same data. Seed them with "
            "seed_all(), and their environments with what it returns. If equal gradients are "
            "meant, pass check=False to replicate()."
        )


class DriftCheck:
    def __init__(
        self, items: list[Leaf], names: list[str], params: list[Tensor], replicated: Container[int]
    ):
        """`replicated` has the ids of all replicas' parameters."""
        self._modules = [weakref.ref(item) for item in items if isinstance(item, Module)]
        # Through a weak reference, so that a removed replica says nothing.
        gone = functools.partial(_on_parameter_gone, weakref.ref(self))
        self._named = [(n, weakref.ref(p, gone)) for n, p in zip(names, params, strict=True)]
        self._replicated = replicated

    @eager
    def compare_parameters(self, name: str, averages: int) -> None:
        with Call(name) as call:
            call.options = "comparing the parameters"
            if call.size == 1:
                return
            watched = list(self._trainable())
            own = {key: fingerprint(param) for key, _, param in watched}
            parts = call.all_gather(dump(own))
        if parts.count(parts[0]) == len(parts):
            return
        replicas = list(map(pickle.loads, parts))
        names = {key: label for key, label, _ in watched}
        for key in replicas[0]:
            prints = [each.get(key) for each in replicas]
            if None not in prints and len(set(prints)) > 1:
                raise DesyncError(
                    f"{names[key]} differs between {name_sides(prints, call.group)}, at the "
                    f"backward at {short_path(call_site())} (average number {averages}).\n"
                    + (_DRIFTED if isinstance(key, int) else _NOT_REPLICATED)
                )

    def warn_if_cut_off(self) -> None:
        """With no trainable parameter of its own left, no backward would reach the other checks."""
        if any((param := weak()) is not None and param.requires_grad for _, weak in self._named):
            return
        if self._modules and (first := next(self._trainable(), None)):
            self._modules = []
            warn_at_call_site(
                f"All trainable parameters of a replica have been replaced, as "
                f"load_state_dict(assign=True) does, so {first[1]} is not averaged. "
                "Call replicate() again; a remove() before the change avoids this warning."
            )

    def _trainable(self) -> Iterator[tuple[object, str, Tensor]]:
        """Each with a key that the ranks share, and its name."""
        for index, reference in enumerate(self._modules):
            module = reference()
            for name, param in () if module is None else module.named_parameters():
                if param.requires_grad and id(param) not in self._replicated:
                    yield (index, name), repr(name), param
        for index, (name, weak) in enumerate(self._named):
            if (own := weak()) is not None and own.requires_grad:
                yield index, name, own


def _on_parameter_gone(owner: "weakref.ref[DriftCheck]", _: object) -> None:
    if checks := owner():
        checks.warn_if_cut_off()
