"""Programs written against a release keep working, and what they pickled keeps loading."""

import ast
import json
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch

import omnidist
import released
from omnidist.compat.ddp import DDPHandler

PROMISES = json.loads(released.NAMES.read_text())
ITEMS = dict(released.public_items())


def parameters_of(arguments):
    """Those that go by position, in order, and all by name, with their defaults."""
    parsed = ast.parse(f"def f{arguments}: pass").body[0].args
    positional = [each.arg for each in parsed.posonlyargs + parsed.args]
    defaults = [None] * (len(positional) - len(parsed.defaults)) + parsed.defaults
    named = dict(zip(positional, defaults, strict=True))
    named |= dict(zip((each.arg for each in parsed.kwonlyargs), parsed.kw_defaults, strict=True))
    named = {name: default and ast.unparse(default) for name, default in named.items()}
    named |= {star: "" for star, rest in [("*", parsed.vararg), ("**", parsed.kwarg)] if rest}
    return positional, len(parsed.posonlyargs), named


def accepts_every_call(new, old):
    (order, unnamed, named), (old_order, old_unnamed, old_named) = map(parameters_of, (new, old))
    return (
        order[: len(old_order)] == old_order
        and unnamed <= old_unnamed
        and old_named.items() <= named.items()
        and all(named[name] is not None for name in named.keys() - old_named.keys())
    )


@pytest.mark.parametrize(
    ("new", "fine"),
    [
        ("(a, b=1, d=3, *, c=2, e=4)", True),
        ("(a, b=1, c=2)", True),
        ("(a, b=1)", False),
        ("(a, b=0, *, c=2)", False),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
    ],
)
def test_a_signature_may_only_gain_optional_arguments(new, fine):
    assert accepts_every_call(new, "(a, b=1, *, c=2)") is fine


def test_every_released_name_takes_its_released_arguments():
    assert sorted(PROMISES) == sorted(ITEMS), "a name is gone; or for a new one, run released.py"
    for name, promise in PROMISES.items():
        now = released.promise_of(ITEMS[name])
        if "arguments" in promise:
            assert accepts_every_call(now["arguments"], promise["arguments"]), name
        if "bases" in promise:
            assert set(promise["bases"].split()) <= set(now["bases"].split()), name


def test_pickled_functions_and_classes_load():
    for name, promise in PROMISES.items():
        if "pickle" in promise:
            assert pickle.loads(promise["pickle"].encode()) is ITEMS[name], name


@pytest.fixture(scope="module")
def pickles():
    """Made by the first release, in a lone process."""
    return pickle.loads((released.FIXTURES / "pickles_v1.pkl").read_bytes())


def test_pickled_errors_and_results_load(pickles):
    assert [(type(error), str(error)) for error in pickles["errors"]] == [
        (getattr(omnidist, name), name.lower())
        for name in (
            *("OmnidistError", "MismatchError", "PeerLostError"),
            *("CollectiveTimeout", "DesyncError", "LaunchError"),
        )
    ]
    assert pickles["summary"] == omnidist.Summary(20, 10, 10, 30, 40, 2)
    [row] = pickles["profile"].rows
    assert (row.rank, row.name, row.calls, row.bytes) == (0, "dist_sum", 1, 12)
    assert "dist_sum" in str(pickles["profile"])


def test_a_pickled_normalizer_goes_on(pickles):
    normalizer = pickles["normalizer"]  # It has seen [1, 10] and [3, 30].
    normalizer.update(torch.tensor([5.0, 50.0]))
    normalizer.sync()
    assert normalizer.count == 3
    np.testing.assert_allclose([normalizer.mean, normalizer.var], [[3, 30], [8 / 3, 800 / 3]])


def test_a_pickled_tracker_keeps_what_it_saw_before_and_since_its_sync(pickles):
    env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
    env.obs_rms = pickles["tracker"]
    samples = np.arange(24.0).reshape(6, 4)  # four rows before the sync, and two since
    pooled = omnidist.sync_normalizers(env)["observation"]
    assert pooled["count"] == pytest.approx(6.0001)
    np.testing.assert_allclose(pooled["mean"], samples.mean(0), rtol=1e-3)
    np.testing.assert_allclose(pooled["var"], samples.var(0), rtol=1e-3)


def test_pickled_helpers_load(pickles):
    assert pickles["rollout"].steps_done == 5 and list(pickles["rollout"]) == [0, 1, 2, 3, 4]
    assert type(pickles["handler"]) is DDPHandler and pickles["handler"].is_main
    cluster = pickle.loads(pickles["lightning"])
    assert (cluster.world_size(), cluster.global_rank(), cluster.local_rank()) == (1, 0, 0)
