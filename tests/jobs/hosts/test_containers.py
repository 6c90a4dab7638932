"""Ranks of one host that cannot see each other in /proc, and the socket that still joins them."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from omnidist.system import shared_files
from omnidist.system.shared_files import FileRequest, FileServer, SharedFile
from support.launchers import MPICH, needs_mpich

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

OWN_USERS = ["unshare", "--user", "--map-root-user"]
OWN_PIDS = [*OWN_USERS, "--pid", "--fork", "--mount-proc"]
# Without `gid`, root's group would be exempt from hidepid. The mount is private to the job.
HIDE = 'mount -t proc -o hidepid=2,gid=54321 proc /proc && exec "$@"'
HIDEPID = ["unshare", "--mount", "sh", "-c", HIDE, "sh"]


def require(*command):
    if not shutil.which("unshare") or subprocess.run([*command, "true"], timeout=30).returncode:
        pytest.skip("no right to make these namespaces")


HIDDEN = """
    def transport():
        return omnidist.runtime.group.current_communicator().transport.name
    fork(2)
    places = all_gather_object([os.getpid(), os.readlink("/proc/self/ns/user"), sys.argv])
    pid, users, arguments = places[1 - get_rank()]
    assert users != os.readlink("/proc/self/ns/user") and arguments == sys.argv
    assert pid == os.getpid() or not os.path.exists(f"/proc/{pid}")
    time.sleep(0.7 * get_rank())  # Rank 0 checks several times whether rank 1 is alive.
    with split(0):
        report([transport(), dist_sum(torch.ones(100_000)).unique().tolist()])
    report([transport(), local_world_size()])
    if get_rank() == 1:
        os._exit(0)
    try:
        barrier()
    except PeerLostError as error:
        report(str(error).partition(",")[0])
"""
EXPECTED = [["shm", [2]], ["shm", 2], "rank 1 has exited or died", ["shm", [2]], ["shm", 2]]


@needs_mpich
@pytest.mark.parametrize(
    ("around_job", "around_rank"), [([], OWN_PIDS), (HIDEPID, OWN_USERS)], ids=["pids", "hidepid"]
)
def test_ranks_in_separate_containers_share_memory_and_tell_slow_peers_from_dead_ones(
    jobs, around_job, around_rank
):
    require(*around_job, *around_rank)
    command = [*around_job, MPICH, "-n", 2, *around_rank, sys.executable, jobs.write(HIDDEN)]
    assert jobs.start(command, {"OMNIDIST_TIMEOUT": "60"}).finish().succeeded() == EXPECTED


@pytest.fixture
def name():
    return os.urandom(8).hex()


def test_a_file_goes_to_more_ranks_than_the_sockets_queue_holds(name):
    file = SharedFile.create("test", 4)
    with FileRequest(name, 1) as early, pytest.raises(ConnectionRefusedError):
        early.poll()
    with FileServer(name, file) as server, contextlib.ExitStack() as stack:
        with pytest.raises(OSError, match="in use"):
            FileServer(name, file)
        with FileRequest(name, 999) as abandoned:
            assert abandoned.poll() is None
        requests = [stack.enter_context(FileRequest(name, rank)) for rank in range(150)]
        assert [request.poll() for request in requests] == [None] * 150
        served = server.serve()
        copies = [request.poll() for request in requests]
        assert served < set(range(150)) == served | server.serve()
        copies = [copy or request.poll() for copy, request in zip(copies, requests, strict=True)]
    os.pwrite(file.fd, b"same", 0)
    assert {(os.pread(c.fd, 4, 0), os.get_inheritable(c.fd)) for c in copies} == {(b"same", False)}


def test_server_and_request_both_refuse_another_user(name, monkeypatch):
    with FileServer(name, SharedFile.create("test")) as server, FileRequest(name, 1) as request:
        assert request.poll() is None
        monkeypatch.setattr(shared_files, "credentials", lambda link: (1, os.geteuid() + 1, 0))
        assert server.serve() == set()
        with pytest.raises(OSError, match="withheld"):
            request.poll()
        with FileRequest(name, 2) as late, pytest.raises(PermissionError, match="another user"):
            late.poll()
