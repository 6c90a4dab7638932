"""Checkpoints among other writers, interrupts, damage and a lack of memory."""

import contextlib
import os
import resource
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from omnidist import OmnidistError, get_rank, load_checkpoint, save_checkpoint
from omnidist.checkpoint import archive


def test_two_jobs_save_to_one_path_at_once(pools, tmp_path):
    def run(number):
        for _ in range(15):
            save_checkpoint(tmp_path / "c.pt", torch.full((200_000,), number), local=number)
            shared, local = load_checkpoint(tmp_path / "c.pt")
            assert (shared == local).all()

    both = pools(2, "shm"), pools(2, "gloo")
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda pool, number: pool.run(run, number), both, (1, 2)))
    assert os.listdir(tmp_path) == ["c.pt"]


def at_each_moment_of_writing(action):
    """Return a `sys.setprofile` hook that calls `action` during `archive.write`.

    It does so wherever Python could run a signal handler: as a function begins, and after a C call.
    """
    is_writing = False

    def profile(frame, event, argument):
        nonlocal is_writing
        if frame.f_code is archive.write.__code__ and event in ("call", "return"):
            is_writing = event == "call"
        is_closing = frame.f_code.co_name == "<genexpr>"  # Its finaliser looks like a call.
        if is_writing and event in ("call", "c_return") and not is_closing:
            action(frame, event)

    return profile


@pytest.mark.slow
def test_an_interrupt_at_any_moment_of_writing_propagates_and_leaves_a_whole_file(pools, tmp_path):
    def save(number, action):
        sys.setprofile(at_each_moment_of_writing(action))
        try:
            save_checkpoint(tmp_path / "c.pt", torch.full((3,), number), local=number)
        finally:
            sys.setprofile(None)

    def run():
        moments, outcomes, on_disk = [], set(), 0

        def record_moment(frame, event):
            """Record this moment, and interrupt the save if it is the target.

            A place in the code counts as one moment however often it runs, except that each of
            torch's writes to the file is a moment of its own.
            """
            caller = frame.f_back
            place = frame.f_code, frame.f_lasti, event, caller.f_code, caller.f_lasti
            moments.append((place, seen[place] if frame.f_code.co_name == "write" else 0))
            seen[place] += 1
            if moments[-1] == target:
                raise KeyboardInterrupt

        for _ in range(2):  # The first save also imports, and finds no earlier file.
            moments, seen, target = [], Counter(), None
            save(0, record_moment)
        ours = ("omnidist", "serialization.py")
        chosen = [each for each in moments if any(name in each[0][0].co_filename for name in ours)]
        for number, target in enumerate(dict.fromkeys(chosen), 1):  # noqa: B007
            seen.clear()
            with pytest.raises(KeyboardInterrupt):
                save(number, record_moment)
            shared, local = load_checkpoint(tmp_path / "c.pt")
            assert local in (on_disk, number) and shared.tolist() == [local] * 3
            assert os.listdir(tmp_path) == ["c.pt"]
            outcomes.add(local == number)
            on_disk = local
        return outcomes

    assert pools(1, "shm").run(run) == [{False, True}]


def test_a_tensor_that_changes_while_it_is_written_does_not_spoil_the_file(tmp_path):
    path, tensor = tmp_path / "c.pt", torch.zeros(100_000)
    save_checkpoint(path, "earlier")
    sys.setprofile(at_each_moment_of_writing(lambda *_: tensor[0].add_(1)))  # as a learner might
    try:
        with pytest.raises(OmnidistError, match="changes a tensor during the save"):
            save_checkpoint(path, tensor)
    finally:
        sys.setprofile(None)
    assert load_checkpoint(path) == ("earlier", None) and os.listdir(tmp_path) == ["c.pt"]


@contextlib.contextmanager
def spare_memory(length):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + length, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.slow
def test_a_lack_of_memory_is_named_on_all_ranks_and_loses_nothing(pools, tmp_path):
    def short_of_memory(rank, function, *arguments):
        with (
            spare_memory(20 << 20) if get_rank() == rank else contextlib.nullcontext(),
            pytest.raises(OmnidistError) as caught,
        ):
            function(tmp_path / "c.pt", *arguments)
        return str(caught.value).partition("c.pt: ")[2]

    def run():
        large = torch.ones(70 << 20, dtype=torch.uint8)  # more than malloc keeps in reserve
        save_checkpoint(tmp_path / "c.pt", large)
        said = [short_of_memory(rank, load_checkpoint) for rank in (0, 1)]
        said.append(short_of_memory(0, save_checkpoint, large[1:]))
        said.append(short_of_memory(1, save_checkpoint, None, large))
        said.append(short_of_memory(0, save_checkpoint, None, large if get_rank() else None))
        assert torch.equal(load_checkpoint(tmp_path / "c.pt")[0], large)
        return said

    first, second = "memory ran out", "on rank 1, memory ran out"
    assert pools(2, "shm").run(run) == [[first, second, first, second, first]] * 2
