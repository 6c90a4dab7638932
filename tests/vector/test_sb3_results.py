"""`ParallelVecEnv` gives the results of `DummyVecEnv`, and works with SB3 and with the ranks."""

import contextlib
import os
import random
import signal
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv

from omnidist.compat.sb3 import ParallelVecEnv
from omnidist.rl.sub_envs import call_on_each
from support.envs import Counter, RandomEnv, counters, exactly, plan_fault, random_space
from support.ranks import bits

closing = contextlib.closing


def run_program(envs, seed, length):
    rng, count = random.Random(seed), envs.num_envs
    envs.action_space.seed(seed)
    envs.seed(seed)
    results = [envs.reset()]
    for _ in range(length):
        choice, indices = rng.random(), rng.choice([None, 0, [-1], [count - 1, 0][:count]])
        if choice < 0.06:
            if rng.random() < 0.5:
                envs.seed(rng.randrange(99))
                envs.set_options({"o": 1})
            results.append(envs.reset())
        elif choice < 0.12:
            envs.set_attr("label", rng.random(), indices)
            results.append(
                envs.env_method("set_wrapper_attr", "gain", rng.random(), indices=indices)
            )
        elif choice < 0.2:
            results.append([envs.env_method("draw", 2, scale=3, indices=indices), envs.render()])
            results.append([envs.get_attr("gain", indices), envs.has_attr("label")])
            results.append(
                [envs.env_is_wrapped(kind, indices) for kind in (gym.Wrapper, gym.RewardWrapper)]
            )
        else:
            actions = [envs.action_space.sample() for _ in range(count)]
            is_array = envs.action_space.shape is not None and rng.random() < 0.7
            results.append(envs.step(np.array(actions) if is_array else actions))
        results.append(list(envs.reset_infos))
    return results


def check_random_program(seed, workers):
    rng = random.Random(seed)
    keys = rng.choice([[], ["steady"], ["steady", "number", "array", "text", "nested", "flag"]])
    make = partial(RandomEnv, random_space(rng, is_fixed=True, depth=1), random_space(rng), keys)
    env_fns = [lambda: gym.Wrapper(make())] * rng.choice([1, 5, 5])
    oracle = DummyVecEnv(env_fns)
    with closing(ParallelVecEnv(env_fns, workers=workers)) as envs:
        for name in "observation_space", "action_space", "metadata", "render_mode", "num_envs":
            assert getattr(envs, name) == getattr(oracle, name)
        for found, expected in zip(
            *(run_program(e, seed, 80) for e in (envs, oracle)), strict=True
        ):
            assert exactly(found) == exactly(expected)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_on_workers(seed):
    check_random_program(seed, workers=2)


def test_random_programs_in_the_caller():
    for seed in range(100, 140):
        check_random_program(seed, workers=0)


def test_what_dummy_vec_env_tolerates_in_an_observation_is_taken():
    class Loose(Counter):
        observation_space = spaces.Dict(
            a=spaces.Box(0, 9, (1,)), b=spaces.Box(0, 9, (2,), np.uint8)
        )

        def reset(self, **_):
            return {"a": 2.5, "b": np.array([[1, 2]])}, {}

    assert exactly(ParallelVecEnv([Loose], workers=0).reset()) == exactly(
        DummyVecEnv([Loose]).reset()
    )


def test_make_vec_envs_workers_import_no_torch_and_can_still_import_sb3():
    def has_torch(env):
        return "torch" in sys.modules

    def is_sb3s_monitor(env):
        import stable_baselines3.common.monitor

        return type(env) is stable_baselines3.common.monitor.Monitor

    options = {"vec_env_cls": ParallelVecEnv, "vec_env_kwargs": {"workers": 1}}
    with closing(make_vec_env("CartPole-v1", 1, **options)) as envs:
        envs.reset()
        assert envs.env_is_wrapped(Monitor) == [True] and call_on_each(envs, has_torch) == [False]
        assert call_on_each(envs, type) == [Monitor]
        assert call_on_each(envs, is_sb3s_monitor) == envs.env_is_wrapped(Monitor) == [True]


def test_one_environment_cannot_be_two():
    env = Counter()
    with pytest.raises(ValueError, match="returned the same environment"):
        ParallelVecEnv([lambda: env] * 2, workers=1)


IMAGE = spaces.Box(0, 255, (6, 4, 3), np.uint8)
IMAGE_ENVS = [partial(RandomEnv, spaces.Dict(image=IMAGE), spaces.Discrete(2), ["steady"])] * 3
WRAPPERS = {
    "VecCheckNan": (),
    "VecExtractDictObs": ("image",),
    "VecFrameStack": (2,),
    "VecMonitor": (),
    "VecNormalize": (),
    "VecTransposeImage": (),
    "VecVideoRecorder": ("videos", lambda step: step == 0, 5),
}


@pytest.fixture(scope="module")
def image_envs():
    with closing(ParallelVecEnv(IMAGE_ENVS, workers=2)) as envs:
        yield envs


@pytest.mark.parametrize("name", WRAPPERS)
def test_every_wrapper_works_on_top(image_envs, name, tmp_path, monkeypatch):
    def run(envs):
        envs.observation_space = spaces.Dict(image=IMAGE)  # `VecNormalize` changes it in place.
        (envs := getattr(vec_env, name)(envs, *WRAPPERS[name])).seed(1)
        results = [envs.reset(), *(envs.step(np.array([0, 1, 0])) for _ in range(20))]
        for info in (info for result in results[1:] for info in result[3]):
            info.get("episode", {}).pop("t", None)
        return exactly(results), [path.read_bytes() for path in tmp_path.glob("videos/*")]

    assert {*WRAPPERS, "VecEnvWrapper"} == {
        key
        for key, item in vars(vec_env).items()
        if vec_env.VecEnvWrapper in getattr(item, "__mro__", ())
    }
    if name == "VecVideoRecorder":
        pytest.importorskip("moviepy")
    monkeypatch.chdir(tmp_path)
    assert run(image_envs) == run(DummyVecEnv(IMAGE_ENVS))


def test_a_restart_is_a_time_limit_to_sb3_and_keeps_the_settings(tmp_path):
    with closing(ParallelVecEnv(counters(tmp_path, 3), workers=2, max_restarts=1)) as envs:
        envs.set_attr("label", "outer", 1)
        envs.env_method("set_wrapper_attr", "gain", 4)
        last = envs.reset()
        plan_fault(tmp_path, 1, "step", "segfault")
        observations, rewards, dones, infos = envs.step(np.zeros(3, int))
        assert (rewards.tolist(), dones.tolist()) == ([0, 0, 4], [True, True, False])
        for index in 0, 1:
            ending = {
                "restarted": True,
                "TimeLimit.truncated": True,
                "terminal_observation": last[index],
            }
            assert exactly(infos[index]) == exactly(ending)
        assert observations[:, 2].tolist() == [0, 0, 1] and "restarted" not in infos[2]
        assert envs.step(np.zeros(3, int))[1].tolist() == [4, 4, 4]
        assert envs.get_attr("label", 1) == ["outer"] and not envs.has_attr("label")


def test_a_restart_is_not_misled_by_a_wrapper_that_has_changed_the_space():
    with closing(ParallelVecEnv(IMAGE_ENVS, workers=1, max_restarts=1)) as envs:
        normalized = vec_env.VecNormalize(envs)
        assert envs.observation_space["image"].dtype == np.float32
        normalized.reset()
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        found = envs.step(np.zeros(3, int))[0]
        seeds = envs.get_attr("np_random_seed")
    expected = [
        make().reset(seed=seed)[0]["image"] for make, seed in zip(IMAGE_ENVS, seeds, strict=True)
    ]
    assert exactly(found["image"]) == exactly(np.stack(expected))


@pytest.mark.parametrize(
    ("name", "overrides", "workers"),
    [("0", True, 1), ("0.monitor.csv", True, 0), ("", True, 0), ("0", False, 0)],
)
def test_a_restart_keeps_the_episodes_that_monitor_has_logged(tmp_path, name, overrides, workers):
    def make():
        from stable_baselines3.common.monitor import Monitor  # A new worker has not imported it.

        env = Counter(str(tmp_path), length=2)
        return Monitor(env, str(tmp_path / name), override_existing=overrides)

    if not overrides:
        Monitor(Counter(), str(tmp_path / name)).close()  # This writes the header.
    with closing(ParallelVecEnv([make], workers=workers, max_restarts=1)) as envs:
        envs.reset()
        for step in range(9):
            if step == 4:
                plan_fault(tmp_path, 0, "step", "exit" if workers else "raise")
            envs.step([0])
    assert load_results(str(tmp_path))["l"].tolist() == [2] * 4


@pytest.mark.slow
def test_ppo_ends_with_the_weights_that_it_has_on_dummy_vec_env():
    def train(**vector):
        with closing(make_vec_env("Pendulum-v1", 5, seed=0, **vector)) as envs:
            model = PPO(
                "MlpPolicy",
                vec_env.VecNormalize(envs),
                n_steps=128,
                n_epochs=2,
                seed=0,
                device="cpu",
            )
            returns = [each["r"] for each in model.learn(1920).ep_info_buffer]
        assert len(returns) == 5
        return bits(model.policy.state_dict()), returns

    assert train(vec_env_cls=ParallelVecEnv, vec_env_kwargs={"workers": 2}) == train()


def test_distribute_trains_the_same_model_as_on_dummy_vec_env(pools):
    def train():
        from omnidist.compat.sb3 import distribute

        def make():
            return gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))

        results = []
        for vector in DummyVecEnv, partial(ParallelVecEnv, workers=1):
            with contextlib.closing(vector([make] * 2)) as envs:
                model = PPO("MlpPolicy", envs, n_steps=32, n_epochs=1, seed=0, device="cpu")
                results.append(
                    torch.nn.utils.parameters_to_vector(
                        distribute(model).learn(192).policy.parameters()
                    )
                )
        return [each.detach() for each in results]

    first, second = pools(2, "shm").run(train)
    assert bits(first[0]) == bits(first[1]) == bits(second[1])


def test_sync_normalizers_gives_the_oracles_statistics_and_they_survive_a_restart(pools):
    def run():
        import omnidist
        from omnidist.vector import ParallelVectorEnv

        def make():
            return gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))

        states = []
        with contextlib.closing(ParallelVectorEnv([make] * 2, workers=1, max_restarts=1)) as envs:
            for each in gym.vector.SyncVectorEnv([make] * 2), envs:
                each.reset(seed=10 * omnidist.get_rank())
                for _ in range(2):
                    steps = [each.step(np.ones((2, 1), np.float32)) for _ in range(20)]
                    state = omnidist.sync_normalizers(each)
                states.append([state, steps])
            has_torch = call_on_each(envs, lambda _: "torch" in sys.modules)
            os.kill(envs.worker_pids[0], signal.SIGKILL)
            envs.step(np.ones((2, 1), np.float32))
            added = (
                omnidist.sync_normalizers(envs)["observation"]["count"]
                - state["observation"]["count"]
            )
        return exactly(states[0]) == exactly(states[1]), has_torch, round(added, 2)

    # Each of the four rebuilt environments has added the observation of its reset.
    assert pools(2, "shm").run(run) == [(True, [False] * 2, 4)] * 2
