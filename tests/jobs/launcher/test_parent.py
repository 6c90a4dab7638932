"""Once its ranks have run, the parent of `fork` is not rank 0, and overwrites nothing of theirs."""

import sys

import pytest
import torch

# Each process saves the size of its job, so a file that holds 1 was written by the parent.
SAVING = """
        import atexit, contextlib, pathlib, weakref
        from omnidist.compat import ddp, spinup

        def write(name):
            torch.save({"shared": world_size()}, name)

        def save(name):
            save_checkpoint(f"{name}.checkpoint", world_size())
            master_only(write)(f"{name}.master_only")
            if is_master():
                write(f"{name}.is_master")
            if 0 in (get_rank(), everyone().rank, ddp.get_rank(), spinup.proc_id()):
                write(f"{name}.rank")
            if get_rank() != 1:
                with alone():
                    save_checkpoint(f"{name}.alone", everyone().size)
"""
GUARDS = ["checkpoint", "master_only", "is_master", "rank", "alone"]


def check_sizes(jobs, names, size):
    files = [f"{name}.{guard}" for name in names for guard in GUARDS]
    found = {file: torch.load(jobs.folder / file, weights_only=True)["shared"] for file in files}
    assert found == dict.fromkeys(files, size)


@pytest.mark.parametrize("leave", ["sys.exit()", "return"])
def test_no_clean_up_of_the_parents_overwrites_the_ranks_files(jobs, leave):
    handler = "except*" if sys.version_info >= (3, 11) else "except"
    result = jobs.run(
        SAVING
        + f"""
        class Saver:
            def __del__(self):
                save("del")
        def fit():
            try:
                with contextlib.ExitStack() as stack:
                    stack.callback(save, "stack")
                    if fork(2):
                        weakref.finalize(sys, save, "finalize")  # at exit
                        {leave}
            {handler} KeyError:
                pass
            finally:
                save("finally")
        atexit.register(save, "atexit")
        saver, watched = Saver(), set()
        weakref.finalize(watched, save, "finalize")
        try:
            fit()
            save("caller")
        finally:
            del saver, watched
        """
    )
    check_sizes(jobs, ["stack", "finally", "atexit", "finalize", "del", "caller"], 2)
    assert result.status == 0
    if leave == "return":  # The parent cannot know that it is about to end, so it warns.
        [line] = result.stderr.splitlines()
        assert "call init()" in line and jobs.line_of("save_checkpoint") in line
    else:
        assert result.stderr == ""


def test_the_parent_of_a_job_that_has_failed_saves_nothing(jobs):
    result = jobs.run(
        SAVING
        + """
        try:
            fork(2)
            save("last")
            barrier()
            os._exit(3)
        finally:
            save("last")
        """
    )
    assert result.status == 3 and "init()" not in result.stderr
    check_sizes(jobs, ["last"], 2)


def test_the_parent_is_otherwise_a_lone_process_and_init_makes_it_rank_0(jobs):
    result = jobs.run(
        SAVING
        + """
        def facts():
            seed = seed_all(5)
            return [seed, torch.rand(1).item(), local_share(7), world_size(), local_rank()]
        lone = facts()
        if not fork(2):
            save("model")
            sys.exit()
        assert facts() == lone and dist_sum(3) == 3 and split(0).ranks == (0,)
        assert load_checkpoint("model.checkpoint")[0] == 2
        assert "init()" not in pathlib.Path("/proc/self/fd/2").read_text()
        assert (get_rank(), is_master()) == (-1, False)  # A collective does not call init().
        init()
        assert (get_rank(), is_master()) == (0, True)
        save("model")
        """
    )
    assert result.status == 0 and result.stderr.count("call init()") == 1, result.stderr
    check_sizes(jobs, ["model"], 1)
