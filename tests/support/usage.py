"""Measures the resources that a rank holds, so that tests can check for leaks."""

import ctypes
import gc
import os
from typing import NamedTuple

import psutil
import torch.distributed as dist

from omnidist.control.store import Column
from omnidist.runtime.process import process

_RECORD_SLACK = 1000  # bytes, for the leave records of the last few groups and the last wait


class Usage(NamedTuple):
    memory: int  # private, in bytes
    descriptors: int
    threads: int
    segments: int
    # torch's store's number of keys, or its size in bytes if it is a file that the ranks no longer
    # need.
    store: int
    status_bytes: int  # the size of this rank's records in omnidist's store

    def is_within(self, earlier: "Usage") -> bool:
        """Return whether nothing has grown since `earlier`.

        Memory is not compared, because the growth to allow depends on the length of the run.
        """
        counts = zip(self[1:-1], earlier[1:-1], strict=True)
        return (
            all(now <= then for now, then in counts)
            and self.status_bytes <= earlier.status_bytes + _RECORD_SLACK
        )


def usage() -> Usage:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise freed messages of many MiB would count.
    own, store = psutil.Process(), process.open_torch_store()
    # Shared segments are left out: their size is fixed, but a rank touches its peers' pages
    # gradually.
    memory = own.memory_info()
    with open("/proc/self/maps") as maps:
        segments = sum("memfd:omnidist" in line for line in maps)
    assert store and process.world and process.world.peers
    # Count the threads first: reading records that are kept in torch's store starts a thread.
    threads = own.num_threads()
    detector = process.world.peers.detector
    records = [detector.store.read(column, [detector.rank]) for column in Column]
    is_idle = (
        isinstance(store, dist.FileStore) and process.world.communicator.transport.name == "shm"
    )
    return Usage(
        memory.rss - memory.shared,
        own.num_fds(),
        threads,
        segments,
        os.path.getsize(store.path) if is_idle else store.num_keys(),
        len(str(records)),
    )
