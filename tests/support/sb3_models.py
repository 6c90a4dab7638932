"""Small SB3 models, and unmodified SB3 in one process as the reference to compare them with."""

import contextlib
import copy
from unittest import mock

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from omnidist.compat.sb3 import distribute

ENVS = 2
ON_POLICY = {"n_steps": 16, "batch_size": 16, "n_epochs": 2, "ent_coef": 0.01}
OFF_POLICY = {"buffer_size": 500, "learning_starts": 16, "batch_size": 8, "train_freq": 4}
Q_LEARNING = OFF_POLICY | {"target_update_interval": 12, "max_grad_norm": 0.1}
SETTINGS = {
    "PPO": ON_POLICY,
    "MaskablePPO": ON_POLICY,
    "RecurrentPPO": ON_POLICY,
    "A2C": {"n_steps": 8, "normalize_advantage": True},
    "DQN": Q_LEARNING,
    "QRDQN": Q_LEARNING,
    "TRPO": {"n_steps": 16, "batch_size": 16},
}
WITH_CHOICES = {"PPO", "MaskablePPO", "RecurrentPPO", "DQN", "QRDQN"}


class Masked(gym.Wrapper):
    def action_masks(self):
        return np.array([True, self.unwrapped.state[0] < 0.03])


class Levels(gym.Env):
    """Observations are noise around `level`, kept in `shown`. Each of five steps pays `level`."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, level=0):
        self.level, self.shown, self.steps = level, [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(self.level), self.steps == 5, False, {"level": self.level}

    def observe(self):
        self.shown.append(self.np_random.normal(self.level, 1, 2).astype(np.float32))
        return self.shown[-1]

    def add_level(self, more):
        self.level += more


class WithBatchNorm(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, space.shape[0])
        self.norm = torch.nn.BatchNorm1d(space.shape[0])

    def forward(self, observations):
        return self.norm(observations)


class StepRecorder(BaseCallback):
    """Records this rank's observations, actions and episode returns, and stops at `stop_at`."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.stop_at, self.actions, self.observations, self.episodes = stop_at, [], [], []

    def _on_step(self):
        normalizer = self.model.get_vec_normalize_env()
        self.observations.append(normalizer.old_obs if normalizer else self.locals["new_obs"])
        self.actions.append(self.locals["actions"].tolist())
        self.episodes += [
            info["episode"]["r"] for info in self.locals["infos"] if "episode" in info
        ]
        return self.num_timesteps != self.stop_at


def kind_of(name):
    return getattr(sb3, name, None) or getattr(sb3_contrib, name)


def make_env(name="PPO", count=ENVS, normalize=False, **options):
    task = "CartPole-v1" if name in WITH_CHOICES else "Pendulum-v1"
    env = make_vec_env(task, count, seed=0, wrapper_class=Masked, **options)
    return VecNormalize(env) if normalize else env


def make_levels(vector=DummyVecEnv, level=0, wrapper=None, **options):
    if vector is not DummyVecEnv:
        options["vec_env_kwargs"] = {"start_method": "fork"}  # Other workers would import SB3.
    return make_vec_env(
        lambda: Levels(level), ENVS, 0, vec_env_cls=vector, wrapper_class=wrapper, **options
    )


def make(name, env=None, policy=(), kind=None, **settings):
    """Build a small model. It uses SGD, because Adam would hide a gradient of the wrong size."""
    options = {"net_arch": [8], "optimizer_class": torch.optim.SGD, **dict(policy)}
    options["optimizer_kwargs"] = {"momentum": 0.5}
    if name == "RecurrentPPO":
        options["lstm_hidden_size"] = 4
    own = {"seed": 0, "learning_rate": 0.02, "device": "cpu", **SETTINGS.get(name, OFF_POLICY)}
    return (kind or kind_of(name))(
        "MlpLstmPolicy" if name == "RecurrentPPO" else "MlpPolicy",
        env or make_env(name),
        policy_kwargs=options,
        **own | settings,
    )


def state_of(model):
    """Return a copy of everything that the model has learned."""
    state = {"policy": model.policy.state_dict(), "updates": model._n_updates}
    if getattr(model, "log_ent_coef", None) is not None:
        state["entropy"] = model.log_ent_coef.detach()
    return copy.deepcopy(state)


def tap(model, through):
    """Pass each minibatch and each noise tensor that `train()` draws through `through`."""
    train, normal = model.train, torch.Tensor.normal_
    if hasattr(model, "replay_buffer"):
        sample = model.replay_buffer.sample
        model.replay_buffer.sample = lambda *args, **kwargs: through(sample(*args, **kwargs))
    else:
        get = model.rollout_buffer.get
        model.rollout_buffer.get = lambda *args, **kwargs: map(through, get(*args, **kwargs))

    def tapped(*args, **kwargs):
        with mock.patch.object(torch.Tensor, "normal_", lambda *a: through(normal(*a))):
            train(*args, **kwargs)

    model.train = tapped


def learn_and_record(name, steps, **settings):
    """On a rank, train a distributed model. Return its first and last state and what it drew."""
    model, drawn = make(name, **settings), []
    tap(model, lambda item: drawn.append(copy.deepcopy(item)) or item)
    start = state_of(distribute(model))
    return start, state_of(model.learn(steps)), drawn


def learn_from_records(name, steps, records, **settings):
    """Train unmodified SB3, replacing each of its draws with all ranks' recorded draws, joined."""
    model, draws = make(name, **settings), zip(*records, strict=True)
    if hasattr(model, "replay_buffer"):
        model.batch_size *= len(records)
    tap(model, lambda _: _join(next(draws)))
    with contextlib.closing(model.env):
        start, end = state_of(model), state_of(model.learn(steps))
    assert next(draws, None) is None
    return start, end


def _join(parts):
    if isinstance(parts[0], tuple):
        return type(parts[0])(*map(_join, zip(*parts, strict=True)))
    return None if parts[0] is None else torch.cat(parts)
