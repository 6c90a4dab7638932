"""Implements `python -m mpi4py script.py` by executing `python script.py`.

In mpi4py, that command makes one rank's failure end the job. Under omnidist a failure always does.
"""

import os
import sys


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
    os.execv(sys.executable, [sys.executable, *flags, *program])


if __name__ == "__main__":
    main()
