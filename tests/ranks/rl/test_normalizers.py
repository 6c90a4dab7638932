"""RunningMeanStd and sync_normalizers, against NumPy on all ranks' data together."""

import copy
import pickle
import sys
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers

import omnidist
from omnidist import (
    MismatchError,
    RunningMeanStd,
    get_rank,
    load_checkpoint,
    save_checkpoint,
    sync_normalizers,
)


def batch(rank, turn, shape):
    rows = [(3, 0, 5), (7, 2, 1), (0, 4, 6)][rank][turn]
    return np.random.default_rng([rank, turn]).normal(1e6 + rank, 0.01, (rows, *shape))


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_synced_twice_saved_loaded_and_synced(pool, shape, tmp_path):
    def run():
        normalizer = RunningMeanStd(shape)
        for turn in (0, 1):
            rows = batch(get_rank(), turn, shape)
            normalizer.update(torch.from_numpy(rows[:2]))
            for row in rows[2:]:
                normalizer.update(row)
            normalizer.sync()
            normalizer.sync()
        save_checkpoint(tmp_path / "c.pt", normalizer.state_dict())
        normalizer = RunningMeanStd(shape)
        normalizer.load_state_dict(load_checkpoint(tmp_path / "c.pt")[0])
        normalizer.sync()
        normalizer.update(batch(get_rank(), 2, shape).tolist())
        omnidist.check_synced(normalizer)
        normalizer.sync()
        omnidist.avg_params(normalizer)
        omnidist.check_synced(normalizer)
        return normalizer

    data = np.concatenate([batch(r, turn, shape) for r in range(pool.size) for turn in range(3)])
    for normalizer in pool.run(run):
        assert list(normalizer.state_dict()) == ["mean", "var", "count"]
        assert normalizer.count == len(data)
        np.testing.assert_allclose(normalizer.mean.numpy(), data.mean(0), rtol=1e-14)
        np.testing.assert_allclose(normalizer.var.numpy(), data.var(0), rtol=1e-6)
        np.testing.assert_allclose(normalizer(data), (data - data.mean(0)) / data.std(0), atol=1e-5)


def test_a_state_loaded_on_rank_0_reaches_all_and_a_sent_copy_brings_no_samples(pair):
    def run():
        normalizer = RunningMeanStd()
        normalizer.update([1.0, 3.0])
        normalizer = omnidist.broadcast_object(normalizer)
        if get_rank() == 0:
            state = {"mean": torch.tensor(6.0), "var": torch.tensor(1.0), "count": torch.tensor(2)}
            normalizer.load_state_dict(state)
        normalizer.sync()
        return [each.item() for each in normalizer.buffers()]

    assert pair.run(run) == [[4.0, np.var([1, 3, 5, 7]), 4]] * 2


def test_a_normalizer_is_the_identity_until_data_is_synced():
    normalizer = RunningMeanStd(2)
    normalizer.sync()
    normalizer.update(torch.randn(5, 2))
    for dtype in (torch.float16, torch.float32, torch.float64):
        value = torch.randn(4, 3, 2).to(dtype)
        assert normalizer(value).dtype == dtype and torch.equal(normalizer(value), value)
    assert normalizer(torch.ones(2, dtype=torch.uint8)).dtype == torch.float32
    assert normalizer(np.ones(2, np.float32)).dtype == np.float32


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
def test_a_normalizer_works_inside_a_network_of_any_dtype(dtype):
    network = torch.nn.Sequential(RunningMeanStd(2)).to(dtype)
    value = torch.tensor([[1.0, 5.0], [5.0, 5.0]], dtype=dtype, requires_grad=True)
    network[0].update(value)
    network[0].sync()
    result = network(value)
    assert result.tolist() == [[-1, 0], [1, 0]]  # A constant feature gives no NaN.
    result[:, 0].sum().backward()
    assert value.grad.tolist() == [[0.5, 0], [0.5, 0]]


def test_a_bad_batch_is_refused_and_spoils_nothing():
    normalizer = RunningMeanStd((2,))
    normalizer.update([[1, 2], [3, 6]])
    for bad, error, text in [
        (np.ones((2, 3)), ValueError, r"end in \(2,\).*\(2, 3\)"),
        (1.0, ValueError, "end in"),
        ([[0, 0], [0, np.nan]], ValueError, "NaN"),
        ([np.inf, 0], ValueError, "infinity"),
        ([1j, 0], TypeError, "complex"),
        ("ab", TypeError, "str"),
    ]:
        with pytest.raises(error, match=text):
            normalizer.update(bad)
    with pytest.raises(ValueError, match="end in"):
        normalizer(torch.ones(2, 1))
    normalizer.sync()
    assert [each.tolist() for each in normalizer.buffers()] == [[2, 4], [1, 4], 2]


def test_different_shapes_are_a_mismatch_that_loses_no_samples(pair):
    def run():
        wrong, right = RunningMeanStd(3), RunningMeanStd(2)
        right.update([1, 2])
        with pytest.raises(MismatchError, match=r"RunningMeanStd.sync.*shape \(3,\)"):
            (wrong if get_rank() else right).sync()
        right.sync()
        return right.count.item()

    assert pair.run(run) == [2, 2]


class Noise(gym.Env):
    """An environment that never ends, and records its observations and rewards."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(1)

    def __init__(self):
        self.observations, self.rewards = [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.centre = seed % 7
        return self.observe(), {}

    def step(self, action):
        self.rewards.append(self.np_random.normal(self.centre))
        return self.observe(), self.rewards[-1], False, False, {}

    def observe(self):
        self.observations.append(self.np_random.normal(self.centre, 1, 2).astype(np.float32))
        return self.observations[-1]


def single():
    # With gamma 0, the returns that Gymnasium tracks are the rewards.
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(Noise()), gamma=0)


def vector():
    env = wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([Noise] * 2))
    return wrappers.vector.NormalizeReward(env, gamma=0)


def inside_sync():
    return gym.vector.SyncVectorEnv([single] * 2)


def inside_async():
    return gym.vector.AsyncVectorEnv([single] * 2, context="fork")


def play(env, steps):
    return [env.step(env.action_space.sample())[:2] for _ in range(steps)]


def held(env, attribute):
    """Return a list of `attribute` from each environment, or from the vector env's own wrapper."""
    if isinstance(env, gym.Env):
        return [env.get_wrapper_attr(attribute)]
    while isinstance(env, gym.vector.VectorWrapper):
        if attribute in vars(env):
            return [getattr(env, attribute)]
        env = env.env
    return env.get_attr(attribute)


@pytest.mark.parametrize("make", [single, vector, inside_sync, inside_async])
def test_wrappers_end_with_the_statistics_of_all_data(pool, make, tmp_path):
    def run():
        env = make()
        env.reset(seed=10 * get_rank())
        play(env, 5 + get_rank())
        sync_normalizers(env)
        state = sync_normalizers(env)
        play(env, 4)
        state = sync_normalizers(env)
        save_checkpoint(tmp_path / "c.pt", state)
        seen = {name: np.concatenate(held(env, name)) for name in ("observations", "rewards")}
        env.close()

        env = make()
        env.reset(seed=99)  # The restored state replaces what this adds.
        restored = sync_normalizers(env, load_checkpoint(tmp_path / "c.pt")[0])
        np.testing.assert_equal(restored, state)
        play(env, 3 * get_rank())
        sync_normalizers(env)
        seen["observations"] = [*seen["observations"]]
        for rows in held(env, "observations"):
            seen["observations"] += rows[1:]
        seen["rewards"] = np.concatenate([seen["rewards"], *held(env, "rewards")])
        trackers = held(env, "obs_rms"), held(env, "return_rms")
        env.close()
        return seen, [[(each.mean, each.var, each.count) for each in kind] for kind in trackers]

    results = pool.run(run)
    for index, name in enumerate(["observations", "rewards"]):
        data = np.concatenate([seen[name] for seen, _ in results]).astype(np.float64)
        statistics = [each for _, kinds in results for each in kinds[index]]
        np.testing.assert_equal(statistics, [statistics[0]] * len(statistics))
        mean, var, count = statistics[0]
        assert mean.dtype == (np.float32 if name == "observations" else np.float64)
        # Gymnasium starts its running statistics with 0.0001 of a sample.
        np.testing.assert_allclose(mean, data.mean(0), atol=1e-3)
        np.testing.assert_allclose(var, data.var(0), rtol=1e-3)
        assert count == pytest.approx(len(data), abs=1e-3)


def test_stacked_wrappers_are_all_reached_in_worker_processes(pair):
    def stacked():
        return wrappers.NormalizeObservation(single())

    def run():
        found = []
        for env in (
            gym.vector.SyncVectorEnv([stacked] * 2),
            gym.vector.AsyncVectorEnv([stacked] * 2, context="fork"),
        ):
            env.reset(seed=10 * get_rank())
            play(env, 5)
            found.append((sync_normalizers(env), play(env, 3), sync_normalizers(env)))
            env.close()
        np.testing.assert_equal(*found)
        return {name: round(each["count"]) for name, each in found[1][2].items()}

    assert pair.run(run) == [{"observation": 36, "observation 2": 36, "reward": 32}] * 2


def test_statistics_from_elsewhere_count_once_by_way_of_a_state(pair):
    def run():
        loaded = wrappers.NormalizeObservation(Noise())
        loaded.obs_rms.update(np.arange(100.0).reshape(50, 2))
        with omnidist.alone():
            state = sync_normalizers(loaded)
        env = wrappers.NormalizeObservation(Noise())
        sync_normalizers(env, state)
        env.reset(seed=get_rank())
        return sync_normalizers(env)["observation"]["count"]

    assert pair.run(run) == pytest.approx([52, 52], abs=1e-3)


def test_an_old_gymnasium_is_refused_with_the_version_that_is_needed():
    env = single()
    with mock.patch.dict(sys.modules), mock.patch.object(gym, "__version__", "0.29.1"):
        sys.modules["gymnasium.wrappers.utils"] = None  # This module is new in Gymnasium 1.0.
        for name in [name for name in sys.modules if name.endswith(".gym_statistics")]:
            del sys.modules[name]
        with pytest.raises(ImportError, match=r"Gymnasium 1\.1 or later, but this is 0\.29\.1"):
            sync_normalizers(env)


def test_between_syncs_a_wrapper_behaves_as_gymnasiums_own():
    plain, synced = single(), single()
    evaluation = synced.env.obs_rms
    for env in (plain, synced):
        env.reset(seed=3)
        play(env, 5)
    sync_normalizers(synced)
    assert synced.env.obs_rms is evaluation
    copy.copy(evaluation).update(np.ones((3, 2)))
    synced = pickle.loads(pickle.dumps(synced))
    np.testing.assert_equal(play(synced, 5), play(plain, 5))
    synced.env.update_running_mean = False
    play(synced, 5)
    assert sync_normalizers(synced)["observation"]["count"] == pytest.approx(11, abs=1e-3)


def test_a_state_rolls_back():
    env = single()
    env.reset(seed=1)
    first = sync_normalizers(env)
    play(env, 3)
    second = sync_normalizers(env)
    for state in (second, first):
        play(env, 3)
        np.testing.assert_equal(sync_normalizers(env, state), state)
        assert env.env.obs_rms.count == state["observation"]["count"]


def test_an_evaluation_environment_takes_the_part_of_a_state_that_it_has_wrappers_for():
    training, evaluation = vector(), wrappers.NormalizeObservation(Noise())
    training.reset(seed=1)
    play(training, 5)
    assert list(sync_normalizers(evaluation, sync_normalizers(training))) == ["observation"]
    seen = np.concatenate(held(training, "observations"))
    np.testing.assert_allclose(evaluation.obs_rms.mean, seen.mean(0), atol=1e-3)
    np.testing.assert_allclose(evaluation.obs_rms.var, seen.var(0), rtol=1e-3)


def test_wrong_environments_and_states_are_refused():
    foreign = single()
    foreign.return_rms = RunningMeanStd()
    for arguments, error, text in [
        ((Noise(),), ValueError, "no NormalizeObservation"),
        (([single()],), TypeError, "Gymnasium Env"),
        ((foreign,), TypeError, "Gymnasium's own"),
        ((single(), {"observation": 1}), TypeError, "what sync_normalizers returned"),
        ((single(), sync_normalizers(single().env)), ValueError, "reward"),
        ((single(), sync_normalizers(wrappers.NormalizeReward(single()))), ValueError, "reward 2"),
    ]:
        with pytest.raises(error, match=text):
            sync_normalizers(*arguments)


def test_ranks_must_agree_on_their_wrappers_and_on_restoring(pair):
    def run():
        state = sync_normalizers(single())
        with pytest.raises(MismatchError, match="reward"):
            sync_normalizers(single().env if get_rank() else single())
        with pytest.raises(MismatchError, match="restoring"):
            sync_normalizers(single(), None if get_rank() else state)

    pair.run(run)


def test_statistics_set_by_hand_are_not_silently_undone():
    env = single()
    sync_normalizers(env)
    env.env.obs_rms.count = 1e6
    with pytest.raises(ValueError, match="set by hand"):
        sync_normalizers(env)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cast_to_half_precision_keeps_the_statistics(dtype):
    normalizer = torch.nn.Sequential(RunningMeanStd()).to(dtype)[0]
    normalizer.update([1001.0, 3003.0])
    normalizer.sync()
    assert (normalizer.mean.item(), normalizer.var.item()) == (2002, 1001**2)


@pytest.mark.parametrize("make", [single, vector, inside_async])
def test_a_synced_wrappers_statistics_pickle_as_gymnasiums_own(make):
    env = make()
    env.reset(seed=1)
    sync_normalizers(env)
    play(env, 3)
    for tracker in (*held(env, "obs_rms"), *held(env, "return_rms")):
        loaded = pickle.loads(data := pickle.dumps(tracker))
        assert b"omnidist" not in data and type(loaded) is wrappers.utils.RunningMeanStd
        for name in ("mean", "var", "count"):
            np.testing.assert_array_equal(getattr(loaded, name), getattr(tracker, name))
    env.close()


def test_an_environment_that_was_pickled_between_syncs_counts_each_sample_once(pair):
    def run():
        env = single()
        env.reset(seed=3 * get_rank())
        play(env, 20)
        sync_normalizers(env)
        for _ in range(2):
            play(env, 3)
            env = pickle.loads(pickle.dumps(env))
        play(env, 4 * get_rank())
        return sync_normalizers(env)["observation"], env.unwrapped.observations

    (state, first), (_, second) = pair.run(run)
    data = np.array(first + second, np.float64)
    assert state["count"] == pytest.approx(len(data), abs=1e-3)
    np.testing.assert_allclose([state["mean"], state["var"]], [data.mean(0), data.var(0)], 1e-4)
