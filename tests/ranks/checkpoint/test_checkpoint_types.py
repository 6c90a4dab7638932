"""The types that a checkpoint holds: those of configs, pickled objects, and their format."""

import collections
import enum
import os
import threading
from argparse import Namespace
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from omnidist import OmnidistError, get_rank, load_checkpoint, save_checkpoint, seed_all
from support.checkpoints import (
    VERSION_1,
    Algorithm,
    Boom,
    Config,
    assert_same,
    draws,
    error_of,
    every_kind,
    loading,
    saving,
    the_same,
    version_of,
    with_storage_of,
)

VERSION_2 = VERSION_1.with_name("checkpoint_v2.pt")
BIT_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"


def used_generator(name):
    generator = np.random.Generator(getattr(np.random, name)(7))
    generator.integers(9, dtype=np.uint32)  # leaves half of a 64-bit word buffered
    return generator


def new_kinds():
    """Return part of the `shared` value of checkpoint_v2.pt. Never change it or the file."""
    return {
        "paths": [Path("runs/é"), Path(), PurePosixPath("/a"), PureWindowsPath(r"C:\a\b")],
        "args": Namespace(out=Path("x"), inner=SimpleNamespace(sizes=(1, 2)), **{"a-b": None}),
        "by path": {Path("a"): 1, (PurePosixPath("b"),): {Path("c")}},
        "defaults": [
            collections.defaultdict(factory, {1: [Namespace()]})
            for factory in (list, int, dict, collections.deque, None)
        ],
        "generators": [used_generator(name) for name in BIT_GENERATORS],
        "version": TorchVersion("2.4.1+cpu"),
    }


def pickled_kinds():
    """Return the pickled part of checkpoint_v2.pt. It uses only classes that will always exist."""
    counts = collections.UserList([torch.arange(3), range(2)])
    return {"counts": counts, "class": collections.UserDict, range(1): slice(1, None)}


def test_paths_namespaces_and_generators_load_without_pickle(pair, tmp_path):
    def run():
        local = SimpleNamespace(rank=get_rank(), kinds=new_kinds(), version=torch.__version__)
        save_checkpoint(tmp_path / "c.pt", new_kinds(), local)
        assert_same(load_checkpoint(tmp_path / "c.pt"), (new_kinds(), local))

    pair.run(run)


def test_a_file_of_format_version_2_loads_whole(pair):
    def run():
        local = {"rank": get_rank(), "path": Path("p"), "range": range(get_rank())}
        assert_same(loading(VERSION_2), (new_kinds() | pickled_kinds(), local))
        return np.random.random_sample()

    assert version_of(VERSION_2) == 2
    # Each rank had seeded NumPy with 100 + its rank.
    assert pair.run(run) == [np.random.RandomState(seed).random_sample() for seed in (100, 101)]


def test_plain_torch_finds_the_same_trees_as_in_the_earlier_formats(tmp_path):
    path = tmp_path / "c.pt"
    saving(path, every_kind(), every_kind())
    new, old = (torch.load(each, weights_only=True) for each in (path, VERSION_1))
    assert list(new) == list(old) and new["version"] == 3
    assert_same(new["shared"], old["shared"])
    saving(path, new_kinds() | pickled_kinds())
    new, old = (torch.load(each, weights_only=True) for each in (path, VERSION_2))
    assert_same(*({key: each["shared"][key] for key in new_kinds()} for each in (new, old)))


@pytest.mark.parametrize("name", BIT_GENERATORS)
def test_a_loaded_generator_continues_its_numbers_and_its_spawned_seeds(tmp_path, name):
    def future(generator):
        children = generator.bit_generator._seed_seq.spawn(2)
        numbers = generator.integers(2**32, size=700, dtype=np.uint32).tolist()
        return numbers, [child.generate_state(2).tolist() for child in children]

    generator, unseeded = used_generator(name), np.random.Generator(np.random.Philox(key=5))
    future(generator)
    save_checkpoint(tmp_path / "c.pt", [generator, {generator: "as a key"}, unseeded])
    loaded, again, keyed = load_checkpoint(tmp_path / "c.pt")[0]
    assert future(loaded) == future(generator) and loaded in again
    assert keyed.random() == unseeded.random()
    for seed in None, np.int8(3), range(3), np.array([2**63, 1], np.uint64), [2**70, 1]:
        generator = np.random.Generator(getattr(np.random, name)(seed))
        save_checkpoint(tmp_path / "c.pt", generator)
        assert future(load_checkpoint(tmp_path / "c.pt")[0]) == future(generator)


def test_other_classes_need_allow_pickle_to_save_and_to_load(pair, tmp_path):
    path = tmp_path / "c.pt"

    def run():
        shared = {"args": Namespace(config=Config()), Algorithm.SAC: {Algorithm.PPO}}
        local = [Config(extra=get_rank())]
        errors = [error_of(save_checkpoint, path, shared)]
        saving(path, shared, local)
        errors.append(error_of(load_checkpoint, path))
        assert loading(path) == (shared, local)
        return errors

    (kind, unsaved), (other_kind, unloaded) = the_same(pair.run(run))
    assert kind is TypeError and "shared['args'].config" in unsaved and "asdict" in unsaved
    assert other_kind is OmnidistError and "shared['args'].config and 2 more" in unloaded
    assert "allow_pickle=True" in unsaved and "allow_pickle=True" in unloaded


def test_a_refused_load_runs_no_code_and_changes_no_random_state(pair, tmp_path):
    path, boom = tmp_path / "c.pt", tmp_path / "boom"

    def run():
        saving(path, 1, Boom(str(boom)) if get_rank() else None)
        seed_all(3)
        expected = draws()
        seed_all(3)
        error = error_of(load_checkpoint, path)
        assert draws() == expected
        with pytest.raises(TypeError, match="True or False"):
            load_checkpoint(path, allow_pickle="false")
        return error

    assert "on rank 1, it needs allow_pickle=True, for local." in the_same(pair.run(run))[1]
    assert not boom.exists()


def test_a_file_cannot_name_a_function_of_its_own_choice(tmp_path):
    save_checkpoint(tmp_path / "c.pt", Path())
    content = torch.load(tmp_path / "c.pt", weights_only=True)
    states = '{"state": {"bit_generator": "seed"}, "seeds": null}'
    for tree in ("defaultdict", "exit", {}), ("generator", 0, states), ("object", 0):
        torch.save(content | {"shared": tree}, tmp_path / "c.pt")
        assert error_of(load_checkpoint, tmp_path / "c.pt")[0] is OmnidistError


def test_pickled_objects_keep_what_they_share(tmp_path):
    network = torch.nn.Linear(2, 2)
    network.weight.note = [network.weight, "decayed"]
    config = Config(extra=torch.zeros(1_000_000)[:2])
    arrays = [np.array([None, "a"]), np.ones(2, ml_dtypes.bfloat16)]
    shared = [network, torch.optim.SGD(network.parameters()), config, config, arrays]
    saving(tmp_path / "c.pt", [*shared, collections.defaultdict(Config)])
    copy, optimizer, first, second, loaded, configs = loading(tmp_path / "c.pt")[0]
    assert_same(copy.weight, network.weight)
    assert optimizer.param_groups[0]["params"][0] is copy.weight is copy.weight.note[0]
    assert first is second and first.extra.tolist() == [0, 0] and configs[0] == Config()
    assert_same(loaded, arrays)
    assert (tmp_path / "c.pt").stat().st_size < 100_000


def test_what_does_not_pickle_or_unpickle_is_named_by_its_key(tmp_path, monkeypatch):
    class Local:
        pass

    path = tmp_path / "c.pt"
    saving(path, {"a": [Config()]})
    twins = [collections.namedtuple("Twin", each, module="__main__") for each in ("a b", "b a")]
    for value, text in [
        (twins[0](1, 2), "another class named Twin"),
        (Config(extra=threading.Lock()), "lock"),
        (Local(), "Local"),
        (collections.defaultdict(lambda: 0), "lambda"),
        (Config(extra=with_storage_of(0, torch.ones(3))), "freed"),
    ]:
        kind, message = error_of(saving, path, {"fine": Config(), "b": SimpleNamespace(c=value)})
        assert kind is TypeError and "shared['b'].c" in message and text in message
    assert loading(path) == ({"a": [Config()]}, None) and os.listdir(tmp_path) == ["c.pt"]
    monkeypatch.delattr(f"{Config.__module__}.Config")
    kind, message = error_of(loading, path)
    assert kind is OmnidistError and "shared['a'][0]" in message and "Config" in message


def test_a_scripts_classes_come_back_in_ranks_that_have_only_copies_of_them(pools, tmp_path):
    """The ranks of `launch` are in this position: they get the script's classes by value."""
    mode = enum.Enum("Mode", "TRAIN TEST", module="__main__")
    settings = type("Settings", (SimpleNamespace,), {"__module__": "__main__"})

    def save():
        saving(tmp_path / "c.pt", settings(mode=mode.TEST))

    def load():
        loaded = loading(tmp_path / "c.pt")[0]
        assert type(loaded) is settings and loaded.mode is mode.TEST

    pools(2, "shm").run(save)
    pools(2, "gloo").run(load)


def test_the_advice_fits_a_class_and_the_other_generators(tmp_path):
    for value, text in [
        (torch.nn.Tanh, "the class Tanh. Save its name"),
        (torch.Generator(), "a torch Generator. Save its .get_state()"),
        (np.random.RandomState(), "a numpy RandomState. Save its .get_state()"),
    ]:
        assert text in error_of(save_checkpoint, tmp_path / "c.pt", value)[1]


def test_a_hydra_config_is_refused_with_advice_that_works(tmp_path):
    configs = pytest.importorskip("omegaconf").OmegaConf
    config, path = configs.create({"lr": 0.1, "critic": {"lr": "${lr}"}}), tmp_path / "c.pt"
    configs.set_struct(config, True)
    message = error_of(save_checkpoint, path, {"config": config})[1]
    assert (
        "shared['config']" in message and "OmegaConf.to_container(config, resolve=True)" in message
    )
    save_checkpoint(path, configs.to_container(config, resolve=True))
    assert configs.create(load_checkpoint(path)[0]) == config
    saving(path, config)
    assert loading(path)[0].critic.lr == 0.1
