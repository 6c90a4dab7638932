"""Chooses the network interface on which gloo and ZeroMQ listen.

By default gloo takes the address that the host's name resolves to. On one host, that needlessly
opens ports to the network. On several, it is often 127.0.1.1, which no other host can reach.
"""

import contextlib
import ipaddress
import os
import socket

from omnidist.control.rendezvous import Rendezvous
from omnidist.errors import LaunchError, name_ranks
from omnidist.system import processes
from omnidist.system.lazy import psutil
from omnidist.system.processes import LOOPBACK
from omnidist.transport.collective.base import INTERFACE_VARIABLE


def choose_interface(rendezvous: Rendezvous, store_address: str | None) -> str | None:
    """Return the interface that leads to the other hosts. Every rank must call it.

    A result of None leaves the choice to gloo, or to the user's GLOO_SOCKET_IFNAME.
    """
    source = store_address and _source_address_for(store_address)
    sources = rendezvous.all_gather(source)
    outward = [each for each in sources if each and not is_loopback(each)]
    if all(sources) and not outward:
        return processes.loopback_interface()  # containers that share the network of one machine
    if outward and source not in outward:  # The store's host may reach the store by loopback.
        source = _source_address_for(outward[0])
    interface = _interface_with_address(source) if source and processes.LINUX else None
    reachable = bool(interface or os.environ.get(INTERFACE_VARIABLE)) or _host_name_is_reachable()
    if stuck := [rank for rank, fine in enumerate(rendezvous.all_gather(reachable)) if not fine]:
        rendezvous.wait_until_all_have_read()
        raise LaunchError(
            f"The ranks are on several hosts, but for {name_ranks(stuck)} the host's name resolves "
            f"to no address that the others could reach. There, set {INTERFACE_VARIABLE} to the "
            "network interface that leads to the other hosts, such as eth0."
        )
    return interface


def listening_address(interface: str | None, on_one_host: bool) -> str | None:
    """Return the address for ZeroMQ, the same as gloo's; or None if a Unix socket will do."""
    if on_one_host:
        return None if processes.LINUX else LOOPBACK
    name = os.environ.get(INTERFACE_VARIABLE, "").split(",")[0] or interface
    entries = psutil.net_if_addrs().get(name, [])
    for family in socket.AF_INET, socket.AF_INET6:
        for entry in entries:
            if entry.family == family:
                return str(entry.address)
    return str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _source_address_for(address: str) -> str | None:
    """Return this host's address on the route to `address`. The UDP probe sends nothing."""
    with contextlib.suppress(OSError, UnicodeError):
        routes = socket.getaddrinfo(address, 1, type=socket.SOCK_DGRAM)
        for family, kind, _, _, target in sorted(routes, key=lambda r: r[0] != socket.AF_INET):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
    return None


def _interface_with_address(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return str(name)
    return None


def _host_name_is_reachable() -> bool:
    try:
        return not is_loopback(str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]))
    except (OSError, UnicodeError):
        return False
