"""Runs examples/ppo.py on two ranks, with `fork` above the import of torch, for failures.py.

With `--checkpoint`, it also prints the seconds that each round spent inside `resumable`.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import omnidist

if omnidist.fork(2, max_restarts=1000):
    sys.exit()

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import ppo

resumable = omnidist.resumable


def timed(*arguments: Any) -> Iterator[Any]:
    rounds = resumable(*arguments)

    def run() -> Iterator[Any]:
        start = time.monotonic()
        for item in rounds:
            omnidist.print_once(f"saving,{time.monotonic() - start}")
            yield item
            start = time.monotonic()

    return run()


vars(omnidist)["resumable"] = timed
ppo.main()
