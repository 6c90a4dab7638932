"""Decides how many workers a vector has, and on which CPUs each of them runs."""

from omnidist.runtime.process import process
from omnidist.system import cpus


class CoreShare:
    """Holds the cores of this process: all that it may use, or in a rank its share of them."""

    def __init__(self) -> None:
        placement = process.identify()[1]
        index, sharing = placement.local_rank or 0, placement.local_size or 1
        self._quota = cpus.quota() / sharing
        if process.world:  # It knows whether the ranks already have CPUs of their own.
            index, sharing = process.world.cpu_sharing
        cores = cpus.group_by_core(cpus.allowed())
        self._has_too_few_cores = sharing > len(cores)
        self._cpus = cpus.cpus_of_rank(cores, index, sharing)
        self._cores = cpus.group_by_core(self._cpus)
        self.count = max(1, int(min(len(self._cores), self._quota)))

    def cpus_of(self, worker: int, workers: int) -> list[int]:
        """Return the CPUs of one worker. Workers that are woken together would crowd onto one core,
        so each gets its own. They divide all the cores, so that jobs do not pick the same few."""
        units = self._cores if workers <= len(self._cores) else [[cpu] for cpu in self._cpus]
        if workers > len(units):
            return self._cpus
        return [cpu for unit in units[worker::workers] for cpu in unit]

    def allows_yielding(self, workers: int) -> bool:
        """Return whether the workers and the caller may wait awake, without holding anyone up."""
        has_room = workers <= len(self._cpus) and not self._has_too_few_cores
        return has_room and min(workers + 1, len(self._cpus)) <= self._quota
