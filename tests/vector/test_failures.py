"""A vector names the cause of each failure, and with `max_restarts` loses only episodes."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
import traceback
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import omnidist
from omnidist.vector import ParallelVectorEnv
from support.envs import Counter, RandomEnv, SimulatorError, calls_of, counters, exactly, plan_fault
from support.jobs import wait_until
from support.ranks import linux

ACTIONS = np.zeros(4, int)
TIMEOUT = 2  # long enough that no sound step outlasts it on a busy machine


@pytest.fixture
def make(tmp_path):
    """Return a function that makes four `Counter`s on two workers. No process may be left."""
    before = set(psutil.Process().children(recursive=True))
    with contextlib.ExitStack() as stack:

        def make_vector(env_fns=None, **options):
            envs = ParallelVectorEnv(env_fns or counters(tmp_path, 4), **{"workers": 2, **options})
            return stack.enter_context(contextlib.closing(envs))

        yield make_vector
    assert set(psutil.Process().children(recursive=True)) <= before


def shown(error):
    return "".join(traceback.format_exception(error)) + "".join(getattr(error, "__notes__", ()))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_is_raised_as_itself_and_the_vector_goes_on(make, tmp_path, workers):
    (envs := make(workers=workers)).reset()
    for index in 1, 2, 3:
        plan_fault(tmp_path, index, "step", "raise")
    with pytest.raises(SimulatorError) as caught:
        envs.step(ACTIONS)
    assert (str(caught.value), caught.value.code) == ("code 7 in the solver", 7)
    assert "in raise_error" in shown(caught.value) and "in environment 1." in shown(caught.value)
    observations, _ = envs.reset(options={"reset_mask": np.array([False, True, True, True])})
    assert observations[:, 2].tolist() == [1, 0, 0, 0]
    assert envs.step(ACTIONS)[0][:, 2].tolist() == [2, 1, 1, 1]


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("segfault", r"(?s)was killed by SIGSEGV\..*in string_at.*in may_fail"),
        ("exit", r"exited with status 3\.$"),
        ("kill", r"was killed by SIGKILL\. If nobody sent that"),
        pytest.param("hang in Python", r"(?s)within timeout=2 s.*in hang_in_python", marks=linux),
        pytest.param("hang in C", r"(?s)within timeout=2 s.*in hang_in_c", marks=linux),
    ],
)
def test_a_lost_worker_is_named_with_its_cause(make, tmp_path, fault, text):
    (envs := make(timeout=TIMEOUT)).reset()
    plan_fault(tmp_path, 3, "step", fault)
    pid = envs.worker_pids[1]
    with pytest.raises(omnidist.WorkerLostError, match=text) as caught:
        envs.step(ACTIONS)
    assert f"environments 2-3 (pid {pid}), while it ran environment 3," in str(caught.value)
    assert not psutil.pid_exists(pid)
    with pytest.raises(omnidist.WorkerLostError, match="cannot be used any more"):
        envs.reset()
    envs.close()
    assert [index for _, index in calls_of(tmp_path, "close")] == [0, 1]


def test_a_death_is_raised_although_another_worker_hangs(make, tmp_path):
    (envs := make()).reset()
    plan_fault(tmp_path, 0, "step", "exit")
    plan_fault(tmp_path, 2, "step", "hang in Python")
    with pytest.raises(omnidist.WorkerLostError, match="environments 0-1"):
        envs.step(ACTIONS)
    wait_until(lambda: len(calls_of(tmp_path, "step")) == 2, 10)
    envs.close()
    assert [index for _, index in calls_of(tmp_path, "close")] == [2, 3]


@linux
def test_a_stall_gets_one_warning_with_the_stack(make, monkeypatch, caplog, tmp_path):
    class Slow(Counter):
        def step(self, action):
            while not (tmp_path / "go").exists():
                time.sleep(0.01)
            return super().step(action)

    monkeypatch.setenv("OMNIDIST_STALL_WARNING", "1")
    (envs := make([Counter, Slow], workers=1)).reset()
    caplog.clear()  # On a busy machine the start may have stalled too.
    watcher = threading.Thread(
        target=lambda: (wait_until(lambda: caplog.messages, 60), (tmp_path / "go").touch())
    )
    watcher.start()
    assert envs.step([0, 0])[0][:, 2].tolist() == [1, 1]
    watcher.join()
    [message] = caplog.messages
    assert re.search(r"(?s)ran environment 1, has not answered for \d+ s.* in step\n", message)


def test_the_timeout_is_for_each_environment_and_not_for_building(make):
    class Slow(Counter):
        def __init__(self, seconds):
            super().__init__()
            time.sleep(seconds)

        def step(self, action):
            time.sleep(0.2)
            return super().step(action)

    (envs := make([partial(Slow, 1.7)] + [partial(Slow, 0)] * 9, workers=1, timeout=1.5)).reset()
    assert envs.step([0] * 10)[0][:, 2].tolist() == [1] * 10


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_a_failure_in_building_is_raised_or_gets_a_restart(make, tmp_path, fault):
    plan_fault(tmp_path, 3, "build", fault)
    with pytest.raises((SimulatorError, omnidist.WorkerLostError)) as caught:
        make(workers=1)
    assert re.search("in environment 3|while it was starting", shown(caught.value))
    plan_fault(tmp_path, 3, "build", fault)
    envs = make(workers=1, max_restarts=1)
    envs.reset(seed=5)
    assert envs.restarts == 1 and envs.get_attr("seeds") == ([5], [6], [7], [8])


def test_what_cannot_be_pickled_is_named(make):
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"env_fns, or a variable .* cannot pickle '_thread\.lock'"):
        make([lambda: lock and Counter()])

    class Locked(Counter):
        def lock(self):
            return threading.Lock()

        def fail(self):
            error = ValueError("the cause\nin two lines")
            error.lock = threading.Lock()
            raise error

    (envs := make([Locked], max_restarts=3)).reset()
    with pytest.raises(TypeError, match="an argument cannot be pickled"):
        envs.set_attr("gain", lock)
    with pytest.raises(TypeError, match="result cannot be pickled"):
        envs.call("lock")
    with pytest.raises(omnidist.OmnidistError, match="failed with ValueError: the cause\nin two"):
        envs.call("fail")
    assert envs.step([0])[1].tolist() == [1] and envs.restarts == 0


def test_close_raises_an_environments_error_once_all_are_closed(make, tmp_path):
    envs = make()
    plan_fault(tmp_path, 0, "close", "raise")
    with pytest.raises(SimulatorError):
        envs.close()
    assert sorted(index for _, index in calls_of(tmp_path, "close")) == [0, 1, 2, 3]
    with pytest.raises(omnidist.OmnidistError, match="it has been closed"):
        envs.reset()


def test_a_close_that_hangs_is_cut_short(make, tmp_path, caplog):
    envs = make(workers=1, timeout=TIMEOUT)
    plan_fault(tmp_path, 2, "close", "hang in C")
    envs.close()
    assert "ran environment 2, has not closed its environments within 2 s" in caplog.text


@pytest.mark.parametrize(
    ("mode", "fault", "workers", "lost"),
    [
        ("NextStep", "raise", 0, [2]),
        ("SameStep", "raise", 2, [2]),
        ("NextStep", "segfault", 2, [2, 3]),
        ("SameStep", "kill", 2, [2, 3]),
        ("Disabled", "hang in C", 2, [2, 3]),
    ],
)
def test_a_restart_ends_exactly_the_lost_episodes(
    make, tmp_path, caplog, mode, fault, workers, lost
):
    timeout = TIMEOUT if workers else None
    envs = make(autoreset_mode=mode, workers=workers, max_restarts=1, timeout=timeout)
    envs.set_attr("gain", 9)
    envs.set_attr("gain", [2, 3, 4, 5])
    envs.reset(seed=0)
    last, pids = envs.step(ACTIONS)[0], envs.worker_pids
    plan_fault(tmp_path, 2, "step", fault)
    observations, rewards, terminated, truncated, info = envs.step(ACTIONS)

    is_lost = np.isin(range(4), lost)
    assert (info["restarted"] == is_lost).all() and (truncated == is_lost).all()
    assert not terminated.any() and (rewards == np.where(is_lost, 0, [2, 3, 4, 5])).all()
    final = np.stack(info["final_obs"][lost]) if mode == "SameStep" else observations[lost]
    assert (final == last[lost]).all()
    assert (observations[~is_lost] == last[~is_lost] + [0, 0, 1]).all()
    assert envs.restarts == 1 and len(caplog.messages) == 1 and "environment 2" in caplog.text
    assert envs.worker_pids[:1] == pids[:1] and (envs.worker_pids == pids) == (fault == "raise")

    if mode == "NextStep":
        observations = envs.step(ACTIONS)[0]
    elif mode == "Disabled":
        observations = envs.reset(options={"reset_mask": is_lost})[0]
    assert ((observations[:, 0] != last[:, 0]) == is_lost).all()
    assert (observations[lost, 1:] == [1, 0]).all()
    _, rewards, _, truncated, info = envs.step(ACTIONS)
    assert rewards.tolist() == [2, 3, 4, 5] and not truncated.any() and "restarted" not in info
    seeds = [each[0] for each in envs.get_attr("seeds")]
    assert len(set(seeds)) == 4 and (np.isin(seeds, range(4)) == ~is_lost).all()

    plan_fault(tmp_path, 0, "step", "raise")
    with pytest.raises(SimulatorError) as caught:
        envs.step(ACTIONS)
    assert "max_restarts=1" in shown(caught.value)


@pytest.mark.parametrize(("mode", "fault"), [("NextStep", "exit"), ("SameStep", "raise")])
def test_an_episode_that_had_ended_is_not_lost(make, tmp_path, mode, fault):
    envs = make(counters(tmp_path, 1, 1), autoreset_mode=mode, max_restarts=1)
    first = envs.reset()[0]
    plan_fault(tmp_path, 0, "reset", fault)
    observations, rewards, terminated, truncated, info = envs.step([0])
    assert (rewards[0], terminated[0], truncated[0]) == (1, True, False)
    if mode == "NextStep":
        observations, _, _, truncated, info = envs.step([0])
    assert envs.restarts == 1 and not truncated[0] and "restarted" not in info
    assert observations[0, 0] != first[0, 0] and observations[0, 2] == 0


def test_a_death_outside_a_step_is_flagged_at_the_next_one(make, tmp_path):
    envs = make(max_restarts=2)
    last = envs.reset()[0]
    plan_fault(tmp_path, 1, "poke", "exit")
    assert envs.call("poke") == (0, 1, 2, 3)
    os.kill(envs.worker_pids[1], signal.SIGKILL)
    observations, _ = envs.reset(seed=0, options={"reset_mask": np.array([0, 0, 0, 1], bool)})
    assert (observations[:3] == last[:3]).all() and envs.get_attr("seeds")[3] != [3]
    observations, _, _, truncated, info = envs.step(ACTIONS)
    assert truncated.tolist() == info["restarted"].tolist() == [True, True, True, False]
    assert (observations[:3] == last[:3]).all() and envs.restarts == 2


def test_a_worker_that_dies_while_it_rebuilds_leaves_no_stale_info(make, tmp_path):
    (envs := make(workers=1, max_restarts=2)).reset()
    plan_fault(tmp_path, 1, "step", "raise")
    plan_fault(tmp_path, 1, "build", "exit")
    *_, truncated, info = envs.step(ACTIONS)
    assert truncated.all() and list(info) == ["restarted", "_restarted"]


def test_the_last_observation_of_any_space_survives_its_worker(make):
    space = spaces.Dict(
        text=spaces.Text(9), parts=spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(9)])
    )
    envs = make([partial(RandomEnv, space, spaces.Discrete(2))] * 2, workers=1, max_restarts=1)
    last = envs.reset(seed=0)[0]
    os.kill(envs.worker_pids[0], signal.SIGKILL)
    assert exactly(envs.step([0, 0])[0]) == exactly(last)


def test_an_environment_that_always_fails_is_raised_after_the_last_restart(make, tmp_path, caplog):
    envs = make(max_restarts=5)
    plan_fault(tmp_path, 1, "reset", "raise!")
    with pytest.raises(SimulatorError):
        envs.reset(seed=0)
    assert envs.restarts == len(caplog.messages) == 5
    assert all("SimulatorError: code 7" in each for each in caplog.messages)
    assert [index for _, index in calls_of(tmp_path, "build")].count(1) == 6
    assert [index for _, index in calls_of(tmp_path, "close")] == [1] * 5


def test_new_seeds_differ_and_repeat(make, tmp_path):
    def seeds_of_restarts(seed):
        (envs := make(workers=0, max_restarts=2)).reset(seed=seed)
        for _ in range(2):
            plan_fault(tmp_path, 0, "step", "raise")
            for _ in range(2):
                envs.step(ACTIONS)
            yield envs.get_attr("seeds")[0][0]

    first, again, other = (list(seeds_of_restarts(seed)) for seed in (1, 1, 2))
    assert first == again and len({*first, *other}) == 4


@linux
def test_a_replaced_worker_takes_its_children_with_it(make, tmp_path):
    def with_servers():
        env = Counter(str(tmp_path))
        env.pids = [
            subprocess.Popen(["sleep", "999"], start_new_session=True).pid,
            subprocess.Popen(["/bin/sleep", "999"], env={}).pid,
        ]
        return env

    def are_gone(pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            return all(
                not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"
                for pid in pids
            )

    (envs := make([with_servers], max_restarts=1)).reset()
    [first] = envs.get_attr("pids")
    plan_fault(tmp_path, 0, "step", "segfault")
    envs.step([0])
    [second] = envs.get_attr("pids")
    wait_until(lambda: are_gone(first), 1)
    assert all(map(psutil.pid_exists, second))
    envs.close()
    wait_until(lambda: are_gone(second), 1)


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"env_fns": Counter}, TypeError, "env_fns must be a list of functions"),
        ({"env_fns": []}, ValueError, "env_fns is empty"),
        ({"env_fns": [gym.make("CartPole-v1")]}, TypeError, r"env_fns\[0\] must be a function"),
        ({"workers": -1}, ValueError, "workers must be an int from 0 up or None"),
        ({"workers": "2"}, TypeError, "workers must be an int"),
        ({"max_restarts": 1.5}, TypeError, "max_restarts must be an int"),
        ({"timeout": 0}, ValueError, "timeout must be above 0"),
        ({"timeout": float("nan")}, ValueError, "timeout must be above 0"),
        ({"timeout": "60"}, TypeError, "timeout must be a number"),
        ({"timeout": 1, "workers": 0}, ValueError, "timeout needs a worker"),
        ({"autoreset_mode": "never"}, ValueError, "not a valid AutoresetMode"),
    ],
)
def test_wrong_arguments_are_refused(options, kind, text):
    with pytest.raises(kind, match=text):
        ParallelVectorEnv(**{"env_fns": [Counter], **options})
