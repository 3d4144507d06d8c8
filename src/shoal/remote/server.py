"""A task that serves whoever has the job's key."""

import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, Self, final

import cloudpickle
import zmq
from zmq.auth.thread import ThreadAuthenticator

from shoal.cluster.discovery import find_resolver
from shoal.cluster.resolvers import ClusterResolver
from shoal.cluster.spec import Address, ClusterSpec
from shoal.cluster.task import Task
from shoal.cluster.timeouts import heartbeat_timeout, startup_timeout
from shoal.errors import UnavailableError
from shoal.remote import keys, values
from shoal.remote.link import PYTHON, Link, events_of, new_socket
from shoal.remote.wire import Blobs, Kind, Message, Wire, receive_frames
from shoal.runtime.network.hosts import find_ip
from shoal.runtime.waiting import TICK

_TICKS_OF_PROBING = 10  # ZeroMQ reports a lost connection a moment before it forgets the client.
_log = logging.getLogger("shoal")


class Service:
    """What answers one client. Its methods are called by the server's one thread."""

    def handle(self, message: Message) -> None:
        """Takes a message. An exception is raised on the client."""
        raise ValueError(f"{type(self).__name__} takes no messages.")

    def tick(self) -> None:
        """Called many times a second, between messages."""

    def close(self) -> None:
        """The client has gone."""


@final
class Peer:
    """A client, as its service sees it."""

    def __init__(self, server: "Server", wire: Wire) -> None:
        self.server, self.wire = server, wire
        self.service: Service | None = None
        self.is_gone = False

    def send(self, body: bytes, blobs: Blobs = (), kind: Kind = Kind.DATA) -> None:
        """Queues a message, or drops it if the client has gone."""
        try:
            self.wire.send(kind, body, blobs)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            self.is_gone = True

    def send_error(self, error: Exception) -> None:
        """Has the client raise the exception."""
        error.add_note(f"Raised on {self.server.name}.")
        self.send(cloudpickle.dumps(values.sendable(error, cloudpickle.dumps)), kind=Kind.ERROR)


class Worker(NamedTuple):
    """A worker's index in its job, and where it listens."""

    index: int  # type: ignore[assignment]
    address: Address


@final
class Announcement(Service):
    """A worker holds this open on the first `ps`, where a coordinator that was never told of it finds it."""

    def __init__(self, worker: Worker, peer: Peer) -> None:
        self.worker = worker


def end_job(peer: Peer) -> Service:
    """The service with which a coordinator says that its job is over."""
    peer.server.is_job_over = True
    return Service()


@final
class Server:
    """A task with no script, which is a worker or a parameter server for one job after another.

    It runs whatever code a client with the job's key sends. It listens from the moment that it is built, at its
    own address alone.

    Args:
        task: A cluster resolver, which says what address this task has, or else the address itself.
            By default it is the resolver for whatever started this process.
    """

    def __init__(self, task: ClusterResolver | Address | str | None = None) -> None:
        self.is_job_over = False
        place, self.name, self.address = _describe(task or find_resolver())
        server, client = keys.key_pairs()
        own, self._announce = self.address._replace(host=_own_ip(place, self.address.host)), _announcement(place)
        self._peers: dict[bytes, Peer] = {}
        self._next: list[memoryview] | None = None
        self._announcing: Link | None = None
        self._probes_due, self._has_refused, self._has_served = 0, False, False
        self._is_stopped, self._thread = False, threading.current_thread()
        with ExitStack() as stack:
            context: Any = stack.enter_context(zmq.Context())
            authenticator = ThreadAuthenticator(context)  # Without one, CURVE would accept any client's key.
            authenticator.start()
            stack.callback(authenticator.stop)
            authenticator.configure_curve_callback("*", _OnlyKey(client.public))
            self._socket = socket = stack.enter_context(new_socket(context, zmq.ROUTER, own))
            socket.curve_server, socket.curve_secretkey, socket.router_mandatory = True, server.secret, True
            socket.handshake_ivl, socket.linger = int(heartbeat_timeout() * 1000), 1000
            # This finds a client whose machine has gone. One that is only suspended keeps its job.
            socket.tcp_keepalive, socket.tcp_keepalive_cnt = True, 3
            socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = min(3600, int(heartbeat_timeout() / 4) + 1)
            self._monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | _REFUSALS)
            stack.callback(self._monitor.close, linger=0)
            stack.callback(socket.disable_monitor)
            self._bind(own)
            self._resources = stack.pop_all()

    def join(self) -> None:
        """Serves in this thread until `stop`, Ctrl-C or SIGTERM."""
        with ExitStack() as stack, suppress(KeyboardInterrupt):
            if threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
            self._serve(lambda: self._is_stopped)

    def start(self) -> Self:
        """Serves in a thread of its own. That suits a `ps`; a worker needs a process to itself."""
        self._thread = threading.Thread(target=self.join, name=f"shoal {self.name}", daemon=True)
        self._thread.start()
        return self

    def stop(self) -> None:
        """Ends the serving, once the message in hand has been answered."""
        self._is_stopped = True
        if self._thread.daemon and self._thread is not threading.current_thread():
            self._thread.join()

    def serve_one_job(self) -> None:
        """Serves until a coordinator ends its job. One that is lost is waited for, since it may be restarted."""
        timeout, last_used = startup_timeout(), time.monotonic()

        def is_done() -> bool:
            nonlocal last_used
            if any(type(service) is not Announcement for service in self.services()):
                last_used = time.monotonic()
            elif time.monotonic() - last_used > timeout:
                advice = keys.ADVICE if self._has_refused else "Set SHOAL_STARTUP_TIMEOUT to wait for longer."
                raise UnavailableError(f"{self.name} has had no coordinator for {timeout:g} s. {advice}")
            return self.is_job_over

        self._serve(is_done)

    def services(self) -> list[Service]:
        """The service of each client."""
        return [peer.service for peer in self._peers.values() if peer.service is not None]

    def is_next(self, peer: Peer) -> bool:
        """Whether the next message has begun to arrive, and is from this client."""
        self._next = self._next or receive_frames(self._socket, zmq.NOBLOCK)
        return self._next is not None and self._peers.get(bytes(self._next[0])) is peer

    def _bind(self, address: Address) -> None:
        try:
            self._socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise OSError(
                error.errno,
                f"{self.name} cannot listen at {address}: {os.strerror(error.errno or 0)}. Give it an address of its "
                "own machine, and a port that nothing else is using.",
            ) from None

    def _serve(self, is_done: Callable[[], bool]) -> None:
        next_tick = 0.0
        with self._resources:
            try:
                while True:
                    frames, self._next = self._next or receive_frames(self._socket), None
                    if frames is not None:
                        self._handle(bytes(frames[0]), frames[1:])
                    if time.monotonic() > next_tick:
                        if is_done():
                            return
                        self._tick()
                        next_tick = time.monotonic() + TICK
            finally:
                for service in self.services():
                    service.close()
                if self._announcing is not None:
                    self._announcing.close()

    def _handle(self, route: bytes, frames: list[memoryview]) -> None:
        peer = self._peers.get(route) or self._peers.setdefault(route, Peer(self, Wire(self._socket, route)))
        try:
            if (message := peer.wire.take(frames)) is None:
                return
            if peer.service is not None:
                peer.service.handle(message)
            elif message.kind == Kind.OPEN:
                self._open(peer, *pickle.loads(message.body))
            else:
                raise UnavailableError(f"{self.name} has been restarted, or its connection was cut.")
        except Exception as error:
            peer.send_error(error)

    def _open(self, peer: Peer, python: str, offer: Any, service: bytes) -> None:
        if python != PYTHON:
            raise ValueError(f"{self.name} has Python {PYTHON}, and its client has {python}. Give all tasks the same.")
        peer.service, self._has_served = pickle.loads(service)(peer), True
        if offer is not None:
            offer.accept(peer.wire)
        peer.send(pickle.dumps(peer.wire.shares_memory), kind=Kind.OPEN)

    def _tick(self) -> None:
        for event in events_of(self._monitor):
            if event == zmq.EVENT_DISCONNECTED:
                self._probes_due = _TICKS_OF_PROBING
            elif not self._has_refused:
                self._has_refused = True
                _log.warning("%s has refused a client that lacks its key. %s", self.name, keys.ADVICE)
        for route, peer in list(self._peers.items()):
            if self._probes_due:
                peer.send(b"", kind=Kind.PROBE)
                if peer.is_gone:
                    self._probes_due = _TICKS_OF_PROBING
            if peer.is_gone:
                del self._peers[route]
            if peer.service is not None:
                peer.service.close() if peer.is_gone else peer.service.tick()
        self._probes_due = max(0, self._probes_due - 1)
        if self._announce is not None:
            self._keep_announcing(self._announce)

    def _keep_announcing(self, announce: Callable[[], Link]) -> None:
        link = self._announcing = self._announcing or announce()
        try:
            link.poll()
            link.check()
        except (UnavailableError, PermissionError) as error:
            link.close()
            self._announcing = None
            if type(error) is PermissionError and not self._has_served:
                raise


_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH


class _OnlyKey(NamedTuple):
    public: bytes

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self.public


def _describe(given: ClusterResolver | Address | str) -> tuple[Task, str, Address]:
    if not isinstance(given, ClusterResolver):
        return Task(ClusterSpec({})), f"the task at {given}", Address.parse(given)
    if (task := given.task()).address is None:
        raise ValueError(
            "This process has no address to serve at. Set TF_CONFIG to a cluster that lists it, "
            "or give an address such as 'localhost:2222'."
        )
    return task, task.name, task.address


def _own_ip(task: Task, host: str) -> str:
    deadline = time.monotonic() + startup_timeout()
    while True:
        try:
            return find_ip(host, task)
        except OSError as error:  # On Kubernetes a pod's name resolves only some time after it has started.
            if time.monotonic() > deadline or not task.cluster:
                raise OSError(f"The host {host!r} cannot be found: {error}. Check this task's address.") from None
            time.sleep(1)


def _announcement(task: Task) -> Callable[[], Link] | None:
    """How a worker makes itself known."""
    first = task.cluster.address("ps", 0) if 0 in task.cluster.task_indices("ps") else None
    if task.type != "worker" or first is None or task.address is None:
        return None
    return partial(Link, "ps 0", first, partial(Announcement, Worker(task.index, task.address)))


def search_path() -> list[str]:
    """Where this process finds modules, for `extend_search_path` on a task that has the same files."""
    return [os.path.abspath(path) for path in sys.path]


def extend_search_path(paths: list[str]) -> None:
    """Looks for modules in a client's places too, after this task's own."""
    sys.path += [path for path in paths if path not in sys.path]
