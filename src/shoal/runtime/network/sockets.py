"""ZeroMQ sockets in a star: a hub on the chief, and a spoke on each of the others.

ZeroMQ's own thread sends and answers the heartbeats. It needs no GIL, so a task that is only busy stays connected.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, final

import zmq
from zmq.utils.monitor import recv_monitor_message

from shoal.cluster.spec import Address
from shoal.cluster.timeouts import heartbeat_timeout

_LARGEST_MESSAGE = 1 << 30
_NEVER = 10**9  # Milliseconds. Turning reconnection off would drop the last messages of a hub that has gone.
_LAST_WORDS = 500  # Milliseconds for which closing waits for what has not been sent yet.


class _End:
    """It is used by one thread at a time."""

    def __init__(self, kind: int, ip: str) -> None:
        self._context = zmq.Context()
        self.socket: Any = self._context.socket(kind)
        self.socket.ipv6, self.socket.maxmsgsize, self.socket.linger = ":" in ip, _LARGEST_MESSAGE, _LAST_WORDS
        self.socket.sndhwm = self.socket.rcvhwm = 0
        timeout = min(int(heartbeat_timeout() * 1000), 2**31 - 1)
        self.socket.heartbeat_ivl, self.socket.heartbeat_timeout = timeout // 10 + 1, timeout * 8 // 10 + 1
        self.monitor = self.socket.get_monitor_socket(
            zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        )
        self._descriptors: set[int] = set()
        _ends.add(self)

    def has_lost_a_connection(self) -> bool:
        """Whether one has ended since the last call. `monitor` is readable when this has something to look at."""
        has_lost = False
        while self.monitor.poll(0):
            event = recv_monitor_message(self.monitor)
            if event["event"] in (zmq.EVENT_ACCEPTED, zmq.EVENT_CONNECTED):
                self._descriptors.add(event["value"])
            else:
                self._descriptors.discard(event["value"])
                has_lost = True
        return has_lost

    def close(self) -> None:
        if self in _ends:
            _ends.remove(self)
            self.socket.disable_monitor()
            self.monitor.close(0)
            self.socket.close()
            self._context.term()


@final
class Hub(_End):
    """It listens on a free port. Spokes are known by number, and anything that lacks the job's token is ignored."""

    def __init__(self, ip: str, token: str) -> None:
        super().__init__(zmq.ROUTER, ip)
        self.socket.router_mandatory = self.socket.router_handover = True
        self.socket.bind(f"tcp://{Address(ip, 0)}")
        self.port = int(self.socket.last_endpoint.rpartition(b":")[2])
        self._token = token.encode()

    def send(self, number: int, message: bytes) -> bool:
        """Returns whether that spoke is still connected."""
        try:
            self.socket.send(self._token + b"%d" % number, zmq.SNDMORE)
            self.socket.send(message)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def receive(self, seconds: float) -> Iterator[tuple[int, bytes]]:
        """Waits so long for a message, and yields all that have come, each with its spoke's number."""
        if self.socket.poll(seconds * 1000):
            with suppress(zmq.Again):
                while True:
                    identity, *frames = self.socket.recv_multipart(zmq.NOBLOCK)
                    if identity.startswith(self._token) and (number := identity[len(self._token) :]).isdigit():
                        yield int(number), frames[0]


@final
class Spoke(_End):
    """It connects once: a hub that comes back is another job's."""

    def __init__(self, hub: Address, token: str, number: int) -> None:
        super().__init__(zmq.DEALER, hub.host)
        self.socket.identity, self.socket.reconnect_ivl = f"{token}{number}".encode(), _NEVER
        self.socket.connect(f"tcp://{hub}")

    def send(self, message: bytes) -> None:
        with suppress(zmq.Again):  # The hub has gone, which `has_lost_a_connection` tells.
            self.socket.send(message, zmq.NOBLOCK)

    def receive(self, seconds: float) -> bytes | None:
        """The next message, if one comes in so long."""
        return self.socket.recv() if self.socket.poll(seconds * 1000) else None


_ends: weakref.WeakSet[_End] = weakref.WeakSet()


def _drop_connections() -> None:
    """A forked DataLoader worker must not keep the connections of a dead task open."""
    with open(os.devnull) as nothing:
        for end in _ends:
            for descriptor in end._descriptors:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _ends.clear()


os.register_at_fork(after_in_child=_drop_connections)
