"""`distribute`, with the real Stable-Baselines3 and sb3-contrib."""

import contextlib
import copy
import csv
import inspect
import io
import os
import pickle
import shutil
import warnings
import zipfile
from base64 import b64decode
from collections import namedtuple
from json import loads
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger, configure
from stable_baselines3.common.monitor import Monitor, get_monitor_files
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecMonitor,
    VecNormalize,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import omnidist
from omnidist import DesyncError, MismatchError, OmnidistError, get_rank
from omnidist.compat.sb3 import distribute
from omnidist.compat.sb3.pooled_values import with_pooled_advantages
from support.ranks import agreed, bits, own
from support.sb3_models import (
    ENVS,
    Levels,
    StepRecorder,
    WithBatchNorm,
    kind_of,
    learn_and_record,
    learn_from_records,
    make,
    make_env,
    make_levels,
    state_of,
    tap,
)


@pytest.fixture
def two(pools, tmp_path_factory, monkeypatch):
    """Nearly all tests share this pool, since each rank takes seconds to import SB3."""
    folder = str(tmp_path_factory.getbasetemp())  # SB3 would leave a folder for each `learn`.
    monkeypatch.setenv("SB3_LOGDIR", folder)
    pools(2, "shm").run(lambda: os.environ.update(SB3_LOGDIR=folder))
    return pools(2, "shm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(name, {}) for name in ("PPO", "A2C", "SAC", "TD3", "DDPG", "DQN")],
        *[(name, {}) for name in ("MaskablePPO", "TQC", "QRDQN")],
        ("PPO", {"target_kl": 2e-5, "n_epochs": 8, "learning_rate": 0.1}),
        ("PPO", {"normalize_advantage": False, "batch_size": 12, "clip_range_vf": 0.1}),
        ("PPO", {"batch_size": 31}),  # The last minibatch has one sample on each rank.
        ("MaskablePPO", {"batch_size": 31}),
        ("SAC", {"ent_coef": 0.2, "gradient_steps": -1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
def test_a_model_learns_what_stock_sb3_does_from_all_ranks_batches(two, name, settings):
    starts, ends, records = zip(*two.run(learn_and_record, name, 64, **settings), strict=True)
    start, end = learn_from_records(name, 64, records, **settings)
    assert bits(starts[0]) == bits(starts[1]) == bits(start) and bits(ends[0]) == bits(ends[1])
    assert bits(records[0][0]) != bits(records[1][0])
    torch.testing.assert_close(ends[0], end, rtol=1e-4, atol=1e-5)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(start["policy"], end["policy"], rtol=1e-3, atol=1e-3)
    if "target_kl" in settings:
        assert 2 <= end["updates"] < 16


@pytest.mark.slow
def test_three_ranks_match_stock_sb3_and_a_team_matches_a_job_of_its_size(two, pools):
    def in_teams():
        with omnidist.split(get_rank() // 2):
            model = distribute(make("PPO"))
        return state_of(model.learn(64))  # The model keeps the group in which it was distributed.

    trio = pools(3, "shm")
    trio.run(lambda folder=os.environ["SB3_LOGDIR"]: os.environ.update(SB3_LOGDIR=folder))
    _, ends, records = zip(*trio.run(learn_and_record, "PPO", 64), strict=True)
    torch.testing.assert_close(ends[2], learn_from_records("PPO", 64, records)[1])
    of_a_job = agreed(two, lambda: state_of(distribute(make("PPO")).learn(64)))
    plain = state_of(make("PPO").learn(64))
    assert bits(trio.run(in_teams)) == bits([of_a_job, of_a_job, plain])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO", "SAC", "DQN"])
def test_a_lone_process_gives_the_bits_of_stock_sb3(two, name):
    def run(change):
        model = change(make(name, make_env(name, normalize=True))).learn(96)
        return state_of(model), vars(model.env.obs_rms), [e["r"] for e in model.ep_info_buffer]

    assert bits(run(distribute)) == bits(run(lambda model: model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RecurrentPPO", {"target_kl": 0.01}),
        ("CrossQ", {"learning_rate": 1e-3}),
        ("SAC", {"use_sde": True, "learning_rate": 1e-3}),
        *[(n, {"policy": {"features_extractor_class": WithBatchNorm}}) for n in ("DQN", "TD3")],
        ("PPO", {"policy": {"features_extractor_class": WithBatchNorm}, "target_kl": 1e-9}),
    ],
)
def test_buffers_and_target_networks_stay_equal(two, name, options):
    def run():
        model = make(name, **options)
        for param in model.policy.parameters():  # as with another seed on each rank
            param.data += 0.01 * get_rank()
        start = state_of(distribute(model))
        return start["policy"], state_of(model.learn(64))["policy"]

    start, end = agreed(two, run)
    assert all(value.isfinite().all() for value in end.values())
    moved = [key for key in end if not torch.equal(start[key], end[key])]
    assert moved and {key for key in end if "running_" in key or "ra_" in key[-8:]} <= set(moved)


def test_padding_is_left_out_of_the_pooled_advantages(two):
    def run():
        values, mask = own(([1.0, 2, 99], [1.0, 1, 0]), ([99.0, 99, 4, 9], [0.0, 0, 1, 1]))
        given = namedtuple("Samples", "advantages mask")(torch.tensor(values), torch.tensor(mask))
        [samples] = with_pooled_advantages(2, lambda: [given])
        real = samples.advantages[samples.mask > 1e-8]
        assert type(real - 1) is type(samples.advantages[:1]) is torch.Tensor
        return real.mean().item(), real.std().item()

    assert agreed(two, run) == pytest.approx((4, np.std([1, 2, 4, 9], ddof=1)))


def test_the_applied_gradient_is_clipped_after_averaging(two):
    def run():
        model, norms = distribute(make("PPO", max_grad_norm=0.5)), []
        model.policy.optimizer.register_step_pre_hook(
            lambda *_: norms.append(
                torch.cat([p.grad.flatten() for p in model.policy.parameters()])
            )
        )
        model.learn(32)
        return [each.norm().item() for each in norms]

    assert agreed(two, run) == pytest.approx([0.5] * 4, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_ranks_collect_different_rollouts_and_the_same_ones_each_time(two, tmp_path, name):
    def run():
        def rollout(model, **options):
            model.learn(32, recorder := StepRecorder(), **options)
            return bits(recorder.observations[0]), recorder.actions

        model = distribute(make(name))
        found = [rollout(model)]
        model.save(tmp_path / "model")
        for force_reset in (True, False):
            env = make_env(name)
            env.reset()
            loaded = kind_of(name).load(tmp_path / "model", env, force_reset=force_reset)
            found.append(rollout(distribute(loaded), reset_num_timesteps=False))
        omnidist.barrier()
        model.set_env(make_env(name))
        found.append(rollout(model))
        model.set_random_seed(5)
        found.append(rollout(distribute(model) if name == "SAC" else model))
        np.random.seed(0), torch.manual_seed(0)
        return [*found, rollout(distribute(make(name, seed=None)))]

    first, second = two.run(run)
    for ours, theirs in zip(first, second, strict=True):
        assert ours[0] != theirs[0] and ours[1] != theirs[1]
    again = two.run(run)
    assert (again[0][0], again[1][0]) == (first[0], second[0])


@pytest.mark.parametrize("stopper", [0, 1])
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_callback_that_stops_one_rank_stops_all(two, name, stopper):
    class Pooling(StepRecorder):
        def _on_rollout_end(self):
            omnidist.barrier()

    def run():
        model = distribute(make(name, make_env(name, normalize=True)))
        model.learn(1000, Pooling(stop_at=34 if get_rank() == stopper else None))
        stopped = model.num_timesteps, state_of(model), vars(model.env.obs_rms)
        model.learn(64, reset_num_timesteps=False)
        return copy.deepcopy(stopped), state_of(model)

    (steps, _, _), _ = agreed(two, run)
    assert steps == (34 if stopper == 0 else {"PPO": 64, "DQN": 40}[name])


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_episodes_and_statistics_are_pooled_and_loaded_ones_count_once(two, tmp_path, name):
    earlier = np.random.default_rng(0).normal(size=(50, 4))
    env = make_env(name, normalize=True)
    env.obs_rms.update(earlier)
    env.save(tmp_path / "statistics.pkl")

    def run(window):
        env = VecNormalize.load(tmp_path / "statistics.pkl", make_env(name))
        model, recorder = distribute(make(name, env, stats_window_size=window)), StepRecorder()
        first = []
        with mock.patch.object(
            env.venv, "reset", lambda r=env.venv.reset: first.append(r()) or first[0]
        ):
            model.learn(160, recorder)
        assert b"omnidist" not in pickle.dumps(env)
        pooled = vars(env.obs_rms), vars(env.ret_rms), [each["r"] for each in model.ep_info_buffer]
        return pooled, np.concatenate(first + recorder.observations), recorder.episodes

    pooled, seen, episodes = zip(*two.run(run, 100), strict=True)
    assert bits(pooled[0]) == bits(pooled[1])
    (observations, returns, window), everything = pooled[0], np.concatenate([earlier, *seen])
    assert observations["count"] == pytest.approx(len(everything), abs=2e-4)
    assert returns["count"] == pytest.approx(2 * 160, abs=2e-4)
    np.testing.assert_allclose(observations["mean"], everything.mean(0), atol=1e-6)
    np.testing.assert_allclose(observations["var"], everything.var(0), atol=1e-5)
    assert all(episodes) and sorted(window) == sorted(episodes[0] + episodes[1])
    assert [short[2] for short, _, _ in two.run(run, 3)] == [window[-3:]] * 2


def test_dict_observations_and_frozen_statistics(two):
    def run():
        def wrap(env):
            space = gym.spaces.Dict(state=env.observation_space, side=gym.spaces.Discrete(2))
            return gym.wrappers.TransformObservation(env, lambda x: {"state": x, "side": 0}, space)

        env = make_vec_env("CartPole-v1", wrapper_class=wrap)
        env = VecNormalize(env, norm_obs_keys=["state"])
        model = distribute(PPO("MultiInputPolicy", env, n_steps=8, batch_size=8, device="cpu"))
        model.learn(16)
        before, env.training = copy.deepcopy(vars(env.obs_rms["state"])), False
        model.learn(16)
        assert bits(before) == bits(vars(env.obs_rms["state"]))
        return before

    assert agreed(two, run)["count"] == pytest.approx(2 * 17, abs=2e-4)


def test_only_rank_0_logs_evaluates_and_saves(two, tmp_path):
    class Collective(callbacks.BaseCallback):
        def _on_step(self):
            return omnidist.dist_sum(1).item() == 1  # In an evaluation, rank 0 runs in `alone()`.

    def run():
        folder, recorder = tmp_path / f"rank{get_rank()}", StepRecorder()
        evaluation = callbacks.EvalCallback(
            make_env(count=1),
            callbacks.StopTrainingOnRewardThreshold(1),
            Collective(),
            eval_freq=40,
            best_model_save_path=folder,
            log_path=folder,
        )
        saving = callbacks.EveryNTimesteps(32, callbacks.CheckpointCallback(1, folder))
        nested = [callbacks.CallbackList([evaluation, recorder]), saving]
        keys = set(vars(evaluation))
        model = distribute(make("PPO", tensorboard_log=tmp_path / "events"))
        model.verbose = 1
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
            model.learn(1000, nested, progress_bar=True)
        model.logger.close()
        assert set(vars(copy.copy(evaluation))) - keys <= {"model"} and recorder.actions
        return model.num_timesteps, model.logger.get_dir(), out.getvalue()

    (steps, folder, text), other = two.run(run)
    assert other == (steps, folder, "") and steps == 40 * ENVS
    assert "Eval num_timesteps" in text and "ep_rew_mean" in text and "/1,000" in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["events", "rank0"]
    assert {"best_model.zip", "rl_model_64_steps.zip"} <= set(os.listdir(tmp_path / "rank0"))
    [events] = (tmp_path / "events").glob("*/*")
    assert EventAccumulator(str(events)).Reload().Scalars("eval/mean_reward")[0].step == steps


@pytest.mark.skipif(torch.__version__ < "2.8", reason="stock SB3 cannot save callbacks there")
def test_callbacks_that_are_saved_with_the_model_or_load_statistics(two, tmp_path):
    class Loading(StepRecorder):
        def _on_training_start(self):
            self.training_env.obs_rms = copy.deepcopy(self.training_env.obs_rms)
            self.training_env.obs_rms.count = 1000

    def run():
        model = distribute(make("PPO", make_env(normalize=True)))
        model.learn(64, Loading())
        count = model.env.obs_rms.count
        model.set_logger(Logger(None, []))
        model.saving = callbacks.CheckpointCallback(16, tmp_path)
        model.learn(32, model.saving)
        return count

    assert agreed(two, run) == 1000 + ENVS + 2 * 64  # with the first observations of rank 1
    saving = PPO.load(tmp_path / "rl_model_32_steps").saving
    assert "on_step" not in vars(saving) and "learn" not in vars(saving.model)


def test_a_logger_of_the_users_is_written_by_rank_0(two, tmp_path):
    def run():
        model = distribute(make("PPO"))
        model.set_logger(logger := configure(str(tmp_path), ["csv"]))
        model.learn(96)
        logger.close()

    two.run(run)
    assert len((tmp_path / "progress.csv").read_text().splitlines()) == 4


def test_saving_is_local_and_atomic_and_loading_needs_no_omnidist(two, tmp_path):
    def run():
        before = inspect.getmembers(SAC, inspect.isfunction)
        model = distribute(make("SAC")).learn(32)
        model.save(tmp_path / "new" / "by_all")
        model.save_replay_buffer(str(tmp_path / "new" / "buffer"))
        if get_rank():
            model.save(file := io.BytesIO(), exclude=["seed"])
            assert SAC.load(io.BytesIO(file.getvalue())).seed is None
            with mock.patch("torch.save", side_effect=OSError), pytest.raises(OSError):
                model.save(tmp_path / "new" / "by_all.zip")
            twin = copy.deepcopy(model)
            assert not {"learn", "save"} & vars(twin).keys()
            twin.learn(32)
            model.actor(torch.ones(1, 3)).sum().backward()  # Outside `learn`, that is local.
        assert inspect.getmembers(SAC, inspect.isfunction) == before and type(model) is SAC
        return state_of(model)

    state = agreed(two, run)
    assert sorted(os.listdir(tmp_path / "new")) == ["buffer.pkl", "buffer.rank1.pkl", "by_all.zip"]
    assert bits(state_of(SAC.load(tmp_path / "new" / "by_all"))) == bits(state)
    with zipfile.ZipFile(tmp_path / "new" / "by_all.zip") as archive:
        parts = [archive.read(name) for name in archive.namelist() if name != "system_info.txt"]
        entries = [each for each in loads(archive.read("data")).values() if isinstance(each, dict)]
    parts += [b64decode(each.get(":serialized:", "")) for each in entries]
    assert not any(b"omnidist" in part for part in parts)


def test_a_subclass_with_a_network_and_a_file_of_its_own(two, tmp_path):
    class Helper:
        def __init__(self):
            self.network = torch.nn.Linear(4, 1)
            self.optimizer = torch.optim.Adam(self.network.parameters())

    class Curious(PPO):
        def _setup_learn(self, *args):
            outcome = super()._setup_learn(*args)
            self.predictor, self.extras = torch.nn.Linear(4, 1), {"helper": Helper()}
            self.predictor.register_buffer("seen", torch.zeros(4))
            return outcome

        def train(self):
            super().train()
            observations, helper = torch.from_numpy(self._last_obs), self.extras["helper"]
            self.predictor.seen = self.predictor.seen + observations[0]
            (self.predictor(observations) - helper.network(observations)).square().mean().backward()
            helper.optimizer.step()
            self.target_kl *= 0.5

        def save(self, path):
            super().save(path, exclude=["predictor", "extras"])
            torch.save(self.predictor.state_dict(), f"{path}.predictor")

    def run():
        model = distribute(make("PPO", kind=Curious, seed=get_rank(), target_kl=1.0)).learn(64)
        model.save(str(tmp_path / "model"))
        return model.predictor.state_dict(), model.target_kl, model.extras["helper"].network.weight

    predictor, target_kl, _ = agreed(two, run)
    assert bits(torch.load(tmp_path / "model.predictor", weights_only=True)) == bits(predictor)
    assert bits(target_kl) == bits(0.25) and (tmp_path / "model.zip").exists()


def test_what_cannot_work_is_refused_at_once_on_every_rank(two):
    class ByHand(PPO):
        def train(self):
            self.policy.action_net.bias.data += float(self.rollout_buffer.returns.mean())

    def run():
        def refused(kind, match, model):
            with pytest.raises(kind, match=match):
                distribute(model)
            assert "learn" not in getattr(model, "__dict__", {})

        refused(TypeError, "must be a Stable-Baselines3 model, not int", 3)
        refused(TypeError, "TRPO cannot be distributed", make("TRPO"))
        refused(TypeError, "ARS cannot be", kind_of("ARS")("LinearPolicy", "Pendulum-v1"))
        single = make_env("SAC", count=1)
        refused(
            ValueError, "train_freq in episodes", make("SAC", single, train_freq=(1, "episode"))
        )
        for match, model in {
            "n_envs is 1 on rank 0, 2 on rank 1": make("PPO", make_env(count=own(1, 2))),
            "learning_rate is 0.1 on rank 0": make("PPO", learning_rate=own(0.1, 0.2)),
            "clip_range is 0.1 on rank 0": make("PPO", clip_range=own(0.1, 0.2)),
            "target_kl is None on rank 0": make("PPO", target_kl=own(None, 0.2)),
            r"train_freq is 1 \(step\)": make("SAC", single, train_freq=own(1, (1, "episode"))),
            "algorithm is PPO on rank 0, A2C": make(own("PPO", "A2C")),
            "reward statistics' shape is None on rank 0": make(
                "PPO", make_levels(wrapper=own(gym.Wrapper, gym.wrappers.NormalizeReward))
            ),
            "VecNormalize's gamma is None": make("PPO", make_env(normalize=own(False, True))),
        }.items():
            refused(MismatchError, match, model)
        model = distribute(make("PPO"))
        line = r"test_sb3\.py:\d+:\s+total_timesteps is 32 on rank 0, 64 on rank 1"
        with pytest.raises(MismatchError, match=line):
            model.learn(own(32, 64))
        model.n_epochs = own(1, 2)
        with pytest.raises(MismatchError, match="n_epochs is 1 on rank 0"):
            model.learn(32)
        model.n_epochs = 1
        with pytest.raises(DesyncError, match=r"After ByHand\.train\(\), 'action_net\.bias'"):
            distribute(make("PPO", kind=ByHand)).learn(1000)
        drifting = distribute(make("PPO"))

        def slow_down_later(*_):
            rate = own(0.02, 0.01) if drifting.num_timesteps > 32 else 0.02
            drifting.lr_schedule = lambda _: rate
            return True

        with pytest.raises(DesyncError, match=r"After PPO\.learn"):
            drifting.learn(64, slow_down_later)
        return state_of(model.learn(32))

    agreed(two, run)


class Call(callbacks.BaseCallback):
    """Calls a function with itself, at each step or at another event."""

    def __init__(self, function, event="_on_step"):
        super().__init__()
        setattr(self, event, lambda: function(self) is not False)

    def _on_step(self):
        return True


def evaluating(env=None, kind=callbacks.EvalCallback, **options):
    options |= {"eval_freq": 8, "n_eval_episodes": 1, "verbose": 0, "warn": False}
    return kind(env or make_levels(), **options)


def test_an_evaluation_on_the_training_normalizer_drops_no_ranks_samples(two):
    def run(on_every_rank):
        def evaluate(_):
            env.obs_rms = env.obs_rms.copy()

        def keep(method, observations):
            return lambda: seen.append(observations(result := method())) or result

        inner, seen = make_levels(level=own(0, 100)), []
        inner.reset = keep(inner.reset, lambda result: result)
        inner.step_wait = keep(inner.step_wait, lambda result: result[0])
        env = VecNormalize(inner)
        distribute(make("PPO", env)).learn(64, Call(evaluate) if on_every_rank else evaluating(env))
        return vars(env.obs_rms), np.concatenate(seen, dtype=float)

    for on_every_rank in (False, True):
        (pooled, first), (other, second) = two.run(run, on_every_rank)
        seen = np.concatenate([first, second])
        assert bits(pooled) == bits(other) and len(second) == 33 * ENVS
        assert pooled["count"] == pytest.approx(len(seen), abs=2e-4)
        np.testing.assert_allclose(pooled["mean"], seen.mean(0), rtol=1e-5)
        np.testing.assert_allclose(pooled["var"], seen.var(0), rtol=1e-5)


@pytest.mark.parametrize("vector", [DummyVecEnv, SubprocVecEnv])
def test_all_ranks_follow_a_curriculum_that_an_evaluation_drives(two, vector):
    class Curriculum(callbacks.EvalCallback):
        def _on_training_start(self):
            self.training_env.env_method("add_level", 10)

    def promote(callback):
        callback.training_env.env_method("add_level", 1, indices=[1])
        callback.training_env.set_attr("stage", callback.n_calls)

    def run():
        env, levels = VecMonitor(make_levels(vector)), []
        evaluation = evaluating(VecMonitor(make_levels(level=3)), Curriculum)
        evaluation.callback = Call(promote)
        beside = Call(
            lambda _: levels.append((*env.get_attr("level"), evaluation.last_mean_reward)),
            "_on_rollout_start",
        )
        with contextlib.closing(env):
            distribute(make("PPO", env)).learn(64, [evaluation, beside])
            return levels, env.get_attr("level"), env.get_attr("stage")

    assert agreed(two, run) == ([(10, 10, -np.inf), (10, 12, 15)], [10, 14], [4, 4])


def test_an_adapter_around_another_librarys_vector_learns_and_follows_a_curriculum(two, tmp_path):
    class Adapter(VecEnvWrapper):
        """Wraps a vector environment that is not a `VecEnv`, as for SuperSuit or EnvPool."""

        def __init__(self, inner):
            self.reset, self.step_wait = inner.reset, inner.step_wait
            self.get_attr, self.env_method = inner.get_attr, inner.env_method
            names = "num_envs", "observation_space", "action_space", "seed", "step_async"
            super().__init__(SimpleNamespace(**{name: getattr(inner, name) for name in names}))

        reset = step_wait = None

    def run():
        env = VecMonitor(Adapter(make_levels()), str(tmp_path / "all"))
        promote = Call(lambda self: self.training_env.env_method("add_level", 1))
        distribute(make("PPO", env)).learn(64, evaluating(callback_after_eval=promote))
        return env.get_attr("level")

    assert agreed(two, run) == [4, 4]
    assert len(get_monitor_files(tmp_path)) == 2


def test_a_callbacks_own_network_is_refused_unless_it_steps_alone_or_is_replicated(two):
    def learn(scope, share=lambda _: None):
        def step(_):
            network(torch.randn(2)).backward()
            with scope():
                optimizer.step()

        share(network := torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        return distribute(make("PPO")).learn(64, Call(step, "_on_rollout_end")).num_timesteps

    def run():
        with pytest.raises(DesyncError, match=r"with alone\(\)"):
            learn(contextlib.nullcontext)
        return learn(omnidist.alone), learn(contextlib.nullcontext, omnidist.replicate)

    assert agreed(two, run) == (64, 64)


def test_changes_that_other_ranks_cannot_repeat_are_refused_on_all(two):
    def assign(callback):
        callback.training_env.env_method("add_level", 0)
        callback.training_env.envs[1].unwrapped.level += 1

    class Assigning(callbacks.EvalCallback):
        def _on_step(self):
            return super()._on_step() and not assign(self)

    def run():
        for match, change in {
            "changed Levels.level,": assign,
            "changed ent_coef,": lambda self: setattr(self.model, "ent_coef", 0.5),
            "the model's env": lambda self: self.model.set_env(make_levels(), force_reset=False),
            "called set_attr with": lambda self: self.training_env.set_attr("x", (_ for _ in "")),
        }.items():
            with pytest.raises(OmnidistError, match=f"{match}.*env_method.*beside"):
                evaluation = evaluating(callback_on_new_best=Call(change))
                distribute(make("PPO", make_levels())).learn(64, evaluation)
        with pytest.raises(OmnidistError, match=r"changed Levels\.level,"):
            distribute(make("PPO", make_levels())).learn(64, evaluating(kind=Assigning))

        # Evaluating on the training environment is no such change.
        env, child = Monitor(Levels()), Call(lambda _: None)
        evaluation = evaluating(env, type("Own", (callbacks.EvalCallback,), {}))
        evaluation.callback = child
        return distribute(make("PPO", env)).learn(32, evaluation).num_timesteps

    assert agreed(two, run) == 32


def test_a_change_to_a_long_setting_or_a_vector_wrapper_is_refused_too(two):
    def run():
        for name, change in {
            "Levels.config": lambda self: self.training_env.get_attr("config")[0].update(z=1),
            "Levels.goals": lambda self: self.training_env.get_attr("goals")[0].append(1),
            "VecMonitor.scale": lambda self: setattr(self.training_env, "scale", 2),
        }.items():
            env = VecMonitor(make_levels())
            for each in env.unwrapped.envs:
                each.unwrapped.config, each.unwrapped.goals = dict.fromkeys("abcdez"), [0] * 10
            with pytest.raises(OmnidistError, match=f"changed {name},"):
                evaluation = evaluating(callback_after_eval=Call(change))
                distribute(make("PPO", env)).learn(64, evaluation)

    two.run(run)


def test_an_evaluations_child_may_draw_the_training_environments(two):
    class Drawn(Levels):
        render_mode, screen = "rgb_array", None

        def render(self):
            self.screen = np.zeros((4, 4, 3), np.uint8)
            return self.screen

    def run():
        frames = []
        draw = Call(lambda self: frames.append(self.training_env.render()))
        distribute(make("PPO", Drawn())).learn(32, evaluating(callback_after_eval=draw))
        return len(frames)

    assert two.run(run) == [4, 0]


def test_rank_0s_callbacks_can_be_called_after_learn_and_used_again(two, tmp_path):
    def run():
        bar, evaluation = callbacks.ProgressBarCallback(), evaluating(log_path=tmp_path)
        model = distribute(make("PPO", make_levels(level=1)))
        with contextlib.redirect_stdout(io.StringIO()):
            for _ in range(2):
                model.learn(32, [bar, evaluation])
                bar.on_training_end()
        steps = list(evaluation.evaluations_timesteps)
        evaluation.log_path = str(tmp_path / f"plain{get_rank()}")
        make("PPO", make_levels()).learn(32, evaluation)
        assert "on_step" not in vars(evaluation)
        return steps, evaluation.evaluations_timesteps

    assert agreed(two, run) == ([16, 32] * 2, [16, 32] * 3)


@pytest.mark.parametrize("vector", [DummyVecEnv, SubprocVecEnv])
def test_gymnasiums_normalizers_are_pooled_and_loaded_statistics_count_once(two, vector):
    earlier = np.random.default_rng(0).normal(size=(50, 2))

    def wrapper(env):
        env = gym.wrappers.NormalizeObservation(env)
        env.obs_rms.update(earlier)
        return gym.wrappers.NormalizeReward(env, gamma=0)

    def run():
        env, found = VecMonitor(make_levels(vector, own(0, 100), wrapper)), []

        def record(_):
            trackers = *env.get_attr("obs_rms"), *env.get_attr("return_rms")
            found.append([(each.count, each.mean, each.var) for each in trackers])

        with contextlib.closing(env):
            distribute(make("PPO", env)).learn(64, Call(record, "_on_rollout_end"))
            return found, np.concatenate(env.get_attr("shown"))

    (found, first), (other, second) = two.run(run)
    assert bits(found) == bits(other) and len(found) == 2
    seen = np.concatenate([earlier, first, second])
    for (count, mean, var), data in zip(
        found[-1], [seen] * 2 + [np.repeat([0, 100], 64)] * 2, strict=True
    ):
        assert count == pytest.approx(len(data), abs=1e-3)
        np.testing.assert_allclose([mean, var], [data.mean(0), data.var(0)], rtol=1e-4)


def test_a_lone_process_leaves_gymnasiums_normalizers_apart_as_stock_sb3_does(two):
    def run(change):
        env = make_levels(wrapper=gym.wrappers.NormalizeObservation)
        return state_of(change(make("PPO", env)).learn(64))

    assert bits(run(distribute)) == bits(run(lambda model: model))


@pytest.mark.parametrize("event", ["_init_callback", "_on_training_start"])
@pytest.mark.parametrize("method", ["train", "collect_rollouts"])
def test_a_callback_that_replaces_a_loop_is_refused_as_learn_starts(two, method, event):
    def run():
        model = distribute(make("SAC"))
        replace = Call(lambda _: setattr(model, method, lambda *args, **kwargs: None), event)
        with pytest.raises(OmnidistError, match=f"model.{method} was replaced.*subclass"):
            model.learn(1000, replace)
        return model.num_timesteps

    assert agreed(two, run) == 0


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_collective_at_each_step_lets_one_rank_stop_all(two, name):
    def run():
        def step(callback):
            assert omnidist.dist_sum(callback.num_timesteps) == 2 * callback.num_timesteps
            return callback.num_timesteps != own(34, None)

        model = distribute(make(name)).learn(1000, Call(step))
        stopped = model.num_timesteps, state_of(model)
        for wrong in (
            own(omnidist.barrier, lambda: omnidist.dist_sum(1)),
            own(int, omnidist.barrier),
        ):
            with pytest.raises(MismatchError, match="barrier"):
                model.learn(1000, Call(lambda _, wrong=wrong: wrong()))
        return stopped

    assert agreed(two, run)[0] == 34


@pytest.mark.parametrize("vector", [DummyVecEnv, SubprocVecEnv])
def test_ranks_that_open_one_monitor_file_each_write_their_own(two, tmp_path, vector):
    def run():
        options = {"monitor_kwargs": {"info_keywords": ("level",)}, "monitor_dir": str(tmp_path)}
        env = make_levels(vector, own(1, 1000), **options)
        env.reset()
        for _ in range(5):  # one episode before `learn`
            env.step(np.zeros(ENVS, int))
        env = VecMonitor(env, str(tmp_path / "all"))
        evaluation = evaluating(Monitor(Levels(2), str(tmp_path / "eval")))
        with contextlib.closing(env), contextlib.closing(evaluation.eval_env):
            distribute(make("PPO", env)).learn(32, evaluation).learn(32)

    two.run(run)
    returns = {}
    for path in get_monitor_files(str(tmp_path)):
        with open(path) as file:  # as `load_results` does, which needs pandas
            assert loads(next(file).removeprefix("#"))["t_start"] > 0
            rows = list(csv.DictReader(file))
        if os.path.basename(path)[0].isdigit():
            assert 5 * int(rows[-1]["level"]) == float(rows[-1]["r"])
        returns[os.path.basename(path).removesuffix(".monitor.csv")] = [float(r["r"]) for r in rows]
    assert returns == {
        **dict.fromkeys(["0", "1"], [5] * 7),
        **dict.fromkeys(["0.rank1", "1.rank1"], [5000] * 7),
        **{"all": [5] * 12, "all.rank1": [5000] * 12, "eval": [10] * 2, "eval.rank1": []},
    }


def test_monitor_files_that_are_apart_or_appended_to_keep_their_names(two, tmp_path):
    (tmp_path / "log.monitor.csv").write_text("earlier\n")

    def run():
        env = make_levels(monitor_dir=str(tmp_path), start_index=get_rank() * ENVS)
        appending = Monitor(Levels(), str(tmp_path / "log"), override_existing=False)
        with contextlib.closing(env), appending:
            distribute(make("PPO", env)).learn(32, evaluating(appending))

    two.run(run)
    assert sorted(os.listdir(tmp_path)) == [f"{name}.monitor.csv" for name in (0, 1, 2, 3, "log")]
    assert (tmp_path / "log.monitor.csv").read_text().startswith("earlier\n")


def test_no_ranks_replay_buffer_is_lost_under_one_name(two, tmp_path):
    def level_in(model):
        return model.replay_buffer.rewards[0, 0].item()

    def run():
        def fresh():
            return make("DQN", make_levels(level=own(1, 2)))

        saving = callbacks.CheckpointCallback(8, tmp_path / "auto", save_replay_buffer=True)
        model = distribute(fresh()).learn(16, saving)
        for name, first in ("a", 0), ("b", 1), ("b", 0):
            for turn in (first, 1 - first):
                if turn == get_rank():
                    model.save_replay_buffer(tmp_path / name)
                omnidist.barrier()
        for _ in range(2):
            model.save_replay_buffer(str(tmp_path / f"own{get_rank()}"))
        model.save_replay_buffer(tmp_path / "old" / "lr0.1.pkl")
        omnidist.barrier()
        if get_rank() == 0:
            (tmp_path / "old").rename(tmp_path / "moved")
        omnidist.barrier()

        levels = []
        for name in "a", "b.pkl", f"own{get_rank()}", "auto/rl_model_replay_buffer_16_steps.pkl":
            (early := fresh()).load_replay_buffer(tmp_path / name)
            levels.append(level_in(distribute(early)))
        (early := fresh()).load_replay_buffer(tmp_path / "moved" / "lr0.1")
        with pytest.warns(match="copy of rank 0's") if get_rank() else contextlib.nullcontext():
            distribute(early)
        early.load_replay_buffer(tmp_path / "moved" / "lr0.1")
        return [*levels, level_in(early)]

    assert two.run(run) == [[1] * 5, [2] * 5]
    names = "a.pkl a.rank1.pkl auto b.pkl b.rank1.pkl moved own0.pkl own1.pkl"
    assert sorted(os.listdir(tmp_path)) == names.split()
    (plain := make("DQN", make_levels())).load_replay_buffer(tmp_path / "b")
    assert level_in(plain) == 1


def test_a_copied_replay_buffer_is_not_joined_by_a_later_save_of_the_original(two, tmp_path):
    def run():
        def fresh():
            return make("DQN", make_levels(level=own(1, 2)))

        model = distribute(fresh()).learn(16)
        model.save_replay_buffer(tmp_path / "run" / "buffer")
        omnidist.barrier()
        if get_rank() == 0:
            shutil.copytree(tmp_path / "run", tmp_path / "copy")
        model.learn(16, reset_num_timesteps=False).save_replay_buffer(tmp_path / "run" / "buffer")
        omnidist.barrier()
        (resumed := fresh()).load_replay_buffer(tmp_path / "copy" / "buffer")
        saved = resumed.replay_buffer.size()
        with pytest.warns(match="moved or copied") if get_rank() else contextlib.nullcontext():
            distribute(resumed)
        return model.replay_buffer.size() > saved == resumed.replay_buffer.size()

    assert two.run(run) == [True, True]


def test_a_replay_buffer_that_an_earlier_run_left_is_not_taken(two, tmp_path):
    def run():
        def fresh(level):
            return distribute(make("DQN", make_levels(level=level)))

        fresh(1).learn(16).save_replay_buffer(tmp_path / "buffer")
        later = fresh(2).learn(16)
        if get_rank() == 0:
            later.save_replay_buffer(tmp_path / "buffer")
        resumed = fresh(2)
        with pytest.warns(match="a copy of rank 0's") if get_rank() else contextlib.nullcontext():
            resumed.load_replay_buffer(tmp_path / "buffer")
        return resumed.replay_buffer.rewards.max()

    assert two.run(run) == [2, 2]


def test_a_failed_save_leaves_a_normalizers_file_intact(two, tmp_path):
    def run():
        env = VecNormalize(make_levels())
        distribute(make("PPO", env)).learn(32)
        env.save(save_path=tmp_path / "statistics.pkl")
        with mock.patch("pickle.dump", side_effect=OSError), pytest.raises(OSError):
            env.save(tmp_path / "statistics.pkl")
        return vars(env.obs_rms)

    pooled = agreed(two, run)
    loaded = VecNormalize.load(tmp_path / "statistics.pkl", make_levels())
    assert bits(vars(loaded.obs_rms)) == bits(pooled) and "save" not in vars(loaded)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tuned", "on_two_ranks"),
    [
        ("PPO", {"n_steps": 32, "batch_size": 16}, {"n_steps": 16, "batch_size": 8}),
        ("DQN", {"train_freq": 4, "target_update_interval": 16}, {"train_freq": 2}),
        ("DQN", {"train_freq": 1, "target_update_interval": 16}, {"gradient_steps": 2}),
        ("TD3", {"train_freq": 1}, {"gradient_steps": 2}),
    ],
)
def test_the_manuals_rows_for_one_environment_keep_the_updates(two, name, tuned, on_two_ranks):
    if name != "PPO":
        tuned = tuned | {"batch_size": 8, "buffer_size": 48, "learning_starts": 16}
        halved = {"batch_size", "buffer_size", "learning_starts", "target_update_interval"}
        on_two_ranks = on_two_ranks | {key: tuned[key] // 2 for key in halved & tuned.keys()}

    def run(settings, steps):
        """Record each minibatch's size, and the steps so far at each update of a target network."""
        ranks, sizes, targets = omnidist.world_size(), [], []
        model = make(name, make_env(name, count=1), **settings)
        tap(model, lambda x: sizes.append(ranks * len(x[0])) or x if isinstance(x, tuple) else x)
        with mock.patch(
            "stable_baselines3.dqn.dqn.polyak_update",
            lambda *_: targets.append(ranks * model.num_timesteps),
        ):
            (distribute(model) if ranks > 1 else model).learn(steps)
        return sizes, targets, model._n_updates, ranks * model.num_timesteps

    assert agreed(two, run, tuned | on_two_ranks, 32) == run(tuned, 64)


def test_ranks_that_share_one_of_several_gpus_by_default_are_told_the_fix(two):
    def run(device="cuda", gpus=2, current=(0, 0)):
        model = make("PPO")
        model.device = torch.device(device)  # SB3 turns "auto" into "cuda".
        cuda = {
            "device_count": lambda: gpus,
            "current_device": lambda: own(*current),
            "get_device_properties": lambda device: mock.Mock(uuid=f"GPU-{device}"),
        }
        with mock.patch.multiple(torch.cuda, **cuda), warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            distribute(model)
        return [str(each.message) for each in told if each.category is UserWarning]

    [message], silent = two.run(run)
    assert "2 ranks on this host share GPU 0" in message and 'device="cuda" to fork()' in message
    assert silent == []
    for fine in {"gpus": 1}, {"current": (0, 1)}, {"device": "cuda:0"}, {"device": "cpu"}:
        assert two.run(run, **fine) == [[], []]
