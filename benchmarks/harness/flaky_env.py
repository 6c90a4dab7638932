"""CartPole that fails on request, and records its steps and returns. It needs only Gymnasium.

`failures.py` asks for a fault by writing its name to the file `request`, in the folder that
`FOLDER_VARIABLE` names. The first environment to find that file renames it, and then fails.
"""

import contextlib
import ctypes
import mmap
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

FOLDER_VARIABLE = "FLAKY_FOLDER"
TRAINER_VARIABLE = "FLAKY_TRAINER"  # the pid that "kill" ends; by default the environment's own
HANG_SECONDS = 2  # Every contender takes a step that lasts this long for a hang.


class FlakyCartPole(CartPoleEnv):
    def __init__(self, **options: Any):
        super().__init__(**options)
        self._folder = Path(os.environ[FOLDER_VARIABLE])
        descriptor, _ = tempfile.mkstemp(prefix="steps-", dir=self._folder)
        os.ftruncate(descriptor, 8)
        self._steps = memoryview(mmap.mmap(descriptor, 8)).cast("q")  # It outlives a crash.
        os.close(descriptor)

    def reset(self, **options: Any) -> Any:
        self._length = 0
        return super().reset(**options)

    def step(self, action: Any) -> Any:
        self._steps[0] += 1
        if self._steps[0] % 32 == 0:
            self._fail_if_requested()
        result = super().step(action)
        self._length += 1
        if result[2] or self._length == 500:  # The reward is 1 for each step.
            with (self._folder / "returns").open("a") as file:
                file.write(f"{self._length}\n")
        return result

    def _fail_if_requested(self) -> None:
        fault = ""
        with contextlib.suppress(FileNotFoundError):
            claimed = (self._folder / "request").rename(self._folder / f"fault-{time.monotonic()}")
            fault = claimed.read_text()
        if fault == "raise":
            raise RuntimeError("the simulator has failed")
        if fault == "segfault":
            ctypes.string_at(0)
        if fault == "kill":
            os.kill(int(os.environ.get(TRAINER_VARIABLE, os.getpid())), signal.SIGKILL)
        if fault:
            time.sleep(3600)


class Watchdog(gym.Wrapper[Any, Any, Any, Any]):
    """Ends the process if a step hangs. It is for the libraries that can only notice a death."""

    def step(self, action: Any) -> Any:
        signal.setitimer(signal.ITIMER_REAL, HANG_SECONDS)
        try:
            return self.env.step(action)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def make_watched(*_: object) -> gym.Env[Any, Any]:
    return Watchdog(gym.wrappers.TimeLimit(FlakyCartPole(), 500))


gym.register("FlakyCartPole-v1", f"{__name__}:FlakyCartPole", max_episode_steps=500)
