"""Runs a parallel vector whose environments fail at random, and checks what the caller is told.

The check needs nothing of the vector's own records. An observation shows which instance of the
environment made it, and at which step, and every fault is written to a file before it happens.
"""

import random
import re
import sys

from support.jobs import TESTS, Jobs, importing_from

SCRIPT = """
from stress.chaos_vector_job import run
if fork(int(sys.argv[1])):
    sys.exit()
report(run(int(sys.argv[2]) * 8 + get_rank(), sys.argv[3], int(sys.argv[4])))
"""
CAUSES = {
    "raise": "SimulatorError: code 7",
    "segfault": "was killed by SIGSEGV",
    "exit": "exited with status 3",
    "kill": "was killed by SIGKILL",
    "hang in Python": "in hang_in_python",
    "hang in C": "in hang_in_c",
}


def vector_trial(folder, seed):
    """Run one job, check how it ends, and return what kind of trial it was."""
    rng, jobs = random.Random(seed), Jobs(folder)
    size, limit = rng.choice([1, 1, 1, 2]), rng.choice([99, 99, 99, 1, 0])
    mode = rng.choice([*["NextStep", "SameStep", "Disabled"] * 2, "SB3"])
    command = [sys.executable, jobs.write(SCRIPT), size, seed, mode, limit]
    try:
        result = jobs.start(command, importing_from(TESTS)).finish()
    finally:
        jobs.check_nothing_is_left()
    faults = [line for path in folder.glob("faults-*") for line in path.read_text().splitlines()]
    details = f"seed {seed}, {mode} on {size}, faults {faults}:\n{result.stderr}"
    causes = [CAUSES[fault.partition(":")[0]] for fault in faults]
    warnings = re.split(r"omnidist: restart \d+ of", result.stderr)[1:]
    assert "WrongResult" not in result.stderr, details
    assert all(any(cause in warning for cause in causes) for warning in warnings), details
    if result.status == 0:
        assert len(result.reports) == size and sum(result.reports) == len(warnings), details
    else:
        last_error = result.stderr.rpartition("Traceback (most recent call last)")[2]
        assert limit < 99 and any(cause in last_error for cause in causes), details
    where = "ranks" if size > 1 else "a lone process"
    return f"a vector in {where} {'names the cause' if result.status else 'finishes'}"
