"""A training loop that holds every kind of object that `resumable` restores."""

import copy
import hashlib
import random
from collections import deque

import gymnasium as gym
import numpy as np
import torch

import omnidist
from support.ranks import bits


class Training:
    """Trains on CartPole. Each object below, and each global random stream, affects the result."""

    def __init__(self):
        self.env = gym.make("CartPole-v1").unwrapped
        self.episode = {"obs": self.env.reset(seed=omnidist.seed_all(3))[0], "cart": self.env.state}
        self.policy, self.normalizer = torch.nn.Linear(4, 2), omnidist.RunningMeanStd(4)
        omnidist.sync_params(self.policy)
        self.targets = [copy.deepcopy(self.policy), copy.deepcopy(self.policy)]
        self.bonus = torch.zeros((), requires_grad=True)
        self.optimizer = torch.optim.Adam([*self.policy.parameters(), self.bonus], 0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 4, 0.9)
        self.visits, self.replay, self.losses = np.zeros(2), deque(maxlen=20), []
        self.shared_rng = np.random.default_rng(0)
        shared = "policy", "normalizer", "targets", "bonus", "optimizer", "scheduler", "shared_rng"
        self.shared = {name: getattr(self, name) for name in shared}
        self.local = {
            name: getattr(self, name) for name in ("episode", "visits", "replay", "losses")
        }
        self.local["env_rng"] = self.env.np_random

    def train_one_round(self):
        obs, self.env.state = self.episode["obs"], self.episode["cart"]
        for _ in range(10):
            logits = self.policy(self.normalizer(torch.from_numpy(obs))).detach()
            action = logits.softmax(0).multinomial(1).item()
            self.visits[action] += 1
            self.replay.append((obs, action, np.random.normal() / self.visits[action]))
            self.normalizer.update(obs)
            obs, _, fell, _, _ = self.env.step(action)
            if fell:
                obs, _ = self.env.reset()
        self.episode.update(obs=obs, cart=self.env.state)
        self.normalizer.sync()

        seen, actions, rewards = map(np.array, zip(*random.sample(self.replay, 8), strict=True))
        seen, target = torch.from_numpy(seen), self.targets[self.shared_rng.integers(2)]
        wanted = (
            torch.from_numpy(rewards) + target(seen).amax(1).detach() + np.mean([0, *self.losses])
        )
        loss = (self.policy(seen)[range(8), actions] + self.bonus - wanted / 2).abs().mean()
        self.optimizer.zero_grad()
        loss.backward()
        omnidist.avg_grads([self.policy, self.bonus])
        self.optimizer.step()
        self.scheduler.step()
        target.load_state_dict(self.policy.state_dict())
        self.losses.append(loss.item())

    def digest(self):
        found = bits([self.policy.state_dict(), self.bonus, self.losses])
        return hashlib.sha256(repr(found).encode()).hexdigest()


def undisturbed(rounds):
    """Return the digest of a run that makes no checkpoint."""
    training = Training()
    for _ in range(rounds):
        training.train_one_round()
    return training.digest()


def rounds_in(path):
    """Return how many rounds the file holds, as plain torch reads it."""
    return torch.load(path, weights_only=True)["shared"]["omnidist.resumable"]["rounds"]


def stored_objects():
    """Return the `shared` and `local` from which resumable_v1.pt was saved. Never change them."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    shared = {"models": [model], "optimizer": torch.optim.SGD(model.parameters(), 1, momentum=0.5)}
    return shared, {"rng": np.random.default_rng(0), "log": deque(), "sums": {"x": np.zeros(2)}}


def advance(shared, local):
    shared["models"][0].weight.grad = torch.ones(1, 1)
    shared["optimizer"].step()
    local["log"].append(local["rng"].random())
    local["sums"]["x"] += [1, 2]
