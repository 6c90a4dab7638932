"""Steps failing environments for `chaos_vectors.py`, and checks each result against the last."""

import contextlib
import os
import random
import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

import omnidist
from omnidist.vector import ParallelVectorEnv
from support.envs import FAULTS, Counter, SimulatorError

STEPS, LENGTH, TIMEOUT = 150, 7, 1.5


class WrongResult(Exception):
    pass


def check(is_right, *details):
    if not is_right:
        raise WrongResult(*details)


def note_fault(log, name, index):
    with open(log, "a") as file:
        print(f"{name}:{index}", file=file)


class Flaky(Counter):
    """Fails at random in any method. Only one in a vector has a child, to keep the trial quick."""

    def __init__(self, log, index, chance):
        self.log, self.chance = log, chance
        super().__init__(None, index, LENGTH + index)
        if index == 0:
            subprocess.Popen(["sleep", "999"], start_new_session=random.random() < 0.5)

    def may_fail(self, method):
        time.sleep(random.random() * 0.001)
        if method != "close" and random.random() < self.chance * (1 if method == "step" else 3):
            names = [name for name in FAULTS if method != "build" or "hang" not in name]
            note_fault(self.log, name := random.choice([*names, "raise"]), self.index)
            FAULTS[name]()


class GymCalls:
    """Gives a step's results as (final observations, next ones, rewards, ends, truncations, flags).

    It also makes the resets that the autoreset mode leaves to the next step, or to the caller.
    """

    def __init__(self, env_fns, mode, **options):
        self.envs, self.mode = ParallelVectorEnv(env_fns, autoreset_mode=mode, **options), mode
        self.poke = partial(self.envs.call, "poke")

    def reset(self, seed):
        return self.envs.reset(seed=seed)[0]

    def step(self, actions):
        after, rewards, terminated, truncated, info = self.envs.step(actions)
        final, ended = after.copy(), terminated | truncated
        if ended.any() and self.mode == "SameStep":
            final[ended] = np.stack(info["final_obs"][ended])
        elif ended.any() and self.mode == "Disabled":
            after = self.envs.reset(options={"reset_mask": ended})[0]
            check((after[~ended] == final[~ended]).all(), "a reset has changed other rows")
        flags = info.get("restarted", np.zeros(len(ended), bool))
        return final, after, rewards, ended, truncated, flags


class SB3Calls:
    def __init__(self, env_fns, mode, **options):
        from omnidist.compat.sb3 import ParallelVecEnv

        self.envs = ParallelVecEnv(env_fns, **options)
        self.poke = partial(self.envs.env_method, "poke")

    def reset(self, seed):
        self.envs.seed(seed)
        return self.envs.reset()

    def step(self, actions):
        after, rewards, ended, infos = self.envs.step(actions)
        final = [
            info.get("terminal_observation", row) for info, row in zip(infos, after, strict=True)
        ]
        truncated, flags = (
            [info.get(key, False) for info in infos] for key in ("TimeLimit.truncated", "restarted")
        )
        return final, after, rewards, ended, truncated, flags


def kill_a_worker(envs, shares, log, rng):
    number = rng.randrange(len(shares))
    note_fault(log, "kill", shares[number][0])
    with contextlib.suppress(ProcessLookupError, IndexError):
        os.kill(envs.worker_pids[number], signal.SIGKILL)


def struck(log, shares):
    """Return the environments that a fault has struck: one for an exception, else its worker's."""
    found = set()
    for name, _, index in (line.partition(":") for line in Path(log).read_text().splitlines()):
        [share] = [each for each in shares if int(index) in each]
        found.update([int(index)] if name == "raise" else share)
    return found


def run(seed, mode, max_restarts):
    """Step a vector, check every result, and return the number of restarts."""
    rng, log = random.Random(seed), os.path.abspath(f"faults-{seed}")
    Path(log).touch()
    np.random.seed(seed)
    count, workers = rng.choice([(1, 1), (3, 2), (5, 2), (4, 3)])
    shares = [each.tolist() for each in np.array_split(range(count), workers)]
    env_fns = [partial(Flaky, log, index, 1.5 / STEPS / count) for index in range(count)]
    options = {"workers": workers, "max_restarts": max_restarts, "timeout": TIMEOUT}
    calls = (SB3Calls if mode == "SB3" else GymCalls)(env_fns, mode, **options)
    killer = threading.Timer(rng.uniform(0, 1), kill_a_worker, [calls.envs, shares, log, rng])
    killer.daemon = True
    killer.start()
    calls.envs.set_attr("gain", 3)
    last, awaits_reset = calls.reset(seed), [False] * count
    for _ in range(STEPS):
        if rng.random() < 0.05:
            try:
                check(list(calls.poke()) == list(range(count)))
            except SimulatorError as error:  # A method's error restarts nothing, and is raised.
                if "max_restarts" in str(error.__notes__):
                    raise
        results = calls.step(np.zeros(count, int))
        for index, row in enumerate(zip(*results, strict=True)):
            check_row(index, last[index], awaits_reset[index], mode, *row)
            check(row[1][0] == last[index][0] or index in struck(log, shares), "no fault", index)
            check(not row[-1] or index in struck(log, shares), "flagged with no fault", index)
            awaits_reset[index] = row[3] and mode == "NextStep"
        last = results[1]
        if omnidist.world_size() > 1:
            omnidist.barrier()
    killer.cancel()
    restarts = calls.envs.restarts
    check(restarts <= len(Path(log).read_text().splitlines()), "more restarts than faults")
    if rng.random() < 0.5:  # Otherwise the end of the script must end the workers.
        calls.envs.close()
    return restarts


def check_row(index, last, awaits_reset, mode, final, after, reward, ended, truncated, is_flagged):
    """Check one environment's step. An episode goes on exactly, or is flagged as lost."""
    found = index, last, final, after, reward, ended, truncated, is_flagged
    if awaits_reset:
        check(after[2] == 0 and not (reward or ended or is_flagged), "a wrong reset", *found)
    elif is_flagged:
        check((final == last).all() and truncated and reward == 0, "a wrong lost step", *found)
        check(mode == "NextStep" or after[0] != last[0], "flagged, but not rebuilt", *found)
    else:
        check((final == last + np.array([0, 0, 1])).all(), "an episode is lost unflagged", *found)
        check(reward == 3 and not truncated and ended == (final[2] == LENGTH + index), *found)
    check(not ended or mode == "NextStep" or after[2] == 0, "no new episode", *found)
