"""What a rank holds on to, for checks that it stays flat."""

import ctypes
import gc
import os
from typing import NamedTuple

import psutil
import torch.distributed as dist

from omnidist.control.status import Column
from omnidist.runtime.process import process

_RECORD_SLACK = 1000  # bytes: the departures from the latest few groups, and the latest wait


class Usage(NamedTuple):
    memory: int  # private, in bytes
    descriptors: int
    threads: int
    segments: int
    store: int  # its keys; or its bytes, if it is a file and the ranks have no more need of it
    status_bytes: int  # this rank's notices, in bytes

    def is_within(self, earlier: "Usage") -> bool:
        """Memory aside, whose slack depends on the length of the run."""
        counts = zip(self[1:-1], earlier[1:-1], strict=True)
        return (
            all(now <= then for now, then in counts)
            and self.status_bytes <= earlier.status_bytes + _RECORD_SLACK
        )


def usage() -> Usage:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Else freed messages of many MiB would count.
    own, store = psutil.Process(), process.store
    # Not the segments: their size is fixed, but a rank touches its peers' pages only slowly.
    memory = own.memory_info()
    with open("/proc/self/maps") as maps:
        segments = sum("memfd:omnidist" in line for line in maps)
    assert store and process.world and process.world.peers
    threads = own.num_threads()  # first: a look at a board in the store starts one
    detector = process.world.peers.detector
    records = [detector.status_table.read(column, [detector.rank]) for column in Column]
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
