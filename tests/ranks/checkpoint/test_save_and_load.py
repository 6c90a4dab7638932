"""Saving and loading on several ranks: what comes back, and that an error reaches all ranks."""

import contextlib
import os
import random
import resource
import warnings

import numpy as np
import torch

import omnidist
from omnidist import OmnidistError, get_rank, load_checkpoint, save_checkpoint, seed_all
from support.checkpoints import (
    VERSION_1,
    Boom,
    assert_same,
    draws,
    error_of,
    every_kind,
    the_same,
)


def warnings_of(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments)
    assert all(each.filename == __file__ for each in caught)
    return result, [str(each.message) for each in caught]


def test_everything_comes_back_though_only_rank_0_sees_the_file(pool, tmp_path):
    def run():
        rank = get_rank()
        path = tmp_path / "new" / f"folder of {rank}" / "[c].pt"
        nothing, said = warnings_of(load_checkpoint, path)
        assert nothing is None
        seed_all(5)
        draws()  # leaves a spare Gaussian in each generator
        local = {"rank": rank, "replay": np.full(1_500_000 * rank, rank, np.uint8)}
        shared = every_kind() if rank == 0 else lambda: "unused"
        said += warnings_of(save_checkpoint, path, shared, local)[1]
        expected = draws()
        seed_all(6)
        loaded, more = warnings_of(load_checkpoint, str(path))
        assert_same(loaded, (every_kind(), local))
        assert draws() == expected
        said = ["`local=`" in text and "folder of 1" in text for text in said + more]
        assert said == [True] * 3 * (rank == 0 and omnidist.world_size() > 1)

    pool.run(run)
    assert [path.name for path in tmp_path.rglob("*")] == ["new", "folder of 0", "[c].pt"]


def test_one_path_spelt_in_two_ways_gives_no_warning(pair, tmp_path):
    def run():
        path = f"{tmp_path}/./c.pt" if get_rank() else tmp_path / "c.pt"
        return warnings_of(save_checkpoint, path, 1)[1], warnings_of(load_checkpoint, path)

    assert pair.run(run) == [([], ((1, None), []))] * 2


def test_a_file_of_format_version_1_still_loads(pair):
    def run():
        assert_same(load_checkpoint(VERSION_1), (every_kind(), {"rank": get_rank()}))
        return random.random(), np.random.random_sample(), torch.initial_seed()

    # Each rank had seeded its three generators with 100 + its rank.
    assert pair.run(run) == [
        (random.Random(seed).random(), np.random.RandomState(seed).random_sample(), seed)
        for seed in (100, 101)
    ]


def test_another_world_size_gets_the_shared_value_new_seeds_and_a_warning(pools, tmp_path):
    def save():
        seed_all(0)
        save_checkpoint(tmp_path / "c.pt", every_kind(), "mine")
        return draws()

    def load():
        seed_all(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_same(load_checkpoint(tmp_path / "c.pt"), (every_kind(), None))
        said = [f"size 2, and is loaded at {omnidist.world_size()}" in str(w) for w in caught]
        assert said == ([True] if get_rank() == 0 else [])
        return draws()

    before = pools(2, "shm").run(save)
    after = pools(3, "gloo").run(load)
    assert after == pools(3, "shm").run(load)
    numbers = [number for each in [*before, *after, load()] for number in each]
    assert len(set(numbers)) == len(numbers)


def test_one_ranks_bad_value_raises_on_all(several, tmp_path):
    def run():
        local = {"env": object() if get_rank() == 1 else None}
        return error_of(save_checkpoint, tmp_path / "c.pt", 1, local)

    kind, message = the_same(several.run(run))
    assert kind is TypeError and "on rank 1, local['env']" in message
    assert os.listdir(tmp_path) == []


@contextlib.contextmanager
def files_of_at_most(length):
    """Limit the size of files, so that a write fails partway as on a full disk, even for root."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (length, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_raises_on_all_and_keeps_the_earlier_file(pool, tmp_path):
    path = tmp_path / "c.pt"
    os.mkfifo(tmp_path / "pipe")

    def run():
        save_checkpoint(path, torch.zeros(500_000))
        errors = []
        for room in (1_000_000, path.stat().st_size - 1):
            with files_of_at_most(room):
                errors.append(error_of(save_checkpoint, path, torch.ones(500_000)))
        for target in (path / "c.pt", tmp_path, tmp_path / "pipe"):
            errors.append(error_of(save_checkpoint, target, 1))
        assert not load_checkpoint(path)[0].any()
        return errors

    causes = ["File too large", "File too large", "Not a directory", "a folder", "not a regular"]
    for (kind, message), cause in zip(the_same(pool.run(run)), causes, strict=True):
        assert kind is OmnidistError and cause in message and str(tmp_path) in message
    assert sorted(os.listdir(tmp_path)) == ["c.pt", "pipe"]


def test_a_file_that_cannot_be_used_raises_on_all(pool, tmp_path):
    save_checkpoint(tmp_path / "good", torch.ones(100_000))
    good = (tmp_path / "good").read_bytes()
    middle = len(good) // 2
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("step,return\n")
    (tmp_path / "half").write_bytes(good[:middle])
    (tmp_path / "nearly").write_bytes(good[:-1])
    (tmp_path / "flipped").write_bytes(good[:middle] + b"\x55" + good[middle + 1 :])
    (tmp_path / "link").symlink_to("unmounted/c.pt")
    (tmp_path / "scratch").symlink_to("unmounted")
    at = good.rindex(b"archive/data/0") - 8  # the member's attributes, in the zip's directory
    (tmp_path / "marked").write_bytes(good[:at] + bytes([good[at] ^ 0x10]) + good[at + 1 :])
    content = torch.load(tmp_path / "good", weights_only=True)
    torch.save(content | {"version": 4}, tmp_path / "newer")
    torch.save(content | {"shared": Boom(str(tmp_path / "boom"))}, tmp_path / "code")
    torch.save({"weight": torch.ones(1)}, tmp_path / "foreign")
    causes = dict.fromkeys(["empty", "text", "half", "nearly", "flipped"], "truncated or damaged")
    causes |= dict.fromkeys(["foreign", "code"], "not written by save_checkpoint")
    causes |= {"newer": "version 4", "link": "does not exist", ".": "a folder"}
    causes |= {"good/c.pt": "Not a directory", "marked": "marked as a folder"}
    causes |= dict.fromkeys(["scratch/c.pt", "scratch/run/c.pt"], "scratch is a link to unmounted")

    errors = pool.run(lambda: [error_of(load_checkpoint, tmp_path / name) for name in causes])
    for (kind, message), (name, cause) in zip(the_same(errors), causes.items(), strict=True):
        assert kind is OmnidistError and cause in message and str(tmp_path / name) in message
    assert not (tmp_path / "boom").exists()
