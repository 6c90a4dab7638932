"""An object that a checkpoint holds twice is stored and loaded once, and views stay views."""

import collections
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

from omnidist import OmnidistError, load_checkpoint, save_checkpoint
from support.checkpoints import (
    Boom,
    Config,
    assert_same,
    error_of,
    saving,
)

Transition = collections.namedtuple("Transition", "before after")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "c.pt"


def reloaded(path, value, allow_pickle=False):
    save_checkpoint(path, value, allow_pickle=allow_pickle)
    return load_checkpoint(path, allow_pickle=allow_pickle)[0]


@pytest.mark.slow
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


def test_no_entry_of_a_file_is_unpickled_without_allow_pickle(path, tmp_path):
    save_checkpoint(path, None)
    content = torch.load(path, weights_only=True)
    code = pickle.dumps(Boom(str(tmp_path / "boom"))).decode("latin-1")
    for keys in ["shared"], []:
        for entry in {"pickles": (keys, [], code, code)}, {"objects": (keys, code, [])}:
            torch.save(content | entry, path)
            assert error_of(load_checkpoint, path)[0] is OmnidistError
    assert not (tmp_path / "boom").exists()


def test_a_script_that_a_profiler_runs_saves_its_top_level_classes(path):
    script = {"__name__": "__main__", "reloaded": reloaded, "path": path}
    exec("class Profiled: pass\nloaded = reloaded(path, Profiled(), True)", script)
    assert type(script["loaded"]) is script["Profiled"]


@pytest.mark.parametrize("allow_pickle", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "m8[s]", "M8[s]"])
def test_keys_that_are_distinct_nans_all_keep_their_items(path, dtype, allow_pickle):
    keys = list(np.array(["NaT" if dtype[0] in "mM" else "nan"] * 3, dtype))
    dicts = [
        {key: n for n, key in enumerate(keys)},
        {(key, "state"): n for n, key in enumerate(keys)},
        collections.Counter({key: n for n, key in enumerate(keys)}),
    ]
    loaded, *_ = reloaded(path, [dicts, *[Config()] * allow_pickle], allow_pickle)
    assert [list(each.values()) for each in loaded] == [[0, 1, 2]] * 3
    assert [(key.dtype, key.tobytes()) for key in loaded[0]] == [(dtype, keys[0].tobytes())] * 3
