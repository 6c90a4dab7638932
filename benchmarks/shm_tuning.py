"""Times the C extension's reduction by message size, chunk size and algorithm.

    python benchmarks/shm_tuning.py --parallel 2

The results guide the constants in omnidist/transport/collective/shm.py.
"""

import argparse
import itertools
import os
import statistics
import time
from typing import Any

import numpy as np

import omnidist
from omnidist.native import extension
from omnidist.system import cpus
from omnidist.transport.collective import shm
from omnidist.transport.collective.base import EVERYONE, Accumulator, Op
from omnidist.transport.spans import span_of

KIB = 1024
MESSAGES = [4 * KIB, 22 * KIB, 64 * KIB, 256 * KIB, 654 * KIB, 4096 * KIB]
CHUNKS = [32 * KIB, 128 * KIB, 256 * KIB, 1024 * KIB]
ALGORITHMS = {"whole": 1 << 40, "sliced": 0}


def attach(chunk: int, sliced_from: int) -> Any:
    rank, size = omnidist.get_rank(), omnidist.world_size()
    spin = size <= cpus.count_usable(hardware_threads=True)
    own = shm.create_segment(size)
    path = omnidist.broadcast_object(f"/proc/{os.getpid()}/fd/{own.fd}")
    fd = os.open(path, os.O_RDWR)
    omnidist.barrier()
    return extension.Channel(fd, rank, size, spin, chunk, sliced_from, lambda: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parallel", type=int, default=2)
    if omnidist.fork(parser.parse_args().parallel):
        return
    channels = {
        f"{name} {chunk // KIB}K": attach(chunk, ALGORITHMS[name])
        for name, chunk in itertools.product(ALGORITHMS, CHUNKS)
    }
    rows = ["median µs".rjust(9) + "".join(f"{name:>13}" for name in channels)]
    for length in MESSAGES:
        data = np.ones(length // 4, np.float32)
        message = [span_of(data)]
        times: dict[str, list[float]] = {name: [] for name in channels}
        for _, (name, channel), _ in itertools.product(range(10), channels.items(), range(20)):
            start = time.perf_counter()
            channel.reduce(1, message, Accumulator.FLOAT32, Op.MEAN, 1.0, EVERYONE)
            times[name].append(time.perf_counter() - start)
        medians = "".join(f"{statistics.median(each) * 1e6:13.1f}" for each in times.values())
        rows.append(f"{length // KIB:8}K{medians}")
    if omnidist.is_master():
        print("\n".join(rows))


if __name__ == "__main__":
    main()
