"""Counts and reports a vector's restarts, and keeps what rebuilt environments need."""

import copy
import hashlib
import itertools
import pickle
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from omnidist.errors import format_traceback, warn
from omnidist.launcher.tasks import RemoteTraceback
from omnidist.vector.batch import Call, Failure

_vectors_made = itertools.count()


class Restarts:
    """Holds a vector's count of restarts, its source of new seeds, and its latest settings."""

    def __init__(self, limit: int):
        self.count, self.limit = 0, limit
        self._settings: defaultdict[int, dict[Hashable, Call]] = defaultdict(dict)  # by environment
        # Until `reset` is given a seed, new seeds follow NumPy's global stream, without using it.
        self.follow_seeds([next(_vectors_made), np.random.get_state(legacy=False)])

    def follow_seeds(self, seeds: object) -> None:
        """Derive later seeds from these, so that a seeded run with the same failures repeats."""
        self._entropy, self._count_at_seeding = _digest(seeds), self.count

    def new_seed(self, purpose: object) -> int:
        """Return a seed that differs with `purpose`, and after each restart."""
        return _digest([self._entropy, self.count - self._count_at_seeding, purpose]) % 2**31

    def remember(self, key: Hashable, calls: Mapping[int, Call]) -> None:
        """Keep these environments' calls, in place of their earlier ones with the same key."""
        for index, call in copy.deepcopy(calls).items() if self.limit else ():
            self._settings[index].pop(key, None)
            self._settings[index][key] = call

    def settings_of(self, index: int) -> list[Call]:
        return list(self._settings[index].values())

    def try_count(self, failures: Sequence[Failure]) -> bool:
        """Count the failures and warn of each, or return False if they would pass the limit."""
        if self.count + len(failures) > self.limit:
            return False
        for failure in failures:
            self.count += 1
            warn(f"restart {self.count} of at most {self.limit}: {_describe(failure)}")
        return True


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(pickle.dumps(value, 4)).digest()[:8], "little")


def _describe(failure: Failure) -> str:
    if failure.is_worker_lost:
        return str(failure.error)
    if isinstance(cause := failure.error.__cause__, RemoteTraceback):
        return f"an exception {cause}"
    text = format_traceback(failure.error).rstrip()
    return f"an exception in environment {failure.indices[0]}:\n{text}"
