"""Opens the stores at which a job's ranks meet: files on one host, and otherwise a TCP store."""

import contextlib
import errno
import functools
import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from omnidist.cluster import process_tree
from omnidist.cluster.placement import Placement, no_address_error
from omnidist.control.network import is_loopback
from omnidist.control.store import SharedStore
from omnidist.control.torch_store import OpenStore, has_served_a_job
from omnidist.control.waiter import JoinWaiter
from omnidist.errors import LaunchError
from omnidist.system import limits, shared_files
from omnidist.system.lazy import dist, torch
from omnidist.system.processes import LOOPBACK
from omnidist.system.settings import Settings
from omnidist.system.shared_files import FileRequest, FileServer, SharedFile
from omnidist.system.threads import in_background
from omnidist.transport.collective.base import LONGEST_WAIT


def open_shared_store(placement: Placement, waiter: JoinWaiter) -> SharedStore | None:
    """Return a new store in shared memory, if the ranks can find one without torch. Collective."""

    def create() -> SharedFile:
        with contextlib.suppress(OSError):  # as under `ulimit -f`
            return SharedStore.create(placement.size)
        return SharedFile.create("omnidist-store")  # An empty file tells the other ranks.

    if not (_is_one_launch_on_one_host(placement) and shared_files.is_supported()):
        return None
    file = _distribute_file("store", create, placement, waiter)
    return SharedStore(placement.rank, file) if os.fstat(file.fd).st_size else None


def locate_torch_store(placement: Placement, settings: Settings, waiter: JoinWaiter) -> OpenStore:
    """Return a function that gives the job's torch store, on one host a file. Collective."""
    timeout = torch_timeout(settings)
    address, port = placement.address, placement.port
    if _is_one_launch_on_one_host(placement):
        if placement.folder:
            return _file_store(os.path.join(placement.folder, "store"), timeout)
        if shared_files.is_supported():
            create = functools.partial(SharedFile.create, "omnidist-torch-store")
            file = _distribute_file("torch store", create, placement, waiter)
            return _file_store(f"/proc/self/fd/{os.dup(file.fd)}", timeout)
        address = LOOPBACK
    if not address or not port:
        raise no_address_error(placement)
    if runs_tcp_server(placement):
        store = host_tcp_store(address, port, timeout)
    else:
        store = _connect(address, port, timeout, placement, waiter)
    return lambda: store


def runs_tcp_server(placement: Placement) -> bool:
    """Return whether this rank's process runs the TCP store's server, if the job has one."""
    return placement.rank == 0 and not placement.agent_store


def tcp_address(store: "dist.Store") -> str | None:
    """Return the address of the store, which may be the user's own; None if it is no TCP store."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def host_tcp_store(address: str, port: int, timeout: timedelta) -> "dist.Store":
    # `multi_tenant` shares the server, so that the script's own env:// can still use this port.
    options: dict[str, Any] = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
    try:
        if not is_loopback(address):
            options |= _avoid_libuv() if sys.platform == "win32" else {}
            return dist.TCPStore(address, port, timeout=timeout, **options)
        # Bind here: torch would listen on every interface, even for a loopback address.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=1024)
        return dist.TCPStore(
            listener.getsockname()[0],
            port,
            timeout=timeout,
            master_listen_fd=listener.detach(),
            **_avoid_libuv(),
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


def _is_one_launch_on_one_host(placement: Placement) -> bool:
    """Return whether the ranks can find each other by `_launch_id`, so that no port is open."""
    is_known = placement.launcher in ("omnidist", "mpirun", "srun")
    return is_known and placement.local_size == placement.size


def _file_store(path: str, timeout: timedelta) -> OpenStore:
    @functools.cache
    def open_store() -> "dist.Store":
        name: Any = os.fsencode(path)  # torch takes a str only if it is valid UTF-8.
        store = dist.FileStore(name, -1)  # With -1, torch never removes the file.
        store.set_timeout(timeout)
        return store

    return open_store


def _distribute_file(
    kind: str, create: Callable[[], SharedFile], placement: Placement, waiter: JoinWaiter
) -> SharedFile:
    """Pass a memfd from rank 0 to all ranks. It needs no port and no clean-up."""
    name = f"{kind} {os.geteuid()} {placement.launcher} {_launch_id(placement)}"

    def is_served(rank: int) -> bool:
        served.update(server.serve())
        return rank in served

    if placement.rank:
        return _fetch_file(name, placement.rank, waiter)
    served: set[int] = set()
    try:
        with FileServer(name, file := create()) as server:
            waiter.until_all(range(1, placement.size), is_served)
    except OSError as error:
        is_taken = error.errno == errno.EADDRINUSE
        why = "another process is already rank 0" if is_taken else limits.explain_os_error(error)
        raise LaunchError(f"Rank 0 cannot offer the job's store: {why}.") from None
    return file


def _fetch_file(name: str, rank: int, waiter: JoinWaiter) -> SharedFile:
    """Ask for the file again and again, until rank 0 has begun to offer it."""
    request = None
    waiter.begin()
    with contextlib.ExitStack() as stack:
        while True:
            try:
                request = request or stack.enter_context(FileRequest(name, rank))
                if file := request.poll():
                    return file
                missing = "rank 0"
            except OSError as error:
                stack.close()
                request, missing = None, f"rank 0 ({error.strerror or error})"
            waiter.pause(missing)  # outside the `try`, as a signal handler may raise TimeoutError


def _launch_id(placement: Placement) -> str:
    """Return an id that only this launch's ranks share, even if a shell or container wraps each."""
    if placement.job:
        return placement.job
    if pid := process_tree.pid_at_socket(placement.launcher_fd):
        return str(pid)
    with contextlib.suppress(OSError, KeyError, ValueError):  # All of MPICH's ranks inherit it.
        return f"socket {os.fstat(int(os.environ['HYDI_CONTROL_FD'])).st_ino}"
    return str(os.getppid())


def _connect(
    address: str, port: int, timeout: timedelta, placement: Placement, waiter: JoinWaiter
) -> "dist.Store":
    """Connect to the TCP store, once its server is up and is this job's."""

    def open_client(host: str) -> tuple["dist.Store", bool]:
        store = dist.TCPStore(host, port, is_master=False, timeout=timeout, **_avoid_libuv())
        return store, has_served_a_job(store)

    server = f"{'the launcher' if placement.agent_store else 'rank 0'} at {address}:{port}"
    why = "no answer yet"
    waiter.begin()
    while True:
        probing = in_background(functools.partial(_open_probe, address, port))
        waiter.pause(f"{server} ({why})")
        while not probing.done():
            waiter.pause(f"{server} ({why})")
        if error := probing.exception():
            why = getattr(error, "strerror", None) or str(error)
            continue
        with probing.result() as probe:
            # In a thread, since torch blocks for ever if some other server holds the port.
            client = in_background(functools.partial(open_client, probe.getpeername()[0]))
            while not client.done() and not _has_hung_up(probe):
                waiter.pause(f"{server} (what listens there does not answer as a store)")
            if client.done() and not client.exception():  # Otherwise the store has just gone.
                store, is_used_up = client.result()
                if placement.agent_store or not is_used_up:
                    return store
            # The store may be that of the job before a restart, so wait for it to close.
            while not _has_hung_up(probe):
                waiter.pause(
                    f"{server} (the group there is complete: is it another job, or do two "
                    f"processes both have rank {placement.rank}?)"
                )
        why = "it closed the connection"


def _avoid_libuv() -> dict[str, Any]:
    # With libuv, torch 2.4 cannot take a listening socket, and builds for Windows may lack libuv.
    # From torch 2.16 on libuv is the only backend, and `use_libuv=False` causes a warning.
    return {"use_libuv": False} if torch.__version__ < "2.16.0.dev0" else {}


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
