"""Implements `python -m omnidist`: the self-check, and `mpirun`."""

import sys
from collections.abc import Sequence

from omnidist.launcher import mpirun


def main(arguments: Sequence[str]) -> int:
    if list(arguments[:1]) == ["mpirun"]:
        return mpirun.main(arguments[1:])
    from omnidist import self_check  # not at the top, since mpirun needs no torch

    return self_check.main(arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
