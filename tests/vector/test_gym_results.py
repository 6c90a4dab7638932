"""`ParallelVectorEnv` gives the results of `SyncVectorEnv`, bit for bit."""

import contextlib
import copy
import inspect
import os
import random
import re
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import omnidist
from omnidist.system import processes
from omnidist.vector import ParallelVectorEnv
from support.envs import Counter, RandomEnv, counters, exactly, random_space

closing = contextlib.closing
SPACES = "observation_space action_space single_observation_space single_action_space".split()  # noqa: SIM905


def run_program(envs, seed, length):
    """Make seeded random calls, and return all results. Later calls must not change them."""
    rng, count = random.Random(seed), envs.num_envs
    envs.action_space.seed(seed)
    results, ended = [envs.reset(seed=seed)], np.zeros(count, bool)
    for _ in range(length):
        choice = rng.random()
        if choice < 0.05:
            seeds = [None, rng.randrange(99), [rng.choice([None, 5]) for _ in range(count)]]
            results.append(envs.reset(seed=rng.choice(seeds), options=rng.choice([None, {"o": 1}])))
            ended[:] = False
        elif choice < 0.12 or (ended.any() and envs.autoreset_mode is AutoresetMode.DISABLED):
            mask = np.array([rng.random() < 0.4 for _ in range(count)])
            mask[ended.argmax()] = True
            options = {"reset_mask": mask}
            results.append((envs.reset(seed=rng.choice([None, 3]), options=options), options))
            ended &= ~mask
        elif choice < 0.16:
            envs.set_attr("gain", rng.choice([2, list(range(count))]))
        elif choice < 0.22:
            results.append([envs.call("draw", 2, scale=3), envs.get_attr("gain"), envs.render()])
            results.append(envs.np_random_seed)
        else:
            actions = envs.action_space.sample()
            if isinstance(actions, np.ndarray):
                forms = [np.array, np.array, list, np.ndarray.tolist, np.asfortranarray]
                forms.append(partial(np.asarray, dtype=np.float64))
                actions = rng.choice(forms)(actions)
            results.append(envs.step(actions))
            ended = results[-1][2] | results[-1][3]
    return results


def check_random_program(seed, workers):
    rng = random.Random(seed)
    make = partial(RandomEnv, random_space(rng), random_space(rng))
    env_fns = [lambda: gym.Wrapper(make())] * rng.choice([1, 2, 7, 7, 7])
    mode = list(AutoresetMode)[seed % 3]
    oracle = SyncVectorEnv(env_fns, autoreset_mode=mode)
    with closing(ParallelVectorEnv(env_fns, autoreset_mode=mode, workers=workers)) as envs:
        assert len(envs.worker_pids) == min(workers, len(env_fns))
        for name in *SPACES, "metadata", "render_mode", "num_envs":
            assert getattr(envs, name) == getattr(oracle, name)
        for found, expected in zip(
            *(run_program(e, seed, 80) for e in (envs, oracle)), strict=True
        ):
            assert exactly(found) == exactly(expected)


@pytest.mark.parametrize("seed", range(18))
def test_random_programs_on_workers(seed):
    check_random_program(seed, workers=3 if seed % 9 == 0 else 2)


def test_random_programs_in_the_caller():
    for seed in range(100, 160):
        check_random_program(seed, workers=0)


def test_a_random_program_without_linux(monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "LINUX", False)
    monkeypatch.setenv("_OMNIDIST_NOT_LINUX", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    check_random_program(4, workers=2)
    assert os.listdir(tmp_path) == []


@pytest.fixture(scope="module", params=[0, 2])
def pair(request):
    """Three `Counter`s under same-step autoreset, in the caller or on two workers."""
    mode = AutoresetMode.SAME_STEP
    with closing(
        ParallelVectorEnv(counters(None, 3, 2), True, "same", mode, workers=request.param)
    ) as envs:
        yield envs


def test_the_last_observation_and_info_survive_an_environment_that_reuses_them(pair):
    pair.reset()
    pair.step([0, 0, 0])
    observations, _, terminated, _, info = pair.step([0, 0, 0])
    assert terminated.all() and observations[:, 2].tolist() == info["step"].tolist() == [0, 0, 0]
    assert [each[2] for each in info["final_obs"]] == info["final_info"]["step"].tolist() == [2] * 3


def test_editing_a_result_changes_no_later_one(pair):
    pair.reset()
    observations, rewards, terminated, truncated, info = pair.step(np.zeros(3, int))
    kept = observations.copy()
    for array in observations, rewards, terminated, truncated, *info.values():
        array[...] = 9
    again, _ = pair.reset(options={"reset_mask": np.array([True, False, False])})
    assert (again[1:] == kept[1:]).all()
    assert pair.step(np.zeros(3, int))[2].tolist() == [False, True, True]


def test_a_call_between_the_halves_of_a_step_keeps_its_results(pair):
    pair.reset()
    pair.step_async(np.zeros(3, int))
    with pytest.raises(omnidist.OmnidistError, match="step_async was called twice"):
        pair.step_async(np.zeros(3, int))
    assert pair.call("poke") == (0, 1, 2)
    assert pair.step_wait()[4]["step"].tolist() == [1, 1, 1]
    with pytest.raises(omnidist.OmnidistError, match="no step_async before it"):
        pair.step_wait()
    pair.step_async(np.zeros(3, int))
    assert pair.reset()[0][:, 2].tolist() == [0, 0, 0]
    assert pair.step(np.zeros(3, int))[0][:, 2].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda e: e.step([0, 0]), ValueError, "2 actions for 3 environments"),
        (lambda e: e.step(np.zeros(4, int)), ValueError, "4 actions for 3 environments"),
        (lambda e: e.reset(seed=[1]), ValueError, "1 seeds for 3"),
        (lambda e: e.reset(options={"reset_mask": [True] * 3}), TypeError, "array of bools"),
        (lambda e: e.reset(options={"reset_mask": np.zeros(3, bool)}), ValueError, "some True"),
        (lambda e: e.set_attr("gain", [1]), ValueError, "1 values for 3"),
        (copy.deepcopy, TypeError, "a parallel vector cannot be copied"),
        (lambda e: e.envs, AttributeError, "Use get_attr"),
        (lambda e: e.call("missing"), AttributeError, "(?s)missing.*in environment 0"),
        (lambda e: e.call("poke", 1), TypeError, "takes 1 positional argument"),
    ],
)
def test_after_a_wrong_call_the_vector_goes_on(pair, call, kind, text):
    pair.reset()
    with pytest.raises(kind, match=text):
        call(pair)
    assert pair.step([0, 0, 0])[0][:, 2].tolist() == [1, 1, 1]


def test_messages_of_any_length_arrive(pair):
    for length in 40_000, 5_000_000, 3, 32_700, 33_000:
        pair.set_attr("gain", [bytes([index]) * length for index in range(3)])
        assert pair.get_attr("gain") == tuple(bytes([index]) * length for index in range(3))
    pair.set_attr("gain", 1)


class Returning(Counter):
    def __init__(self, space, observation, info=None):
        self.observation_space, self.folder = space, None
        self.result = observation, info or {}

    def reset(self, **_):
        return self.result


@pytest.mark.parametrize(
    ("observation", "kind", "text"),
    [
        (np.zeros(2), TypeError, "['x'] has the dtype float64, but its space has uint8"),
        (np.array([1, 300]), TypeError, "has the dtype int64, but its space has uint8"),
        (np.zeros((1, 2), "u1"), ValueError, "has the shape (1, 2), but its space has (2,)"),
        (np.uint8(1), ValueError, "has the shape (), but its space has (2,)"),
    ],
)
def test_an_observation_that_does_not_fit_is_refused(observation, kind, text):
    space = spaces.Dict(x=spaces.Box(0, 255, (2,), np.uint8))
    env_fns = [partial(Returning, space, {"x": x}) for x in (np.zeros(2, "u1"), observation)]
    with pytest.raises((TypeError, ValueError)):
        SyncVectorEnv(env_fns).reset()
    with pytest.raises(kind, match=f"(?s){re.escape(text)}.*in environment 1"):
        ParallelVectorEnv(env_fns, workers=0).reset()


def test_a_huge_int_is_kept_where_the_oracle_keeps_it():
    env_fns = [partial(Returning, spaces.Discrete(2), 1, {"id": each}) for each in (None, 2**70)]
    assert exactly(ParallelVectorEnv(env_fns, workers=0).reset()) == exactly(
        SyncVectorEnv(env_fns).reset()
    )


def test_different_spaces_and_no_copies():
    env_fns = [partial(RandomEnv, spaces.Box(0, n, (2,)), spaces.Discrete(2)) for n in (1, 2)]
    with pytest.raises(
        (RuntimeError, AssertionError), match="observation spaces are not equivalent"
    ):
        ParallelVectorEnv(env_fns, workers=0)
    oracle = SyncVectorEnv(env_fns, False, "different")
    with closing(ParallelVectorEnv(env_fns, False, "different", workers=1)) as envs:
        assert envs.observation_space == oracle.observation_space
        assert exactly(envs.reset(seed=1)) == exactly(oracle.reset(seed=1))
        for _ in range(3):
            assert exactly(last := envs.step([0, 1])) == exactly(expected := oracle.step([0, 1]))
    assert (last[0] == expected[0]).all()  # It outlives the vector.


def test_with_autoreset_disabled_an_ended_episode_must_be_reset():
    envs = ParallelVectorEnv(
        counters(None, 2, 1), autoreset_mode="Disabled", workers=0, max_restarts=5
    )
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(AssertionError, match="reset environment 0 before this step"):
        envs.step([0, 0])
    assert envs.restarts == 0


WRAPPER_ARGUMENTS = {
    "ClipReward": (-1, 1e7),
    "DtypeObservation": (np.float64,),
    "FilterObservation": (["image"],),
    "RescaleAction": (-2, 2),
    "RescaleObservation": (-1, 1),
    "ReshapeObservation": ((72,),),
    "ResizeObservation": ((2, 2),),
    "TransformAction": (np.negative,),
    "TransformObservation": (np.flip,),
    "TransformReward": (np.sqrt,),
    "VectorizeTransformAction": (gym.wrappers.ClipAction,),
    "VectorizeTransformObservation": (gym.wrappers.FlattenObservation,),
    "VectorizeTransformReward": (partial(gym.wrappers.ClipReward, max_reward=5),),
}
IMAGE = spaces.Box(0, 255, (4, 6, 3), np.uint8)
IMAGE_ENVS = [partial(RandomEnv, IMAGE, spaces.Box(-1, 1, (2,)), ["steady", "number"])] * 3


@pytest.fixture(scope="module")
def image_envs():
    envs = ParallelVectorEnv(IMAGE_ENVS, workers=2)
    envs.close = lambda **_: None  # In Gymnasium 1.1, a wrapper closes its vector when it is freed.
    yield envs
    envs.close_extras()


def run_wrapped(envs, name, folder):
    arguments = WRAPPER_ARGUMENTS.get(name, ())
    if name == "FilterObservation":
        space = spaces.Dict(image=IMAGE)
        envs = wrappers.VectorizeTransformObservation(
            envs,
            gym.wrappers.TransformObservation,
            func=lambda x: {"image": x},
            observation_space=space,
        )
    if name == "RescaleObservation":
        envs = wrappers.DtypeObservation(envs, np.float32)
    if name == "RecordVideo":
        arguments = (str(folder),)
    if name == "ArrayConversion":
        arguments = (np, np)
    envs = getattr(wrappers, name)(envs, *arguments)
    actions = np.random.default_rng(0).uniform(-1, 1, (20, 3, 2)).astype(np.float32)
    if name == "NumpyToTorch":
        import torch

        actions = torch.from_numpy(actions)
    results = [
        copy.deepcopy(envs.reset(seed=1)),
        *(copy.deepcopy(envs.step(each)) for each in actions),
    ]
    if name == "RecordEpisodeStatistics":
        assert any([each[-1].get("episode", {}).pop("t", None) is not None for each in results])  # noqa: C419
    if name == "RecordVideo" and envs.recording:
        envs.stop_recording()
    return exactly(results), [path.read_bytes() for path in sorted(folder.glob("*.mp4"))]


@pytest.mark.parametrize("name", wrappers.__all__)
def test_every_vector_wrapper_works_on_top(image_envs, name, tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    try:
        assert inspect.isclass(getattr(wrappers, name))
        expected = run_wrapped(SyncVectorEnv(IMAGE_ENVS), name, tmp_path / "oracle")
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        pytest.skip(str(error))
    assert run_wrapped(image_envs, name, tmp_path / "ours") == expected
