"""`python -m mpi4py script.py`, whose purpose is that one rank's failure ends the job.

Here it always does, so this process just becomes `python script.py`.
"""

import os
import sys


def main() -> None:
    program = sys.argv[1:]
    if not program:
        sys.exit("usage: python -m mpi4py (script.py | -m module | -c code) [arguments]")
    if program[0].startswith("-") and program[0] not in ("-m", "-c", "-"):
        sys.exit(f"omnidist's stand-in for mpi4py lacks `python -m mpi4py {program[0]}`.")
    flags = sys.orig_argv[1 : -len(program)]
    if not (last := flags.pop()).startswith("-"):  # the module's name, apart from its -m
        last = flags.pop()
    if (joined := last.partition("m")[0]) != "-":  # as in -um
        flags.append(joined)
    os.execv(sys.executable, [sys.executable, *flags, *program])


if __name__ == "__main__":
    main()
