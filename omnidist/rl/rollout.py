"""Implements `Rollout`, which ends the rollouts of slow ranks early, as DD-PPO does."""

import math
import numbers
import os
from collections.abc import Generator

from omnidist.calls.call import Call
from omnidist.calls.modes import eager
from omnidist.errors import call_site, short_path
from omnidist.runtime.group import get_group
from omnidist.runtime.process import NoCollectivesScope, process
from omnidist.system.arguments import check_int


class Rollout:
    """`for t in Rollout(128):` counts like `range`, but ends early on a rank that is slow.

    A rank's loop ends early once it has done `min_fraction` of its `steps`, and the fraction
    `quorum` of the ranks (rounded up, and at most all but one) have finished their loops. Leaving
    the loop in any way counts as finishing. The loops' lengths depend on timing, so such runs are
    not repeatable.

    Every rank must start the loop, and no collective may be called inside it, except under
    `alone()`. One object can be used for any number of loops.

    Attributes:
        steps_done: How many steps the latest loop has begun. Pass it to `avg_grads` as `weight`.
    """

    def __init__(self, steps: int, quorum: float = 0.6, min_fraction: float = 0.25):
        self._steps = check_int("steps", steps, 0)
        self._quorum = _check_fraction("quorum", quorum)
        if not quorum:
            raise ValueError("quorum must be above 0")
        self._fewest = _round_up(_check_fraction("min_fraction", min_fraction) * self._steps)
        self.steps_done = 0

    def __len__(self) -> int:
        """Return the most steps that a loop can take."""
        return self._steps

    @eager
    def __iter__(self) -> Generator[int, None, None]:
        with Call("Rollout") as call:
            loop_id = max(map(int, call.all_gather(b"%d" % call.group.calls)))
        counter, pid = call.group.transport.counter, os.getpid()
        needed = max(1, min(_round_up(self._quorum * call.size), call.size - 1))
        count, fewest = counter.count_arrivals, self._fewest
        self.steps_done = 0
        where = (
            f"inside the Rollout loop at {short_path(call_site())}, whose length differs by rank. "
            "Call it after the loop. If you have left the loop but keep its iterator in a "
            "variable, delete that first."
        )
        scope = NoCollectivesScope(call.group, process.thread_local.thread, where)
        _kept = get_group()  # A group that nothing refers to gets closed.
        process.no_collectives_scopes.append(scope)
        try:
            for step in range(self._steps):
                if step >= fewest and count(loop_id) >= needed:
                    break
                self.steps_done = step + 1
                yield step
        finally:  # After a `break` or an exception too: Python then closes this generator.
            if os.getpid() == pid:  # A forked child is not the rank.
                process.no_collectives_scopes.remove(scope)
                counter.mark_arrival(loop_id)


def _check_fraction(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number from 0 to 1, not {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return float(value)


def _round_up(product: float) -> int:
    return math.ceil(round(product, 9))  # 0.07 * 100 is 7.000000000000001
