"""Leaving torch's groups. Destroying NCCL's is collective, so a rank does it only if all will."""

import pytest
import torch

import omnidist
from omnidist.runtime.group import current_communicator
from omnidist.transport.collective.nccl import Nccl


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ("barrier()", (0, ["destroyed"] * 2)),
        ("sys.exit(1) if get_rank() else time.sleep(300)", (1, [])),
    ],
    ids=["together", "one fails"],
)
def test_at_exit_nccl_is_destroyed_only_if_no_rank_has_failed(jobs, end, expected):
    result = jobs.run(
        f"""
        from omnidist.transport.collective.nccl import Nccl
        if fork(2):
            sys.exit()
        nccl = Nccl(get_device(), object, lambda engine: report("destroyed"))
        nccl._group = object()
        omnidist.runtime.group.current_communicator().nccl = nccl
        {end}
        """
    )
    assert (result.status, result.reports) == expected


def test_shutdown_does_not_destroy_nccl_while_an_exception_propagates(pools):
    def leave():
        destroyed = []
        current_communicator().nccl = nccl = Nccl(torch.device("cpu"), object, destroyed.append)
        nccl._group = object()
        with pytest.raises(ValueError):
            try:
                raise ValueError
            finally:
                omnidist.shutdown()
        torch.distributed.destroy_process_group()  # The pool's own is gloo's.
        return destroyed

    assert pools(2, "shm").run(leave) == [[], []]


def test_python_outlasts_a_thread_of_gloos_that_drops_a_tensor(jobs):
    """Dropping a tensor takes the GIL, which aborts the process if Python is finalising."""
    result = jobs.run(
        """
        import threading
        if fork(2):
            sys.exit()
        kept = torch.distributed.group.WORLD  # as by a model
        is_dropping = threading.Event()
        class Slow:
            def __del__(self):
                is_dropping.set()
                time.sleep(0.3)
                report(threading.current_thread() is threading.main_thread())
        tensor = torch.ones(1)
        if get_rank() == 1:
            tensor.slow = Slow()
            omnidist.runtime.leaving._RELEASE_SECONDS = 2  # No real tensor is that slow.
            torch.distributed.all_reduce(tensor, async_op=True)
            del tensor
            barrier()
            is_dropping.wait()
        else:
            barrier()
            torch.distributed.all_reduce(tensor)
        """
    )
    assert result.succeeded() == [False]
