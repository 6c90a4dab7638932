"""Damages a checkpoint. Each load must give the saved values, or say that the file is damaged.

    make fuzz                         # every truncation and every bit of a small file
    make fuzz FLAGS="--sample 500"    # as many of each, chosen by --seed

Memory and each load's time are capped. It prints the counts, and fails if any load did otherwise.
"""

import argparse
import collections
import faulthandler
import json
import os
import random
import resource
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import psutil
import torch

from omnidist import OmnidistError, load_checkpoint, save_checkpoint, seed_all

SPARE_BYTES = 256 << 20
SECONDS_PER_LOAD = 20
SHARED = {"weight": torch.arange(1.0, 7.0), "steps": torch.tensor([3, 5]), "seen": np.arange(3)}
SHARED["args"] = argparse.Namespace(out=Path("runs"), steps=range(3))  # The range is pickled.
SHARED["views"] = [SHARED["weight"][2:], SHARED["seen"][::-1]]
LOCAL = {"return": torch.tensor(2.5), "name": "é", "counts": collections.defaultdict(int, a=1)}
RIGHT = ("the saved values", "an error that says damaged")


def describe(shared, local):
    """Return everything that a load restores, the random states included, for comparison."""
    states = random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2:]
    return repr((shared, local)), states, torch.get_rng_state().numpy().tobytes()


def outcome_of(path, expected):
    random.random(), np.random.normal(), torch.rand(1)  # The load must put these back.
    # It works even if the load hangs in C.
    faulthandler.dump_traceback_later(SECONDS_PER_LOAD, exit=True)
    try:
        loaded = load_checkpoint(path, allow_pickle=True)
        return RIGHT[0] if loaded and describe(*loaded) == expected else "other values"
    except OmnidistError as error:
        return RIGHT[1] if "damaged" in str(error) else f"the wrong reason: {error}"
    finally:
        faulthandler.cancel_dump_traceback_later()


def choose(path, sample, seed):
    """Return the lengths to cut the file to, and the bits to flip."""
    lengths, bits = range(path.stat().st_size), range(8 * path.stat().st_size)
    if sample is None:
        return lengths, bits
    # Most of the file is data, under a checksum. The zip's directory has no checksum, so it gets as
    # many flipped bits as the data.
    with zipfile.ZipFile(path) as archive:
        directory = 8 * archive.start_dir
    pick = random.Random(seed).sample
    return pick(lengths, sample), pick(bits[:directory], sample) + pick(bits[directory:], sample)


def fuzz(path, sample, seed):
    seed_all(0)
    save_checkpoint(path, SHARED, LOCAL, allow_pickle=True)
    good, expected = path.read_bytes(), describe(SHARED, LOCAL)
    assert outcome_of(path, expected) == RIGHT[0]
    lengths, bits = choose(path, sample, seed)
    cap = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, resource.getrlimit(resource.RLIMIT_AS)[1]))
    counts = collections.defaultdict(collections.Counter)

    def load(kind, place):
        counts[kind][outcome := outcome_of(path, expected)] += 1
        if outcome not in RIGHT:
            print(f"{kind}, at {place}: {outcome}", file=sys.stderr)

    with path.open("r+b", buffering=0) as file:
        for bit in bits:
            at = bit // 8
            os.pwrite(file.fileno(), bytes([good[at] ^ 1 << bit % 8]), at)
            load("flipped bits", bit)
            os.pwrite(file.fileno(), good[at : at + 1], at)
        for length in sorted(lengths, reverse=True):
            file.truncate(length)
            load("truncations", length)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sample", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        counts = fuzz(Path(folder) / "c.pt", options.sample, options.seed)
    print(json.dumps(counts, indent=1))
    return any(outcome not in RIGHT for kind in counts.values() for outcome in kind)


if __name__ == "__main__":
    sys.exit(main())
