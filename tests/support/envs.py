"""Environments for the tests of the parallel vectors. Workers import this, so it needs no torch."""

import contextlib
import copy
import ctypes
import os
import random
import signal
import time
import zlib
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def exactly(value):
    """Return a key that is equal only for equal types, dtypes, shapes, bits and orders of keys."""
    if isinstance(value, dict):
        return type(value).__name__, [(key, exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [exactly(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return "objects", value.shape, exactly(value.tolist())
    if isinstance(value, np.ndarray | np.generic):
        return type(value).__name__, value.dtype.name, value.shape, value.tobytes()
    return type(value).__name__, repr(value)


def random_space(rng, is_fixed=False, depth=2):
    """Return a space of any kind, or if `is_fixed` one whose samples all have the same shape."""
    shape = rng.choice([(), (1,), (3,), (2, 3)])
    makers = [
        lambda: spaces.Box(-1, 1, shape, rng.choice([np.float16, np.float32, np.float64])),
        lambda: spaces.Box(0, 100, shape, rng.choice([np.uint8, np.int16, np.int64])),
        lambda: spaces.Box(0, 1, (4,), bool),
        lambda: spaces.Discrete(3, start=rng.choice([-1, 0])),
        lambda: spaces.MultiDiscrete([2, 5]),
        lambda: spaces.MultiBinary(3),
    ]
    if not is_fixed:
        makers += [
            lambda: spaces.Text(6),
            lambda: spaces.Sequence(spaces.Box(0, 1, (2,)), stack=rng.random() < 0.5),
            lambda: spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
            lambda: spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
        ]
    if depth and rng.random() < 0.5:
        parts = [random_space(rng, is_fixed, depth - 1) for _ in range(rng.randint(1, 3))]
        return (
            spaces.Tuple(parts)
            if rng.random() < 0.5
            else spaces.Dict(list(zip("zam", parts, strict=False)))
        )
    return rng.choice(makers)()


INFO_VALUES = {
    "steady": lambda rng: np.float64(rng.random()),
    "number": lambda rng: rng.choice([int, float, np.float32, np.uint8, bool])(5 * rng.random()),
    "half": lambda rng: np.float16(rng.random()),
    "flag": lambda rng: rng.choice([np.bool_, bool])(rng.random() < 0.5),
    "array": lambda rng: np.full((2, 2), 5 * rng.random(), rng.choice(["f8", "f8", "i2"])),
    "scalar array": lambda rng: np.array(rng.random()),
    "text": lambda rng: rng.choice(["é", None, ("a", 1), [1.5]]),
    "object first": lambda rng: None if rng.random() < 0.5 else [rng.random()],
    "nested": lambda rng: {"x": rng.random()} | rng.choice([{}, {"deeper": {"y": np.int8(3)}}]),
}


class RandomEnv(gym.Env):
    """Draws everything from its own generators. Its reward is a checksum of the action, with its
    type, so that a run shows what the environment was given."""

    render_mode, gain = "rgb_array", 1

    def __init__(self, observation_space, action_space, keys=tuple(INFO_VALUES)):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 7}
        self.keys, self.rng = keys, random.Random(0)
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.rng.seed(seed)
            self.observation_space.seed(seed)
        return self.observation_space.sample(), self.info() | dict(options or {})

    def step(self, action):
        reward = self.gain * zlib.crc32(repr(exactly(action)).encode()) / 7
        ends = [self.rng.choice([bool, np.bool_])(self.rng.random() < 0.12) for _ in range(2)]
        return self.observation_space.sample(), reward, *ends, self.info()

    def info(self):
        keys = [key for key in self.keys if key == "steady" or self.rng.random() < 0.4]
        if self.rng.random() < 0.2:
            self.rng.shuffle(keys)
        return {key: INFO_VALUES[key](self.rng) for key in keys}

    def draw(self, times, scale=1):
        return [scale * self.rng.random() for _ in range(times)]

    def render(self):
        return np.full((4, 6, 3), self.rng.randrange(256), np.uint8)


class SimulatorError(Exception):
    """Its arguments are not its `args`, so plain pickle cannot load it."""

    def __init__(self, code, where):
        super().__init__(f"code {code} in {where}")
        self.code = code


def hang_in_python():
    while True:
        time.sleep(0.01)


def hang_in_c():
    """Hold the GIL for ever, deaf to signals."""
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    for _ in range(2):
        libc.pthread_mutex_lock(mutex)


def raise_error():
    raise SimulatorError(7, "the solver")


FAULTS = {
    "raise": raise_error,
    "segfault": lambda: ctypes.string_at(0),
    "exit": lambda: os._exit(3),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "hang in Python": hang_in_python,
    "hang in C": hang_in_c,
}


class Counter(gym.Env):
    """Observes (this instance's id, its episode, its step), in one array that it reuses.

    It fails as `FAULTS[name]` in a method ("build", "step", "reset", "close" or "poke") if the file
    `<folder>/<index>-<method>` holds that name. The file is used up, unless it ends in "!".
    """

    observation_space = spaces.Box(0, 2**62, (3,), np.int64)
    action_space = spaces.Discrete(2)
    gain = 1

    def __init__(self, folder=None, index=0, length=5):
        self.folder, self.index, self.length = folder, index, length
        self.state, self.info = np.array([int.from_bytes(os.urandom(6), "big"), 0, 0]), {}
        self.seeds = []
        self.may_fail("build")

    def may_fail(self, method):
        if self.folder:
            with open(f"{self.folder}/calls", "a") as file:
                print(os.getpid(), self.index, method, file=file)
            with contextlib.suppress(FileNotFoundError):
                name = (path := Path(self.folder, f"{self.index}-{method}")).read_text()
                if not name.endswith("!"):
                    path.unlink()
                FAULTS[name.rstrip("!")]()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.state[1:] = self.state[1] + 1, 0
        self.info["step"] = 0
        self.may_fail("reset")
        return self.state, self.info

    def step(self, action):
        self.state[2] += 1
        self.info["step"] = int(self.state[2])
        self.may_fail("step")
        return self.state, self.gain, bool(self.state[2] == self.length), False, self.info

    def poke(self):
        self.may_fail("poke")
        return self.index

    def close(self):
        self.may_fail("close")


class SlowCounter(Counter):
    """Steps slowly enough that a vector pauses even 40 idle threads of torch for it."""

    def step(self, action):
        time.sleep(0.005)
        return super().step(action)


def counters(folder, count, length=5):
    """Return factories of wrapped `Counter`s."""
    return [
        lambda i=i: gym.Wrapper(Counter(folder and str(folder), i, length)) for i in range(count)
    ]


def plan_fault(folder, index, method, name):
    Path(folder, f"{index}-{method}").write_text(name)


def calls_of(folder, method):
    """Return the pid and the environment's index for each call of this method so far."""
    lines = [line.split() for line in Path(folder, "calls").read_text().splitlines()]
    return [(int(pid), int(index)) for pid, index, name in lines if name == method]
