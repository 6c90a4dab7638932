"""Objects that are shared in a checkpoint stay shared, on several ranks and between scripts."""

import collections
import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

from omnidist import RunningMeanStd, get_rank
from support.checkpoints import (
    VERSION_1,
    Algorithm,
    assert_same,
    loading,
    saving,
    version_of,
)

VERSION_3 = VERSION_1.with_name("checkpoint_v3.pt")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "c.pt"


def linked_kinds():
    """Return the `shared` and `local` value of checkpoint_v3.pt. Never change it or the file."""
    flat, log, generator = torch.arange(4.0), [1], np.random.default_rng(7)
    views = [flat, nn.Parameter(flat[2:]), flat.numpy()[::-2], flat.view(torch.int32)]
    ring = [collections.UserList([log, views[1], generator.bit_generator, np.arange(2)])]
    ring[0].append(ring)
    return {"views": views, "logs": (log, log), "generator": generator, "ring": ring}


def assert_linked(loaded):
    expected = linked_kinds()
    (flat, *_), [holder] = loaded["views"], loaded["ring"]
    for value in loaded, expected:
        value["views"][0].mul_(3)
    for key in "views", "logs", "generator":
        assert_same(loaded[key], expected[key])
    assert holder[0] is loaded["logs"][0] is loaded["logs"][1] and holder[1] is loaded["views"][1]
    assert holder[2] is loaded["generator"].bit_generator and holder[4] is loaded["ring"]
    assert holder[3].tolist() == [0, 1] and flat.tolist() == [0, 3, 6, 9]


def test_a_file_of_format_version_3_loads_whole_as_a_new_one_does(pair, path):
    def run():
        saving(path, linked_kinds(), linked_kinds())
        for value in (*loading(path), *loading(VERSION_3)):
            assert_linked(value)
        return np.random.random_sample()

    assert version_of(VERSION_3) == 3
    # Each rank had seeded NumPy with 100 + its rank.
    assert pair.run(run) == [np.random.RandomState(seed).random_sample() for seed in (100, 101)]


def test_a_resumed_temperature_learns_as_after_torch_save(pair, path):
    def learn(log_alpha, opt):
        for _ in range(20):
            opt.zero_grad()
            ((log_alpha - 5) ** 2).backward()
            opt.step()
        return log_alpha.item()

    def run():
        log_alpha = torch.zeros((), requires_grad=True)
        state = {"log_alpha": log_alpha, "opt": torch.optim.Adam([log_alpha], lr=0.1)}
        saving(path, state, dict(reversed(state.items())))
        torch.save(state, file := io.BytesIO())
        oracle = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        return [learn(**each) for each in (*loading(path), oracle)]

    for shared, local, oracle in pair.run(run):
        assert shared == local == oracle == pytest.approx(1.94, abs=0.005)


@pytest.mark.parametrize("leaf", [0, Algorithm.SAC])
def test_a_list_with_2_to_the_90_paths_stays_small(pair, path, leaf):
    def run():
        value = [leaf]
        for level in range(90):
            value = (value, value) if level % 3 else [value, value]
        saving(path, value, value)
        for value in loading(path):
            for _ in range(90):
                value, twin = value
                assert value is twin
            assert value == [leaf]

    pair.run(run)
    assert path.stat().st_size < 100_000


CLASSES = """
    import collections, enum
    Point = collections.namedtuple("Point", "x")

    def outcomes():
        inner = collections.namedtuple("Inner", "x")(1), enum.Enum("Mode", "TRAIN").TRAIN
        said = []
        for value in (Point(1), *inner, type("Settings", (), {})):
            try:
                save_checkpoint("c.pt", {"value": value}, allow_pickle=True)
            except TypeError as error:
                said.append("shared['value']" in str(error) and "inside a function" in str(error))
        return said, load_checkpoint("c.pt", allow_pickle=True)[0]["value"] == Point(1)

    report(omnidist.launch(outcomes, 1)[0])
    report(load_checkpoint("c.pt", allow_pickle=True)[0]["value"].x)
    report(outcomes())
"""


def test_a_class_that_a_function_of_the_script_made_is_refused(jobs):
    refused = [[True] * 3, True]
    assert jobs.run(CLASSES).succeeded() == [refused, 1, refused]


def test_a_top_level_namedtuple_loads_under_another_name_or_inside_a_class(jobs):
    script = """
        import collections
        Step = collections.namedtuple("Experience", "x")

        class Buffer:
            Item = collections.namedtuple("Item", "x")

        if saved := load_checkpoint("c.pt", allow_pickle=True):
            report([type(each) for each in saved[0]] == [Step, Buffer.Item])
        save_checkpoint("c.pt", [Step(1), Buffer.Item(2)], allow_pickle=True)
    """
    jobs.run(script).succeeded()
    assert jobs.run(script).succeeded()[-1:] == [True]


@pytest.mark.parametrize("form", ["state dict", "pickle"])
def test_a_normalizers_unsynced_samples_are_saved_and_count_once(pair, path, form):
    def run():
        network = nn.Sequential(RunningMeanStd(2))
        network[0].update([[1.0, 2.0]])
        network[0].sync()
        network[0].update([[3.0 + get_rank(), 5.0]] * (1 + get_rank()))
        saved = network if form == "pickle" else network.state_dict()
        saving(path, saved, saved)
        networks = [network, copy.deepcopy(network)]
        for loaded in loading(path):
            networks.append(loaded if form == "pickle" else nn.Sequential(RunningMeanStd(2)))
            if form != "pickle":
                networks[-1].load_state_dict(loaded)
        for each in networks:
            each[0].update([[0.1, 0.7]])
            each[0].sync()
        return [[entry.tolist() for entry in each.state_dict().values()] for each in networks]

    of_rank_0 = np.array([[1, 2], [1, 2], [3, 5], [0.1, 0.7], [0.1, 0.7]])
    of_all = np.vstack([of_rank_0, [[4, 5], [4, 5]]])
    for uninterrupted, copied, shared, local in pair.run(run):
        assert uninterrupted == copied == local
        for (mean, var, count), rows in (local, of_all), (shared, of_rank_0):
            np.testing.assert_allclose([mean, var], [rows.mean(0), rows.var(0)])
            assert count == len(rows)
