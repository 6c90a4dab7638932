"""`run_dir` and `master_only`. test_log_dir.py covers restarts and other launchers."""

import copy
import errno
import inspect
import os
import pickle
import re
import time
from pathlib import Path
from unittest import mock

import pytest

import omnidist
from omnidist import alone, barrier, dist_sum, get_rank, master_only, run_dir, split
from omnidist.cluster.run_id import new_run_id
from omnidist.launcher.logs import check_log_dir
from omnidist.runtime.process import process

RUN_ID = r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_[\da-f]{8}"


def test_every_rank_gets_the_same_folder_and_each_call_a_new_one(pool, tmp_path):
    def run():
        base = tmp_path / "runs"
        folders = [run_dir(base), run_dir(str(base)), run_dir(base, "a/b"), run_dir(base, "a/b")]
        assert all(folder.is_dir() for folder in folders)
        return folders

    first, *others = pool.run(run)
    assert others == [first] * (pool.size - 1)
    assert first[0] != first[1] and first[2] == first[3] == tmp_path / "runs/a/b"
    assert all(re.fullmatch(rf"{RUN_ID}(_\d+)?", folder.name) for folder in first[:2])
    assert len(os.listdir(tmp_path / "runs")) == 3


def test_a_tilde_is_the_home_folder_as_it_is_for_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with alone():
        assert run_dir("~/runs", "~") == check_log_dir("~/runs/~") == tmp_path / "home/runs/~"


def test_teams_get_folders_of_their_own(four, tmp_path):
    def run():
        rank, folders = get_rank(), [run_dir(tmp_path)]
        for color, key in (rank // 2, 0), (rank // 2, -rank), (rank % 2, 0), (0, -rank):
            with split(color, key):
                folders.append(run_dir(tmp_path))
        for _ in range(2):
            with alone():
                folders.append(run_dir(tmp_path))
        return folders

    by_call = list(zip(*four.run(run), strict=True))
    patterns = [[folders.index(folder) for folder in folders] for folders in by_call]
    halves, each = [0, 0, 2, 2], [0, 1, 2, 3]
    assert patterns == [[0] * 4, halves, halves, [0, 1, 0, 1], [0] * 4, each, each]
    assert len(os.listdir(tmp_path)) == 1 + 2 + 2 + 2 + 1 + 4 + 4
    assert "_ranks2-3" in by_call[1][3].name and "_ranks1+3" in by_call[3][3].name


def test_jobs_of_the_same_second_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "2030-01-01_00-00-00")
    for _ in range(2):
        monkeypatch.setattr(process, "run_id", new_run_id())
        assert re.fullmatch(RUN_ID, run_dir(tmp_path).name)
    assert len(os.listdir(tmp_path)) == 2


def test_ranks_that_differ_in_start_and_directory_get_one_folder(pair, tmp_path):
    def run():
        own, before = tmp_path / str(get_rank()), os.getcwd()
        own.mkdir()
        os.chdir(own)
        try:
            run_id = f"2030-01-01_00-00-0{1 - get_rank()}_00000000"
            with mock.patch.dict(os.environ, _OMNIDIST_RUN_ID=run_id):
                return run_dir()
        finally:
            os.chdir(before)

    assert pair.run(run) == [tmp_path / "0/runs/2030-01-01_00-00-00_00000000"] * 2
    assert os.listdir(tmp_path / "1") == []


def test_each_rank_makes_the_folder_and_ones_failure_is_everyones(pair, tmp_path):
    def run():
        full = OSError(errno.ENOSPC, "No space left on device", "there")
        disk = mock.patch.object(Path, "mkdir", side_effect=[full if get_rank() else None])
        with disk, pytest.raises(OSError, match="make the folder on rank 1: No space") as caught:
            run_dir(tmp_path)
        assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, "there")
        with pytest.raises(NotADirectoryError, match="on ranks 0-1"):
            run_dir(tmp_path / "file")
        with pytest.raises(omnidist.MismatchError, match=r"(?s)name='0'.*name='1'"):
            run_dir(tmp_path, str(get_rank()))
        return dist_sum(1).item()

    (tmp_path / "file").touch()
    assert pair.run(run) == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"base": None}, TypeError),
        ({"base": b"runs"}, TypeError),
        ({"base": ""}, ValueError),
        ({"name": 3}, TypeError),
        *(({"name": name}, ValueError) for name in ("", ".", "a/../..", "a\0")),
    ],
)
def test_bad_arguments(arguments, error, tmp_path):
    with alone(), pytest.raises(error, match=f"{next(iter(arguments))} must"):
        run_dir(**{"base": tmp_path} | arguments)
    with alone(), pytest.raises(ValueError, match="inside base"):
        run_dir(tmp_path / "runs", tmp_path / "elsewhere")
    assert os.listdir(tmp_path) == []


def test_master_only_asks_the_current_group_at_each_call(pool):
    def run():
        @master_only
        def make(value, *, times=1):
            """Words."""
            return [value] * times

        assert (make.__name__, make.__doc__) == ("make", "Words.")
        assert list(inspect.signature(make).parameters) == ["value", "times"]
        with alone():
            assert make(1, times=2) == [1, 1]
        with split(0, key=-get_rank()):
            last = bool(make(1))
        return bool(make(1)), last

    assert pool.run(run) == [(rank == 0, rank == pool.size - 1) for rank in range(pool.size)]


def test_the_placeholder_of_master_only_accepts_anything_but_iteration(pools):
    def run():
        inert = master_only(dict)()
        if get_rank() == 1:
            assert not inert and not inert.a.b(1, self=2)[3:4]._c and "dict" in repr(inert)
            inert.step = inert["step"] = 1
            inert.step += 1
            del inert.step, inert["step"]
            assert inert.step is inert
            with pytest.raises(KeyError), inert as entered:
                assert entered is inert
                raise KeyError
            for iterate in list, next, (lambda it: 1 in it), (lambda it: [*it.items()]):
                with pytest.raises(TypeError, match=r"master_only\(dict\) made nothing"):
                    iterate(inert)
            for twin in copy.deepcopy(inert), pickle.loads(pickle.dumps(inert)):
                assert repr(twin) == repr(inert)
            assert inspect.unwrap(inert) is inert
        barrier()

    pools(2, "shm").run(run)
    with pytest.raises(TypeError, match="takes the class or function"):
        master_only({})
