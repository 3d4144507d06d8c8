"""The job's meeting point, where the chief tells whoever connects how to reach its hub.

It is open during start-up only, so the next strategy can use the same address. The hub hears only those that have
the job's token. With SHOAL_KEY set, that follows from the key and from what the door says.
"""

import datetime
import hmac
import os
import re
import secrets
import socket
from contextlib import suppress
from typing import NamedTuple, Self

import torch.distributed as dist

from shoal.cluster.spec import Address
from shoal.cluster.task import AgentStore, PortFile, Task
from shoal.errors import MismatchError
from shoal.runtime.network import hosts

_ANSWER = re.compile(rb"shoal (\d{1,5}) (\w{32}) (\w{8})\n")
_PATIENCE = 2.0


class Directions(NamedTuple):
    """What a task learns at the door."""

    hub: Address
    token: str
    own_ip: str


class Door:
    """On the chief."""

    def __init__(self, task: Task) -> None:
        """It raises `socket.gaierror` while the chief's own name does not resolve."""
        self._point = point = task.meeting_point
        self._challenge = secrets.token_hex(16)
        self.token, self._check = _sign(self._challenge)
        if isinstance(point, Address):
            self.socket = hosts.listen(hosts.find_ip(point.host, task), point.port)
        elif isinstance(point, AgentStore):
            with socket.create_connection((hosts.find_ip(point.address.host, task), point.address.port)) as agent:
                self.socket = hosts.listen(agent.getsockname()[0])
        else:
            self.socket = hosts.listen(hosts.LOOPBACK)
        self.socket.setblocking(False)
        self.address = Address(*self.socket.getsockname()[:2])
        if isinstance(point, AgentStore):
            _store_of(point).set(point.key, str(self.address))
        elif isinstance(point, PortFile):
            point.path.write_text(f"{self.address.port}\n")

    def answer(self, port: int) -> None:
        """Gives directions to all who are waiting. Nothing is read from them."""
        with suppress(BlockingIOError):
            while True:
                with suppress(ConnectionError), self.socket.accept()[0] as visitor:
                    visitor.sendall(f"shoal {port} {self._challenge} {self._check}\n".encode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if isinstance(self._point, PortFile):
            self._point.path.unlink(missing_ok=True)
        elif isinstance(self._point, AgentStore):
            _store_of(self._point).delete_key(self._point.key)
        self.socket.close()


def knock(task: Task) -> Directions:
    """On any other task. It raises `OSError` while the chief is not there."""
    door = _find_door(task)
    own_ip = task.address and hosts.find_ip(task.address.host, task)
    with socket.create_connection(door, _PATIENCE) as connection, connection.makefile("rb") as stream:
        if (answer := _ANSWER.fullmatch(stream.readline(100))) is None:
            raise ConnectionError(f"what listens at {door} is not a chief that is starting")
        if own_ip is None or (hosts.is_loopback(own_ip) and not hosts.is_loopback(door.host)):
            own_ip = connection.getsockname()[0]
    token, check = _sign(answer[2].decode())
    if check != answer[3].decode():
        raise MismatchError(f"{task.name} and the chief differ in SHOAL_KEY. Give every task the same, or none.")
    return Directions(Address(door.host, int(answer[1])), token, own_ip)


def _sign(challenge: str) -> tuple[str, str]:
    """The token, and a few digits that tell whether two tasks have the same key."""
    signature = hmac.new(os.environb.get(b"SHOAL_KEY", b"").strip(), challenge.encode(), "sha256").hexdigest()
    return signature[:32], signature[-8:]


def _find_door(task: Task) -> Address:
    point = task.meeting_point
    if isinstance(point, Address):
        return Address(hosts.find_ip(point.host, task), point.port)
    if isinstance(point, AgentStore) and (store := _store_of(point)).check([point.key]):
        return Address.parse(store.get(point.key).decode())
    if isinstance(point, PortFile) and point.path.exists() and (text := point.path.read_text()).endswith("\n"):
        return Address(hosts.LOOPBACK, int(text))
    raise ConnectionError("it has not published its port yet")


def _store_of(agent: AgentStore) -> dist.Store:
    return dist.TCPStore(*agent.address, timeout=datetime.timedelta(seconds=30))
