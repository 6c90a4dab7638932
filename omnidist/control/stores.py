"""Opens the key-value store at which a job's ranks meet: a file on one host, else a TCP store."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from omnidist.cluster import process_tree
from omnidist.cluster.placement import Placement
from omnidist.control.network import LOOPBACK, is_loopback
from omnidist.control.rendezvous import JoinDeadline, has_served_a_job, never_joined_error
from omnidist.errors import LaunchError, name_ranks
from omnidist.system import processes
from omnidist.system.settings import Settings
from omnidist.system.shared_files import FileRequest, FileServer, SharedFile
from omnidist.system.threads import in_background
from omnidist.transport.collective.gloo import LONGEST_WAIT

# With libuv, torch 2.4 cannot take a listening socket, and builds for Windows may lack libuv. From
# torch 2.16 on libuv is the only backend, and `use_libuv=False` causes a warning.
_AVOID_LIBUV: dict[str, Any] = {"use_libuv": False} if torch.__version__ < "2.16.0.dev0" else {}


def open_store(placement: Placement, settings: Settings) -> dist.Store:
    """Create the job's store or connect to it, waiting for its server to come up."""
    timeout = torch_timeout(settings)
    address, port = placement.address, placement.port
    if placement.local_size == placement.size:  # On one host use a file, so no port is open.
        if placement.folder:
            return _file_store(os.path.join(placement.folder, "store"), timeout)
        if placement.launcher in ("mpirun", "srun"):
            if processes.LINUX:
                file = _share_store_file(placement, settings)
                return _file_store(f"/proc/self/fd/{os.dup(file.fd)}", timeout)
            address = LOOPBACK
    if not address or not port:
        raise no_address_error(placement)
    if hosts_store(placement):
        return _host_store(address, port, timeout)
    deadline = JoinDeadline(settings, placement.rank)
    server = f"{'the launcher' if placement.agent_store else 'rank 0'} at {address}:{port}"
    why = "no answer yet"
    while True:
        probing = in_background(partial(_open_probe, address, port))
        while not probing.done():
            deadline.sleep_or_raise(f"{server} ({why})")
        try:
            probe = probing.result()
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", None) or str(error)
            deadline.sleep_or_raise(f"{server} ({why})")
            continue
        with probe:
            client = _connect_in_background(probe.getpeername()[0], port, timeout)
            while not client.done() and not _has_hung_up(probe):
                deadline.sleep_or_raise(f"{server} (what listens there does not answer as a store)")
            with contextlib.suppress(RuntimeError):  # The store has just gone.
                if client.done():
                    store, is_used_up = client.result()
                    if placement.agent_store or not is_used_up:
                        return store
            # The store may be that of the job before a restart, so wait for it to close.
            while not _has_hung_up(probe):
                deadline.sleep_or_raise(
                    f"{server} (the group there is complete: is it another job, or do two "
                    f"processes both have rank {placement.rank}?)"
                )
        deadline.sleep_or_raise(f"{server} (it closed the connection)")


def hosts_store(placement: Placement) -> bool:
    """Return whether this rank's process runs the TCP store's server, if the job has one."""
    return placement.rank == 0 and not placement.agent_store


def store_lives_here(store: dist.Store, placement: Placement) -> bool:
    """Return whether the store, which may be the user's own, ends with this process."""
    return isinstance(_innermost(store), dist.TCPStore) and hosts_store(placement)


def address_of(store: dist.Store, placement: Placement) -> str | None:
    """Return the store's address, which is on the network that joins the hosts."""
    store = _innermost(store)
    return store.host if isinstance(store, dist.TCPStore) else placement.address


def _innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def no_address_error(placement: Placement) -> LaunchError:
    return LaunchError(
        f"This process is rank {placement.rank} of {placement.size} (from "
        f"{placement.variables or placement.launcher}), but nothing says where the ranks meet. "
        "Set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there, on every rank. "
        "If it is not meant to be a rank, unset those variables, or set OMNIDIST_LAUNCHER=none."
    )


def _host_store(address: str, port: int, timeout: timedelta) -> dist.TCPStore:
    # `multi_tenant` shares the server, so that the script's own env:// can still use this port.
    options: dict[str, Any] = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
    try:
        if not is_loopback(address):
            options |= _AVOID_LIBUV if sys.platform == "win32" else {}
            return dist.TCPStore(address, port, timeout=timeout, **options)
        # Bind here: torch would listen on every interface, even for a loopback address.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=1024)
        return dist.TCPStore(
            listener.getsockname()[0],
            port,
            timeout=timeout,
            master_listen_fd=listener.detach(),
            **_AVOID_LIBUV,
            **options,
        )
    except (OSError, RuntimeError, UnicodeError) as error:
        raise LaunchError(
            f"Rank 0 cannot listen at {address}:{port} ({error}). Set MASTER_ADDR to rank 0's "
            "host and MASTER_PORT to a free port there, on every rank."
        ) from None


def torch_timeout(settings: Settings) -> timedelta:
    """Return the timeout for torch's own waits: at least 10 s, since starting up takes a while."""
    return timedelta(seconds=min(max(settings.timeout, 10), LONGEST_WAIT.total_seconds()))


def nccl_timeout(settings: Settings) -> timedelta:
    """Return NCCL's timeout. Its calls begin with all ranks there, so a long one means a death."""
    return min(torch_timeout(settings), timedelta(minutes=10))  # torch's default


def exit_marker(folder: str, rank: int) -> str:
    """Return the file that the supervisor creates to tell waiting ranks that `rank` has exited."""
    return os.path.join(folder, f"exited-{rank}")


def make_exit_check(placement: Placement) -> Callable[[int], bool]:
    """Return a function that says whether a rank that has not joined is known to have exited."""
    if folder := placement.folder:
        return lambda rank: os.path.exists(exit_marker(folder, rank))
    job_outlives_a_rank = placement.launcher == "srun" or placement.launcher_fd is not None
    if job_outlives_a_rank and placement.local_size == placement.size:
        return process_tree.SiblingProcesses(placement.rank, placement.launcher_fd).has_exited
    return lambda rank: False


def _file_store(path: str, timeout: timedelta) -> dist.Store:
    name: Any = os.fsencode(path)  # torch takes a str only if it is valid UTF-8.
    store = dist.FileStore(name, -1)  # With -1, torch never removes the file.
    store.set_timeout(timeout)
    return store


def _share_store_file(placement: Placement, settings: Settings) -> SharedFile:
    """Pass the store's file, a memfd, from rank 0 to all: it needs no port and no clean-up."""
    name = f"{os.geteuid()} {placement.launcher} {_launch_id(placement)}"
    deadline, has_exited = JoinDeadline(settings, placement.rank), make_exit_check(placement)

    def wait_for(ranks: Iterable[int], detail: str = "") -> None:
        if gone := list(filter(has_exited, ranks)):
            raise never_joined_error(gone, placement.rank)
        deadline.sleep_or_raise(name_ranks(ranks) + detail)

    while placement.rank:
        try:
            with FileRequest(name, placement.rank) as request:
                while not (file := request.poll()):
                    wait_for([0])
                return file
        except OSError as error:
            wait_for([0], f" ({error.strerror or error})")
    file, missing = SharedFile.create("omnidist-store"), set(range(1, placement.size))
    try:
        server = FileServer(name, file)
    except OSError as error:
        raise LaunchError(f"Another process is already rank 0 of this job ({error}).") from None
    with server:
        while missing := missing - server.serve():
            wait_for(missing)
    return file


def _launch_id(placement: Placement) -> str:
    """Return an id that only this launch's ranks share, even if a shell or container wraps each."""
    if placement.job:
        return placement.job
    if pid := process_tree.pid_at_socket(placement.launcher_fd):
        return str(pid)
    with contextlib.suppress(OSError, KeyError, ValueError):  # All of MPICH's ranks inherit it.
        return f"socket {os.fstat(int(os.environ['HYDI_CONTROL_FD'])).st_ino}"
    return str(os.getppid())


def _open_probe(address: str, port: int) -> socket.socket:
    """Test the server with a bare socket. torch's own retries are noisy, and ignore Ctrl-C."""
    probe = socket.create_connection((address, port), timeout=3)
    # Linux connects a socket to itself if its random source port happens to equal `port`.
    if probe.getsockname() == probe.getpeername():
        probe.close()
        raise OSError("not up yet")
    return probe


def _has_hung_up(probe: socket.socket) -> bool:
    probe.setblocking(False)
    try:
        return not probe.recv(4096)
    except BlockingIOError:
        return False
    except OSError:
        return True


def _connect_in_background(
    address: str, port: int, timeout: timedelta
) -> "Future[tuple[dist.Store, bool]]":
    """Return a future of the store's client, and of whether the store has already served a job.

    It connects in a thread, since torch blocks for ever if some other server holds the port.
    """

    def run() -> tuple[dist.Store, bool]:
        store = dist.TCPStore(address, port, is_master=False, timeout=timeout, **_AVOID_LIBUV)
        return store, has_served_a_job(store)

    return in_background(run)
