"""What users pickled with any release still loads, and new pickles name no private module."""

import copy
import io
import pickle
import pkgutil
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

import omnidist
import reference
from omnidist.compat.ddp import DDPHandler
from support.jobs import FIXTURES, REPOSITORY

ERRORS = "OmnidistError MismatchError PeerLostError CollectiveTimeout DesyncError LaunchError"


def load(version):
    """Version 1 is from commit 544a8e1, 2 from ef2bad5 and 3 from 3a892f0; 4 has public names."""
    pickles = pickle.loads((FIXTURES / f"pickles_v{version}.pkl").read_bytes())
    if version == 1:
        pickles["references"] = pickle.loads((FIXTURES / "pickles_v1_references.pkl").read_bytes())
    return pickles


@pytest.fixture(params=[1, 2, 3, 4])
def pickles(request):
    return load(request.param)


def test_functions_and_classes_load(pickles):
    assert len(pickles["references"]) > 70
    for name, data in pickles["references"].items():
        assert pickle.loads(data) is pkgutil.resolve_name(name), name


def test_errors_and_results_load(pickles):
    assert [(type(error), str(error)) for error in pickles["errors"]] == [
        (getattr(omnidist, name), name.lower()) for name in ERRORS.split()
    ]
    assert pickles["summary"] == omnidist.Summary(20, 10, 10, 30, 40, 2)
    [row] = pickles["profile"].rows
    assert (row.rank, row.name, row.calls, row.bytes) == (0, "dist_sum", 1, 12)
    assert "dist_sum" in str(pickles["profile"])


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_normalizer_keeps_its_pending_samples(version):
    pickles = load(version)
    normalizer = pickles["model"][0] if "model" in pickles else pickles["normalizer"]
    if version == 2:  # That release left pending samples out of its pickles.
        normalizer.update([3.0, 30.0])
    normalizer.update(torch.tensor([5.0, 50.0]))  # It has seen [1, 10] and [3, 30].
    normalizer.sync()
    assert normalizer.count == 3
    np.testing.assert_allclose([normalizer.mean, normalizer.var], [[3, 30], [8 / 3, 800 / 3]])


def test_gymnasiums_statistics_keep_the_samples_from_before_and_since_a_sync(pickles):
    env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
    env.obs_rms = pickles["tracker"]
    samples = np.arange(24.0).reshape(6, 4)  # four rows before the sync, and two since
    pooled = omnidist.sync_normalizers(env)["observation"]
    assert pooled["count"] == pytest.approx(6.0001)
    np.testing.assert_allclose(pooled["mean"], samples.mean(0), rtol=1e-3)
    np.testing.assert_allclose(pooled["var"], samples.var(0), rtol=1e-3)


def test_helpers_load(pickles):
    assert pickles["rollout"].steps_done == 5 and list(pickles["rollout"]) == [0, 1, 2, 3, 4]
    assert type(pickles["handler"]) is DDPHandler and pickles["handler"].is_main
    cluster = pickle.loads(pickles["lightning"])
    for each in (cluster, copy.deepcopy(cluster)):
        assert (each.world_size(), each.global_rank(), each.local_rank()) == (1, 0, 0)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_objects_that_the_first_release_lacked_load(version):
    pickles = load(version)
    assert pickles["message"] == omnidist.Message("hello", 0, 7)
    assert not pickles["inert"].append(1) and "master_only(list)" in repr(pickles["inert"])
    assert pickles["model"].average is omnidist.dist_avg and pickles["model"].replica is None


def test_new_pickles_name_only_public_modules(jobs):
    modules = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    tool = REPOSITORY / "tools" / "save_pickles.py"
    jobs.start([sys.executable, tool, "new.pkl"]).finish().succeeded()
    pickles = Unpickler(io.BytesIO((jobs.folder / "new.pkl").read_bytes())).load()
    for data in [pickles["lightning"], *pickles["references"].values()]:
        Unpickler(io.BytesIO(data)).load()
    assert {name for name in modules if name.startswith("omnidist")} == set(reference.MODULES)


def test_an_old_pickle_loads_before_omnidist_is_imported(jobs):
    data = load(3)["references"]["omnidist:alone"]
    script = f"import pickle; print(pickle.loads({data!r}).__name__)"
    assert jobs.start([sys.executable, "-c", script]).finish().stdout == "alone\n"


@pytest.mark.parametrize("name", ["missing", "<lambda>", "__path__"])
def test_a_retired_module_lacks_other_names_as_any_module_does(name):
    """pickle and other tools ask every module in `sys.modules` for arbitrary names."""
    assert not hasattr(sys.modules["omnidist.world"], name)
