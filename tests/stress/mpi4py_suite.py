"""Runs mpi4py's own tests, unmodified, on the shim: `make mpi4py-tests`.

Those in mpi4py_suite.txt must pass on every rank. The others may fail only for a name that the
shim lacks.
"""

import json
import re
import subprocess
import sys
import tempfile
import unittest
from collections import Counter
from pathlib import Path

MODULES = ["test_cco_obj", "test_cco_buf", "test_cco_vec", "test_p2p_obj", "test_p2p_buf"]
MODULES += ["test_comm", "test_request", "test_group"]
LIST = Path(__file__).with_suffix(".txt")
SIZES = 1, 2, 3
# The second kind is a test that skips itself, since it needs MPI 4.
LACKS = re.compile(r"AttributeError: omnidist's mpi4py shim has no (\S+)\. .*|skipped: (mpi-\S+)")


def listed():
    """Return the tests in LIST. Each paragraph names a module, classes, and the tests in each."""
    text = re.sub(r"#.*", "", LIST.read_text())
    return {
        f"{module.strip()}.{owner}.{test}"
        for block in text.strip().split("\n\n")
        for module, owners, tests in [block.split(":")]
        for owner in owners.split()
        for test in tests.split()
    }


def each_test(suite):
    for member in suite:
        yield from each_test(member) if isinstance(member, unittest.TestSuite) else [member]


def run_as_a_rank(tests_folder, results_folder):
    from mpi4py import MPI

    assert MPI.get_vendor()[0] == "omnidist"
    sys.path.insert(0, tests_folder)
    sys.modules["numba"] = None  # Tianshou installs it, and the tests would then ask for a GPU.
    suite, result = unittest.defaultTestLoader.loadTestsFromNames(MODULES), unittest.TestResult()
    outcomes = {test.id(): [] for test in each_test(suite)}
    suite.run(result)
    skipped = [(test, f"skipped: {reason}") for test, reason in result.skipped]
    for test, text in result.errors + result.failures + result.expectedFailures + skipped:
        name = getattr(test, "test_case", test).id()  # A subtest's own id includes its parameters.
        outcomes.setdefault(name, []).append(text.strip())
    Path(results_folder, str(MPI.COMM_WORLD.rank)).write_text(json.dumps(outcomes))


def run_job(tests_folder, size):
    """Run the tests on `size` ranks, and return what went wrong with each on any rank."""
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "omnidist", "mpirun", "-n", str(size)]
        command = [*launcher, sys.executable, __file__, tests_folder, folder]
        subprocess.run(command, check=True, timeout=1200)
        outcomes = {}
        for rank in range(size):
            for name, texts in json.loads(Path(folder, str(rank)).read_text()).items():
                outcomes.setdefault(name, []).extend(texts)
    return outcomes


def check_outcomes(outcomes, expected):
    """Return the unexpected outcomes, and how many tests stop at each name that the shim lacks."""
    complaints = [f"{name} is listed, but does not exist" for name in expected - outcomes.keys()]
    needs = Counter()
    for name, texts in outcomes.items():
        matches = [LACKS.fullmatch(text.splitlines()[-1]) for text in texts]
        wrong = [
            text
            for text, lacks in zip(texts, matches, strict=True)
            if name in expected or not lacks
        ]
        if wrong:
            complaints.append(f"{name}: {wrong[0]}")
        elif matches:
            needs[matches[0][1] or matches[0][2]] += 1
    return sorted(complaints), needs


def main(tests_folder):
    expected, has_failed = listed(), False
    for size in SIZES:
        outcomes = run_job(tests_folder, size)
        complaints, needs = check_outcomes(outcomes, expected)
        passed = {name for name, texts in outcomes.items() if not texts}
        print(f"-n {size}: {len(passed)} of {len(outcomes)} pass, and {len(expected)} are listed")
        print("  the rest need:", ", ".join(f"{name} ({n})" for name, n in sorted(needs.items())))
        for name in sorted(passed - expected):
            print(f"  {name} passes, and is not listed")
        for complaint in complaints:
            print(f"FAILED {complaint}")
        has_failed |= bool(complaints)
    return has_failed


if __name__ == "__main__":
    sys.exit(run_as_a_rank(*sys.argv[1:]) if len(sys.argv) == 3 else main(sys.argv[1]))
