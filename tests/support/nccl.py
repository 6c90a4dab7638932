"""A mock of NCCL, made of gloo and the CPU, and a check of whether a call uses NCCL."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from omnidist.arrays import fastpath
from omnidist.runtime.group import current_communicator
from omnidist.transport.collective.nccl import SHORTEST_BYTES, Nccl

LONG = SHORTEST_BYTES  # a length in elements that is enough for NCCL in any dtype


def install_mock_nccl():
    cpu, group = torch.device("cpu"), dist.new_group(backend="gloo")
    nccl = Nccl(cpu, lambda: group._get_backend(cpu), lambda _: dist.destroy_process_group(group))
    current_communicator().nccl = nccl
    # The fast path skips tensors on a GPU, but it would take the mock's CPU tensors.
    mock.patch.object(fastpath, "try_collective", None).start()


def remove_mock_nccl():
    group = current_communicator()
    if group.nccl:
        group.nccl.close(clean=True)
    group.nccl = None
    mock.patch.stopall()


@contextlib.contextmanager
def on_nccl(expected):
    """Check whether the calls inside use NCCL. Ranks that share a GPU never do."""
    nccl = current_communicator().nccl
    if not nccl:
        yield
        return
    with mock.patch.object(nccl, "_connected", wraps=nccl._connected) as connected:
        yield
    assert connected.called == expected
