"""Destroying NCCL's groups is collective, so a rank does it only if all will."""

import pytest
import torch

import omnidist
from omnidist.transport.nccl import Nccl
from omnidist.world.group import current_communicator


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ("barrier()", (0, ["destroyed"] * 2)),
        ("sys.exit(1) if get_rank() else time.sleep(300)", (1, [])),
    ],
    ids=["together", "one fails"],
)
def test_at_exit(jobs, end, expected):
    result = jobs.run(
        f"""
        from omnidist.transport.nccl import Nccl
        if fork(2):
            sys.exit()
        nccl = Nccl(get_device(), object, lambda engine: report("destroyed"))
        nccl._connected()
        omnidist.world.group.current_communicator().nccl = nccl
        {end}
        """
    )
    assert (result.status, result.reports) == expected


def test_in_finally(pools):
    def leave():
        destroyed = []
        current_communicator().nccl = nccl = Nccl(torch.device("cpu"), object, destroyed.append)
        nccl._connected()
        with pytest.raises(ValueError):
            try:
                raise ValueError
            finally:
                omnidist.shutdown()
        torch.distributed.destroy_process_group()  # The pool's own is gloo's.
        return destroyed

    assert pools(2, "shm").run(leave) == [[], []]
