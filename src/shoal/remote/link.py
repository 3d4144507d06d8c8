"""A client's connection to a server."""

import functools
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any, final

import zmq
from zmq.utils.monitor import parse_monitor_message

from shoal.cluster.spec import Address
from shoal.cluster.timeouts import heartbeat_timeout
from shoal.errors import UnavailableError
from shoal.remote import keys
from shoal.remote.wire import FRAME_LIMIT, Blobs, Kind, Message, Offer, Wire, receive_frames
from shoal.runtime.shared_memory import has_anonymous_memory
from shoal.runtime.waiting import TICK, waits

PYTHON = "{}.{}".format(*sys.version_info)

_REFUSALS_TOLERATED = 5  # A server that is killed in the middle of a handshake looks like one with another key.
_PATIENCE_BEFORE_LOGGING = 20
_NO_WAIT = int(zmq.NOBLOCK)
_log = logging.getLogger("shoal")


@functools.cache
def _context(process: int) -> Any:
    context: Any = zmq.Context()
    context.max_sockets = context.get(zmq.SOCKET_LIMIT)
    return context


def new_socket(context: Any, kind: int, address: Address) -> Any:
    """A socket with the options that both ends have."""
    socket = context.socket(kind)
    socket.linger = socket.sndhwm = socket.rcvhwm = socket.handshake_ivl = 0
    socket.maxmsgsize, socket.rcvtimeo, socket.ipv6 = FRAME_LIMIT, int(TICK * 1000), ":" in address.host
    return socket


def events_of(monitor: Any) -> list[int]:
    """What has happened to a socket's connections since the last call."""
    frames = iter(functools.partial(receive_frames, monitor, _NO_WAIT), None)
    return [parse_monitor_message(list(map(bytes, event)))["event"] for event in frames]


@final
class Link:
    """It keeps trying until the server is up. Once it has been cut it stays so, because its service has ended.

    One thread at a time may use it.

    Args:
        name: What errors call the server.
        service: The server calls this with the client's `Peer`, for the `Service` that answers. It is pickled.
        shares_memory: Whether blobs go through shared memory, if the server is on this host. Each message must then
            wait for the reply to the one before.
    """

    def __init__(
        self, name: str, address: Address, service: Callable[[Any], Any], *, shares_memory: bool = False
    ) -> None:
        self.name, self.is_open = f"{name} ({address})", False
        self.on_output: Callable[[bytes], None] = lambda record: None
        server, client = keys.key_pairs()
        self._timeout = heartbeat_timeout()
        self.socket = socket = new_socket(_context(os.getpid()), zmq.DEALER, address)
        socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = server.public, *client
        # ZeroMQ's own thread answers heartbeats, so a server that is busy does and one that is frozen does not.
        socket.heartbeat_ivl, socket.heartbeat_timeout = int(self._timeout * 100) + 1, int(self._timeout * 900) + 1
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = socket.get_monitor_socket(events, f"inproc://shoal-{os.urandom(8).hex()}")
        self._is_connected, self._is_cut, self._refusals = False, False, 0
        self._offer = Offer.create() if shares_memory and has_anonymous_memory() else None
        self.wire = Wire(socket)
        socket.connect(f"tcp://{address}")
        self.wire.send(Kind.OPEN, pickle.dumps((PYTHON, self._offer, pickle.dumps(service))))

    def wait_until_open(self, timeout: float) -> None:
        """Raises `UnavailableError` if the server is not up in time, and `PermissionError` if it has another key."""
        began, has_logged = time.monotonic(), False
        while self.poll() is None and not self.is_open:
            self.check()
            if (waited := time.monotonic() - began) > timeout:
                raise UnavailableError(
                    f"{self.name} has not answered for {timeout:g} s. Check that it has started and can be reached, "
                    "or set SHOAL_STARTUP_TIMEOUT to wait for longer."
                )
            if waited > _PATIENCE_BEFORE_LOGGING and not has_logged:
                has_logged = True
                _log.warning("Waiting for %s to start.", self.name)
            self.socket.poll(TICK * 1000)

    def send(self, body: bytes, blobs: Blobs = ()) -> None:
        """Queues a message for the service."""
        self.wire.send(Kind.DATA, body, blobs)

    def poll(self) -> Message | None:
        """The service's next message, if it has arrived. An exception that the service raised is raised here."""
        return self._next(_NO_WAIT)

    def receive(self) -> Message:
        """Waits for the service's next message, for as long as the server lives."""
        with waits:
            while (message := self._next(0)) is None:
                self.check()
        return message

    def check(self) -> None:
        """Raises if the connection has been cut or refused, once all that arrived before has been read."""
        for event in events_of(self._monitor):
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._is_connected = True
            elif self._is_connected:
                self._is_cut = True
            else:
                self._refusals += 1
        if self._is_cut and not self.socket.poll(0):
            raise UnavailableError(f"{self.name} is lost: it has ended, or has been silent for {self._timeout:g} s.")
        if self._refusals > _REFUSALS_TOLERATED and not self._is_connected:
            raise PermissionError(f"{self.name} does not have this task's key, or is not Shoal's. {keys.ADVICE}")

    def close(self) -> None:
        """Ends the connection, and so the service."""
        if not self.socket.closed:
            self._withdraw_offer()
            self.socket.disable_monitor()
            self._monitor.close(linger=0)
            self.socket.close()

    def _next(self, flags: int) -> Message | None:
        while (frames := receive_frames(self.socket, flags)) is not None:
            if (message := self.wire.take(frames)) is None or message.kind == Kind.PROBE:
                continue
            if message.kind == Kind.DATA:
                return message
            if message.kind == Kind.ERROR:
                raise pickle.loads(message.body)
            if message.kind == Kind.OUTPUT:
                self.on_output(message.body)
            else:
                if self._offer is not None and pickle.loads(message.body):
                    self.wire.share(self._offer.descriptor)
                self._withdraw_offer()
                self.is_open = True
        return None

    def _withdraw_offer(self) -> None:
        if self._offer is not None:
            os.close(self._offer.descriptor)
            self._offer = None
