"""Runs Stable-Baselines3's own tests of its vectors on `ParallelVecEnv`: `make sb3-tests`.

Both of SB3's classes are replaced: `SubprocVecEnv` by two workers, and `DummyVecEnv` by one. The
status is 1 unless exactly the tests in `EXPECTED` fail, each for its reason.
"""

import os
import sys

import pytest
from stable_baselines3.common import env_util, vec_env

from omnidist.compat.sb3 import ParallelVecEnv

_NO_ENVS = "has no attribute 'envs'"  # The environments are in other processes.
_NO_START_METHOD = "unexpected keyword argument 'start_method'"  # Workers are new interpreters.
# By test, a part of its error.
EXPECTED = {
    "test_vecenv_custom_calls[None-OneWorker]": _NO_ENVS,
    "test_vecenv_custom_calls[VecNormalize-OneWorker]": _NO_ENVS,
    "test_vecenv_custom_calls[VecFrameStack-OneWorker]": _NO_ENVS,
    "test_subproc_start_method": _NO_START_METHOD,
    "test_vec_seeding[TwoWorkers]": _NO_START_METHOD,
}


class OneWorker(ParallelVecEnv):
    def __init__(self, env_fns):
        super().__init__(env_fns, workers=1)


class TwoWorkers(ParallelVecEnv):
    def __init__(self, env_fns):
        super().__init__(env_fns, workers=2)


class Outcomes:
    def __init__(self):
        self.failures = {}

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.failures[report.nodeid.partition("::")[2]] = report.longreprtext


def main():
    vec_env.DummyVecEnv = env_util.DummyVecEnv = OneWorker
    vec_env.SubprocVecEnv = TwoWorkers
    flags = ["-c", os.devnull, "-p", "no:cacheprovider", "-q", "--tb=line", "-rs", "--timeout=180"]
    pytest.main([sys.argv[1], *flags], plugins=[outcomes := Outcomes()])
    wrong = [
        name
        for name in sorted({*EXPECTED, *outcomes.failures})
        if name not in EXPECTED or EXPECTED[name] not in outcomes.failures.get(name, "")
    ]
    sys.exit(f"These did not end as expected: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
