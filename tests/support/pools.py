"""Fixtures that run a test on pools of several sizes and transports."""

import os

import pytest

import omnidist
from omnidist.runtime.group import current_communicator
from omnidist.runtime.process import process
from omnidist.system import shared_files


class ThisProcess:
    """A lone process, with the interface of a pool."""

    size = 1

    def run(self, fn, /, *args, **kwargs):
        return [fn(*args, **kwargs)]


def use_transport(name):
    """On a pool's rank, join the job and return the name of the transport in use.

    For "shm+gloo" (hierarchical), the even ranks act as one host and the odd ranks as another.
    """
    if name == "shm+gloo" and current_communicator().transport.name != name:
        os.environ["GROUP_RANK"] = str(omnidist.get_rank() % 2)
        shared_files.is_supported = lambda: False  # Between hosts, the store is torch's.
        omnidist.shutdown()
        process.joined_as = None
    omnidist.init()
    return current_communicator().transport.name


def pool_fixture(*shapes):
    @pytest.fixture(params=shapes, ids=lambda shape: "{1}-{0}".format(*shape))
    def fixture(request, pools):
        return ThisProcess() if request.param[1] == "lone" else pools(*request.param)

    return fixture
