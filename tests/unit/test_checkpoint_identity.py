"""What was one object loads as one and is stored once, and views stay views."""

import collections
import copy
import io
import pickle
import zipfile
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from omnidist import OmnidistError, RunningMeanStd, get_rank, load_checkpoint, save_checkpoint
from support.checkpoints import (
    VERSION_1,
    Algorithm,
    Boom,
    Config,
    assert_same,
    error_of,
    loading,
    saving,
    version_of,
)

VERSION_3 = VERSION_1.with_name("checkpoint_v3.pt")
Transition = collections.namedtuple("Transition", "before after")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "c.pt"


def reloaded(path, value, allow_pickle=False):
    save_checkpoint(path, value, allow_pickle=allow_pickle)
    return load_checkpoint(path, allow_pickle=allow_pickle)[0]


def linked_kinds():
    """The `shared` and each `local` of checkpoint_v3.pt. Neither may ever change."""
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


@pytest.mark.parametrize(
    ("frame", "transition"),
    [(np.array, tuple), (torch.tensor, tuple), (bytes, tuple), (np.array, Transition._make)],
)
def test_transitions_that_share_frames_store_each_once(path, frame, transition):
    pixels = np.random.default_rng(0).integers(256, size=(1005, 84, 84), dtype=np.uint8)
    frames = [frame(each) for each in pixels]
    replay = [transition([frames[t : t + 4], frames[t + 1 : t + 5]]) for t in range(1000)]
    loaded = reloaded(path, replay, allow_pickle=transition is not tuple)
    assert path.stat().st_size < 1.1 * pixels.nbytes
    assert len({id(each) for stacks in loaded for stack in stacks for each in stack}) == 1004
    assert_same(loaded[::111], replay[::111])


def test_each_kind_is_one_object_in_containers_and_in_pickled_objects(path):
    large = 100_000
    values = [
        *(torch.ones(large), torch.ones(9)[:2], nn.Parameter(torch.ones(1)), torch.ones(0)),
        *(torch.eye(2).to_sparse(), np.ones(large, np.float32), np.ones(9)[::2], np.array(0.5)),
        *([], {}, set(), ([],), frozenset([1]), collections.OrderedDict(), collections.Counter()),
        *(collections.deque(maxlen=2), collections.defaultdict(list), np.random.default_rng(0)),
        *(Namespace(), SimpleNamespace(), bytearray(), bytearray(4 * large)),
        *(b"b" * 4 * large, "s" * 4 * large),
    ]
    first, second = reloaded(path, [values, list(values)])
    assert path.stat().st_size < 5 * 4 * large + 50_000
    assert list(map(id, first)) == list(map(id, second))
    before, plain, after = reloaded(
        path, [Config(extra=values[:]), values, Config(*[values] * 2)], True
    )
    assert path.stat().st_size < 5 * 4 * large + 50_000
    assert list(map(id, before.extra)) == list(map(id, plain)) and after.extra is plain
    assert_same([first, plain], [values, values])


def test_equal_values_stay_separate(path):
    makers = list, dict, set, bytearray, collections.deque, Namespace
    makers += (lambda: np.zeros(0), lambda: np.zeros(1), lambda: torch.zeros(0))
    loaded = reloaded(path, [make() for make in makers * 2])
    assert len(set(map(id, loaded))) == len(loaded)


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


def test_a_long_chain_loads_though_an_object_refers_to_its_end(path):
    links = [[]]
    for _ in range(2000):
        links.append([links[-1]])
    holder, links = reloaded(path, [Config(extra=links[-1]), links], True)
    assert holder.extra is links[-1] and links[-1][0] is links[-2]


def test_a_cycle_through_an_object_loads_and_one_without_is_refused(path):
    state = {"args": Namespace(), "agents": (Config(), Config())}
    state["args"].env = Config(extra=state["args"])
    for agent in state["agents"]:
        agent.algorithm, agent.extra = state["agents"], state
    loaded = reloaded(path, state, True)
    assert loaded["args"].env.extra is loaded["args"]
    for agent in loaded["agents"]:
        assert agent.algorithm is loaded["agents"] and agent.extra is loaded
    state["args"].twice = [state, state]
    kind, message = error_of(saving, path, state)
    assert kind is ValueError and "shared['args'].twice[0]" in message and "itself" in message


def test_an_optimizer_of_a_flat_buffer_still_trains_the_network(path):
    network, flat = nn.Linear(300, 300), nn.Parameter(torch.zeros(90_300))
    nn.utils.vector_to_parameters(flat.detach(), network.parameters())
    state = {"policy": network.state_dict(), "network": network, "opt": torch.optim.SGD([flat], 1)}
    loaded = reloaded(path, state, True)
    assert path.stat().st_size < flat.nbytes + 50_000
    loaded["opt"].param_groups[0]["params"][0].grad = -torch.arange(90_300.0)
    loaded["opt"].step()
    assert loaded["network"].bias.tolist() == list(range(90_000, 90_300))
    assert loaded["network"].weight[1, 2] == loaded["policy"]["weight"][1, 2] == 302
    network.load_state_dict(torch.load(path, weights_only=True)["shared"]["policy"])


def test_plain_torch_reads_tensors_that_view_bytes_or_arrays(path):
    arena = np.arange(64, dtype=np.uint8)
    policy = {
        "a": torch.from_numpy(arena[8:24].view("f4")),
        "b": torch.from_numpy(arena.view("i8")),
    }
    save_checkpoint(path, {"arena": [arena, torch.from_numpy(arena)], "policy": policy})
    assert_same(torch.load(path, weights_only=True)["shared"]["policy"], policy)


VIEWS = st.tuples(
    st.sampled_from(["u1", "i2", "i4", "i8"]),
    st.slices(16),
    st.sampled_from(["array", "tensor", "column", "in an object"]),
)


@given(st.lists(VIEWS, min_size=1, max_size=5))
def test_a_write_to_any_view_shows_in_the_others_as_it_did(tmp_path_factory, specs):
    memory, views = np.arange(128, dtype=np.uint8), []
    for dtype, part, form in specs:
        view = memory.view(dtype)
        view = view.reshape(-1, 4).T[:, part] if form == "column" else view[part]
        views.append(torch.from_numpy(view) if form == "tensor" and view.strides[0] > 0 else view)
    value = [
        Config(extra=v) if s[2] == "in an object" else v for v, s in zip(views, specs, strict=True)
    ]
    loaded = reloaded(tmp_path_factory.getbasetemp() / "views.pt", value, True)
    loaded = [getattr(each, "extra", each) for each in loaded]
    for ours, theirs in zip(loaded, views, strict=True):
        assert_same(loaded, views)
        ours += 1
        theirs += 1
    assert_same(loaded, views)


def test_views_do_not_bring_all_that_they_are_cut_from(path):
    buffer = np.arange(1_000_000.0)
    windows = [buffer[start : start + 1000] for start in range(500_000, 501_000)]
    ends = [torch.from_numpy(buffer)[:2], torch.from_numpy(buffer)[-2:]]
    table = np.arange(1_000_000.0).reshape(1000, 1000)
    apart = [*ends, table[:, 0], torch.from_numpy(table)[:, 1]]
    loaded = reloaded(path, [windows, apart, np.broadcast_to(windows[0], (9, 1000))])
    assert path.stat().st_size < 300_000
    assert_same(loaded[:2], [windows, apart])
    assert not loaded[2].flags.writeable and np.shares_memory(loaded[2], loaded[0][999])


def test_many_small_views_do_not_each_become_a_member_of_the_archive(path):
    steps = np.arange(3000.0).reshape(1000, 3)
    transitions = [Transition(steps[step], steps[step + 1]) for step in range(999)]
    loaded = reloaded(path, transitions, True)
    with zipfile.ZipFile(path) as archive:
        assert len(archive.namelist()) < 20
    assert np.array_equal(loaded, transitions)
    assert all(np.shares_memory(loaded[n].after, loaded[n + 1].before) for n in range(998))


def test_a_conjugated_view_follows_its_tensor(path):
    pairs = torch.tensor([1 + 2j, 3j])
    loaded, conjugated = reloaded(path, [pairs, pairs.conj()])
    loaded += 1j
    assert conjugated.tolist() == [1 - 3j, -4j]


def test_no_entry_of_a_file_is_unpickled_without_the_flag(path, tmp_path):
    save_checkpoint(path, None)
    content = torch.load(path, weights_only=True)
    code = pickle.dumps(Boom(str(tmp_path / "boom"))).decode("latin-1")
    for keys in ["shared"], []:
        for entry in {"pickles": (keys, [], code, code)}, {"objects": (keys, code, [])}:
            torch.save(content | entry, path)
            assert error_of(load_checkpoint, path)[0] is OmnidistError
    assert not (tmp_path / "boom").exists()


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


def test_a_script_that_a_profiler_runs_saves_its_top_level_classes(path):
    script = {"__name__": "__main__", "reloaded": reloaded, "path": path}
    exec("class Profiled: pass\nloaded = reloaded(path, Profiled(), True)", script)
    assert type(script["loaded"]) is script["Profiled"]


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
