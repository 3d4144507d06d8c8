"""Ports for jobs that were given none."""

import os
import socket
import stat
import tempfile
from pathlib import Path

from shoal.cluster.spec import Address
from shoal.cluster.task import PortFile


def free_addresses(count: int, host: str = "127.0.0.1") -> list[Address]:
    """Addresses on this host, each to be bound with SO_REUSEADDR.

    Every port is left with a closed connection in TIME_WAIT. For the next minute the kernel then gives it to
    nobody who asks for any free port, whether to listen or to connect.
    """
    return [_reserve(host) for _ in range(count)]


def _reserve(host: str) -> Address:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        address = Address(host, listener.getsockname()[1])
        with socket.create_connection(address):
            listener.accept()[0].close()  # The side that closes first is the one that waits.
    return address


def port_file(job: str) -> PortFile:
    """The file through which the tasks of `job`, all on this host, learn their port. Only this user can reach it."""
    directory = Path(tempfile.gettempdir(), f"shoal-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    found = directory.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(
            f"{directory} is not a directory that only you can use, so tasks cannot safely meet there. "
            "Remove it, set TMPDIR to another place, or set MASTER_ADDR and MASTER_PORT."
        )
    return PortFile(directory / f"{job}.port")
