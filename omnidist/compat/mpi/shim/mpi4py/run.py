"""Implements `python -m mpi4py script.py` by running the script as any rank's program is run.

In mpi4py, that command makes one rank's failure end the job. Under omnidist a failure always does.
"""

import os
import sys
from pathlib import Path


def main() -> None:
    program = sys.argv[1:]
    if not program:
        sys.exit("usage: python -m mpi4py (script.py | -m module | -c code) [arguments]")
    if program[0].startswith("-") and program[0] not in ("-m", "-c", "-"):
        sys.exit(f"omnidist's mpi4py shim lacks `python -m mpi4py {program[0]}`.")
    flags = sys.orig_argv[1 : -len(program)]
    if not (last := flags.pop()).startswith("-"):  # `-m mpi4py` as two arguments
        last = flags.pop()
    if (joined := last.partition("m")[0]) != "-":  # as in -um
        flags.append(joined)
    rank_main = Path(__file__).parents[4] / "launcher" / "rank_main.py"
    os.execv(sys.executable, [sys.executable, *flags, str(rank_main), *program])


if __name__ == "__main__":
    main()
