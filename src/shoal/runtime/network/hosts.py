"""Which machine a process is on, and at which address the others reach it."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from shoal.cluster.task import Task
from shoal.runtime.shared_memory import has_anonymous_memory

LOOPBACK = "127.0.0.1"


def machine_identity() -> str:
    """Alike for processes that compete for the same cores and accelerators."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else socket.gethostname()


def host_identity() -> str | None:
    """Alike for processes that can share memory, which they pass over a socket of their network namespace."""
    if not has_anonymous_memory():
        return None
    return f"{machine_identity()} {os.stat('/proc/self/ns/net').st_ino} {os.getuid()}"


def find_ip(host: str, task: Task) -> str:
    """The address of a host in the task's cluster. It raises `OSError` while the name does not resolve."""
    ip = _resolve(host)
    if not is_loopback(ip) or host in (ip, "localhost"):
        return ip
    # Debian maps a machine's own name to loopback. The others know it by the address that leads to them.
    addresses = (task.cluster.address(job, i) for job in task.cluster.jobs for i in task.cluster.task_indices(job))
    for address in filter(None, addresses):
        if not is_loopback(other := _resolve(address.host)):
            with socket.socket(family_of(other), socket.SOCK_DGRAM) as probe:
                probe.connect((other, address.port))  # It only picks a route.
                return str(probe.getsockname()[0])
    return (task.spans_hosts and _main_ip()) or ip


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def listen(ip: str, port: int = 0) -> socket.socket:
    """A socket that listens on this address alone."""
    try:
        return socket.create_server((ip, port), family=family_of(ip), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OSError(
            error.errno,
            f"This task cannot listen on {ip}, port {port or 'any'}: {os.strerror(error.errno or 0)}. The cluster "
            "must give each task an address of its own machine, and a port that nothing else is using.",
        ) from None


def interface_of(ip: str) -> str | None:
    """The name of the network interface that has this address."""
    with suppress(StopIteration):
        wanted = LOOPBACK if is_loopback(ip) else ip
        interfaces = psutil.net_if_addrs().items()
        return next(name for name, addresses in interfaces if any(each.address == wanted for each in addresses))
    return None


def _main_ip() -> str | None:
    """This machine's address on the interface with the widest route, which is the default route if there is one."""
    table = Path("/proc/net/route")
    routes = [line.split() for line in table.read_text().splitlines()[1:]] if table.exists() else []
    interfaces = psutil.net_if_addrs()
    widest_first = sorted(routes, key=lambda route: (int(route[7], 16).bit_count(), int(route[6])))  # Mask, metric.
    addresses = (each for route in widest_first for each in interfaces.get(route[0], ()))
    return next((each.address for each in addresses if each.family == socket.AF_INET), None)


def _resolve(host: str) -> str:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
