"""A replica's warning that several ranks collect the same data."""

from torch import Tensor

from omnidist.errors import ranks_by_value, warn_at_call_site
from omnidist.exchange.call import Call
from omnidist.exchange.digests import fingerprint
from omnidist.exchange.memory import is_dense
from omnidist.exchange.tracing import eager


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
